"""Emits the steps that convert between float arrays and feature maps."""

import numpy as np

from layers.engine.codegen.descriptor import KernelDescriptor
from layers.engine.compiler.descriptor_fields import build_source_fields, build_target_fields
from layers.engine.compiler.layout import count_planes
from layers.engine.compiler.packing import pad_to_multiple
from layers.engine.compiler.partitioning import partition_planes, partition_rows
from layers.engine.compiler.program import Program, Step
from layers.engine.kernels.conversion import compile_pack_kernel, compile_unpack_kernel
from layers.engine.target import WORD_BYTES
from layers.ir.operators import Pack, Unpack


def emit_pack(program: Program, node: Pack) -> None:
    target = program.graph.values[node.target]
    channel_count, height, width = target.shape
    fields = build_target_fields(program, node.target) | KernelDescriptor(
        kernel=compile_pack_kernel(target.int8),
        source=node.source,
        source_plane_bytes=height * width * WORD_BYTES,
        row_count=channel_count,
    )
    if target.scale is not None:
        scales = pad_to_multiple(program.graph.get_gains(node) / target.scale, axis=0, multiple=4).astype(np.float32)
        fields |= KernelDescriptor(affine=program.add_constant(scales), zero_point=target.zero, high=255)
    partitions = partition_planes(program.get_layout(node.target), count_planes(target), height, program.thread_count)
    program.add_step(Step(node, "enter", macs=0), fields, partitions)


def emit_unpack(program: Program, node: Unpack) -> None:
    source = program.graph.values[node.source]
    channel_count, height, width = source.shape
    fields = build_source_fields(program, node.source) | KernelDescriptor(
        kernel=compile_unpack_kernel(source.int8),
        target=node.target,
        height=height,
        width=width,
        scale=source.scale or 1,
        zero_point=-source.zero,
    )
    program.add_step(Step(node, "leave", macs=0), fields, partition_rows(channel_count, program.thread_count))
