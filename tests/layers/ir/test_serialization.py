"""The stored names of a graph. Released exports hold these literals, so they must never change."""

import json
from dataclasses import fields

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from layers.errors import GraphError
from layers.ir.graph import Graph
from layers.ir.node import Value
from layers.ir.operators import Conv, GlobalAvgPool, MaxPool, OnnxSubgraph, Pack, Unpack
from layers.ir.serialization import STORED_OPERATORS, VALUE_FIELDS, read_graph, write_graph

ARRAYS = {
    "3.weights": np.ones((2, 2, 3, 3), np.int8),
    "3.affine": np.ones((3, 2), np.float32),
    "1.onnx": np.zeros(4, np.uint8),
}
GRAPH = Graph(
    values=(
        Value((2, 4, 4), is_packed=False),
        Value((2,), is_packed=False),
        Value((2, 4, 4), scale=0.5, zero=128),
        Value((2, 4, 4)),
        Value((2, 2, 2)),
        Value((2, 1, 1)),
        Value((2,), is_packed=False),
    ),
    nodes=(
        Pack("a", (0,), (2,)),
        Conv("b", (2,), (3,), (3, 3), padding=(1, 1), residual=2, gate_density=0.25, low=0.0, high=6.0, sum_scale=2.0),
        MaxPool("c", (3,), (4,), (2, 2), (2, 2)),
        GlobalAvgPool("d", (4,), (5,)),
        Unpack("e", (5,), (6,)),
        OnnxSubgraph("f", (6,), (1,)),
    ),
    arrays=ARRAYS,
)
METADATA = """{
    "format": 1,
    "values": [
        {"shape": [2, 4, 4], "is_map": false, "scale": null, "zero": 0},
        {"shape": [2], "is_map": false, "scale": null, "zero": 0},
        {"shape": [2, 4, 4], "is_map": true, "scale": 0.5, "zero": 128},
        {"shape": [2, 4, 4], "is_map": true, "scale": null, "zero": 0},
        {"shape": [2, 2, 2], "is_map": true, "scale": null, "zero": 0},
        {"shape": [2, 1, 1], "is_map": true, "scale": null, "zero": 0},
        {"shape": [2], "is_map": false, "scale": null, "zero": 0}
    ],
    "nodes": [
        {"kind": "Enter", "name": "a", "sources": [0], "targets": [2]},
        {"kind": "Conv", "name": "b", "sources": [2], "targets": [3],
         "kernel": [3, 3], "stride": [1, 1], "padding": [1, 1], "dilation": [1, 1],
         "groups": 1, "residual": 2, "gate": null, "open_share": 0.25,
         "low": 0.0, "high": 6.0, "sigmoid": false, "sum_scale": 2.0},
        {"kind": "MaxPool", "name": "c", "sources": [3], "targets": [4],
         "kernel": [2, 2], "stride": [2, 2], "padding": [0, 0], "dilation": [1, 1]},
        {"kind": "Mean", "name": "d", "sources": [4], "targets": [5]},
        {"kind": "Leave", "name": "e", "sources": [5], "targets": [6]},
        {"kind": "Foreign", "name": "f", "sources": [6], "targets": [1]}
    ],
    "copies": {}
}"""


def write_graph_file(directory, metadata):
    save_file(ARRAYS, directory / "engine.safetensors", {"graph": metadata})


def test_graph_is_written_with_the_released_names(tmp_path):
    expected = json.loads(METADATA.replace('"sigmoid": false', '"activation": null, "residual_last": false'))
    write_graph(GRAPH, tmp_path)
    with safe_open(tmp_path / "engine.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["graph"]) == expected | {"format": 3, "outputs": 0}
        assert set(file.keys()) == set(ARRAYS)


def test_graph_is_read_from_the_released_names(tmp_path):
    write_graph_file(tmp_path, METADATA)
    graph = read_graph(tmp_path)
    assert graph.values == GRAPH.values
    assert graph.nodes == GRAPH.nodes


def test_released_sigmoid_flag_is_read_as_an_activation(tmp_path):
    write_graph_file(tmp_path, METADATA.replace('"low": 0.0, "high": 6.0, "sigmoid": false', '"sigmoid": true'))
    assert read_graph(tmp_path).nodes[1].activation == "sigmoid"


def test_stored_names_of_the_later_operators():
    names = {stored.kind: list(stored.fields)[3:] for stored in list(STORED_OPERATORS.values())[6:]}
    assert names == {
        "Multiply": [],
        "Normalize": ["groups", "epsilon"],
        "Softmax": ["log"],
        "SelectChannels": [],
        "Pad": ["sizes", "mode"],
        "Resize": ["mode", "align_corners"],
        "DepthToSpace": ["factor"],
    }


@pytest.mark.parametrize(
    ("stored_name", "identifier"), [("Enter", "Pack"), ("is_map", "is_packed"), ("open_share", "gate_density")]
)
def test_python_identifier_is_not_a_stored_name(tmp_path, stored_name, identifier):
    write_graph_file(tmp_path, METADATA.replace(stored_name, identifier))
    with pytest.raises(GraphError, match=f"is damaged.*{identifier}"):
        read_graph(tmp_path)


def test_every_value_field_has_a_stored_name():
    assert sorted(VALUE_FIELDS.values()) == sorted(field.name for field in fields(Value))


def test_stored_kinds_are_unique():
    assert len({stored.kind for stored in STORED_OPERATORS.values()}) == len(STORED_OPERATORS)
