"""Selects channels-last where a module's results stay the same."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layers.modules.outputs import list_outputs
from layers.modules.state import copy_model, create_probe, eval_mode, forward_hooks, is_close, seed_temporarily

logger = logging.getLogger(__name__)

_GPU_TOLERANCE = 2e-2  # cuDNN may use TF32, which keeps ten mantissa bits, in one format and not in the other
_input_formats: WeakKeyDictionary[nn.Module, dict[tuple[int, ...], torch.memory_format]] = WeakKeyDictionary()


def find_input_format(model: nn.Module, shape: tuple[int, ...]) -> torch.memory_format:
    """Return channels-last if the model in eval mode gives the same results on such inputs, else contiguous.

    The first call for a model and shape runs the model, and so its hooks. The result is cached.
    """
    formats = _input_formats.setdefault(model, {})
    if shape not in formats:
        with eval_mode(model):
            formats[shape] = _compare_formats(shape, partial(_record_activations, model, shape))
    return formats[shape]


def select_memory_format(model: nn.Module, shape: tuple[int, ...]) -> torch.memory_format:
    """Convert the model in place to channels-last if its results stay the same, and return its inputs' format."""

    def record_both_modes(memory_format: torch.memory_format) -> list[Tensor]:
        clone = copy_model(model)
        set_memory_format(clone, memory_format)
        activations = _record_activations(clone.eval(), shape, memory_format)
        clone.train()
        for module in clone.modules():
            # The statistics of two images would amplify rounding errors.
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return activations + _record_activations(clone, shape, memory_format)

    memory_format = _compare_formats(shape, record_both_modes)
    set_memory_format(model, memory_format)
    _input_formats.setdefault(model, {})[shape] = memory_format
    return memory_format


def set_memory_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    """Convert the model's 4-dimensional parameters in place."""
    for parameter in model.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=memory_format)


def _compare_formats(
    shape: tuple[int, ...], record_activations: Callable[[torch.memory_format], list[Tensor]]
) -> torch.memory_format:
    """Return channels-last if `record_activations` gives the same tensors in both formats, else contiguous."""
    if len(shape) != 3:
        return torch.contiguous_format
    try:
        expected = record_activations(torch.contiguous_format)
        actual = record_activations(torch.channels_last)
    except Exception as error:  # the user's model may raise anything; the caller's run repeats an unrelated error
        logger.info("Using the contiguous memory format, since comparing the formats raised %r", error)
        return torch.contiguous_format
    is_same = partial(is_close, tolerance=_GPU_TOLERANCE) if expected[-1].is_cuda else is_close
    if len(actual) == len(expected) and all(map(is_same, actual, expected)):
        return torch.channels_last
    logger.info("Using the contiguous memory format, since the model gives other results in channels-last")
    return torch.contiguous_format


def _record_activations(model: nn.Module, shape: tuple[int, ...], memory_format: torch.memory_format) -> list[Tensor]:
    """Return the input of each convolution and linear layer, and the output. Zero weights can hide the former."""
    activations: list[Tensor] = []

    def record_inputs(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        activations.extend(tensor.clone() for tensor in list_outputs(inputs))

    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    with torch.no_grad(), seed_temporarily(model), forward_hooks(layers, record_inputs), _WithoutDropout():
        output = model(create_probe(model, shape).to(memory_format=memory_format))
    return [*activations, *list_outputs(output)]


class _WithoutDropout(TorchFunctionMode):
    """Skips elementwise dropout, whose mask is drawn in memory order."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.dropout, F.alpha_dropout):
            return args[0]
        return function(*args, **(kwargs or {}))
