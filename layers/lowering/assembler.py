"""Keeps track of where the result of each traced op is, while a graph is built from them.

A `node` is a traced op here, and an `index` is that of a graph value. A result stays pending until it is needed: a
convolution so that later ops can be fused into it, a selection of channels so that consecutive ones make one copy, and
an op without a kernel so that consecutive ones make one subgraph.
"""

import logging
from typing import Any

import torch
from torch import fx

from layers.ir.graph import INPUT
from layers.ir.node import ScalePreserving, Value
from layers.ir.operators import Conv, DepthToSpace, OnnxSubgraph, Operator, Pack, SelectChannels, Unpack
from layers.ir.output_structure import OutputStructure, count_outputs
from layers.lowering.arguments import extract_module, get_map_shape, is_batch
from layers.lowering.errors import UnsupportedModelError
from layers.lowering.lowered_graph import LoweredGraph

logger = logging.getLogger(__name__)

Channel = tuple[int, int]  # a value's index, and a channel of that value


class GraphAssembler:
    def __init__(self, input_node: fx.Node, output_nodes: list[Any], output_structure: OutputStructure) -> None:
        if len(output_nodes) != count_outputs(output_structure) or not all(map(is_batch, output_nodes)):
            raise UnsupportedModelError("an output is not a float32 batch that depends on the images")
        ports = [Value(node.meta["shape"], is_packed=False) for node in (input_node, *output_nodes)]
        self.lowered = LoweredGraph(ports, output_structure=output_structure)
        self.packed: dict[fx.Node, int] = {}
        self.pending_convs: dict[fx.Node, Conv] = {}
        self.pending_selections: dict[fx.Node, list[Channel]] = {}
        self.pending_subgraph: dict[fx.Node, str] = {}  # each op, with the reason why it runs in ONNX Runtime
        self.non_negative: set[int] = set()
        self._unpacked: dict[fx.Node, int] = {input_node: INPUT}
        self._output_nodes = output_nodes

    def finish_graph(self) -> LoweredGraph:
        for index, node in zip(self.lowered.outputs, self._output_nodes, strict=True):
            if self._materialize_unpacked(node) != index:
                self.add_operator(Unpack("output", (self.materialize_packed(node),), (index,)))
        return self.lowered

    def add_value(self, shape: tuple[int, ...], is_packed: bool = True) -> int:
        """Add a value, and return its index. A packed vector becomes a 1x1 feature map."""
        self.lowered.values.append(Value(get_map_shape(shape) if is_packed else shape, is_packed))
        return len(self.lowered.values) - 1

    def add_operator(self, operator: Operator) -> int:
        """Append `operator` to the graph, and return the index of its first target."""
        self.lowered.nodes.append(operator)
        is_clamped = isinstance(operator, Conv) and operator.low is not None
        if is_clamped or (isinstance(operator, ScalePreserving) and self.non_negative.issuperset(operator.sources)):
            self.non_negative.add(operator.target)
        return operator.target

    def add_selection(self, name: str, channels: list[Channel]) -> int:
        """Return a packed value that has these channels."""
        sources = tuple(dict.fromkeys(index for index, _ in channels))
        source_channels = [channel for index in sources for channel in self._list_value_channels(index)]
        if len(sources) == 1 and channels == source_channels:
            return sources[0]
        target = self.add_value((len(channels), *self.lowered.values[sources[0]].shape[1:]))
        positions = {channel: position for position, channel in enumerate(source_channels)}
        self.lowered.selected_channels[target] = torch.tensor([positions[channel] for channel in channels])
        return self.add_operator(SelectChannels(name, sources, (target,)))

    def list_channels(self, node: fx.Node) -> list[Channel]:
        """Return where each channel of the result of `node` is."""
        return self.pending_selections.get(node) or self._list_value_channels(self.materialize_feature_map(node))

    def materialize_packed(self, node: fx.Node) -> int:
        """Return a packed value that holds the result of `node`. After a flatten, it has the unflattened shape."""
        if node in self.pending_convs:
            self.packed[node] = self._add_conv(node, self.pending_convs.pop(node))
        elif node in self.pending_selections:
            self.packed[node] = self.add_selection(node.name, self.pending_selections.pop(node))
        return self.packed[node] if node in self.packed else self._add_pack(node)

    def materialize_feature_map(self, node: fx.Node) -> int:
        """Return a packed value that holds the result of `node`, and has its shape."""
        index = self.materialize_packed(node)
        return index if self.lowered.values[index].shape == get_map_shape(node.meta["shape"]) else self._add_pack(node)

    def extend_subgraph(self, node: fx.Node, reason: str) -> None:
        for source in _list_batch_sources(node):
            if source not in self.pending_subgraph:
                self._materialize_unpacked(source)
        self.pending_subgraph[node] = reason

    def _list_value_channels(self, index: int) -> list[Channel]:
        return [(index, channel) for channel in range(self.lowered.values[index].shape[0])]

    def _add_conv(self, node: fx.Node, conv: Conv) -> int:
        self.add_operator(conv)
        phases = self.lowered.conv_parameters[conv.target].phases
        if phases is None:
            return conv.target
        target = self.add_value(node.meta["shape"])
        return self.add_operator(DepthToSpace(conv.name, conv.targets, (target,), factor=len(phases.taps[0])))

    def _add_pack(self, node: fx.Node) -> int:
        pack = Pack(node.name, (self._materialize_unpacked(node),), (self.add_value(node.meta["shape"]),))
        self.packed[node] = self.add_operator(pack)
        return pack.target

    def _add_unpacked_value(self, node: fx.Node) -> int:
        if node in self._output_nodes:
            return self.lowered.outputs[self._output_nodes.index(node)]
        return self.add_value(node.meta["shape"], is_packed=False)

    def _materialize_unpacked(self, node: fx.Node) -> int:
        """Return an unpacked value that holds the result of `node`."""
        if node in self.pending_subgraph:
            self._finish_subgraph()
        if node not in self._unpacked:
            unpack = Unpack(node.name, (self.materialize_packed(node),), (self._add_unpacked_value(node),))
            self._unpacked[node] = self.add_operator(unpack)
        return self._unpacked[node]

    def _finish_subgraph(self) -> None:
        """Add the pending ops to the graph as one OnnxSubgraph."""
        ops = self.pending_subgraph
        self.pending_subgraph = {}
        external_sources = [source for node in ops for source in _list_batch_sources(node) if source not in ops]
        inputs = list(dict.fromkeys(external_sources))
        outputs = [node for node in ops if any(user not in ops for user in node.users)]
        for node in outputs:
            self._unpacked[node] = self._add_unpacked_value(node)
        subgraph = OnnxSubgraph(
            outputs[-1].name,
            sources=tuple(self._unpacked[node] for node in inputs),
            targets=tuple(self._unpacked[node] for node in outputs),
        )
        self.add_operator(subgraph)
        self.lowered.subgraph_modules[subgraph.target] = extract_module(list(ops), inputs, outputs)
        reasons = ", ".join(f"{node.name} ({reason})" for node, reason in ops.items())
        logger.info("Subgraph %s runs in ONNX Runtime: %s", subgraph.name, reasons)


def _list_batch_sources(node: fx.Node) -> list[fx.Node]:
    """Return the batches that `node` reads, directly or through sizes and tuples."""
    batches = []
    for source in node.all_input_nodes:
        batches.extend([source] if is_batch(source) else _list_batch_sources(source))
    return batches
