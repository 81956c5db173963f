"""Separates the image and the target in a data set's item, and the items in a batch."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from layers.errors import InputError

_IMAGE_KEYS = ("image", "img", "images", "pixel_values")
_TARGET_KEYS = ("target", "targets", "mask", "masks", "label", "labels")


def is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | str | os.PathLike) or getattr(value, "ndim", 0) in (2, 3)


def is_batch(item: Any) -> bool:
    """Return whether `item` holds several images, and not one."""
    images, _ = _separate_fields(item)
    is_sequence = isinstance(images, list) or (isinstance(images, tuple) and images is not item)  # not a triple
    return is_sequence or getattr(images, "ndim", 0) == 4


def parse_item(item: Any) -> tuple[Any, Any]:
    """Return the image and the target, which is None if the item has none."""
    image, target = _separate_fields(item)
    if not is_image(image):
        got = f"a batch of shape {tuple(image.shape)}" if getattr(image, "ndim", 0) == 4 else f"{item!r:.60}"
        raise InputError(f"an item must be an image, or a pair of an image and its target, got {got}.")
    return _move_to_cpu(image), _move_to_cpu(target)


def split_batch(batch: Any) -> list[tuple[Any, Any]]:
    """Return the image and the target of each item of a batch, as a collate function returns it."""
    if isinstance(batch, list) and all(map(_is_uncollated_item, batch)):
        return list(map(parse_item, batch))
    images, targets = _separate_fields(batch)
    if not is_batch(batch):
        raise InputError(f"a batch must be images, or a pair of images and their targets, got {batch!r:.60}.")
    return list(map(parse_item, zip(images, _split_targets(targets, len(images)), strict=True)))


def _is_uncollated_item(value: Any) -> bool:
    """Return whether an element of a list is an item, and not the images or the targets of a batch."""
    if isinstance(value, tuple):
        return len(value) == 2 and is_image(value[0])
    return is_image(_separate_fields(value)[0]) and not isinstance(value, list)


def _separate_fields(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and len(item) in (1, 2):
        return item[0], item[1] if len(item) == 2 else None
    if not isinstance(item, Mapping) or not (image_keys := [key for key in _IMAGE_KEYS if key in item]):
        return item, None
    fields = {key: value for key, value in item.items() if key != image_keys[0]}
    target_keys = [key for key in _TARGET_KEYS if key in fields]
    if len(target_keys) == 1 and "boxes" not in fields:
        return item[image_keys[0]], fields[target_keys[0]]
    return item[image_keys[0]], fields or None


def _split_targets(targets: Any, count: int) -> list[Any]:
    if targets is None:
        return [None] * count
    if isinstance(targets, Mapping):
        columns = [_split_targets(values, count) for values in targets.values()]
        return [dict(zip(targets, values, strict=True)) for values in zip(*columns, strict=True)]
    has_rows = isinstance(targets, tuple | list) or np.ndim(targets) > 0
    if not has_rows or len(targets) != count:
        raise InputError(f"a batch of {count} images must have one target for each, got {targets!r:.60}.")
    return list(targets)


def _move_to_cpu(value: Any) -> Any:
    """Return `value` with tensors that NumPy can read."""
    if isinstance(value, Mapping):
        return {key: _move_to_cpu(field) for key, field in value.items()}
    if isinstance(value, torch.Tensor) and (value.requires_grad or not value.is_cpu or value.dtype == torch.bfloat16):
        return value.detach().to("cpu", torch.float32 if value.dtype == torch.bfloat16 else value.dtype)
    return value
