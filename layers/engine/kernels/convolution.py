"""The convolution kernels. Each writes raw sums to scratch memory and calls `op.epilogue`.

Memory layout: a feature map is one flat plane of words for each channel (for each four channels in int8), with a
border. So a filter tap is a constant byte offset, and consecutive pixels are a vector. A row is an output channel.
"""

from layers.engine.codegen.descriptor import read_descriptor
from layers.engine.codegen.intrinsics import call_kernel, count_trailing_zeros, prefetch, read_int, read_ints, write_int
from layers.engine.codegen.jit import Kernel, kernel_factory
from layers.engine.codegen.products import (
    FLOAT,
    INT8,
    INT8_PAIRS,
    accumulate_channel_tile,
    accumulate_depthwise_taps,
    accumulate_entries,
    accumulate_pixel_tile,
    count_words_per_step,
    multiply_add,
)
from layers.engine.codegen.simd import (
    add,
    compress_store,
    expand_copy,
    find_positive_lanes,
    indexed_load,
    load,
    reduce_sum,
    store,
    store_rows,
    transpose,
    zeros,
)
from layers.engine.target import CACHE_LINE_BYTES, LANES, VECTOR_BYTES, WORD_BYTES

SPARSE_ENTRY_BYTES = 2 * WORD_BYTES  # an int32 source offset and a weight word


def count_accumulators(tile_vectors: int, arithmetic: int) -> int:
    """Return the number of independent sums for a sparse row. A narrow tile needs several to hide the FMA latency."""
    if arithmetic == INT8_PAIRS:
        return 1
    if tile_vectors == 1:
        return 4
    return 2 if tile_vectors < 4 else 1


@kernel_factory
def compile_sparse_kernel(tile_vectors: int, arithmetic: int, is_staged: bool) -> Kernel:
    """Compile the kernel for lookups and anchors, in which each non-zero weight scales a run of consecutive pixels.

    `op.weights` holds (offset, weight) entries. Input channels are split into `op.block` blocks that fit the L1
    cache, and `op.starts[block, row]` is the byte offset of a row's first entry.

    An unaligned run straddles cache lines, which halves the load throughput. So if many rows read the same runs,
    a block's `op.depth` runs are first staged: copied from `op.offsets[block, depth]` to aligned scratch memory.
    """
    tile_bytes = tile_vectors * VECTOR_BYTES
    accumulator_count = count_accumulators(tile_vectors, arithmetic)
    step_bytes = accumulator_count * count_words_per_step(arithmetic) * SPARSE_ENTRY_BYTES
    int8 = arithmetic != FLOAT

    def convolve_sparse(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        row_start = op.row_start
        row_stop = op.row_stop
        rows_per_epilogue = op.rows_per_epilogue
        block_count = op.block
        weights = op.weights
        for vector in range(op.vector_start, op.vector_stop, tile_vectors):
            source = workspace + op.source + vector * VECTOR_BYTES
            inputs = source
            for block in range(block_count):
                if is_staged:
                    inputs = scratch + op.row_count * tile_bytes
                    offsets = op.offsets + block * op.depth * WORD_BYTES
                    for k in range(op.depth):
                        store(
                            inputs + k * tile_bytes,
                            load(source + read_int(offsets + k * WORD_BYTES), tile_vectors, VECTOR_BYTES),
                            VECTOR_BYTES,
                        )
                starts = op.starts + block * op.row_count * WORD_BYTES
                entry = weights + read_int(starts + row_start * WORD_BYTES)
                for row in range(row_start, row_stop, rows_per_epilogue):
                    row_count = min(rows_per_epilogue, row_stop - row)
                    sums = scratch + (row - row_start) * tile_bytes if block_count > 1 else scratch
                    for r in range(row_count):
                        sum0 = sum1 = sum2 = sum3 = zeros(tile_vectors)
                        if block:
                            sum0 = load(sums + r * tile_bytes, tile_vectors, VECTOR_BYTES)
                        entry_stop = weights + read_int(starts + (row + r + 1) * WORD_BYTES)
                        while entry < entry_stop:
                            sum0 = accumulate_entries(sum0, inputs, entry, arithmetic)
                            if accumulator_count > 1:
                                sum1 = accumulate_entries(sum1, inputs, entry + SPARSE_ENTRY_BYTES, arithmetic)
                            if accumulator_count > 2:
                                sum2 = accumulate_entries(sum2, inputs, entry + 2 * SPARSE_ENTRY_BYTES, arithmetic)
                                sum3 = accumulate_entries(sum3, inputs, entry + 3 * SPARSE_ENTRY_BYTES, arithmetic)
                            entry += step_bytes
                        if accumulator_count > 2:
                            sum0 = add(sum0, sum2, int8)
                            sum1 = add(sum1, sum3, int8)
                        if accumulator_count > 1:
                            sum0 = add(sum0, sum1, int8)
                        store(sums + r * tile_bytes, sum0, VECTOR_BYTES)
                    if block == block_count - 1:
                        epilogue = op.epilogue
                        vector_count = min(tile_vectors, op.vector_stop - vector)
                        call_kernel(
                            epilogue, descriptor, workspace, sums, tile_bytes, row, row_count, vector, vector_count
                        )

    return convolve_sparse


@kernel_factory
def compile_pixel_kernel(tile_vectors: int, arithmetic: int) -> Kernel:
    """Compile the kernel for short dense filters on large maps, such as a dictionary, and for grouped ones.

    A tile is four rows by `tile_vectors` vectors of pixels. `op.weights` is [rows / 4, depth, 4], and
    `op.offsets[depth]` holds each weight's source offset. `op.starts[rows / 4]` holds that of each tile's group.
    """
    tile_bytes = tile_vectors * VECTOR_BYTES
    step_bytes = count_words_per_step(arithmetic) * WORD_BYTES
    register_count = 4 * tile_vectors

    def convolve_pixels(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        row_stop = op.row_stop
        rows_per_epilogue = op.rows_per_epilogue
        depth = op.depth
        offsets = op.offsets
        for vector in range(op.vector_start, op.vector_stop, tile_vectors):
            source = workspace + op.source + vector * VECTOR_BYTES
            weights = op.weights + op.row_start * depth * WORD_BYTES
            for row in range(op.row_start, row_stop, rows_per_epilogue):
                row_count = min(rows_per_epilogue, row_stop - row)
                for r in range(0, row_count, 4):
                    sums = zeros(register_count)
                    group = source + read_int(op.starts + row + r)
                    for tap in range(offsets, offsets + depth * WORD_BYTES, step_bytes):
                        sums = accumulate_pixel_tile(sums, group, tap, weights, arithmetic)
                        weights += 4 * step_bytes
                    store(scratch + r * tile_bytes, sums, VECTOR_BYTES)
                epilogue = op.epilogue
                vector_count = min(tile_vectors, op.vector_stop - vector)
                call_kernel(epilogue, descriptor, workspace, scratch, tile_bytes, row, row_count, vector, vector_count)

    return convolve_pixels


@kernel_factory
def compile_depthwise_kernel(tile_vectors: int) -> Kernel:
    """Compile the kernel for depthwise filters in int8, which takes two taps of a plane at a time.

    `op.offsets[depth, 2]` holds the taps' source offsets, and `op.weights` is [plane, depth, 4] words. Each
    chunk of `op.vectors_per_chunk` vectors, a multiple of the tile, has one call of the epilogue.
    """
    tile_bytes = tile_vectors * VECTOR_BYTES
    register_count = 4 * tile_vectors

    def convolve_depthwise(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        depth = op.depth
        offsets = op.offsets
        vectors_per_chunk = op.vectors_per_chunk
        row_bytes = vectors_per_chunk * VECTOR_BYTES
        for row in range(op.row_start, op.row_stop, 4):
            weights = op.weights + row * depth * WORD_BYTES
            for vector in range(op.vector_start, op.vector_stop, vectors_per_chunk):
                source = workspace + op.source + (row >> 2) * op.source_plane_bytes + vector * VECTOR_BYTES
                vector_count = min(vectors_per_chunk, op.vector_stop - vector)
                for i in range(0, vector_count * VECTOR_BYTES, tile_bytes):
                    sums = zeros(register_count)
                    for k in range(depth):
                        taps = offsets + k * 2 * WORD_BYTES
                        sums = accumulate_depthwise_taps(sums, source + i, taps, weights + k * 4 * WORD_BYTES)
                    store_rows(scratch + i, sums, row_bytes)
                call_kernel(op.epilogue, descriptor, workspace, scratch, row_bytes, row, 4, vector, vector_count)

    return convolve_depthwise


def compute_channel_scratch_bytes(vectors_per_chunk: int, tile_pixels: int, tile_vectors: int) -> int:
    bytes_per_pixel = tile_vectors * VECTOR_BYTES + 2 * WORD_BYTES  # its sums, sum offset and source offset
    transposed_bytes = vectors_per_chunk * VECTOR_BYTES * LANES
    return (vectors_per_chunk * LANES + tile_pixels) * bytes_per_pixel + transposed_bytes


@kernel_factory
def compile_channel_kernel(tile_pixels: int, tile_vectors: int, arithmetic: int, has_shared_gate: bool) -> Kernel:
    """Compile the kernel for long dense filters, small maps and shared gates, which vectorizes over output channels.

    `op.weights` is [panel, depth, rows in a panel], and is read in blocks of `op.block` along the depth.
    `op.positions` holds each output pixel's source offset. For each chunk of `op.vectors_per_chunk` vectors, the
    kernel lists the active pixels, which excludes the border and closed gates, and computes only those.
    """
    tile_bytes = tile_vectors * VECTOR_BYTES
    register_count = tile_pixels * tile_vectors
    panel_rows = tile_vectors * LANES
    words_per_step = count_words_per_step(arithmetic)
    step_bytes = words_per_step * WORD_BYTES
    lines_per_step = max(1, words_per_step * tile_bytes // CACHE_LINE_BYTES)

    def convolve_channels(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        depth = op.depth
        offsets = op.offsets
        vectors_per_chunk = op.vectors_per_chunk
        source = workspace + op.source
        transposed = scratch
        sums = transposed + vectors_per_chunk * VECTOR_BYTES * LANES
        sum_offsets = sums + (vectors_per_chunk * LANES + tile_pixels) * tile_bytes
        active_pixels = sum_offsets + vectors_per_chunk * VECTOR_BYTES
        mask = workspace + op.gate if has_shared_gate else op.mask
        for vector in range(op.vector_start, op.vector_stop, vectors_per_chunk):
            vector_count = min(vectors_per_chunk, op.vector_stop - vector)
            active_count = 0
            for v in range(vector_count):
                store(sum_offsets + v * VECTOR_BYTES, zeros(1), 0)
                lanes = find_positive_lanes(load(mask + (vector + v) * VECTOR_BYTES, 1, 0))
                while lanes:
                    lane_offset = v * VECTOR_BYTES + count_trailing_zeros(lanes) * WORD_BYTES
                    write_int(sum_offsets + lane_offset, active_count * tile_bytes)
                    write_int(
                        active_pixels + active_count * WORD_BYTES,
                        read_int(op.positions + vector * VECTOR_BYTES + lane_offset),
                    )
                    active_count += 1
                    lanes &= lanes - 1
            # The last tile may be partial, so the list is padded with a valid source offset.
            for p in range(tile_pixels):
                write_int(active_pixels + (active_count + p) * WORD_BYTES, read_int(op.positions))
            for row in range(op.row_start, op.row_stop, panel_rows):
                for k_start in range(0, depth, op.block):
                    k_stop = min(k_start + op.block, depth)
                    block = op.weights + (row * depth + k_start * panel_rows) * WORD_BYTES
                    next_block = block + (k_stop - k_start) * tile_bytes
                    for p in range(0, active_count, tile_pixels):
                        positions = read_ints(active_pixels + p * WORD_BYTES, tile_pixels)
                        weights = block
                        tile = (
                            load(sums + p * tile_bytes, register_count, VECTOR_BYTES)
                            if k_start
                            else zeros(register_count)
                        )
                        # The next block loads from memory while this one is reused from the cache.
                        prefetch_bytes = next_block - block + (p // tile_pixels % lines_per_step) * CACHE_LINE_BYTES
                        for tap in range(offsets + k_start * WORD_BYTES, offsets + k_stop * WORD_BYTES, step_bytes):
                            tile = accumulate_channel_tile(tile, source, tap, positions, weights, arithmetic)
                            prefetch(weights + prefetch_bytes)
                            weights += words_per_step * tile_bytes
                        store(sums + p * tile_bytes, tile, VECTOR_BYTES)
                for r in range(0, min(panel_rows, op.row_stop - row), LANES):
                    for v in range(vector_count):
                        square = indexed_load(sums + r * WORD_BYTES, read_ints(sum_offsets + v * VECTOR_BYTES, LANES))
                        store(transposed + v * VECTOR_BYTES, transpose(square), vector_count * VECTOR_BYTES)
                    row_count = min(LANES, op.row_stop - row - r)
                    epilogue = op.epilogue
                    row_bytes = vector_count * VECTOR_BYTES
                    call_kernel(
                        epilogue, descriptor, workspace, transposed, row_bytes, row + r, row_count, vector, vector_count
                    )

    return convolve_channels


def compute_value_scratch_bytes(vectors_per_chunk: int) -> int:
    # Four rows of sums; four rows of compressed sums and the list of open pixels, each with a vector of padding.
    return (9 * vectors_per_chunk + 5) * VECTOR_BYTES


@kernel_factory
def compile_value_kernel(int8: bool) -> Kernel:
    """Compile the kernel for pointwise gates: one dot product for each open value, vectorized over input channels.

    The source is pixel-major. `op.weights` is [rows, depth] vectors, and `op.offsets[depth]` holds each vector's
    source offset.
    """
    tile_pixels = min(8, LANES)
    arithmetic = INT8 if int8 else FLOAT

    def convolve_values(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        depth = op.depth
        offsets = op.offsets
        positions = op.positions
        vectors_per_chunk = op.vectors_per_chunk
        source = workspace + op.source
        row_bytes = vectors_per_chunk * VECTOR_BYTES
        compressed = scratch + 4 * row_bytes
        open_pixels = compressed + 4 * row_bytes + 4 * VECTOR_BYTES
        for vector in range(op.vector_start, op.vector_stop, vectors_per_chunk):
            chunk_bytes = min(vectors_per_chunk, op.vector_stop - vector) * VECTOR_BYTES
            chunk_offset = vector * VECTOR_BYTES
            for row in range(op.row_start, op.row_stop, 4):
                gates = workspace + op.gate + row * op.gate_plane_bytes + chunk_offset
                gate_plane_bytes = op.gate_plane_bytes
                for r in range(4):
                    gate = gates + r * gate_plane_bytes
                    open_count = 0
                    for i in range(0, chunk_bytes, VECTOR_BYTES):
                        open_count += compress_store(
                            open_pixels + open_count * WORD_BYTES,
                            load(positions + chunk_offset + i, 1, 0),
                            load(gate + i, 1, 0),
                        )
                    store(open_pixels + open_count * WORD_BYTES, zeros(1), 0)
                    weights = op.weights + (row + r) * depth * VECTOR_BYTES
                    for p in range(0, open_count, tile_pixels):
                        tile_positions = read_ints(open_pixels + p * WORD_BYTES, tile_pixels)
                        tile = zeros(tile_pixels)
                        for k in range(depth):
                            patch = indexed_load(source + read_int(offsets + k * WORD_BYTES), tile_positions)
                            tile = multiply_add(tile, patch, load(weights + k * VECTOR_BYTES, 1, 0), arithmetic)
                            prefetch(weights + (depth + k) * VECTOR_BYTES)
                        store(compressed + r * (row_bytes + VECTOR_BYTES) + p * WORD_BYTES, reduce_sum(tile, int8), 0)
                for r in range(4):
                    next_sum = compressed + r * (row_bytes + VECTOR_BYTES)
                    for i in range(0, chunk_bytes, VECTOR_BYTES):
                        word_count = expand_copy(
                            scratch + r * row_bytes + i, next_sum, load(gates + r * gate_plane_bytes + i, 1, 0)
                        )
                        next_sum += word_count * WORD_BYTES
                call_kernel(
                    op.epilogue, descriptor, workspace, scratch, row_bytes, row, 4, vector, chunk_bytes // VECTOR_BYTES
                )

    return convolve_values
