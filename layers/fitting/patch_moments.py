"""The exact means and covariances of all of a convolution's input patches, computed without forming the patches.

A block of the covariance belongs to a pair of taps, and is a sum of outer products of pixels at that pair's offset.
Pairs with the same offset share those products, except at the map's border, and padding contributes none. So a 3x3
layer costs 13 products of channel vectors for each pixel instead of 81, and fewer on a small map.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.convolutions import get_padding
from layers.fitting.mixed_precision import unfold_windows

_CHUNK_ELEMENTS = 1 << 20  # of the pixels that are copied for one product
_MIN_CHANNELS = 16  # with fewer, the shared products are too small to be efficient, and patches are formed


@dataclass(frozen=True)
class PatchMoments:
    """A patch is ordered [tap, channel]."""

    taps: list[int]  # the flat kernel indices of a patch's taps. The others read only zero padding.
    patch_count: int
    patch_mean: Tensor
    target_mean: Tensor
    covariance: Tensor  # [patch, patch]
    cross_covariance: Tensor  # [filter, patch]


class _Tap(NamedTuple):
    """The output indices at which one tap reads the map, along one axis, and the input indices that it reads."""

    kernel_index: int
    outputs: slice
    inputs: slice


class _Segment(NamedTuple):
    """Input indices `left` that the same taps read, while the taps `offset` further read `right`."""

    offset: int
    taps: tuple[int, ...]  # as indices into the axis's list of taps, as is `offset`
    left: slice
    right: slice


def compute_patch_moments(conv: nn.Conv2d, inputs: Tensor, targets: Tensor) -> PatchMoments:
    """Return the moments of the windows of `conv` on `inputs`, which may have any channel count, and of `targets`."""
    sizes, mode = get_padding(conv)
    if mode != "constant" or inputs.shape[1] < _MIN_CHANNELS:
        inputs = F.pad(inputs, sizes, mode)
        sizes = (0, 0, 0, 0)
    targets = targets.permute(0, 2, 3, 1)
    patch_count = targets.shape[:3].numel()
    if inputs.shape[1] < _MIN_CHANNELS:
        taps = list(range(conv.kernel_size[0] * conv.kernel_size[1]))
        patches = unfold_windows(inputs, conv.kernel_size, conv.stride, conv.dilation).permute(0, 2, 3, 4, 5, 1)
        patch_sum = patches.sum(0).sum((0, 1)).flatten()
        gram = _sum_outer_products(patches, patches)
        cross = _sum_outer_products(targets, patches)
    else:
        pixels = inputs.permute(0, 2, 3, 1)
        rows = _list_taps(conv, 0, sizes[2], pixels.shape[1], targets.shape[1])
        columns = _list_taps(conv, 1, sizes[0], pixels.shape[2], targets.shape[2])
        grid = list(product(rows, columns))
        taps = [y.kernel_index * conv.kernel_size[1] + x.kernel_index for y, x in grid]
        pixel_sums = pixels.sum(0)
        patch_sum = torch.cat([pixel_sums[y.inputs, x.inputs].sum((0, 1)) for y, x in grid])
        gram = _compute_gram(pixels, rows, columns)
        cross = torch.cat(
            [_sum_outer_products(targets[:, y.outputs, x.outputs], pixels[:, y.inputs, x.inputs]) for y, x in grid], 1
        )
    patch_mean = patch_sum / patch_count
    target_mean = targets.mean((0, 1, 2))
    gram.addr_(patch_mean, patch_mean, beta=1 / patch_count, alpha=-1)
    cross.addr_(target_mean, patch_mean, beta=1 / patch_count, alpha=-1)
    return PatchMoments(taps, patch_count, patch_mean, target_mean, gram, cross)


def _compute_gram(pixels: Tensor, rows: list[_Tap], columns: list[_Tap]) -> Tensor:
    """Return the sum of the patches' outer products. `pixels` is [image, y, x, channel]."""
    channel_count = pixels.shape[3]
    gram = pixels.new_zeros(2 * (len(rows), len(columns), channel_count))
    for y, x in product(_list_segments(rows), _list_segments(columns)):
        if (y.offset, x.offset) < (0, 0):  # the transpose of another block
            continue
        block = _sum_outer_products(pixels[:, y.left, x.left], pixels[:, y.right, x.right])
        transposed = block.T.contiguous() if y.offset or x.offset else None
        for row, column in product(y.taps, x.taps):
            gram[row, column, :, row + y.offset, column + x.offset].add_(block)
            if transposed is not None:
                gram[row + y.offset, column + x.offset, :, row, column].add_(transposed)
    return gram.flatten(3).flatten(0, 2)


def _sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return the sum over [image, y, x] of the outer products of the remaining axes, a few images at a time."""
    total = left.new_zeros(left.shape[3:].numel(), right.shape[3:].numel())
    image_count = max(1, _CHUNK_ELEMENTS // max(1, left[0].numel(), right[0].numel()))
    for left_chunk, right_chunk in zip(left.split(image_count), right.split(image_count), strict=True):
        left_rows = left_chunk.reshape(-1, total.shape[0])
        total.addmm_(left_rows.T, left_rows if left is right else right_chunk.reshape(-1, total.shape[1]))
    return total


def _list_taps(conv: nn.Conv2d, axis: int, padding: int, input_size: int, output_size: int) -> list[_Tap]:
    """Return the taps that read the map along that axis. If none does, return the first, with empty slices."""
    stride = conv.stride[axis]
    taps = []
    for kernel_index in range(conv.kernel_size[axis]):
        start = kernel_index * conv.dilation[axis] - padding
        outputs = [index for index in range(output_size) if 0 <= start + index * stride < input_size]
        if outputs:
            inputs = slice(start + outputs[0] * stride, start + outputs[-1] * stride + 1, stride)
            taps.append(_Tap(kernel_index, slice(outputs[0], outputs[-1] + 1), inputs))
    return taps or [_Tap(0, slice(0, 0), slice(0, 0, stride))]


def _list_segments(taps: list[_Tap]) -> list[_Segment]:
    """Partition the pairs of input indices that are in one window by the pairs of taps that read them."""
    stride = taps[0].inputs.step
    readers: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    for (index, first), (other_index, second) in product(enumerate(taps), repeat=2):
        for output in range(
            max(first.outputs.start, second.outputs.start), min(first.outputs.stop, second.outputs.stop)
        ):
            left, right = (tap.inputs.start + (output - tap.outputs.start) * stride for tap in (first, second))
            readers[other_index - index, left, right].append(index)
    # The pairs with the same readers are consecutive, since each tap reads one range of indices.
    pairs: dict[tuple[int, tuple[int, ...]], list[tuple[int, int]]] = defaultdict(list)
    for (offset, left, right), indices in sorted(readers.items()):
        pairs[offset, tuple(indices)].append((left, right))
    return [
        _Segment(offset, indices, slice(run[0][0], run[-1][0] + 1, stride), slice(run[0][1], run[-1][1] + 1, stride))
        for (offset, indices), run in pairs.items()
    ]
