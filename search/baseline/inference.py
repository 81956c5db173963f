"""Infers the baseline of a new run: its splits, preprocessing, class order, augmentations and training state."""

from dataclasses import dataclass, replace

from torch import nn

from layers.error_context import error_key
from layers.errors import InputError
from layers.modules.normalization import normalize_model
from search.baseline.augmentation_decision import decide_augmentations
from search.baseline.class_order import apply_class_order
from search.baseline.decisions import (
    create_class_order_decision,
    create_trained_decision,
    describe_assessment,
    describe_decision,
    describe_task,
    list_input_decisions,
    list_task_decisions,
)
from search.baseline.input_prior import InputPrior
from search.baseline.model_loading import (
    CheckpointInfo,
    build_architecture,
    check_new_head,
    filter_defaults,
    load_checkpoint,
)
from search.baseline.output_spec import OutputSpec, count_classes, count_data_classes, fit_head, inspect_outputs
from search.baseline.records import Baseline, Decision, StatusCallback
from search.baseline.source_preparation import order_classes, split_source
from search.baseline.task_validation import validate_task
from search.baseline.weight_assessment import WeightAssessment, assess_weights, find_prior_assessment
from search.config.loader import Study
from search.config.model_factory import build_model, needs_pretrained_weights
from search.data.bit_depth import infer_max_value
from search.data.image_directory import normalize_class_name
from search.data.preprocessing import Preprocessing
from search.data.source import DatasetSource
from search.data.splitting import limit_shots
from search.storage.schemas import BaselineConfig, TaskConfig
from spaces.analysis.head import find_head


@dataclass(frozen=True)
class _LoadedStudy:
    """The model and the data, before the weights are assessed."""

    model: nn.Module
    head: str | None
    checkpoint: CheckpointInfo
    source: DatasetSource
    prior: InputPrior
    output_spec: OutputSpec
    is_order_known: bool  # the study, the checkpoint or the model names the classes

    @property
    def default_inputs(self) -> Preprocessing:
        return self.prior.defaults[0]


def infer_baseline(
    study: Study, raw_source: DatasetSource, export_inputs: Preprocessing | None, report: StatusCallback
) -> Baseline:
    """Return the baseline of a new run. `export_inputs` is the preprocessing of the export that it adapts, if any."""
    config = study.settings
    loaded = _load_study(study, raw_source, export_inputs, report)
    output_spec = loaded.output_spec

    class_count = count_data_classes(loaded.source)
    assessment = find_prior_assessment(study, loaded.model, loaded.default_inputs.shape, output_spec, class_count)
    needs_download = needs_pretrained_weights(config)
    if assessment is None:
        if needs_download:
            loaded = replace(loaded, model=build_model(config, study.project, download=True))
            needs_download = False
        assessment = _assess_on_images(study, loaded, report)

    source = _match_source_to_model(study, raw_source, loaded, assessment, report)
    inputs = assessment.examination.inputs if assessment.examination else loaded.default_inputs
    task_config = output_spec.to_stored(study, source)
    if task_config.is_imitation and not assessment.is_trained:
        assessment = replace(assessment, error=_create_untrained_error(source, assessment))
    classes = _name_classes(study, loaded, source, assessment)
    is_head_new = fit_head(study, loaded.model, loaded.head, output_spec, len(classes), assessment.needs_new_head)
    if is_head_new:
        check_new_head(study, loaded.model, inputs.shape, loaded.head)
    model = normalize_model(loaded.model, inputs.shape)
    task = output_spec.create_task(study, source)
    validate_task(task, model, _select_labeled_split(source), inputs, study.project)

    trained_model = model if assessment.is_trained else None
    augmentations = decide_augmentations(study, source, inputs, trained_model, task, task_config.is_imitation, report)
    task_config = task_config.model_copy(update={"classes": list(classes)})
    decisions = list_input_decisions(study, loaded.prior, inputs, assessment)
    decisions += list_task_decisions(study, output_spec, task_config)
    if output_spec.classifies and source.classes:
        decisions.append(create_class_order_decision(study, source, assessment, loaded.is_order_known))
    if output_spec.has_classes:
        decisions.append(Decision("model.output_kind", output_spec.output_kind, output_spec.evidence))
    if augmentations:
        task_config = task_config.model_copy(
            update={"flip": augmentations.flip.value, "shift": augmentations.shift.value}
        )
        decisions += [augmentations.flip, augmentations.shift]
    decisions.append(create_trained_decision(study, assessment))
    notes = (
        *loaded.checkpoint.notes,
        f"Inputs: {inputs}",
        *map(describe_decision, decisions),
        *describe_assessment(assessment, source, is_head_new),
        *describe_task(task_config),
    )
    return Baseline(
        model=model,
        source=limit_shots(source, config.data.shots),
        inputs=inputs,
        config=_create_baseline_config(source, inputs, task_config, assessment.is_trained),
        decisions=tuple(decisions),
        notes=notes,
        error=assessment.error,
        needs_download=needs_download,
    )


def _is_presumed_trained(study: Study) -> bool:
    model_config = study.settings.model
    return bool(model_config.weights) if model_config.trained is None else model_config.trained


def _load_study(
    study: Study, raw_source: DatasetSource, export_inputs: Preprocessing | None, report: StatusCallback
) -> _LoadedStudy:
    """Split the data, build the model, load its checkpoint, and inspect its outputs at the default input size."""
    data = study.settings.data
    source = split_source(raw_source, data, report, is_trained=_is_presumed_trained(study))
    model = build_architecture(study, report)
    if export_inputs:
        prior = InputPrior(data, (export_inputs,))
    else:
        max_value = data.max_value or infer_max_value(
            raw_source, report=lambda fraction: report(f"Finding the bit depth: {fraction:.0%}")
        )
        prior = InputPrior.from_config(data, source, model, max_value)
    prior = filter_defaults(study, model, prior, may_resize=export_inputs is None)
    shape = prior.defaults[0].shape
    head = find_head(model, shape)
    checkpoint = load_checkpoint(study, model, head)
    source = order_classes(source, data.classes, checkpoint.classes)
    is_order_known = bool(source.classes) and source.classes == tuple(
        map(normalize_class_name, data.classes or checkpoint.classes)
    )
    output_spec = inspect_outputs(study, model, shape, source)
    return _LoadedStudy(model, head, checkpoint, source, prior, output_spec, is_order_known)


def _assess_on_images(study: Study, loaded: _LoadedStudy, report: StatusCallback) -> WeightAssessment:
    source = _select_labeled_split(loaded.source)
    model = normalize_model(loaded.model, loaded.default_inputs.shape)
    if not loaded.output_spec.classifies:  # the assessment uses the task's functions
        task = loaded.output_spec.create_task(study, source)
        validate_task(task, model, source, loaded.default_inputs, study.project)
    return assess_weights(
        study,
        model,
        source,
        loaded.prior,
        loaded.output_spec,
        loaded.is_order_known,
        lambda detail: report(f"Trying the model: {detail}"),
    )


def _select_labeled_split(source: DatasetSource) -> DatasetSource:
    """Return `source` with the validation images in place of training images that have no targets."""
    if source.has_train_targets or source.target_kind == "none":
        return source
    return replace(source, parts=source.parts | {"train": source.parts["validation"]}, withholds_train_targets=False)


def _create_untrained_error(source: DatasetSource, assessment: WeightAssessment) -> InputError:
    missing = "task.loss" if source.has_train_targets else "labels for the training images"
    message = f"the model is not trained for this data ({assessment.evidence}), and training it needs {missing}."
    if source.has_train_targets and source.target_kind == "boxes":
        message += " task.postprocess must give xyxy boxes in the input's pixels, and the labels that the data has."
    return InputError(
        f"{message} Give trained weights, or set `model.trained: true` to use these.", key="model.weights"
    )


def _name_classes(
    study: Study, loaded: _LoadedStudy, source: DatasetSource, assessment: WeightAssessment
) -> tuple[str, ...]:
    """Return a name for each class of the model. Those that neither the data nor the model names have numbers."""
    if source.classes or not loaded.output_spec.has_classes:
        return source.classes or source.target_names
    class_count = count_data_classes(source)
    if not class_count or not assessment.needs_new_head:
        class_count = count_classes(loaded.model, loaded.default_inputs.shape, loaded.output_spec)
    names = source.target_names or tuple(study.settings.data.classes or loaded.checkpoint.classes)
    if study.settings.data.classes and len(names) > class_count:
        raise InputError(f"has {len(names):,} names, and the model has {class_count:,} classes.", key="data.classes")
    return (*names[:class_count], *map(str, range(len(names), class_count)))


def _match_source_to_model(
    study: Study, raw_source: DatasetSource, loaded: _LoadedStudy, assessment: WeightAssessment, report: StatusCallback
) -> DatasetSource:
    """Return the splits that suit the assessment, with the classes numbered as the model's outputs are."""
    data = study.settings.data
    source = loaded.source
    if assessment.is_trained != _is_presumed_trained(study):
        source = split_source(raw_source, data, report, is_trained=assessment.is_trained)
        source = order_classes(source, data.classes, loaded.checkpoint.classes)
    output_count = count_classes(loaded.model, loaded.default_inputs.shape, loaded.output_spec)
    if assessment.examination and assessment.examination.order:
        source = apply_class_order(source, assessment.examination.order, output_count)
    class_count = count_data_classes(source)
    is_mismatched = output_count != class_count and (source.classes or assessment.needs_new_head)
    if loaded.output_spec.has_classes and class_count and not loaded.head and is_mismatched:
        raise InputError(
            f"the data has {class_count} classes, and the model has {output_count} outputs, which "
            "do not come from a linear layer or a convolution that could be replaced.",
            key="model.name",
        )
    return source


def _create_baseline_config(
    source: DatasetSource, inputs: Preprocessing, task_config: TaskConfig, is_trained: bool
) -> BaselineConfig:
    with error_key("data"):  # a model's `pretrained_cfg` may have a value that is not supported
        stored_inputs = inputs.to_stored()
    return BaselineConfig(
        **dict(stored_inputs),
        **dict(task_config),
        trained=is_trained,
        deduplicated=True,
        validation_seen=source.validation_seen,
        test_seen=source.test_seen,
    )
