"""Decides whether the model's weights are used unchanged, or are trained on the data first."""

import math
from dataclasses import dataclass

from torch import nn

from layers.error_context import error_key
from layers.errors import InputError
from layers.modules.outputs import get_main_output
from layers.modules.state import create_probe, eval_mode, is_close
from search.baseline.class_order import create_identity_order, list_class_orders
from search.baseline.input_prior import InputPrior
from search.baseline.output_spec import OutputSpec, count_classes, count_data_classes
from search.baseline.prober import ForwardError, Prober
from search.baseline.records import StatusCallback
from search.baseline.training_sample import TrainingSample
from search.baseline.weight_examination import Examination, examine_weights
from search.config.loader import Study
from search.config.model_factory import build_model, needs_pretrained_weights
from search.config.user_code import is_code_reference
from search.data.source import DatasetSource
from search.models.initialization import INITIALIZERS
from search.training.batch_norms import has_trained_norms, list_batch_norms

# Fractions of the chance loss. A model's code may seed random weights, which can beat chance by accident.
_MIN_GAIN_OF_CHECKPOINT = 0.1
_MIN_GAIN_OF_CODE = 0.2
_FINE_TUNING_REMEDY = "To fine-tune the weights, set `model.trained: false`."
_PREPROCESSING_REMEDY = (
    "If they were trained for this data, give their data.size, data.mean, data.std and data.classes, and set "
    "`model.trained: true`."
)


@dataclass(frozen=True)
class WeightAssessment:
    is_trained: bool
    evidence: str
    needs_new_head: bool = False
    error: InputError | None = None  # why a run must stop
    examination: Examination | None = None  # if its preprocessing and class order are to be used


def find_prior_assessment(
    study: Study, model: nn.Module, shape: tuple[int, ...], output_spec: OutputSpec, class_count: int
) -> WeightAssessment | None:
    """Return the assessment if it needs no images, or None if the weights must be examined."""
    config = study.settings
    model_config = config.model
    is_user_code = is_code_reference(model_config.name)
    output_count = count_classes(model, shape, output_spec) if output_spec.has_classes and class_count else class_count
    is_mismatched = output_count != class_count
    if INITIALIZERS[config.train.start].adapts_export:
        return WeightAssessment(False, f"train.start is {config.train.start}", needs_new_head=True)
    if is_mismatched and (
        output_spec.task_type == "multi-label" or not _may_keep_head(study, output_count, class_count)
    ):
        mismatch = f"the data has {class_count:,} classes, and the model has {output_count:,} outputs"
        if model_config.trained:
            raise InputError(f"{mismatch}.", key="model.trained")
        error = None
        if model_config.weights and model_config.trained is None:
            error = InputError(f"{mismatch}. {_FINE_TUNING_REMEDY}", key="model.trained")
        return WeightAssessment(False, mismatch, needs_new_head=True, error=error)
    if model_config.weights:
        return None
    if needs_pretrained_weights(config):
        published_count = getattr(model, "pretrained_cfg", {}).get("num_classes", 1000)
        if model_config.arguments.get("num_classes", published_count) == published_count:
            return None
        evidence = "the published weights are for other classes"
        return WeightAssessment(bool(model_config.trained), evidence, needs_new_head=True)
    if is_user_code and not _has_random_weights(study, model, shape):
        return None
    needs_new_head = is_mismatched or (is_user_code and output_spec.has_classes and model_config.trained is None)
    return WeightAssessment(bool(model_config.trained), "the weights are random", needs_new_head)


def assess_weights(
    study: Study,
    model: nn.Module,
    source: DatasetSource,
    prior: InputPrior,
    output_spec: OutputSpec,
    is_order_known: bool,
    report: StatusCallback,
) -> WeightAssessment:
    """Search for the preprocessing and class order that suit the weights best, and compare the result with chance.

    `model` is normalized. The training split of `source` has targets if any split does.
    """
    model_config = study.settings.model
    default_inputs = prior.defaults[0]
    task = output_spec.create_task(study, source)
    output_count = count_classes(model, default_inputs.shape, output_spec)
    orders = [create_identity_order(len(source.classes))]
    if output_spec.classifies and source.classes and not is_order_known:
        orders = list_class_orders(source.classes, output_count)
    sample = TrainingSample(source, default_inputs)
    try:
        prober = Prober(model, sample, default_inputs, study.project, task)
        examination = examine_weights(
            prior,
            prober,
            task,
            orders,
            report,
            may_search_inputs=not default_inputs.ready and not needs_pretrained_weights(study.settings),
            may_permute=not is_order_known and len(set(source.classes)) == len(source.classes),
        )
    except ForwardError as error:
        raise InputError(str(error), key="model.name") from None

    if examination.comparison is None:
        evidence = "the weights are not random, and there is no loss to compare with chance"
        return WeightAssessment(model_config.trained is not False, evidence, examination=examination)
    evidence = str(examination.comparison)
    if examination.comparison.beats_chance(_compute_min_gain(study, model, sample, output_spec)):
        return WeightAssessment(model_config.trained is not False, evidence, examination=examination)
    if model_config.trained is not None:
        # Batch-norm statistics need no labels, so they still identify the preprocessing of trained weights.
        inputs = examination.inputs if model_config.trained and prober.has_norms else default_inputs
        input_evidence = examination.evidence if inputs == examination.inputs else {}
        order = orders[0] if output_spec.classifies else None
        fallback = Examination(inputs, order, examination.comparison, input_evidence)
        return WeightAssessment(model_config.trained, evidence, examination=fallback)
    if model_config.weights:
        cause = f"{model_config.weights} does not beat chance with any preprocessing that was tried ({evidence})."
        run_error = InputError(f"{cause} {_FINE_TUNING_REMEDY} {_PREPROCESSING_REMEDY}", key="model.trained")
        needs_new_head = output_spec.has_classes and output_count != count_data_classes(source)
        return WeightAssessment(False, evidence, needs_new_head, run_error)
    return WeightAssessment(
        False, f"the model does not beat chance: {evidence}", needs_new_head=output_spec.has_classes
    )


def _may_keep_head(study: Study, output_count: int, class_count: int) -> bool:
    """Return whether the outputs beyond the data's classes may be classes that this data set lacks."""
    model_config = study.settings.model
    if output_count < class_count or model_config.trained is False:
        return False
    if model_config.weights:
        return True
    return is_code_reference(model_config.name) and (bool(model_config.trained) or output_count <= 2 * class_count)


def _has_random_weights(study: Study, model: nn.Module, shape: tuple[int, ...]) -> bool:
    """Return whether the model's outputs change when its code is run with another seed."""
    reseeded_config = study.settings.model_copy(update={"seed": study.settings.seed + 1})
    with error_key("model.name"):
        reseeded_model = build_model(reseeded_config, study.project)
    with eval_mode(model), eval_mode(reseeded_model):
        output = get_main_output(model(create_probe(model, shape)))
        reseeded_output = get_main_output(reseeded_model(create_probe(reseeded_model, shape)))
    return not is_close(output, reseeded_output)


def _compute_min_gain(study: Study, model: nn.Module, sample: TrainingSample, output_spec: OutputSpec) -> float:
    """Return the fraction of the chance loss that the model must avoid to count as trained."""
    norms = list_batch_norms(model)
    if norms and not has_trained_norms(model):  # it has probably never been trained
        return _MIN_GAIN_OF_CODE
    min_gain = _MIN_GAIN_OF_CHECKPOINT if study.settings.model.weights else _MIN_GAIN_OF_CODE
    present_count = int((sample.class_frequencies > 0).sum())
    if not output_spec.classifies or present_count < 2:
        return min_gain
    # Training on skewed classes leaves a bias, which dominates the loss on a balanced sample.
    return min_gain * sample.label_entropy / math.log(present_count)
