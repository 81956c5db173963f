"""Builds the model that a study names."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from layers.errors import InputError
from layers.modules.output_adapter import MAIN_OUTPUT_ATTRIBUTE
from layers.options import parse_number, suggest_match
from search.config.study import StudyConfig
from search.config.user_code import UserProject, is_code_reference
from search.system.hub import describe_download_failure, prefer_cached_files
from search.system.seeding import seed_generators
from spaces.architectures.registry import SOURCES, build_reference_network

MODULE_REQUIREMENT = (
    "A search replaces and trains layers, so it needs the PyTorch module that this was exported from: the function "
    "that builds it, as in `model: {name: my_model.py:build, weights: best.pt}`, or the module itself in "
    "`search.optimize`. If only an ONNX file is left, the onnx2torch package converts many of them to modules."
)
_DOWNLOAD_REMEDY = (
    "Run this again once it serves them; the weights are cached after that. To do without them, use\n"
    "`search init offline` and `search run offline.yaml`, or add `--set model.pretrained=false`."
)


def needs_pretrained_weights(config: StudyConfig) -> bool:
    """Return whether the model starts from the published weights of timm or torchvision."""
    model_config = config.model
    name = model_config.name
    is_library_model = name.startswith(("timm/", "torchvision/")) and not is_code_reference(name)
    return is_library_model and model_config.pretrained and not model_config.weights and not model_config.distributions


def build_model(
    config: StudyConfig, project: UserProject, download: bool = False, plan_arguments: dict[str, Any] | None = None
) -> nn.Module:
    """Return the model in fp32 and eval mode on the CPU, with the library's published weights if `download`.

    `plan_arguments` holds a plan's values for the searched arguments.
    """
    plan_arguments = plan_arguments or {}
    _check_plan_arguments(config, plan_arguments)
    with seed_generators(config.seed):
        model = _call_builder(config, project, config.model.original_arguments | plan_arguments, download)
    if isinstance(model, nn.DataParallel):
        model = model.module
    if not isinstance(model, nn.Module):
        raise InputError(f"{config.model.name} must return a torch module, got a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"{config.model.name} returns a TorchScript module. {MODULE_REQUIREMENT}")
    module: nn.Module = getattr(model, "_orig_mod", model).cpu().float().eval()  # unwraps torch.compile
    for parameter in module.parameters():
        # `requires_grad_` refuses the parameters of lazy layers, and an integer parameter can have no gradient.
        parameter.requires_grad = parameter.dtype.is_floating_point or parameter.dtype.is_complex
    if config.model.output is not None:
        setattr(module, MAIN_OUTPUT_ATTRIBUTE, config.model.output)
    return module


def get_pretrained_config(model: nn.Module) -> dict[str, Any]:
    """Return the model's `pretrained_cfg`, in timm's format. Any model may have one."""
    return dict(getattr(model, "pretrained_cfg", None) or {})


def _check_plan_arguments(config: StudyConfig, arguments: dict[str, Any]) -> None:
    """Allow only numbers and the study's choices. A stored plan is untrusted, and a string in it could name a file."""
    for key, value in arguments.items():
        distribution = config.model.distributions.get(key)
        is_number = not math.isnan(parse_number(value))
        if not distribution or not (is_number or value in getattr(distribution, "values", ())):
            message = f"is not among the study's choices, got {value!r:.60}."
            raise InputError(message, key=f"arguments.{key}", location="plan")


def _call_builder(config: StudyConfig, project: UserProject, arguments: dict[str, Any], download: bool) -> Any:
    name = config.model.name
    library, _, library_name = name.partition("/")
    if is_code_reference(name):
        with prefer_cached_files():
            return project.call(project.load(name), **arguments)
    if name.lower().endswith(".onnx"):
        raise InputError(f"{name} is an ONNX file. {MODULE_REQUIREMENT}")
    if library in SOURCES:
        return build_reference_network(name, 10 if library == "cifar" else 1000, **arguments)
    if library == "timm":
        return _build_timm_model(project, library_name, arguments, download)
    if library == "torchvision":
        return _build_torchvision_model(project, library_name, arguments, needs_pretrained_weights(config), download)
    raise InputError(f"must be timm/NAME, torchvision/NAME, cifar/NAME or my_model.py:build, got {name}.")


def _build_timm_model(project: UserProject, name: str, arguments: dict[str, Any], download: bool) -> Any:
    import timm

    known_names = sorted({*timm.list_models(), *timm.list_pretrained()})
    if name not in known_names:
        raise InputError(f"must be a model that timm has, got {name}. {suggest_match(name, known_names)}")
    with prefer_cached_files(), _translate_download_errors(name, "huggingface.co", download):
        return project.call(timm.create_model, name, pretrained=download, **arguments)


def _build_torchvision_model(
    project: UserProject, name: str, arguments: dict[str, Any], is_pretrained: bool, download: bool
) -> Any:
    """Return the model with a `pretrained_cfg`. With `is_pretrained`, its structure fits the published weights."""
    from torchvision import models

    if name.lower() in models.list_models(models.detection):
        raise InputError(
            f"{name} decodes its boxes in `forward`. Search its backbone and heads, from a function such as "
            "my_model.py:build, and decode their outputs in task.postprocess. docs/detection.md shows how."
        )
    segmenter_names = models.list_models(models.segmentation)
    known_names = [*models.list_models(models), *segmenter_names]
    if name.lower() not in known_names:
        suggestion = suggest_match(name, known_names)
        raise InputError(f"must be a classifier or a segmenter that torchvision has, got {name}. {suggestion}")
    weights = models.get_model_weights(name)["DEFAULT"]
    keywords: dict[str, Any] = {}
    if name.lower() in ("googlenet", "inception_v3"):  # their builders change these along with the weights
        keywords = {"init_weights": False, "transform_input": is_pretrained}
        if is_pretrained:
            keywords["aux_logits"] = name.lower() != "googlenet"
    if name.lower() in segmenter_names:  # the default would download them
        keywords = {"weights_backbone": None}
    keywords |= arguments
    if is_pretrained:
        keywords.pop("num_classes", None)  # the head is replaced afterwards
    keywords["weights"] = weights if download else None
    with _translate_download_errors(name, "download.pytorch.org", download):
        model = project.call(models.get_model, name, **keywords)
    transform = weights.transforms()
    [resized_side] = transform.resize_size
    [crop_size] = getattr(transform, "crop_size", [resized_side])
    if name.lower() in segmenter_names:
        model.classes = weights.meta["categories"] if is_pretrained else None
        if hasattr(model, "aux_classifier"):  # it serves only the published training
            model.aux_classifier = None
    model.pretrained_cfg = {
        "input_size": (3, crop_size, crop_size),
        "crop_pct": crop_size / resized_side if hasattr(transform, "crop_size") else None,
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }
    return model


@contextmanager
def _translate_download_errors(name: str, host: str, download: bool) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if download and (cause := describe_download_failure(error)):
            message = f"The weights of {name} could not be fetched from {host}: {cause}.\n{_DOWNLOAD_REMEDY}"
            raise InputError(message) from None
        raise
