"""Muon (Jordan et al., 2024): momentum whose update is orthogonalized, here within groups of filters.

Orthogonalizing whole layers would cost a CPU more than the step's gradients do.
"""

import math
from typing import Any

import torch
from torch import Tensor

_GROUP_SIZE = 64
_MOMENTUM = 0.9
_UPDATE_RMS = 0.4  # about that of Adam's, so that both take the same learning rates
_ITERATION_COUNT = 5
_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of the Newton-Schulz polynomial


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                direction = weight.grad.lerp_(momentum, _MOMENTUM).permute(0, 2, 3, 1)
                update = orthogonalize_rows(direction.flatten(1)).view(direction.shape).permute(0, 3, 1, 2)
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"] * _UPDATE_RMS)


def orthogonalize_rows(matrix: Tensor) -> Tensor:
    """Return the matrix with each group of rows nearly orthogonal, at a root mean square near one."""
    row_count = max(size for size in range(1, _GROUP_SIZE + 1) if len(matrix) % size == 0)
    groups = matrix.view(-1, row_count, matrix.shape[1])
    # The iteration runs on the small Gram matrix, and its product is applied to the rows once.
    gram = groups @ groups.mT
    squared_norms = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-30
    gram = gram / squared_norms
    identity = torch.eye(row_count, device=matrix.device)
    transform = identity * squared_norms.rsqrt() * math.sqrt(max(groups.shape[1:]))
    constant, linear, quadratic = _COEFFICIENTS
    for _ in range(_ITERATION_COUNT):
        factor = torch.baddbmm(gram, gram, gram, beta=linear, alpha=quadratic) + constant * identity
        transform = factor @ transform
        gram = factor @ gram @ factor
    return (transform @ groups).view(matrix.shape)
