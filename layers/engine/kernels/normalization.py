"""Kernels for layer norm, softmax and group norm. Each writes floats to scratch memory and calls `op.epilogue`.

Memory layout: the source is a float feature map, with one plane for each of `op.row_count` channels and a border of
zeros. A row is a channel. `op.scale` is the reciprocal of the number of values in a mean.
"""

import numpy as np

from layers.engine.codegen.activations import BLOCK_SIZE, exp, log
from layers.engine.codegen.descriptor import read_descriptor
from layers.engine.codegen.intrinsics import call_kernel
from layers.engine.codegen.jit import Kernel, kernel_factory
from layers.engine.codegen.simd import (
    add,
    concatenate,
    divide,
    fma,
    load,
    maximum,
    multiply,
    reduce_sum,
    select_positive,
    splat,
    sqrt,
    store,
    subtract,
    zeros,
)
from layers.engine.target import VECTOR_BYTES

TILE_VECTORS = BLOCK_SIZE
TILE_BYTES = TILE_VECTORS * VECTOR_BYTES

LAYER_NORM = 0
SOFTMAX = 1
LOG_SOFTMAX = 2

_CHUNK_VECTORS = 32
CHUNK_BYTES = _CHUNK_VECTORS * VECTOR_BYTES


@kernel_factory
def compile_pixel_normalization_kernel(kind: int) -> Kernel:
    """Compile the kernel that normalizes the channels of each pixel. The scratch memory holds a tile for each row."""

    def normalize_pixels(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        row_count = op.row_count
        plane_bytes = op.source_plane_bytes
        scratch_stop = scratch + row_count * TILE_BYTES
        for vector in range(op.vector_start, op.vector_stop, TILE_VECTORS):
            source = workspace + op.source + vector * VECTOR_BYTES
            center = zeros(TILE_VECTORS) if kind == LAYER_NORM else load(source, TILE_VECTORS, VECTOR_BYTES)
            for row in range(row_count):
                pixels = load(source + row * plane_bytes, TILE_VECTORS, VECTOR_BYTES)
                store(scratch + row * TILE_BYTES, pixels, VECTOR_BYTES)
                center = add(center, pixels, False) if kind == LAYER_NORM else maximum(center, pixels, False)
            if kind == LAYER_NORM:
                center = multiply(center, splat(op.scale))

            total = zeros(TILE_VECTORS)
            for tile in range(scratch, scratch_stop, TILE_BYTES):
                pixels = subtract(load(tile, TILE_VECTORS, VECTOR_BYTES), center)
                term = multiply(pixels, pixels) if kind == LAYER_NORM else exp(pixels)
                total = add(total, term, False)
                store(tile, term if kind == SOFTMAX else pixels, VECTOR_BYTES)

            if kind == LAYER_NORM:
                total = sqrt(fma(total, splat(op.scale), splat(op.epsilon)))
            correction = log(total) if kind == LOG_SOFTMAX else divide(splat(np.float32(1)), total)
            for tile in range(scratch, scratch_stop, TILE_BYTES):
                pixels = load(tile, TILE_VECTORS, VECTOR_BYTES)
                pixels = subtract(pixels, correction) if kind == LOG_SOFTMAX else multiply(pixels, correction)
                store(tile, pixels, VECTOR_BYTES)
            vector_count = min(TILE_VECTORS, op.vector_stop - vector)
            call_kernel(op.epilogue, descriptor, workspace, scratch, TILE_BYTES, 0, row_count, vector, vector_count)

    return normalize_pixels


@kernel_factory
def compile_group_normalization_kernel() -> Kernel:
    """Compile the kernel that normalizes groups of `op.block` planes of `op.depth` vectors.

    The scratch memory holds a chunk of four rows, and then a vector for the mean and one for the factor of each row.
    """

    def normalize_groups(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        plane_bytes = op.source_plane_bytes
        size_bytes = op.depth * VECTOR_BYTES
        group_size = op.block
        source = workspace + op.source
        mask = op.mask
        statistics = scratch + 4 * CHUNK_BYTES
        next_group_row = op.row_start // group_size * group_size
        for row in range(op.row_start, op.row_stop, 4):
            while next_group_row < min(row + 4, op.row_count):
                group = source + next_group_row * plane_bytes
                total = zeros(1)
                for plane in range(group, group + group_size * plane_bytes, plane_bytes):
                    plane_total = zeros(1)
                    for i in range(0, size_bytes, VECTOR_BYTES):
                        plane_total = add(plane_total, load(plane + i, 1, 0), False)
                    total = add(total, plane_total, False)
                mean = multiply(reduce_sum(total, False), splat(op.scale))
                total = zeros(1)
                for plane in range(group, group + group_size * plane_bytes, plane_bytes):
                    plane_total = zeros(1)
                    for i in range(0, size_bytes, VECTOR_BYTES):
                        deviation = select_positive(
                            load(mask + i, 1, 0), subtract(load(plane + i, 1, 0), mean), zeros(1)
                        )
                        plane_total = fma(deviation, deviation, plane_total)
                    total = add(total, plane_total, False)
                variance = fma(reduce_sum(total, False), splat(op.scale), splat(op.epsilon))
                factor = divide(splat(np.float32(1)), sqrt(variance))
                for group_row in range(next_group_row, next_group_row + group_size):
                    store(statistics + 2 * group_row * VECTOR_BYTES, concatenate(mean, factor), VECTOR_BYTES)
                next_group_row += group_size

            means = load(statistics + 2 * row * VECTOR_BYTES, 4, 2 * VECTOR_BYTES)
            factors = load(statistics + (2 * row + 1) * VECTOR_BYTES, 4, 2 * VECTOR_BYTES)
            for vector in range(0, op.depth, _CHUNK_VECTORS):
                vector_count = min(_CHUNK_VECTORS, op.depth - vector)
                for i in range(0, vector_count * VECTOR_BYTES, VECTOR_BYTES):
                    pixels = load(source + row * plane_bytes + vector * VECTOR_BYTES + i, 4, plane_bytes)
                    store(scratch + i, multiply(subtract(pixels, means), factors), CHUNK_BYTES)
                call_kernel(op.epilogue, descriptor, workspace, scratch, CHUNK_BYTES, row, 4, vector, vector_count)

    return normalize_groups
