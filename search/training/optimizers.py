"""Creates a model's optimizers, with a learning rate for each tensor that suits the size of its weights."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from layers.convolutions import Sparse
from search.training.muon import Muon


def create_optimizers(
    model: nn.Module, name: str, weight_decay: float, rate_factors: dict[Tensor, float]
) -> list[torch.optim.Optimizer]:
    """Return optimizers whose groups each have an `lr_scale`. `rate_factors` multiply that of some parameters."""

    def group_parameters(parameters: list[Tensor]) -> list[dict[str, Any]]:
        by_scale = defaultdict(list)
        for parameter in parameters:
            scale = 1 if name == "sgd" else _compute_weight_scale(parameter)
            by_scale[scale * rate_factors.get(parameter, 1)].append(parameter)
        return [{"params": group, "lr_scale": scale} for scale, group in by_scale.items()]

    trainable: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name == "sgd":
        return [torch.optim.SGD(group_parameters(trainable), momentum=0.9, weight_decay=weight_decay)]
    filters = _find_plain_filters(model) if name == "muon" else set()
    optimizers: list[torch.optim.Optimizer] = []
    if groups := group_parameters([parameter for parameter in trainable if parameter in filters]):
        optimizers.append(Muon(groups, weight_decay))
    if groups := group_parameters([parameter for parameter in trainable if parameter not in filters]):
        optimizers.append(torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True))
    return optimizers


def _find_plain_filters(model: nn.Module) -> set[Tensor]:
    """Return the weights that gain from orthogonalization. Sparse filters overlap little, so theirs gain nothing."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    return {module.weight for module in convolutions if module.groups == 1 and not isinstance(module, Sparse)}


def _compute_weight_scale(parameter: Tensor) -> float:
    """Return the root mean square of the non-zero weights, which scales the tensor's learning rate.

    Adam's steps are absolute, and fitted weights come in all magnitudes. The scale is rounded, because tensors with
    one rate take their step together.
    """
    if parameter.ndim < 2:
        return 0.2
    weights = parameter.detach()
    scale = float(weights.norm() / weights.count_nonzero().clamp(min=1).sqrt()) or 0.02
    return float(2 ** (round(2 * math.log2(scale)) / 2)) if math.isfinite(scale) else scale
