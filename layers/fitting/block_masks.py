"""Masks that keep or prune weights in blocks of consecutive channels, which are axis 1."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_block_norms(weight: Tensor, block_size: int) -> Tensor:
    if block_size == 1:
        return weight.abs()
    padding = (0, 0) * (weight.ndim - 2) + (0, -weight.shape[1] % block_size)
    squares = F.pad(weight.square(), padding)
    return squares.unflatten(1, (-1, block_size)).sum(2).sqrt_()


def expand_blocks(by_block: Tensor, block_size: int, weight: Tensor) -> Tensor:
    """Repeat each block's value for its channels, which gives the shape of `weight`."""
    if block_size == 1:
        return by_block
    return by_block.repeat_interleave(block_size, 1)[:, : weight.shape[1]]


def compute_density_mask(scores: Tensor, density: float) -> Tensor:
    """Return ones at the fraction `density` of the entries with the largest scores, and at least at one."""
    count = max(1, round(scores.numel() * density))
    flat = scores.flatten()
    mask = scores.new_zeros(scores.numel())
    if flat.is_cpu:  # NumPy selects several times faster than torch
        mask[flat.numpy().argpartition(-count)[-count:]] = 1
    else:
        # Assigning through an index would copy the scalar from the host, which synchronizes a GPU.
        mask.scatter_(0, flat.topk(count, sorted=False).indices, 1)
    return mask.view(scores.shape)


def compute_top_s_mask(weight: Tensor, s: int, block_size: int) -> Tensor:
    """Return ones at the `s` largest entries along axis 1, rounded up to whole blocks."""
    norms = compute_block_norms(weight, block_size)
    block_count = max(1, -(-s // block_size))
    indices = norms.topk(block_count, 1, sorted=False).indices
    return expand_blocks(torch.zeros_like(norms).scatter_(1, indices, 1), block_size, weight)
