"""Emits the steps for max pooling, strided copies and global average pooling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layers.engine.codegen.descriptor import KernelDescriptor
from layers.engine.compiler.descriptor_fields import (
    build_affine_epilogue_fields,
    build_source_fields,
    build_target_fields,
)
from layers.engine.compiler.layout import count_planes, round_up
from layers.engine.compiler.partitioning import partition_planes, partition_rows
from layers.engine.compiler.program import Program, Step
from layers.engine.kernels.epilogue import FLOAT_SUMS
from layers.engine.kernels.pooling import compile_plane_sum_kernel, compile_window_kernel
from layers.engine.target import LANES, VECTOR_BYTES, WORD_BYTES
from layers.ir.node import Window
from layers.ir.operators import GlobalAvgPool, MaxPool


class WindowRegion(NamedTuple):
    """A rectangle of the window kernel's output. Offsets are in bytes from the start of a plane."""

    source_offset: int
    target_offset: int
    height: int
    width: int


def emit_windows(
    program: Program, step: Step, node: Window, target_offset: int, regions: Sequence[WindowRegion]
) -> None:
    """Emit the maximum of each window of the node's source, into planes at `target_offset` in the target's layout."""
    source = program.graph.values[node.source]
    fields = build_source_fields(program, node.source) | build_target_fields(program, node.target)
    fields |= KernelDescriptor(
        kernel=compile_window_kernel(node.kernel[1], node.stride[1], source.int8),
        target=target_offset,
        stride=node.stride[0],
        depth=node.kernel[0],
        offsets=program.add_constant(np.array(regions, np.int32)),
        block=len(regions),
    )
    max_height = max(region.height for region in regions)
    layout = program.get_layout(node.target)
    program.add_step(step, fields, partition_planes(layout, count_planes(source), max_height, program.thread_count))


def emit_max_pool(program: Program, node: MaxPool) -> None:
    _, height, width = program.graph.values[node.target].shape
    padding_words = node.padding[0] * program.get_layout(node.source).pitch + node.padding[1]
    region = WindowRegion(source_offset=-padding_words * WORD_BYTES, target_offset=0, height=height, width=width)
    emit_windows(program, Step(node, "pool", macs=0), node, program.buffers[node.target].offset, [region])


def emit_global_avg_pool(program: Program, node: GlobalAvgPool) -> None:
    source = program.graph.values[node.source]
    channel_count, height, width = source.shape
    vector_count = program.get_layout(node.source).vector_count
    scale = program.graph.get_gains(node) * (source.scale or 1) / (height * width)
    bias = -scale * source.zero * vector_count * LANES  # every summed word, border included, contains the zero point

    fields = build_affine_epilogue_fields(program, node, scale, bias, FLOAT_SUMS)
    fields |= build_source_fields(program, node.source)
    fields |= KernelDescriptor(kernel=compile_plane_sum_kernel(source.int8), depth=vector_count)
    row_count = round_up(channel_count, 4)
    partitions = partition_rows(row_count, program.thread_count, multiple=4)
    scratch_bytes = row_count * WORD_BYTES + 2 * VECTOR_BYTES
    program.add_step(Step(node, "mean", macs=0), fields, partitions, scratch_bytes)
