"""Removes roundings from a graph that cost ONNX Runtime time and let no op run in int8."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from layers.ir.graph import Graph, get_array_key
from layers.ir.operators import Conv, GlobalAvgPool, Multiply, Operator


def dequantize_excited_maps(graph: Graph) -> Graph:
    """Return `graph` with a float32 map between each activation and the squeeze-excite that alone reads it.

    ONNX Runtime computes the activation in float32 anyway. Its gains move to the readers, which apply them to vectors.
    """
    readers: dict[int, list[Operator]] = defaultdict(list)
    for node in graph.nodes:
        for index in node.reads:
            readers[index].append(node)
    values = list(graph.values)
    arrays = dict(graph.arrays)
    for node in graph.nodes:
        if not (isinstance(node, Conv) and node.activation and node.residual is None and values[node.target].int8):
            continue
        if not all(isinstance(reader, GlobalAvgPool | Multiply) for reader in readers[node.target]):
            continue
        values[node.target] = replace(values[node.target], scale=None, zero=0)
        gains = arrays.pop(get_array_key(node, "gains"), None)
        if gains is not None:
            for reader in readers[node.target]:
                arrays[get_array_key(reader, "gains")] = (graph.get_gains(reader) * gains).astype(np.float32)
    return replace(graph, values=tuple(values), arrays=arrays)
