"""Chooses how to quantize a convolution's sums, which ONNX Runtime cannot pass to float32 ops unrounded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.ir.graph import Graph
from layers.ir.operators import Conv, Unpack

_RANGE_MARGIN = 1.25  # one channel's range varies more between images than that of the whole map
_MAX_SCALE_RATIO = 256  # between channels, since one that was nearly constant in calibration may vary on other images
_MAX_SHARED_SCALE_LOSS = 1.5  # the growth in rounding error that is accepted to save a multiplication


@dataclass(frozen=True)
class SumQuantization:
    """The sums are divided by `factors`, if any, and quantized. They are multiplied again after dequantization."""

    scale: float
    zero_point: int
    factors: NDArray[np.float32] | None = None  # by filter


def choose_sum_quantization(graph: Graph, node: Conv) -> SumQuantization | None:
    """Return the quantization of an int8 convolution's sums, or None if they need none or their range is unknown."""
    if node.sum_scale is not None:
        return SumQuantization(node.sum_scale, 128)
    target = graph.values[node.target]
    if target.scale is not None and not node.activation:
        # ONNX Runtime fuses a clamp only if the target's range implies it. Rounding before the clamp loses nothing.
        is_low_implied = node.low is None or node.low < (0.5 - target.zero) * target.scale
        is_high_implied = node.high is None or node.high > (254.5 - target.zero) * target.scale
        is_needed = node.residual is None and not (is_low_implied and is_high_implied)
        return SumQuantization(target.scale, target.zero) if is_needed else None
    is_output = any(isinstance(reader, Unpack) and reader.source == node.target for reader in graph.nodes)
    if not graph.has_array(node, "sum_ranges") or (is_output and not node.activation):
        return None
    lows, highs = graph.get_array(node, "sum_ranges").astype(np.float64)
    lows, highs = np.minimum(lows, 0), np.maximum(highs, 1e-6)
    [shared_scale], shared_zero_point = _fit_ranges(lows.min(keepdims=True), highs.max(keepdims=True), np.zeros(1))

    min_scales = np.full(len(lows), shared_scale / _MAX_SCALE_RATIO)
    if target.scale is not None:  # much finer steps than the target's would only clip what it can hold
        min_scales = np.minimum(target.scale / graph.get_gains(node), shared_scale)
    scales, zero_point = _fit_ranges(lows, np.minimum(highs * _RANGE_MARGIN, highs.max()), min_scales)
    if np.mean((shared_scale / scales) ** 2) <= _MAX_SHARED_SCALE_LOSS**2:
        return SumQuantization(float(shared_scale), shared_zero_point)
    return SumQuantization(1, zero_point, scales.astype(np.float32))


def _fit_ranges(lows: NDArray[Any], highs: NDArray[Any], min_scales: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """Return the scale of each range, and the zero point that they share, with the smallest geometric mean."""
    zero_points = np.arange(1 if lows.any() else 0, 255)[:, None]
    scales = np.maximum(np.maximum(highs / (255 - zero_points), -lows / np.maximum(zero_points, 1)), min_scales)
    best_index = np.log(scales).sum(1).argmin()
    return scales[best_index], int(zero_points[best_index, 0])
