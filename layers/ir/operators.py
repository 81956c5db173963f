"""The operators of a graph, each with its fields and its validity rules.

Each backend dispatches on `Operator` with an exhaustive `match`, so mypy reports the backends that lack a new member.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from layers.ir.constraints import (
    MAX_ELEMENTS,
    MAX_PADDING,
    MAX_STRIDE,
    is_finite_number,
    is_int_in_range,
    is_optional_scale,
    require,
)
from layers.ir.node import Node, ScalePreserving, Value, Window
from layers.ir.onnx_checks import check_self_contained

if TYPE_CHECKING:
    from layers.ir.graph import Graph

Activation = Literal["sigmoid", "silu", "gelu", "gelu_tanh", "hardswish", "hardsigmoid", "prelu"]
PaddingMode = Literal["constant", "reflect", "replicate"]
ResizeMode = Literal["nearest", "bilinear"]


@dataclass(frozen=True)
class Pack(Node):
    """Converts an unpacked value to a packed one of the same size.

    If the target is int8, its channels are first multiplied by the optional array `gains`.
    """

    def validate(self, graph: "Graph") -> None:
        source, target = self._check_operands(graph, is_source_packed=False)
        require(source.size == target.size, f"cannot reshape {source.shape} to {target.shape}")
        require(target.int8 or not graph.has_array(self, "gains"), "has gains, but does not quantize")
        self._check_gains(graph)


@dataclass(frozen=True)
class Unpack(Node):
    """Converts a packed value to an unpacked one of the same size."""

    def validate(self, graph: "Graph") -> None:
        source, target = self._check_operands(graph, is_target_packed=False)
        require(source.size == target.size, f"cannot reshape {source.shape} to {target.shape}")


@dataclass(frozen=True)
class GlobalAvgPool(Node):
    """Averages each channel over its pixels, and multiplies it by the optional array `gains`."""

    def validate(self, graph: "Graph") -> None:
        source, target = self._check_operands(graph)
        require(target.shape == (source.shape[0], 1, 1), f"cannot average {source.shape} into {target.shape}")
        self._check_gains(graph)


@dataclass(frozen=True)
class OnnxSubgraph(Node):
    """Runs ops that have no kernel, on unpacked values. Its array `onnx` is a serialized ONNX model."""

    def validate(self, graph: "Graph") -> None:
        operands = [graph.values[index] for index in self.sources + self.targets]
        require(not any(value.is_packed for value in operands), "its sources and targets must be unpacked")
        check_self_contained(self._check_array(graph, "onnx", None, np.uint8).tobytes())


@dataclass(frozen=True)
class MaxPool(Window, ScalePreserving):
    """Takes the maximum of each window. Padding counts as zero, so a padded pool needs a non-negative source."""

    def validate(self, graph: "Graph") -> None:
        source, target = self._check_spatial_operands(graph)
        self._check_window(source, target, max_kernel_size=MAX_STRIDE)
        require(self.dilation == (1, 1), f"dilation must be (1, 1), got {self.dilation}")


@dataclass(frozen=True)
class Conv(Window):
    """Computes `clamp((conv(source) * scale + bias) * gate + shift + residual, low, high)`.

    An `activation` replaces the clamp, and with `is_residual_last` it precedes the residual. The arrays:

    - `affine`: [scale, bias, shift] by filter.
    - `weights`: int8 if the source is. Either [filters, channels, height, width] or, with `starts` and `columns`,
      the values of compressed sparse rows.
    - `source_means`, optional: each input channel's mean, which corrects the bias when int8 weights are rounded to
      seven bits.
    - `pixel_factors`, optional: a constant [height, width] map in place of the gate, for an average pool's edges.
    - `slopes`: those of a PReLU, by filter.
    - `gains`, optional: factors on the result of `activation`, by filter.
    - `sum_ranges`, optional: [minimum, maximum] by filter, before any clamp, activation or gains, for engines that
      quantize there.
    """

    groups: int = 1
    residual: int | None = None
    gate: int | None = None
    gate_density: float = 1.0
    low: float | None = None
    high: float | None = None
    activation: Activation | None = None
    is_residual_last: bool = False
    sum_scale: float | None = None  # for engines that must quantize before they add the residual

    @property
    def reads(self) -> tuple[int, ...]:
        return tuple(index for index in (self.source, self.residual, self.gate) if index is not None)

    def validate(self, graph: "Graph") -> None:
        source, target = self._check_operands(graph)
        self._check_window(source, target, max_kernel_size=MAX_ELEMENTS)
        channel_count = source.shape[0]
        filter_count = target.shape[0]
        require(
            is_int_in_range(self.groups, 1, channel_count)
            and channel_count % self.groups == 0
            and filter_count % self.groups == 0,
            f"{self.groups} groups do not divide its channels",
        )
        self._check_epilogue(graph, target)
        shape = graph.get_filter_shape(self)
        require(math.prod(shape) <= MAX_ELEMENTS, f"has more than {MAX_ELEMENTS:,} weights")
        self._check_array(graph, "affine", (3, filter_count), np.float32)
        if graph.has_array(self, "source_means"):
            self._check_array(graph, "source_means", (channel_count,), np.float32)
        dtype = np.int8 if source.int8 else np.float32
        if graph.is_sparse(self):
            self._check_sparse_weights(graph, shape, dtype)
        else:
            self._check_array(graph, "weights", shape, dtype)

    def _check_epilogue(self, graph: "Graph", target: Value) -> None:
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        require(all(map(is_finite_number, bounds)), "low and high must be finite numbers")
        require(self.activation in (None, *get_args(Activation)), f"activation must be one of {get_args(Activation)}")
        require(not (self.activation and bounds), "has both an activation and a clamp")
        require(
            self.is_residual_last is False or (self.is_residual_last is True and self.activation),
            "is_residual_last needs an activation",
        )
        if graph.has_array(self, "pixel_factors"):
            require(self.gate is None, "has both pixel_factors and a gate")
            self._check_array(graph, "pixel_factors", target.shape[1:], np.float32)
        if self.activation == "prelu":
            self._check_array(graph, "slopes", target.shape[:1], np.float32)
        require(self.activation or not graph.has_array(self, "gains"), "has gains, but no activation")
        self._check_gains(graph)
        if graph.has_array(self, "sum_ranges"):
            self._check_array(graph, "sum_ranges", (2, target.shape[0]), np.float32)
        require(is_finite_number(self.gate_density), "gate_density must be a finite number")
        require(is_optional_scale(self.sum_scale), "sum_scale must be a positive number")
        if self.residual is not None:
            residual = graph.values[self.residual]
            require(
                residual.is_packed and residual.shape == target.shape, f"cannot add {residual.shape} to {target.shape}"
            )
        if self.gate is not None:
            gate = graph.values[self.gate]
            shared_shape = (1, *target.shape[1:])
            require(
                gate.is_packed and not gate.int8 and gate.shape in (target.shape, shared_shape),
                f"a gate for {target.shape} must be packed float32 of that size, got {gate.shape}",
            )

    def _check_sparse_weights(self, graph: "Graph", shape: tuple[int, ...], dtype: type) -> None:
        weights = self._check_array(graph, "weights", None, dtype)
        columns = self._check_array(graph, "columns", weights.shape, np.uint16, np.int32).astype(np.int64)
        starts = self._check_array(graph, "starts", (shape[0] + 1,), np.int32).astype(np.int64)
        require(
            starts[0] == 0 and starts[-1] == len(weights) and (np.diff(starts) >= 0).all(),
            "its starts are out of order",
        )
        filter_size = math.prod(shape[1:])
        require(((columns >= 0) & (columns < filter_size)).all(), f"an index is out of range [0, {filter_size})")
        rows, _, _ = graph.list_weight_entries(self)
        require((np.diff(rows * filter_size + columns) > 0).all(), "its indices must increase within each filter")


@dataclass(frozen=True)
class Multiply(Node):
    """Multiplies its first source by its second, and by the optional array `gains` of its channels.

    The second is float32, and may lack the channel axis or both others.
    """

    def validate(self, graph: "Graph") -> None:
        require(len(self.sources) == 2 and len(self.targets) == 1, "needs two sources and one target")
        source, factor, target = (graph.values[index] for index in self.sources + self.targets)
        require(source.is_packed and factor.is_packed and target.is_packed, "needs packed values")
        require(
            source.shape == target.shape and factor.shape in list_factor_shapes(source.shape) and not factor.int8,
            f"cannot multiply {source.shape} by {factor} into {target.shape}",
        )
        self._check_gains(graph)


def list_factor_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the shapes by which a map of `shape` can be multiplied."""
    return [shape, (shape[0], 1, 1), (1, *shape[1:])]


@dataclass(frozen=True)
class Normalize(Node):
    """Normalizes a float32 map to zero mean and unit variance, and applies its array `affine`: [scale, shift].

    The statistics are of each of `groups` groups of whole channels or, if that is None, of each pixel's channels.
    """

    groups: int | None = None
    epsilon: float = 1e-5

    def validate(self, graph: "Graph") -> None:
        source, target = self._check_operands(graph)
        channel_count = source.shape[0]
        require(source.shape == target.shape and not source.int8, "needs a float32 source of its target's shape")
        require(
            self.groups is None or (is_int_in_range(self.groups, 1, channel_count) and not channel_count % self.groups),
            f"{self.groups} groups do not divide its channels",
        )
        require(is_finite_number(self.epsilon) and self.epsilon >= 0, "epsilon must be a non-negative number")
        self._check_array(graph, "affine", (2, channel_count), np.float32)


@dataclass(frozen=True)
class Softmax(Node):
    """Computes the softmax of each pixel's channels in a float32 map, or its logarithm."""

    is_log: bool = False

    def validate(self, graph: "Graph") -> None:
        source, target = self._check_operands(graph)
        require(source.shape == target.shape and not source.int8, "needs a float32 source of its target's shape")
        require(isinstance(self.is_log, bool), "is_log must be a bool")


@dataclass(frozen=True)
class SelectChannels(ScalePreserving):
    """Concatenates its sources' channels, and takes those of its array `channels`. So it also splits and shuffles."""

    def validate(self, graph: "Graph") -> None:
        self._check_scales(graph)
        shapes = [graph.values[index].shape for index in self.sources]
        target = graph.values[self.target]
        require(all(shape[1:] == target.shape[1:] for shape in shapes), f"cannot select {target.shape} from {shapes}")
        channels = self._check_array(graph, "channels", target.shape[:1], np.int32)
        channel_count = sum(shape[0] for shape in shapes)
        require(((channels >= 0) & (channels < channel_count)).all(), f"an index is out of range [0, {channel_count})")


@dataclass(frozen=True)
class Pad(ScalePreserving):
    """Pads a map as `F.pad` does, with zeros in the constant mode. A negative size crops it."""

    sizes: tuple[int, ...] = (0, 0, 0, 0)  # left, right, top, bottom
    mode: PaddingMode = "constant"

    def validate(self, graph: "Graph") -> None:
        source, target = self._check_spatial_operands(graph)
        require(self.mode in get_args(PaddingMode), f"mode must be one of {get_args(PaddingMode)}")
        is_valid = len(self.sizes) == 4 and all(
            is_int_in_range(size, -MAX_ELEMENTS, MAX_PADDING) for size in self.sizes
        )
        require(is_valid, f"sizes must be four ints up to {MAX_PADDING}, got {self.sizes}")
        _, height, width = source.shape
        left, right, top, bottom = self.sizes
        require(
            target.shape[1:] == (height + top + bottom, width + left + right),
            f"its sizes do not map {source.shape} to {target.shape}",
        )
        can_reflect = max(left, right) < width and max(top, bottom) < height
        require(self.mode != "reflect" or can_reflect, f"cannot reflect {source.shape} by {self.sizes}")


@dataclass(frozen=True)
class Resize(ScalePreserving):
    """Resizes a map to its target's size, as `F.interpolate` does."""

    mode: ResizeMode = "nearest"
    align_corners: bool = False

    def validate(self, graph: "Graph") -> None:
        self._check_spatial_operands(graph)
        require(self.mode in get_args(ResizeMode), f"mode must be one of {get_args(ResizeMode)}")
        require(isinstance(self.align_corners, bool), "align_corners must be a bool")


@dataclass(frozen=True)
class DepthToSpace(ScalePreserving):
    """Interleaves the `factor`² phases of a map, whose channels are [y phase, x phase, channel].

    The result is cropped to the target's shape. A phase has a multiple of four channels.
    """

    factor: int = 2

    def validate(self, graph: "Graph") -> None:
        source, target = self._check_operands(graph)
        self._check_scales(graph)
        require(is_int_in_range(self.factor, 1, MAX_STRIDE), f"factor must be in [1, {MAX_STRIDE}]")
        channel_count, height, width = source.shape
        limits = channel_count // self.factor**2, height * self.factor, width * self.factor
        require(
            channel_count % (4 * self.factor**2) == 0 and (np.array(target.shape) <= limits).all(),
            f"cannot interleave {source.shape} into {target.shape}",
        )


Operator = (
    Pack
    | Unpack
    | GlobalAvgPool
    | OnnxSubgraph
    | MaxPool
    | Conv
    | Multiply
    | Normalize
    | Softmax
    | SelectChannels
    | Pad
    | Resize
    | DepthToSpace
)
