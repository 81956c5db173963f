"""Checks that int8 graphs fuse on ONNX Runtime, and keep their accuracy on the external engines."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from layers.backends.registry import EXTERNAL_ENGINES, list_installed_engines, open_onnx
from layers.ir.onnx_export import to_onnx
from layers.lowering.simulation import simulate

INSTALLED_EXTERNAL_ENGINES = list_installed_engines()[1:]
EXPANDED_CHANNELS = 32


class InvertedResidual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        width = EXPANDED_CHANNELS
        self.stem = nn.Conv2d(3, 16, 3)
        self.expand = nn.Sequential(nn.Conv2d(16, width, 1), activation())
        self.depthwise = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, groups=width), activation())
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, 8, 1), nn.ReLU(), nn.Conv2d(8, width, 1), nn.Hardsigmoid()
        )
        self.project = nn.Conv2d(width, 16, 1)
        self.head = nn.Conv2d(16, 8, 1)

    def forward(self, images):
        features = self.stem(images)
        expanded = self.depthwise(self.expand(features))
        return self.head(features + self.project(expanded * self.excite(expanded)))


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(64, 3, 10, 12)


def build_int8_graph(model, images):
    return simulate(model.eval(), images, "int8", max_error=None).build_graph()


def count_optimized_ops(graph, directory):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(to_onnx(graph).SerializeToString(), options, providers=["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@torch.no_grad()
def measure_onnx_error(graph, model, images, form, engine):
    """Return the root mean square error on `engine` of the ONNX written for `form`, relative to the outputs' spread."""
    runner = open_onnx(engine, to_onnx(graph, form, "int7").SerializeToString(), 1)
    expected = model(images).numpy()
    return np.sqrt(np.mean((runner(images.numpy()) - expected) ** 2) / expected.var(0).mean())


@torch.no_grad()
def scale_channels(producer, consumer):
    """Spread the magnitudes of the channels between two layers from 1/8 to 16, and keep them equally important."""
    factors = torch.logspace(-3, 4, len(producer.weight), base=2)
    producer.weight *= factors.view(-1, 1, 1, 1)
    producer.bias *= factors
    consumer.weight /= factors.view(-1, 1, 1, 1) if consumer.groups > 1 else factors.view(1, -1, 1, 1)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Hardswish, nn.SiLU])
def test_onnxruntime_keeps_every_convolution_of_an_inverted_residual_in_int8(images, tmp_path, activation):
    model = InvertedResidual(activation)
    scale_channels(model.expand[0], model.depthwise[0])
    op_counts = count_optimized_ops(build_int8_graph(model, images), tmp_path)
    assert not op_counts.keys() & {"Conv", "FusedConv", "Gemm", "FusedGemm", "GlobalAveragePool"}
    assert op_counts["QLinearConv"] + op_counts["QGemm"] == 7
    assert op_counts["Transpose"] == 2  # of the input and the output


@pytest.mark.parametrize("engine", INSTALLED_EXTERNAL_ENGINES)
@pytest.mark.parametrize("form", EXTERNAL_ENGINES)
@pytest.mark.parametrize("kernel_size", [1, 3])
def test_channels_of_different_magnitudes_keep_their_accuracy_around_a_hardswish(images, kernel_size, form, engine):
    model = nn.Sequential(nn.Conv2d(3, 16, kernel_size), nn.Hardswish(), nn.Conv2d(16, 16, 3, groups=16))
    scale_channels(model[0], model[2])
    assert measure_onnx_error(build_int8_graph(model, images), model, images, form, engine) < 0.06


@pytest.mark.parametrize("engine", INSTALLED_EXTERNAL_ENGINES)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Hardswish])
def test_gains_around_a_squeeze_excite_keep_the_function(images, activation, engine):
    model = InvertedResidual(activation)
    scale_channels(model.depthwise[0], model.project)
    graph = build_int8_graph(model, images)
    assert any(key.endswith(".gains") for key in graph.arrays)
    assert measure_onnx_error(graph, model, images, "onnxruntime", engine) < 0.05


def test_graph_without_sum_ranges_runs_on_onnxruntime(images):
    model = InvertedResidual(nn.Sigmoid)
    graph = build_int8_graph(model, images)
    graph = replace(graph, arrays={key: array for key, array in graph.arrays.items() if "sum_ranges" not in key})
    assert measure_onnx_error(graph, model, images, "onnxruntime", "onnxruntime") < 0.05
