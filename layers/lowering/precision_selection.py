"""Chooses the few places of an int8 graph that need more precision, by the error that each causes for its time.

There are two upgrades: a layer's narrow weights get all eight bits, or a group of values becomes float32, and with it
the weights that read them. One backward pass estimates the effect of every rounding on the outputs.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from layers.ir.operators import Conv
from layers.lowering.interpreter import Interpreter
from layers.lowering.lowered_graph import LoweredGraph
from layers.lowering.quantization import compute_mean_error, quantize_weights
from layers.lowering.scale_groups import ScaleGroup

DEFAULT_MAX_ERROR = 0.15
"""The `measure_output_error` that an int8 graph may have."""

COMPARED_IMAGE_COUNT = 32
_PROBED_IMAGE_COUNT = 16
_PROBE_PIXELS = 200_000  # in one batch, which bounds the memory of the backward pass
_MIN_VARIATION_IMAGES = 4
_MIN_VARIATION = 0.01  # of an output's magnitude
_ERROR_MARGIN = 0.9  # by which each round aims below the limit

# What an upgrade adds, in cycles with AVX2. They are constants, so that every machine builds the same graph.
_WIDE_CYCLES_PER_MAC = 0.02
_FLOAT_CYCLES_PER_MAC = 0.04
_FLOAT_CYCLES_PER_WEIGHT = 0.2
_FLOAT_CYCLES_PER_VALUE = 0.2

Rounding = tuple[Literal["value", "narrow", "wide"], int]  # with a value's index, or a convolution's target


@dataclass(frozen=True)
class PrecisionPlan:
    int8_groups: list[ScaleGroup]
    wide_convs: frozenset[int] = frozenset()  # by target

    @property
    def int8_values(self) -> frozenset[int]:
        return frozenset().union(*self.int8_groups)


def measure_output_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the root mean square error of the worst output, relative to how much it varies between images."""
    errors = [(x - y).square().mean().sqrt() / _measure_variation(y) for x, y in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max().nan_to_num(math.inf))


def _measure_variation(outputs: Tensor) -> Tensor:
    magnitude = outputs.square().mean().sqrt().clamp(min=1e-20)
    if len(outputs) < _MIN_VARIATION_IMAGES:
        return magnitude
    return outputs.var(0).mean().sqrt().clamp(min=_MIN_VARIATION * magnitude)


class PrecisionSelector:
    def __init__(self, interpreter: Interpreter, images: Tensor, expected: list[Tensor]) -> None:
        """`interpreter` has a graph that is all int8, and `expected` holds the float32 outputs for `images`."""
        lowered = interpreter.lowered
        self._variances = _estimate_error_variances(interpreter, images[:_PROBED_IMAGE_COUNT], expected)
        self._value_sizes = [value.size for value in lowered.values]
        self._readers: dict[int, list[int]] = defaultdict(list)  # the targets of the convolutions of each value
        self._weight_counts: dict[int, int] = {}
        self._mac_counts: dict[int, int] = {}
        for node in lowered.nodes:
            if isinstance(node, Conv):
                weight = lowered.conv_parameters[node.target].compute_weight(interpreter.device)
                self._readers[node.source].append(node.target)
                self._weight_counts[node.target] = weight_count = int(weight.count_nonzero())
                self._mac_counts[node.target] = weight_count * math.prod(lowered.values[node.target].shape[1:])

    def raise_precision(self, plan: PrecisionPlan, error_ratio: float) -> PrecisionPlan:
        """Return a plan whose error is predicted to be under `error_ratio` times that of `plan`."""
        variance = sum(self._get_group_variance(plan, group) for group in plan.int8_groups)
        if not 0 < variance < math.inf:  # no gradient reaches the outputs
            return PrecisionPlan([])
        max_variance = variance * (_ERROR_MARGIN * error_ratio) ** 2
        while plan.int8_groups and variance > max_variance:
            _, saved_variance, plan = max(self._list_upgrades(plan), key=lambda upgrade: upgrade[0])
            variance -= saved_variance
        return plan

    def _get_group_variance(self, plan: PrecisionPlan, group: ScaleGroup) -> float:
        roundings: list[Rounding] = [("value", index) for index in group]
        roundings += [("wide" if conv in plan.wide_convs else "narrow", conv) for conv in self._list_readers(group)]
        return sum(self._variances[rounding] for rounding in roundings)

    def _list_readers(self, group: ScaleGroup) -> list[int]:
        return [conv for index in group for conv in self._readers[index]]

    def _list_upgrades(self, plan: PrecisionPlan) -> list[tuple[float, float, PrecisionPlan]]:
        """Return each possible upgrade's saved variance per cycle, its saved variance and its plan."""
        upgrades = []
        for group in plan.int8_groups:
            cycles = _FLOAT_CYCLES_PER_VALUE * sum(self._value_sizes[index] for index in group)
            for conv in self._list_readers(group):
                cycles += _FLOAT_CYCLES_PER_MAC * self._mac_counts[conv]
                cycles += _FLOAT_CYCLES_PER_WEIGHT * self._weight_counts[conv]
                saved = self._variances["narrow", conv] - self._variances["wide", conv]
                if conv not in plan.wide_convs and saved > 0:
                    wide_plan = replace(plan, wide_convs=plan.wide_convs | {conv})
                    upgrades.append((saved / (1 + _WIDE_CYCLES_PER_MAC * self._mac_counts[conv]), saved, wide_plan))
            saved = self._get_group_variance(plan, group)
            other_groups = [other for other in plan.int8_groups if other is not group]
            upgrades.append((saved / cycles, saved, replace(plan, int8_groups=other_groups)))
        return upgrades


def _estimate_error_variances(
    interpreter: Interpreter, images: Tensor, expected: list[Tensor]
) -> dict[Rounding, float]:
    """Return the variance that each rounding adds to the outputs, to first order and up to a common factor."""
    variances: dict[Rounding, float] = defaultdict(float)
    generator = torch.Generator().manual_seed(0)
    weights = [1 / (_measure_variation(output) * math.sqrt(output[0].numel())) for output in expected]
    for batch in images.split(max(1, _PROBE_PIXELS // math.prod(images.shape[2:]))):
        probing = _ProbingInterpreter(interpreter.lowered, interpreter.device)
        with torch.enable_grad():
            # The square of a random projection is an unbiased estimate of a squared norm.
            projections = [
                (output * torch.randn(output.shape, generator=generator).sign().to(output.device)).sum() * weight
                for output, weight in zip(probing.run_graph(batch), weights, strict=True)
            ]
            projection = torch.stack(projections).sum()
        if not projection.requires_grad:
            break
        gradients = torch.autograd.grad(projection, list(probing.probes.values()), materialize_grads=True)
        for rounding, gradient in zip(probing.probes, gradients, strict=True):
            variances[rounding] += float(gradient.square().sum())
    return variances


class _ProbingInterpreter(Interpreter):
    """Runs in float32, and adds each rounding's error times a probe of zeros, whose gradient is that error's effect."""

    def __init__(self, lowered: LoweredGraph, device: torch.device) -> None:
        super().__init__(lowered, device)
        self.probes: dict[Rounding, Tensor] = {}
        self._copied_values = lowered.copied_values

    def round_value(self, index: int, tensor: Tensor) -> Tensor:
        if not self.lowered.values[index].int8 or index in self._copied_values:
            return tensor
        error = super().round_value(index, tensor.detach()) - tensor.detach()
        return torch.addcmul(tensor, error, self._create_probe(("value", index), *tensor.shape[:2], 1, 1))

    def compute_conv_parameters(self, node: Conv) -> tuple[Tensor, Tensor]:
        parameters = self.lowered.conv_parameters[node.target]
        with torch.no_grad():
            exact_weight = parameters.compute_weight(self.device).detach()
            scale, bias, shift = parameters.compute_affine(self.device)
        weight = exact_weight
        if parameters.tap_means is not None:
            roundings: list[Rounding] = [("narrow", node.target), ("wide", node.target)]
            for rounding in roundings if parameters.has_narrow_weights else roundings[:1]:
                is_narrow = parameters.has_narrow_weights and rounding[0] == "narrow"
                quantized, steps = quantize_weights(exact_weight, parameters.weight_limits, is_narrow)
                probe = self._create_probe(rounding, len(weight), 1, 1, 1)
                weight = torch.addcmul(weight, quantized * steps.view(-1, 1, 1, 1) - exact_weight, probe)
                bias = bias + probe.flatten() * scale * compute_mean_error(
                    exact_weight, quantized, steps, parameters.tap_means
                )
            if not parameters.has_narrow_weights:
                self.probes["wide", node.target] = probe
        return weight, torch.stack([scale, bias, shift])

    def _create_probe(self, rounding: Rounding, *shape: int) -> Tensor:
        self.probes[rounding] = torch.zeros(shape, device=self.device, requires_grad=True)
        return self.probes[rounding]
