"""Finds the tensors in a module's output."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx

from layers.errors import InputError

_MAIN_OUTPUT_KEYS = ("logits", "logit", "out", "output", "outputs", "pred", "preds", "prediction", "scores", "main")


class NoTensorOutputError(InputError):
    """A model's output contains no tensor."""


def list_outputs(output: Any) -> list[Tensor]:
    """Return the tensors in a nested output in order, except that conventional names such as `logits` come first."""
    if isinstance(output, Tensor | fx.Proxy):
        return [output]  # type: ignore[list-item]
    if hasattr(output, "_asdict"):
        output = output._asdict()
    elif dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, Mapping):
        main_keys = [key for key in _MAIN_OUTPUT_KEYS if key in output]
        other_keys = [key for key in output if key not in main_keys]
        output = [output[key] for key in main_keys + other_keys]
    if isinstance(output, tuple | list):
        return [tensor for part in output for tensor in list_outputs(part)]
    return []


def get_main_output(output: Any) -> Tensor:
    """Return the first of `list_outputs(output)`, or raise NoTensorOutputError."""
    tensors = list_outputs(output)
    if not tensors:
        raise NoTensorOutputError(
            f"the model must return one tensor, or a tuple, list or dict that holds one, got a {type(output).__name__}"
        )
    return tensors[0]
