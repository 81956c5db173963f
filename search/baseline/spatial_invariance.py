"""Infers whether flips preserve the classes of masks or boxes, which move with their image."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from search.baseline.label_invariance import LabelInvariance, find_mirrored_names
from search.data.geometry import IGNORED_PIXEL

_MIN_IMAGE_COUNT = 8
_MIN_Z_SCORE = 4
_MIN_OFFSET = 0.04  # of the image's width


def infer_spatial_augmentation(targets: Any, width: int, classes: Sequence[str]) -> LabelInvariance:
    """Disable flips if a class keeps to one side, as a left eye or a lane does. `targets` are masks or boxes."""
    evidence = find_mirrored_names(classes)
    for label, centers in _list_centers(targets).items():
        offsets = np.array(centers) / width - 0.5
        min_offset = max(_MIN_OFFSET, _MIN_Z_SCORE * offsets.std() / np.sqrt(len(offsets)))
        if not evidence and len(offsets) >= _MIN_IMAGE_COUNT and abs(offsets.mean()) > min_offset:
            name = classes[label] if label < len(classes) else label
            evidence = f"the class {name} is mostly on the {'left' if offsets.mean() < 0 else 'right'}"
    return LabelInvariance(not evidence, True, evidence or "the targets move with the image, and no class has a side")


def _list_centers(targets: Any) -> dict[int, list[float]]:
    """Return each class's mean x in each image that has it."""
    centers = defaultdict(list)
    for target in targets:
        if isinstance(target, dict):
            labels, x = target["labels"], target["boxes"][:, 0::2].mean(1)
        else:
            is_labeled = target != IGNORED_PIXEL
            labels, x = target[is_labeled], is_labeled.nonzero()[1] + 0.5
        for label in np.unique(labels).tolist():
            centers[label].append(float(x[labels == label].mean()))
    return centers
