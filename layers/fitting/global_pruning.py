"""Gradual pruning that spreads zeros over a network's layers, by saliency per unit of measured time.

A block's saliency is the sum of weight² times the Fisher diagonal, the second-order estimate of the loss that removing
it adds. No step reads a value on the host, so that a GPU is never synchronized.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from layers.fitting.block_masks import compute_block_norms, expand_blocks

MIN_KEPT_FRACTION = 0.55
"""Of the non-zero blocks' time. One training cannot recover from losing more."""

_FISHER_DECAY = 0.98


@dataclass(frozen=True)
class PrunableWeight:
    weight: Tensor  # a parameter
    block_cost: float  # the time that one non-zero block takes
    max_sparsity: float


class GlobalPruner:
    def __init__(self, weights: Sequence[PrunableWeight], block_size: int, saved_cost: float) -> None:
        """`saved_cost` is the time to remove by the end of the schedule, in the unit of the blocks' costs."""
        self._layers = [_LayerBlocks(weight, block_size) for weight in weights]
        self._costs = torch.cat([layer.costs for layer in self._layers])
        self._saved_cost = min(saved_cost, (1 - MIN_KEPT_FRACTION) * float(self._costs.sum()))

    def record_gradients(self) -> None:
        for layer in self._layers:
            layer.record_gradient()

    @torch.no_grad()
    def prune(self, progress: float) -> None:
        """Remove the blocks that are due at that fraction of the schedule, which is cubic (Zhu and Gupta, 2017)."""
        ratios = torch.cat([layer.compute_saliency() for layer in self._layers]) / self._costs
        sorted_ratios, order = ratios.sort()
        is_due = self._costs[order].cumsum(0, dtype=torch.float64) <= self._saved_cost * (1 - (1 - progress) ** 3)
        is_pruned = torch.empty_like(is_due).scatter_(0, order, is_due & sorted_ratios.isfinite())
        parts = is_pruned.split([len(layer.costs) for layer in self._layers])
        for layer, part in zip(self._layers, parts, strict=True):
            layer.remove_blocks(part)

    @torch.no_grad()
    def apply_masks(self) -> None:
        """Zero the pruned weights, which the optimizer's momentum moves."""
        torch._foreach_mul_([layer.weight for layer in self._layers], [layer.mask for layer in self._layers])


class _LayerBlocks:
    """The blocks of one weight that are non-zero at the start. Their elements are addressed in memory order."""

    def __init__(self, prunable: PrunableWeight, block_size: int) -> None:
        self.weight = weight = prunable.weight
        is_nonzero = compute_block_norms(weight.detach(), block_size) > 0
        block_count = int(is_nonzero.sum())
        numbers = (is_nonzero.flatten().cumsum(0).view(is_nonzero.shape) * is_nonzero).int()
        numbers = torch.empty_like(weight, dtype=torch.int32).copy_(expand_blocks(numbers, block_size, weight))
        self.mask = (numbers > 0).to(weight.dtype)
        self.costs = weight.new_full((block_count,), prunable.block_cost)
        self._offsets = _view_memory(numbers).nonzero()[:, 0]
        self._block_indices = _view_memory(numbers)[self._offsets].long() - 1
        self._fisher = weight.new_zeros(len(self._offsets))
        self._min_block_count = min(block_count, math.ceil((1 - prunable.max_sparsity) * is_nonzero.numel()))

    def record_gradient(self) -> None:
        if self.weight.grad is not None:  # autograd gives it the weight's strides
            gradient = _view_memory(self.weight.grad).index_select(0, self._offsets)
            self._fisher.mul_(_FISHER_DECAY).addcmul_(gradient, gradient)

    def compute_saliency(self) -> Tensor:
        """Return each block's saliency. It is infinite for those that `max_sparsity` protects."""
        squares = _view_memory(self.weight).index_select(0, self._offsets).square_()
        saliency = torch.zeros_like(self.costs).index_add_(0, self._block_indices, squares * self._fisher)
        return saliency.index_fill_(0, saliency.topk(self._min_block_count, sorted=False).indices, math.inf)

    def remove_blocks(self, is_pruned: Tensor) -> None:
        mask = _view_memory(self.mask)
        mask.index_copy_(0, self._offsets, mask.index_select(0, self._offsets) * ~is_pruned[self._block_indices])
        self.weight.mul_(self.mask)


def _view_memory(tensor: Tensor) -> Tensor:
    """Return a dense tensor's elements in memory order, whatever its format."""
    return tensor.as_strided((tensor.numel(),), (1,))
