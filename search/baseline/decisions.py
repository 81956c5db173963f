"""Lists the decisions about a baseline with their evidence, and formats them for the user."""

from typing import Any

from layers.ir.output_structure import decode_structure, has_missing_outputs, list_output_paths
from search.baseline.input_prior import InputPrior
from search.baseline.output_spec import OutputSpec
from search.baseline.records import STATED_EVIDENCE, Decision
from search.baseline.weight_assessment import WeightAssessment
from search.config.loader import Study
from search.data.preprocessing import MAX_16_BIT_VALUE, Preprocessing
from search.data.source import DatasetSource
from search.storage.schemas import TaskConfig

_MAX_LISTED_VALUES = 8


def list_input_decisions(
    study: Study, prior: InputPrior, inputs: Preprocessing, assessment: WeightAssessment
) -> list[Decision]:
    """Return a decision for each property of the preprocessing."""
    size = inputs.shape[1:]
    if inputs.ready:
        return [Decision("data.size", list(size), "the data set gives floats, which are used as they are")]
    evidence = assessment.examination.evidence if assessment.examination else {}
    config_origin = "from the model's configuration"
    has_configured_size = prior.configured is not None and size == prior.configured.shape[1:]
    geometry_origin = config_origin if has_configured_size else "the default"
    size_origin = "the size of the images" if size == prior.image_size and not has_configured_size else geometry_origin
    normalization_origin = config_origin if prior.configured else "the default"
    rows: dict[str, tuple[Any, str]] = {
        "size": (list(size), evidence.get("data.size", size_origin)),
        "crop": (inputs.crop, evidence.get("data.crop", geometry_origin)),
        "crop_mode": (inputs.crop_mode, "as for data.crop"),
        "interpolation": (inputs.interpolation, evidence.get("data.interpolation", geometry_origin)),
        "mean": (list(inputs.mean), evidence.get("data.mean", normalization_origin)),
        "std": (list(inputs.std), "as for data.mean"),
        "channel_order": (inputs.channel_order, evidence.get("data.channel_order", "the default")),
    }
    if inputs.max_value != MAX_16_BIT_VALUE:
        rows["max_value"] = inputs.max_value, "the 16-bit images use no more bits"
    data = study.settings.data
    return [
        Decision(f"data.{name}", value, text if getattr(data, name) is None else STATED_EVIDENCE)
        for name, (value, text) in rows.items()
    ]


def list_task_decisions(study: Study, output_spec: OutputSpec, task_config: TaskConfig) -> list[Decision]:
    """Return the decisions on the task's type, unless labels make it a classification, and on the main output."""
    decisions = []
    if not output_spec.classifies or task_config.scores_agreement:
        decisions.append(Decision("task.type", output_spec.task_type, output_spec.type_evidence))
    paths = list_output_paths(output_spec.layout.structure)
    is_stated = study.settings.model.output is not None
    if len(paths) > 1 and (output_spec.has_classes or is_stated):
        evidence = STATED_EVIDENCE if is_stated else f"among {_format_value(paths)}"
        decisions.append(Decision("model.output", paths[output_spec.layout.main_index], evidence))
    return decisions


def describe_task(task_config: TaskConfig) -> list[str]:
    """Return lines on the outputs that are left out, and on training and scoring without targets."""
    notes = []
    if has_missing_outputs(decode_structure(task_config.output_structure)):
        notes.append("Outputs that are not float tensors with a batch axis are None in every point")
    if task_config.is_imitation:
        notes.append("Plans are trained to imitate the original's outputs, without labels")
    if task_config.scores_agreement:
        notes.append("Accuracy is agreement with the original")
    return notes


def create_class_order_decision(
    study: Study, source: DatasetSource, assessment: WeightAssessment, is_order_known: bool
) -> Decision:
    examination = assessment.examination
    if is_order_known:
        order_evidence = STATED_EVIDENCE if study.settings.data.classes else "named by the checkpoint or the model"
    elif examination and examination.order and "data.classes" in examination.evidence:
        order_evidence = f"{examination.order.name}: {examination.evidence['data.classes']}"
    else:
        order_evidence = "the data's order"
    return Decision("data.classes", list(source.classes), order_evidence)


def create_trained_decision(study: Study, assessment: WeightAssessment) -> Decision:
    is_stated = study.settings.model.trained is not None
    evidence = f"{STATED_EVIDENCE}; {assessment.evidence}" if is_stated else assessment.evidence
    return Decision("model.trained", None if assessment.error else assessment.is_trained, evidence)


def describe_decision(decision: Decision) -> str:
    """Return a decision as one line."""
    return f"  {decision.key}: {_format_value(decision.value)} ({decision.evidence})"


def describe_assessment(assessment: WeightAssessment, source: DatasetSource, is_head_new: bool) -> list[str]:
    """Return lines that say whether the model is trained before the search."""
    if assessment.error:
        return []
    if not assessment.is_trained:
        if is_head_new:
            return ["The model gets a new head, and is trained on this data first"]
        return ["The model is trained on this data first"]
    notes = ["The model is trained for this data, and is used as it is"]
    if source.validation_seen:
        notes.append("The model may have seen the validation images, so its accuracy and the drops may be overstated")
    return notes


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        elements = [_format_value(element) for element in value[:_MAX_LISTED_VALUES]]
        if len(value) > _MAX_LISTED_VALUES:
            elements.append("...")
        return f"[{', '.join(elements)}]"
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
