"""The rules that keep lookups sparse during training. Each hook changes P in place, in blocks of dictionary rows."""

import torch
from torch import Tensor

from layers.fitting.block_masks import compute_block_norms, compute_density_mask, compute_top_s_mask, expand_blocks
from layers.fitting.step_hook import StepHook

LAMBDA_SCALE = 2.0
"""Fading applies to coefficients below `lambda` times this, in units of their filter's root mean square."""


def create_fixed_mask_hook(weight: Tensor) -> StepHook:
    mask = (weight != 0).float()

    def prune(progress: float, previous_progress: float) -> None:
        weight.mul_(mask)

    return prune


def create_top_s_hook(weight: Tensor, block_size: int, s: int) -> StepHook:
    """Return the paper's first rule. A zero is restored if one step makes it larger than a kept lookup."""

    def prune(progress: float, previous_progress: float) -> None:
        weight.mul_(compute_top_s_mask(weight, s, block_size))

    return prune


def create_threshold_hook(weight: Tensor, block_size: int, sparsity: float, threshold: float) -> StepHook:
    """Return the paper's second rule, which permanently prunes the lookups up to `threshold`."""
    mask = _PruningMask(weight, block_size, sparsity)

    def prune(progress: float, previous_progress: float) -> None:
        mask.apply(progress, previous_progress)
        # As a root mean square, so that the threshold means the same for a block as for one entry.
        mask.scale_blocks((compute_block_norms(weight, block_size) > threshold * block_size**0.5).float())

    return prune


def create_fade_hook(weight: Tensor, block_size: int, sparsity: float, strength: float) -> StepHook:
    """Return a capped L1 penalty, which shrinks small blocks to zero unless their gradient opposes it.

    It is a proximal step, so it makes exact zeros under Adam. Plain L1 would shrink the large blocks as well,
    and a short trial has no time to restore them.
    """
    mask = _PruningMask(weight, block_size, sparsity)
    initial_norms = compute_block_norms(weight, block_size).flatten(1)
    filter_rms = (initial_norms.square().sum(1) / initial_norms.count_nonzero(1).clamp(min=1)).sqrt()
    cap = strength * LAMBDA_SCALE * filter_rms.view(-1, *[1] * (weight.ndim - 1))

    def prune(progress: float, previous_progress: float) -> None:
        mask.apply(progress, previous_progress)
        if strength and progress > previous_progress:
            norms = compute_block_norms(weight, block_size)
            factors = torch.where(norms < cap, 1 - cap * (progress - previous_progress) / norms, 1)
            mask.scale_blocks(factors.clamp_(min=0))

    return prune


class _PruningMask:
    """Keeps zeros at zero, and gradually prunes the smallest blocks of lookups that start denser than `sparsity`."""

    def __init__(self, weight: Tensor, block_size: int, sparsity: float) -> None:
        is_nonzero = compute_block_norms(weight, block_size) > 0
        block_count = is_nonzero.numel()
        self._weight = weight
        self._block_size = block_size
        self._mask = expand_blocks(is_nonzero, block_size, weight).float()
        self._final_density = 1 - sparsity
        final_count = max(1, round(block_count * self._final_density))
        self._excess_density = (int(is_nonzero.sum()) - final_count) / block_count

    def apply(self, progress: float, previous_progress: float) -> None:
        self._weight.mul_(self._mask)
        if self._excess_density > 0 and progress > previous_progress:
            density = self._final_density + self._excess_density * (1 - progress) ** 3
            self.scale_blocks(compute_density_mask(compute_block_norms(self._weight, self._block_size), density))

    def scale_blocks(self, factors: Tensor) -> None:
        """Multiply each block by its factor. A factor of zero prunes the block permanently."""
        self._weight.mul_(expand_blocks(factors, self._block_size, self._weight))
        self._mask.mul_(expand_blocks(factors > 0, self._block_size, self._weight))
