"""A malformed graph is rejected before a kernel runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import layers
from layers.engine.model import Model
from layers.errors import GraphError
from layers.ir.graph import get_array_key
from tests.networks import VARIANTS, build_fitted_student


@pytest.fixture(scope="module")
def graph():
    images = torch.randn(4, 8, 9, 9)
    student = build_fitted_student(nn.Sequential(nn.Conv2d(8, 8, 3)), {"0": VARIANTS["lcnn-identity"]}, images)
    return layers.compile(student, images).graph


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("columns", lambda array: array + 72, r"an index is out of range \[0, 72\)"),
        ("columns", lambda array: array.astype(np.int32) - 72, "an index is out of range"),
        ("columns", lambda array: array[::-1], "must increase"),
        ("columns", lambda array: array[1:], "must have shape"),
        ("starts", lambda array: array + 1, "starts are out of order"),
        ("weights", lambda array: array.astype(np.float64), "must be float32, got float64"),
        ("affine", lambda array: array[:, :4], r"must have shape \(3, 8\)"),
    ],
)
def test_invalid_array_is_rejected(graph, name, corrupt, message):
    conv = graph.nodes[1]
    arrays = graph.arrays | {get_array_key(conv, name): corrupt(graph.get_array(conv, name))}
    with pytest.raises(GraphError, match=message):
        Model(replace(graph, arrays=arrays))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": (0, 1)}, "stride must be in"),
        ({"padding": (-1, 0)}, "padding must be in"),
        ({"padding": (1, 1)}, "window does not map"),
        ({"sources": (99,)}, "reads an undefined value"),
        ({"sources": (0,)}, "source must have is_packed=True"),
        ({"targets": (2,)}, "cannot define value 2"),
        ({"residual": 2}, "cannot add"),
        ({"gate": 2}, "a gate for"),
        ({"groups": 3}, "do not divide"),
    ],
)
def test_invalid_node_is_rejected(graph, change, message):
    pack, conv, unpack = graph.nodes
    with pytest.raises(GraphError, match=message):
        Model(replace(graph, nodes=(pack, replace(conv, **change), unpack)))


def test_is_packed_must_be_a_bool(graph):
    values = (*graph.values[:2], replace(graph.values[2], is_packed=()), *graph.values[3:])
    with pytest.raises(GraphError, match="invalid shape"):
        Model(replace(graph, values=values))


@pytest.mark.parametrize("shape", [(8, 0, 9), (8, 9), (8, 2**20, 2**20), (8, 9.0, 9), (8, 10, 9)])
def test_invalid_shape_is_rejected(graph, shape):
    values = (*graph.values[:2], replace(graph.values[2], shape=shape), *graph.values[3:])
    with pytest.raises(GraphError, match=r"invalid shape|cannot reshape"):
        Model(replace(graph, values=values))
