"""Runs the teacher on the student's own augmented batch, and compares their maps at the end of each stage."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.fitting.mixed_precision import run_mixed_precision
from layers.modules.memory_format import find_input_format
from layers.modules.state import create_probe, eval_mode, forward_hooks, seed_temporarily

_MAX_STAGES = 4


class FeatureDistiller:
    def __init__(self, teacher: nn.Module, student: nn.Module, names: list[str]) -> None:
        """`names` are modules of both models, as from `find_shared_stages`."""
        self._teacher = teacher
        self._pairs = [(student.get_submodule(name), teacher.get_submodule(name)) for name in names]
        self._maps: dict[nn.Module, Tensor] = {}

    @contextmanager
    def record_student_maps(self) -> Iterator[None]:
        with forward_hooks([module for module, _ in self._pairs], self._record_map):
            yield

    def run_teacher(self, images: Tensor) -> tuple[Any, list[Tensor]]:
        """Return the teacher's outputs, and its map at each stage."""
        modules = [module for _, module in self._pairs]
        memory_format = find_input_format(self._teacher, tuple(images.shape[1:]))
        with eval_mode(self._teacher), forward_hooks(modules, self._record_map):
            outputs = run_mixed_precision(self._teacher, images.clone(memory_format=memory_format))
        return outputs, [self._maps.pop(module) for module in modules]

    def compute_error(self, teacher_maps: list[Tensor]) -> Tensor | float:
        """Return the mean relative squared error of the student's recorded maps."""
        errors = []
        for (module, _), teacher_map in zip(self._pairs, teacher_maps, strict=True):
            if module in self._maps:  # a simulation of int8 calls no module
                expected = teacher_map.float()
                errors.append(F.mse_loss(self._maps.pop(module).float(), expected) / (expected.square().mean() + 1e-12))
        return torch.stack(errors).mean() if errors else 0.0

    def _record_map(self, module: Any, _: Any, output: Tensor) -> None:
        self._maps[module] = output


def find_shared_stages(teacher: nn.Module, student: nn.Module, shape: tuple[int, ...]) -> list[str]:
    """Return the last module of each of the last stages, or none unless the student has their shapes too.

    A narrower student is left free, since matching the teacher's maps through a projection costs it accuracy.
    """
    teacher_shapes = _list_map_shapes(teacher, shape)
    student_shapes = _list_map_shapes(student, shape)
    last_by_size: dict[torch.Size, str] = {}
    for name, map_shape in teacher_shapes.items():
        last_by_size.pop(map_shape[2:], None)
        last_by_size[map_shape[2:]] = name
    names = list(last_by_size.values())[-_MAX_STAGES:]
    return names if all(student_shapes.get(name) == teacher_shapes[name] for name in names) else []


def _list_map_shapes(model: nn.Module, shape: tuple[int, ...]) -> dict[str, torch.Size]:
    """Return, in the order of their completion, the modules that are called once and give a map of several pixels."""
    names = {module: name for name, module in model.named_modules() if name}
    shapes = {}
    call_counts: Counter[str] = Counter()

    def record_shape(module: Any, _: Any, output: Any) -> None:
        call_counts[names[module]] += 1
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2:].numel() > 1:
            shapes[names[module]] = output.shape

    with eval_mode(model), seed_temporarily(model), forward_hooks(names, record_shape):
        model(create_probe(model, shape))
    return {name: map_shape for name, map_shape in shapes.items() if call_counts[name] == 1}
