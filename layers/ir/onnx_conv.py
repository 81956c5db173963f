"""Writes a Conv node as ONNX, with dense weights."""

import math
from typing import Any, Literal, assert_never

import numpy as np
from numpy.typing import NDArray

from layers.ir.constraints import MAX_NARROW_WEIGHT
from layers.ir.graph import Graph
from layers.ir.onnx_builder import OnnxBuilder, get_window_attributes
from layers.ir.onnx_sums import choose_sum_quantization
from layers.ir.operators import Conv

WeightFormat = Literal["int8", "int7", "uint8"]
"""How int8 weights are written that use all eight bits.

On x86 without VNNI, engines add pairs of products of uint8 activations and `int8` weights in 16 bits, which
saturates. `int7` is as fast and does not saturate, but loses a bit. `uint8` is exact, and slower.
"""

# Sums that are rounded before a residual is added may have steps of up to this fraction of the result's.
_MAX_SUM_SCALE_RATIO = 0.75


def _halve_weights(weights: NDArray[np.int8]) -> NDArray[np.int8]:
    """Return half of each weight. Odd ones round up and down in turn, so that the errors in a filter cancel."""
    half_sums = weights.reshape(len(weights), -1).cumsum(1, dtype=np.int32) >> 1
    return np.diff(half_sums, axis=1, prepend=np.int32(0)).astype(np.int8).reshape(weights.shape)


class ConvWriter:
    """With `is_for_onnxruntime`, an int8 convolution is written in one of the forms that ONNX Runtime keeps in int8.

    Those are a Conv whose result is quantized at once, and a Gemm, whose result may be float32.
    """

    def __init__(
        self, builder: OnnxBuilder, graph: Graph, is_for_onnxruntime: bool, weight_format: WeightFormat
    ) -> None:
        self._builder = builder
        self._add_op = builder.add_op
        self._graph = graph
        self._is_for_onnxruntime = is_for_onnxruntime
        self._weight_format = weight_format

    def add_conv(self, node: Conv, tensor_names: list[str]) -> str:
        """Add the node, and return the name of its result. `tensor_names` has the name of each value."""
        graph = self._graph
        scale, bias, shift = graph.get_array(node, "affine")
        gate: Any = None if node.gate is None else tensor_names[node.gate]
        if graph.has_array(node, "pixel_factors"):
            gate = graph.get_array(node, "pixel_factors")
        source = tensor_names[node.source]
        if gate is not None:
            result = self._add_sums(node, source, scale, bias)
            result = self._add_op("Add", self._add_op("Mul", result, gate), shift[:, None, None])
        elif self._is_for_onnxruntime and not self._is_gemm(node):
            result = self._add_quantized_sums(node, source, scale, bias + shift)
        else:
            result = self._add_sums(node, source, scale, bias + shift)

        if node.residual is not None and not node.is_residual_last:
            result = self._add_op("Add", result, tensor_names[node.residual])
        result = self._add_activation(node, result)
        if graph.has_array(node, "gains"):
            result = self._add_op("Mul", result, graph.get_array(node, "gains")[:, None, None])
        if node.residual is not None and node.is_residual_last:
            result = self._add_op("Add", result, tensor_names[node.residual])
        return result

    def _is_gemm(self, node: Conv) -> bool:
        """Return whether the node is a pointwise int8 convolution whose sums are best left in float32."""
        values = self._graph.values
        is_pointwise = (node.kernel, node.stride, node.padding, node.groups) == ((1, 1), (1, 1), (0, 0), 1)
        if not (self._is_for_onnxruntime and values[node.source].int8 and is_pointwise):
            return False
        target_scale = values[node.target].scale
        if node.activation or target_scale is None or not all(values[index].int8 for index in node.reads):
            return True
        # With no ReLU after the sum, rounding errors accumulate from block to block.
        return node.low is None and (node.sum_scale or 0) > _MAX_SUM_SCALE_RATIO * target_scale

    def _is_identity(self, node: Conv, scale: NDArray[Any], bias: NDArray[Any]) -> bool:
        if not self._graph.is_elementwise(node) or bias.any():
            return False
        return np.allclose(self._graph.get_dense_weights(node).ravel() * scale, 1, 1e-6)

    def _add_quantized_sums(self, node: Conv, source: str, scale: NDArray[Any], bias: NDArray[Any]) -> str:
        quantization = choose_sum_quantization(self._graph, node)
        if quantization is None:
            return self._add_sums(node, source, scale, bias)
        factors = quantization.factors
        if factors is not None:
            if self._is_identity(node, scale, bias):
                return source
            scale, bias = scale / factors, bias / factors
        sums = self._add_sums(node, source, scale, bias)
        sums = self._builder.add_quantization(sums, quantization.scale, quantization.zero_point)
        return sums if factors is None else self._add_op("Mul", sums, factors[:, None, None])

    def _add_sums(self, node: Conv, source: str, scale: NDArray[Any], bias: NDArray[Any]) -> str:
        if self._is_identity(node, scale, bias):
            return source
        source_scale = self._graph.values[node.source].scale
        weights = self._graph.get_dense_weights(node)
        parameters: tuple[Any, Any]
        if source_scale is None:
            parameters = weights * scale[:, None, None, None], bias
        else:
            parameters = self._add_int8_parameters(node, weights, scale, bias, source_scale)
        if self._is_gemm(node):
            return self._add_gemm(node, source, *parameters)
        return self._add_op("Conv", source, *parameters, group=node.groups, **get_window_attributes(node))

    def _add_gemm(self, node: Conv, source: str, weights: str, bias: str) -> str:
        rows = self._builder.add_pixel_rows(source, self._graph.values[node.source], (-1,))
        sums = self._add_op("Gemm", rows, weights, bias, transB=1)
        return self._builder.add_feature_map(sums, self._graph.values[node.target].shape)

    def _add_int8_parameters(
        self, node: Conv, weights: NDArray[Any], scale: NDArray[Any], bias: NDArray[Any], source_scale: float
    ) -> tuple[str, str]:
        """Add the quantized weights and bias of a convolution, and return the names of their dequantized forms."""
        # Depthwise kernels widen their operands, and so never saturate.
        is_depthwise = node.groups > 1 and self._graph.is_depthwise(node)
        may_saturate = not is_depthwise and max(int(weights.max()), -int(weights.min())) > MAX_NARROW_WEIGHT
        if self._weight_format == "int7" and may_saturate:
            halves = _halve_weights(weights)
            bias = bias + scale * self._compute_mean_sums(node, weights - 2 * halves.astype(np.int16))
            weights = halves
            scale = scale * 2
        # The bias is rounded to the scale, which is arbitrary for a filter of zeros.
        scale = scale * weights.any((1, 2, 3))
        # A scale must be positive, and large enough for the bias to fit in int32.
        weight_scale = np.maximum(np.abs(scale), np.abs(bias) / (source_scale * 2**30) + 1e-30).astype(np.float32)
        if (weight_scale != scale).any():
            weights = np.rint(weights * (scale / weight_scale)[:, None, None, None]).astype(np.int8)
        bias_scale = weight_scale * np.float32(source_scale)
        zero_points: NDArray[Any] = np.zeros(len(weight_scale), np.int8)
        if self._weight_format == "uint8" and may_saturate:
            weights = weights.view(np.uint8) ^ np.uint8(128)
            zero_points = np.full(len(weight_scale), 128, np.uint8)
        if self._is_gemm(node):
            weights = weights[:, :, 0, 0]
        return (
            self._add_op("DequantizeLinear", weights, weight_scale, zero_points, axis=0),
            self._add_op("DequantizeLinear", np.rint(bias / bias_scale).astype(np.int32), bias_scale, axis=0),
        )

    def _compute_mean_sums(self, node: Conv, weights: NDArray[Any]) -> NDArray[np.float32]:
        """Return each filter's sum for the mean input, or zeros if the graph does not store that input."""
        if not self._graph.has_array(node, "source_means"):
            return np.zeros(len(weights), np.float32)
        means = self._graph.get_array(node, "source_means")
        channel_sums = weights.sum((2, 3), np.float32).reshape(node.groups, -1, weights.shape[1])
        return np.einsum("gfc,gc->gf", channel_sums, means.reshape(node.groups, -1)).ravel()

    def _add_activation(self, node: Conv, x: str) -> str:
        add_op = self._add_op
        match node.activation:
            case None:
                return self._add_clamp(node, x)
            case "sigmoid":
                return add_op("Sigmoid", x)
            case "silu":
                return add_op("Mul", x, add_op("Sigmoid", x))
            case "gelu" | "gelu_tanh":
                if node.activation == "gelu":
                    odd_part = add_op("Erf", add_op("Div", x, math.sqrt(2)))
                else:
                    cubic = add_op("Add", x, add_op("Mul", add_op("Pow", x, 3), 0.044715))
                    odd_part = add_op("Tanh", add_op("Mul", cubic, math.sqrt(2 / math.pi)))
                return add_op("Mul", add_op("Mul", x, add_op("Add", odd_part, 1)), 0.5)
            case "hardswish":
                return add_op("HardSwish", x)
            case "hardsigmoid":
                return add_op("HardSigmoid", x, alpha=1 / 6)
            case "prelu":
                slopes = self._graph.get_array(node, "slopes")
                if (slopes == slopes[0]).all():
                    return add_op("LeakyRelu", x, alpha=float(slopes[0]))
                return add_op("PRelu", x, slopes[:, None, None])
            case _:
                assert_never(node.activation)

    def _add_clamp(self, node: Conv, tensor: str) -> str:
        if node.low is None and node.high is None:
            return tensor
        if node.low == 0 and node.high is None:
            return self._add_op("Relu", tensor)
        # ONNX marks an omitted optional input with an empty name.
        bounds = ["" if bound is None else np.array(bound, np.float32) for bound in (node.low, node.high)]
        return self._add_op("Clip", tensor, *bounds)
