"""A small one-stage detector, its loss and decoder, and drawn images of boxes and discs to train it on."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torchvision import ops

CLASSES = ("box", "disc")
STRIDE = 16
_MIN_SCORE = 0.05
_MAX_CANDIDATES = 30


def build_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


class Detector(nn.Module):
    """Returns raw maps: a logit for each class, and the distances from each cell to its box's sides, in cells."""

    def __init__(self, backbone: nn.Module, channels: int) -> None:
        super().__init__()
        self.backbone = backbone
        scores = nn.Conv2d(channels, len(CLASSES), 1)
        self.scores = nn.Sequential(build_block(channels, channels), scores)
        self.distances = nn.Sequential(build_block(channels, channels), nn.Conv2d(channels, 4, 1))
        assert scores.bias is not None
        nn.init.constant_(scores.bias, -3)  # most cells are background

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.backbone(images)
        return {"scores": self.scores(features), "distances": self.distances(features)}


def build_model() -> nn.Module:
    widths = [3, 16, 32, 64, 64]
    return Detector(nn.Sequential(*map(build_block, widths, widths[1:], [2] * 4)), widths[-1])


def _decode_cells(outputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's centre, and for each image its cells' logits and xyxy boxes, in pixels."""
    height, width = outputs["scores"].shape[2:]
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    centers = (torch.stack([columns, rows], 2).view(-1, 2).to(outputs["scores"]) + 0.5) * STRIDE
    distances = F.softplus(outputs["distances"].flatten(2).mT + 1) * STRIDE
    boxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], 2)
    return centers, outputs["scores"].flatten(2).mT, boxes


def postprocess(outputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    detections = []
    _, batch_logits, batch_boxes = _decode_cells(outputs)
    for logits, boxes in zip(batch_logits, batch_boxes, strict=True):
        scores, labels = logits.sigmoid().max(1)
        kept = scores.argsort(descending=True)[:_MAX_CANDIDATES]
        kept = kept[scores[kept] > _MIN_SCORE]
        kept = kept[ops.batched_nms(boxes[kept], scores[kept], labels[kept], 0.5)]
        detections.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
    return detections


def compute_loss(outputs: dict[str, Tensor], targets: list[dict[str, Tensor]]) -> Tensor:
    """Return the focal and GIoU losses. A box is assigned to the cells that are within a cell of its centre."""
    centers, logits, boxes = _decode_cells(outputs)
    expected_scores = torch.zeros_like(logits)
    loss = logits.new_zeros(())
    for index, target in enumerate(targets):
        if not len(target["boxes"]):
            continue
        box_centers = target["boxes"].view(-1, 2, 2).mean(1)
        distances, nearest = torch.cdist(centers, box_centers, p=torch.inf).min(1)
        is_positive = distances < STRIDE
        assigned = nearest[is_positive]
        expected_scores[index, is_positive, target["labels"][assigned]] = 1
        loss = loss + ops.generalized_box_iou_loss(boxes[index, is_positive], target["boxes"][assigned], "sum")
    loss = loss + ops.sigmoid_focal_loss(logits, expected_scores, reduction="sum")
    return loss / expected_scores.sum().clamp(min=1)


class Shapes(torch.utils.data.Dataset[tuple[Image.Image, dict[str, Tensor]]]):
    classes = CLASSES

    def __init__(self, count: int = 2000) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Image.Image, dict[str, Tensor]]:
        random = np.random.default_rng(index)
        image = Image.fromarray(random.integers(0, 96, (64, 64, 3), np.uint8))
        draw = ImageDraw.Draw(image)
        labels = random.integers(len(CLASSES), size=random.integers(1, 3))
        boxes = []
        for label, left in zip(labels, random.permutation([0, 32]), strict=False):
            side = int(random.integers(16, 29))
            x, y = int(left + random.integers(32 - side)), int(random.integers(64 - side))
            boxes.append([x, y, x + side, y + side])
            draw_shape = draw.ellipse if label else draw.rectangle
            draw_shape([x, y, x + side - 1, y + side - 1], tuple(random.integers(128, 256, 3).tolist()))
        return image, {"boxes": torch.tensor(boxes).float(), "labels": torch.from_numpy(labels)}
