"""int8 calibration raises the precision only where the outputs need it."""

import numpy as np
import pytest
import torch
from torch import nn

import layers
from layers.ir.operators import Conv
from layers.lowering.precision_selection import DEFAULT_MAX_ERROR, measure_output_error
from layers.lowering.quantization import ZERO_POINTS
from layers.lowering.simulation import simulate


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(32, 3, 10, 10)


@torch.no_grad()
def build_fragile_model():
    """Return a model in which layer 3 subtracts an offset that is far larger than the signal that layer 2 gives it."""
    convs = [nn.Conv2d(count, 16, 1) for count in (3, 16, 16, 16)]
    model = nn.Sequential(convs[0], nn.ReLU(), convs[1], convs[2], nn.ReLU(), convs[3])
    model[2].bias += 500
    model[3].bias -= 500 * model[3].weight.sum((1, 2, 3))
    return model


@torch.no_grad()
def measure_error(compiled, model, images):
    return measure_output_error([torch.from_numpy(compiled(images.numpy()))], [model(images)])


@torch.no_grad()
def test_only_the_layer_that_would_collapse_runs_in_fp32(images):
    model = build_fragile_model()
    assert measure_output_error([simulate(model, images, "int8", max_error=None)(images)], [model(images)]) > 0.5
    compiled = layers.compile(model, images, precision="int8")
    graph = compiled.graph
    assert [node.name for node in graph.nodes if isinstance(node, Conv) and not graph.values[node.source].int8] == ["3"]
    assert measure_error(compiled, model, torch.randn(images.shape)) < DEFAULT_MAX_ERROR


def test_model_that_cannot_use_int8_runs_in_fp32_with_a_warning(images):
    model = build_fragile_model()[3]
    images = 500 + torch.randn(32, 16, 4, 4) / 10
    with pytest.warns(UserWarning, match="all of it runs in fp32"):
        assert measure_error(layers.compile(model, images, precision="int8"), model, images) < 0.01


class Untraceable(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.isfinite().all() else x.nan_to_num())


@pytest.mark.filterwarnings("ignore:torch.fx cannot follow")
def test_untraceable_model_is_not_collapsed(images):
    model = Untraceable(*build_fragile_model())
    assert measure_error(layers.compile(model, images, precision="int8"), model, images) < DEFAULT_MAX_ERROR


@torch.no_grad()
def test_weights_get_eight_bits_where_seven_limit_the_accuracy():
    torch.manual_seed(0)
    conv = nn.Conv2d(8, 32, 1)
    conv.weight[:, 0] = 2
    images = torch.randint(0, 256, (16, 8, 6, 6)).float()  # exact in int8, so that only the weights round
    narrow = simulate(conv, images, "int8", max_error=None)
    wide = simulate(conv, images, "int8", max_error=0.8 * measure_output_error([narrow(images)], [conv(images)]))
    maxima = [
        np.abs(graph.get_array(graph.nodes[1], "weights")).max() for graph in (narrow.build_graph(), wide.build_graph())
    ]
    assert maxima == [63, 127]


def test_mostly_positive_values_get_an_asymmetric_range(images):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Hardswish(), nn.Conv2d(8, 8, 1))
    graph = layers.compile(model, 8 * images, precision="int8").graph
    assert graph.values[graph.nodes[1].target].zero in ZERO_POINTS[1:4]
