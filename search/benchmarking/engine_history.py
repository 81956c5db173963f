"""Predicts an external engine's latency for a sparse graph from earlier trials, to avoid compiling it in vain."""

import math
from collections import defaultdict

from layers.ir.graph import Graph
from layers.ir.operators import Conv, OnnxSubgraph
from search.benchmarking.profiling import count_node_macs

_MIN_LEAD = 1.5  # by which the native engine must be predicted to win, for an engine to be skipped
_MAX_MAC_RATIO = 2.0  # between a graph and the earlier one that predicts it


class EngineHistory:
    """External engines multiply the zeros too, so their latency follows from a graph's shapes alone.

    Latencies are fractions of the original's, which hold when the machine's speed drifts.
    """

    def __init__(self) -> None:
        # The lowest latency, by engine and precision, and then by the MACs including zeros.
        self._latencies: dict[tuple[str, str], dict[float, float]] = defaultdict(dict)

    def record_latency(self, graph: Graph, engine: str, relative_latency: float) -> None:
        if macs := _count_dense_macs(graph):
            latencies = self._latencies[engine, graph.precision]
            latencies[macs] = min(relative_latency, latencies.get(macs, math.inf))

    def can_win(self, graph: Graph, engine: str, native_relative_latency: float) -> bool:
        """Return False only for a sparse graph on which `engine` is predicted to be far slower than the native one."""
        macs = _count_dense_macs(graph)
        if not macs or not any(isinstance(node, Conv) and graph.is_sparse(node) for node in graph.nodes):
            return True
        # Both optimistic: fewer MACs save their full share of the time, and more cost nothing.
        predictions = [
            latency * min(1, macs / earlier_macs)
            for earlier_macs, latency in self._latencies[engine, graph.precision].items()
            if 1 / _MAX_MAC_RATIO <= macs / earlier_macs <= _MAX_MAC_RATIO
        ]
        return not predictions or min(predictions) < _MIN_LEAD * native_relative_latency


def _count_dense_macs(graph: Graph) -> float:
    """Return the MACs including zeros, or 0 if an ONNX subgraph hides some."""
    if any(isinstance(node, OnnxSubgraph) for node in graph.nodes):
        return 0
    return sum(count_node_macs(graph).values())
