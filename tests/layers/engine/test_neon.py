"""Compares the aarch64 kernels, under qemu-user, with this machine's. `python -m tests.soak arm` covers more."""

import ctypes
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from layers import cpu_features
from layers.engine import target
from layers.engine.model import Model
from layers.ir.graph import get_array_key
from layers.ir.operators import Conv
from layers.lowering.simulation import simulate
from tests.emulation import KERNELS_BY_CPU, build_emulated_program
from tests.layers.engine.test_convolution import create_sparse_conv

IMAGES = np.random.default_rng(0).standard_normal((3, 3, 13, 11), np.float32)


def build_graph():
    """Return an int8 graph with each kind of int8 product, zero points, and the comparisons of bytes."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 14, 3, padding=1),
        nn.Conv2d(14, 14, 3, padding=1, groups=14),
        nn.SiLU(),
        create_sparse_conv(14, 32, 3, padding=1, density=0.04),
        nn.ReLU(),
        nn.MaxPool2d(3, 2),
        nn.Conv2d(32, 32, 4),
    )
    return simulate(model, torch.from_numpy(IMAGES), "int8", max_error=None).build_graph()


def saturate_weights(graph):
    """Return the graph with each non-zero weight at -128 or 127, which overflows any sum of two products in 16 bits."""
    arrays = dict(graph.arrays)
    for node in graph.nodes:
        if isinstance(node, Conv):
            weights = graph.get_array(node, "weights")
            arrays[get_array_key(node, "weights")] = np.clip(128 * weights.astype(int), -128, 127).astype(np.int8)
            arrays[get_array_key(node, "affine")] = graph.get_array(node, "affine") / np.float32([[4], [1], [1]])
    return replace(graph, arrays=arrays)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    graph = build_graph()
    return build_emulated_program([graph, saturate_weights(graph)], [2, 2], tmp_path_factory.mktemp("aarch64"))


@pytest.mark.skipif(target.NAME == "portable", reason="those kernels may round a multiply-add twice")
@pytest.mark.parametrize("cpu", KERNELS_BY_CPU)
@pytest.mark.parametrize("graph_index", [0, 1], ids=["calibrated", "saturated"])
def test_int8_outputs_equal_those_of_this_machine(program, graph_index, cpu):
    expected = Model(program.graphs[graph_index])(IMAGES)
    assert len(np.unique(expected)) > 100
    np.testing.assert_array_equal(program.run_graph(graph_index, IMAGES, cpu), expected)


def test_the_compared_graphs_use_each_ungated_convolution_kernel(program):
    kernels = set(re.findall(r"\.(neon\w*)\.convolve_([a-z]+)", " ".join(program.symbols)))
    algorithms = "sparse", "pixels", "channels", "depthwise"
    assert kernels == {(name, algorithm) for name in ("neon", "neon_dotprod") for algorithm in algorithms}


@pytest.mark.parametrize(
    ("system", "machine", "hwcap", "expected"),
    [
        ("linux", "aarch64", 0x8FF, "+neon"),  # Cortex-A53
        ("linux", "aarch64", 0x119FFF, "+neon,+dotprod"),  # Cortex-A76
        ("darwin", "arm64", 0, "+neon,+dotprod"),
        ("linux", "x86_64", 0xFFFFFFFF, "+neon"),
    ],
)
def test_dot_product_is_detected_where_llvm_omits_it(monkeypatch, system, machine, hwcap, expected):
    monkeypatch.setattr(cpu_features, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(cpu_features.platform, "machine", lambda: machine)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(getauxval={16: hwcap}.get))
    monkeypatch.setattr(cpu_features.codegen, "get_host_cpu_features", lambda: "+neon")
    monkeypatch.setattr(cpu_features.config, "CPU_FEATURES", None)
    assert cpu_features._detect_feature_list() == expected
