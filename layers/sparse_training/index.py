"""The positions of a convolution's non-zero weights, in the order in which the kernels read them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layers.engine.target import VECTOR_BYTES, WORD_BYTES
from layers.sparse_training.kernels import BLOCK_SIZE, count_vectors, get_copy_kernel


@dataclass(frozen=True)
class BlockIndex:
    """Entries sorted by group, tap and channel.

    A group is `block_size` consecutive channels along `group_axis` of the weight, and an entry's channel is along the
    other of the first two axes.
    """

    block_size: int
    group_axis: int
    taps: NDArray[np.int64]
    starts: NDArray[np.int32]  # the first entry of each group and tap, and the number of entries
    channels: NDArray[np.int32]
    flags: NDArray[np.uint32]  # for each block of four, a byte per weight: whether it exists and is not zero
    _offsets: dict[bytes, NDArray[np.int32]] = field(default_factory=dict)

    @classmethod
    def from_mask(cls, mask: NDArray[np.bool_ | np.uint32], group_axis: int, taps: NDArray[np.int64]) -> Self:
        """Index the result of `find_nonzeros` or `group_blocks`."""
        ordered = mask.transpose((3, 1, 2, 0) if group_axis else (0, 1, 2, 3))[:, taps[:, 0], taps[:, 1]]
        ordered = np.ascontiguousarray(ordered)
        channel_count = ordered.shape[2]
        has_blocks = mask.dtype != bool
        positions = np.flatnonzero(ordered != 0 if has_blocks else ordered)
        row_starts = np.arange(0, ordered.size + 1, channel_count)
        starts = positions.searchsorted(row_starts)
        channels = positions - np.repeat(row_starts[:-1], np.diff(starts))
        flags = ordered.ravel()[positions].view(np.uint32) if has_blocks else np.empty(0, np.uint32)
        block_size = BLOCK_SIZE if has_blocks else 1
        return cls(block_size, group_axis, taps, starts.astype(np.int32), channels.astype(np.int32), flags)

    @property
    def value_count(self) -> int:
        return len(self.channels) * self.block_size

    @cached_property
    def loop_arguments(self) -> tuple[int, int, int]:
        """The kernels' arguments `starts`, `group_count` and `tap_count`."""
        return self.starts.ctypes.data, (len(self.starts) - 1) // len(self.taps), len(self.taps)

    def compute_offsets(self, tap_offsets: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return the bytes that each entry adds to a run's offset in the indexed map."""
        key = tap_offsets.tobytes()
        if key not in self._offsets:
            offsets = np.repeat(np.tile(tap_offsets, self.loop_arguments[1]), np.diff(self.starts))
            offsets += self.channels * (count_vectors(self.block_size) * VECTOR_BYTES)
            self._offsets.clear()  # only the latest input size is kept
            self._offsets[key] = offsets
        return self._offsets[key]

    def read_values(self, weight: Tensor) -> NDArray[np.float32]:
        values = np.empty(self.value_count, np.float32)
        self._copy_values(weight, values, is_store=False)
        return values

    def expand_values(self, values: NDArray[np.float32], weight: Tensor) -> Tensor:
        """Return a tensor like `weight` with `values` at the non-zeros, and zeros elsewhere."""
        dense = torch.zeros_like(weight)
        self._copy_values(dense, values, is_store=True)
        return dense

    def _copy_values(self, weight: Tensor, values: NDArray[np.float32], is_store: bool) -> None:
        strides = [stride * WORD_BYTES for stride in weight.stride()]
        tap_offsets = (self.taps @ strides[2:]).astype(np.int32)
        get_copy_kernel(self.block_size)(
            weight.data_ptr(),
            strides[self.group_axis],
            strides[1 - self.group_axis],
            tap_offsets.ctypes.data,
            *self.loop_arguments,
            self.channels.ctypes.data,
            self.flags.ctypes.data,
            values.ctypes.data,
            is_store,
        )


def find_nonzeros(weight: Tensor) -> NDArray[np.bool_]:
    """Return a mask [filter, kernel row, kernel column, input channel]."""
    return np.ascontiguousarray(weight.detach().permute(0, 2, 3, 1).numpy() != 0)


def group_blocks(mask: NDArray[np.bool_]) -> NDArray[np.uint32]:
    """Return the flags of each four input channels of `mask` as one word."""
    if padding := -mask.shape[3] % BLOCK_SIZE:
        mask = np.pad(mask, [(0, 0)] * 3 + [(0, padding)])
    return mask.view("<u4")
