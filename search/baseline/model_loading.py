"""Builds a study's model, loads its checkpoint, and finds the input sizes that it accepts."""

import logging
from dataclasses import dataclass, replace

from torch import nn

from layers.error_context import error_key
from layers.errors import InputError
from layers.modules.outputs import list_outputs
from layers.modules.state import create_probe, eval_mode
from search.baseline.input_prior import InputPrior, replace_size
from search.baseline.records import StatusCallback
from search.config.loader import Study
from search.config.model_factory import build_model, get_pretrained_config
from search.config.user_code import UserProject
from search.models.checkpoints import describe_checkpoint, find_class_names, load_weights, read_checkpoint
from spaces.architectures.registry import is_reference_network

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointInfo:
    classes: tuple[str, ...]  # named by the checkpoint or the model; empty if neither names any
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _ForwardFailure:
    cause: str
    depends_on_size: bool = True


def build_architecture(study: Study, report: StatusCallback) -> nn.Module:
    """Return the study's model, without published weights and without its checkpoint."""
    name = study.settings.model.name
    report(f"Building the model: {name}")
    with error_key("model.arguments" if is_reference_network(name) else "model.name"):
        return build_model(study.settings, study.project)


def load_checkpoint(study: Study, model: nn.Module, head: str | None) -> CheckpointInfo:
    """Load `model.weights` into `model`, if the study has that key."""
    model_config = study.settings.model
    model_classes = find_class_names(vars(model)) or find_class_names(get_pretrained_config(model))
    if not model_config.weights:
        if model_config.weights_key:
            raise InputError("needs model.weights.", key="model.weights_key")
        return CheckpointInfo(model_classes)
    with error_key("model.weights"):
        checkpoint = read_checkpoint(study.project.resolve_path(model_config.weights), model_config.weights_key)
        ignored_keys = load_weights(model, checkpoint.state, head)
    return CheckpointInfo(checkpoint.classes or model_classes, tuple(describe_checkpoint(checkpoint, ignored_keys)))


def filter_defaults(study: Study, model: nn.Module, prior: InputPrior, may_resize: bool) -> InputPrior:
    """Return `prior` with only the defaults that the model runs on.

    If there are none and `may_resize`, the default becomes the most conventional size that the model accepts.
    """
    failures = {inputs: _find_forward_failure(model, inputs.shape, study.project) for inputs in prior.defaults}
    if accepted := tuple(inputs for inputs, failure in failures.items() if failure is None):
        return replace(prior, defaults=accepted)
    shape = prior.defaults[0].shape
    failure = failures[prior.defaults[0]]
    assert failure is not None
    name = study.settings.model.name
    if not failure.depends_on_size:
        raise InputError(f"{name} {failure.cause}", key="model.name")
    message = f"{name} does not run on this size of image: at {'x'.join(map(str, shape))}, {failure.cause}"
    if may_resize:
        logger.info("Trying other sizes, since %s", message)
        penalties = prior.list_sizes()
        for size in sorted(penalties, key=lambda size: (penalties[size], size)):
            if _find_forward_failure(model, (shape[0], *size), study.project) is None:
                return replace(prior, defaults=(replace_size(prior.defaults[-1], size),))
    raise InputError(message, key="data.size")


def check_new_head(study: Study, model: nn.Module, shape: tuple[int, ...], head: str | None) -> None:
    """Raise InputError if the model has stopped running, since other layers share the size of its replaced head."""
    if failure := _find_forward_failure(model, shape, study.project):
        raise InputError(
            f"does not run with a new {head} for the data's classes: {failure.cause} Build the model with that many "
            "classes, through model.arguments.",
            key="model.name",
        )


def _find_forward_failure(model: nn.Module, shape: tuple[int, ...], project: UserProject) -> _ForwardFailure | None:
    """Return why the model does not run on inputs of `shape`, or None if it does."""
    images = create_probe(model, shape)
    try:
        with eval_mode(model):
            output = project.call(model, images)
    except InputError as error:
        return _ForwardFailure(str(error))
    tensors = list_outputs(output)
    if not tensors:
        cause = f"must return one tensor, or a tuple, list or dict that holds one, got a {type(output).__name__}."
        return _ForwardFailure(cause, depends_on_size=False)
    if tensors[0].shape[:1] != images.shape[:1]:  # `view(-1, n)` turns a larger map into more rows
        return _ForwardFailure(f"it returns shape {tuple(tensors[0].shape)} for {len(images)} images.")
    return None
