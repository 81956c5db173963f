"""Rewrites a trace's idioms into single ops that have a kernel.

Concatenations, splits, shuffles and crops are written in many ways. So they are recognized by their effect: they run
on tensors in which each element is its own index.
"""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from layers.ir.output_structure import flatten_outputs
from layers.lowering.arguments import (
    get_called_module,
    get_map_shape,
    get_torch_op,
    is_batch,
    is_constant,
    read_constant,
)
from layers.lowering.channels_last import mark_channels_last_regions
from layers.lowering.classification import ACTIVATION_OPS, TORCH_OPS, OpKind, classify_op, select_channels
from layers.lowering.probe_tracer import PROBE_BATCH_SIZE

_MOVEMENT_NAMES = (
    "chunk",
    "split",
    "tensor_split",
    "unbind",
    "narrow",
    "index_select",
    "flip",
    "transpose",
    "permute",
    "unsqueeze",
    "unflatten",
)
_MOVEMENT_OPS = {
    *_MOVEMENT_NAMES,
    *(getattr(torch, name) for name in (*_MOVEMENT_NAMES, "cat", "concat", "concatenate", "stack", "channel_shuffle")),
    *TORCH_OPS[OpKind.FLATTEN],
    operator.getitem,
    nn.ChannelShuffle,
    nn.Unflatten,
    "contiguous",
}


class _NotMovementError(Exception):
    """An op's result depends on the values of a tensor, and not only on their positions."""


def rewrite_idioms(traced: fx.GraphModule) -> None:
    graph = traced.graph
    for node in graph.nodes:
        if get_torch_op(node) in TORCH_OPS[OpKind.MULTIPLY] and len(node.args) == 2 and all(map(is_batch, node.args)):
            _rewrite_product(node)
    _erase_unused_nodes(graph)
    mark_channels_last_regions(graph)
    for node in graph.nodes:
        is_candidate = get_torch_op(node) in _MOVEMENT_OPS and len(node.meta.get("shape", ())) in (1, 3)
        if is_candidate and classify_op(node) is None and not _rewrite_movement(node, looks_through_maps=False):
            _rewrite_movement(node, looks_through_maps=True)
    _erase_unused_nodes(graph)


def _erase_unused_nodes(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def _replace_call(node: fx.Node, function: Any, *arguments: Any) -> None:
    node.op = "call_function"
    node.target = function
    node.args = arguments
    node.kwargs = {}


def _rewrite_product(node: fx.Node) -> None:
    """Rewrite `x * sigmoid(x)` as a SiLU, and leave to broadcasting what `x * y.expand_as(x)` does."""
    operands: Any = node.args
    for source, factor in (operands, operands[::-1]):
        op = get_torch_op(factor)
        if op in ACTIVATION_OPS["sigmoid"] and factor.args[0] is source:
            _replace_call(node, F.silu, source)
        elif op in ("expand", "expand_as") and is_batch(factor.args[0]) and source.meta["shape"] == node.meta["shape"]:
            _replace_call(node, operator.mul, source, factor.args[0])


def _rewrite_movement(node: fx.Node, looks_through_maps: bool) -> bool:
    """Rewrite `node` as a selection of channels or as a crop if it is one, and return whether it is."""
    run = _IndexRun(looks_through_maps)
    try:
        indices = run.run_op(node)
    except _NotMovementError:
        return False
    shape = node.meta["shape"]
    sources = list(run.first_indices)
    size = _get_size(shape)
    if all(_get_size(source.meta["shape"]) == size for source in sources):
        channels = indices[0].reshape(shape[0], -1)[:, 0] // (PROBE_BATCH_SIZE * math.prod(size))
        if indices.equal(_create_indices(channels, shape)):
            _replace_call(node, select_channels, tuple(channels.tolist()), shape, *sources)
            return True
    elif len(sources) == 1 and len(shape) == len(sources[0].meta["shape"]) == 3:
        _, height, width = sources[0].meta["shape"]
        top, left = divmod(int(indices[0, 0, 0, 0]), width)
        sizes = -left, left + size[1] - width, -top, top + size[0] - height
        if max(sizes) <= 0 and indices.equal(F.pad(run.evaluate(sources[0]), sizes)):
            _replace_call(node, F.pad, sources[0], sizes)
            return True
    return False


def _get_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    return get_map_shape(shape)[1:]


def _create_indices(channels: Tensor, shape: tuple[int, ...], first_index: int = 0) -> Tensor:
    """Return a probe batch of `shape` whose elements are numbered in the order [channel, image, pixel]."""
    channel_indices = torch.arange(PROBE_BATCH_SIZE * math.prod(shape[1:]), dtype=torch.int32)
    starts = first_index + channels.int() * len(channel_indices)
    return (starts[:, None] + channel_indices.view(PROBE_BATCH_SIZE, 1, -1)).view(PROBE_BATCH_SIZE, *shape)


class _IndexRun:
    """Runs a node, and the movement ops that lead to it, on the indices of their sources' elements."""

    def __init__(self, looks_through_maps: bool) -> None:
        self.first_indices: dict[fx.Node, int] = {}  # by source
        self._looks_through_maps = looks_through_maps
        self._index_count = 0

    def evaluate(self, node: fx.Node) -> Any:
        if is_constant(node):
            constant = read_constant(node)().cpu()
            return constant if constant.ndim else constant.item()
        axis_count = len(node.meta.get("shape", ()))
        is_intermediate = axis_count == 3 and self._looks_through_maps and get_torch_op(node) in _MOVEMENT_OPS
        if axis_count not in (1, 3) or is_intermediate:
            return self.run_op(node)
        shape = node.meta["shape"]
        if node not in self.first_indices:
            self.first_indices[node] = self._index_count
            self._index_count += PROBE_BATCH_SIZE * math.prod(shape)
        return _create_indices(torch.arange(shape[0]), shape, self.first_indices[node])

    def run_op(self, node: fx.Node) -> Any:
        op = get_torch_op(node)
        evaluate = _create_placeholder if op == "size" else self.evaluate
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), evaluate)
        has_tensors = any(isinstance(leaf, Tensor) for leaf in flatten_outputs((args, kwargs))[0])
        if op is None or (has_tensors and op != "size" and op not in _MOVEMENT_OPS):
            raise _NotMovementError
        if node.op == "call_method":
            result = getattr(args[0], op)(*args[1:], **kwargs)
        else:
            result = (get_called_module(node) or op)(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype != torch.int32:  # it includes a float constant
            raise _NotMovementError
        return result


def _create_placeholder(node: fx.Node) -> Tensor:
    """Return a tensor with the shape of a batch, and no memory."""
    if not is_batch(node):
        raise _NotMovementError
    return torch.empty(PROBE_BATCH_SIZE, *node.meta["shape"], device="meta")
