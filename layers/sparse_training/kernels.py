"""The kernels of a sparse convolution's three products, and the conversions to and from their layout.

Memory layout: a packed map is [chunk, pixel, channel, image]. A chunk is as many images as fill `count_vectors`
vectors, and a line is one channel of one pixel of a chunk. `pitch` is the bytes from one pixel to the next. Channels
are padded with zeros to a multiple of LANES, and so are the images of the last chunk.

A `BlockIndex` lists entries by group and tap, and each entry has `block_size` consecutive `values`. A kernel keeps a
group's channels of the fixed map in registers, and each entry addresses one line of the indexed map.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba as nb
from llvmlite import ir
from numba.core.cgutils import unpack_tuple

from layers.engine.codegen import simd
from layers.engine.codegen.intrinsics import I32, primitive, read_int, read_ints, to_pointer, write_int
from layers.engine.codegen.jit import Kernel, kernel_factory
from layers.engine.target import LANES, VECTOR_BYTES, WORD_BYTES

BLOCK_SIZE = 4
SUM_COUNT = 4
"""The weight gradient is accumulated this many words at a time, so its buffer needs that many spare words."""


def count_vectors(block_size: int) -> int:
    """Return the vectors in a line. A chunk has at most 32 images."""
    return 2 if block_size == BLOCK_SIZE else min(4, 32 // LANES)


def _python_kernel(define_kernel: Callable[[int], Kernel]) -> Callable[[int], Kernel]:
    """Wrap a function that defines a kernel for a block size, so that it returns a callable which releases the GIL."""
    get_address = kernel_factory(define_kernel)

    @functools.cache
    def get_kernel(block_size: int) -> Kernel:
        argument_types = [ctypes.c_int64] * define_kernel(block_size).__code__.co_argcount
        return ctypes.CFUNCTYPE(None, *argument_types)(get_address(block_size))

    return get_kernel


@primitive
def _accumulate_sums(address: Any, block: Any, count: Any) -> Any:
    """Add the sum of register `i` of four to word `i` at `address`, for each `i < count`. It stores four words."""

    def emit(builder: ir.IRBuilder, address: ir.Value, block: ir.Value, count: ir.Value) -> None:
        def shuffle(first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
            return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))

        def add_adjacent(first: ir.Value, second: ir.Value) -> ir.Value:
            # Unlike those of `reduce_sum`, these shuffles stay within 128 bits, which halves their cost.
            even = [start + lane for start in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
            return builder.fadd(shuffle(first, second, even), shuffle(first, second, [lane + 1 for lane in even]))

        registers = unpack_tuple(builder, block)
        partial_sums = add_adjacent(add_adjacent(*registers[:2]), add_adjacent(*registers[2:]))
        parts = [shuffle(partial_sums, partial_sums, list(range(start, start + 4))) for start in range(0, LANES, 4)]
        sums = functools.reduce(builder.fadd, parts)
        count_type = ir.VectorType(I32, SUM_COUNT)
        counts = builder.insert_element(count_type(None), builder.trunc(count, I32), I32(0))
        is_used = builder.icmp_signed("<", count_type([0, 1, 2, 3]), shuffle(counts, counts, [0] * SUM_COUNT))
        pointer = to_pointer(builder, address, sums.type)
        total = builder.fadd(builder.load(pointer, align=WORD_BYTES), builder.select(is_used, sums, sums.type(None)))
        builder.store(total, pointer, align=WORD_BYTES)

    return nb.void, emit


@_python_kernel
def get_pack_kernel(block_size: int) -> Kernel:
    vector_count = count_vectors(block_size)
    line_bytes = vector_count * VECTOR_BYTES

    def pack(
        array: int, image_count: int, pixel_count: int, channel_count: int, packed: int, pitch: int, sums: int
    ) -> None:
        """Pack an array [image, pixel, channel]. Unless `sums` is 0, add each channel to its vector there."""
        image_bytes = pixel_count * channel_count * WORD_BYTES
        for chunk_start in range(0, image_count, vector_count * LANES):
            for pixel in range(pixel_count):
                for vector in range(vector_count):
                    image = chunk_start + vector * LANES
                    for channel in range(0, channel_count, LANES):
                        source = array + image * image_bytes + (pixel * channel_count + channel) * WORD_BYTES
                        target = packed + channel * line_bytes + vector * VECTOR_BYTES
                        if image + LANES <= image_count and channel + LANES <= channel_count:
                            tile = simd.transpose(simd.load(source, LANES, image_bytes))
                            simd.store(target, tile, line_bytes)
                        else:
                            simd.store(target, simd.zeros(LANES), line_bytes)
                            for lane in range(min(LANES, image_count - image)):
                                for row in range(min(LANES, channel_count - channel)):
                                    word = read_int(source + lane * image_bytes + row * WORD_BYTES)
                                    write_int(target + row * line_bytes + lane * WORD_BYTES, word)
                            tile = simd.load(target, LANES, line_bytes)
                        if sums:
                            address = sums + channel * VECTOR_BYTES
                            total = simd.add(simd.load(address, LANES, VECTOR_BYTES), tile, False)
                            simd.store(address, total, VECTOR_BYTES)
                packed += pitch

    return pack


@_python_kernel
def get_unpack_kernel(block_size: int) -> Kernel:
    vector_count = count_vectors(block_size)
    line_bytes = vector_count * VECTOR_BYTES

    def unpack(array: int, image_count: int, pixel_count: int, channel_count: int, packed: int, pitch: int) -> None:
        image_bytes = pixel_count * channel_count * WORD_BYTES
        for chunk_start in range(0, image_count, vector_count * LANES):
            for pixel in range(pixel_count):
                for vector in range(vector_count):
                    image = chunk_start + vector * LANES
                    for channel in range(0, channel_count, LANES):
                        source = packed + channel * line_bytes + vector * VECTOR_BYTES
                        target = array + image * image_bytes + (pixel * channel_count + channel) * WORD_BYTES
                        if image + LANES <= image_count and channel + LANES <= channel_count:
                            simd.store(target, simd.transpose(simd.load(source, LANES, line_bytes)), image_bytes)
                        else:
                            for lane in range(min(LANES, image_count - image)):
                                for row in range(min(LANES, channel_count - channel)):
                                    word = read_int(source + row * line_bytes + lane * WORD_BYTES)
                                    write_int(target + lane * image_bytes + row * WORD_BYTES, word)
                packed += pitch

    return unpack


@_python_kernel
def get_gather_kernel(block_size: int) -> Kernel:
    vector_count = count_vectors(block_size)
    register_count = block_size * vector_count
    entry_bytes = block_size * WORD_BYTES

    def gather(
        fixed: int,
        indexed: int,
        runs: int,
        run_count: int,
        starts: int,
        group_count: int,
        tap_count: int,
        offsets: int,
        values: int,
    ) -> None:
        """Add to each group of the fixed map its entries' values times their lines of the indexed map."""
        for run in range(run_count):
            fixed_offset, indexed_offset, tap_start, tap_stop = read_ints(runs + run * 4 * WORD_BYTES, 4)
            source = indexed + indexed_offset
            for group in range(group_count):
                entry = read_int(starts + (group * tap_count + tap_start) * WORD_BYTES)
                stop = read_int(starts + (group * tap_count + tap_stop) * WORD_BYTES)
                target = fixed + fixed_offset + group * register_count * VECTOR_BYTES
                sums = simd.load(target, register_count, VECTOR_BYTES)
                if block_size == 1:  # a second set of accumulators hides the latency of the multiply-add
                    odd_sums = simd.zeros(register_count)
                    while entry + 1 < stop:
                        even_offset, odd_offset = read_ints(offsets + entry * WORD_BYTES, 2)
                        line = simd.load(source + even_offset, vector_count, VECTOR_BYTES)
                        sums = simd.multiply_add_weights(sums, line, values + entry * entry_bytes)
                        line = simd.load(source + odd_offset, vector_count, VECTOR_BYTES)
                        odd_sums = simd.multiply_add_weights(odd_sums, line, values + (entry + 1) * entry_bytes)
                        entry += 2
                    sums = simd.add(sums, odd_sums, False)
                while entry < stop:
                    line = simd.load(source + read_int(offsets + entry * WORD_BYTES), vector_count, VECTOR_BYTES)
                    sums = simd.multiply_add_weights(sums, line, values + entry * entry_bytes)
                    entry += 1
                    if block_size == 1:  # at most one entry was left; without this, LLVM unrolls the loop
                        break
                simd.store(target, sums, VECTOR_BYTES)

    return gather


@_python_kernel
def get_scatter_kernel(block_size: int) -> Kernel:
    vector_count = count_vectors(block_size)
    line_bytes = vector_count * VECTOR_BYTES

    def scatter(
        fixed: int,
        indexed: int,
        runs: int,
        run_count: int,
        starts: int,
        group_count: int,
        tap_count: int,
        offsets: int,
        values: int,
    ) -> None:
        """Add to each entry's line of the indexed map its four values times the group's lines of the fixed map."""
        for run in range(run_count):
            fixed_offset, indexed_offset, tap_start, tap_stop = read_ints(runs + run * 4 * WORD_BYTES, 4)
            for group in range(group_count):
                start = read_int(starts + (group * tap_count + tap_start) * WORD_BYTES)
                stop = read_int(starts + (group * tap_count + tap_stop) * WORD_BYTES)
                source = fixed + fixed_offset + group * BLOCK_SIZE * line_bytes
                line0 = simd.load(source, vector_count, VECTOR_BYTES)
                line1 = simd.load(source + line_bytes, vector_count, VECTOR_BYTES)
                line2 = simd.load(source + 2 * line_bytes, vector_count, VECTOR_BYTES)
                line3 = simd.load(source + 3 * line_bytes, vector_count, VECTOR_BYTES)
                for entry in range(start, stop):
                    target = indexed + indexed_offset + read_int(offsets + entry * WORD_BYTES)
                    weights = values + entry * BLOCK_SIZE * WORD_BYTES
                    sums = simd.load(target, vector_count, VECTOR_BYTES)
                    sums = simd.multiply_add_weights(sums, line0, weights)
                    sums = simd.multiply_add_weights(sums, line1, weights + WORD_BYTES)
                    sums = simd.multiply_add_weights(sums, line2, weights + 2 * WORD_BYTES)
                    sums = simd.multiply_add_weights(sums, line3, weights + 3 * WORD_BYTES)
                    simd.store(target, sums, VECTOR_BYTES)

    return scatter


@_python_kernel
def get_correlate_kernel(block_size: int) -> Kernel:
    vector_count = count_vectors(block_size)
    line_bytes = vector_count * VECTOR_BYTES
    entries_per_pass = 2 if block_size == BLOCK_SIZE else SUM_COUNT

    def correlate(
        fixed: int,
        indexed: int,
        pairs: int,
        pair_starts: int,
        tile_count: int,
        starts: int,
        group_count: int,
        tap_count: int,
        channels: int,
        values: int,
    ) -> None:
        """Add to each entry's values the products of its lines of the two maps, summed over its tap's pixel pairs."""
        for tile in range(tile_count):
            for group in range(group_count):
                group_address = fixed + group * block_size * line_bytes
                for tap in range(tap_count):
                    pair_start, pair_stop = read_ints(pair_starts + (tile * tap_count + tap) * WORD_BYTES, 2)
                    if pair_start == pair_stop:
                        continue
                    entry, stop = read_ints(starts + (group * tap_count + tap) * WORD_BYTES, 2)
                    while entry < stop:
                        # The last pass repeats the last entry, and discards those sums.
                        lines = (
                            indexed + read_int(channels + entry * WORD_BYTES) * line_bytes,
                            indexed + read_int(channels + min(entry + 1, stop - 1) * WORD_BYTES) * line_bytes,
                            indexed + read_int(channels + min(entry + 2, stop - 1) * WORD_BYTES) * line_bytes,
                            indexed + read_int(channels + min(entry + 3, stop - 1) * WORD_BYTES) * line_bytes,
                        )
                        sums = simd.zeros(SUM_COUNT)
                        odd_sums = simd.zeros(SUM_COUNT)
                        for pair in range(pair_start, pair_stop):
                            fixed_offset, indexed_offset = read_ints(pairs + pair * 2 * WORD_BYTES, 2)
                            source = group_address + fixed_offset
                            for vector in range(0, line_bytes, 2 * VECTOR_BYTES):
                                even = simd.load(source + vector, block_size, line_bytes)
                                odd = simd.load(source + vector + VECTOR_BYTES, block_size, line_bytes)
                                offset = indexed_offset + vector
                                if block_size == 1:
                                    sums = simd.fma(even, simd.indexed_load(offset, lines), sums)
                                    odd_sums = simd.fma(odd, simd.indexed_load(offset + VECTOR_BYTES, lines), odd_sums)
                                else:  # `odd_sums` are those of the second entry
                                    sums = simd.fma(even, simd.load(lines[0] + offset, 1, 0), sums)
                                    odd_sums = simd.fma(even, simd.load(lines[1] + offset, 1, 0), odd_sums)
                                    offset += VECTOR_BYTES
                                    sums = simd.fma(odd, simd.load(lines[0] + offset, 1, 0), sums)
                                    odd_sums = simd.fma(odd, simd.load(lines[1] + offset, 1, 0), odd_sums)
                        target = values + entry * block_size * WORD_BYTES
                        if block_size == 1:
                            _accumulate_sums(target, simd.add(sums, odd_sums, False), stop - entry)
                        else:
                            _accumulate_sums(target, sums, SUM_COUNT)
                            _accumulate_sums(target + SUM_COUNT * WORD_BYTES, odd_sums, (stop - entry - 1) * SUM_COUNT)
                        entry += entries_per_pass

    return correlate


@_python_kernel
def get_copy_kernel(block_size: int) -> Kernel:
    def copy_values(
        weight: int,
        group_stride: int,
        channel_stride: int,
        tap_offsets: int,
        starts: int,
        group_count: int,
        tap_count: int,
        channels: int,
        flags: int,
        values: int,
        is_store: int,
    ) -> None:
        """Copy the flagged weights to `values` or, with `is_store`, from them. Strides and offsets are in bytes."""
        for group in range(group_count):
            for tap in range(tap_count):
                start, stop = read_ints(starts + (group * tap_count + tap) * WORD_BYTES, 2)
                tap_address = weight + group * block_size * group_stride + read_int(tap_offsets + tap * WORD_BYTES)
                for entry in range(start, stop):
                    block_address = tap_address + read_int(channels + entry * WORD_BYTES) * channel_stride
                    block_flags = 1 if block_size == 1 else read_int(flags + entry * WORD_BYTES)
                    for row in range(block_size):
                        dense = block_address + row * group_stride
                        compact = values + (entry * block_size + row) * WORD_BYTES
                        is_nonzero = block_flags >> (8 * row) & 1
                        if not is_store:
                            write_int(compact, read_int(dense) if is_nonzero else 0)
                        elif is_nonzero:
                            write_int(dense, read_int(compact))

    return copy_values
