"""Selects the algorithm and the tile size of each convolution, from estimated cycle counts and the register count."""

from collections.abc import Iterable
from enum import Enum

import numpy as np

from layers.engine.codegen.products import FLOAT, INT8, INT8_PAIRS, count_words_per_step
from layers.engine.compiler.layout import ceil_div, count_planes, round_up
from layers.engine.target import (
    HAS_DOT_PRODUCT,
    HAS_INT8_PAIRS,
    HAS_NEON,
    HAS_VNNI,
    LANES,
    REGISTER_COUNT,
    VECTOR_BYTES,
)
from layers.ir.graph import Graph
from layers.ir.operators import Conv

L1_CACHE_BYTES = 32 * 1024  # the smallest L1 data cache in common use
_WEIGHT_BLOCK_BYTES = 64 * 1024
_CHUNK_PIXELS = 512
_MAX_SPARSE_DENSITY = 0.8
# LLVM interleaves NEON's widening products, with two temporaries each, so a larger tile spills. Their arithmetic limits
# the kernel, not its loads, so a larger tile would gain little.
_MAX_WIDENING_ACCUMULATORS = 9


class ConvAlgorithm(Enum):
    """One member for each kernel of `layers.engine.kernels.convolution`, and one for the epilogue alone."""

    SPARSE = "sparse"
    PIXEL = "pixel"
    CHANNEL = "channel"
    VALUE = "value"
    DEPTHWISE = "depthwise"
    ELEMENTWISE = "elementwise"

    @property
    def vectorizes_pixels(self) -> bool:
        return self not in (ConvAlgorithm.CHANNEL, ConvAlgorithm.VALUE)


def has_shared_gate(graph: Graph, node: Conv) -> bool:
    """Return whether one gate plane applies to all output channels of `node`."""
    return node.gate is not None and graph.values[node.gate].shape[0] == 1


def has_aligned_groups(graph: Graph, node: Conv) -> bool:
    """Return whether each group has whole planes and whole tiles of four filters, as the pixel kernel needs."""
    filter_count, group_channels, _, _ = graph.get_filter_shape(node)
    has_whole_planes = group_channels % 4 == 0 or not graph.values[node.source].int8
    return node.groups > 1 and has_whole_planes and filter_count // node.groups % 4 == 0


def may_use_sparse_kernel(graph: Graph, node: Conv) -> bool:
    """Return whether the weights have zeros, or the dense kernels would pad them with zeros."""
    if _select_channelwise_algorithm(graph, node):
        return False
    has_padded_groups = node.groups > 1 and not has_aligned_groups(graph, node)
    weights = graph.get_array(node, "weights")
    has_zeros = graph.is_sparse(node) or int(np.count_nonzero(weights)) < _MAX_SPARSE_DENSITY * weights.size
    return has_zeros or has_padded_groups or graph.get_filter_shape(node)[0] < 4


def _select_channelwise_algorithm(graph: Graph, node: Conv) -> ConvAlgorithm | None:
    if graph.is_elementwise(node):
        return ConvAlgorithm.ELEMENTWISE
    # In float32 a plane is one channel, so the sparse kernel already uses every lane.
    return ConvAlgorithm.DEPTHWISE if graph.is_depthwise(node) and graph.values[node.source].int8 else None


def select_algorithm(graph: Graph, node: Conv, nonzero_word_count: int | None) -> ConvAlgorithm:
    """Return the algorithm with the lowest estimated cycle count. `nonzero_word_count` is None for dense weights."""
    if algorithm := _select_channelwise_algorithm(graph, node):
        return algorithm
    plane_count = count_planes(graph.values[node.source])
    filter_count, height, width = graph.values[node.target].shape
    tap_count = node.kernel[0] * node.kernel[1]
    depth = plane_count * tap_count
    pixel_count = height * width
    vector_count = ceil_div((height - 1) * (width + 1) + width, LANES)
    is_gate_shared = has_shared_gate(graph, node)

    cycles: dict[ConvAlgorithm, float] = {}
    group_depth = depth // node.groups if has_aligned_groups(graph, node) else depth
    cycles_per_product = 0.53 if tap_count == 1 or group_depth <= 160 else 0.65
    cycles[ConvAlgorithm.PIXEL] = round_up(filter_count, 4) * group_depth * max(vector_count, 2) * cycles_per_product

    active_pixel_count = pixel_count * node.gate_density if is_gate_shared else pixel_count
    # With fewer than seven pixels, the kernel is limited by loading the weights.
    product_count = ceil_div(filter_count, LANES) * depth * max(active_pixel_count, 7)
    cycles_per_product = 0.53 if filter_count > LANES else 0.8
    transpose_cycles = 4 * filter_count * vector_count
    cycles[ConvAlgorithm.CHANNEL] = product_count * cycles_per_product + transpose_cycles

    if nonzero_word_count is not None:
        # The sparse kernel has a load for each product, which limits it unless a product takes several instructions.
        cycles_per_product = 0.65 if HAS_INT8_PAIRS and graph.values[node.source].int8 else 1.1
        cycles[ConvAlgorithm.SPARSE] = nonzero_word_count * (cycles_per_product * vector_count + 0.5)
    if node.gate is not None and not is_gate_shared:
        vectors_per_value = ceil_div(plane_count, LANES) * tap_count
        cycles[ConvAlgorithm.VALUE] = filter_count * pixel_count * node.gate_density * (1.1 * vectors_per_value + 5)
    return min(cycles, key=lambda algorithm: cycles[algorithm])


def count_free_registers(arithmetic: int) -> int:
    """Return the number of vector registers for accumulators and operands. The others hold temporaries."""
    if arithmetic == INT8_PAIRS:
        return REGISTER_COUNT - 2
    return REGISTER_COUNT - 4 if arithmetic == INT8 and not (HAS_VNNI or HAS_DOT_PRODUCT) else REGISTER_COUNT


def _count_max_accumulators(arithmetic: int) -> int:
    is_widening = HAS_NEON and not HAS_DOT_PRODUCT and arithmetic != FLOAT
    return _MAX_WIDENING_ACCUMULATORS if is_widening else REGISTER_COUNT


def _select_tile_size(vector_count: int, tile_sizes: Iterable[int], overhead_per_tile: float) -> int:
    return min(tile_sizes, key=lambda size: ceil_div(vector_count, size) * (size + overhead_per_tile))


def select_sparse_tile_vectors(vector_count: int, arithmetic: int, is_staged: bool) -> int:
    max_staged_size = 14 if HAS_NEON else 7  # the same bytes as with AVX2
    max_size = max_staged_size if is_staged else count_free_registers(arithmetic) - 1 - count_words_per_step(arithmetic)
    tile_sizes = [
        size for size in (1, 2, 4, 5, 6, 7, 9, 11, 13, 14) if size <= min(max_size, _count_max_accumulators(arithmetic))
    ]
    return _select_tile_size(vector_count, tile_sizes, overhead_per_tile=1.5)


def compute_runs_per_block(run_count: int, tile_vectors: int) -> int:
    """Return the number of pixel runs in one staged block."""
    block_count = ceil_div(run_count * tile_vectors * VECTOR_BYTES, L1_CACHE_BYTES)
    return ceil_div(run_count, block_count)


def should_stage(run_count: int, entry_count: int, row_count: int, tile_vectors: int) -> bool:
    """Return whether each staged run would be read often enough, and each row have enough entries in a block."""
    if run_count == 0 or entry_count <= 8 * run_count:
        return False
    entries_per_segment = entry_count / row_count * compute_runs_per_block(run_count, tile_vectors) / run_count
    return entries_per_segment > 9


def compute_planes_per_block(plane_count: int, bytes_per_plane: int, entries_per_row: float) -> int:
    """Return the number of input planes in a block that fits the L1 cache, unless per-row overhead would dominate."""
    cache_block_count = ceil_div(plane_count * bytes_per_plane, L1_CACHE_BYTES)
    max_block_count = int(entries_per_row / 12)
    return ceil_div(plane_count, max(1, min(cache_block_count, max_block_count)))


def _fits_registers(broadcast_count: int, vector_count: int, arithmetic: int) -> bool:
    """Return whether a tile's accumulators fit, with one step's vectors and one of its broadcast operands."""
    operand_count = (vector_count + 1) * count_words_per_step(arithmetic)
    max_count = min(count_free_registers(arithmetic) - operand_count, _count_max_accumulators(arithmetic))
    return broadcast_count * vector_count <= max_count


def select_depthwise_tile_vectors(vector_count: int) -> int:
    max_size = min(REGISTER_COUNT // 8, _count_max_accumulators(INT8) // 4)
    return _select_tile_size(vector_count, (1, max_size), overhead_per_tile=0.5)


def select_pixel_tile_vectors(vector_count: int, arithmetic: int) -> int:
    tile_sizes = [size for size in range(1, 7) if _fits_registers(4, size, arithmetic)]
    return _select_tile_size(vector_count, tile_sizes, overhead_per_tile=0.5)


def select_channel_tile_shape(row_count: int, pixel_count: int | None, arithmetic: int) -> tuple[int, int]:
    """Return the number of pixels and of vectors in a tile of the channel kernel.

    `pixel_count` is None if it varies at run time, so that no tile size divides it better than another.
    """
    shapes = [
        (tile_pixels, tile_vectors)
        for tile_vectors in (4, 2, 1)
        for tile_pixels in (8, 7, 6, 5, 4, 2, 1)
        if _fits_registers(tile_pixels, tile_vectors, arithmetic)
    ]

    def estimate_half_cycles(shape: tuple[int, int]) -> float:
        tile_pixels, tile_vectors = shape
        panel_count = ceil_div(row_count, tile_vectors * LANES)
        tile_count = 1 / tile_pixels if pixel_count is None else ceil_div(pixel_count, tile_pixels)
        # An iteration takes half a cycle for each product or for each load, and at least four cycles.
        load_count = tile_pixels + tile_vectors
        iteration_cost = max(tile_pixels * tile_vectors, load_count + 1, 8) + 0.2 * load_count
        return panel_count * tile_count * iteration_cost

    return min(shapes, key=estimate_half_cycles)


def compute_block_depth(depth: int, tile_vectors: int) -> int:
    """Return the depth of the equal blocks in which the channel kernel reads a panel of weights."""
    block_count = ceil_div(depth * tile_vectors * VECTOR_BYTES, _WEIGHT_BLOCK_BYTES)
    return round_up(ceil_div(depth, block_count), 2)  # a step may take two words


def compute_vectors_per_chunk(vector_count: int) -> int:
    """Return the size of the equal chunks whose active pixels are listed at once."""
    chunk_count = ceil_div(vector_count * LANES, _CHUNK_PIXELS)
    return ceil_div(vector_count, chunk_count)


def compute_rows_per_epilogue(tile_vectors: int) -> int:
    """Return a row count that amortizes the epilogue's call, and whose sums evict little from the L1 cache."""
    return max(4, 4096 // (tile_vectors * VECTOR_BYTES) // 4 * 4)
