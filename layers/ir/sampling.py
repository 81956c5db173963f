"""The source coordinates of each target row or column of a Resize or a Pad, as PyTorch computes them."""

import numpy as np
from numpy.typing import NDArray

from layers.ir.operators import PaddingMode

Indices = NDArray[np.int64]


def compute_nearest_indices(source_length: int, target_length: int) -> Indices:
    step = np.float32(source_length) / np.float32(target_length)
    return (np.arange(target_length, dtype=np.float32) * step).astype(np.int64).clip(max=source_length - 1)


def compute_bilinear_indices(
    source_length: int, target_length: int, align_corners: bool
) -> tuple[Indices, Indices, NDArray[np.float32]]:
    """Return the two neighbours of each target index, and the weight of the second."""
    indices = np.arange(target_length)
    if align_corners:
        coordinates = indices * ((source_length - 1) / max(target_length - 1, 1))
    else:
        coordinates = (indices + 0.5) * (source_length / target_length) - 0.5
    coordinates = coordinates.clip(0, source_length - 1)
    first = coordinates.astype(np.int64)
    return first, (first + 1).clip(max=source_length - 1), (coordinates - first).astype(np.float32)


def compute_padded_indices(source_length: int, before: int, after: int, mode: PaddingMode) -> Indices:
    """Return each target index's source index. Constant padding reads the border, at -1 and at `source_length`."""
    indices = np.arange(-before, source_length + after)
    last = source_length - 1
    if mode == "reflect":
        return last - np.abs(last - np.abs(indices))
    return indices.clip(0, last) if mode == "replicate" else indices.clip(-1, source_length)
