"""The epilogue, which converts raw sums to the output feature map. Every kernel that changes a scale ends with it.

Memory layout: `sums` holds a row of `vector_count` vectors for each output channel, `row_bytes` apart; with BYTE_SUMS
it is an int8 map, and has a row for each four. Channels are processed in groups of four. `op.affine` holds, for each
group, four each of the scales, biases, shifts, gains and slopes:

    output = clamp((sum * scale + bias) * gate + shift + residual)

An activation precedes the clamp, and the gain and `op.zero_point` then convert its result to the output's units.
Lanes where `op.mask` is zero are the map's border, and are set to `op.fill`.

With an ACTIVATION_OFFSET, each group of `op.affine` ends with four int32 corrections, which are added to int32 sums.
"""

from layers.engine.codegen.activations import activate
from layers.engine.codegen.byte_packing import clamp_bytes, pack_uint8, unpack_uint8
from layers.engine.codegen.descriptor import read_descriptor
from layers.engine.codegen.intrinsics import call_kernel
from layers.engine.codegen.jit import Kernel, kernel_factory
from layers.engine.codegen.simd import (
    add,
    broadcast_load,
    clamp,
    concatenate,
    fma,
    load,
    minimum,
    multiply,
    select_positive,
    splat,
    store,
    to_float,
    zeros,
)
from layers.engine.target import ACTIVATION_OFFSET, VECTOR_BYTES, WORD_BYTES

AFFINE_ROW_COUNT = 6 if ACTIVATION_OFFSET else 5

FLOAT_SUMS = 0
INT32_SUMS = 1
BYTE_SUMS = 2

NO_RESIDUAL = 0
FLOAT_RESIDUAL = 1
INT8_RESIDUAL = 2

NO_GATE = 0
SPARSE_GATE = 1  # where it is not positive, the sum is undefined
MAP_FACTOR = 2
CONSTANT_MAP_FACTOR = 3  # `op.gate` is then an address
CHANNEL_FACTOR = 4  # a 1x1 map

NO_ACTIVATION = -1


@kernel_factory
def compile_epilogue(
    sum_kind: int, int8_target: bool, residual_kind: int, gate_kind: int, activation_index: int, is_residual_last: bool
) -> Kernel:
    has_activation = activation_index != NO_ACTIVATION
    has_gate_map = gate_kind in (SPARSE_GATE, MAP_FACTOR, CONSTANT_MAP_FACTOR)
    has_correction = sum_kind == INT32_SUMS and ACTIVATION_OFFSET != 0
    # Only a float operand can exceed the range that `pack_uint8` saturates.
    is_unbounded = sum_kind == FLOAT_SUMS or residual_kind == FLOAT_RESIDUAL or gate_kind != NO_GATE

    def apply_epilogue(
        descriptor: int,
        workspace: int,
        sums: int,
        row_bytes: int,
        row_start: int,
        row_count: int,
        vector_start: int,
        vector_count: int,
    ) -> None:
        op = read_descriptor(descriptor)
        start_offset = vector_start * VECTOR_BYTES
        size_bytes = vector_count * VECTOR_BYTES
        plane_bytes = op.target_plane_bytes
        gate_plane_bytes = op.gate_plane_bytes
        target = workspace + op.target + start_offset
        residual = workspace + op.residual + start_offset
        gate = op.gate if gate_kind == CONSTANT_MAP_FACTOR else workspace + op.gate
        mask = op.mask + start_offset
        affine = op.affine + AFFINE_ROW_COUNT * WORD_BYTES * row_start
        low = splat(op.low)
        high = splat(op.high)
        low_bytes = pack_uint8(concatenate(low, low, low, low))
        high_bytes = pack_uint8(concatenate(high, high, high, high))
        fill = splat(op.fill)
        zero_point = splat(op.zero_point)
        residual_scale = splat(op.residual_scale)
        for row in range(row_start, row_start + row_count, 4):
            scale = broadcast_load(affine, 4, WORD_BYTES)
            bias = broadcast_load(affine + 4 * WORD_BYTES, 4, WORD_BYTES)
            shift = broadcast_load(affine + 8 * WORD_BYTES, 4, WORD_BYTES)
            gain = broadcast_load(affine + 12 * WORD_BYTES, 4, WORD_BYTES)
            slope = broadcast_load(affine + 16 * WORD_BYTES, 4, WORD_BYTES)
            correction = broadcast_load(affine + 20 * WORD_BYTES, 4, WORD_BYTES) if has_correction else zeros(4)
            gate_row = gate + row * gate_plane_bytes
            if gate_kind == CHANNEL_FACTOR:
                factors = broadcast_load(gate_row, 4, gate_plane_bytes)
                scale = multiply(scale, factors)
                bias = fma(bias, factors, shift)
            float_offset = row * plane_bytes
            int8_offset = (row >> 2) * plane_bytes
            for i in range(0, size_bytes, VECTOR_BYTES):
                value = unpack_uint8(load(sums + i, 1, 0)) if sum_kind == BYTE_SUMS else load(sums + i, 4, row_bytes)
                if has_correction:
                    value = add(value, correction, True)
                if sum_kind == INT32_SUMS:
                    value = to_float(value)
                value = fma(value, scale, bias)
                if has_gate_map:
                    gate_values = load(gate_row + start_offset + i, 4, gate_plane_bytes)
                    value = fma(value, gate_values, shift)
                    if gate_kind == SPARSE_GATE:
                        value = select_positive(gate_values, value, shift)
                if has_activation and is_residual_last:
                    value = fma(activate(value, slope, activation_index, int8_target), gain, zero_point)
                if residual_kind == FLOAT_RESIDUAL:
                    value = fma(load(residual + float_offset + i, 4, plane_bytes), residual_scale, value)
                if residual_kind == INT8_RESIDUAL:
                    value = fma(unpack_uint8(load(residual + int8_offset + i, 1, 0)), residual_scale, value)
                if has_activation and not is_residual_last:
                    value = fma(activate(value, slope, activation_index, int8_target), gain, zero_point)
                is_pixel = load(mask + i, 1, 0)
                if int8_target:
                    words = pack_uint8(minimum(value, high) if is_unbounded else value)
                    words = clamp_bytes(words, low_bytes, high_bytes)
                    store(target + int8_offset + i, select_positive(is_pixel, words, fill), 0)
                else:
                    value = clamp(value, low, high)
                    store(target + float_offset + i, select_positive(is_pixel, value, fill), plane_bytes)
            sums += row_bytes if sum_kind == BYTE_SUMS else 4 * row_bytes
            affine += AFFINE_ROW_COUNT * 4 * WORD_BYTES

    return apply_epilogue


@kernel_factory
def compile_elementwise_kernel() -> Kernel:
    """Compile the kernel that calls `op.epilogue` on the source map itself, whose words have `op.depth` channels."""

    def apply_to_map(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        plane_bytes = op.source_plane_bytes
        row = op.row_start
        vector = op.vector_start
        sums = workspace + op.source + row // op.depth * plane_bytes + vector * VECTOR_BYTES
        row_count = op.row_stop - row
        call_kernel(
            op.epilogue, descriptor, workspace, sums, plane_bytes, row, row_count, vector, op.vector_stop - vector
        )

    return apply_to_map
