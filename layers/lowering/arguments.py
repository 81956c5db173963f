"""Reads the arguments of a traced op, whether it calls a module or a function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from layers.convolutions import get_padding
from layers.ir.node import Pair
from layers.lowering.errors import UnsupportedModelError

Constant = Callable[[], Tensor]
"""Computes a tensor from the model's current parameters, so that gradients reach them."""

_PADDING_MODES = {nn.ReflectionPad2d: "reflect", nn.ReplicationPad2d: "replicate"}


class WindowArguments(NamedTuple):
    """The fields of a `Window` node, in their order."""

    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)


def get_called_module(node: fx.Node) -> Any:
    """Return the module that `node` calls, or that owns the statistics of an `F.batch_norm` call, or None."""
    owner = node.graph.owning_module
    if owner is not None and node.op == "call_module":
        return owner.get_submodule(str(node.target))
    return node.meta.get("module")


def get_torch_op(node: fx.Node) -> Any:
    """Return the module class, function or method name that `node` calls, or None if it is no call."""
    if node.op == "call_module":
        return type(get_called_module(node))
    return node.target if node.op in ("call_function", "call_method") else None


def get_argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    """Return a function's argument, or the attribute of that name of a module."""
    if node.op == "call_module":
        return getattr(get_called_module(node), name, default)
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def is_batch(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and "shape" in argument.meta


def is_constant(argument: Any) -> bool:
    return not isinstance(argument, fx.Node) or not argument.meta["depends_on_input"]


def read_constant(argument: Any) -> Constant:
    """Return the function for a number, a tensor, or a node that does not depend on the input."""
    if not isinstance(argument, fx.Node):
        return lambda: torch.as_tensor(argument)
    module = extract_module([argument], [], [argument])
    return lambda: torch.as_tensor(module()[0])


def extract_module(ops: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> fx.GraphModule:
    """Return a module that runs `ops`, with copies of the sizes and constants that they use."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{index}") for index, node in enumerate(inputs)}

    def copy_node(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_node)
        return copies[node]

    for node in ops:
        copy_node(node)
    graph.output(tuple(copies[node] for node in outputs))
    traced = ops[0].graph.owning_module
    assert traced is not None
    return fx.GraphModule(traced, graph)


def get_conv_window(conv: Any) -> WindowArguments:
    """Return the window of a Conv2d that has native padding."""
    (left, _, top, _), _ = get_padding(conv)
    return WindowArguments(conv.kernel_size, conv.stride, (top, left), conv.dilation)


def get_pool_window(node: fx.Node, has_dilation: bool) -> WindowArguments:
    """Return the window of a max pool, which has a dilation, or of an average pool."""
    kernel = get_argument(node, 1, "kernel_size")
    stride = get_argument(node, 2, "stride") or kernel
    dilation = get_argument(node, 4, "dilation", 1) if has_dilation else 1
    sizes = kernel, stride, get_argument(node, 3, "padding", 0), dilation
    return WindowArguments(*(_convert_to_pair(size, node) for size in sizes))


def get_pad_arguments(node: fx.Node) -> tuple[Any, Any]:
    """Return the sizes and the mode of a padding module or of `F.pad`."""
    if node.op == "call_module":
        return get_called_module(node).padding, _PADDING_MODES.get(get_torch_op(node), "constant")
    return get_argument(node, 1, "pad"), get_argument(node, 2, "mode", "constant")


def _convert_to_pair(size: Any, node: fx.Node) -> Pair:
    lengths = size if isinstance(size, Sequence) else [size]
    if not all(isinstance(length, int) for length in lengths):
        raise UnsupportedModelError(f"the window of {node.name} must consist of constant ints, got {size}")
    return lengths[0], lengths[-1]


def get_map_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return channels, height and width. A vector is a map of one pixel."""
    return (*shape, 1, 1)[:3]
