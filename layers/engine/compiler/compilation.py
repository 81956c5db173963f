"""Compiles a graph to a program: selects algorithms and layouts, then assigns each node its buffers and steps."""

from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from layers.engine.compiler.aliasing import AliasGroup, find_aliases
from layers.engine.compiler.arena import Buffer
from layers.engine.compiler.branch_skipping import GatedBranch, emit_constant_sums, emit_gate_scan, find_gated_branches
from layers.engine.compiler.conv_emitter import ConvEmitter
from layers.engine.compiler.conversion_emitter import emit_pack, emit_unpack
from layers.engine.compiler.cost_model import ConvAlgorithm, may_use_sparse_kernel, select_algorithm
from layers.engine.compiler.elementwise_emitter import emit_multiply, emit_normalize, emit_softmax
from layers.engine.compiler.layout import Layout, compute_phase_extent
from layers.engine.compiler.movement_emitter import emit_channel_copy, emit_depth_to_space, emit_pad, emit_resize
from layers.engine.compiler.packing import SparseWords, pack_sparse_words
from layers.engine.compiler.pooling_emitter import emit_global_avg_pool, emit_max_pool
from layers.engine.compiler.program import Program
from layers.engine.executor import ParallelExecutor
from layers.engine.kernels.gating import GATE_CLOSED, GATE_OPEN
from layers.ir.graph import INPUT, OUTPUT, Graph
from layers.ir.node import Window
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
from layers.ir.validation import validate_graph

ClosedSums = dict[int, NDArray[np.float32]]
"""The constant that each gated branch adds while its gate is closed, by the index of the branch's last value."""


def compile_graph(graph: Graph, thread_count: int) -> Program:
    """Validate `graph`, and return its sealed program."""
    validate_graph(graph)
    return GraphCompiler(graph, thread_count, compute_closed_sums(graph)).compile()


def compute_closed_sums(graph: Graph) -> ClosedSums:
    """Run each gated branch of a valid graph with its gate closed."""
    branches = dict.fromkeys(find_gated_branches(graph).values())
    return {branch.nodes[-1].target: _evaluate_on_zeros(branch.build_closed_graph(graph)) for branch in branches}


class GraphCompiler:
    """Holds the state of one compilation of a valid graph."""

    def __init__(self, graph: Graph, thread_count: int, closed_sums: ClosedSums) -> None:
        self._graph = graph
        self._closed_sums = closed_sums
        self._sparse_words: dict[Conv, SparseWords] = {}
        self._algorithms: dict[Conv, ConvAlgorithm] = {}
        for node in graph.nodes:
            if isinstance(node, Conv):
                self._plan_conv(node)
        self._program = Program(graph, _select_layouts(graph, self._algorithms), thread_count)
        self._aliases = find_aliases(graph)
        groups = self._aliases.groups
        self._last_readers = {groups[index]: node for node in graph.nodes for index in node.reads if index in groups}
        self._branches = find_gated_branches(graph)
        self._flag_offsets: dict[GatedBranch, int] = {}

    def compile(self) -> Program:
        program = self._program
        groups = self._aliases.groups
        live_buffers: dict[AliasGroup, Buffer] = {}
        for node in self._graph.nodes:
            read_groups = dict.fromkeys(groups[index] for index in node.reads if index in groups)
            dead_groups = [group for group in read_groups if self._last_readers[group] is node]
            target_group = groups.get(node.target)
            if target_group and target_group not in live_buffers:
                residual = self._find_overwritable_residual(node) if isinstance(node, Conv) else None
                if residual and residual in dead_groups:
                    dead_groups.remove(residual)
                    live_buffers[target_group] = program.buffers[node.target] = live_buffers.pop(residual)
                else:
                    live_buffers[target_group] = program.allocate_buffer(target_group)
            self.emit_node(node)
            for group in dead_groups:
                program.arena.release(live_buffers.pop(group))
        program.seal()
        return program

    def emit_node(self, node: Operator) -> None:
        """Add the steps of `node`, whose buffers are allocated. This is the engine's only dispatch over operators."""
        match node:
            case Conv() if node in self._branches:
                self._emit_branch_conv(node, self._branches[node])
            case Conv():
                self._emit_conv(node)
            case Pack():
                emit_pack(self._program, node)
            case Unpack():
                emit_unpack(self._program, node)
            case MaxPool():
                emit_max_pool(self._program, node)
            case GlobalAvgPool():
                emit_global_avg_pool(self._program, node)
            case Multiply():
                emit_multiply(self._program, node)
            case Normalize():
                emit_normalize(self._program, node)
            case Softmax():
                emit_softmax(self._program, node)
            case SelectChannels():
                emit_channel_copy(self._program, node, self._aliases.copied_slots[node])
            case Pad():
                emit_pad(self._program, node)
            case Resize():
                emit_resize(self._program, node)
            case DepthToSpace():
                emit_depth_to_space(self._program, node)
            case OnnxSubgraph():
                self._program.add_onnx_subgraph(node)
            case _:
                assert_never(node)

    def _plan_conv(self, node: Conv) -> None:
        nonzero_word_count = None
        if may_use_sparse_kernel(self._graph, node):
            self._sparse_words[node] = pack_sparse_words(self._graph, node)
            nonzero_word_count = len(self._sparse_words[node].words)
        self._algorithms[node] = select_algorithm(self._graph, node, nonzero_word_count)

    def _find_overwritable_residual(self, node: Conv) -> AliasGroup | None:
        """Return the residual's group if the target could use its buffer: same type and border, and no alias."""
        if node.residual is None or node.reads.count(node.residual) > 1:
            return None
        residual, target = (self._graph.values[index] for index in (node.residual, node.target))
        groups = [self._aliases.groups[index] for index in (node.residual, node.target)]
        has_same_type = (residual.int8, residual.zero) == (target.int8, target.zero)
        return groups[0] if has_same_type and all(len(group.starts) == 1 for group in groups) else None

    def _emit_conv(self, node: Conv) -> None:
        ConvEmitter(self._program, node, self._sparse_words.get(node)).emit(self._algorithms[node])

    def _emit_branch_conv(self, node: Conv, branch: GatedBranch) -> None:
        if node is branch.nodes[0]:
            self._flag_offsets[branch] = emit_gate_scan(self._program, node)
        flag_offset = self._flag_offsets[branch]
        with self._program.guard_steps(flag_offset, GATE_OPEN):
            self._emit_conv(node)
        if node is branch.nodes[-1]:
            with self._program.guard_steps(flag_offset, GATE_CLOSED):
                emit_constant_sums(self._program, node, self._closed_sums[node.target])


def _evaluate_on_zeros(graph: Graph) -> NDArray[np.float32]:
    """Return the output of `graph` for one all-zero input."""
    program = compile_graph(graph, thread_count=1)
    inputs = np.zeros((1, *graph.values[INPUT].shape), np.float32)
    outputs = np.zeros((1, *graph.values[OUTPUT].shape), np.float32)
    ParallelExecutor(program.table, program.create_workspace()).run(0, len(program.steps), [inputs, outputs])
    return outputs[0]


def _select_layouts(graph: Graph, algorithms: dict[Conv, ConvAlgorithm]) -> dict[tuple[int, ...], Layout]:
    """Return one layout for each map size, so that a residual or a gate has the same layout as the target."""
    layouts: dict[tuple[int, ...], Layout] = {}
    for value in graph.values:
        if value.is_packed:
            _, height, width = value.shape
            layouts[height, width] = Layout(height, width, padded_height=height, pitch=width)

    for node in graph.nodes:
        if isinstance(node, Pad) and node.mode == "constant":  # its zeros are read from the source's border
            _, height, width = graph.values[node.source].shape
            layouts[height, width] = layouts[height, width].expand_border(height + 1, width + 1)
        if not isinstance(node, Window):
            continue
        source_size = graph.values[node.source].shape[1:]
        target_size = graph.values[node.target].shape[1:]
        if isinstance(node, Conv) and algorithms[node].vectorizes_pixels:
            padded_height, pitch = compute_phase_extent(node, source_size, target_size)
            layouts[target_size] = layouts[target_size].expand_border(padded_height, pitch)
        else:
            padded_height = source_size[0] + node.padding[0]
            pitch = source_size[1] + node.padding[1]
            layouts[source_size] = layouts[source_size].expand_border(padded_height, pitch)
    return layouts
