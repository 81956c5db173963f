"""Converts each traced op to graph nodes."""

from typing import Any, assert_never

import torch
import torch.nn.functional as F
from torch import fx

from layers.ir.operators import (
    DepthToSpace,
    GlobalAvgPool,
    MaxPool,
    Multiply,
    Normalize,
    Pad,
    PaddingMode,
    Resize,
    Softmax,
)
from layers.ir.output_structure import OutputStructure
from layers.lowering.arguments import (
    WindowArguments,
    extract_module,
    get_argument,
    get_map_shape,
    get_pad_arguments,
    get_pool_window,
    get_torch_op,
    is_batch,
    read_constant,
)
from layers.lowering.assembler import GraphAssembler
from layers.lowering.classification import (
    LOG_SOFTMAX_OPS,
    OpKind,
    classify_op,
    describe_unsupported_op,
    get_source,
    is_channels_last,
)
from layers.lowering.conv_fusion import (
    fuse_epilogue,
    lower_conv,
    lower_identity,
    lower_linear,
    lower_transposed_conv,
    start_conv,
)
from layers.lowering.lowered_graph import LoweredGraph
from layers.lowering.rewriting import rewrite_idioms

_LAYER_KINDS = (OpKind.CONV, OpKind.TRANSPOSED_CONV, OpKind.LINEAR)


def fuse_graph(traced: fx.GraphModule, output_structure: OutputStructure) -> LoweredGraph:
    """Return the graph for a result of `trace_model`, which is modified. Raise UnsupportedModelError if it has none."""
    rewrite_idioms(traced)
    input_node, *op_nodes, output_node = traced.graph.nodes
    assembler = GraphAssembler(input_node, list(output_node.args[0]), output_structure)
    for node in filter(is_batch, op_nodes):
        _lower_op(assembler, node)
        # Other users need the result as it is, so nothing more can be fused.
        if node in assembler.pending_convs and len(node.users) > 1:
            assembler.materialize_packed(node)
    return assembler.finish_graph()


def _lower_op(assembler: GraphAssembler, node: fx.Node) -> None:
    kind = classify_op(node)
    source = get_source(node)
    if kind is None or source is None:
        assembler.extend_subgraph(node, describe_unsupported_op(node))
        return
    # Packing a value for one cheap op would cost more than the op.
    if source in assembler.pending_subgraph and kind not in _LAYER_KINDS and not is_channels_last(node):
        assembler.extend_subgraph(node, "follows an op without a kernel")
        return
    match kind:
        case OpKind.CONV:
            lower_conv(assembler, node, source)
        case OpKind.TRANSPOSED_CONV:
            lower_transposed_conv(assembler, node, source)
        case OpKind.LINEAR:
            lower_linear(assembler, node, source)
        case (
            OpKind.BATCH_NORM
            | OpKind.CONSTANT_AFFINE
            | OpKind.ADD
            | OpKind.RELU
            | OpKind.BOUNDED_RELU
            | OpKind.ACTIVATION
        ):
            fuse_epilogue(assembler, node, kind, source)
        case OpKind.MULTIPLY:
            operands: Any = node.args if source.meta["shape"] == node.meta["shape"] else node.args[::-1]
            _add_result(assembler, node, Multiply, [assembler.materialize_feature_map(operand) for operand in operands])
        case OpKind.LAYER_NORM | OpKind.GROUP_NORM:
            _lower_norm(assembler, node, source, is_grouped=kind is OpKind.GROUP_NORM)
        case OpKind.SOFTMAX:
            is_log = get_torch_op(node) in LOG_SOFTMAX_OPS
            _add_result(assembler, node, Softmax, [assembler.materialize_feature_map(source)], is_log)
        case OpKind.MAX_POOL:
            _lower_max_pool(assembler, node, source)
        case OpKind.AVG_POOL | OpKind.ADAPTIVE_AVG_POOL | OpKind.MEAN:
            _lower_average(assembler, node, source, is_adaptive=kind is not OpKind.AVG_POOL)
        case OpKind.SELECT_CHANNELS:
            arguments: Any = node.args
            channels = [channel for part in arguments[2:] for channel in assembler.list_channels(part)]
            assembler.pending_selections[node] = [channels[position] for position in arguments[0]]
        case OpKind.PAD:
            sizes, mode = get_pad_arguments(node)
            index = assembler.materialize_feature_map(source)
            assembler.packed[node] = _add_padding(assembler, node, index, (*sizes, 0, 0)[:4], mode)
        case OpKind.RESIZE:
            options = get_argument(node, 3, "mode", "nearest"), bool(get_argument(node, 4, "align_corners"))
            _add_result(assembler, node, Resize, [assembler.materialize_feature_map(source)], *options)
        case OpKind.PIXEL_SHUFFLE:
            _lower_pixel_shuffle(assembler, node, source)
        case OpKind.IDENTITY:
            lower_identity(assembler, node, source)
        case OpKind.FLATTEN:
            assembler.packed[node] = assembler.materialize_packed(source)
        case _:
            assert_never(kind)


def _add_result(assembler: GraphAssembler, node: fx.Node, operator: Any, sources: list[int], *fields: Any) -> int:
    """Add an operator that computes the result of `node`, and return its target's index."""
    targets = (assembler.add_value(node.meta["shape"]),)
    assembler.packed[node] = assembler.add_operator(operator(node.name, tuple(sources), targets, *fields))
    return targets[0]


def _add_padding(
    assembler: GraphAssembler, node: fx.Node, index: int, sizes: tuple[int, ...], mode: PaddingMode
) -> int:
    if not any(sizes):
        return index
    channel_count, height, width = assembler.lowered.values[index].shape
    target = assembler.add_value((channel_count, height + sum(sizes[2:]), width + sum(sizes[:2])))
    return assembler.add_operator(Pad(node.name, (index,), (target,), sizes, mode))


def _lower_norm(assembler: GraphAssembler, node: fx.Node, source: fx.Node, is_grouped: bool) -> None:
    groups = get_argument(node, 1, "num_groups", node.meta["shape"][0]) if is_grouped else None
    epsilon = float(get_argument(node, 4, "eps", 1e-5))
    target = _add_result(assembler, node, Normalize, [assembler.materialize_feature_map(source)], groups, epsilon)
    weight, bias = get_argument(node, 2, "weight"), get_argument(node, 3, "bias")
    read_scale = read_constant(1 if weight is None else weight)
    read_shift = read_constant(0 if bias is None else bias)
    assembler.lowered.norm_transforms[target] = lambda: (read_scale(), read_shift())


def _compute_pool_padding(node: fx.Node, source: fx.Node, window: WindowArguments) -> tuple[int, ...]:
    """Return the (left, right, top, bottom) that a pool's windows cover. `ceil_mode` adds to the right and bottom."""
    sizes: tuple[int, ...] = ()
    for axis in (1, 0):
        covered_length = (node.meta["shape"][1 + axis] - 1) * window.stride[axis] + window.kernel[axis]
        padding = window.padding[axis]
        sizes += padding, max(padding, covered_length - padding - source.meta["shape"][1 + axis])
    return sizes


def _lower_max_pool(assembler: GraphAssembler, node: fx.Node, source: fx.Node) -> None:
    index = assembler.materialize_feature_map(source)
    window = get_pool_window(node, has_dilation=True)
    sizes = _compute_pool_padding(node, source, window)
    # The kernel pads with zeros, and equally on opposite sides. Copies of the edge change no maximum.
    if sizes[::2] != sizes[1::2] or index not in assembler.non_negative:
        index = _add_padding(assembler, node, index, sizes, "replicate")
        window = window._replace(padding=(0, 0))
    _add_result(assembler, node, MaxPool, [index], *window)


def _lower_average(assembler: GraphAssembler, node: fx.Node, source: fx.Node, is_adaptive: bool) -> None:
    """Lower a mean of whole planes to a GlobalAvgPool, and any other average pool to a depthwise convolution."""
    index = assembler.materialize_feature_map(source)
    channel_count, height, width = source.meta["shape"]
    if is_adaptive:
        _, target_height, target_width = get_map_shape(node.meta["shape"])
        kernel = height // target_height, width // target_width
        window = WindowArguments(kernel, stride=kernel)
    else:
        window = get_pool_window(node, has_dilation=False)
    if window.kernel == (height, width) and window.padding == (0, 0) and not get_argument(node, 6, "divisor_override"):
        _add_result(assembler, node, GlobalAvgPool, [index])
        return
    sizes = _compute_pool_padding(node, source, window)
    if sizes[::2] != sizes[1::2]:
        index = _add_padding(assembler, node, index, sizes, "constant")
        window = window._replace(padding=(0, 0))
    parameters = start_conv(assembler, node, index, None, window, groups=channel_count)

    # The pool's divisor may vary at the edges, which its result on a map of ones shows.
    ones = torch.ones(1, 1, height, width)
    [averages] = extract_module([node], [source], [node])(ones)
    factors = (averages / F.avg_pool2d(F.pad(ones, sizes), window.kernel, window.stride, divisor_override=1))[0, 0]
    scale = factors.min()
    parameters.transforms.append(lambda: (scale, 0 * scale))
    if not factors.allclose(scale):
        parameters.pixel_factors = factors / scale


def _lower_pixel_shuffle(assembler: GraphAssembler, node: fx.Node, source: fx.Node) -> None:
    channel_count, height, _ = node.meta["shape"]
    factor = height // source.meta["shape"][1]
    channels = assembler.list_channels(source)
    phase_channels = [min(channel, channel_count - 1) for channel in range(channel_count + -channel_count % 4)]
    phases = [channels[channel * factor**2 + phase] for phase in range(factor**2) for channel in phase_channels]
    _add_result(assembler, node, DepthToSpace, [assembler.add_selection(node.name, phases)], factor)
