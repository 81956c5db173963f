"""Runs a lowered graph on real images to set its gate densities and, for int8, its scales, gains and weight limits."""

import logging
import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from layers.errors import GraphError
from layers.ir.graph import INPUT
from layers.ir.operators import Activation, Conv
from layers.lowering.calibration import ChannelStatistics, compute_tap_moments, compute_weight_limits, measure_channels
from layers.lowering.equalization import compute_channel_gains
from layers.lowering.interpreter import Interpreter
from layers.lowering.precision_selection import (
    COMPARED_IMAGE_COUNT,
    PrecisionPlan,
    PrecisionSelector,
    measure_output_error,
)
from layers.lowering.quantization import SIGNED_ZERO_POINT, calibrate_range
from layers.lowering.scale_groups import find_int8_groups

logger = logging.getLogger(__name__)

# Outside these inputs, an activation is constant to within an int8 step.
_ACTIVATION_DOMAINS: dict[Activation, tuple[float, float]] = {
    "sigmoid": (-7, 7),
    "hardsigmoid": (-3, 3),
    "silu": (-8, math.inf),
    "gelu": (-4, math.inf),
    "gelu_tanh": (-4, math.inf),
    "hardswish": (-3, math.inf),
    "prelu": (-math.inf, math.inf),
}


@dataclass
class _Measurements:
    """What a float32 run on the calibration images showed. The dictionaries are keyed by value index."""

    image_count: int
    outputs: list[Tensor] = field(default_factory=list)
    values: dict[int, ChannelStatistics] = field(default_factory=dict)
    sums: dict[int, ChannelStatistics] = field(default_factory=dict)  # of convolutions, before they add a residual


def calibrate_graph(interpreter: Interpreter, images: Tensor, int8: bool, max_error: float | None) -> None:
    """Calibrate `interpreter.lowered` in place. An fp32 graph without gates needs nothing, and is not run.

    In int8, precision is raised where it helps most until `measure_output_error` is at most `max_error`, if given.
    """
    lowered = interpreter.lowered
    has_gates = any(isinstance(node, Conv) and node.gate is not None for node in lowered.nodes)
    if not int8 and not has_gates:
        return
    plan = PrecisionPlan(find_int8_groups(lowered) if int8 else [])
    measurements = _measure_graph(interpreter, images, plan.int8_values)
    _apply_plan(interpreter, plan, measurements)
    if max_error is None:
        return

    images = images[:COMPARED_IMAGE_COUNT]
    expected = [output[:COMPARED_IMAGE_COUNT] for output in measurements.outputs]
    selector = None
    while plan.int8_groups and (error := measure_output_error(interpreter.run_graph(images), expected)) > max_error:
        selector = selector or PrecisionSelector(interpreter, images, expected)
        plan = selector.raise_precision(plan, max_error / error)
        _apply_plan(interpreter, plan, measurements)
    if selector:
        names = [node.name for node in lowered.nodes if isinstance(node, Conv) and node.source not in plan.int8_values]
        logger.info("To keep the outputs' error under %g, these layers run in fp32: %s", max_error, ", ".join(names))


def _measure_graph(interpreter: Interpreter, images: Tensor, int8_values: frozenset[int]) -> _Measurements:
    """Measure the values that are to be int8, and set the gate densities."""
    lowered = interpreter.lowered
    measurements = _Measurements(len(images))
    tensors = {INPUT: images}
    for node_index, node in enumerate(lowered.nodes):
        if isinstance(node, Conv):
            sums = interpreter.compute_sums(node, tensors)
            if node.gate is not None:
                gate_density = float((tensors[node.gate] > 0).float().mean())
                lowered.nodes[node_index] = replace(node, gate_density=gate_density)
            elif node.source in int8_values:
                _measure_sums(interpreter, node, sums, tensors, measurements)
            tensors[node.target] = interpreter.apply_epilogue(node, sums, tensors)
        else:
            tensors.update(zip(node.targets, interpreter.run_node(node, tensors), strict=True))
        if lowered.values[node.target].is_packed:
            tensors[node.target] = tensors[node.target].contiguous(memory_format=torch.channels_last)  # for speed
        if node.target in int8_values:
            measurements.values[node.target] = measure_channels(tensors[node.target])
            if not measurements.values[node.target].variance.isfinite().all():
                raise GraphError(f"int8 calibration failed: {node.name!r} overflows or gives NaN on the images")
        interpreter.release_tensors(node, tensors)
    measurements.outputs = [tensors[index] for index in lowered.outputs]
    return measurements


def _measure_sums(
    interpreter: Interpreter, node: Conv, sums: Tensor, tensors: dict[int, Tensor], measurements: _Measurements
) -> None:
    """Measure a convolution's result before its residual or activation, where ONNX Runtime must quantize it."""
    if node.residual is not None and not node.is_residual_last:
        if node.low is not None:
            # The ReLU discards what is below this, so a dead channel's large negative sums need no range.
            sums = sums.clamp(min=node.low - tensors[node.residual].amax((0, 2, 3), keepdim=True))
        measurements.sums[node.target] = measure_channels(sums)
    else:
        pixels = sums.movedim(1, -1).flatten(0, 2)
        clamp = -math.inf if node.low is None else node.low, node.high
        domain = _ACTIVATION_DOMAINS[node.activation] if node.activation else clamp
        ranges = torch.stack([pixels.amin(0), pixels.amax(0)]).clamp(*domain)
        interpreter.lowered.conv_parameters[node.target].sum_ranges = ranges


def _apply_plan(interpreter: Interpreter, plan: PrecisionPlan, measurements: _Measurements) -> None:
    """Set the gains, the scales of values and the limits of weights, in place of any earlier ones."""
    lowered = interpreter.lowered
    for parameters in lowered.conv_parameters.values():
        parameters.source_gains = parameters.affine_gains = None
    gains = compute_channel_gains(
        lowered, plan.int8_groups, measurements.values, measurements.sums, measurements.image_count
    )
    lowered.gains = gains
    statistics = {index: measurements.values[index].apply_gains(gains.get(index)) for index in plan.int8_values}

    lowered.values[:] = [replace(value, scale=None, zero=0) for value in lowered.values]
    copied_values = lowered.copied_values
    for group in plan.int8_groups:
        scale, zero_point = calibrate_range([statistics[index] for index in sorted(group - copied_values)])
        for index in group:
            lowered.values[index] = replace(lowered.values[index], scale=scale, zero=zero_point)

    for node_index, node in enumerate(lowered.nodes):
        if not isinstance(node, Conv):
            continue
        parameters = lowered.conv_parameters[node.target]
        parameters.source_gains = gains.get(node.source)
        parameters.affine_gains = None if node.activation else gains.get(node.target)
        parameters.activation_gains = gains.get(node.target) if node.activation else None
        parameters.tap_means = sum_scale = None
        if node.source in statistics:
            source_size = lowered.values[node.source].shape[1:]
            parameters.tap_means, tap_variance = compute_tap_moments(node, statistics[node.source], source_size)
            parameters.weight_limits = compute_weight_limits(
                parameters.compute_weight(interpreter.device), tap_variance
            )
            # Depthwise kernels widen their operands, and so never overflow.
            is_depthwise = 1 < node.groups == parameters.shape[0] and parameters.shape[1] == 1
            parameters.has_narrow_weights = not (
                is_depthwise or parameters.layer is None or node.target in plan.wide_convs
            )
            if node.target in measurements.sums:
                sums = measurements.sums[node.target].apply_gains(parameters.affine_gains)
                sum_scale, _ = calibrate_range([sums], (SIGNED_ZERO_POINT,))
        lowered.nodes[node_index] = replace(node, sum_scale=sum_scale)
