"""Collects the nodes and initializers of an ONNX graph."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from layers.ir.graph import compute_fingerprint
from layers.ir.node import Value, Window


def get_window_attributes(node: Window) -> dict[str, Any]:
    return {"kernel_shape": node.kernel, "strides": node.stride, "pads": node.padding * 2, "dilations": node.dilation}


class OnnxBuilder:
    """Each `add_*` method returns the name of the tensor that it adds."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._weight_names: dict[str, str] = {}  # by fingerprint, so that shared anchors are written once

    def connect_tensors(self, source: str, target: str) -> None:
        self.nodes.append(helper.make_node("Identity", [source], [target]))

    def add_quantization(self, tensor: str, scale: float | None, zero_point: int) -> str:
        """Add a quantize/dequantize pair, unless `scale` is None."""
        if scale is None:
            return tensor
        parameters = np.array(scale, np.float32), np.array(zero_point, np.uint8)
        quantized = self.add_op("QuantizeLinear", tensor, *parameters)
        return self.add_op("DequantizeLinear", quantized, *parameters)

    def add_pixel_rows(self, tensor: str, value: Value, leading_shape: tuple[int, ...]) -> str:
        """Reshape an NCHW map to [*leading_shape, channel], quantized as `value` is.

        ONNX Runtime holds maps with their channels last around int8 ops, so there the transpose cancels its own.
        """
        pixels = self.add_op("Transpose", tensor, perm=(0, 2, 3, 1))
        rows = self.add_op("Reshape", pixels, np.array([*leading_shape, value.shape[0]]))
        return self.add_quantization(rows, value.scale, value.zero)

    def add_feature_map(self, rows: str, shape: tuple[int, ...]) -> str:
        """Reshape one row of channels for each pixel to a batch of maps of `shape`."""
        channel_count, height, width = shape
        pixels = self.add_op("Reshape", rows, np.array([-1, height, width, channel_count]))
        return self.add_op("Transpose", pixels, perm=(0, 3, 1, 2))

    def add_op(self, op_type: str, *inputs: str | float | NDArray[Any], **attributes: Any) -> str:
        """Add an ONNX node. Each of `inputs` is the name of a tensor, or a constant."""
        input_names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in inputs]
        output_name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def _add_constant(self, constant: float | NDArray[Any]) -> str:
        array = constant if isinstance(constant, np.ndarray) else np.array(constant, np.float32)
        name = f"constant{len(self.constants)}"
        if array.ndim in (2, 4):
            first_name = self._weight_names.setdefault(compute_fingerprint(array), name)
            if first_name != name:
                return first_name
        self.constants.append(numpy_helper.from_array(array, name))
        return name
