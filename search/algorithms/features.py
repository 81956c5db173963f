"""Describes plans by the table entries of their layers, as arrays for the surrogate model."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.families import DENSE, FAMILIES
from layers.options import parse_number, resolve_size
from search.storage.records import Params
from spaces.definition.distributions import Distribution
from spaces.definition.grid import get_options, list_grid_points, list_levels
from spaces.definition.parameter_names import (
    PRECISION_PARAMETER,
    get_family_parameter,
    get_option_parameter,
    get_width_parameter,
)
from spaces.definition.space import Group, Space, pick_value
from spaces.sensitivity import LayerCost, ResolutionCost, SensitivityTables

Array = NDArray[Any]
LayerSparsities = dict[str, dict[str, float]]  # as in `Point.sparsity`

KINDS = (DENSE, *FAMILIES)
MS, MACS, PARAMETERS = range(3)  # the columns of a cost row
_CATEGORY_DISTANCE = 10.0


@dataclass(frozen=True)
class PlanFeatures:
    """Many plans at once. The first axis is the plan."""

    costs: Array  # [plan, layer, cost] at full width
    kinds: Array  # [plan, group]: indices into KINDS
    sensitivity: Array  # [plan, group]
    width_sensitivity: Array  # [plan, group]
    input_fractions: Array  # [plan, layer]: of the channels that are left
    output_fractions: Array
    resolution_sensitivity: Array  # [plan]
    resolution_fractions: Array  # [plan, cost]: of the costs at the full input size


def get_cost_row(cost: LayerCost, precision: str) -> list[float]:
    return [cost.ms[precision], cost.macs, cost.parameters]


def get_resolution_row(cost: ResolutionCost) -> list[float]:
    """Return the fraction of each cost that is left at an input size, and then its sensitivity."""
    return [cost.time_fraction, cost.mac_fraction, 1.0, cost.sensitivity]


class FeatureEncoder:
    """Interpolates the tables at any parameters of a space."""

    def __init__(self, space: Space, tables: SensitivityTables) -> None:
        self.space = space
        self.tables = tables
        self.groups = space.cost_groups
        self.layer_names = [layer.name for group in self.groups for layer in group.layer_infos]
        self.group_indices = np.array([index for index, group in enumerate(self.groups) for _ in group.layer_infos])
        self.grid_points = {group.name: list_grid_points(group) for group in self.groups}
        # [level, column of `get_resolution_row`]. A space without a resolution has one level, which changes nothing.
        self.resolution_rows = np.array(list(map(get_resolution_row, tables.resolutions)) or [[1.0, 1.0, 1.0, 0.0]])

    def encode_params(
        self, params: Params, sparsity_rates: Mapping[str, float], sparsities: LayerSparsities | None = None
    ) -> PlanFeatures:
        """Return one plan's features. Its `sparsities` after training are predicted from the rates if unknown."""

        def get_value(name: str, distribution: Distribution) -> Any:
            return pick_value(lambda key, _: params[key], name, distribution)

        precision = params.get(PRECISION_PARAMETER, self.space.precisions[0])
        costs = []
        kinds = []
        sensitivity = []
        widths = {}
        for group in self.groups:
            family = params.get(get_family_parameter(group.name), next(iter(group.families)))
            options = {
                option: get_value(get_option_parameter(group.name, family, option), distribution)
                for option, distribution in group.families[family].items()
            }
            weights = self._weigh_grid_points(group, family, options, sparsity_rates, sparsities)
            for layer in group.layer_infos:
                costs.append(weights @ [get_cost_row(cost, precision) for cost in self.tables.costs[layer.name]])
            kinds.append(KINDS.index(family))
            sensitivity.append(weights @ self.tables.sensitivity[group.name])
            if group.width:
                widths[group.name] = get_value(get_width_parameter(group.name), group.width)
        width_sensitivity = [self._interpolate_width(group, widths.get(group.name)) for group in self.groups]
        parts = (costs, kinds, sensitivity, width_sensitivity, *self._compute_channel_fractions(widths))
        *resolution_fractions, resolution_sensitivity = self._interpolate_resolution(params)
        return PlanFeatures(*(np.array([part]) for part in (*parts, resolution_sensitivity, resolution_fractions)))

    def _interpolate_resolution(self, params: Params) -> list[float]:
        """Return the plan's `get_resolution_row`, which is linear in the pixel count between the levels."""
        if not self.space.resolution:
            return list(self.resolution_rows[0])
        size = self.space.pick_resolution(lambda key, _: params[key]) or self.space.resolution.full_size
        pixel_counts = [math.prod(cost.size) for cost in reversed(self.tables.resolutions)]
        return [float(np.interp(math.prod(size), pixel_counts, column)) for column in self.resolution_rows[::-1].T]

    def _compute_channel_fractions(self, widths: dict[str, Any]) -> tuple[list[float], list[float]]:
        """Return the fractions of each layer's input channels, and of its output channels, that are left."""
        inputs: dict[str, float] = {}
        outputs: dict[str, float] = {}
        for channel_group, count in self.space.resolve_channel_counts(widths).items():
            for name in channel_group.consumers:
                lost_fraction = (1 - count / channel_group.channels) * channel_group.compute_input_fraction(name)
                inputs[name] = inputs.get(name, 1.0) - lost_fraction
            outputs = dict.fromkeys(channel_group.producers, count / channel_group.channels) | outputs
        names = self.layer_names
        return [inputs.get(name, 1.0) for name in names], [outputs.get(name, 1.0) for name in names]

    def _weigh_grid_points(
        self,
        group: Group,
        family: str,
        options: dict[str, Any],
        sparsity_rates: Mapping[str, float],
        sparsities: LayerSparsities | None,
    ) -> Array:
        """Return a weight for each grid point: the nearest in the other options, and linear between sparsities."""
        nearest_indices = self._find_nearest_grid_points(group, family, options)
        layer_costs = [self.tables.costs[layer.name] for layer in group.layer_infos]
        grid_sparsities = np.array(
            [statistics.fmean(costs[index].sparsity for costs in layer_costs) for index in nearest_indices]
        )
        sparsity = options.get("sparsity", grid_sparsities[0])
        if family != DENSE and sparsities:
            sparsity = statistics.fmean(sparsities[layer.name]["trained"] for layer in group.layer_infos)
        elif family != DENSE:
            sparsity = FAMILIES[family].predict_trained_sparsity(options, sparsity, sparsity_rates[family])
        order = np.argsort(grid_sparsities)
        weights = np.zeros(len(self.grid_points[group.name]))
        for index, one_hot in zip(nearest_indices, np.eye(len(nearest_indices)), strict=True):
            weights[index] = np.interp(sparsity, grid_sparsities[order], one_hot[order])
        return weights

    def _find_nearest_grid_points(self, group: Group, family: str, options: dict[str, Any]) -> list[int]:
        ignored_options = ("sparsity", *FAMILIES[family].TRAINING_ONLY) if family != DENSE else ()
        distances = {}
        for index in self.tables.measured_points[group.name]:
            grid_point = self.grid_points[group.name][index]
            if grid_point.family == family:
                distances[index] = sum(
                    _compute_distance(value, options[option])
                    for option, value in get_options(group, grid_point).items()
                    if option not in ignored_options
                )
        min_distance = min(distances.values())
        return [index for index, distance in distances.items() if distance == min_distance]

    def _interpolate_width(self, group: Group, width: Any) -> float:
        if not group.width:
            return 0.0
        levels = list_levels("width", group.width)
        channels = max(layer.conv.out_channels for layer in group.layer_infos)
        samples = sorted(
            (
                resolve_size(group.width.get_value(levels[index]), channels),
                self.tables.width_sensitivity[group.name][index],
            )
            for index in self.tables.measured_widths[group.name]
        )
        counts, sensitivities = np.array(samples).T
        return float(np.interp(resolve_size(width, channels), counts, sensitivities))


def _compute_distance(first: Any, second: Any) -> float:
    """Return the distance between two values of an option: logarithmic for numbers, and constant for categories."""
    if first == second:
        return 0.0
    if math.isnan(parse_number(first)):
        return _CATEGORY_DISTANCE
    return abs(math.log(parse_number(first) / parse_number(second)))
