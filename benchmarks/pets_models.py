"""A U-Net and a head detector on a ResNet-18, as `benchmarks.pets_tasks` trains them."""

import timm
import torch
import torch.nn.functional as F
from search.studies.detect import Detector, build_block, postprocess

__all__ = ["UNet", "build_detector", "postprocess"]
from torch import Tensor, nn


def _build_encoder(pretrained: bool) -> nn.Module:
    """Return a network that gives maps of 64, 64, 128, 256 and 512 channels, at strides 2 to 32."""
    return timm.create_model("resnet18.a1_in1k", pretrained=pretrained, features_only=True)


class UNet(nn.Module):
    """Has the default decoder widths of the segmentation-models-pytorch package."""

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        self.encoder = _build_encoder(pretrained)
        self.decoder = nn.ModuleList(
            nn.Sequential(build_block(in_channels, channels), build_block(channels, channels))
            for in_channels, channels in ((512 + 256, 256), (256 + 128, 128), (128 + 64, 64), (64 + 64, 32), (32, 16))
        )
        self.head = nn.Conv2d(16, 2, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        *skips, x = self.encoder(images)
        for level in self.decoder:
            x = F.interpolate(x, scale_factor=2)
            x = level(torch.cat([x, skips.pop()], 1) if skips else x)
        return self.head(x)


class _Pyramid(nn.Module):
    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.encoder = _build_encoder(pretrained)
        self.lateral16 = nn.Conv2d(256, 128, 1)
        self.lateral32 = nn.Conv2d(512, 128, 1)
        self.merge = build_block(128, 128)

    def forward(self, images: Tensor) -> Tensor:
        *_, x16, x32 = self.encoder(images)
        return self.merge(self.lateral16(x16) + F.interpolate(self.lateral32(x32), scale_factor=2))


def build_detector(pretrained: bool = False) -> nn.Module:
    return Detector(_Pyramid(pretrained), 128)
