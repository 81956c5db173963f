"""Skips the rest of a residual branch when its gate is entirely closed.

With such a gate a convolution outputs only its shift, so the rest of the branch is the same for every image and is
computed once, at compile time. At run time a scan of the gate selects either the branch's steps or one step that adds
that constant to the residual.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from layers.engine.codegen.descriptor import KernelDescriptor
from layers.engine.compiler.descriptor_fields import build_conv_epilogue_fields, build_source_fields
from layers.engine.compiler.layout import round_up
from layers.engine.compiler.packing import pad_to_multiple
from layers.engine.compiler.partitioning import partition_rows
from layers.engine.compiler.program import Program, Step
from layers.engine.kernels.epilogue import FLOAT_SUMS
from layers.engine.kernels.gating import compile_constant_kernel, compile_gate_scan_kernel
from layers.engine.target import WORD_BYTES
from layers.ir.graph import INPUT, OUTPUT, Graph, get_array_key
from layers.ir.node import Node, Value
from layers.ir.operators import Conv, Operator, Pack, Unpack


@dataclass(frozen=True)
class GatedBranch:
    """The convolutions from a gated one to the one that adds the block's residual."""

    nodes: tuple[Conv, ...]

    def build_closed_graph(self, graph: Graph) -> Graph:
        """Return a graph from the all-zero gate to the constant that the branch then adds to the residual."""
        first, *middle, last = self.nodes
        assert first.gate is not None
        gate_shape = graph.values[first.gate].shape
        output_shape = graph.values[last.target].shape
        values = list(graph.values)
        values[INPUT] = Value(gate_shape, is_packed=False)
        values[OUTPUT] = Value(output_shape, is_packed=False)
        values[last.target] = Value(output_shape)

        # The gated convolution becomes a 1x1 convolution of the gate with zero weights, which outputs the shift.
        shift = Conv(
            first.name, (first.gate,), first.targets, low=first.low, high=first.high, activation=first.activation
        )
        dropped_keys = {get_array_key(first, name) for name in ("columns", "starts", "source_means")}
        dropped_keys |= {get_array_key(last, name) for name in ("gains", "sum_ranges")}
        arrays = {key: array for key, array in graph.arrays.items() if key not in dropped_keys}
        filter_count = values[first.target].shape[0]
        arrays[get_array_key(first, "weights")] = np.zeros((filter_count, gate_shape[0], 1, 1), np.float32)
        arrays[get_array_key(first, "affine")] = graph.get_array(first, "affine") * np.array(
            [[0], [0], [1]], np.float32
        )

        nodes: tuple[Operator, ...] = (
            Pack("gate", (INPUT,), (first.gate,)),
            shift,
            *middle,
            replace(last, residual=None, low=None, high=None, activation=None, is_residual_last=False),
            Unpack("sum", last.targets, (OUTPUT,)),
        )
        return Graph(tuple(values), nodes, arrays)


def find_gated_branches(graph: Graph) -> dict[Node, GatedBranch]:
    """Return the skippable branch of each node that is in one."""
    reader_indices = defaultdict[int, list[int]](list)
    for node_index, node in enumerate(graph.nodes):
        for value_index in node.reads:
            reader_indices[value_index].append(node_index)

    branches: dict[Node, GatedBranch] = {}
    for node in graph.nodes:
        if not isinstance(node, Conv) or node.gate is None or node.residual is not None or node in branches:
            continue
        branch = _trace_branch(graph, node, reader_indices)
        if branch is not None:
            branches.update(dict.fromkeys(branch.nodes, branch))
    return branches


def _trace_branch(graph: Graph, first: Conv, reader_indices: defaultdict[int, list[int]]) -> GatedBranch | None:
    """Return the branch that starts at `first`, or None if a node outside it reads one of its values."""
    nodes = [first]
    constant_values = {first.target}
    pending_indices = set(reader_indices[first.target])
    while pending_indices:
        node_index = min(pending_indices)
        pending_indices.remove(node_index)
        node = graph.nodes[node_index]
        if not isinstance(node, Conv) or node.source not in constant_values:
            return None
        if (node.gate is not None and node.gate not in constant_values) or graph.has_array(node, "pixel_factors"):
            return None
        nodes.append(node)
        if node.residual is not None and node.residual not in constant_values:
            return None if pending_indices else GatedBranch(tuple(nodes))
        constant_values.add(node.target)
        pending_indices.update(reader_indices[node.target])
    return None


def emit_gate_scan(program: Program, node: Conv) -> int:
    """Emit the scan of the node's gate, and return the workspace offset of the flag that it sets."""
    assert node.gate is not None
    flag_offset = program.arena.reserve(WORD_BYTES)
    fields = build_source_fields(program, node.gate) | KernelDescriptor(
        kernel=compile_gate_scan_kernel(),
        target=flag_offset,
        depth=program.get_layout(node.gate).vector_count,
    )
    # The first thread scans all planes.
    partitions = [KernelDescriptor(row_stop=0) for _ in range(program.thread_count)]
    partitions[0]["row_stop"] = program.graph.values[node.gate].shape[0]
    program.add_step(Step(node, "scan", macs=0), fields, partitions)
    return flag_offset


def emit_constant_sums(program: Program, node: Conv, sums: NDArray[np.float32]) -> None:
    """Emit a step that applies the node's residual and activation to the precomputed CHW array `sums`."""
    layout = program.get_layout(node.target)
    channel_count = len(sums)
    row_count = round_up(channel_count, 4)
    planes = layout.spread_pixels(pad_to_multiple(sums, axis=0, multiple=4))

    identity_affine = np.repeat([[1.0], [0], [0]], channel_count, axis=1)
    fields = build_conv_epilogue_fields(program, replace(node, gate=None), identity_affine, FLOAT_SUMS)
    fields |= KernelDescriptor(
        kernel=compile_constant_kernel(), weights=program.add_constant(planes), depth=layout.vector_count
    )
    partitions = partition_rows(row_count, program.thread_count, multiple=4)
    program.add_step(Step(node, "constant", macs=0), fields, partitions)
