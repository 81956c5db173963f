"""A program: the table of kernel descriptors for a graph on this CPU, and the constants that they point to."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.engine.codegen.descriptor import DESCRIPTOR_DTYPE, PORT_BYTES, KernelDescriptor, encode_descriptor
from layers.engine.compiler.aliasing import AliasGroup
from layers.engine.compiler.arena import Arena, Buffer
from layers.engine.compiler.layout import Layout, aligned_zeros, compute_fill_word
from layers.engine.target import VECTOR_BYTES
from layers.errors import GraphError
from layers.ir.graph import Graph
from layers.ir.node import Node
from layers.ir.operators import OnnxSubgraph

MAX_WORKSPACE_BYTES = 2**31
_MIN_SCRATCH_BYTES = 16 * VECTOR_BYTES
# Kernels read a few vectors past their last pixel, and a strided window reads up to 64 times as far.
_OVERREAD_BYTES = 80 * VECTOR_BYTES


@dataclass(frozen=True)
class Step:
    """One kernel call on each thread, as a profile reports it."""

    node: Node
    kernel: str
    macs: float


class ConstantAddress(int):
    """The address of `memory`. Its type marks the descriptor fields that a compiled library must relocate."""

    memory: NDArray[np.uint8]

    def __new__(cls, memory: NDArray[np.uint8]) -> "ConstantAddress":
        address = super().__new__(cls, memory.ctypes.data)
        address.memory = memory
        return address


class Program:
    """Collects steps, buffers and constants. After `seal`, `table` holds the descriptors as [step, thread]."""

    def __init__(self, graph: Graph, layouts: dict[tuple[int, ...], Layout], thread_count: int) -> None:
        self.graph = graph
        self.thread_count = thread_count
        self.arena = Arena(reserved_bytes=len(graph.values) * PORT_BYTES)
        self.buffers: dict[int, Buffer] = {}  # by value index
        self.steps: list[Step] = []
        self.onnx_subgraphs: list[tuple[int, OnnxSubgraph]] = []  # each with the index of the step that it precedes
        self._layouts = layouts  # by height and width
        self.descriptors: list[list[KernelDescriptor]] = []  # by step and thread
        self._constants: dict[Hashable, NDArray[np.uint8]] = {}
        self._guard = KernelDescriptor()
        self._scratch_bytes = _MIN_SCRATCH_BYTES

    def get_layout(self, value_index: int) -> Layout:
        return self._layouts[self.graph.values[value_index].shape[1:]]

    def allocate_buffer(self, group: AliasGroup) -> Buffer:
        """Allocate the buffer that the group's values share, and set each one's part of it in `buffers`."""
        value_index = next(iter(group.starts))
        value = self.graph.values[value_index]
        layout = self.get_layout(value_index)
        planes_per_slot = 1 if value.int8 else 4
        slots = group.slot_range
        buffer = self.arena.allocate(len(slots) * planes_per_slot, layout.plane_bytes, compute_fill_word(value), layout)
        for index, start in group.starts.items():
            offset = buffer.offset + (start - slots.start) * planes_per_slot * layout.plane_bytes
            self.buffers[index] = replace(buffer, offset=offset)
        return buffer

    def add_constant(self, array: NDArray[Any], key: Hashable = None) -> int:
        """Return the address of an aligned copy of `array`. Arrays with the same `key` share one copy."""
        if key is None:
            key = len(self._constants)
        if key not in self._constants:
            memory = aligned_zeros(array.nbytes)
            memory.view(array.dtype).reshape(array.shape)[...] = array
            self._constants[key] = memory
        return ConstantAddress(self._constants[key])

    def add_step(
        self, step: Step, fields: KernelDescriptor, partitions: list[KernelDescriptor], scratch_bytes: int = 0
    ) -> None:
        """Append a step whose descriptor on each thread is `fields` and that thread's partition."""
        self.steps.append(step)
        self.descriptors.append([fields | partition | self._guard for partition in partitions])
        self._scratch_bytes = max(self._scratch_bytes, scratch_bytes)

    def add_onnx_subgraph(self, node: OnnxSubgraph) -> None:
        """Record that the caller must run `node` before the next step."""
        self.onnx_subgraphs.append((len(self.steps), node))

    @contextmanager
    def guard_steps(self, flag_offset: int, flag_value: int) -> Iterator[None]:
        """Make the steps that the block adds conditional on the int32 at `flag_offset` being `flag_value`."""
        self._guard = KernelDescriptor(guard_offset=flag_offset, guard_value=flag_value)
        try:
            yield
        finally:
            self._guard = KernelDescriptor()

    def seal(self) -> None:
        """Reserve each thread's scratch memory and build `table`."""
        self.arena.reserve(_OVERREAD_BYTES)
        scratch_offsets = [self.arena.reserve(self._scratch_bytes) for _ in range(self.thread_count)]
        if self.arena.size_bytes > MAX_WORKSPACE_BYTES:
            raise GraphError(
                f"one image needs {self.arena.size_bytes:,} bytes to run, and the limit is {MAX_WORKSPACE_BYTES:,}"
            )
        records = []
        for step_descriptors in self.descriptors:
            for descriptor, scratch_offset in zip(step_descriptors, scratch_offsets, strict=True):
                records.append(encode_descriptor(descriptor | KernelDescriptor(scratch=scratch_offset)))
        self.table = np.array(records, DESCRIPTOR_DTYPE).reshape(len(self.descriptors), self.thread_count)

    def create_workspace(self) -> NDArray[np.uint8]:
        """Return the memory for one call, with the borders of its buffers filled."""
        workspace = aligned_zeros(self.arena.size_bytes)
        for start, stop, fill_word in self.arena.fill_ranges:
            if fill_word:
                workspace[start:stop].view(np.int32)[:] = fill_word
        return workspace
