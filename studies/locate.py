"""A task whose output is not a class: find the centre of a ring among squares."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

SIDE = 32


def data(images: int) -> TensorDataset:
    """Items are an image and its target. Validation and test images are cut from them."""
    axis = torch.arange(SIDE)
    ring, square = (6 + (SIDE - 12) * torch.rand(2, images, 1, 1) for _ in range(2))
    is_ring = (torch.hypot(axis - ring[0], axis[:, None] - ring[1]) - 4).abs() < 1
    is_square = torch.maximum((axis - square[0]).abs(), (axis[:, None] - square[1]).abs()) < 3
    pixels = torch.randint(80, (images, SIDE, SIDE)) + 170 * (is_ring | is_square)
    return TensorDataset(pixels[:, None].to(torch.uint8), ring.flatten(1).T / SIDE - 0.5)


def model() -> nn.Module:
    stages: list[nn.Module] = []
    for before, after, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 2)):
        stages += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(64 * 4 * 4, 2))


def loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.smooth_l1_loss(outputs, targets, beta=0.05) * 10


def pixel_error(outputs: Tensor, targets: Tensor) -> float:
    """Gets a whole split at once."""
    return float((outputs - targets).norm(dim=1).mean() * SIDE)
