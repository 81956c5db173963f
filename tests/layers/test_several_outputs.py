"""A compiled or stored model returns its outputs in the module's tuples, lists and dicts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import layers
from layers.backends.registry import list_installed_engines
from layers.engine.model import Model
from layers.errors import GraphError
from layers.ir.serialization import write_graph


class Heads(nn.Module):
    def __init__(self, is_traceable=True):
        super().__init__()
        self.trunk = nn.Conv2d(3, 8, 3)
        self.boxes = nn.Conv2d(8, 4, 1)
        self.classes = nn.Linear(8, 5)
        self.is_traceable = is_traceable

    def forward(self, x):
        features = self.trunk(x).relu()
        if not self.is_traceable and features.isnan().any():
            raise ValueError("the features are not finite")
        boxes = self.boxes(features)
        return {"logits": self.classes(features.mean((2, 3))), 1: [boxes, (boxes.tanh(), None, boxes)]}


def assert_outputs_match(actual, expected, tolerance):
    assert type(actual) is (np.ndarray if isinstance(expected, torch.Tensor) else type(expected))
    if isinstance(expected, torch.Tensor):
        np.testing.assert_allclose(actual, expected.detach(), atol=tolerance)
    elif expected is not None:
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_outputs_match(actual[key], expected[key], tolerance)


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(6, 3, 9, 9)


@pytest.mark.parametrize("engine", list_installed_engines())
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.05)])
def test_stored_model_returns_the_structure_of_the_module(images, tmp_path, engine, precision, tolerance):
    model = Heads()
    write_graph(layers.compile(model, images, precision=precision).graph, tmp_path)
    loaded = layers.load(tmp_path, engine=engine)
    for batch in (images, images[:1], images[:0]):
        assert_outputs_match(loaded(batch.numpy()), model(batch), tolerance)


def test_untraceable_model_returns_all_outputs(images):
    model = Heads(is_traceable=False)
    with pytest.warns(UserWarning, match="all of it runs in ONNX Runtime"):
        assert_outputs_match(layers.compile(model, images)(images.numpy()), model(images), 1e-5)


def test_nonfinite_image_gives_nan_in_every_output(images):
    compiled = layers.compile(Heads(), images, precision="int8")
    images[1, 0, 0, 0] = torch.nan
    outputs = compiled(images[:2].numpy())
    for output in (outputs["logits"], outputs[1][0], outputs[1][1][0]):
        assert np.isfinite(output[0]).all() and np.isnan(output[1]).all()


@pytest.mark.parametrize("structure", [(0, 0), [1, 0], (), ("0", 1), tuple(range(99))])
def test_invalid_output_structure_is_rejected(images, structure):
    with pytest.raises(GraphError, match="output"):
        Model(replace(layers.compile(Heads(), images).graph, output_structure=structure))
