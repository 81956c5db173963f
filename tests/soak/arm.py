"""Compares random networks on both sets of aarch64 kernels, under qemu-user, with the engine on this machine."""

from collections import Counter

import numpy as np
import torch

from layers.engine.model import Model
from layers.ir.operators import OnnxSubgraph
from layers.lowering.simulation import simulate
from tests.emulation import KERNELS_BY_CPU, build_emulated_program
from tests.random_networks import generate_case

CASE_COUNT = 300
_CASES_PER_PROGRAM = 50


def _has_float_sums(graph):
    """Return whether a node reads a float map as its source. The order of such sums depends on the vector width."""
    sources = [graph.values[node.sources[0]] for node in graph.nodes[:-1]]
    return any(source.is_packed and not source.int8 for source in sources)


def _compare_outputs(seed, graph, actual, expected):
    """Return the outcome's name."""
    if np.array_equal(actual, expected, equal_nan=True):
        return f"{graph.precision} equal"
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    # After a float sum, an int8 value may round the other way.
    tolerance = 1e-3 if graph.precision == "fp32" else 0.05
    if _has_float_sums(graph) and error < tolerance:
        return f"{graph.precision} close"
    print(f"  seed {seed}: {graph.precision} outputs differ by {error:.1e}", flush=True)
    return "failed"


def run_check(directory):
    torch.set_num_threads(1)
    counts = Counter()
    for first_seed in range(0, CASE_COUNT, _CASES_PER_PROGRAM):
        print(f"  case {first_seed}", dict(counts), flush=True)
        cases = []
        for seed in range(first_seed, first_seed + _CASES_PER_PROGRAM):
            case = generate_case(seed)
            graph = simulate(case.student, case.images, case.precision, max_error=case.max_error).build_graph()
            if not any(isinstance(node, OnnxSubgraph) for node in graph.nodes):
                cases.append((seed, graph, case.thread_count, case.images.numpy()))
        _, graphs, thread_counts, _ = zip(*cases, strict=True)
        program = build_emulated_program(graphs, thread_counts, directory)
        for index, (seed, graph, thread_count, images) in enumerate(cases):
            expected = Model(graph, thread_count)(images)
            for cpu in KERNELS_BY_CPU:
                counts[_compare_outputs(seed, graph, program.run_graph(index, images, cpu), expected)] += 1
    assert not counts["failed"], counts
    return f"outputs on {len(KERNELS_BY_CPU)} CPUs: {dict(counts)}"
