"""Tables of the pixels that each tap of a convolution connects. Taps that read padding are left out of them."""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import nn

from layers.convolutions import get_padding
from layers.engine.target import CACHE_LINE_BYTES, LANES, VECTOR_BYTES
from layers.sparse_training.kernels import count_vectors

_RUN_BYTES = 28 * 1024  # of the indexed map that one run reads: the L1 cache
_TILE_BYTES = 128 * 1024  # of the indexed map that a tile of runs reads: part of the L2 cache
_MIN_TILE_PIXELS = 16  # amortizes the horizontal sums of the weight gradient
_STRIP_WIDTH = 8
_CACHED_TABLE_COUNT = 256


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # left, right, top, bottom

    @classmethod
    def from_conv(cls, conv: nn.Conv2d) -> Self:
        return cls(tuple(conv.kernel_size), tuple(conv.stride), tuple(conv.dilation), get_padding(conv)[0])

    @functools.cached_property
    def taps(self) -> NDArray[np.int64]:
        """The row and the column of each tap, ordered so that the taps that read one input pixel are adjacent."""
        taps = np.indices(self.kernel).reshape(2, -1).T
        phases = taps * self.dilation % self.stride
        return taps[np.lexsort(phases.T[::-1])]

    def compute_output_size(self, height: int, width: int) -> tuple[int, int]:
        left, right, top, bottom = self.padding
        return (
            (height + top + bottom - self.dilation[0] * (self.kernel[0] - 1) - 1) // self.stride[0] + 1,
            (width + left + right - self.dilation[1] * (self.kernel[1] - 1) - 1) // self.stride[1] + 1,
        )


@dataclass(frozen=True)
class PackedMap:
    """The shape of a map in the layout of the kernels."""

    channel_count: int
    height: int
    width: int
    block_size: int

    @functools.cached_property
    def pixel_count(self) -> int:
        return self.height * self.width

    @functools.cached_property
    def chunk_size(self) -> int:
        return count_vectors(self.block_size) * LANES

    @functools.cached_property
    def line_bytes(self) -> int:
        return count_vectors(self.block_size) * VECTOR_BYTES

    @functools.cached_property
    def padded_channel_count(self) -> int:
        return -(-self.channel_count // LANES) * LANES

    @functools.cached_property
    def pitch(self) -> int:
        # The extra line keeps a channel's pixels out of one cache set.
        return self.padded_channel_count * self.line_bytes + max(self.line_bytes, CACHE_LINE_BYTES)

    @functools.cached_property
    def chunk_bytes(self) -> int:
        return self.pixel_count * self.pitch


@dataclass(frozen=True)
class Geometry:
    """A convolution of `chunk_count` chunks."""

    window: Window
    input: PackedMap
    output: PackedMap
    chunk_count: int

    @functools.cached_property
    def max_offset_bytes(self) -> int:
        """A bound on the offsets in the tables. With a large dilation, a tap's offset exceeds the map."""
        rows, columns = (self.window.taps * self.window.dilation).max(0).tolist()
        return max(
            (self.chunk_count * shape.pixel_count + rows * shape.width + columns) * shape.pitch
            for shape in (self.input, self.output)
        )


@dataclass(frozen=True)
class RunTable:
    """A run is the consecutive taps that connect one pixel of the fixed map with pixels of the indexed map."""

    runs: NDArray[np.int32]  # rows of: byte offset in the fixed map, in the indexed map, first tap, end tap
    tap_offsets: NDArray[np.int32]  # the bytes that each tap adds to a run's offset in the indexed map


@dataclass(frozen=True)
class PairTable:
    pairs: NDArray[np.int32]  # rows of: byte offset in the input, in the output
    starts: NDArray[np.int32]  # the first pair of each tile and tap, and the number of pairs
    tile_count: int


@functools.lru_cache(_CACHED_TABLE_COUNT)
def build_geometry(window: Window, input_shape: tuple[int, ...], filter_count: int, block_size: int) -> Geometry:
    """Return the geometry of one chunk of inputs of the shape (channels, height, width)."""
    channel_count, height, width = input_shape
    output = PackedMap(filter_count, *window.compute_output_size(height, width), block_size)
    return Geometry(window, PackedMap(channel_count, height, width, block_size), output, 1)


@functools.lru_cache(_CACHED_TABLE_COUNT)
def build_run_table(geometry: Geometry, is_input_fixed: bool) -> RunTable:
    window = geometry.window
    neighbors = _find_input_pixels(geometry)
    displacements = window.taps * window.dilation
    if is_input_fixed:
        fixed, indexed = geometry.input, geometry.output
        output_pixels, taps = np.nonzero(neighbors >= 0)
        input_pixels = neighbors[output_pixels, taps]
        neighbors = np.full((geometry.chunk_count * fixed.pixel_count, len(window.taps)), -1)
        neighbors[input_pixels, taps] = output_pixels
        displacements = -(displacements // window.stride)
    else:
        fixed, indexed = geometry.output, geometry.input
    tap_pixels = displacements @ (indexed.width, 1)

    is_valid = neighbors >= 0
    taps_per_run = max(1, _RUN_BYTES // (indexed.channel_count * indexed.line_bytes))
    if taps_per_run > window.kernel[1]:
        taps_per_run -= taps_per_run % window.kernel[1]
    continues = np.zeros((len(neighbors), len(window.taps) + 1), bool)
    continues[:, 1:-1] = is_valid[:, 1:] & is_valid[:, :-1]
    continues[:, ::taps_per_run] = False
    pixels, first_taps = np.nonzero(is_valid & ~continues[:, :-1])
    end_taps = np.nonzero(is_valid & ~continues[:, 1:])[1] + 1
    base_pixels = neighbors[pixels, first_taps] - tap_pixels[first_taps]
    runs = np.stack([pixels * fixed.pitch, base_pixels * indexed.pitch, first_taps, end_taps], 1)
    # Consecutive runs of the same taps reuse their weights and their branch history.
    tiles = _assign_tiles(fixed, geometry.chunk_count, indexed.pitch)[pixels]
    order = np.lexsort((end_taps, first_taps, tiles))
    return RunTable(runs[order].astype(np.int32, order="C"), (tap_pixels * indexed.pitch).astype(np.int32))


@functools.lru_cache(_CACHED_TABLE_COUNT)
def build_pair_table(geometry: Geometry) -> PairTable:
    neighbors = _find_input_pixels(geometry)
    tap_count = neighbors.shape[1]
    pixels, taps = np.nonzero(neighbors >= 0)
    tiles = _assign_tiles(geometry.output, geometry.chunk_count, geometry.output.pitch)
    tile_count = int(tiles.max()) + 1
    keys = tiles[pixels] * tap_count + taps
    order = keys.argsort(kind="stable")
    pairs = np.stack([neighbors[pixels, taps] * geometry.input.pitch, pixels * geometry.output.pitch], 1)
    starts = keys[order].searchsorted(np.arange(tile_count * tap_count + 1))
    return PairTable(pairs[order].astype(np.int32, order="C"), starts.astype(np.int32), tile_count)


def _find_input_pixels(geometry: Geometry) -> NDArray[np.int64]:
    """Return the input pixel of each [output pixel, tap], or -1 for padding. Pixels are numbered across chunks."""
    window, source, target = geometry.window, geometry.input, geometry.output
    chunks, rows, columns = np.indices((geometry.chunk_count, target.height, target.width)).reshape(3, -1, 1)
    left, _, top, _ = window.padding
    rows = rows * window.stride[0] + window.taps[:, 0] * window.dilation[0] - top
    columns = columns * window.stride[1] + window.taps[:, 1] * window.dilation[1] - left
    is_inside = (rows >= 0) & (rows < source.height) & (columns >= 0) & (columns < source.width)
    return np.where(is_inside, (chunks * source.height + rows) * source.width + columns, -1)


def _assign_tiles(shape: PackedMap, chunk_count: int, pixel_bytes: int) -> NDArray[np.int64]:
    """Return each pixel's tile. Tiles follow vertical strips, so that they share their borders while cached."""
    chunks, _, columns = np.indices((chunk_count, shape.height, shape.width)).reshape(3, -1)
    strip_count = max(1, shape.width // _STRIP_WIDTH)
    ranks = np.lexsort((columns * strip_count // shape.width, chunks)).argsort()
    tile_count = max(1, len(ranks) // max(_MIN_TILE_PIXELS, _TILE_BYTES // pixel_bytes))
    return ranks * tile_count // len(ranks)
