"""Starts the convolutions of a graph, and fuses batch norms, sums and activations into them."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Literal, assert_never

import torch
from torch import Tensor, fx, nn

from layers.ir.operators import Conv
from layers.lowering.arguments import (
    WindowArguments,
    get_argument,
    get_called_module,
    get_conv_window,
    get_map_shape,
    get_torch_op,
    read_constant,
)
from layers.lowering.assembler import GraphAssembler
from layers.lowering.classification import DIVIDE_OPS, SUBTRACT_OPS, TORCH_OPS, OpKind, get_activation, is_channels_last
from layers.lowering.errors import UnsupportedModelError
from layers.lowering.parameters import AffineTransform, ConvParameters, Phases, fold_norm

EpilogueKind = Literal[
    OpKind.BATCH_NORM, OpKind.CONSTANT_AFFINE, OpKind.ADD, OpKind.RELU, OpKind.BOUNDED_RELU, OpKind.ACTIVATION
]


def start_conv(
    assembler: GraphAssembler,
    node: fx.Node,
    source: int,
    layer: Any,
    window: WindowArguments,
    groups: int = 1,
    gate: int | None = None,
    target_shape: tuple[int, ...] | None = None,
) -> ConvParameters:
    """Make a convolution of the value at index `source` the pending result of `node`."""
    name = str(node.target) if node.op == "call_module" else node.name
    target_shape = target_shape or get_map_shape(node.meta["shape"])
    conv = Conv(name, (source,), (assembler.add_value(target_shape),), *window, groups=groups, gate=gate)
    source_shape = assembler.lowered.values[source].shape
    weight_shape = target_shape[0], source_shape[0] // groups, *conv.kernel
    has_other_weights = isinstance(layer, nn.Conv2d | nn.Linear) and layer.weight.numel() != math.prod(weight_shape)
    if has_other_weights or conv.compute_output_size(source_shape[1:]) != target_shape[1:]:
        raise _create_shape_error(node)
    assembler.pending_convs[node] = conv
    parameters = assembler.lowered.conv_parameters[conv.target] = ConvParameters(weight_shape, layer)
    return parameters


def lower_conv(assembler: GraphAssembler, node: fx.Node, source: fx.Node) -> None:
    layer = get_called_module(node)
    gate_node: Any = node.args[1] if len(node.args) > 1 else None
    gate = None if gate_node is None else assembler.materialize_feature_map(gate_node)
    index = assembler.materialize_feature_map(source)
    start_conv(assembler, node, index, layer, get_conv_window(layer), layer.groups, gate)


def lower_linear(assembler: GraphAssembler, node: fx.Node, source: fx.Node) -> None:
    """Lower a linear layer over a map's channels to a 1x1 convolution, and any other to one that covers the map."""
    index = assembler.materialize_packed(source)
    _, height, width = assembler.lowered.values[index].shape
    kernel = (1, 1) if is_channels_last(node) else (height, width)
    start_conv(assembler, node, index, get_called_module(node), WindowArguments(kernel))


def lower_transposed_conv(assembler: GraphAssembler, node: fx.Node, source: fx.Node) -> None:
    """Lower a transposed convolution to one that computes all phases of its output, at the source's resolution."""
    layer = get_called_module(node)
    stride = layer.stride[0]
    channel_count, *output_size = node.meta["shape"]
    if channel_count != layer.out_channels:
        raise _create_shape_error(node)
    phase_size = [math.ceil(length / stride) for length in output_size]
    paddings = []
    taps = []
    axes = zip(source.meta["shape"][1:], phase_size, layer.kernel_size, layer.padding, strict=True)
    for source_length, phase_length, kernel_size, layer_padding in axes:
        # Output stride * q + phase reads source q + offset, with the tap phase + layer_padding - stride * offset.
        min_offset = -((kernel_size - 1 - layer_padding) // stride)
        max_offset = (stride - 1 + layer_padding) // stride
        padding = max(0, -min_offset, phase_length - source_length + max_offset)
        offsets = torch.arange(-padding, source_length + padding - phase_length + 1)
        layer_taps = torch.arange(stride)[:, None] + layer_padding - stride * offsets
        taps.append(
            layer_taps.where((layer_taps >= 0) & (layer_taps < kernel_size), kernel_size).to(layer.weight.device)
        )
        paddings.append(padding)
    channels = torch.arange(channel_count + -channel_count % 4, device=layer.weight.device).clamp(max=channel_count - 1)
    window = WindowArguments((taps[0].shape[1], taps[1].shape[1]), padding=(paddings[0], paddings[1]))
    target_shape = stride**2 * len(channels), *phase_size
    index = assembler.materialize_feature_map(source)
    parameters = start_conv(assembler, node, index, layer, window, target_shape=target_shape)
    parameters.phases = Phases((taps[0], taps[1]), channels)


def lower_identity(assembler: GraphAssembler, node: fx.Node, source: fx.Node) -> None:
    _check_shape_kept(node, source)
    if source in assembler.pending_convs:
        assembler.pending_convs[node] = assembler.pending_convs.pop(source)
    else:
        assembler.packed[node] = assembler.materialize_packed(source)


def fuse_epilogue(assembler: GraphAssembler, node: fx.Node, kind: EpilogueKind, source: fx.Node) -> None:
    """Fuse an op into the pending convolution of `source`, or else into a new identity convolution."""
    _check_shape_kept(node, source)
    residual = None
    if kind is OpKind.ADD:
        addend: Any = node.args[1]
        if not _can_fuse(assembler, source, kind) and _can_fuse(assembler, addend, kind):
            source, addend = addend, source
        residual = assembler.materialize_feature_map(addend)
    if _can_fuse(assembler, source, kind):
        conv = assembler.pending_convs.pop(source)
    else:
        index = assembler.materialize_feature_map(source)
        start_conv(assembler, node, index, None, WindowArguments(), groups=source.meta["shape"][0])
        conv = assembler.pending_convs.pop(node)
    parameters = assembler.lowered.conv_parameters[conv.target]
    module = get_called_module(node)
    match kind:
        case OpKind.BATCH_NORM:
            parameters.transforms.append(partial(fold_norm, module))
        case OpKind.CONSTANT_AFFINE:
            parameters.transforms.append(_read_constant_transform(node, source))
        case OpKind.ADD:
            conv = replace(conv, residual=residual, is_residual_last=conv.activation is not None)
        case OpKind.RELU:
            conv = replace(conv, low=0.0)
        case OpKind.BOUNDED_RELU:
            bound = 6.0 if module is None else float(module.max_val)  # F.relu6 has no module
            conv = replace(conv, low=0.0, high=min(bound, conv.high or math.inf))
        case OpKind.ACTIVATION:
            conv = replace(conv, activation=get_activation(node))
            if conv.activation == "prelu":
                slopes = (
                    module.weight if isinstance(module, nn.PReLU) else get_argument(node, 1, "negative_slope", 0.01)
                )
                parameters.slopes = read_constant(slopes)
        case _:
            assert_never(kind)
    assembler.pending_convs[node] = conv


def _can_fuse(assembler: GraphAssembler, source: fx.Node, kind: EpilogueKind) -> bool:
    """Return whether `source` is a pending convolution that can take an op of `kind`.

    Affine transforms come first. Then come a residual and a clamp, or a residual and an activation in either order.
    """
    conv = assembler.pending_convs.get(source)
    if conv is None:
        return False
    match kind:
        case OpKind.BATCH_NORM | OpKind.CONSTANT_AFFINE:
            return conv.residual is None and conv.low is None and conv.activation is None
        case OpKind.ADD:
            has_phases = assembler.lowered.conv_parameters[conv.target].phases is not None
            return conv.residual is None and conv.low is None and not has_phases
        case OpKind.RELU | OpKind.BOUNDED_RELU:
            return conv.activation is None
        case OpKind.ACTIVATION:
            return conv.low is None and conv.activation is None
        case _:
            assert_never(kind)


def _read_constant_transform(node: fx.Node, source: fx.Node) -> AffineTransform:
    is_constant_first = node.args[0] is not source
    read_operand = read_constant(node.args[0 if is_constant_first else 1])
    op = get_torch_op(node)

    def compute_transform() -> tuple[Tensor, Tensor]:
        operand = read_operand().float()
        one = torch.ones_like(operand)
        if op in TORCH_OPS[OpKind.ADD]:
            return one, operand
        if op in SUBTRACT_OPS:
            return (-one, operand) if is_constant_first else (one, -operand)
        return 1 / operand if op in DIVIDE_OPS else operand, 0 * one

    return compute_transform


def _check_shape_kept(node: fx.Node, source: fx.Node) -> None:
    if node.meta["shape"] != source.meta["shape"]:
        raise _create_shape_error(node)


def _create_shape_error(node: fx.Node) -> UnsupportedModelError:
    return UnsupportedModelError(f"{node.name} gives the unexpected shape {node.meta['shape']}, as a hook can cause")
