"""Kernels that copy channels, and that resample rows and columns.

Memory layout: a feature map is one plane of words for each channel (for each four channels in int8). A column table
has an entry for each vector of a target row: the byte offset of a source word, and LANES indices of words from there.
The resampling kernels write only pixels, so the target's border keeps the fill word. A row is a plane.
"""

from layers.engine.codegen.byte_packing import merge_bytes, pack_uint8, unpack_uint8
from layers.engine.codegen.descriptor import read_descriptor
from layers.engine.codegen.intrinsics import read_int, read_ints
from layers.engine.codegen.jit import Kernel, kernel_factory
from layers.engine.codegen.simd import broadcast_load, fma, gather, indexed_load, load, masked_store, store, subtract
from layers.engine.target import LANES, VECTOR_BYTES, WORD_BYTES

COLUMN_ENTRY_BYTES = WORD_BYTES + VECTOR_BYTES


@kernel_factory
def compile_channel_copy_kernel(int8: bool) -> Kernel:
    """Compile the kernel that copies `op.depth` vectors of whole planes.

    `op.positions[row]` is the workspace offset of a target plane. `op.offsets[row]` is that of its source or, with
    `int8`, of four sources: each is shifted so that its channel is in that byte of a word.
    """
    source_count = 4 if int8 else 1

    def copy_channels(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        size_bytes = op.depth * VECTOR_BYTES
        for row in range(op.row_start, op.row_stop):
            target = workspace + read_int(op.positions + row * WORD_BYTES)
            sources = read_ints(op.offsets + row * source_count * WORD_BYTES, source_count)
            for i in range(0, size_bytes, VECTOR_BYTES):
                words = indexed_load(workspace + i, sources)
                store(target + i, merge_bytes(words) if int8 else words, 0)

    return copy_channels


@kernel_factory
def compile_remap_kernel(is_local: bool) -> Kernel:
    """Compile the kernel that copies each target word from a source word.

    `op.positions[y]` is the byte offset of a target row's source row, and `op.offsets` is the column table.
    """

    def remap_pixels(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        width = op.width
        columns = op.offsets
        for row in range(op.row_start, op.row_stop):
            for y in range(op.y_start, op.y_stop):
                source = workspace + op.source + row * op.source_plane_bytes + read_int(op.positions + y * WORD_BYTES)
                target = workspace + op.target + row * op.target_plane_bytes + y * op.target_pitch_bytes
                entry = columns
                for x in range(0, width, LANES):
                    words = gather(source + read_int(entry), entry + WORD_BYTES, is_local)
                    masked_store(target + x * WORD_BYTES, words, width - x)
                    entry += COLUMN_ENTRY_BYTES

    return remap_pixels


def compute_bilinear_scratch_bytes(vectors_per_row: int) -> int:
    return 2 * 4 * vectors_per_row * VECTOR_BYTES


@kernel_factory
def compile_bilinear_kernel(int8: bool, is_local: bool) -> Kernel:
    """Compile the kernel that interpolates each source row to the target's width, and then between two such rows.

    `op.positions[y]` holds the indices of two source rows and the second's weight. `op.offsets` is a column table with
    two entries for each of a row's `op.depth` vectors, and `op.weights` holds the weights of the second entries. The
    scratch memory holds the latest even and odd row.
    """
    channel_count = 4 if int8 else 1
    tile_bytes = channel_count * VECTOR_BYTES

    def interpolate_pixels(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        width = op.width
        vector_count = op.depth
        row_bytes = vector_count * tile_bytes
        columns = op.offsets
        column_weights = op.weights
        for row in range(op.row_start, op.row_stop):
            next_source_y = 0
            for y in range(op.y_start, op.y_stop):
                top_y, bottom_y = read_ints(op.positions + 3 * WORD_BYTES * y, 2)
                for source_y in range(max(top_y, next_source_y), bottom_y + 1):
                    source = workspace + op.source + row * op.source_plane_bytes + source_y * op.source_pitch_bytes
                    for v in range(vector_count):
                        entry = columns + 2 * v * COLUMN_ENTRY_BYTES
                        left_words = gather(source + read_int(entry), entry + WORD_BYTES, is_local)
                        entry += COLUMN_ENTRY_BYTES
                        right_words = gather(source + read_int(entry), entry + WORD_BYTES, is_local)
                        left = unpack_uint8(left_words) if int8 else left_words
                        right = unpack_uint8(right_words) if int8 else right_words
                        pixels = fma(subtract(right, left), load(column_weights + v * VECTOR_BYTES, 1, 0), left)
                        store(scratch + (source_y & 1) * row_bytes + v * tile_bytes, pixels, VECTOR_BYTES)
                next_source_y = bottom_y + 1
                weight = broadcast_load(op.positions + (3 * y + 2) * WORD_BYTES, 1, 0)
                target = workspace + op.target + row * op.target_plane_bytes + y * op.target_pitch_bytes
                for v in range(vector_count):
                    top = load(scratch + (top_y & 1) * row_bytes + v * tile_bytes, channel_count, VECTOR_BYTES)
                    bottom = load(scratch + (bottom_y & 1) * row_bytes + v * tile_bytes, channel_count, VECTOR_BYTES)
                    pixels = fma(subtract(bottom, top), weight, top)
                    masked_store(target + v * VECTOR_BYTES, pack_uint8(pixels) if int8 else pixels, width - v * LANES)

    return interpolate_pixels
