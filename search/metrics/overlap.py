"""IoU and F1, from each image's counts by class, so that no mask is kept."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int32]
"""[image, kind, class], where the kinds are the correct, the predicted and the expected pixels or labels."""


def count_pixels(predicted: NDArray[Any], expected: NDArray[Any], class_count: int) -> Counts:
    """Count the pixels of NHW masks. Those whose expected value is not below `class_count` are ignored."""
    counts = np.empty((len(predicted), 3, class_count), np.int32)
    for image_counts, prediction, mask in zip(counts, predicted, expected, strict=True):
        is_counted = mask < class_count
        prediction, mask = prediction[is_counted], mask[is_counted]
        image_counts[:] = [
            np.bincount(part, minlength=class_count) for part in (mask[prediction == mask], prediction, mask)
        ]
    return counts


def count_labels(predicted: NDArray[Any], expected: NDArray[Any]) -> Counts:
    """Count rows of 0 and 1."""
    return np.stack([predicted * expected, predicted, expected], 1).astype(np.int32)


def compute_iou(counts: Counts) -> NDArray[np.float64]:
    """Return each class's intersection over union, which is NaN for a class that is never expected."""
    correct, predicted, expected = counts.sum(0, np.int64)
    return np.where(expected > 0, correct / np.maximum(1, predicted + expected - correct), np.nan)


def compute_f1(counts: Counts) -> NDArray[np.float64]:
    """Return each class's F1 score, which is NaN for a class that is never expected."""
    iou = compute_iou(counts)
    return 2 * iou / (1 + iou)
