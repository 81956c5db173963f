"""Compiles random networks to shared libraries, whose outputs must equal those of the Python engine on this CPU."""

from collections import Counter

import numpy as np
import torch

from layers.engine import target
from layers.engine.model import Model
from layers.ir.operators import OnnxSubgraph
from layers.lowering.simulation import simulate
from layers.native.library import build_library
from layers.native.loader import LibraryModel
from layers.native.specification import ModelSpec, select_targets
from tests.random_networks import generate_case

CASE_COUNT = 200


def run_check(directory):
    torch.set_num_threads(1)
    counts = Counter()
    for seed in range(CASE_COUNT):
        case = generate_case(seed)
        graph = simulate(case.student, case.images, case.precision, max_error=case.max_error).build_graph()
        if any(isinstance(node, OnnxSubgraph) for node in graph.nodes):
            continue
        spec = ModelSpec(graph, f"net{seed}", case.thread_count)
        build_library(spec, select_targets(None, [target.NAME]), directory)
        engine = Model(graph, case.thread_count)
        library = LibraryModel(directory / f"lib{spec.name}.so", case.thread_count)
        images = case.images.numpy()
        np.testing.assert_array_equal(library(images), engine(images), err_msg=f"seed {seed}")
        counts.update({step.kernel.split()[0] for step in engine._program.steps} | {"all"})
    return f"equal outputs, by kernel {dict(counts.most_common())}"
