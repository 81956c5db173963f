"""The plans that a search starts from. Each uses one family everywhere: random mixtures are never among the fastest."""

from operator import itemgetter
from typing import Any

from layers.families import DENSE, FAMILIES
from layers.options import SpeedDirection
from spaces.definition.distributions import Distribution
from spaces.definition.grid import get_level, list_resolution_levels
from spaces.definition.parameter_names import (
    PRECISION_PARAMETER,
    RESOLUTION_PARAMETER,
    get_family_parameter,
    get_option_parameter,
    get_width_parameter,
)
from spaces.definition.space import Space


def generate_initial_plans(space: Space) -> list[dict[str, Any]]:
    """Return each plan's parameters, in round-robin order of the families.

    The slower precision gets only the first half of a family's quantiles, each one round later. The families keep
    the highest resolution, and each lower one gets a plan whose layers are as dense as the space allows.
    """
    precisions = sorted(space.precisions, key=lambda precision: precision != "int8")
    scheduled = list(enumerate(_list_resolution_plans(space, precisions[0])))
    for family, family_class in FAMILIES.items():
        if not any(family in group.families for group in space.groups):
            continue
        for precision_index, precision in enumerate(precisions):
            quantiles = family_class.INITIAL_QUANTILES
            if precision_index > 0:
                quantiles = quantiles[: len(quantiles) // 2]
            for round_index, quantile in enumerate(quantiles, precision_index):
                scheduled.append((round_index, build_family_parameters(space, family, quantile, precision)))
    return [parameters for _, parameters in sorted(scheduled, key=itemgetter(0))]


def _list_resolution_plans(space: Space, precision: str) -> list[dict[str, Any]]:
    if not space.resolution:
        return []
    levels = list_resolution_levels(space.resolution)
    dense = build_family_parameters(space, DENSE, 0, precision)
    return [dense | {RESOLUTION_PARAMETER: levels[size]} for size in levels if size != space.resolution.full_size]


def build_family_parameters(space: Space, preferred_family: str, quantile: float, precision: str) -> dict[str, Any]:
    parameters: dict[str, Any] = {PRECISION_PARAMETER: precision}
    if space.resolution:
        parameters[RESOLUTION_PARAMETER] = space.resolution.distribution.get_quantile(1)
    for group in space.groups:
        family = next(name for name in (preferred_family, DENSE, *group.families) if name in group.families)
        parameters[get_family_parameter(group.name)] = family
        if group.width:
            parameters[get_width_parameter(group.name)] = group.width.get_quantile(1)
        for option, distribution in group.families[family].items():
            name = get_option_parameter(group.name, family, option)
            parameters[name] = _select_level(family, option, distribution, quantile)
    return parameters


def _select_level(family: str, option: str, distribution: Distribution, quantile: float) -> Any:
    """Return the parameter at `quantile` from the slowest to the fastest, or the first one if speed is unaffected."""
    options_class = FAMILIES[family].Options
    for annotation in options_class.model_fields[options_class.get_field_name(option)].metadata:
        if isinstance(annotation, SpeedDirection):
            return get_level(option, distribution, quantile if annotation.direction > 0 else 1 - quantile)
    return distribution.endpoints[0]
