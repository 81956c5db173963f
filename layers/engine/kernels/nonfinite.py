"""Propagates NaN and infinity from inputs to outputs. Rounding to int8, max pooling and closed gates all drop them.

Memory layout: the inputs and the outputs are contiguous float32 batches, flattened to one dimension.
"""

from typing import Any

import numba as nb
import numpy as np

from layers.engine.codegen.caching import compile_nogil
from layers.engine.codegen.jit import set_cache_name

_EXPONENT_MASK = 0x7F800000  # all of these bits are set in NaN and in infinity


@compile_nogil(nb.void(nb.types.Array(nb.float32, 1, "C", readonly=True), nb.float32[::1], nb.int64))
@set_cache_name
def propagate_nonfinite(inputs: Any, outputs: Any, image_count: int) -> None:
    """Set to NaN the outputs of each image that has a non-finite input."""
    input_size = len(inputs) // image_count
    output_size = len(outputs) // image_count
    for image in range(image_count):
        bits = inputs[image * input_size : (image + 1) * input_size].view(np.int32)
        max_exponent = np.int32(0)
        for index in range(len(bits)):
            max_exponent = max(max_exponent, np.int32(bits[index] & _EXPONENT_MASK))
        if max_exponent == _EXPONENT_MASK:
            outputs[image * output_size : (image + 1) * output_size] = np.nan
