"""Attributes a model's latency to the nodes of its graph."""

from collections import defaultdict

from layers.backends.registry import NATIVE_ENGINE, Runner
from layers.engine.model import Model
from layers.ir.graph import Graph
from layers.ir.operators import Conv, OnnxSubgraph
from search.benchmarking.isolated_runner import IsolatedRunner
from search.benchmarking.timer import Batch, time_interleaved

_UNATTRIBUTED = ""  # the stored name for time that belongs to no named node


def compute_time_fractions(graph: Graph, runner: Runner | None, batch: Batch, repeat_count: int) -> dict[str, float]:
    """Return each node's fraction of the latency. Only the native engine has a profiler, so others use the MACs."""
    if isinstance(runner, Model):
        costs = _measure_node_milliseconds(runner, batch, repeat_count)
    elif isinstance(runner, IsolatedRunner) and runner.engine == NATIVE_ENGINE:
        costs = runner.execute(_measure_node_milliseconds, batch, repeat_count)
    else:
        costs = count_node_macs(graph)
    total = sum(costs.values())
    if not total:
        return {_UNATTRIBUTED: 1.0}
    return {name: cost / total for name, cost in costs.items()}


def _measure_node_milliseconds(model: Model, batch: Batch, repeat_count: int) -> dict[str, float]:
    milliseconds: dict[str, float] = defaultdict(float)
    for step, step_ms in model.profile(batch, repeat_count):
        milliseconds[step.node.name] += step_ms
    if any(isinstance(node, OnnxSubgraph) for node in model.graph.nodes):  # the profile covers only native steps
        total_ms = time_interleaved({"model": model}, [batch[:1]], rounds=1, seconds=0)["model"].best_ms
        milliseconds[_UNATTRIBUTED] = max(0, total_ms - sum(milliseconds.values()))
    return milliseconds


def count_node_macs(graph: Graph) -> dict[str, float]:
    """Return the MACs of each convolution, including those of its zero weights."""
    macs: dict[str, float] = defaultdict(float)
    for node in graph.nodes:
        if isinstance(node, Conv):
            _, channels, height, width = graph.get_filter_shape(node)
            macs[node.name] += graph.values[node.target].size * channels * height * width
    return macs
