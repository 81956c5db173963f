"""Recognizes what a classifier's outputs are, and converts each kind to logits."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from layers.modules.outputs import get_main_output
from layers.modules.state import eval_mode
from search.config.kinds import OutputKind

BINARY_KINDS = ("binary-logit", "binary-probability")

_MIN_PROBABILITY = 1e-30
_SUM_TOLERANCE = 1e-3
_ROUNDED_SUM_TOLERANCE = 0.1  # for outputs that were computed in bfloat16 or int8
_PROBE_OFFSET = 1e4


def convert_to_logits(outputs: Tensor, kind: OutputKind) -> Tensor:
    """Return one logit for each class, on the second axis. A single output is the score of class 1."""
    if kind in ("logits", "log-probabilities"):
        return outputs
    if kind == "probabilities":
        # Some models apply their softmax only in eval mode, and return logits in training.
        is_normalized = (outputs.min() >= 0) & ((outputs.sum(1) - 1).abs().max() < _ROUNDED_SUM_TOLERANCE)
        return torch.where(is_normalized, _compute_log(outputs), outputs)
    scores = outputs[:, None] if outputs.ndim == 1 or outputs.shape[1] > 1 else outputs
    if kind == "binary-probability":
        is_normalized = (scores - 0.5).abs().max() < 0.5 + _ROUNDED_SUM_TOLERANCE
        scores = torch.where(is_normalized, _compute_log(scores) - _compute_log(1 - scores), scores)
    return torch.cat([torch.zeros_like(scores), scores], 1)


def infer_output_kind(model: nn.Module, shape: tuple[int, ...], is_binary: bool = False) -> tuple[OutputKind, str]:
    """Return the kind of a classifier's outputs, and the evidence. The model need not be trained.

    With `is_binary`, each value is the score of a label or of a pixel.
    """
    images = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    with eval_mode(model):
        outputs = get_main_output(model(images.clone()))
    if is_binary or outputs[0].numel() == 1:
        if _is_bounded(model, images):
            return "binary-probability", "the output stays in [0, 1] whatever the last layer returns"
        return "binary-logit", "the output is unbounded"
    if outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < _SUM_TOLERANCE:
        return "probabilities", "the outputs are non-negative and sum to 1"
    if outputs.logsumexp(1).abs().max() < _SUM_TOLERANCE:
        return "log-probabilities", "the outputs' exponentials sum to 1"
    return "logits", "the outputs are not normalized"


def _is_bounded(model: nn.Module, images: Tensor) -> bool:
    """Return whether the output stays in [0, 1] when each layer with as many channels is driven to both extremes."""
    offsets = _PROBE_OFFSET * (-1) ** torch.arange(len(images))

    def add_offsets(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        if len(output) != len(offsets):
            return output
        return output + offsets.view(-1, *[1] * (output.ndim - 1))

    with eval_mode(model), ExitStack() as hooks:
        channel_counts = (1, *get_main_output(model(images.clone())).shape[1:2])
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and len(module.weight) in channel_counts:
                hooks.enter_context(module.register_forward_hook(add_offsets))
        outputs = get_main_output(model(images))
    return bool(outputs.min() >= 0 and outputs.max() <= 1)


def _compute_log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=_MIN_PROBABILITY).log()
