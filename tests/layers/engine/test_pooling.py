import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from layers.ir.operators import OnnxSubgraph
from tests.networks import assert_engine_agrees

INPUT_SHAPES = st.tuples(st.integers(1, 9), st.integers(3, 40), st.integers(3, 40))
POOLS = [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((2, 3), (3, 1)), nn.AdaptiveAvgPool2d(1)]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@given(INPUT_SHAPES, st.sampled_from(POOLS), st.integers(1, 2))
def test_native_pooling_matches_torch(precision, input_shape, pool, thread_count):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(input_shape[0], 7, 1), nn.ReLU(), pool)
    compiled = assert_engine_agrees(model, torch.randn(2, *input_shape), precision, thread_count)
    assert not any(isinstance(node, OnnxSubgraph) for node in compiled.graph.nodes)


def test_max_pool_of_negative_values_ignores_padding():
    assert_engine_agrees(nn.MaxPool2d(3, 2, 1), -1 - torch.rand(2, 3, 9, 9), "fp32")
