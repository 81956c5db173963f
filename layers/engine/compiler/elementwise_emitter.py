"""Emits the steps that apply the epilogue to a whole map: standalone activations, sums and products, and norms."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.engine.codegen.descriptor import KernelDescriptor
from layers.engine.compiler.descriptor_fields import (
    build_affine_epilogue_fields,
    build_conv_epilogue_fields,
    build_source_fields,
)
from layers.engine.compiler.layout import round_up
from layers.engine.compiler.partitioning import partition_convolution, partition_rows, partition_vectors
from layers.engine.compiler.program import Program, Step
from layers.engine.kernels import normalization
from layers.engine.kernels.epilogue import BYTE_SUMS, FLOAT_SUMS, compile_elementwise_kernel
from layers.engine.target import VECTOR_BYTES
from layers.ir.node import Node
from layers.ir.operators import Conv, Multiply, Normalize, Softmax


def emit_elementwise(program: Program, node: Conv) -> None:
    graph = program.graph
    source = graph.values[node.source]
    affine = graph.get_array(node, "affine").astype(np.float64)
    affine[0] *= graph.get_dense_weights(node).ravel().astype(np.float64) * (source.scale or 1.0)
    affine[1] -= affine[0] * source.zero
    fields = build_conv_epilogue_fields(program, node, affine, BYTE_SUMS if source.int8 else FLOAT_SUMS)
    _add_map_step(program, Step(node, "elementwise", macs=0), fields)


def emit_multiply(program: Program, node: Multiply) -> None:
    source = program.graph.values[node.source]
    scale = program.graph.get_gains(node) * (source.scale or 1.0)
    sum_kind = BYTE_SUMS if source.int8 else FLOAT_SUMS
    fields = build_affine_epilogue_fields(program, node, scale, -scale * source.zero, sum_kind, factor=node.sources[1])
    _add_map_step(program, Step(node, "multiply", macs=0), fields)


def _add_map_step(program: Program, step: Step, fields: KernelDescriptor) -> None:
    source_index = step.node.source
    source = program.graph.values[source_index]
    fields |= build_source_fields(program, source_index)
    fields |= KernelDescriptor(kernel=compile_elementwise_kernel(), depth=4 if source.int8 else 1)
    row_count = round_up(source.shape[0], 4)
    partitions = partition_convolution(program.get_layout(source_index), row_count, 4, program.thread_count)
    program.add_step(step, fields, partitions)


def emit_softmax(program: Program, node: Softmax) -> None:
    fields = _build_normalization_fields(program, node, np.array([1, 0]))
    kind = normalization.LOG_SOFTMAX if node.is_log else normalization.SOFTMAX
    _add_pixel_normalization_step(program, Step(node, "softmax", macs=0), kind, fields)


def emit_normalize(program: Program, node: Normalize) -> None:
    source = program.graph.values[node.source]
    channel_count = source.shape[0]
    fields = _build_normalization_fields(program, node, program.graph.get_array(node, "affine"))
    fields["epsilon"] = node.epsilon
    if node.groups is None:
        fields["scale"] = 1 / channel_count
        _add_pixel_normalization_step(program, Step(node, "layer-norm", macs=0), normalization.LAYER_NORM, fields)
        return
    fields |= KernelDescriptor(
        kernel=normalization.compile_group_normalization_kernel(),
        scale=node.groups / source.size,
        block=channel_count // node.groups,
        depth=program.get_layout(node.source).vector_count,
    )
    row_count = round_up(channel_count, 4)
    scratch_bytes = 4 * normalization.CHUNK_BYTES + 2 * row_count * VECTOR_BYTES
    partitions = partition_rows(row_count, program.thread_count, multiple=4)
    program.add_step(Step(node, "group-norm", macs=0), fields, partitions, scratch_bytes)


def _build_normalization_fields(program: Program, node: Node, affine: NDArray[Any]) -> KernelDescriptor:
    fields = build_affine_epilogue_fields(program, node, affine[0], affine[1], FLOAT_SUMS)
    fields["row_count"] = program.graph.values[node.source].shape[0]
    return fields | build_source_fields(program, node.source)


def _add_pixel_normalization_step(program: Program, step: Step, kind: int, fields: KernelDescriptor) -> None:
    fields["kernel"] = normalization.compile_pixel_normalization_kernel(kind)
    partitions = partition_vectors(program.get_layout(step.node.source).vector_count, program.thread_count)
    program.add_step(step, fields, partitions, round_up(fields["row_count"], 4) * normalization.TILE_BYTES)
