"""Validates a model's thread count and batches. It imports no operator, so that a compiled library starts quickly."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.errors import InputError
from layers.ir.constraints import is_int_in_range

MAX_THREADS = 256


def check_thread_count(threads: Any) -> int:
    """Return `threads`, or raise InputError if it is not an int in [1, MAX_THREADS]."""
    if not is_int_in_range(threads, 1, MAX_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, got {threads!r}")
    return int(threads)


def check_batch(batch: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return `batch` as a contiguous, aligned array of inputs of `shape`. It is copied only if necessary."""
    images = np.asarray(batch)
    if images.dtype != np.float32:
        raise TypeError(f"the batch must be normalised float32, got {images.dtype}")
    if images.shape[1:] != shape:
        raise InputError(f"the batch must have shape (N, {', '.join(map(str, shape))}), got {images.shape}")
    return images if images.flags.c_contiguous and images.flags.aligned else images.copy()
