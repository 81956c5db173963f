"""Emits the steps that copy channels, and those that pad, resize and interleave maps."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.engine.codegen.descriptor import KernelDescriptor
from layers.engine.compiler.aliasing import locate_channels
from layers.engine.compiler.descriptor_fields import build_source_fields, build_target_fields
from layers.engine.compiler.layout import count_planes
from layers.engine.compiler.packing import pad_to_multiple
from layers.engine.compiler.partitioning import partition_planes, partition_rows
from layers.engine.compiler.program import Program, Step
from layers.engine.kernels import movement as kernels
from layers.engine.target import LANES, WORD_BYTES
from layers.ir.operators import DepthToSpace, Pad, Resize, SelectChannels
from layers.ir.sampling import Indices, compute_bilinear_indices, compute_nearest_indices, compute_padded_indices


def emit_channel_copy(program: Program, node: SelectChannels, slots: list[int]) -> None:
    """Emit the copy of those slots of the target that no source occupies already."""
    if not slots:
        return
    int8 = program.graph.values[node.target].int8
    layout = program.get_layout(node.target)
    value_indices, channels = locate_channels(program.graph, node)[slots].reshape(-1, 2).T
    sources = np.array([program.buffers[index].offset for index in value_indices])
    if int8:
        sources += channels // 4 * layout.plane_bytes + channels % 4 - np.arange(len(channels)) % 4
        target_planes = np.array(slots)
    else:
        sources += channels * layout.plane_bytes
        target_planes = np.add.outer(4 * np.array(slots), range(4)).ravel()
    targets = program.buffers[node.target].offset + target_planes * layout.plane_bytes
    fields = KernelDescriptor(
        kernel=kernels.compile_channel_copy_kernel(int8),
        offsets=program.add_constant(sources.astype(np.int32)),
        positions=program.add_constant(targets.astype(np.int32)),
        depth=layout.vector_count,
    )
    program.add_step(Step(node, "copy", macs=0), fields, partition_rows(len(targets), program.thread_count))


def emit_pad(program: Program, node: Pad) -> None:
    layout = program.get_layout(node.source)
    left, right, top, bottom = node.sizes
    rows = compute_padded_indices(layout.height, top, bottom, node.mode)
    columns = compute_padded_indices(layout.width, left, right, node.mode)
    _emit_remap(program, Step(node, "pad", macs=0), rows * layout.pitch, columns)


def emit_depth_to_space(program: Program, node: DepthToSpace) -> None:
    layout = program.get_layout(node.source)
    _, height, width = program.graph.values[node.target].shape
    phase_words = count_planes(program.graph.values[node.source]) // node.factor**2 * layout.plane_bytes // WORD_BYTES
    rows, y_phases = np.divmod(np.arange(height), node.factor)
    columns, x_phases = np.divmod(np.arange(width), node.factor)
    row_words = rows * layout.pitch + y_phases * node.factor * phase_words
    _emit_remap(program, Step(node, "interleave", macs=0), row_words, columns + x_phases * phase_words)


def emit_resize(program: Program, node: Resize) -> None:
    source = program.get_layout(node.source)
    target = program.get_layout(node.target)
    if node.mode == "nearest":
        rows = compute_nearest_indices(source.height, target.height)
        columns = compute_nearest_indices(source.width, target.width)
        _emit_remap(program, Step(node, "nearest", macs=0), rows * source.pitch, columns)
        return
    top, bottom, row_weights = compute_bilinear_indices(source.height, target.height, node.align_corners)
    left, right, column_weights = compute_bilinear_indices(source.width, target.width, node.align_corners)
    table = np.stack([_build_column_table(left), _build_column_table(right)], axis=1)
    fields = KernelDescriptor(
        kernel=kernels.compile_bilinear_kernel(program.graph.values[node.source].int8, _is_local(table)),
        weights=program.add_constant(pad_to_multiple(column_weights, axis=0, multiple=LANES)),
        depth=len(table),
    )
    row_table = np.stack([top, bottom, row_weights.view(np.int32)], axis=1)
    scratch_bytes = kernels.compute_bilinear_scratch_bytes(len(table))
    _add_resampling_step(program, Step(node, "bilinear", macs=0), fields, row_table, table, scratch_bytes)


def _emit_remap(program: Program, step: Step, row_words: Indices, column_words: Indices) -> None:
    """Emit the step that copies the source word at `row_words[y] + column_words[x]` to each target pixel."""
    table = _build_column_table(column_words)
    fields = KernelDescriptor(kernel=kernels.compile_remap_kernel(_is_local(table)))
    _add_resampling_step(program, step, fields, row_words * WORD_BYTES, table)


def _build_column_table(column_words: Indices) -> Indices:
    vectors = np.pad(column_words, (0, -len(column_words) % LANES), mode="edge").reshape(-1, LANES)
    first_words = vectors.min(axis=1, keepdims=True)
    return np.concatenate([first_words * WORD_BYTES, vectors - first_words], axis=1)


def _is_local(column_table: Indices) -> bool:
    return bool(column_table[..., 1:].max() < LANES)


def _add_resampling_step(
    program: Program,
    step: Step,
    fields: KernelDescriptor,
    row_table: NDArray[Any],
    column_table: Indices,
    scratch_bytes: int = 0,
) -> None:
    node = step.node
    fields |= build_source_fields(program, node.source) | build_target_fields(program, node.target)
    fields["positions"] = program.add_constant(row_table.astype(np.int32))
    fields["offsets"] = program.add_constant(column_table.astype(np.int32))
    layout = program.get_layout(node.target)
    plane_count = count_planes(program.graph.values[node.target])
    program.add_step(
        step, fields, partition_planes(layout, plane_count, layout.height, program.thread_count), scratch_bytes
    )
