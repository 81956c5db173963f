"""Intrinsics for the inner loops of the convolutions.

`arithmetic` is FLOAT, INT8 or INT8_PAIRS. In int8, a word holds four channels, and each lane adds the dot product of
pixel bytes and signed weight bytes to an int32. Pixel bytes are unsigned, except on aarch64: see `neon`. INT8_PAIRS
takes two words in each step, and adds their products in 16 bits first, which is faster on a CPU with no dot-product
instruction. It is exact only for weights that `packing.find_overflowing_pairs` accepts.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core.cgutils import unpack_tuple

from layers.engine.codegen import neon
from layers.engine.codegen.intrinsics import I32, I64, call_llvm, emit_read_int, primitive
from layers.engine.codegen.registers import (
    F32_VECTOR,
    I8_VECTOR,
    I16_VECTOR,
    I32_VECTOR,
    build_block,
    create_constant,
    define_elementwise,
    emit_addresses,
    emit_broadcast_load,
    emit_deinterleave,
    emit_fma,
    emit_load,
    emit_shuffle,
)
from layers.engine.target import HAS_NEON, HAS_VNNI, LANES, VECTOR_BYTES, WORD_BYTES

FLOAT = 0
INT8 = 1
INT8_PAIRS = 2


def count_words_per_step(arithmetic: int) -> int:
    return 2 if arithmetic == INT8_PAIRS else 1


def _emit_int8_dot(builder: IRBuilder, sums: Value, pixels: Value, weights: Value) -> Value:
    """Add to each lane of `sums` the four products of `pixels` bytes and signed `weights` bytes."""
    sums = builder.bitcast(sums, I32_VECTOR)
    if HAS_NEON:
        return neon.emit_word_dot(builder, sums, pixels, weights)
    if HAS_VNNI:
        pixels = builder.bitcast(pixels, I32_VECTOR)
        weights = builder.bitcast(weights, I32_VECTOR)
        return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{8 * VECTOR_BYTES}", I32_VECTOR, sums, pixels, weights)

    # x86's byte multiply-add saturates at 16 bits, so even and odd bytes are widened first.
    weights = builder.bitcast(weights, I16_VECTOR)
    byte_shift = create_constant(I16_VECTOR, 8)
    even_pixels, odd_pixels = _emit_widened_bytes(builder, pixels)
    even_weights = builder.ashr(builder.shl(weights, byte_shift), byte_shift)
    odd_weights = builder.ashr(weights, byte_shift)
    even_sums = _emit_int16_dot(builder, even_pixels, even_weights)
    odd_sums = _emit_int16_dot(builder, odd_pixels, odd_weights)
    return builder.add(sums, builder.add(even_sums, odd_sums))


def _emit_int16_dot(builder: IRBuilder, x: Value, y: Value) -> Value:
    """Return the int32 sum of each two adjacent int16 products."""
    if LANES > 4:
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return call_llvm(builder, name, I32_VECTOR, x, y)
    wide_type = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(x, wide_type), builder.sext(y, wide_type))
    [even_products], [odd_products] = emit_deinterleave(builder, [products, products])
    return builder.add(even_products, odd_products)


def _emit_widened_bytes(builder: IRBuilder, register: Value) -> tuple[Value, Value]:
    """Return the even and the odd unsigned bytes of a register, as int16 lanes."""
    halves = builder.bitcast(register, I16_VECTOR)
    return builder.and_(halves, create_constant(I16_VECTOR, 255)), builder.lshr(halves, create_constant(I16_VECTOR, 8))


def _emit_products(
    builder: IRBuilder, arithmetic: Any, sums: Value, pixels: Sequence[Value], weights: Sequence[Value]
) -> Value:
    """Return `sums` plus the products of one step's pixel and weight registers."""
    if arithmetic.literal_value == FLOAT:
        return emit_fma(builder, pixels[0], weights[0], sums)
    if arithmetic.literal_value == INT8:
        return _emit_int8_dot(builder, sums, pixels[0], weights[0])
    if HAS_NEON:
        return neon.emit_paired_dot(builder, builder.bitcast(sums, I32_VECTOR), pixels, weights)
    name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    first, second = (
        call_llvm(builder, name, I16_VECTOR, builder.bitcast(x, I8_VECTOR), builder.bitcast(y, I8_VECTOR))
        for x, y in zip(pixels, weights, strict=True)
    )
    products = _emit_int16_dot(builder, builder.add(first, second), create_constant(I16_VECTOR, 1))
    return builder.add(builder.bitcast(sums, I32_VECTOR), products)


def _emit_step_addresses(builder: IRBuilder, start: Value, arithmetic: Any, stride_bytes: int) -> list[Value]:
    """Return an address for each word of one step."""
    return emit_addresses(builder, start, count_words_per_step(arithmetic.literal_value), I64(stride_bytes))


def _emit_taps(builder: IRBuilder, source: Value, offset_addresses: list[Value]) -> list[Value]:
    return [builder.add(source, emit_read_int(builder, address)) for address in offset_addresses]


def _emit_loads(builder: IRBuilder, addresses: list[Value], vector_index: int) -> list[Value]:
    return [emit_load(builder, builder.add(address, I64(vector_index * VECTOR_BYTES))) for address in addresses]


def _emit_broadcast_loads(builder: IRBuilder, addresses: list[Value], offset: Value, arithmetic: Any) -> list[Value]:
    emit_word = neon.emit_word_broadcast if HAS_NEON and arithmetic.literal_value != FLOAT else emit_broadcast_load
    return [emit_word(builder, builder.add(address, offset)) for address in addresses]


def _emit_row_weights(builder: IRBuilder, addresses: list[Value], arithmetic: Any) -> Iterator[Sequence[Value]]:
    """Yield for each of four rows a broadcast of its word at each address. A row is loaded only when it is needed."""
    if HAS_NEON:
        lane_type = F32_VECTOR if arithmetic.literal_value == FLOAT else I32_VECTOR
        yield from zip(*(neon.emit_lane_broadcasts(builder, address, lane_type) for address in addresses), strict=True)
    else:
        for row in range(4):
            yield _emit_broadcast_loads(builder, addresses, I64(row * WORD_BYTES), arithmetic)


@primitive
def accumulate_entries(sums: Any, source: Any, entries: Any, arithmetic: Any) -> Any:
    """Add to `sums` the vectors at `source + offset` times `weight`, for one step of (offset, weight) entries."""

    def emit(builder: IRBuilder, sums: Value, source: Value, entries: Value, _arithmetic: Value) -> Value:
        entry_addresses = _emit_step_addresses(builder, entries, arithmetic, 2 * WORD_BYTES)
        taps = _emit_taps(builder, source, entry_addresses)
        weights = _emit_broadcast_loads(builder, entry_addresses, I64(WORD_BYTES), arithmetic)
        results = [
            _emit_products(builder, arithmetic, accumulator, _emit_loads(builder, taps, index), weights)
            for index, accumulator in enumerate(unpack_tuple(builder, sums))
        ]
        return build_block(builder, results)

    return sums, emit


@primitive
def accumulate_pixel_tile(sums: Any, source: Any, offsets: Any, weights: Any, arithmetic: Any) -> Any:
    """Add one step to `sums[4 rows, vector]`. For each word, `offsets` has an int32 and `weights` has four words."""
    vector_count = sums.count // 4

    def emit(builder: IRBuilder, sums: Value, source: Value, offsets: Value, weights: Value, _: Value) -> Value:
        taps = _emit_taps(builder, source, _emit_step_addresses(builder, offsets, arithmetic, WORD_BYTES))
        pixel_vectors = [_emit_loads(builder, taps, index) for index in range(vector_count)]
        weight_addresses = _emit_step_addresses(builder, weights, arithmetic, 4 * WORD_BYTES)
        accumulators = iter(unpack_tuple(builder, sums))
        results = []
        for row_weights in _emit_row_weights(builder, weight_addresses, arithmetic):
            for pixels in pixel_vectors:
                results.append(_emit_products(builder, arithmetic, next(accumulators), pixels, row_weights))
        return build_block(builder, results)

    return sums, emit


@primitive
def accumulate_channel_tile(sums: Any, source: Any, offsets: Any, positions: Any, weights: Any, arithmetic: Any) -> Any:
    """Add one step to `sums[pixel, vector]`. A pixel's word is at `source + offset + position`."""
    vector_count = sums.count // len(positions)

    def emit(
        builder: IRBuilder, sums: Value, source: Value, offsets: Value, positions: Value, weights: Value, _: Value
    ) -> Value:
        taps = _emit_taps(builder, source, _emit_step_addresses(builder, offsets, arithmetic, WORD_BYTES))
        weight_addresses = _emit_step_addresses(builder, weights, arithmetic, vector_count * VECTOR_BYTES)
        weight_vectors = [_emit_loads(builder, weight_addresses, index) for index in range(vector_count)]
        accumulators = iter(unpack_tuple(builder, sums))
        results = []
        for position in unpack_tuple(builder, positions):
            pixels = _emit_broadcast_loads(builder, taps, position, arithmetic)
            for vector_weights in weight_vectors:
                # On aarch64 both operands are signed, and `sdot` takes a lane only of the second.
                operands = (vector_weights, pixels) if HAS_NEON else (pixels, vector_weights)
                results.append(_emit_products(builder, arithmetic, next(accumulators), *operands))
        return build_block(builder, results)

    return sums, emit


@primitive
def accumulate_depthwise_taps(sums: Any, source: Any, offsets: Any, weights: Any) -> Any:
    """Add two taps, a and b, of one int8 plane to `sums[4 channels, vector]`.

    `offsets` has two int32 values. `weights` has the int16 values (a0, b0, a1, b1, b2, a2, b3, a3), by channel, or on
    aarch64 the four words of `neon.emit_depthwise_dot`.
    """
    vector_count = sums.count // 4
    lane_count = I16_VECTOR.count
    alternating_lanes = [lane + lane % 2 * lane_count for lane in range(lane_count)]

    def emit_neon(builder: IRBuilder, sums: Value, source: Value, offsets: Value, weights: Value) -> Value:
        taps = _emit_taps(builder, source, emit_addresses(builder, offsets, 2, I64(WORD_BYTES)))
        channel_weights = neon.emit_lane_broadcasts(builder, weights, I32_VECTOR)
        results = unpack_tuple(builder, sums)
        for index in range(vector_count):
            a, b = _emit_loads(builder, taps, index)
            channel_sums = results[index::vector_count]
            results[index::vector_count] = neon.emit_depthwise_dot(builder, channel_sums, a, b, channel_weights)
        return build_block(builder, results)

    def emit(builder: IRBuilder, sums: Value, source: Value, offsets: Value, weights: Value) -> Value:
        tap_a, tap_b = _emit_taps(builder, source, emit_addresses(builder, offsets, 2, I64(WORD_BYTES)))
        # A load that is off by two bytes moves b's channels to the other half of each word.
        addresses = [tap_a, builder.sub(tap_b, I64(2)), builder.add(tap_b, I64(2))]
        weight_addresses = emit_addresses(builder, weights, 4, I64(WORD_BYTES))
        channel_weights = [
            builder.bitcast(emit_broadcast_load(builder, address), I16_VECTOR) for address in weight_addresses
        ]
        results = unpack_tuple(builder, sums)
        for index in range(vector_count):
            a, low_b, high_b = (builder.bitcast(words, I16_VECTOR) for words in _emit_loads(builder, addresses, index))
            channels = [
                channel
                for even, odd in ((a, low_b), (high_b, a))
                for channel in _emit_widened_bytes(builder, emit_shuffle(builder, even, odd, alternating_lanes))
            ]
            for row, (pixels, row_weights) in enumerate(zip(channels, channel_weights, strict=True)):
                accumulator = builder.bitcast(results[row * vector_count + index], I32_VECTOR)
                results[row * vector_count + index] = builder.add(
                    accumulator, _emit_int16_dot(builder, pixels, row_weights)
                )
        return build_block(builder, results)

    return sums, emit_neon if HAS_NEON else emit


@primitive
def multiply_add(sums: Any, pixels: Any, weights: Any, arithmetic: Any) -> Any:
    """Return `sums + pixels * weights`, in FLOAT or INT8."""

    def emit_register(builder: IRBuilder, sums: Value, pixels: Value, weights: Value) -> Value:
        return _emit_products(builder, arithmetic, sums, [pixels], [weights])

    return define_elementwise(emit_register, sums, pixels, weights)
