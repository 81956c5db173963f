"""Builds the groups of kernel descriptor fields that several emitters need."""

from typing import get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layers.engine.codegen.descriptor import KernelDescriptor
from layers.engine.compiler.layout import compute_fill_word
from layers.engine.compiler.packing import pack_affine
from layers.engine.compiler.program import Program
from layers.engine.kernels import epilogue
from layers.engine.target import WORD_BYTES
from layers.ir.node import Node
from layers.ir.operators import Activation, Conv


def build_source_fields(program: Program, value_index: int) -> KernelDescriptor:
    layout = program.get_layout(value_index)
    return KernelDescriptor(
        source=program.buffers[value_index].offset,
        source_plane_bytes=layout.plane_bytes,
        source_pitch_bytes=layout.pitch * WORD_BYTES,
    )


def build_target_fields(program: Program, value_index: int) -> KernelDescriptor:
    layout = program.get_layout(value_index)
    return KernelDescriptor(
        target=program.buffers[value_index].offset,
        target_plane_bytes=layout.plane_bytes,
        target_pitch_bytes=layout.pitch * WORD_BYTES,
        height=layout.height,
        width=layout.width,
    )


def build_affine_epilogue_fields(
    program: Program, node: Node, scale: ArrayLike, bias: ArrayLike, sum_kind: int, factor: int | None = None
) -> KernelDescriptor:
    """Return the fields of an epilogue that stores `sum * scale + bias`, times the value at index `factor` if any."""
    affine = np.zeros((3, program.graph.values[node.target].shape[0]))
    affine[0] = scale
    affine[1] = bias
    conv = Conv(node.name, node.sources, node.targets, gate=factor)
    return build_conv_epilogue_fields(program, conv, affine, sum_kind, is_gate_sparse=False)


def build_conv_epilogue_fields(
    program: Program,
    node: Conv,
    affine: NDArray[np.float64],
    sum_kind: int,
    is_gate_sparse: bool = True,
    weight_sums: ArrayLike = 0,
) -> KernelDescriptor:
    """Return the fields that the epilogue reads.

    `affine` is [scale, bias, shift] by filter. The scales and zero points of the target and the residual are folded
    into it. With INT32_SUMS, `weight_sums` holds the sum of each filter's weights.
    """
    graph = program.graph
    target = graph.values[node.target]
    layout = program.get_layout(node.target)
    target_scale = target.scale or 1.0
    fields = build_target_fields(program, node.target) | KernelDescriptor(
        zero_point=target.zero,
        mask=program.add_constant(layout.mask, key=layout),
        fill=compute_fill_word(target),
    )

    # An activation needs real units, so the epilogue quantizes after it.
    folded_scale = 1.0 if node.activation else target_scale
    affine = affine / folded_scale
    affine[2] += 0 if node.activation else target.zero

    residual_kind = epilogue.NO_RESIDUAL
    if node.residual is not None:
        residual = graph.values[node.residual]
        residual_kind = epilogue.INT8_RESIDUAL if residual.int8 else epilogue.FLOAT_RESIDUAL
        fields["residual"] = program.buffers[node.residual].offset
        fields["residual_scale"] = (residual.scale or 1.0) / (target_scale if node.is_residual_last else folded_scale)
        if node.is_residual_last:
            fields["zero_point"] -= residual.zero * fields["residual_scale"]
        else:
            affine[2] -= residual.zero * fields["residual_scale"]

    gate_kind = epilogue.NO_GATE
    if graph.has_array(node, "pixel_factors"):
        gate_kind = epilogue.CONSTANT_MAP_FACTOR
        fields["gate"] = program.add_constant(layout.spread_pixels(graph.get_array(node, "pixel_factors")[None]))
    elif node.gate is None:
        affine[1] += affine[2]  # the epilogue adds the shift only after a gate
    else:
        gate_shape = graph.values[node.gate].shape
        fields["gate"] = program.buffers[node.gate].offset
        fields["gate_plane_bytes"] = 0 if gate_shape[0] == 1 else program.get_layout(node.gate).plane_bytes
        factor_kind = epilogue.MAP_FACTOR if gate_shape[1:] == target.shape[1:] else epilogue.CHANNEL_FACTOR
        gate_kind = epilogue.SPARSE_GATE if is_gate_sparse else factor_kind

    min_output, max_output = (0, 255) if target.int8 else (-np.inf, np.inf)

    def convert_bound(bound: float) -> float:
        return float(np.clip(bound / folded_scale + target.zero, min_output, max_output))

    fields["low"] = min_output if node.low is None else convert_bound(node.low)
    fields["high"] = max_output if node.high is None else convert_bound(node.high)
    activation_index = get_args(Activation).index(node.activation) if node.activation else epilogue.NO_ACTIVATION
    fields["epilogue"] = epilogue.compile_epilogue(
        sum_kind, target.int8, residual_kind, gate_kind, activation_index, node.is_residual_last
    )
    gains_and_slopes = np.ones((2, target.shape[0]))
    if node.activation:
        gains_and_slopes[0] = graph.get_gains(node)
    if node.activation == "prelu":
        gains_and_slopes[1] = graph.get_array(node, "slopes")
    gains_and_slopes[0] /= target_scale
    fields["affine"] = program.add_constant(pack_affine(np.concatenate([affine, gains_and_slopes]), weight_sums))
    return fields
