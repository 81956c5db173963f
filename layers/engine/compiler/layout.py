"""The memory layout of feature maps in the workspace.

A feature map is one plane for each channel, or for each four channels in int8. A plane holds rows of `pitch` words,
followed by padding rows. Every word that is not a pixel holds the map's zero point and serves as padding: the end of
one row is also the left border of the next, and the end of one plane is the top border of the next.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from layers.engine.target import ACTIVATION_OFFSET, CACHE_LINE_BYTES, LANES, WORD_BYTES
from layers.ir.node import Value, Window


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def aligned_zeros(size_bytes: int) -> NDArray[np.uint8]:
    """Return zeroed memory that starts on a cache line."""
    unaligned = np.zeros(size_bytes + CACHE_LINE_BYTES, np.uint8)
    start = -unaligned.ctypes.data % CACHE_LINE_BYTES
    return unaligned[start : start + size_bytes]


def count_planes(value: Value) -> int:
    channel_count = value.shape[0]
    return ceil_div(channel_count, 4) if value.int8 else channel_count


def compute_fill_word(value: Value) -> int:
    """Return the int32 that fills the border: the stored zero point of `value` in each byte."""
    stored_zero = (value.zero - ACTIVATION_OFFSET) % 256 if value.int8 else 0
    return int(np.full(4, stored_zero, np.uint8).view(np.int32)[0])


@dataclass(frozen=True)
class Layout:
    """The geometry of one plane, in words."""

    height: int
    width: int
    padded_height: int
    pitch: int

    @property
    def vector_count(self) -> int:
        """The number of vectors from the first pixel to the last."""
        return ceil_div((self.height - 1) * self.pitch + self.width, LANES)

    @property
    def plane_bytes(self) -> int:
        """The distance from one plane to the next."""
        line_count = ceil_div(self.padded_height * self.pitch * WORD_BYTES, CACHE_LINE_BYTES)
        if line_count % 8 == 0:
            line_count += 1  # a multiple of eight lines would map a pixel's channels to few cache sets
        return line_count * CACHE_LINE_BYTES

    @cached_property
    def mask(self) -> NDArray[np.int32]:
        """For each lane of `vector_count` vectors, 1 at a pixel and 0 in the border."""
        y, x = np.divmod(np.arange(self.vector_count * LANES), self.pitch)
        return ((y < self.height) & (x < self.width)).astype(np.int32)

    def spread_pixels(self, maps: NDArray[np.float32]) -> NDArray[np.float32]:
        """Convert a CHW array to `vector_count` vectors for each channel, with zeros in the border."""
        planes = np.zeros((len(maps), len(self.mask)), np.float32)
        planes[:, self.mask > 0] = maps.reshape(len(maps), -1)
        return planes

    def expand_border(self, min_padded_height: int, min_pitch: int) -> "Layout":
        """Return a layout of the same pixels with at least this padded height and pitch."""
        padded_height = max(self.padded_height, min_padded_height)
        expanded = replace(self, padded_height=padded_height, pitch=max(self.pitch, min_pitch))
        # A pitch of whole half-vectors keeps vertical taps aligned. It is used if it adds no vectors.
        aligned = replace(expanded, pitch=round_up(expanded.pitch, LANES // 2))
        if self.height > 1 and aligned.vector_count == expanded.vector_count:
            return aligned
        return expanded


def compute_tap_offsets(node: Window) -> list[NDArray[np.int64]]:
    """Return, for each axis, the offsets in pixels of the filter's taps from `stride` times the output coordinate."""
    axes = zip(node.kernel, node.dilation, node.padding, strict=True)
    return [np.arange(kernel_size) * dilation - padding for kernel_size, dilation, padding in axes]


def compute_phase_extent(node: Window, source_size: tuple[int, ...], target_size: tuple[int, ...]) -> list[int]:
    """Return the padded height and the pitch that the target's layout needs to hold one padded phase of the source.

    A phase is every stride-th pixel. On a source that is split into phases, a strided convolution has constant tap
    offsets too.
    """
    extents = []
    axes = zip(compute_tap_offsets(node), node.stride, source_size, target_size, strict=True)
    for tap_offsets, stride, source_length, target_length in axes:
        leading_padding = -min(tap_offsets[0] // stride, 0)
        stored_length = ceil_div(source_length, stride) + leading_padding
        read_length = target_length + tap_offsets[-1] // stride
        extents.append(int(max(stored_length, read_length)))
    return extents
