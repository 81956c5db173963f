"""Estimates how much an error in each filter's output changes the network's output."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from layers.lowering.parameters import fold_norm
from layers.modules.outputs import list_outputs
from layers.modules.state import eval_mode, forward_hooks
from spaces.analysis.layer_info import LayerInfo, get_channel_axis

logger = logging.getLogger(__name__)

_IMAGE_COUNT = 32
_MAX_BATCH_ELEMENTS = 600_000
_PRIOR_WEIGHT = 0.2  # of the batch norm's scale, since a filter can be inactive on a few images by chance


def measure_filter_importance(model: nn.Module, infos: dict[str, LayerInfo], images: Tensor) -> dict[str, Tensor]:
    """Return, by layer, the relative root mean square of the output's gradient with respect to each filter's output."""
    try:
        squares = _sum_squared_gradients(model, infos, images[:_IMAGE_COUNT])
    except RuntimeError as error:  # a model for inference may have no backward pass
        logger.info("Weighting filters by their batch norms alone, since the backward pass raised %r", error)
        squares = {}
    importance = {}
    for name, info in infos.items():
        scale = fold_norm(info.norm)[0].detach() if info.norm else info.layer.weight.new_ones(len(info.layer.weight))
        prior = _PRIOR_WEIGHT * _normalize(scale.square())
        importance[name] = (prior + _normalize(squares[name]) if name in squares else prior).sqrt()
    return importance


def _normalize(values: Tensor) -> Tensor:
    return (values / values.mean()).nan_to_num(1)


def _sum_squared_gradients(model: nn.Module, infos: dict[str, LayerInfo], images: Tensor) -> dict[str, Tensor]:
    """Backpropagate random directions of the output, whose squared gradients estimate the Gauss-Newton diagonal."""
    names = {info.layer: name for name, info in infos.items()}
    squares: dict[str, Tensor] = {}
    offsets: list[tuple[str, Tensor]] = []
    scales: list[float] = []
    generator = torch.Generator().manual_seed(0)

    def add_offset(layer: Any, _: Any, output: Tensor) -> Any:
        # A leaf, so that frozen weights and in-place activations do not affect the gradient.
        offset = output.new_zeros(()).expand_as(output).requires_grad_()
        offsets.append((names[layer], offset))
        return output + offset

    with eval_mode(model), torch.enable_grad(), forward_hooks(names, add_offset):
        for batch in images.split(max(2, _MAX_BATCH_ELEMENTS // images[0].numel())):
            offsets.clear()
            outputs = [output for output in list_outputs(model(batch.clone())) if output.requires_grad]
            if not scales:  # each of several outputs counts equally, whatever its size and its unit
                scales = [float((output - output.mean(0)).detach().norm()) or 1 for output in outputs]
            directions = [
                torch.randn(output.shape, generator=generator).to(output) * (scales[0] / scale)
                for output, scale in zip(outputs, scales, strict=True)
            ]
            gradients = torch.autograd.grad(outputs, [offset for _, offset in offsets], directions, allow_unused=True)
            for (name, _), gradient in zip(offsets, gradients, strict=True):
                if gradient is not None:
                    by_filter = gradient.movedim(get_channel_axis(infos[name].layer), 0).square().flatten(1).sum(1)
                    squares[name] = squares.get(name, 0) + by_filter
    return squares
