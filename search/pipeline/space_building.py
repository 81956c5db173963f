"""Binds a study's rules to its model, and to each architecture that its searched arguments give."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from layers.error_context import error_key
from layers.errors import InputError
from layers.families import FAMILIES
from search.config.loader import Study
from search.models.initialization import INITIALIZERS, StudentInitializer
from spaces.analysis.channel_groups import find_channel_groups
from spaces.analysis.layer_info import inspect_layers
from spaces.definition.binding import bind_rules
from spaces.definition.distributions import Categorical, Distribution
from spaces.definition.resolution import bind_resolution
from spaces.definition.space import Space
from spaces.transforms.resizing import check_input_sizes


def build_space(study: Study, model: nn.Module, shape: tuple[int, ...]) -> Space:
    channel_groups = find_channel_groups(model, shape) if any(rule.width for rule in study.rules) else ()
    layers = inspect_layers(model, torch.zeros(1, *shape))
    uses_fits = INITIALIZERS[study.settings.train.start].uses_fits
    space = bind_rules(study.rules, layers, study.settings.target.precision, channel_groups, uses_fits)
    distribution = study.settings.target.resolution_distribution
    if not distribution:
        return space
    with error_key("target.resolution"):
        resolution = bind_resolution(distribution, (shape[1], shape[2]))
        check_input_sizes(model, shape, resolution.list_sizes())
    return replace(space, resolution=resolution)


def add_architecture_search(space: Space, study: Study, initializer: StudentInitializer) -> Space:
    """Return `space` with the model's searched arguments, after trying the endpoints of each."""
    distributions = study.settings.model.distributions
    if not distributions:
        return space

    @functools.lru_cache(8)
    def bind_architecture(*arguments: tuple[str, Any]) -> Space:
        return build_space(study, initializer.build_architecture(dict(arguments)), initializer.shape)

    def rebuild_space(arguments: dict[str, Any]) -> Space:
        try:
            return bind_architecture(*arguments.items())
        except InputError:  # its trial then fails with the cause, and the search continues
            return Space((), space.precisions)

    for key, distribution in distributions.items():
        for value in distribution.endpoints:
            try:
                bind_architecture((key, value))
            except InputError as error:
                raise InputError(f"{value} does not work. {error}", key=f"model.arguments.{key}") from None
    return replace(space, arguments=distributions, rebuild=rebuild_space)


def check_source_export(space: Space, initializer: StudentInitializer) -> None:
    """Raise unless the source suits a plan with a transferable family wherever the space allows one."""

    def suggest_value(_: str, distribution: Distribution) -> Any:
        if isinstance(distribution, Categorical):
            for name, family in FAMILIES.items():
                if family.IS_TRANSFERABLE and name in distribution.values:
                    return name
        return distribution.get_quantile(1)

    with error_key("train.source"):
        initializer.create_student(space.build_plan(suggest_value))
