"""Compares each convolution algorithm with PyTorch, also on shapes for which the cost model would not select it."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import layers
from layers.convolutions import GatedConv2d, SparseConv2d
from layers.engine.compiler import compilation, packing
from layers.engine.compiler.cost_model import ConvAlgorithm, select_algorithm
from layers.engine.model import Model
from layers.ir.graph import get_array_key
from layers.lowering.simulation import simulate
from tests.networks import assert_engine_agrees

UNGATED_ALGORITHMS = [ConvAlgorithm.SPARSE, ConvAlgorithm.PIXEL, ConvAlgorithm.CHANNEL]

parametrize_precision = pytest.mark.parametrize("precision", ["fp32", "int8"])


def force_algorithm(algorithm, predicate=lambda node: True):
    """Return a context manager in which each convolution that satisfies `predicate` compiles with `algorithm`."""

    def select_forced_algorithm(graph, node, nonzero_word_count):
        return algorithm if predicate(node) else select_algorithm(graph, node, nonzero_word_count)

    return patch.object(compilation, "select_algorithm", select_forced_algorithm)


def create_sparse_conv(*args, density, **kwargs):
    conv = SparseConv2d(*args, **kwargs)
    conv.weight.data *= torch.rand(conv.weight.shape) < density
    return conv


@st.composite
def draw_geometry(draw):
    """Return a convolution's keyword arguments, and an input size that holds at least one window."""

    def draw_pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    kernel_size = draw(st.sampled_from([(1, 1), (3, 3), (2, 2), (5, 3), (1, 7), (4, 1), (13, 13)]))
    options = {
        "kernel_size": kernel_size,
        "stride": draw_pair(1, 4),
        "dilation": draw_pair(1, 2),
        "padding": draw_pair(0, 3),
    }
    axes = zip(kernel_size, options["dilation"], options["padding"], draw_pair(0, 20), strict=True)
    input_size = [max(1, dilation * (size - 1) + 1 - 2 * padding) + extra for size, dilation, padding, extra in axes]
    return options, input_size


@parametrize_precision
@pytest.mark.parametrize("algorithm", UNGATED_ALGORITHMS)
@given(draw_geometry(), st.integers(1, 21), st.integers(1, 70), st.integers(1, 3))
def test_algorithm_matches_torch_on_any_shape(algorithm, precision, geometry, in_channels, out_channels, thread_count):
    torch.manual_seed(0)
    options, input_size = geometry
    conv = create_sparse_conv(in_channels, out_channels, density=0.2, **options)
    conv.weight.data[0] = 0  # covers an all-zero filter, and keeps a one-filter layer sparse
    images = torch.randn(2, in_channels, *input_size)
    with force_algorithm(algorithm):
        assert_engine_agrees(conv, images, precision, thread_count)


class GatedBlock(nn.Module):
    def __init__(self, in_channels, out_channels, gate_channels, options):
        super().__init__()
        self.gate = nn.Conv2d(in_channels, gate_channels, **options)
        self.conv = GatedConv2d(in_channels, out_channels, **options)

    def forward(self, x):
        return self.conv(x, self.gate(x).relu())


@parametrize_precision
@pytest.mark.parametrize(("algorithm", "is_gate_shared"), [(ConvAlgorithm.CHANNEL, True), (ConvAlgorithm.VALUE, False)])
@given(draw_geometry(), st.integers(1, 70), st.integers(2, 40), st.integers(1, 2), st.sampled_from([-9, -0.3, 0, 9]))
def test_gated_algorithm_matches_torch_on_any_shape(
    algorithm, is_gate_shared, precision, geometry, in_channels, out_channels, thread_count, gate_bias
):
    torch.manual_seed(0)
    options, input_size = geometry
    model = GatedBlock(in_channels, out_channels, 1 if is_gate_shared else out_channels, options)
    model.gate.bias.data += gate_bias
    with force_algorithm(algorithm, lambda node: node.gate is not None):
        assert_engine_agrees(model, torch.randn(2, in_channels, *input_size), precision, thread_count)


@parametrize_precision
def test_sparse_inputs_larger_than_the_l1_cache_are_staged_in_blocks(precision):
    images = torch.randn(1, 256, 14, 14)
    with force_algorithm(ConvAlgorithm.SPARSE):
        compiled = assert_engine_agrees(create_sparse_conv(256, 96, 3, padding=1, density=0.15), images, precision)
    assert any(step.kernel.startswith("staged") for step, _ in compiled.profile(images.numpy(), repeats=1))


@pytest.mark.parametrize("algorithm", UNGATED_ALGORITHMS)
@pytest.mark.parametrize("sign", [1, -1])
def test_int8_sums_of_extreme_values_do_not_saturate(algorithm, sign):
    conv = SparseConv2d(64, 8, 3, bias=False)
    conv.weight.data.zero_()
    conv.weight.data[:, :32] = sign
    images = torch.ones(1, 64, 5, 5)
    with force_algorithm(algorithm):
        compiled = layers.compile(conv, images, precision="int8")
        np.testing.assert_allclose(compiled(images.numpy()), sign * 32 * 9, rtol=1e-6)
        graph = compiled.graph
        key = get_array_key(graph.nodes[1], "weights")
        scale, bias, _ = graph.get_array(graph.nodes[1], "affine")[:, 0]
        # Four products fit in 16 bits up to a weight of 32, and two up to 64.
        for weight in (32, 33, 64, 65, 127):
            arrays = graph.arrays | {key: np.full_like(graph.arrays[key], sign * weight)}
            outputs = Model(replace(graph, arrays=arrays))(images.numpy())
            np.testing.assert_allclose(outputs, sign * 32 * 9 * weight * scale + bias, rtol=1e-6)


@given(st.integers(1, 21), st.sampled_from([1, 2, 3]), st.floats(0, 2))
def test_calibrated_weights_allow_the_paired_arithmetic(in_channels, kernel_size, mean):
    conv = nn.Conv2d(in_channels, 32, kernel_size)
    nn.init.normal_(conv.weight, mean)
    graph = simulate(conv, torch.randn(2, in_channels, 4, 4), "int8", max_error=None).build_graph()
    words = packing.pack_dense_words(graph, graph.nodes[1])
    assert packing.pair_dense_words(words, np.zeros(words.shape[1:], np.int64))


@parametrize_precision
@given(draw_geometry(), st.integers(2, 9), st.sampled_from([(1, 1), (4, 4), (8, 4), (3, 4), (4, 2)]), st.integers(1, 3))
def test_grouped_convolution_matches_torch_on_any_shape(precision, geometry, groups, group_sizes, thread_count):
    torch.manual_seed(0)
    options, input_size = geometry
    conv = nn.Conv2d(groups * group_sizes[0], groups * group_sizes[1], groups=groups, **options)
    assert_engine_agrees(conv, torch.randn(2, conv.in_channels, *input_size), precision, thread_count)
