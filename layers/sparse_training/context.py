"""Chooses between the sparse kernels and torch's dense convolution for each layer in training."""

from collections.abc import Iterable
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from layers.convolutions import TRAINING_OVERRIDES, SparseConv2d, get_padding
from layers.fitting.linalg import HAS_BFLOAT16
from layers.sparse_training.convolution import SparseConvolution, SparsePattern
from layers.sparse_training.geometry import Window, build_pair_table
from layers.sparse_training.index import BlockIndex, find_nonzeros, group_blocks
from layers.sparse_training.kernels import BLOCK_SIZE

# Times in units of one multiply-add of torch's float32 convolution, measured with AVX2.
_WEIGHT_COSTS = {1: 2.8, BLOCK_SIZE: 1.3}  # of one multiply-add, by block size
_ELEMENT_COSTS = {1: 25, BLOCK_SIZE: 12}  # of converting the layout of one input or output element
_CALL_COST = 6_000_000
_BFLOAT16_SPEEDUP = 4  # of the dense convolution: about 3, and a margin for the conversions to float32


class SparseTraining:
    """A context in which `SparseConv2d` layers on a CPU compute only their non-zero weights, where that is faster.

    Their zeros get a zero gradient, so a layer whose zeros must be able to regrow does not belong in `layers`. Other
    modules in `layers` are ignored, and so are calls without gradients. With `force`, speed is not considered.
    """

    def __init__(self, layers: Iterable[nn.Module], force: bool = False) -> None:
        self._layers = [layer for layer in layers if isinstance(layer, SparseConv2d) and _has_kernels(layer)]
        self._force = force
        self._patterns: dict[nn.Module, SparsePattern | None] = {}

    def __enter__(self) -> Self:
        self.refresh()
        for layer in self._layers:
            TRAINING_OVERRIDES[layer] = partial(self._convolve, layer)
        return self

    def __exit__(self, *exception: object) -> None:
        for layer in self._layers:
            TRAINING_OVERRIDES.pop(layer, None)
        self._patterns.clear()

    def refresh(self) -> None:
        """Index the weights that are non-zero now. Until the next call, all others count as zero."""
        self._patterns = {layer: self._build_pattern(layer) for layer in self._layers}

    def _build_pattern(self, layer: SparseConv2d) -> SparsePattern | None:
        if not layer.weight.is_cpu or layer.weight.dtype != torch.float32:
            return None
        mask = find_nonzeros(layer.weight)
        blocks = group_blocks(mask)
        single_cost = np.count_nonzero(mask) * _WEIGHT_COSTS[1]
        block_cost = np.count_nonzero(blocks) * BLOCK_SIZE * _WEIGHT_COSTS[BLOCK_SIZE]
        if min(single_cost, block_cost) >= mask.size * _get_dense_cost() and not self._force:
            return None
        window = Window.from_conv(layer)
        if block_cost <= single_cost:
            return SparsePattern(window, layer.weight.shape, BlockIndex.from_mask(blocks, 1, window.taps), None)
        by_input, by_output = (BlockIndex.from_mask(mask, axis, window.taps) for axis in (1, 0))
        return SparsePattern(window, layer.weight.shape, by_input, by_output)

    def _convolve(self, layer: SparseConv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        pattern = self._patterns.get(layer)
        if pattern is None:
            return None
        if x.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu"):
            x = x.float()
        if not pattern.supports(x, weight, bias) or not (self._force or _is_faster(pattern, x)):
            return None
        output: Tensor = SparseConvolution.apply(x, weight, bias, pattern)
        return output.contiguous() if x.is_contiguous() and weight.is_contiguous() else output


def _has_kernels(layer: SparseConv2d) -> bool:
    return layer.groups == 1 and get_padding(layer)[1] == "constant"


def _get_dense_cost() -> float:
    return 1 / _BFLOAT16_SPEEDUP if HAS_BFLOAT16 else 1


def _is_faster(pattern: SparsePattern, x: Tensor) -> bool:
    """Estimate both times. The kernels compute whole chunks of images, and a thread takes at least one."""
    geometry = pattern.get_geometry(x)
    source, target = geometry.input, geometry.output
    index = pattern.by_input
    element_count = source.pixel_count * source.channel_count + target.pixel_count * target.channel_count
    mean_pair_count = len(build_pair_table(geometry).pairs) / len(index.taps)  # the pixels at which a tap is computed
    image_cost = mean_pair_count * index.value_count * _WEIGHT_COSTS[index.block_size]
    image_cost += element_count * _ELEMENT_COSTS[index.block_size]
    images_per_round = source.chunk_size * torch.get_num_threads()
    image_count = x.shape[0]
    padded_image_count = -(-image_count // images_per_round) * images_per_round
    dense_cost = image_count * target.pixel_count * pattern.shape.numel() * _get_dense_cost()
    return _CALL_COST + padded_image_count * image_cost < dense_cost
