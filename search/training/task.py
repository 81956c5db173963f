"""What a model's outputs mean, what it is trained for, and what it is judged by."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from layers.error_context import error_key
from layers.errors import InputError
from layers.ir.output_structure import decode_structure, map_leaves, nest_outputs
from layers.modules.output_adapter import OutputLayout
from search.config.kinds import CLASS_TASK_TYPES, AccuracyKind, OutputKind, TaskType
from search.config.study import StudyConfig
from search.config.user_code import UserProject
from search.models.output_kinds import BINARY_KINDS, convert_to_logits
from search.storage.schemas import TaskConfig
from search.storage.validation_data import get_accuracy_kind
from search.training import losses

_SQUARED_ERROR_WEIGHT = 10  # makes a relative squared error comparable with a divergence between classes
_BUILT_IN_LOSSES = {
    "classification": losses.compute_cross_entropy,
    "multi-label": losses.compute_multi_label_loss,
    "segmentation": losses.compute_mask_loss,
}


@dataclass(frozen=True)
class Task:
    """In its methods, `outputs` are those of a module or an engine for a batch, nested or as a flat sequence."""

    type: TaskType = "classification"
    flip: bool = True
    shift: bool = True
    loss: Callable[[Any, Any], Tensor] | None = F.cross_entropy
    user_metric: Callable[[Any, Any], Any] | None = None
    sign: int = +1  # -1 if a lower metric is better
    output_kind: OutputKind = "logits"
    accuracy_kind: AccuracyKind = "top-1"
    postprocess: Callable[[Any], Any] | None = None
    layout: OutputLayout = field(default_factory=OutputLayout)
    is_output_stated: bool = False  # by model.output

    @classmethod
    def from_baseline(cls, config: StudyConfig, project: UserProject | None, baseline: TaskConfig) -> Self:
        """Load the study's task. Without `project`, it lacks the user's functions."""
        built_in_loss = _BUILT_IN_LOSSES.get(baseline.task)
        loss, metric, postprocess = (_load_function(project, config, key) for key in ("loss", "metric", "postprocess"))
        is_classifier = baseline.task == "classification"
        return cls(
            baseline.task,
            flip=_get_first_set(config.data.flip, baseline.flip, is_classifier),
            shift=_get_first_set(config.data.shift, baseline.shift, is_classifier),
            loss=loss or (partial(built_in_loss, kind=baseline.output_kind) if built_in_loss else None),
            user_metric=metric,
            sign=-1 if config.task.better == "lower" else +1,
            output_kind=baseline.output_kind,
            accuracy_kind=get_accuracy_kind(config.task, baseline),
            postprocess=postprocess,
            layout=OutputLayout(decode_structure(baseline.output_structure), baseline.main_output),
            is_output_stated=config.model.output is not None,
        )

    @property
    def classifies(self) -> bool:
        """Whether the main output has one score for each class of an image."""
        return self.type == "classification"

    def select_outputs(self, outputs: Any) -> Any:
        """Return what a loss, a metric or `postprocess` takes: the main output, or else all in their structure."""
        leaves = self.layout.list_leaves(outputs)
        if self.type in CLASS_TASK_TYPES or self.is_output_stated:
            return leaves[self.layout.main_index]
        return nest_outputs(leaves, self.layout.structure)

    def compute_loss(self, outputs: Any, targets: Any) -> Tensor:
        assert self.loss
        return self.loss(self.select_outputs(outputs), targets.long() if self.type == "segmentation" else targets)

    def compute_distillation_loss(self, outputs: Any, teacher: Any, temperature: float) -> Tensor:
        compare_logits = partial(losses.compute_soft_cross_entropy, temperature=temperature)
        return self._compare_outputs(outputs, teacher, compare_logits, 1)

    def compute_divergence(self, teacher: Any, outputs: Any) -> float:
        """Return how far a changed network's outputs are from the original's."""
        error_weight = 1 if self.type in CLASS_TASK_TYPES else _SQUARED_ERROR_WEIGHT
        return float(self._compare_outputs(outputs, teacher, losses.compute_kl_divergence, error_weight))

    def _compare_outputs(
        self, outputs: Any, teacher: Any, compare_logits: Callable[[Tensor, Tensor], Tensor], error_weight: float
    ) -> Tensor:
        """Add the distance of the class scores, if there are any, and the relative error of the other outputs."""
        leaves, teacher_leaves = self.layout.list_leaves(outputs), self.layout.list_leaves(teacher)
        terms = []
        if self.type in CLASS_TASK_TYPES:
            logits, expected = (self.get_logits(part.pop(self.layout.main_index)) for part in (leaves, teacher_leaves))
            terms.append(compare_logits(logits, expected) * (logits.shape[2] if self.type == "multi-label" else 1))
        if leaves:
            terms.append(error_weight * losses.compute_relative_error(leaves, teacher_leaves))
        return torch.stack(terms).sum()

    def get_logits(self, main_output: Tensor) -> Tensor:
        """Return logits whose second axis has the alternatives, of which one is predicted."""
        convert = losses.split_labels if self.type == "multi-label" else convert_to_logits
        return convert(main_output, self.output_kind)

    def compute_metric(self, predictions: Any, targets: Any) -> float:
        """Call the user's metric, on copies as tensors."""
        assert self.user_metric
        targets = convert_to_tensors(targets)
        if self.type == "segmentation":
            targets = targets.long()
        value = self.user_metric(convert_to_tensors(predictions), targets)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"must return one number, got {value!r:.60}.") from None

    def predict_classes(self, outputs: Any) -> NDArray[np.int64]:
        """Return the predicted class index for each image of a classifier's outputs, which are arrays."""
        scores = self.layout.get_main(outputs)
        if self.output_kind in BINARY_KINDS:
            threshold = 0.5 if self.output_kind == "binary-probability" else 0
            return np.asarray(scores.reshape(-1) > threshold, np.int64)
        return np.asarray(scores.argmax(1))


def convert_to_tensors(nested: Any) -> Any:
    """Return a copy of nested arrays as tensors. Other leaves are kept."""
    return map_leaves(lambda leaf: torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, nested)


def _load_function(project: UserProject | None, config: StudyConfig, key: str) -> Callable[..., Any] | None:
    name = getattr(config.task, key)
    if not name or not project:
        return None
    with error_key(f"task.{key}"):
        return partial(project.call, project.load(name))


def _get_first_set(*values: bool | None) -> bool:
    return next(value for value in values if value is not None)
