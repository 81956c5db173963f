"""The pieces of LLVM IR that are particular to aarch64.

NEON multiplies bytes only if both are signed or both are unsigned, and weights are signed. So on aarch64 an int8 map
stores each activation minus `target.ACTIVATION_OFFSET`, as a signed byte. The epilogue adds that offset times the sum
of the filter's weights to each int32 sum, which makes it equal to the sum of the unsigned activations' products.
"""

from collections.abc import Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from layers.cpu_features import FEATURE_LIST
from layers.engine.codegen.intrinsics import I8, I32, call_llvm, to_pointer
from layers.engine.codegen.registers import (
    F32_VECTOR,
    I8_VECTOR,
    I16_VECTOR,
    I32_VECTOR,
    create_constant,
    emit_broadcast_load,
    emit_load,
    emit_shuffle,
)
from layers.engine.target import HAS_DOT_PRODUCT, IS_AHEAD_OF_TIME, LANES, WORD_BYTES

_I8_HALF_VECTOR = ir.VectorType(I8, 8)
_I16_HALF_VECTOR = ir.VectorType(ir.IntType(16), 4)


def _call_neon(builder: IRBuilder, name: str, return_type: ir.Type, *arguments: Value) -> Value:
    return call_llvm(builder, f"llvm.aarch64.neon.{name}", return_type, *arguments)


def _emit_opaque(builder: IRBuilder, register: Value) -> Value:
    """Return `register` through an empty inline assembly, which hides from LLVM how it was computed."""
    function_type = ir.FunctionType(register.type, [register.type])
    return builder.call(ir.InlineAsm(function_type, "", "=w,0"), [register], attrs=("readnone", "nounwind"))


def _emit_sdot(builder: IRBuilder, sums: Value, x: Value, y: Value) -> Value:
    if not IS_AHEAD_OF_TIME:
        # Numba's target lacks dotprod unless LLVM knows the CPU's name. llvmlite's own `add` rejects this attribute.
        set.add(builder.function.attributes, f'"target-features"="{FEATURE_LIST}"')
    x, y = builder.bitcast(x, I8_VECTOR), builder.bitcast(y, I8_VECTOR)
    return _call_neon(builder, "sdot.v4i32.v16i8", I32_VECTOR, sums, x, y)


def _emit_add_adjacent(builder: IRBuilder, sums: Value, products: Value) -> Value:
    """Add each two adjacent int16 lanes of `products` to a lane of `sums`, which is one `sadalp`."""
    return builder.add(sums, _call_neon(builder, "saddlp.v4i32.v8i16", I32_VECTOR, products))


def _emit_half_word_dot(builder: IRBuilder, sums: Value, x: Value, y: Value, half: int) -> Value:
    """Add to each lane of `sums` the two byte products of the low (0) or the high (1) half of its words."""

    def emit_half(register: Value) -> Value:
        shifted = builder.lshr(builder.bitcast(register, I32_VECTOR), create_constant(I32_VECTOR, 16 * half))
        return builder.bitcast(builder.trunc(shifted, _I16_HALF_VECTOR), _I8_HALF_VECTOR)

    x, y = emit_half(x), emit_half(y)
    return _emit_add_adjacent(builder, sums, _call_neon(builder, "smull.v8i16", I16_VECTOR, x, y))


def emit_word_dot(builder: IRBuilder, sums: Value, pixels: Value, weights: Value) -> Value:
    """Add to each int32 lane of `sums` the four products of its signed bytes. This is exact for all weights."""
    if HAS_DOT_PRODUCT:
        return _emit_sdot(builder, sums, pixels, weights)
    for half in range(2):
        sums = _emit_half_word_dot(builder, sums, pixels, weights, half)
    return sums


def emit_paired_dot(builder: IRBuilder, sums: Value, pixels: Sequence[Value], weights: Sequence[Value]) -> Value:
    """Add the products of two words to each lane of `sums`. Four products share an int16, the same four as on x86."""
    partial_sums = []
    for lanes in (range(8), range(8, 16)):
        x0, x1, y0, y1 = (
            emit_shuffle(builder, register_bytes, register_bytes, lanes)
            for register_bytes in (builder.bitcast(register, I8_VECTOR) for register in (*pixels, *weights))
        )
        products = [_call_neon(builder, "smull.v8i16", I16_VECTOR, x, y) for x, y in ((x0, y0), (x1, y1))]
        partial_sums.append(builder.add(*products))
    return _emit_add_adjacent(builder, sums, _call_neon(builder, "addp.v8i16", I16_VECTOR, *partial_sums))


def emit_depthwise_dot(
    builder: IRBuilder, sums: Sequence[Value], a: Value, b: Value, weights: Sequence[Value]
) -> list[Value]:
    """Add the taps `a` and `b` of a plane to the sums of its four channels.

    A channel's weight word is (a, b, 0, 0) for channels 0 and 1, and (0, 0, a, b) for channels 2 and 3.
    """
    a, b = builder.bitcast(a, I8_VECTOR), builder.bitcast(b, I8_VECTOR)
    # These words are (a0, b0, a2, b2) and (a1, b1, a3, b3).
    interleaved = [
        emit_shuffle(builder, a, b, [index + tap for index in range(parity, 16, 2) for tap in (0, 16)])
        for parity in range(2)
    ]
    results = []
    for channel, (channel_sums, channel_weights) in enumerate(zip(sums, weights, strict=True)):
        half, parity = divmod(channel, 2)
        operands = builder.bitcast(channel_sums, I32_VECTOR), interleaved[parity], channel_weights
        results.append(
            _emit_sdot(builder, *operands) if HAS_DOT_PRODUCT else _emit_half_word_dot(builder, *operands, half)
        )
    return results


def emit_word_broadcast(builder: IRBuilder, address: Value) -> Value:
    """Return a broadcast of the int8 word at `address`, in the form from which LLVM selects the fewest instructions."""
    if not HAS_DOT_PRODUCT:
        # If LLVM knows that both halves are equal, it uses `ext` and `smull` in place of `smull2`.
        return _emit_opaque(builder, emit_broadcast_load(builder, address))
    # `sdot` reads a lane of what `ldr` loads. `ld1r` would need its address in one register.
    word = builder.insert_element(I32_VECTOR(ir.Undefined), builder.load(to_pointer(builder, address, I32)), I32(0))
    word = _emit_opaque(builder, word)
    return emit_shuffle(builder, word, word, [0] * LANES)


def emit_lane_broadcasts(builder: IRBuilder, address: Value, lane_type: ir.VectorType) -> list[Value]:
    """Return a broadcast of each of the four words at `address`. `fmla` and `sdot` read such a lane at no cost."""
    words = builder.bitcast(emit_load(builder, address), lane_type)
    return [emit_shuffle(builder, words, words, [lane] * LANES) for lane in range(LANES)]


def emit_saturating_pack(builder: IRBuilder, channels: Sequence[Value]) -> Value:
    """Return the bytes [channel, pixel] of four float registers, rounded half to even and saturated to [0, 255]."""

    def emit_narrow_pair(name: str, half_type: ir.VectorType, registers: Sequence[Value]) -> Value:
        low, high = (_call_neon(builder, name, half_type, register) for register in registers)
        return emit_shuffle(builder, low, high, range(2 * half_type.count))

    integers = [_call_neon(builder, "fcvtnu.v4i32.v4f32", I32_VECTOR, channel) for channel in channels]
    halves = [emit_narrow_pair("uqxtn.v4i16", _I16_HALF_VECTOR, pair) for pair in (integers[:2], integers[2:])]
    return emit_narrow_pair("uqxtn.v8i8", _I8_HALF_VECTOR, halves)


def emit_permute(builder: IRBuilder, register: Value, lanes: Value) -> Value:
    """Return the words of `register` that the int32 `lanes` select, by a table lookup of their bytes."""
    first_bytes = builder.mul(lanes, create_constant(I32_VECTOR, WORD_BYTES * 0x01010101))
    byte_indices = builder.add(first_bytes, create_constant(I32_VECTOR, 0x03020100))
    operands = builder.bitcast(register, I8_VECTOR), builder.bitcast(byte_indices, I8_VECTOR)
    return builder.bitcast(_call_neon(builder, "tbl1.v16i8", I8_VECTOR, *operands), F32_VECTOR)
