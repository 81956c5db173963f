"""The graph: a network in a form that is the same on every machine.

Values are numbered: 0 is the input, and the outputs follow from 1.
"""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.ir.node import Node, Value
from layers.ir.operators import Conv, Operator
from layers.ir.output_structure import OutputStructure, count_outputs

INPUT = 0
OUTPUT = 1


@dataclass(frozen=True)
class Graph:
    """A network whose nodes are in execution order. `arrays` holds their constants, keyed by `get_array_key`."""

    values: tuple[Value, ...]
    nodes: tuple[Operator, ...]
    arrays: dict[str, NDArray[Any]]
    output_structure: OutputStructure = 0

    @property
    def outputs(self) -> range:
        """The indices of the output values."""
        return range(OUTPUT, OUTPUT + count_outputs(self.output_structure))

    @property
    def intermediate_arrays(self) -> list[int]:
        """The indices of the unpacked values other than the input and the outputs."""
        return [index for index in range(self.outputs.stop, len(self.values)) if not self.values[index].is_packed]

    @property
    def precision(self) -> str:
        return "int8" if any(value.int8 for value in self.values) else "fp32"

    @property
    def has_gates(self) -> bool:
        """Whether the latency depends on the input."""
        return any(isinstance(node, Conv) and node.gate is not None for node in self.nodes)

    def get_array(self, node: Node, name: str) -> NDArray[Any]:
        return self.arrays[get_array_key(node, name)]

    def has_array(self, node: Node, name: str) -> bool:
        return get_array_key(node, name) in self.arrays

    def get_gains(self, node: Node) -> NDArray[np.float64]:
        """Return the node's optional array `gains`, or ones."""
        if self.has_array(node, "gains"):
            return self.get_array(node, "gains").astype(np.float64)
        return np.ones(self.values[node.target].shape[0])

    def is_sparse(self, node: Conv) -> bool:
        return self.has_array(node, "columns")

    def is_depthwise(self, node: Conv) -> bool:
        """Return whether each filter reads only the channel of its own index."""
        return node.groups == self.values[node.source].shape[0] == self.values[node.target].shape[0]

    def is_elementwise(self, node: Conv) -> bool:
        """Return whether each output value depends only on the source value at the same position."""
        return self.is_depthwise(node) and (node.kernel, node.stride, node.padding) == ((1, 1), (1, 1), (0, 0))

    def get_filter_shape(self, node: Conv) -> tuple[int, int, int, int]:
        """Return the shape of the dense weights: (filters, channels per group, height, width)."""
        return self.values[node.target].shape[0], self.values[node.source].shape[0] // node.groups, *node.kernel

    def list_weight_entries(self, node: Conv) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[Any]]:
        """Return the filter index, the flat index within the filter and the value of each non-zero or sparse weight."""
        weights = self.get_array(node, "weights")
        if self.is_sparse(node):
            counts = np.diff(self.get_array(node, "starts"))
            rows = np.repeat(np.arange(len(counts)), counts)
            return rows, self.get_array(node, "columns").astype(np.int64), weights
        matrix = weights.reshape(len(weights), -1)
        rows, columns = np.nonzero(matrix)
        return rows, columns, matrix[rows, columns]

    def get_dense_weights(self, node: Conv) -> NDArray[Any]:
        """Return the weights as a dense array."""
        if not self.is_sparse(node):
            return self.get_array(node, "weights")
        rows, columns, weights = self.list_weight_entries(node)
        dense = np.zeros(self.get_filter_shape(node), weights.dtype)
        dense.reshape(len(dense), -1)[rows, columns] = weights
        return dense


def get_array_key(node: Node, name: str) -> str:
    return f"{node.target}.{name}"


def compute_fingerprint(array: NDArray[Any]) -> str:
    """Return a string that is equal for arrays of equal dtype, shape and content."""
    return f"{array.dtype}{array.shape}{hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()}"


def encode_filters(weights: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Return the arrays that store a Conv's weights: compressed sparse rows if at least half are zero."""
    if 2 * np.count_nonzero(weights) > weights.size:
        return {"weights": np.ascontiguousarray(weights)}
    filter_size = weights[0].size
    indices = np.flatnonzero(weights != 0)
    return {
        "weights": weights.ravel()[indices],
        "columns": (indices % filter_size).astype(np.uint16 if filter_size <= 2**16 else np.int32),
        "starts": np.searchsorted(indices, np.arange(len(weights) + 1) * filter_size).astype(np.int32),
    }
