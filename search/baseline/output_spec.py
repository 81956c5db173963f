"""Determines what a model's outputs mean, and sizes its head for the task."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from torch import nn

from layers.errors import InputError
from layers.ir.output_structure import decode_structure, encode_structure
from layers.modules.output_adapter import OutputLayout, adapt_output, find_output_layout
from layers.modules.state import create_probe, eval_mode
from search.baseline.records import STATED_EVIDENCE
from search.config.kinds import CLASS_TASK_TYPES, OutputKind, TaskType
from search.config.loader import Study
from search.data.geometry import IGNORED_PIXEL
from search.data.source import DatasetSource
from search.models.output_kinds import BINARY_KINDS, infer_output_kind
from search.storage.schemas import TaskConfig
from search.training.task import Task
from spaces.analysis.head import find_head, resize_head

_TYPES_BY_TARGET: dict[str, TaskType] = {
    "classes": "classification",
    "multi-label": "multi-label",
    "masks": "segmentation",
    "boxes": "detection",
    "arrays": "regression",
    "records": "regression",
}


@dataclass(frozen=True)
class OutputSpec:
    task_type: TaskType
    output_kind: OutputKind = "logits"
    evidence: str = ""  # for the kind
    layout: OutputLayout = field(default_factory=OutputLayout)
    type_evidence: str = ""

    @classmethod
    def from_stored(cls, stored: TaskConfig) -> Self:
        layout = OutputLayout(decode_structure(stored.output_structure), stored.main_output)
        return cls(stored.task, stored.output_kind, layout=layout)

    @property
    def classifies(self) -> bool:
        return self.task_type == "classification"

    @property
    def has_classes(self) -> bool:
        return self.task_type in CLASS_TASK_TYPES

    def to_stored(self, study: Study, source: DatasetSource) -> TaskConfig:
        """Return the record without the class names and the augmentations."""
        task = study.settings.task
        has_metric = self.task_type != "regression" or task.metric
        return TaskConfig(
            classes=[],
            classifies=self.classifies,
            task_type=self.task_type,
            output_kind=self.output_kind,
            output_structure=encode_structure(self.layout.structure),
            main_output=self.layout.main_index,
            is_imitation=not source.has_train_targets or not (self.has_classes or task.loss),
            scores_agreement=source.target_kind == "none" or not has_metric,
        )

    def create_task(self, study: Study, source: DatasetSource) -> Task:
        return Task.from_baseline(study.settings, study.project, self.to_stored(study, source))


def inspect_outputs(study: Study, model: nn.Module, shape: tuple[int, ...], source: DatasetSource) -> OutputSpec:
    """Return the type of the task and, where the outputs are class scores, their kind."""
    layout = find_output_layout(model, shape)
    output_shape = _compute_output_shape(model, shape)
    task_type, type_evidence = _infer_task_type(study, model, shape, output_shape, source)
    _check_task_keys(study, source, task_type)
    output_spec = OutputSpec(task_type, layout=layout, type_evidence=type_evidence)
    stated_kind = study.settings.model.output_kind
    if not output_spec.has_classes:
        if stated_kind:
            raise InputError("needs data whose targets are classes.", key="model.output_kind")
        return output_spec
    output_count = _count_scores(task_type, output_shape)
    class_count = count_data_classes(source) or max(2, output_count)
    _check_output_shape(task_type, output_shape, class_count)
    is_binary = task_type == "multi-label" or (output_count == 1 and class_count <= 2)
    if stated_kind:
        if (stated_kind in BINARY_KINDS) != is_binary:
            raise InputError(
                f"the binary kinds are for one output and two classes, or for multi-label data, got {stated_kind} for "
                f"{output_count} outputs and {class_count} classes.",
                key="model.output_kind",
            )
        return replace(output_spec, output_kind=stated_kind, evidence=STATED_EVIDENCE)
    if output_count == 1 and not is_binary:
        return replace(output_spec, evidence="the head is replaced")
    with adapt_output(model, shape):
        output_kind, evidence = infer_output_kind(model, shape, is_binary)
    return replace(output_spec, output_kind=output_kind, evidence=evidence)


def _infer_task_type(
    study: Study, model: nn.Module, shape: tuple[int, ...], output_shape: tuple[int, ...], source: DatasetSource
) -> tuple[TaskType, str]:
    config = study.settings
    by_target = _TYPES_BY_TARGET.get(source.target_kind)
    if config.task.type:
        if by_target and config.task.type not in (by_target, "regression"):
            raise InputError(
                f"must be {by_target} for targets that are {source.target_kind}, got {config.task.type}.",
                key="task.type",
            )
        return config.task.type, STATED_EVIDENCE
    if by_target == "classification" and config.task.loss and not config.model.output_kind:
        # With a custom loss, one output may also be a regression on integers.
        is_single = math.prod(output_shape) == 1
        is_binary = is_single and len(source.classes) == 2 and not config.task.metric
        if not is_binary and (is_single or len(output_shape) != 1):
            return "regression", "the outputs do not have a score for each class"
    if by_target:
        return by_target, f"the targets are {source.target_kind}"
    if config.task.postprocess:
        return "detection", "the study has task.postprocess"
    has_scores = config.model.output_kind or (output_shape[:1] > (1,) and find_head(model, shape))
    if has_scores and len(output_shape) <= 1:
        return "classification", "the model ends in a layer that gives a vector"
    # A map with the input's channels may be an image.
    if has_scores and output_shape[1:] == shape[1:] and (config.model.output_kind or output_shape != shape):
        return "segmentation", "the model ends in a layer that gives a vector for each pixel"
    return "regression", "no output is clearly class scores, so values are compared"


def _check_task_keys(study: Study, source: DatasetSource, task_type: TaskType) -> None:
    task = study.settings.task
    if task.metric and source.target_kind == "none":
        raise InputError("needs validation images with labels. Without it, accuracy is agreement.", key="task.metric")
    if task_type == "detection" and not task.postprocess and not task.metric:
        raise InputError(
            "is required for a detector: a function such as my_task.py:postprocess, which turns a batch's raw outputs "
            "into a dict of boxes, scores and labels for each image.",
            key="task.postprocess",
        )
    if task.postprocess and task_type != "detection" and not task.metric:
        raise InputError(f"needs boxes or a task.metric to use its results, in {task_type}.", key="task.postprocess")
    if task.accuracy == "map50" and task_type != "detection":
        raise InputError(f"map50 is for detection, and the task is {task_type}.", key="task.accuracy")


def _check_output_shape(task_type: TaskType, output_shape: tuple[int, ...], class_count: int) -> None:
    if task_type != "segmentation":
        if len(output_shape) > 1:
            message = f"the data has {class_count} classes, and the model's output has shape {output_shape}."
            raise InputError(message, key="model.name")
    elif len(output_shape) < 2 or len(output_shape) > 3 or _count_scores(task_type, output_shape) > IGNORED_PIXEL:
        raise InputError(
            f"a segmenter's output must have the shape (classes, height, width) for each image, with at most "
            f"{IGNORED_PIXEL} classes, got {output_shape}. model.output selects one of several.",
            key="model.name",
        )


def _count_scores(task_type: TaskType, output_shape: tuple[int, ...]) -> int:
    """Return the scores of one image, or of one pixel."""
    return math.prod(output_shape[:-2] if task_type == "segmentation" else output_shape)


def count_data_classes(source: DatasetSource) -> int:
    """Return the number of classes that the targets have, which is 0 for other targets or none."""
    if source.target_kind == "masks":
        return max(2, source.target_class_count)
    return len(source.classes) or (source.target_class_count if source.target_kind == "multi-label" else 0)


def count_classes(model: nn.Module, shape: tuple[int, ...], output_spec: OutputSpec) -> int:
    """Return the number of classes that the main output represents."""
    if _has_single_score(output_spec):
        return 2
    return _count_scores(output_spec.task_type, _compute_output_shape(model, shape))


def _has_single_score(output_spec: OutputSpec) -> bool:
    return output_spec.output_kind in BINARY_KINDS and output_spec.task_type != "multi-label"


def fit_head(
    study: Study, model: nn.Module, head: str | None, output_spec: OutputSpec, class_count: int, reinitialize: bool
) -> bool:
    """Resize the head for the task, and return whether it was replaced. `reinitialize` replaces it in any case."""
    if not head:
        return False
    model_config = study.settings.model
    output_count = len(model.get_submodule(head).weight)  # type: ignore[arg-type]
    stated_count = model_config.arguments.get("num_classes")
    if output_spec.has_classes:
        output_count = 1 if _has_single_score(output_spec) else class_count
    elif isinstance(stated_count, int) and not model_config.weights and output_spec.layout.structure == 0:
        output_count = stated_count
    return resize_head(model, head, output_count, reinitialize)


def _compute_output_shape(model: nn.Module, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the main output for one image."""
    with adapt_output(model, shape), eval_mode(model):
        return tuple(model(create_probe(model, shape)).shape[1:])
