"""Moves magnitude from weights into activations, where a channel has both small values and large weights.

A feature map has one int8 scale, so such a channel would round to zero while its weights take the range of their
filters. Multiplying the channel by a gain where it is produced, and dividing its weights by that gain, keeps the
function.
"""

from typing import assert_never

import torch
from torch import Tensor

from layers.ir.operators import (
    Conv,
    DepthToSpace,
    GlobalAvgPool,
    MaxPool,
    Multiply,
    Normalize,
    OnnxSubgraph,
    Pack,
    Pad,
    Resize,
    SelectChannels,
    Softmax,
    Unpack,
)
from layers.lowering.calibration import ChannelStatistics
from layers.lowering.lowered_graph import LoweredGraph
from layers.lowering.parameters import ConvParameters
from layers.lowering.scale_groups import ScaleGroup

MAX_GAIN = 2.0**24
# A depthwise filter or a product absorbs any gain, so its input may get a larger gain than weights require. That clips
# a channel whose range was underestimated, so the extra factor grows with the number of calibration images.
MAX_DEPTHWISE_FACTOR = 16
IMAGES_PER_DEPTHWISE_FACTOR = 4
# All channels of a SiLU or a hard-swish reach the same minimum, so gains must be free to extend the negative range.
MAX_NEGATIVE_FRACTION = 1 / 7  # of the positive range


def compute_channel_gains(
    lowered: LoweredGraph,
    int8_groups: list[ScaleGroup],
    statistics: dict[int, ChannelStatistics],
    sum_statistics: dict[int, ChannelStatistics],
    image_count: int,
) -> dict[int, Tensor]:
    """Return the per-channel gains of each value that needs any. All dictionaries are keyed by value index."""
    if not int8_groups:
        return {}
    device = next(iter(statistics.values())).mean.device
    gain_indices, unscalable_values = _assign_gain_indices(lowered, device)
    int8_values = frozenset().union(*int8_groups)
    gain_count = sum(map(len, gain_indices.values()))
    headroom = torch.full((gain_count,), MAX_GAIN, device=device)
    weight_ratios = torch.ones(gain_count, device=device)
    depthwise_factor = min(image_count / IMAGES_PER_DEPTHWISE_FACTOR, MAX_DEPTHWISE_FACTOR)
    extra_factors = torch.full((gain_count,), depthwise_factor, device=device)

    def limit_headroom(index: int, limits: Tensor) -> None:
        headroom.scatter_reduce_(0, gain_indices[index], limits.nan_to_num(MAX_GAIN), "amin")

    for index, indices in gain_indices.items():
        if index in unscalable_values or index not in int8_values:
            headroom[indices] = 1
    # No channel may exceed the range of its group.
    for group in int8_groups:
        high = torch.stack([statistics[index].maximum.max() for index in group]).max().clamp(min=0)
        low = (
            torch.stack([-statistics[index].minimum.min() for index in group])
            .max()
            .clamp(min=MAX_NEGATIVE_FRACTION * high)
        )
        for index in group:
            limit_headroom(index, high / statistics[index].maximum.clamp(min=0).abs())
            limit_headroom(index, low / statistics[index].minimum.clamp(max=0).abs())
    for node in lowered.nodes:
        if not isinstance(node, Conv):
            continue
        if node.target in int8_values and node.high is not None:
            limit_headroom(node.target, node.high / statistics[node.target].magnitude)
        if node.target in sum_statistics:
            magnitude = sum_statistics[node.target].magnitude
            limit_headroom(node.target, magnitude.max() / magnitude)
        if node.source in int8_values:
            parameters = lowered.conv_parameters[node.target]
            ratios = _compute_weight_ratios(node, parameters, statistics[node.source])
            weight_ratios.scatter_reduce_(0, gain_indices[node.source], ratios, "amax")
            if parameters.shape[1] > 1:
                extra_factors[gain_indices[node.source]] = 1

    gains = torch.minimum(headroom, weight_ratios)
    gains = torch.maximum(gains, torch.minimum(gains * extra_factors, headroom / 1.5))
    # Powers of two are exact in floating point, and leave ordinary channels unchanged.
    gains = gains.nan_to_num(1).clamp(1, MAX_GAIN).log2().floor().exp2()
    return {index: gains[indices] for index, indices in gain_indices.items() if gains[indices].max() > 1}


def _assign_gain_indices(lowered: LoweredGraph, device: torch.device) -> tuple[dict[int, Tensor], set[int]]:
    """Return a number for each channel of each map, equal where gains must be, and the values that can have none."""
    gain_indices: dict[int, Tensor] = {}
    unscalable: set[int] = set()
    multiplied_values = {node.source for node in lowered.nodes if isinstance(node, Multiply)}
    next_index = 0
    for node in lowered.nodes:
        inherited = None
        match node:
            case Conv():
                if node.residual is not None:
                    inherited = gain_indices[node.residual]
                    if node.activation and not node.is_residual_last:
                        unscalable.add(node.target)
            case GlobalAvgPool():
                # Only a squeeze-excite's map gains from scales of its own. Elsewhere they would cost an op in ONNX.
                inherited = None if node.source in multiplied_values else gain_indices[node.source]
            case MaxPool() | Pad() | Resize():
                inherited = gain_indices[node.source]
            case SelectChannels():
                inherited = torch.cat([gain_indices[index] for index in node.sources])
                inherited = inherited[lowered.selected_channels[node.target]]
            case Pack() | Normalize() | Multiply():
                pass
            case Softmax() | DepthToSpace() | Unpack() | OnnxSubgraph():
                unscalable.update(node.sources, node.targets)
            case _:
                assert_never(node)
        target = lowered.values[node.target]
        if target.is_packed:
            channel_count = target.shape[0]
            new_indices = torch.arange(next_index, next_index + channel_count, device=device)
            gain_indices[node.target] = new_indices if inherited is None else inherited
            next_index += channel_count
    return gain_indices, unscalable


def _compute_weight_ratios(node: Conv, parameters: ConvParameters, source: ChannelStatistics) -> Tensor:
    """Return each input channel's largest weight, relative to that of the channels that carry the signal."""
    device = source.mean.device
    filter_scales = parameters.compute_affine(device)[0].abs().view(-1, 1, 1, 1)
    magnitudes = parameters.compute_weight(device).abs().mul_(filter_scales)
    largest = magnitudes.reshape(node.groups, parameters.shape[0] // node.groups, -1).amax(1)
    largest = largest.view(len(source.mean), -1).amax(1)
    # A constant channel distorts the first average if its values are large, and the second if its weights are.
    energies = source.variance, source.variance + source.mean.square()
    typical = torch.fmin(*(largest @ energy / energy.sum() for energy in energies))
    return (largest / typical).nan_to_num(1)
