"""Kernels for max pooling, strided copies and global average pooling.

Memory layout: a feature map is one plane of words for each channel (for each four channels in int8), with a border
that serves as padding. The window kernel writes only pixels, so the target's border keeps the fill word.
"""

from layers.engine.codegen.byte_packing import unpack_uint8
from layers.engine.codegen.descriptor import read_descriptor
from layers.engine.codegen.intrinsics import call_kernel, read_ints
from layers.engine.codegen.jit import Kernel, kernel_factory
from layers.engine.codegen.simd import (
    add,
    load,
    masked_store,
    maximum,
    reduce_sum,
    store,
    window_max,
    zeros,
)
from layers.engine.target import LANES, VECTOR_BYTES, WORD_BYTES


@kernel_factory
def compile_window_kernel(window_width: int, stride: int, int8: bool) -> Kernel:
    """Compile the kernel for the maximum of each `op.depth` by `window_width` window. A 1x1 window is a strided copy.

    A row is a plane. `op.offsets` holds `op.block` regions, each a source offset, a target offset, a height and a
    width. `stride` is horizontal, and `op.stride` is vertical.
    """
    input_vectors = -(-((LANES - 1) * stride + window_width) // LANES)  # for one output vector, rounded up

    def reduce_windows(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        window_height = op.depth
        source_pitch_bytes = op.source_pitch_bytes
        target_pitch_bytes = op.target_pitch_bytes
        y_start = op.y_start
        source_step_bytes = op.stride * source_pitch_bytes
        for row in range(op.row_start, op.row_stop):
            for region in range(op.block):
                source, target, height, width = read_ints(op.offsets + region * 4 * WORD_BYTES, 4)
                source += workspace + op.source + row * op.source_plane_bytes + y_start * source_step_bytes
                target += workspace + op.target + row * op.target_plane_bytes + y_start * target_pitch_bytes
                for _ in range(y_start, min(height, op.y_stop)):
                    for x in range(0, width, LANES):
                        column_max = load(source + x * stride * WORD_BYTES, input_vectors, VECTOR_BYTES)
                        for r in range(1, window_height):
                            address = source + r * source_pitch_bytes + x * stride * WORD_BYTES
                            column_max = maximum(column_max, load(address, input_vectors, VECTOR_BYTES), int8)
                        masked_store(
                            target + x * WORD_BYTES, window_max(column_max, window_width, stride, int8), width - x
                        )
                    source += source_step_bytes
                    target += target_pitch_bytes

    return reduce_windows


@kernel_factory
def compile_plane_sum_kernel(int8: bool) -> Kernel:
    """Compile the kernel that sums `op.depth` vectors of each channel, border included. `op.epilogue` averages them.

    A row is a channel.
    """

    def sum_planes(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        size_bytes = op.depth * VECTOR_BYTES
        plane_bytes = op.source_plane_bytes
        for row in range(op.row_start, op.row_stop, 4):
            source = workspace + op.source + (row >> 2 if int8 else row) * plane_bytes
            sums = zeros(4)
            for i in range(0, size_bytes, VECTOR_BYTES):
                channels = unpack_uint8(load(source + i, 1, 0)) if int8 else load(source + i, 4, plane_bytes)
                sums = add(sums, channels, False)
            store(scratch + row * WORD_BYTES, reduce_sum(sums, False), 0)
        # With rows one word apart, each channel's sum is in the first lane, and the mask drops the other lanes.
        epilogue = op.epilogue
        first_sum = scratch + op.row_start * WORD_BYTES
        row_count = op.row_stop - op.row_start
        call_kernel(epilogue, descriptor, workspace, first_sum, WORD_BYTES, op.row_start, row_count, 0, 1)

    return sum_planes
