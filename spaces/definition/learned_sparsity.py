"""The layers of a space whose sparsity training may choose, and the plans that such training starts from."""

from dataclasses import dataclass, replace
from typing import Any

from layers.families import FAMILIES
from spaces.definition.distributions import Interval
from spaces.definition.initial_plans import build_family_parameters
from spaces.definition.parameter_names import get_option_parameter, get_width_parameter
from spaces.definition.plan import Plan
from spaces.definition.space import Space

# A layer of n weights starts at a density of (this / n) ** 0.25, since small layers have the least to spare.
_MAX_DENSE_WEIGHT_COUNT = 4000


@dataclass(frozen=True)
class SparsityRange:
    parameter: str  # the name that the layer's group has for it
    low: float
    high: float


def find_sparsity_ranges(space: Space, plan: Plan) -> dict[str, SparsityRange]:
    """Return the range of each layer whose sparsity may be learned. A value, a list or a stepped range is kept to."""
    ranges = {}
    for group in space.groups:
        for info in group.layer_infos:
            config = plan.layers.get(info.name)
            if config is None or not FAMILIES[config.family].can_learn_sparsity(config.options):
                continue
            distribution = group.families[config.family].get("sparsity")
            if isinstance(distribution, Interval) and not distribution.step:
                parameter = get_option_parameter(group.name, config.family, "sparsity")
                ranges[info.name] = SparsityRange(parameter, distribution.low, distribution.high)
    return ranges


def find_learnable_family(space: Space) -> str | None:
    """Return a family that has a range of sparsities to learn in this space, if there is one."""
    for family in FAMILIES:
        parameters = build_start_parameters(space, family, space.precisions[0], width_quantile=1)
        plan = space.build_plan(lambda name, distribution: parameters.get(name, distribution.largest))  # noqa: B023
        if any(plan.layers[name].family == family for name in find_sparsity_ranges(space, plan)):
            return family
    return None


def build_start_parameters(space: Space, family: str, precision: str, width_quantile: float) -> dict[str, Any]:
    """Return the family's most accurate parameters, at that quantile of each group's widths."""
    parameters = build_family_parameters(space, family, 0, precision)
    for group in space.groups:
        if group.width:
            parameters[get_width_parameter(group.name)] = group.width.get_quantile(width_quantile)
    return parameters


def compute_start_sparsity(weight_count: float) -> float:
    return max(0.0, round(1 - float((_MAX_DENSE_WEIGHT_COUNT / weight_count) ** 0.25), 2))


def set_start_sparsities(space: Space, plan: Plan) -> Plan:
    """Return the plan with a moderate sparsity in each layer that learns it, which a fit reaches with little loss."""
    layers = dict(plan.layers)
    infos = {info.name: info for group in space.groups for info in group.layer_infos}
    for name, bounds in find_sparsity_ranges(space, plan).items():
        conv = infos[name].conv
        width_fraction = int(plan.widths.get(name, conv.out_channels)) / conv.out_channels
        sparsity = min(max(compute_start_sparsity(conv.weight.numel() * width_fraction**2), bounds.low), bounds.high)
        layers[name] = replace(layers[name], options=layers[name].options.model_copy(update={"sparsity": sparsity}))
    return replace(plan, layers=layers)
