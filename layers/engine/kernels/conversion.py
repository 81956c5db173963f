"""Kernels that convert between memory layouts.

Memory layout: an unpacked array is contiguous float32 CHW, and its address is in a port at the start of the workspace.
A feature map is one plane of words for each channel (for each four channels in int8). Only its pixels are written, so
its border keeps the fill word. A pixel-major copy holds all words of a pixel contiguously.
"""

from layers.engine.codegen.byte_packing import pack_uint8, unpack_uint8
from layers.engine.codegen.descriptor import PORT_BYTES, read_descriptor
from layers.engine.codegen.intrinsics import load_acquire
from layers.engine.codegen.jit import Kernel, kernel_factory
from layers.engine.codegen.simd import (
    add,
    broadcast_load,
    concatenate,
    fma,
    load,
    masked_load,
    masked_store,
    minimum,
    splat,
    store,
    transpose,
    zeros,
)
from layers.engine.target import LANES, VECTOR_BYTES, WORD_BYTES


@kernel_factory
def compile_pack_kernel(int8: bool) -> Kernel:
    """Compile the kernel that converts an array of `op.row_count` channels to a feature map.

    A row is a plane of the map. With `int8`, `op.affine` holds each channel's scale.
    """

    def pack_array(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        array = load_acquire(workspace + op.source * PORT_BYTES)
        width = op.width
        channel_bytes = op.source_plane_bytes
        last_channel = op.row_count - 1
        zero_point = splat(op.zero_point)
        high = splat(op.high)
        for row in range(op.row_start, op.row_stop):
            channel = 4 * row if int8 else row
            scale = broadcast_load(op.affine + channel * WORD_BYTES, 4, WORD_BYTES) if int8 else zeros(4)
            # A word's padding channels repeat the last channel; their weights are zero.
            offset1 = min(1, last_channel - channel) * channel_bytes
            offset2 = min(2, last_channel - channel) * channel_bytes
            offset3 = min(3, last_channel - channel) * channel_bytes
            for y in range(op.y_start, op.y_stop):
                source = array + channel * channel_bytes + y * width * WORD_BYTES
                target = workspace + op.target + row * op.target_plane_bytes + y * op.target_pitch_bytes
                for x in range(0, width, LANES):
                    address = source + x * WORD_BYTES
                    lane_count = width - x
                    words = masked_load(address, lane_count)
                    if int8:
                        channels = concatenate(
                            words,
                            masked_load(address + offset1, lane_count),
                            masked_load(address + offset2, lane_count),
                            masked_load(address + offset3, lane_count),
                        )
                        words = pack_uint8(minimum(fma(channels, scale, zero_point), high))
                    masked_store(target + x * WORD_BYTES, words, lane_count)

    return pack_array


@kernel_factory
def compile_unpack_kernel(int8: bool) -> Kernel:
    """Compile the kernel that converts a feature map to an array. A row is a channel; `op.zero_point` is negated."""

    def unpack_map(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        array = load_acquire(workspace + op.target * PORT_BYTES)
        height = op.height
        width = op.width
        pitch_bytes = op.source_pitch_bytes
        scale = splat(op.scale)
        offset = splat(op.zero_point)
        for row in range(op.row_start, op.row_stop):
            source = workspace + op.source + (row >> 2 if int8 else row) * op.source_plane_bytes
            for y in range(height):
                for x in range(0, width, LANES):
                    pixels = load(source + y * pitch_bytes + x * WORD_BYTES, 1, 0)
                    if int8:
                        store(scratch, fma(add(unpack_uint8(pixels), offset, False), scale, zeros(1)), VECTOR_BYTES)
                        pixels = load(scratch + (row & 3) * VECTOR_BYTES, 1, 0)
                    masked_store(array + ((row * height + y) * width + x) * WORD_BYTES, pixels, width - x)

    return unpack_map


@kernel_factory
def compile_pixel_major_kernel() -> Kernel:
    """Compile the kernel that transposes `op.row_count` planes to `op.target_pitch_bytes` bytes for each pixel."""

    def copy_pixel_major(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        for vector in range(op.vector_start, op.vector_stop):
            source = workspace + op.source + vector * VECTOR_BYTES
            target = workspace + op.target + vector * LANES * op.target_pitch_bytes
            for row in range(0, op.row_count, LANES):
                for r in range(LANES):
                    if row + r < op.row_count:
                        words = load(source + (row + r) * op.source_plane_bytes, 1, 0)
                    else:
                        # The weights after the last plane are zero, but their product with a stale NaN is not.
                        words = zeros(1)
                    store(scratch + r * VECTOR_BYTES, words, 0)
                store(target + row * WORD_BYTES, transpose(load(scratch, LANES, VECTOR_BYTES)), op.target_pitch_bytes)

    return copy_pixel_major
