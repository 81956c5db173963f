"""A small U-Net, and drawn images of boxes and discs with their masks."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn

CLASSES = ("background", "box", "disc")
SIDE = 48


def _build_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


class UNet(nn.Module):
    """Returns a logit for each class and pixel, at half the size. Scoring and `predict` enlarge it."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _build_block(3, 16, stride=2)
        self.encoder = nn.Sequential(_build_block(16, 32, 2), _build_block(32, 64, 2), _build_block(64, 32))
        self.decoder = _build_block(16 + 32, 16)
        self.head = nn.Conv2d(16, len(CLASSES), 1)

    def forward(self, images: Tensor) -> Tensor:
        skip = self.stem(images)
        context = F.interpolate(self.encoder(skip), scale_factor=4)
        return self.head(self.decoder(torch.cat([skip, context], 1)))


class Shapes(torch.utils.data.Dataset[tuple[Image.Image, Image.Image]]):
    def __init__(self, count: int = 1500) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Image.Image, Image.Image]:
        random = np.random.default_rng(index)
        image = Image.fromarray(random.integers(0, 96, (SIDE, SIDE, 3), np.uint8))
        mask = Image.new("L", image.size)
        for label in random.integers(1, len(CLASSES), size=2).tolist():
            side = int(random.integers(12, 22))
            x, y = random.integers(SIDE - side, size=2).tolist()
            for canvas, fill in ((image, tuple(random.integers(128, 256, 3).tolist())), (mask, label)):
                draw = ImageDraw.Draw(canvas)
                draw_shape = draw.ellipse if CLASSES[label] == "disc" else draw.rectangle
                draw_shape([x, y, x + side, y + side], fill)
        return image, mask
