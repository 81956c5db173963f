"""Takes every member of `Operator` through every backend. A new operator needs only an entry in EXAMPLE_MODELS."""

from dataclasses import dataclass, fields, replace
from typing import get_args

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from layers.backends.registry import list_installed_engines, open_onnx
from layers.engine.model import Model
from layers.errors import GraphError
from layers.ir.graph import INPUT, OUTPUT, Graph
from layers.ir.node import Node, Value
from layers.ir.onnx_export import to_onnx
from layers.ir.operators import (
    Conv,
    DepthToSpace,
    GlobalAvgPool,
    MaxPool,
    Multiply,
    Normalize,
    OnnxSubgraph,
    Operator,
    Pack,
    Pad,
    Resize,
    SelectChannels,
    Softmax,
    Unpack,
)
from layers.ir.serialization import STORED_OPERATORS, read_graph, write_graph
from layers.ir.validation import validate_graph
from layers.lowering.lowered_graph import LoweredGraph
from layers.lowering.simulation import PRECISIONS, Simulation, simulate
from tests.random_blocks import Branches, ChannelsLast

OPERATORS = get_args(Operator)


def surround(*modules):
    """Return the modules between two convolutions, which make their operands int8."""
    return nn.Sequential(nn.Conv2d(4, 4, 1), *modules, nn.Conv2d(4, 4, 1))


# For each operator, a model for inputs of shape (4, 9, 9) whose graph contains it.
EXAMPLE_MODELS = {
    Pack: lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(324), nn.Linear(324, 5)),
    Unpack: lambda: nn.Sequential(nn.Conv2d(4, 6, 1), nn.Flatten()),
    GlobalAvgPool: lambda: nn.AdaptiveAvgPool2d(1),
    OnnxSubgraph: lambda: nn.Sequential(nn.Conv2d(4, 6, 1), nn.Softplus(), nn.Conv2d(6, 4, 1)),
    MaxPool: lambda: surround(nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)),
    Conv: lambda: nn.Sequential(nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), nn.ReLU6()),
    Multiply: lambda: surround(
        Branches(torch.mul, nn.Identity(), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Sigmoid()))
    ),
    Normalize: lambda: surround(nn.GroupNorm(2, 4), ChannelsLast(4, 8)),
    Softmax: lambda: surround(nn.Softmax(1)),
    SelectChannels: lambda: surround(Branches(lambda x, y: torch.cat([x[:, 1:3], y[:, :2]], 1), nn.ReLU(), nn.SiLU())),
    Pad: lambda: surround(nn.ZeroPad2d((2, 0, -1, 1)), nn.ReflectionPad2d((1, -2, 3, 0))),
    Resize: lambda: surround(nn.Upsample((13, 7)), nn.Upsample((17, 20), mode="bilinear")),
    DepthToSpace: lambda: surround(nn.ConvTranspose2d(4, 4, 3, 2)),
}
TOLERANCES = {"fp32": 1e-5, "int8": 0.03}  # of the error's norm, relative to the output's


@dataclass(frozen=True)
class Example:
    node: Operator
    graph: Graph
    simulation: Simulation
    images: torch.Tensor
    expected: np.ndarray  # the torch model's output
    tolerance: float

    def assert_output_matches(self, actual):
        assert actual.shape == self.expected.shape
        assert np.linalg.norm(actual - self.expected) < self.tolerance * np.linalg.norm(self.expected)


@pytest.fixture(scope="module", params=OPERATORS, ids=lambda operator: operator.__name__)
def operator(request):
    return request.param


@pytest.fixture(scope="module", params=PRECISIONS)
def example(request, operator):
    torch.manual_seed(0)
    model = EXAMPLE_MODELS[operator]().eval()
    images = torch.randn(8, 4, 9, 9)
    simulation = simulate(model, images, request.param, max_error=None)
    assert not simulation.lowered.tracing_error
    graph = simulation.build_graph()
    assert graph.precision == request.param
    node = next(node for node in graph.nodes if type(node) is operator)
    return Example(node, graph, simulation, images, model(images).detach().numpy(), TOLERANCES[request.param])


def list_leaf_classes(base):
    subclasses = [subclass for subclass in base.__subclasses__() if subclass.__module__.startswith("layers.")]
    if not subclasses:
        return [base]
    return [leaf for subclass in subclasses for leaf in list_leaf_classes(subclass)]


def test_union_lists_every_node_class():
    assert set(OPERATORS) == set(list_leaf_classes(Node))


def test_validation_accepts_the_operator_and_rejects_a_wrong_target_layout(example):
    validate_graph(example.graph)
    values = list(example.graph.values)
    target = values[example.node.target]
    values[example.node.target] = replace(target, is_packed=not target.is_packed)
    with pytest.raises(GraphError, match="packed"):
        example.node.validate(replace(example.graph, values=tuple(values)))


@pytest.mark.parametrize(
    ("operator", "change", "message"),
    [
        (Conv, {"activation": "mish", "low": None, "high": None}, "activation must be one of"),
        (Conv, {"activation": "prelu", "low": None, "high": None}, "slopes is missing"),
        (Conv, {"is_residual_last": True}, "needs an activation"),
        (Multiply, {"sources": (2,)}, "needs two sources"),
        (Normalize, {"groups": 3}, "do not divide"),
        (Normalize, {"epsilon": -1}, "epsilon must be"),
        (SelectChannels, {"sources": (2,)}, "an index is out of range"),
        (Pad, {"sizes": (2, 0, 0, 1)}, "do not map"),
        (Pad, {"sizes": (12, -10, -1, 1), "mode": "reflect"}, "cannot reflect"),
        (Resize, {"mode": "bicubic"}, "mode must be one of"),
        (DepthToSpace, {"factor": 1}, "cannot interleave"),
    ],
)
def test_invalid_field_is_rejected(operator, change, message):
    graph = simulate(EXAMPLE_MODELS[operator]().eval(), torch.randn(2, 4, 9, 9)).build_graph()
    node = next(node for node in graph.nodes if type(node) is operator)
    with pytest.raises(GraphError, match=message):
        replace(node, **change).validate(graph)


def test_every_field_has_a_stored_name(operator):
    assert sorted(STORED_OPERATORS[operator].fields.values()) == sorted(field.name for field in fields(operator))


def test_serialization_preserves_the_graph(example, tmp_path):
    write_graph(example.graph, tmp_path)
    restored = read_graph(tmp_path)
    assert restored.nodes == example.graph.nodes
    assert restored.values == example.graph.values
    np.testing.assert_equal(restored.arrays, example.graph.arrays)


@torch.no_grad()
def test_simulation_matches_the_model(example):
    example.assert_output_matches(example.simulation(example.images).numpy())


@pytest.mark.parametrize("engine", list_installed_engines()[1:])
def test_onnx_export_matches_the_model(example, engine):
    exported = to_onnx(example.graph, engine)
    onnx.checker.check_model(exported)
    runner = open_onnx(engine, exported.SerializeToString(), 1)
    example.assert_output_matches(runner(example.images.numpy()))


def test_engine_matches_the_model(example):
    example.assert_output_matches(Model(example.graph)(example.images.numpy()))


@dataclass(frozen=True)
class UnlistedOperator(Node):
    def validate(self, graph):
        pass


def run_simulation(graph):
    return Simulation(nn.Identity(), LoweredGraph(list(graph.values), list(graph.nodes)))(torch.zeros(1, 4))


@pytest.mark.parametrize("run_backend", [run_simulation, to_onnx, Model])
def test_backend_rejects_an_unlisted_operator(run_backend):
    value = Value((4,), is_packed=False)
    graph = Graph((value, value), (UnlistedOperator("unlisted", (INPUT,), (OUTPUT,)),), {})
    with pytest.raises(AssertionError, match="UnlistedOperator"):
        run_backend(graph)
