"""Converts a graph to ONNX. int8 becomes the quantize/dequantize pairs that engines fuse."""

from typing import Any, assert_never

import numpy as np
import onnx
from onnx import TensorProto, helper

from layers.ir.graph import INPUT, Graph
from layers.ir.onnx_builder import OnnxBuilder, get_window_attributes
from layers.ir.onnx_conv import ConvWriter, WeightFormat
from layers.ir.onnx_rewrites import dequantize_excited_maps
from layers.ir.operators import (
    Conv,
    DepthToSpace,
    GlobalAvgPool,
    MaxPool,
    Multiply,
    Normalize,
    OnnxSubgraph,
    Operator,
    Pack,
    Pad,
    Resize,
    SelectChannels,
    Softmax,
    Unpack,
)
from layers.ir.output_structure import list_output_names
from layers.ir.sampling import compute_nearest_indices

OPSET = 18


def to_onnx(graph: Graph, engine: str = "onnxruntime", weight_format: WeightFormat = "int8") -> onnx.ModelProto:
    """Return `graph` as an ONNX model that runs on any engine, in the pattern that `engine` fuses.

    ONNX Runtime keeps a convolution in int8 only if its result is quantized at once; OpenVINO adds the residual first.
    """
    is_for_onnxruntime = engine == "onnxruntime"
    if is_for_onnxruntime:
        graph = dequantize_excited_maps(graph)
    writer = _OnnxWriter(graph, is_for_onnxruntime, weight_format)
    for node in graph.nodes:
        writer.write_node(node)
    inputs = [writer.describe_port(INPUT)]
    outputs = [writer.describe_port(index) for index in graph.outputs]
    body = helper.make_graph(writer.builder.nodes, "convsearch", inputs, outputs, writer.builder.constants)
    return helper.make_model_gen_version(
        body, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="convsearch"
    )


class _OnnxWriter:
    """Each `_add_*` method returns the name of the tensor that it adds."""

    def __init__(self, graph: Graph, is_for_onnxruntime: bool, weight_format: WeightFormat) -> None:
        self.builder = OnnxBuilder()
        self._add_op = self.builder.add_op
        self._graph = graph
        self._is_for_onnxruntime = is_for_onnxruntime
        self._conv_writer = ConvWriter(self.builder, graph, is_for_onnxruntime, weight_format)
        self._names = ["images", *list_output_names(graph.output_structure)]  # by value index
        self._names += [f"value{index}" for index in range(len(self._names), len(graph.values))]
        # ONNX Runtime multiplies in int8 only if both operands are quantized, which needs a known range.
        self._quantized_factors = {
            node.target
            for node in graph.nodes
            if is_for_onnxruntime
            and isinstance(node, Conv)
            and node.activation in ("sigmoid", "hardsigmoid")
            and not node.is_residual_last
        }

    def describe_port(self, index: int) -> onnx.ValueInfoProto:
        shape: list[str | int] = ["batch", *self._graph.values[index].shape]
        return helper.make_tensor_value_info(self._names[index], TensorProto.FLOAT, shape)

    def write_node(self, node: Operator) -> None:
        if isinstance(node, OnnxSubgraph):
            self._inline_subgraph(node)
            return
        source = self._names[node.source]
        target = self._graph.values[node.target]
        match node:
            case Pack() | Unpack():
                result = source
                if self._graph.values[node.source].shape != target.shape:
                    result = self._add_op("Reshape", source, np.array([-1, *target.shape]))
                if isinstance(node, Pack):
                    result = self._add_gains(node, result)
            case GlobalAvgPool():
                result = self._add_gains(node, self._add_global_average(node))
            case MaxPool():
                result = self._add_op("MaxPool", source, **get_window_attributes(node))
            case Conv():
                result = self._conv_writer.add_conv(node, self._names)
            case Multiply():
                factor = self._add_gains(node, self._names[node.sources[1]])
                if node.sources[1] in self._quantized_factors and self._can_stay_int8(node):
                    factor = self.builder.add_quantization(factor, 1 / 255, 0)
                result = self._add_op("Mul", source, factor)
            case Normalize():
                result = self._add_normalize(node)
            case Softmax():
                result = self._add_op("LogSoftmax" if node.is_log else "Softmax", source, axis=1)
            case SelectChannels():
                result = self._add_selection(node)
            case Pad():
                result = self._add_pad(node)
            case Resize():
                result = self._add_resize(node)
            case DepthToSpace():
                result = self._add_op("DepthToSpace", source, blocksize=node.factor)
                if self._graph.values[node.source].size != target.size:
                    result = self._add_slice(result, (0, 0, 0), target.shape)
            case _:
                assert_never(node)
        result = self.builder.add_quantization(result, target.scale, target.zero)
        self.builder.connect_tensors(result, self._names[node.target])

    def _can_stay_int8(self, node: GlobalAvgPool | Multiply) -> bool:
        """Return whether ONNX Runtime's int8 form of the op applies, which has no scales by channel."""
        values = self._graph.values
        return values[node.source].int8 and values[node.target].int8 and not self._graph.has_array(node, "gains")

    def _add_global_average(self, node: GlobalAvgPool) -> str:
        source = self._names[node.source]
        if not self._is_for_onnxruntime or self._graph.precision == "fp32" or self._can_stay_int8(node):
            return self._add_op("GlobalAveragePool", source)
        # A float32 GlobalAveragePool needs its channels first, and ReduceMean is slow where they are last.
        source_value = self._graph.values[node.source]
        channel_count, height, width = source_value.shape
        pixel_count = height * width
        weights: Any = np.full((1, pixel_count), 1 / pixel_count, np.float32)
        if source_value.int8:
            weights = self._add_op(
                "DequantizeLinear", np.ones((1, pixel_count), np.uint8), 1 / pixel_count, np.array(0, np.uint8)
            )
        pixels = self.builder.add_pixel_rows(source, source_value, (-1, pixel_count))
        return self.builder.add_feature_map(self._add_op("MatMul", weights, pixels), (channel_count, 1, 1))

    def _add_gains(self, node: Operator, tensor: str) -> str:
        if not self._graph.has_array(node, "gains"):
            return tensor
        return self._add_op("Mul", tensor, self._graph.get_array(node, "gains")[:, None, None])

    def _add_slice(self, tensor: str, starts: tuple[int, ...], shape: tuple[int, ...]) -> str:
        return self._add_op("Slice", tensor, np.array(starts), np.add(starts, shape), np.arange(1, 1 + len(starts)))

    def _add_normalize(self, node: Normalize) -> str:
        source = self._names[node.source]
        scale, shift = self._graph.get_array(node, "affine")
        if node.groups is None:
            pixels = self._add_op("Transpose", source, perm=(0, 2, 3, 1))
            pixels = self._add_op("LayerNormalization", pixels, scale, shift, epsilon=float(node.epsilon))
            return self._add_op("Transpose", pixels, perm=(0, 3, 1, 2))
        groups = self._add_op("Reshape", source, np.array([0, node.groups, -1]))
        ones = np.ones(node.groups, np.float32)
        groups = self._add_op("InstanceNormalization", groups, ones, 0 * ones, epsilon=float(node.epsilon))
        result = self._add_op("Reshape", groups, np.array([-1, *self._graph.values[node.target].shape]))
        return self._add_op("Add", self._add_op("Mul", result, scale[:, None, None]), shift[:, None, None])

    def _add_selection(self, node: SelectChannels) -> str:
        sources = [self._names[index] for index in node.sources]
        channels = self._graph.get_array(node, "channels").astype(np.int64)
        is_range = (np.diff(channels) == 1).all()
        result = sources[0]
        if len(sources) > 1:
            result = self._add_op("Concat", *sources, axis=1)
            if is_range and len(channels) == sum(self._graph.values[index].shape[0] for index in node.sources):
                return result
            target = self._graph.values[node.target]
            result = self.builder.add_quantization(result, target.scale, target.zero)
        if is_range:
            return self._add_slice(result, (channels[0],), channels.shape)
        return self._add_op("Gather", result, channels, axis=1)

    def _add_pad(self, node: Pad) -> str:
        result = self._names[node.source]
        left, right, top, bottom = node.sizes
        if max(node.sizes) > 0:
            pads = np.array([0, 0, top, left, 0, 0, bottom, right]).clip(0)
            result = self._add_op("Pad", result, pads, mode="edge" if node.mode == "replicate" else node.mode)
        if min(node.sizes) < 0:
            result = self._add_slice(result, (0, max(-top, 0), max(-left, 0)), self._graph.values[node.target].shape)
        return result

    def _add_resize(self, node: Resize) -> str:
        result = self._names[node.source]
        source_size, target_size = (self._graph.values[index].shape[1:] for index in (node.source, node.target))
        if node.mode == "bilinear":
            transformation = "align_corners" if node.align_corners else "half_pixel"
            options = {"mode": "linear", "coordinate_transformation_mode": transformation}
        elif not np.mod(target_size, source_size).any():
            options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        else:  # engines round a fractional step in different ways
            for axis, lengths in enumerate(zip(source_size, target_size, strict=True), start=2):
                result = self._add_op("Gather", result, compute_nearest_indices(*lengths), axis=axis)
            return result
        if not np.mod(target_size, source_size).any():
            scales = np.array([1, 1, *np.divide(target_size, source_size)], np.float32)
            return self._add_op("Resize", result, "", scales, **options)
        # ONNX Runtime breaks a Resize with `axes` when it moves the channels last.
        sizes = self._add_op("Concat", self._add_op("Shape", result, end=2), np.array(target_size), axis=0)
        return self._add_op("Resize", result, "", "", sizes, **options)

    def _inline_subgraph(self, node: OnnxSubgraph) -> None:
        model = onnx.load_from_string(self._graph.get_array(node, "onnx").tobytes())
        body = onnx.compose.add_prefix_graph(model.graph, f"foreign{node.target}/")
        for index, port in zip(node.sources, body.input, strict=True):
            self.builder.connect_tensors(self._names[index], port.name)
        self.builder.nodes += body.node
        self.builder.constants += body.initializer
        for index, port in zip(node.targets, body.output, strict=True):
            self.builder.connect_tensors(port.name, self._names[index])
