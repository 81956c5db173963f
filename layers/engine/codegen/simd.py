"""General vector intrinsics on register blocks: loads, stores, arithmetic and rearrangements."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numba as nb
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core.cgutils import alloca_once, unpack_tuple

from layers.engine.codegen import neon
from layers.engine.codegen.intrinsics import I32, I64, call_llvm, emit_read_int, primitive, to_pointer
from layers.engine.codegen.registers import (
    F32,
    F32_VECTOR,
    I8_VECTOR,
    I32_VECTOR,
    RegisterBlock,
    build_block,
    define_elementwise,
    emit_addresses,
    emit_bound,
    emit_broadcast_load,
    emit_compare_activations,
    emit_deinterleave,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
)
from layers.engine.target import HAS_NEON, LANES, VECTOR_BYTES, WORD_BYTES

_LOG2_LANES = LANES.bit_length() - 1


def _emit_prefix_mask(builder: IRBuilder, lane_count: Value) -> Value:
    return builder.icmp_signed("<", I32_VECTOR(list(range(LANES))), emit_splat(builder, builder.trunc(lane_count, I32)))


def _emit_is_positive(builder: IRBuilder, register: Value) -> Value:
    # An integer comparison is valid for both floats and int32 masks.
    return builder.icmp_signed(">", builder.bitcast(register, I32_VECTOR), I32_VECTOR(None))


def _emit_bitmask(builder: IRBuilder, mask: Value) -> Value:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), I64)


def _emit_add(builder: IRBuilder, int8: Any, x: Value, y: Value) -> Value:
    if int8.literal_value:
        return builder.bitcast(builder.add(builder.bitcast(x, I32_VECTOR), builder.bitcast(y, I32_VECTOR)), F32_VECTOR)
    return builder.fadd(x, y)


def _emit_maximum(builder: IRBuilder, int8: Any, x: Value, y: Value) -> Value:
    if int8.literal_value:
        x = builder.bitcast(x, I8_VECTOR)
        y = builder.bitcast(y, I8_VECTOR)
        return builder.bitcast(builder.select(emit_compare_activations(builder, ">", x, y), x, y), F32_VECTOR)
    if HAS_NEON:
        return emit_bound(builder, x, "<", y)
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@primitive
def zeros(count: Any) -> Any:
    def emit(builder: IRBuilder, _count: Value) -> Value:
        return build_block(builder, [F32_VECTOR(None)] * count.literal_value)

    return RegisterBlock(count.literal_value), emit


@primitive
def splat(scalar: Any) -> Any:
    """Return one register with a 32-bit scalar in every lane."""
    return RegisterBlock(1), lambda builder, scalar: build_block(builder, [emit_splat(builder, scalar)])


@primitive
def broadcast_load(address: Any, count: Any, stride_bytes: Any) -> Any:
    """Return a register for each of `count` words that are `stride_bytes` apart, with that word in every lane."""

    def emit(builder: IRBuilder, start: Value, _count: Value, stride_bytes: Value) -> Value:
        addresses = emit_addresses(builder, start, count.literal_value, stride_bytes)
        return build_block(builder, [emit_broadcast_load(builder, address) for address in addresses])

    return RegisterBlock(count.literal_value), emit


@primitive
def load(address: Any, count: Any, stride_bytes: Any) -> Any:
    """Load `count` vectors that are `stride_bytes` apart."""

    def emit(builder: IRBuilder, start: Value, _count: Value, stride_bytes: Value) -> Value:
        addresses = emit_addresses(builder, start, count.literal_value, stride_bytes)
        return build_block(builder, [emit_load(builder, address) for address in addresses])

    return RegisterBlock(count.literal_value), emit


@primitive
def indexed_load(address: Any, offsets: Any) -> Any:
    """Load a vector from `address + offset` for each byte offset in the tuple `offsets`."""

    def emit(builder: IRBuilder, address: Value, offsets: Value) -> Value:
        registers = [emit_load(builder, builder.add(address, offset)) for offset in unpack_tuple(builder, offsets)]
        return build_block(builder, registers)

    return RegisterBlock(len(offsets)), emit


@primitive
def store(address: Any, block: Any, stride_bytes: Any) -> Any:
    """Store the registers of `block`, `stride_bytes` apart."""

    def emit(builder: IRBuilder, start: Value, block: Value, stride_bytes: Value) -> None:
        registers = unpack_tuple(builder, block)
        addresses = emit_addresses(builder, start, len(registers), stride_bytes)
        for register, address in zip(registers, addresses, strict=True):
            emit_store(builder, address, register)

    return nb.void, emit


@primitive
def store_rows(address: Any, block: Any, row_bytes: Any) -> Any:
    """Store `block[4 rows, vector]`, with the rows `row_bytes` apart."""
    vector_count = block.count // 4

    def emit(builder: IRBuilder, start: Value, block: Value, row_bytes: Value) -> None:
        registers = iter(unpack_tuple(builder, block))
        for row in emit_addresses(builder, start, 4, row_bytes):
            for address in emit_addresses(builder, row, vector_count, I64(VECTOR_BYTES)):
                emit_store(builder, address, next(registers))

    return nb.void, emit


@primitive
def gather(address: Any, indices: Any, is_local: Any) -> Any:
    """Return one register of the words of `address` that LANES int32 values at `indices` select.

    With `is_local`, all indices are in [0, LANES), and the whole vector at `address` may be read.
    """

    def emit(builder: IRBuilder, address: Value, indices: Value, _is_local: Value) -> Value:
        if is_local.literal_value and HAS_NEON:
            lanes = builder.bitcast(emit_load(builder, indices), I32_VECTOR)
            return build_block(builder, [neon.emit_permute(builder, emit_load(builder, address), lanes)])
        if is_local.literal_value and LANES > 4:
            name = "llvm.x86.avx512.permvar.sf.512" if LANES == 16 else "llvm.x86.avx2.permps"
            lanes = builder.bitcast(emit_load(builder, indices), I32_VECTOR)
            return build_block(builder, [call_llvm(builder, name, F32_VECTOR, emit_load(builder, address), lanes)])
        result = F32_VECTOR(ir.Undefined)
        for lane, index_address in enumerate(emit_addresses(builder, indices, LANES, I64(WORD_BYTES))):
            pointer = builder.gep(to_pointer(builder, address, F32), [emit_read_int(builder, index_address)])
            result = builder.insert_element(result, builder.load(pointer), I32(lane))
        return build_block(builder, [result])

    return RegisterBlock(1), emit


@primitive
def masked_load(address: Any, lane_count: Any) -> Any:
    """Load `lane_count` words into one register, and zero its other lanes. No memory after those words is read."""

    def emit_partial_load(builder: IRBuilder, address: Value, lane_count: Value) -> Value:
        pointer = to_pointer(builder, address, F32_VECTOR)
        arguments = pointer, I32(WORD_BYTES), _emit_prefix_mask(builder, lane_count), F32_VECTOR(None)
        return call_llvm(builder, f"llvm.masked.load.v{LANES}f32.p0", F32_VECTOR, *arguments)

    def emit(builder: IRBuilder, address: Value, lane_count: Value) -> Value:
        if not HAS_NEON:
            return build_block(builder, [emit_partial_load(builder, address, lane_count)])
        # NEON has no masked load, so LLVM branches on each lane.
        result = alloca_once(builder, F32_VECTOR)
        with builder.if_else(builder.icmp_signed(">=", lane_count, I64(LANES))) as (full_vector, partial_vector):
            with full_vector:
                builder.store(emit_load(builder, address), result)
            with partial_vector:
                builder.store(emit_partial_load(builder, address, lane_count), result)
        return build_block(builder, [builder.load(result)])

    return RegisterBlock(1), emit


@primitive
def masked_store(address: Any, block: Any, lane_count: Any) -> Any:
    """Store the first `lane_count` lanes of one register."""

    def emit(builder: IRBuilder, address: Value, block: Value, lane_count: Value) -> None:
        register = builder.extract_value(block, 0)
        pointer = to_pointer(builder, address, F32_VECTOR)
        with builder.if_else(builder.icmp_signed(">=", lane_count, I64(LANES))) as (full_vector, partial_vector):
            with full_vector:
                builder.store(register, pointer, align=WORD_BYTES)
            with partial_vector:
                arguments = register, pointer, I32(WORD_BYTES), _emit_prefix_mask(builder, lane_count)
                call_llvm(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)

    return nb.void, emit


@primitive
def concatenate(*blocks: Any) -> Any:
    def emit(builder: IRBuilder, *blocks: Value) -> Value:
        return build_block(builder, [register for block in blocks for register in unpack_tuple(builder, block)])

    return RegisterBlock(sum(block.count for block in blocks)), emit


@primitive
def multiply_add_weights(sums: Any, pixels: Any, address: Any) -> Any:
    """Return `sums[r, v] + pixels[v] * weights[r]`, where `weights` are the consecutive words at `address`."""
    row_count = sums.count // pixels.count

    def emit(builder: IRBuilder, sums: Value, pixels: Value, address: Value) -> Value:
        accumulators = iter(unpack_tuple(builder, sums))
        results = []
        for weight_address in emit_addresses(builder, address, row_count, I64(WORD_BYTES)):
            weight = emit_broadcast_load(builder, weight_address)
            for pixel_vector in unpack_tuple(builder, pixels):
                results.append(emit_fma(builder, pixel_vector, weight, next(accumulators)))
        return build_block(builder, results)

    return sums, emit


@primitive
def subtract(x: Any, y: Any) -> Any:
    return define_elementwise(IRBuilder.fsub, x, y)


@primitive
def multiply(x: Any, y: Any) -> Any:
    return define_elementwise(IRBuilder.fmul, x, y)


@primitive
def divide(x: Any, y: Any) -> Any:
    return define_elementwise(IRBuilder.fdiv, x, y)


@primitive
def sqrt(x: Any) -> Any:
    return define_elementwise(lambda builder, x: call_llvm(builder, f"llvm.sqrt.v{LANES}f32", F32_VECTOR, x), x)


@primitive
def minimum(x: Any, bound: Any) -> Any:
    """Return the minimum of each float. NaN in `x` is preserved."""
    return define_elementwise(lambda builder, x, bound: emit_bound(builder, x, ">", bound), x, bound)


@primitive
def add(x: Any, y: Any, int8: Any) -> Any:
    """Add floats or, with `int8`, int32 sums."""
    return define_elementwise(lambda builder, *registers: _emit_add(builder, int8, *registers), x, y)


@primitive
def maximum(x: Any, y: Any, int8: Any) -> Any:
    """Return the maximum of each float or, with `int8`, of each activation byte."""
    return define_elementwise(lambda builder, *registers: _emit_maximum(builder, int8, *registers), x, y)


@primitive
def fma(x: Any, y: Any, addend: Any) -> Any:
    return define_elementwise(emit_fma, x, y, addend)


@primitive
def clamp(x: Any, low: Any, high: Any) -> Any:
    """Limit `x` to [low, high]. NaN is preserved, as in PyTorch."""

    def emit_register(builder: IRBuilder, x: Value, low: Value, high: Value) -> Value:
        return emit_bound(builder, emit_bound(builder, x, "<", low), ">", high)

    return define_elementwise(emit_register, x, low, high)


@primitive
def select_positive(condition: Any, x: Any, y: Any) -> Any:
    """Return `x` in the lanes where `condition` is positive, and `y` in the others."""

    def emit_register(builder: IRBuilder, condition: Value, x: Value, y: Value) -> Value:
        return builder.select(_emit_is_positive(builder, condition), x, y)

    return define_elementwise(emit_register, condition, x, y)


@primitive
def find_positive_lanes(block: Any) -> Any:
    """Return a bitmask of the positive lanes of one register."""

    def emit(builder: IRBuilder, block: Value) -> Value:
        return _emit_bitmask(builder, _emit_is_positive(builder, builder.extract_value(block, 0)))

    return nb.int64, emit


@primitive
def compress_store(address: Any, block: Any, condition: Any) -> Any:
    """Store contiguously the lanes of one register where `condition` is positive, and return their count.

    A full vector is written; the words after those lanes are undefined.
    """

    def emit(builder: IRBuilder, address: Value, block: Value, condition: Value) -> Value:
        mask = _emit_is_positive(builder, builder.extract_value(condition, 0))
        arguments = builder.extract_value(block, 0), mask, F32_VECTOR(ir.Undefined)
        compressed = call_llvm(builder, f"llvm.experimental.vector.compress.v{LANES}f32", F32_VECTOR, *arguments)
        emit_store(builder, address, compressed)
        return builder.ctpop(_emit_bitmask(builder, mask))

    return nb.int64, emit


@primitive
def expand_copy(target: Any, source: Any, condition: Any) -> Any:
    """Invert `compress_store`, with zeros in the other lanes, and return the number of words read from `source`."""

    def emit(builder: IRBuilder, target: Value, source: Value, condition: Value) -> Value:
        mask = _emit_is_positive(builder, builder.extract_value(condition, 0))
        arguments = to_pointer(builder, source, F32), mask, F32_VECTOR(None)
        expanded = call_llvm(builder, f"llvm.masked.expandload.v{LANES}f32", F32_VECTOR, *arguments)
        emit_store(builder, target, expanded)
        return builder.ctpop(_emit_bitmask(builder, mask))

    return nb.int64, emit


@primitive
def to_float(sums: Any) -> Any:
    """Convert int32 lanes to floats."""

    def emit_register(builder: IRBuilder, register: Value) -> Value:
        return builder.sitofp(builder.bitcast(register, I32_VECTOR), F32_VECTOR)

    return define_elementwise(emit_register, sums)


@primitive
def transpose(block: Any) -> Any:
    """Transpose a block of LANES registers."""

    def emit(builder: IRBuilder, block: Value) -> Value:
        registers = unpack_tuple(builder, block)
        for _ in range(_LOG2_LANES):
            even, odd = emit_deinterleave(builder, registers)
            registers = even + odd
        return build_block(builder, registers)

    return block, emit


@primitive
def reduce_sum(block: Any, int8: Any) -> Any:
    """Return one register whose lane `i` is the sum of register `i`. The block's size is a power of two up to LANES."""

    def emit(builder: IRBuilder, block: Value, _int8: Value) -> Value:
        registers = unpack_tuple(builder, block)
        for _ in range(_LOG2_LANES):
            if len(registers) == 1:
                registers = registers * 2
            even, odd = emit_deinterleave(builder, registers)
            registers = [_emit_add(builder, int8, x, y) for x, y in zip(even, odd, strict=True)]
        return build_block(builder, registers)

    return RegisterBlock(1), emit


@primitive
def window_max(block: Any, width: Any, stride: Any, int8: Any) -> Any:
    """Return one register whose lane `i` is the maximum of the `width` words of `block` from word `i * stride`."""

    def emit_tap(builder: IRBuilder, registers: Sequence[Value], tap: int) -> Value:
        word_locations = [divmod(lane * stride.literal_value + tap, LANES) for lane in range(LANES)]
        result = F32_VECTOR(ir.Undefined)
        for register_index, register in enumerate(registers):
            lane_indices = [
                LANES + source_lane if source_index == register_index else lane
                for lane, (source_index, source_lane) in enumerate(word_locations)
            ]
            result = emit_shuffle(builder, result, register, lane_indices)
        return result

    def emit(builder: IRBuilder, block: Value, *_constants: Value) -> Value:
        registers = unpack_tuple(builder, block)
        taps = [emit_tap(builder, registers, tap) for tap in range(width.literal_value)]
        return build_block(builder, [reduce(lambda x, y: _emit_maximum(builder, int8, x, y), taps)])

    return RegisterBlock(1), emit
