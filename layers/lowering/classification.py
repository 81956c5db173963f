"""Classifies each op of a traced module by the kernel that can run it."""

import operator
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, assert_never, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from layers.convolutions import Anchors, GatedConv2d, SparseConv2d, SparseLinear, get_padding
from layers.ir.constraints import MAX_PADDING, MAX_STRIDE
from layers.ir.operators import Activation, PaddingMode, ResizeMode, list_factor_shapes
from layers.lowering.arguments import (
    get_argument,
    get_called_module,
    get_map_shape,
    get_pad_arguments,
    get_pool_window,
    get_torch_op,
    is_batch,
    is_constant,
    read_constant,
)

MAX_POOL_SIZE = 16  # limits a max pool's kernel size and stride


class OpKind(Enum):
    CONV = auto()
    TRANSPOSED_CONV = auto()
    LINEAR = auto()
    BATCH_NORM = auto()
    CONSTANT_AFFINE = auto()
    RELU = auto()
    BOUNDED_RELU = auto()
    ACTIVATION = auto()
    ADD = auto()
    MULTIPLY = auto()
    LAYER_NORM = auto()
    GROUP_NORM = auto()
    SOFTMAX = auto()
    MAX_POOL = auto()
    AVG_POOL = auto()
    ADAPTIVE_AVG_POOL = auto()
    MEAN = auto()
    SELECT_CHANNELS = auto()
    PAD = auto()
    RESIZE = auto()
    PIXEL_SHUFFLE = auto()
    FLATTEN = auto()
    IDENTITY = auto()


def select_channels(channels: Sequence[int], shape: tuple[int, ...], *sources: Tensor) -> Tensor:
    """Return `channels` of the concatenated `sources`. It replaces a trace's concatenations, splits and shuffles."""
    maps = [source.reshape(-1, source.shape[1], *get_map_shape(shape)[1:]) for source in sources]
    return torch.cat(maps, 1)[:, list(channels)].reshape(-1, *shape)


ACTIVATION_OPS: dict[Activation, tuple[Any, ...]] = {
    "sigmoid": (nn.Sigmoid, torch.sigmoid, F.sigmoid, "sigmoid", "sigmoid_"),
    "silu": (nn.SiLU, F.silu),
    "gelu": (nn.GELU, F.gelu),
    "hardswish": (nn.Hardswish, F.hardswish),
    "hardsigmoid": (nn.Hardsigmoid, F.hardsigmoid),
    "prelu": (nn.PReLU, nn.LeakyReLU, F.leaky_relu),
}
SUBTRACT_OPS = (operator.sub, torch.sub, "sub", "sub_")
DIVIDE_OPS = (operator.truediv, torch.div, "div", "div_")
LOG_SOFTMAX_OPS = (nn.LogSoftmax, F.log_softmax, torch.log_softmax, "log_softmax")

# The module classes, functions and method names of each kind.
TORCH_OPS: dict[OpKind, tuple[Any, ...]] = {
    OpKind.CONV: (nn.Conv2d, SparseConv2d, Anchors, GatedConv2d),
    OpKind.TRANSPOSED_CONV: (nn.ConvTranspose2d,),
    OpKind.LINEAR: (nn.Linear, SparseLinear),
    OpKind.BATCH_NORM: (nn.BatchNorm2d, nn.BatchNorm1d, F.batch_norm),
    OpKind.CONSTANT_AFFINE: SUBTRACT_OPS + DIVIDE_OPS,  # and a sum or a product with a constant
    OpKind.RELU: (nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"),
    OpKind.BOUNDED_RELU: (nn.ReLU6, nn.Hardtanh, F.relu6),
    OpKind.ACTIVATION: tuple(op for ops in ACTIVATION_OPS.values() for op in ops),
    OpKind.ADD: (operator.add, torch.add, "add", "add_"),
    OpKind.MULTIPLY: (operator.mul, torch.mul, "mul", "mul_"),
    OpKind.LAYER_NORM: (nn.LayerNorm, F.layer_norm),
    OpKind.GROUP_NORM: (nn.GroupNorm, F.group_norm, nn.InstanceNorm2d),
    OpKind.SOFTMAX: (nn.Softmax, F.softmax, torch.softmax, "softmax", *LOG_SOFTMAX_OPS),
    OpKind.MAX_POOL: (nn.MaxPool2d, F.max_pool2d),
    OpKind.AVG_POOL: (nn.AvgPool2d, F.avg_pool2d),
    OpKind.ADAPTIVE_AVG_POOL: (nn.AdaptiveAvgPool2d, F.adaptive_avg_pool2d),
    OpKind.MEAN: (torch.mean, "mean"),
    OpKind.SELECT_CHANNELS: (select_channels,),
    OpKind.PAD: (nn.ZeroPad2d, nn.ConstantPad2d, nn.ReflectionPad2d, nn.ReplicationPad2d, F.pad, torch._C._nn.pad),
    OpKind.RESIZE: (nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d, F.interpolate),
    OpKind.PIXEL_SHUFFLE: (nn.PixelShuffle, F.pixel_shuffle),
    OpKind.FLATTEN: (nn.Flatten, torch.flatten, torch.reshape, torch.squeeze, "flatten", "view", "reshape", "squeeze"),
    OpKind.IDENTITY: (nn.Identity, nn.Dropout, nn.Dropout2d, F.dropout, F.dropout2d, "contiguous", "clone"),
}
_KINDS_BY_OP = {op: kind for kind, ops in TORCH_OPS.items() for op in ops}
PERMUTE_OPS = (torch.permute, "permute")


def classify_op(node: fx.Node) -> OpKind | None:
    """Return the kind of a traced op, or None if no kernel supports it with these arguments."""
    op = get_torch_op(node)
    if op in PERMUTE_OPS and is_channels_last(node):
        return OpKind.IDENTITY
    kind = _KINDS_BY_OP.get(op)
    source = get_source(node)
    if kind is None or source is None or not is_batch(node):
        return None
    input_shape = source.meta["shape"]
    output_shape = node.meta["shape"]
    if len(input_shape) not in (1, 3) or len(output_shape) not in (1, 3):
        return None
    if kind in (OpKind.ADD, OpKind.MULTIPLY) and not all(map(is_batch, node.args)):
        kind = OpKind.CONSTANT_AFFINE
    elif kind is OpKind.ADAPTIVE_AVG_POOL and input_shape == output_shape:
        kind = OpKind.IDENTITY
    return kind if _supports_arguments(kind, node, input_shape, output_shape) else None


def get_source(node: fx.Node) -> fx.Node | None:
    """Return the first positional argument that is a batch."""
    arguments: Any = node.args
    return next(filter(is_batch, arguments), None)


def is_channels_last(node: fx.Node) -> bool:
    """Return whether `mark_channels_last_regions` has given `node` the CHW shape of an NHWC operand or result."""
    return "is_channels_last" in node.meta


def get_activation(node: fx.Node) -> Activation:
    activation = next(name for name, ops in ACTIVATION_OPS.items() if get_torch_op(node) in ops)
    return "gelu_tanh" if activation == "gelu" and get_argument(node, 1, "approximate") == "tanh" else activation


def describe_unsupported_op(node: fx.Node) -> str:
    """Return the reason why an op has no kernel."""
    op = get_torch_op(node)
    reason = f"no kernel for {getattr(op, '__name__', op)}"
    return f"{reason} with these arguments" if op in _KINDS_BY_OP else reason


def has_native_padding(conv: nn.Conv2d) -> bool:
    """Return whether `conv` pads with zeros, and equally on opposite sides, as the kernels do."""
    (left, right, top, bottom), _ = get_padding(conv)
    return conv.padding_mode == "zeros" and left == right and top == bottom


def _supports_arguments(
    kind: OpKind, node: fx.Node, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
) -> bool:
    module = get_called_module(node)
    is_map = len(input_shape) == 3
    has_last_channel_axis = not is_map or is_channels_last(node)
    has_constant_options = all(map(is_constant, node.all_input_nodes[1:]))
    is_binary = len(node.args) == 2 and not node.kwargs
    operands: Any = node.args
    match kind:
        case OpKind.CONV:
            return has_native_padding(module) and max(*module.stride, *module.dilation) <= MAX_STRIDE
        case OpKind.TRANSPOSED_CONV:
            is_plain = module.groups == 1 and module.dilation == (1, 1)
            return is_plain and module.stride[0] == module.stride[1] <= MAX_STRIDE
        case OpKind.LINEAR:
            return has_last_channel_axis
        case OpKind.BATCH_NORM:
            return module is not None and module.running_mean is not None
        case OpKind.CONSTANT_AFFINE:
            return is_binary and input_shape == output_shape and _has_channel_constant(node, has_last_channel_axis)
        case OpKind.RELU | OpKind.SELECT_CHANNELS:
            return True
        case OpKind.BOUNDED_RELU:
            return module is None or module.min_val == 0
        case OpKind.ACTIVATION:
            return has_constant_options and not (isinstance(module, nn.PReLU) and is_channels_last(node))
        case OpKind.ADD:
            return is_binary and operands[1].meta["shape"] == input_shape == output_shape
        case OpKind.MULTIPLY:
            factor_shapes = list_factor_shapes(output_shape) if is_map else [output_shape]
            shapes = [operand.meta["shape"] for operand in operands]
            return is_binary and output_shape in shapes and all(shape in factor_shapes for shape in shapes)
        case OpKind.LAYER_NORM:
            return (
                has_last_channel_axis
                and has_constant_options
                and _count_axes(get_argument(node, 1, "normalized_shape")) == 1
            )
        case OpKind.GROUP_NORM:
            return has_constant_options and not getattr(module, "track_running_stats", False)
        case OpKind.SOFTMAX:
            axis = get_argument(node, 1, "dim")
            channel_axes = (-1, len(input_shape)) if has_last_channel_axis else (1, -3)
            return axis in channel_axes and not get_argument(node, 3, "dtype")
        case OpKind.MAX_POOL:
            window = get_pool_window(node, has_dilation=True)
            return is_map and window.dilation == (1, 1) and max(*window.kernel, *window.stride) <= MAX_POOL_SIZE
        case OpKind.AVG_POOL:
            window = get_pool_window(node, has_dilation=False)
            return is_map and (window.kernel == input_shape[1:] or max(window.stride) <= MAX_STRIDE)
        case OpKind.ADAPTIVE_AVG_POOL:
            strides, remainders = np.divmod(input_shape, output_shape)
            return is_map and (output_shape[1:] == (1, 1) or (not remainders.any() and strides.max() <= MAX_STRIDE))
        case OpKind.MEAN:
            axes = get_argument(node, 1, "dim")
            return is_map and isinstance(axes, tuple | list) and set(axes) in ({2, 3}, {-2, -1})
        case OpKind.PAD:
            sizes, mode = get_pad_arguments(node)
            if not is_map or node.all_input_nodes[1:] or get_argument(node, 3, "value"):
                return False
            return mode in get_args(PaddingMode) and not any(sizes[4:]) and max(sizes) <= MAX_PADDING
        case OpKind.RESIZE:
            return is_map and _is_resize_defined_by_sizes(node, input_shape, output_shape)
        case OpKind.PIXEL_SHUFFLE:
            return is_map and output_shape[1] // input_shape[1] <= MAX_STRIDE
        case OpKind.FLATTEN:
            return len(output_shape) == 1
        case OpKind.IDENTITY:
            return not node.kwargs.get("training", False)
        case _:
            assert_never(kind)


def _count_axes(shape: Any) -> int:
    return len(shape) if isinstance(shape, Sequence) else 0


def _has_channel_constant(node: fx.Node, has_last_channel_axis: bool) -> bool:
    """Return whether one operand of a binary op is a constant scalar, or a constant for each channel."""
    constant = node.args[1] if is_batch(node.args[0]) else node.args[0]
    if not is_constant(constant) or (get_torch_op(node) in DIVIDE_OPS and constant is node.args[0]):
        return False
    tensor = read_constant(constant)()
    channel_axis_length = (1, 1, 1, *tensor.shape)[-1 if has_last_channel_axis else -3]
    return tensor.numel() == channel_axis_length


def _is_resize_defined_by_sizes(node: fx.Node, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> bool:
    """Return whether the mode has a kernel. A factor that does not give whole sizes samples other coordinates."""
    if get_argument(node, 3, "mode", "nearest") not in get_args(ResizeMode) or get_argument(node, 6, "antialias"):
        return False
    factors = get_argument(node, 2, "scale_factor")
    if factors is None or get_argument(node, 5, "recompute_scale_factor"):
        return True
    return not isinstance(factors, fx.Node) and np.array_equal(np.multiply(input_shape[1:], factors), output_shape[1:])
