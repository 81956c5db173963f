"""One network: its space of variants, a plan from that space, and the transforms that apply the plan."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["apply", "few_shot", "load", "network", "preset", "transfer"]


def apply(
    model: "nn.Module", plan: Any, images: "Tensor", seed: int = 0, start: str = "fitted", effort: str = "thorough"
) -> "nn.Module":
    """Return a new module in eval mode, with the plan's layers fitted to `model` on those normalised images.

    `plan` is a dict as in plan.json, or the path of such a file. Gates start open, and close in training.
    With `start="scratch"` the plan's layers get random weights, and the others keep the model's.
    For a plan with a `resolution`, `images` have the model's own size, and the result takes that resolution.
    `effort="quick"` is a less accurate fit in a fraction of the time, for a model that you will train.
    """
    from layers.error_context import error_key, error_location
    from layers.errors import InputError
    from layers.fitting.effort import EFFORTS
    from spaces.definition.plan import read_plan
    from spaces.transforms.fitting import LayerFitter
    from spaces.transforms.initialization import initialize_from_scratch
    from spaces.transforms.resizing import check_input_sizes, create_resized_fitter

    if start not in ("fitted", "scratch"):
        raise InputError(f"start must be fitted or scratch, got {start!r}")
    if effort not in EFFORTS:
        raise InputError(f"effort must be {' or '.join(EFFORTS)}, got {effort!r}")
    plan = read_plan(plan)
    shape = tuple(images.shape[1:])
    if plan.resolution:
        with error_location("plan"), error_key("resolution"):
            check_input_sizes(model, shape, [plan.resolution])
    if start == "scratch":
        return initialize_from_scratch(model, plan, shape, seed)
    fitter = LayerFitter(model, images)
    if plan.resolution:
        fitter = create_resized_fitter(fitter, plan.resolution)
    return fitter.apply(plan, seed, EFFORTS[effort])


def network(name: str, classes: int = 10, **arguments: Any) -> "nn.Module":
    """Return one of the papers' networks, such as `cifar/preact-resnet20`, with random weights."""
    from spaces.architectures.registry import build_reference_network

    return build_reference_network(name, classes, **arguments)


def preset(name: str, model: "nn.Module", images: "Tensor", **options: Any) -> dict[str, Any]:
    """Return the plan that a paper's preset gives for `model`. `options` override those of its family."""
    from layers.error_context import error_location
    from layers.modules.normalization import normalize_model
    from spaces.analysis.layer_info import inspect_layers
    from spaces.definition.binding import bind_rules
    from spaces.definition.presets import get_preset_family
    from spaces.definition.rules import read_rules

    model = normalize_model(model, tuple(images.shape[1:]))
    with error_location(name):
        rules = read_rules([{"preset": name, get_preset_family(name): options}])
        space = bind_rules(rules, inspect_layers(model, images), ("fp32",), fitted=False)
    plan = space.build_plan(lambda _, distribution: distribution.get_quantile(0.5))
    return dict(plan.as_dict())


def transfer(student: "nn.Module", source: "nn.Module") -> list[str]:
    """Copy the dictionaries of `source` to the student's layers with as many inputs, and freeze them there.

    Return those layers' names.
    """
    from layers.error_context import error_location
    from spaces.transforms.initialization import copy_dictionaries

    with error_location("source"):
        return copy_dictionaries(student, source.state_dict())


def few_shot(trained: "nn.Module", classes: int, images: "Tensor", seed: int = 0) -> "nn.Module":
    """Return a copy with an untrained classifier for new classes. Dictionaries and old lookups' indices are frozen."""
    from layers.errors import InputError
    from layers.modules.normalization import normalize_model
    from layers.modules.state import copy_model
    from spaces.analysis.head import find_head
    from spaces.transforms.initialization import freeze_dictionaries, replace_classifier

    shape = tuple(images.shape[1:])
    student = copy_model(normalize_model(trained, shape))
    head = find_head(student, shape)
    if not head:
        raise InputError("the model's outputs do not come from a linear layer, a convolution or lookups")
    replace_classifier(student, head, classes, seed=seed)
    freeze_dictionaries(student, head)
    return student


def load(folder: str | os.PathLike[str], model: "nn.Module") -> "nn.Module":
    """Return an export as a torch module in eval mode. `model` is the original architecture, and is not changed.

    The module takes inputs of the manifest's `input.shape`.
    """
    from spaces.transforms.serialization import load_student

    return load_student(Path(folder), model)
