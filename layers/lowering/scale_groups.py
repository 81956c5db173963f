"""Finds the sets of values that must share a scale, and which of those gain from int8."""

from typing import assert_never

from layers.ir.node import ScalePreserving
from layers.ir.operators import Conv, GlobalAvgPool, Multiply, Normalize, OnnxSubgraph, Pack, Softmax, Unpack
from layers.lowering.lowered_graph import LoweredGraph

ScaleGroup = frozenset[int]  # of value indices


def find_int8_groups(lowered: LoweredGraph) -> list[ScaleGroup]:
    """Return the groups that a kernel multiplies, adds or pools. Factors, and values only unpacked, stay float32."""
    groups = _find_scale_groups(lowered)
    pack_targets = {node.target for node in lowered.nodes if isinstance(node, Pack)}
    int8_groups: dict[ScaleGroup, None] = {}
    float_values: set[int] = set()
    for node in reversed(lowered.nodes):
        int8_values: tuple[int | None, ...] = ()
        match node:
            case Conv():
                is_standalone = lowered.conv_parameters[node.target].layer is None
                # Quantizing logits only for a final sigmoid, batch norm or sum would save no time.
                is_vector = lowered.values[node.target].shape[1:] == (1, 1)
                is_final = groups[node.target] not in int8_groups and (node.activation == "sigmoid" or is_vector)
                if not (is_standalone and (is_final or node.source in pack_targets)):
                    int8_values = node.source, node.residual
                float_values.update([] if node.gate is None else [node.gate])
            case GlobalAvgPool():
                int8_values = node.sources
            case Multiply():
                int8_values = node.sources[:1] if groups[node.target] in int8_groups else ()
                float_values.add(node.sources[1])
            case Normalize() | Softmax():
                float_values.add(node.source)
            case ScalePreserving() | Pack() | Unpack() | OnnxSubgraph():
                pass
            case _:
                assert_never(node)
        int8_groups |= dict.fromkeys(groups[index] for index in int8_values if index is not None)
    return [group for group in int8_groups if not group & float_values]


def _find_scale_groups(lowered: LoweredGraph) -> dict[int, ScaleGroup]:
    """Return the group of each value, by its index."""
    groups: dict[int, ScaleGroup] = {}
    for node in lowered.nodes:
        group = frozenset([node.target])
        if isinstance(node, ScalePreserving):
            group = group.union(*(groups[index] for index in node.sources))
        groups |= dict.fromkeys(group, group)
    return groups
