"""Trains the originals of `benchmarks.pets_tasks` with a plain PyTorch loop, as their owner would."""

import csv
import random
from collections.abc import Callable
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn
from torchvision import tv_tensors
from torchvision.transforms import v2

HEAD_CLASSES = ("cat", "dog")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BATCH_SIZE = 16
_HELD_OUT_COUNT = 600

Item = tuple[Path, Any]


def split_head_boxes(pets: Path) -> dict[str, list[Item]]:
    """Return the images and their (label, box) by split. Only the official training images have boxes."""
    boxes: dict[Path, list[tuple[int, list[float]]]] = {}
    with (pets / "head_boxes.csv").open(newline="") as file:
        for image, label, *box in islice(csv.reader(file), 1, None):
            boxes.setdefault(pets / image, []).append((HEAD_CLASSES.index(label), list(map(float, box))))
    items = random.Random(0).sample(list(boxes.items()), len(boxes))
    count = _HELD_OUT_COUNT
    return {"test": items[:count], "val": items[count : 2 * count], "train": items[2 * count :]}


def list_masks(pets: Path) -> list[Item]:
    return [(path, pets / f"masks/train/{path.stem}.png") for path in sorted(pets.glob("images/train/*/*.jpg"))]


def read_mask(path: Path, _: Image.Image) -> tv_tensors.Mask:
    return tv_tensors.Mask(Image.open(path))


def read_boxes(objects: list[tuple[int, list[float]]], image: Image.Image) -> dict[str, Any]:
    labels, boxes = zip(*objects, strict=True)
    size = image.height, image.width
    return {"boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size), "labels": torch.tensor(labels)}


def compute_mask_loss(outputs: torch.Tensor, masks: list[torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(outputs, torch.cat(masks).long() - 1, ignore_index=2)


def train_model(
    model: nn.Module,
    items: list[Item],
    read_target: Callable[[Any, Image.Image], Any],
    compute_loss: Callable[[Any, Any], torch.Tensor],
    side: int,
    image_count: int,
) -> None:
    crop = v2.RandomResizedCrop(side, scale=(0.7, 1), ratio=(0.6, 1.6))
    steps = [crop, v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]
    transform = v2.Compose(steps)
    torch.manual_seed(0)
    generator = random.Random(0)
    stream = chain.from_iterable(generator.sample(epoch, len(epoch)) for epoch in repeat(items))
    step_count = image_count // _BATCH_SIZE
    model.train().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, step_count, pct_start=0.1)
    for step in range(step_count):
        batch = []
        for path, target in islice(stream, _BATCH_SIZE):
            image = Image.open(path).convert("RGB")
            batch.append(transform(image, read_target(target, image)))
        images, targets = map(list, zip(*batch, strict=True))
        loss = compute_loss(model(torch.stack(images).contiguous(memory_format=torch.channels_last)), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 20 == 0:
            print(f"step {step} of {step_count}: loss {loss.item():.3f}", flush=True)
    model.eval().to(memory_format=torch.contiguous_format)
