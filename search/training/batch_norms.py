"""Keeps batch norms' statistics true to the model before, during and after a short training."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from layers.fitting.mixed_precision import observe_layers

ALIGNMENT_IMAGES = 128
_MIN_MOMENTUM = 0.04


def list_batch_norms(model: nn.Module) -> list[nn.BatchNorm2d]:
    """Return the batch norms that track running statistics."""
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d) and module.track_running_stats]


def has_statistics(norm: nn.BatchNorm2d) -> bool:
    """Return whether the running statistics have moved from their initial values."""
    return norm.running_mean is not None and bool(norm.running_mean.any())


def has_trained_norms(model: nn.Module) -> bool:
    return any(map(has_statistics, list_batch_norms(model)))


def align_batch_norms(model: nn.Module, images: Tensor) -> None:
    """Give each norm the statistics of `images`, and change its scale and shift so that its outputs stay the same.

    In training a norm uses the batch's statistics. If the stored ones are of other images, such as those that the model
    was pretrained on, the first step would otherwise run a different network, which the training then has to repair.
    """
    norms = [module for module in model.modules() if _can_align(module)]
    moments: dict[Any, list[Tensor]] = defaultdict(list)

    def record_moments(norm: nn.Module, inputs: Any, _output: Tensor) -> None:
        values = inputs[0].movedim(1, -1).flatten(0, -2).float()
        mean = values.mean(0)
        variance = (values - mean).square_().mean(0)
        moments[norm].append(len(values) * torch.stack([torch.ones_like(mean), mean, variance]).double())

    if norms:
        observe_layers(model, images, norms, record_moments)
    with torch.no_grad():
        for norm, weighted in moments.items():
            count, mean_sum, variance_sum = torch.stack(weighted).sum(0)
            mean, variance = (mean_sum / count).float(), (variance_sum / count).float()
            slope = norm.weight * (norm.running_var + norm.eps).rsqrt()
            norm.bias += slope * (mean - norm.running_mean)
            norm.weight.copy_(slope * (variance + norm.eps).sqrt())
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)


def _can_align(module: Any) -> bool:
    if not isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) or not module.track_running_stats:
        return False
    return module.weight is not None and module.bias is not None and module.weight.requires_grad


@contextmanager
def control_norm_momentum(model: nn.Module) -> Iterator[Callable[[int], None]]:
    """Yield a function to call before each step, with the steps since averaging began, or a negative count before.

    From then on the statistics are a mean of the latest batches. A norm's own momentum, often 0.01, would leave
    them those of a network that has since been pruned.
    """
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)}

    def set_momentum(step_count: int) -> None:
        if step_count >= 0:
            for norm in momenta:
                norm.momentum = max(_MIN_MOMENTUM, 1 / (step_count + 1))

    try:
        yield set_momentum
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum


def freeze_batch_norms(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.eval()


@torch.no_grad()
def reset_constant_channels(model: nn.Module, images: Tensor) -> None:
    """Make each batch norm give its shift for a constant channel, as it does in training.

    A filter that is pruned to nothing gives only its bias. The norm's variance is then near zero, and would amplify
    the slightest difference between that bias and the running mean.
    """

    def reset_statistics(norm: Any, inputs: Any) -> None:
        minimum = inputs[0].amin((0, 2, 3))
        is_constant = minimum == inputs[0].amax((0, 2, 3))
        norm.running_mean[is_constant] = minimum[is_constant]
        norm.running_var[is_constant] = 1

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d) and module.track_running_stats:
                hooks.enter_context(module.register_forward_pre_hook(reset_statistics))
        model(images)
