"""The values of a graph, and the base classes of its operators.

Shapes omit the batch axis. An unpacked value is a plain float32 array. A packed value is a CHW feature map in the
engine's layout: float32 or, if it has a scale, the bytes `round(x / scale) + zero`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from layers.ir.constraints import MAX_PADDING, MAX_STRIDE, is_int_in_range, require

if TYPE_CHECKING:
    from layers.ir.graph import Graph

Pair = tuple[int, int]


@dataclass(frozen=True)
class Value:
    """The type of a tensor that a node reads or produces."""

    shape: tuple[int, ...]
    is_packed: bool = True
    scale: float | None = None
    zero: int = 0

    @property
    def int8(self) -> bool:
        return self.scale is not None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Node(ABC):
    """The base class of the operators. `sources` and `targets` are indices into `Graph.values`."""

    name: str
    sources: tuple[int, ...]
    targets: tuple[int, ...]

    @property
    def source(self) -> int:
        return self.sources[0]

    @property
    def target(self) -> int:
        return self.targets[0]

    @property
    def reads(self) -> tuple[int, ...]:
        """The indices of all values that the node reads, including optional operands."""
        return self.sources

    @abstractmethod
    def validate(self, graph: "Graph") -> None:
        """Raise GraphError unless the node's fields, values and arrays are consistent.

        `validate_graph` has already checked each value, and that the indices in `reads` and `targets` exist.
        """

    def _check_operands(
        self, graph: "Graph", is_source_packed: bool = True, is_target_packed: bool = True
    ) -> tuple[Value, Value]:
        """Return the source and the target of an operator that has exactly one of each."""
        require(len(self.sources) == len(self.targets) == 1, "needs one source and one target")
        source = graph.values[self.source]
        target = graph.values[self.target]
        require(source.is_packed == is_source_packed, f"its source must have is_packed={is_source_packed}")
        require(target.is_packed == is_target_packed, f"its target must have is_packed={is_target_packed}")
        return source, target

    def _check_gains(self, graph: "Graph") -> None:
        if graph.has_array(self, "gains"):
            self._check_array(graph, "gains", graph.values[self.target].shape[:1], np.float32)

    def _check_array(self, graph: "Graph", name: str, shape: tuple[int, ...] | None, *dtypes: type) -> NDArray[Any]:
        """Return the node's array `name`, which must have `shape` or, if that is None, one axis of any length."""
        require(graph.has_array(self, name), f"its array {name} is missing")
        array = graph.get_array(self, name)
        require(array.dtype in dtypes, f"its array {name} must be {np.dtype(dtypes[0])}, got {array.dtype}")
        require(
            array.shape == (shape or (array.size,)),
            f"its array {name} must have shape {shape or '(n,)'}, got {array.shape}",
        )
        return array


@dataclass(frozen=True)
class Window(Node):
    """The base class of the sliding-window operators. Each pair is (height, width)."""

    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def compute_output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """Return the height and width of the result, for a source whose height and width are `size`."""
        axes = zip(size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple(
            (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for length, kernel, stride, padding, dilation in axes
        )

    def _check_window(self, source: Value, target: Value, max_kernel_size: int) -> None:
        _check_pair("kernel", self.kernel, 1, max_kernel_size)
        _check_pair("stride", self.stride, 1, MAX_STRIDE)
        _check_pair("dilation", self.dilation, 1, MAX_STRIDE)
        _check_pair("padding", self.padding, 0, MAX_PADDING)
        require(
            self.compute_output_size(source.shape[1:]) == target.shape[1:],
            f"its window does not map {source.shape} to {target.shape}",
        )


def _check_pair(name: str, pair: Pair, low: int, high: int) -> None:
    is_valid = len(pair) == 2 and all(is_int_in_range(number, low, high) for number in pair)
    require(is_valid, f"{name} must be in [{low}, {high}], got {pair}")


@dataclass(frozen=True)
class ScalePreserving(Node):
    """The base class of the operators that move or mix pixels in their stored form, with no conversion."""

    def _check_scales(self, graph: "Graph") -> None:
        operands = [graph.values[index] for index in self.sources + self.targets]
        require(len(self.targets) == 1 and all(value.is_packed for value in operands), "needs packed values")
        require(
            len({(value.scale, value.zero) for value in operands}) == 1,
            "its sources and its target must have the same scale and zero point",
        )

    def _check_spatial_operands(self, graph: "Graph") -> tuple[Value, Value]:
        """Return the source and the target of an operator that changes only the height and the width."""
        source, target = self._check_operands(graph)
        self._check_scales(graph)
        require(source.shape[0] == target.shape[0], "its source and target must have the same channel count")
        return source, target
