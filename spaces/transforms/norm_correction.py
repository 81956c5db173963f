"""Corrects a student's batch norms for the shift that replacing layers causes in their inputs."""

from collections.abc import Callable, Iterable, Set
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layers.lowering.parameters import fold_norm
from layers.modules.memory_format import find_input_format
from layers.modules.state import eval_mode

_MAX_IMAGES = 128
_MAX_INPUT_ELEMENTS = 12_000_000  # bounds the memory of the batch


class NormCorrector:
    """Shifts and scales each batch norm's running statistics by the change of its input from the original model.

    Plain recalibration would replace statistics of the whole training set by the noisy ones of a few images.
    """

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self._model = model
        image_count = max(1, min(_MAX_IMAGES, _MAX_INPUT_ELEMENTS // images[0].numel()))
        # One batch, so that each norm sees the corrected ones before it.
        self._batch = images[:image_count].to(memory_format=find_input_format(model, tuple(images.shape[1:])))
        self._original_moments: dict[str, tuple[Tensor, Tensor]] = {}
        names = [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.BatchNorm2d) and module.track_running_stats
        ]
        if names:
            _visit_norm_inputs(model, names, self._batch, self._record_moments)

    def correct_norms(self, student: nn.Module, preserved: Set[str] = frozenset()) -> None:
        """Correct each norm. Those named in `preserved` keep their eval-mode outputs, which a fit has relied on.

        Their scale and shift offset the new statistics, so that they give the same outputs in training mode too.
        """
        if self._original_moments:
            correct_norm = partial(self._correct_norm, student, preserved)
            _visit_norm_inputs(student, self._original_moments, self._batch, correct_norm)

    def _record_moments(self, name: str, mean: Tensor, variance: Tensor) -> None:
        self._original_moments[name] = (mean, variance)

    def _correct_norm(self, student: nn.Module, preserved: Set[str], name: str, mean: Tensor, variance: Tensor) -> None:
        original: Any = self._model.get_submodule(name)
        norm: Any = student.get_submodule(name)
        if name in preserved and not norm.affine:
            return
        original_mean, original_variance = self._original_moments[name]
        ratio = (variance / original_variance).clamp(min=0.01)
        norm.running_mean = mean + (original.running_mean - original_mean) * ratio.sqrt()
        norm.running_var = (original.running_var + norm.eps) * ratio - norm.eps * ratio.clamp(max=1)
        if name in preserved:
            scale, shift = fold_norm(original)
            norm.weight.copy_(scale * (norm.running_var + norm.eps).sqrt())
            norm.bias.copy_(shift + scale * norm.running_mean)


def _visit_norm_inputs(
    model: nn.Module, names: Iterable[str], images: Tensor, visit: Callable[[str, Tensor, Tensor], None]
) -> None:
    """Call `visit` with each named norm's input mean and variance plus epsilon, before that norm runs."""

    def measure_input(name: str, norm: Any, inputs: Any) -> None:
        mean, variance = torch.batch_norm_update_stats(inputs[0], None, None, 0)
        visit(name, mean, variance + norm.eps)

    with ExitStack() as hooks, eval_mode(model):
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(measure_input, name)))
        model(images.clone())
