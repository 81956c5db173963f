"""Intrinsics that convert between four registers of floats, one for each channel, and one register of int8 words."""

from functools import reduce
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core.cgutils import unpack_tuple

from layers.engine.codegen import neon
from layers.engine.codegen.intrinsics import I32, call_llvm, primitive
from layers.engine.codegen.registers import (
    F32_VECTOR,
    I8_VECTOR,
    I16_VECTOR,
    I32_VECTOR,
    RegisterBlock,
    build_block,
    create_constant,
    define_elementwise,
    emit_bound,
    emit_compare_activations,
    emit_shuffle,
)
from layers.engine.target import ACTIVATION_OFFSET, HAS_NEON, LANES, VECTOR_BYTES


def _emit_toggle_offset(builder: IRBuilder, words: Value) -> Value:
    """Convert unsigned activations to the bytes that a map stores, or back."""
    if not ACTIVATION_OFFSET:
        return words
    return builder.xor(builder.bitcast(words, I8_VECTOR), create_constant(I8_VECTOR, ACTIVATION_OFFSET))


def _emit_x86_pack(builder: IRBuilder, channels: list[Value]) -> Value:
    if LANES == 16:
        options = I32_VECTOR(None), ir.IntType(16)(-1), I32(4)  # no mask, and the current rounding mode
        integers = [call_llvm(builder, "llvm.x86.avx512.mask.cvtps2dq.512", I32_VECTOR, x, *options) for x in channels]
    else:
        integers = [call_llvm(builder, "llvm.x86.avx.cvt.ps2dq.256", I32_VECTOR, x) for x in channels]
    name = "llvm.x86.avx512.{}.512" if LANES == 16 else "llvm.x86.avx2.{}"
    halves = [call_llvm(builder, name.format("packssdw"), I16_VECTOR, *pair) for pair in (integers[:2], integers[2:])]
    return call_llvm(builder, name.format("packuswb"), I8_VECTOR, *halves)


def _emit_saturating_pack(builder: IRBuilder, channels: list[Value]) -> Value:
    """Pack four float registers with the CPU's instructions, which round half to even and saturate to [0, 255]."""
    packed = neon.emit_saturating_pack(builder, channels) if HAS_NEON else _emit_x86_pack(builder, channels)
    # Each 16 bytes are now [channel, pixel].
    transposed = [
        start + 4 * channel + pixel
        for start in range(0, VECTOR_BYTES, 16)
        for pixel in range(4)
        for channel in range(4)
    ]
    return emit_shuffle(builder, packed, packed, transposed)


def _emit_portable_pack(builder: IRBuilder, channels: list[Value]) -> Value:
    low, high = create_constant(F32_VECTOR, 0.0), create_constant(F32_VECTOR, 255.0)
    clamped = [emit_bound(builder, emit_bound(builder, channel, "<", low), ">", high) for channel in channels]
    # Adding 2**23 leaves the rounded integer in the low byte, and the shifts drop the exponent.
    rounding_bias = create_constant(F32_VECTOR, 2.0**23)
    rounded = [builder.bitcast(builder.fadd(channel, rounding_bias), I32_VECTOR) for channel in clamped]
    high_bytes = [builder.shl(rounded[i], create_constant(I32_VECTOR, 8 * i)) for i in range(1, 4)]
    return reduce(builder.or_, high_bytes, builder.and_(rounded[0], create_constant(I32_VECTOR, 255)))


@primitive
def pack_uint8(channels: Any) -> Any:
    """Round four registers of floats below 2**31 half to even, and saturate them to the bytes of one register."""
    emit_pack = _emit_saturating_pack if LANES > 4 or HAS_NEON else _emit_portable_pack

    def emit(builder: IRBuilder, block: Value) -> Value:
        return build_block(builder, [_emit_toggle_offset(builder, emit_pack(builder, unpack_tuple(builder, block)))])

    return RegisterBlock(1), emit


@primitive
def unpack_uint8(words: Any) -> Any:
    """Return the four bytes of each word of one register as four registers of floats."""

    def emit(builder: IRBuilder, words: Value) -> Value:
        register = builder.bitcast(_emit_toggle_offset(builder, builder.extract_value(words, 0)), I32_VECTOR)
        byte_mask = create_constant(I32_VECTOR, 255)
        channels = [
            builder.and_(builder.lshr(register, create_constant(I32_VECTOR, 8 * i)), byte_mask) for i in range(4)
        ]
        return build_block(builder, [builder.sitofp(channel, F32_VECTOR) for channel in channels])

    return RegisterBlock(4), emit


@primitive
def clamp_bytes(words: Any, low: Any, high: Any) -> Any:
    """Limit each activation byte to the corresponding bytes of `low` and `high`."""

    def emit_register(builder: IRBuilder, *registers: Value) -> Value:
        x, low, high = (builder.bitcast(register, I8_VECTOR) for register in registers)
        x = builder.select(emit_compare_activations(builder, "<", x, low), low, x)
        return builder.select(emit_compare_activations(builder, ">", x, high), high, x)

    return define_elementwise(emit_register, words, low, high)


@primitive
def merge_bytes(block: Any) -> Any:
    """Return one register in which byte `i` of each word is from register `i` of four."""

    def emit(builder: IRBuilder, block: Value) -> Value:
        parts = [
            builder.and_(builder.bitcast(register, I32_VECTOR), create_constant(I32_VECTOR, 255 << 8 * i))
            for i, register in enumerate(unpack_tuple(builder, block))
        ]
        return build_block(builder, [reduce(builder.or_, parts)])

    return RegisterBlock(1), emit
