"""A few levels that represent each distribution, and the grid that they span for a group of layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from layers.families import DENSE, FAMILIES
from spaces.definition.distributions import Categorical, Distribution, Interval
from spaces.definition.parameter_names import RESOLUTION_PARAMETER
from spaces.definition.resolution import ImageSize, ResolutionRange
from spaces.definition.space import Group, Suggest

_MAX_LEVELS = {"sparsity": 5, "width": 5, RESOLUTION_PARAMETER: 5}
_DEFAULT_MAX_LEVELS = 3


def get_level(option: str, distribution: Distribution, fraction: float) -> Any:
    """Return the parameter at `fraction` of the distribution. Sparsities are spaced evenly in log density."""
    if option == "sparsity" and isinstance(distribution, Interval) and not distribution.step and 0 < fraction < 1:
        densities = Interval(1 - distribution.high, 1 - distribution.low, log=True)
        sparsity = round(1 - densities.get_quantile(1 - fraction), 4)
        return min(max(sparsity, distribution.low), distribution.high)
    return distribution.get_quantile(fraction)


def list_levels(option: str, distribution: Distribution) -> list[Any]:
    max_count = _MAX_LEVELS.get(option, _DEFAULT_MAX_LEVELS)
    if isinstance(distribution, Categorical) and len(distribution.values) <= max_count:
        return list(distribution.values)
    levels = [get_level(option, distribution, index / (max_count - 1)) for index in range(max_count)]
    return list(dict.fromkeys(levels))


def list_resolution_levels(resolution: ResolutionRange) -> dict[ImageSize, Any]:
    """Return the parameter of each level by its input size, the largest first."""
    distribution = resolution.distribution
    levels = {
        resolution.resolve_value(distribution.get_value(level)): level
        for level in list_levels(RESOLUTION_PARAMETER, distribution)
    }
    return dict(sorted(levels.items(), reverse=True))


@dataclass(frozen=True)
class GridPoint:
    family: str
    parameters: dict[str, Any]


def list_grid_points(group: Group) -> list[GridPoint]:
    """Return the group's grid. Dense comes first, as the reference, even where the group may not choose it."""
    points = [GridPoint(DENSE, {})]
    for family, distributions in group.families.items():
        if family == DENSE:
            continue
        axes = [_list_axis_levels(family, option, distribution) for option, distribution in distributions.items()]
        for values in product(*axes):
            points.append(GridPoint(family, dict(zip(distributions, values, strict=True))))
    return points


def _list_axis_levels(family: str, option: str, distribution: Distribution) -> list[Any]:
    if option not in FAMILIES[family].TRAINING_ONLY:
        return list_levels(option, distribution)
    # A fit cannot show the effect of such an option. A sparsity still decides the latency, so it keeps both ends.
    if option == "sparsity":
        return list(dict.fromkeys([distribution.get_quantile(0), distribution.get_quantile(1)]))
    return [distribution.get_quantile(0)]


def get_options(group: Group, point: GridPoint) -> dict[str, Any]:
    """Convert a grid point's parameters to the values of its family's options."""
    return {
        option: group.families[point.family][option].get_value(parameter)
        for option, parameter in point.parameters.items()
    }


def enumerate_params(choose: Callable[[Suggest], Any]) -> Iterator[dict[str, Any]]:
    """Yield, depth first, each set of parameters that `choose` can request: all of a list, and an interval's levels."""
    indices: list[int] = []
    while True:
        parameters, choice_counts = _replay_choices(choose, indices)
        yield parameters
        indices += [0] * (len(choice_counts) - len(indices))
        while indices and indices[-1] + 1 == choice_counts[len(indices) - 1]:
            indices.pop()
        if not indices:
            return
        indices[-1] += 1


def _replay_choices(choose: Callable[[Suggest], Any], indices: list[int]) -> tuple[dict[str, Any], list[int]]:
    """Answer the requests of `choose` with the choices at `indices`, and later requests with their first choice.

    Return the parameters, and each request's number of choices.
    """
    parameters: dict[str, Any] = {}
    choice_counts: list[int] = []

    def suggest(name: str, distribution: Distribution) -> Any:
        if isinstance(distribution, Categorical):
            choices = list(distribution.values)
        else:
            choices = list_levels(distribution.option, distribution)
        depth = len(choice_counts)
        parameters[name] = choices[indices[depth] if depth < len(indices) else 0]
        choice_counts.append(len(choices))
        return parameters[name]

    choose(suggest)
    return parameters, choice_counts
