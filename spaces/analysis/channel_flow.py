"""Follows each channel through a traced model, including its concatenations and splits.

Every channel that a layer writes gets a label, and labels that an op such as a sum combines are merged. Labels that
occur at the same sites form a part. The parts of one layer's outputs, or of one split, are pruned to equal sizes.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from scipy.cluster.hierarchy import DisjointSet
from torch import fx, nn

from layers.lowering.arguments import get_called_module, get_torch_op

UNCOUPLED = -1

_PER_CHANNEL_MODULES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.InstanceNorm2d, nn.PReLU)
# Ops that can keep the channel count while they reorder or mix channels, by name in lower case without underscores.
_MIXING_OPS = frozenset(
    {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "flip", "roll", "channelshuffle", "sort"}
    | {"softmax", "softmax2d", "logsoftmax", "normalize", "groupnorm", "layernorm", "localresponsenorm", "cumsum"}
    | {"matmul", "bmm", "einsum", "gather", "indexselect", "replaceitems"}
)


class Port(NamedTuple):
    """A module's input channels or its output channels. A per-channel module has only the latter."""

    name: str
    is_output: bool


@dataclass(frozen=True)
class CoupledChannels:
    """`part_count` parts of `channels` each, numbered consecutively."""

    channels: int
    part_count: int
    ports: dict[Port, tuple[int, ...]]  # for each channel of the port: its number here, or UNCOUPLED


class _Labels(NamedTuple):
    axis: int  # in `meta["shape"]`: 0, or -1 after a linear layer over a map
    labels: list[int]


def find_coupled_channels(traced: fx.GraphModule) -> list[CoupledChannels]:
    """Return the sets of a map's channels that only ops with a known effect on channels read.

    The trace has constants for sizes, so a set may still have a count that the model's code fixes.
    """
    flow = _ChannelFlow()
    for node in traced.graph.nodes:
        flow.visit_node(node)
    return flow.list_coupled_channels()


class _ChannelFlow:
    def __init__(self) -> None:
        self._merged = DisjointSet()
        self._fixed: set[int] = set()  # labels that cannot be pruned
        self._map_labels: set[int] = set()  # those that a layer writes as a map
        self._by_node: dict[fx.Node, _Labels] = {}
        self._sites: dict[Hashable, list[int]] = {}  # the labels of each port, and of each result of a split
        self._equal_sized: list[list[int]] = []  # labels whose parts must keep equal sizes

    def visit_node(self, node: fx.Node) -> None:
        if node in self._by_node or (node.op == "call_method" and node.target == "size"):
            return
        sources = [self._by_node[source] for source in node.all_input_nodes if source in self._by_node]
        if node.meta.get("shape"):
            result = self._follow_op(node, sources)
            if result is not None:
                self._by_node[node] = result
                return
            self._by_node[node] = _Labels(0, self._create_labels(node.meta["shape"][0], is_fixed=True))
        elif _get_op_name(node) in ("chunk", "split") and len(sources) == 1 and self._follow_split(node, sources[0]):
            return
        self._fixed.update(label for source in sources for label in source.labels)

    def list_coupled_channels(self) -> list[CoupledChannels]:
        roots = {label: self._merged[label] for label in self._merged}
        sites_by_root = defaultdict(list)
        for site, labels in self._sites.items():
            for label in labels:
                sites_by_root[roots[label]].append(site)
        linked = DisjointSet(sites_by_root)
        parts = defaultdict(list)
        for root, sites in sites_by_root.items():
            parts[tuple(sites)].append(root)
        for labels in (*self._equal_sized, *parts.values()):
            for label in labels:
                linked.merge(roots[labels[0]], roots[label])
        parts_by_set = defaultdict(list)
        for part in parts.values():
            parts_by_set[linked[part[0]]].append(part)
        fixed_roots = {roots[label] for label in self._fixed}
        map_roots = {roots[label] for label in self._map_labels}
        results = []
        for set_parts in parts_by_set.values():
            numbers = {root: number for number, root in enumerate(root for part in set_parts for root in part)}
            has_equal_parts = len(set(map(len, set_parts))) == 1
            if has_equal_parts and fixed_roots.isdisjoint(numbers) and not map_roots.isdisjoint(numbers):
                ports = {
                    site: tuple(numbers.get(roots[label], UNCOUPLED) for label in self._sites[site])
                    for part in set_parts
                    for site in sites_by_root[part[0]]
                    if isinstance(site, Port)
                }
                results.append(CoupledChannels(len(set_parts[0]), len(set_parts), ports))
        return results

    def _follow_op(self, node: fx.Node, sources: list[_Labels]) -> _Labels | None:
        """Return the labels of an op's result, or None if its effect on channels is not known."""
        module = get_called_module(node)
        name = _get_op_name(node)
        if not sources or name in _MIXING_OPS:
            return None
        if type(module) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear) and getattr(module, "groups", 1) == 1:
            return self._follow_layer(node, module, sources[0])
        if isinstance(module, _PER_CHANNEL_MODULES) or _is_depthwise(module):
            if sources[0].axis != 0:
                return None
            self._add_site(Port(_get_module_name(node), is_output=True), sources[0].labels)
            return sources[0]
        if _has_channel_constants(node, module) or len({source.axis for source in sources}) > 1:
            return None
        axis = sources[0].axis
        if name in ("cat", "concat", "concatenate") and _is_along_axis(node, 1, axis, len(node.meta["shape"])):
            operands: Any = node.args[0] if node.args else node.kwargs["tensors"]
            if not all(operand in self._by_node for operand in operands):
                return None
            return _Labels(axis, [label for operand in operands for label in self._by_node[operand].labels])
        channel_count = node.meta["shape"][axis]
        full = [source.labels for source in sources if len(source.labels) == channel_count]
        if not full or any(len(source.labels) not in (1, channel_count) for source in sources):  # one is broadcast
            return None
        for labels in full[1:]:
            self._merge_labels(full[0], labels)
        return _Labels(axis if len(node.meta["shape"]) > 1 else 0, full[0])

    def _follow_layer(self, node: fx.Node, layer: Any, source: _Labels) -> _Labels:
        shape = node.meta["shape"]
        axis = -1 if isinstance(layer, nn.Linear) and len(shape) > 1 else 0
        inputs = source.labels
        if source.axis != axis:
            self._fixed.update(inputs)
            inputs = self._create_labels(node.all_input_nodes[0].meta["shape"][axis], is_fixed=True)
        outputs = self._create_labels(shape[axis])
        self._add_site(Port(_get_module_name(node), is_output=False), inputs)
        self._add_site(Port(_get_module_name(node), is_output=True), outputs)
        self._equal_sized.append(outputs)
        if len(shape) == 3:
            self._map_labels.update(outputs)
        return _Labels(axis, outputs)

    def _follow_split(self, node: fx.Node, source: _Labels) -> bool:
        """Label the results of a split into equal numbers of channels, and return whether it is one."""
        items = list(node.users)
        if not items or not all(item.target is operator.getitem and "shape" in item.meta for item in items):
            return False
        shape = items[0].meta["shape"]
        size = shape[source.axis]
        sizes = node.args[1] if len(node.args) > 1 and isinstance(node.args[1], Sequence) else []
        is_even = len(source.labels) % size == 0 and all(item.meta["shape"] == shape for item in items)
        if not is_even or any(other != size for other in sizes) or not _is_along_axis(node, 2, source.axis, len(shape)):
            return False
        pieces = [source.labels[start : start + size] for start in range(0, len(source.labels), size)]
        for index, piece in enumerate(pieces):
            self._add_site((node, index), piece)
        for item in items:
            position: Any = item.args[1]
            self._by_node[item] = _Labels(source.axis, pieces[position])
        self._equal_sized.append(source.labels)
        return True

    def _create_labels(self, count: int, is_fixed: bool = False) -> list[int]:
        labels = list(range(len(self._merged), len(self._merged) + count))
        for label in labels:
            self._merged.add(label)
        if is_fixed:
            self._fixed.update(labels)
        return labels

    def _add_site(self, site: Hashable, labels: list[int]) -> None:
        if site in self._sites:  # a module that is called again
            self._merge_labels(self._sites[site], labels)
        else:
            self._sites[site] = labels

    def _merge_labels(self, first: Iterable[int], second: Iterable[int]) -> None:
        for pair in zip(first, second, strict=False):  # a hook can change a count
            self._merged.merge(*pair)


def _get_op_name(node: fx.Node) -> str:
    op = get_torch_op(node)
    return str(getattr(op, "__name__", op)).lower().replace("_", "")


def _get_module_name(node: fx.Node) -> str:
    if node.op == "call_module":
        return str(node.target)
    running_mean: Any = node.args[1]  # of `F.batch_norm`
    return str(running_mean.target).rpartition(".")[0]


def _is_depthwise(module: Any) -> bool:
    return type(module) is nn.Conv2d and module.groups == module.in_channels == module.out_channels


def _is_along_axis(node: fx.Node, position: int, axis: int, rank: int) -> bool:
    """Return whether the op's argument `dim`, which has that position, is `axis` of a shape without the batch axis."""
    dim = node.args[position] if len(node.args) > position else node.kwargs.get("dim", node.kwargs.get("axis", 0))
    return isinstance(dim, int) and dim % (rank + 1) == axis % rank + 1


def _has_channel_constants(node: fx.Node, module: nn.Module | None) -> bool:
    """Return whether the op has weights, constants or indices that may differ by channel."""
    if module is not None:
        return bool(module.state_dict())
    if node.target is operator.getitem:
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return any(isinstance(item, Sequence | fx.Node) for item in index)
    return any(not source.meta["depends_on_input"] and not _is_scalar(source) for source in node.all_input_nodes)


def _is_scalar(node: fx.Node) -> bool:
    return node.op == "get_attr" and operator.attrgetter(str(node.target))(node.graph.owning_module).numel() == 1
