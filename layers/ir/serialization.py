"""Stores a graph in one safetensors file: its arrays as tensors, and its values and nodes as JSON in the metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from layers.errors import GraphError
from layers.ir.export_directory import get_export_file
from layers.ir.graph import Graph, compute_fingerprint
from layers.ir.node import Value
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
from layers.ir.output_structure import decode_structure, encode_structure
from layers.ir.validation import validate_graph

GRAPH_FORMAT = 3  # formats 1 and 2 have fewer operators and one output, and a flag for their only activation
GRAPH_FILE = "engine.safetensors"


@dataclass(frozen=True)
class StoredOperator:
    kind: str
    fields: Mapping[str, str]  # stored name -> attribute


# The file format. Released exports hold these kinds and stored names, so a refactoring may change only the classes and
# the attributes.
VALUE_FIELDS = {"shape": "shape", "is_map": "is_packed", "scale": "scale", "zero": "zero"}
_NODE_FIELDS = {"name": "name", "sources": "sources", "targets": "targets"}
_WINDOW_FIELDS = _NODE_FIELDS | {"kernel": "kernel", "stride": "stride", "padding": "padding", "dilation": "dilation"}
_CONV_FIELDS = _WINDOW_FIELDS | {
    "groups": "groups",
    "residual": "residual",
    "gate": "gate",
    "open_share": "gate_density",
    "low": "low",
    "high": "high",
    "activation": "activation",
    "residual_last": "is_residual_last",
    "sum_scale": "sum_scale",
}
STORED_OPERATORS: dict[type[Operator], StoredOperator] = {
    Pack: StoredOperator("Enter", _NODE_FIELDS),
    Unpack: StoredOperator("Leave", _NODE_FIELDS),
    GlobalAvgPool: StoredOperator("Mean", _NODE_FIELDS),
    OnnxSubgraph: StoredOperator("Foreign", _NODE_FIELDS),
    MaxPool: StoredOperator("MaxPool", _WINDOW_FIELDS),
    Conv: StoredOperator("Conv", _CONV_FIELDS),
    Multiply: StoredOperator("Multiply", _NODE_FIELDS),
    Normalize: StoredOperator("Normalize", _NODE_FIELDS | {"groups": "groups", "epsilon": "epsilon"}),
    Softmax: StoredOperator("Softmax", _NODE_FIELDS | {"log": "is_log"}),
    SelectChannels: StoredOperator("SelectChannels", _NODE_FIELDS),
    Pad: StoredOperator("Pad", _NODE_FIELDS | {"sizes": "sizes", "mode": "mode"}),
    Resize: StoredOperator("Resize", _NODE_FIELDS | {"mode": "mode", "align_corners": "align_corners"}),
    DepthToSpace: StoredOperator("DepthToSpace", _NODE_FIELDS | {"factor": "factor"}),
}
_OPERATORS_BY_KIND = {stored.kind: operator for operator, stored in STORED_OPERATORS.items()}


def write_graph(graph: Graph, directory: Path) -> None:
    """Write `graph` to GRAPH_FILE in `directory`."""
    # Equal arrays, such as shared anchors, are stored once, under the first of their keys.
    keys_by_fingerprint: dict[str, str] = {}
    arrays = {}
    copies = {}
    for key, array in graph.arrays.items():
        first_key = keys_by_fingerprint.setdefault(compute_fingerprint(array), key)
        if first_key == key:
            arrays[key] = array
        else:
            copies[key] = first_key
    metadata = {
        "format": GRAPH_FORMAT,
        "values": [_encode_fields(value, VALUE_FIELDS) for value in graph.values],
        "nodes": [_encode_node(node) for node in graph.nodes],
        "copies": copies,
        "outputs": encode_structure(graph.output_structure),
    }
    # safetensors' save_file creates a file that only its owner can read.
    (directory / GRAPH_FILE).write_bytes(save(arrays, {"graph": json.dumps(metadata)}))


def read_graph(directory: Path) -> Graph:
    """Return the validated graph that `directory` holds. Raise GraphError if it is missing or invalid."""
    path = get_export_file(directory, GRAPH_FILE)
    try:
        graph = _parse_graph_file(path)
        validate_graph(graph)
    except GraphError as error:
        raise GraphError(str(error), location=str(path)) from None
    except (SafetensorError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        # Any JSON value in the metadata may be missing or have the wrong type.
        raise GraphError(f"{path} is damaged: {error!r}") from None
    return graph


def _parse_graph_file(path: Path) -> Graph:
    with safe_open(path, "numpy") as file:
        metadata = json.loads(file.metadata()["graph"])
        version = metadata["format"]
        if version not in range(1, GRAPH_FORMAT + 1):
            raise GraphError(f"it has format {version}, and this ConvSearch reads {GRAPH_FORMAT}. Upgrade it.")
        values = tuple(Value(**_decode_fields(stored, VALUE_FIELDS)) for stored in metadata["values"])
        nodes = tuple(_decode_node(stored) for stored in metadata["nodes"])
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (the file is not iterable)
    copies = {key: arrays[first_key] for key, first_key in metadata["copies"].items()}
    return Graph(values, nodes, arrays | copies, decode_structure(metadata.get("outputs", 0)))


def _encode_node(node: Operator) -> dict[str, Any]:
    stored = STORED_OPERATORS[type(node)]
    return {"kind": stored.kind} | _encode_fields(node, stored.fields)


def _decode_node(stored: dict[str, Any]) -> Operator:
    operator = _OPERATORS_BY_KIND[stored.pop("kind")]
    if stored.pop("sigmoid", False):
        stored["activation"] = "sigmoid"
    return operator(**_decode_fields(stored, STORED_OPERATORS[operator].fields))


def _encode_fields(record: Value | Operator, fields: Mapping[str, str]) -> dict[str, Any]:
    return {name: getattr(record, attribute) for name, attribute in fields.items()}


def _decode_fields(stored: dict[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    """Return the constructor arguments for a stored record. A field that the file lacks keeps its default."""
    return {fields[name]: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
