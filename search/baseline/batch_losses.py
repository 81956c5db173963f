"""Reduces a batch's outputs to its losses, so that examining a model keeps no map of any image."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layers.error_context import error_key
from layers.ir.output_structure import map_leaves, subsample_map
from search.metrics.detection import AveragePrecision
from search.training.predictions import detect_objects
from search.training.task import Task, convert_to_tensors

_SHIFT_COUNT = 7  # pairings with other images' targets, which is below the smallest batch's size


def has_loss(task: Task) -> bool:
    """Return whether `compute_batch_losses` can judge the task's outputs."""
    return task.loss is not None or task.accuracy_kind in ("map", "map50")


def compute_batch_losses(task: Task, outputs: Any, targets: Any) -> Tensor:
    """Return the same row for each image: the batch's loss, and then its losses with other images' targets."""
    image_count = len(targets)
    if task.type == "segmentation":  # a grid of the pixels says as much, at a fraction of the cost
        outputs, targets = map_leaves(subsample_map, outputs), subsample_map(targets[:, None])[:, 0]
    compute_loss = _bind_loss(task, outputs, targets)
    shifts = [0, *(1 + index % max(1, image_count - 1) for index in range(_SHIFT_COUNT))]
    losses = {shift: compute_loss(np.roll(np.arange(image_count), shift).tolist()) for shift in set(shifts)}
    return torch.tensor([losses[shift] for shift in shifts]).expand(image_count, -1)


def _bind_loss(task: Task, outputs: Any, targets: Any) -> Callable[[list[int]], float]:
    """Return the loss as a function of the order of the outputs' rows. A detector without one has 1 - mAP50."""
    if task.loss:
        tensors = convert_to_tensors(targets)

        def compute_loss(rows: list[int]) -> float:
            with error_key("task.loss"):
                return float(task.compute_loss(map_leaves(itemgetter(rows), outputs), tensors))

        return compute_loss
    detections = detect_objects(task, map_leaves(Tensor.numpy, outputs))

    def compute_miss_rate(rows: list[int]) -> float:
        precision = AveragePrecision([detections[row] for row in rows], targets, is_strict=False)
        by_class = precision.compute_by_class(np.arange(len(rows)))
        return 1 - float(np.nanmean(by_class)) if np.isfinite(by_class).any() else 1

    return compute_miss_rate
