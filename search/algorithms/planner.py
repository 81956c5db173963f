"""Finds the plans with the least predicted drop for their cost, across the whole range of costs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from search.algorithms.features import KINDS, Array, PlanFeatures, get_cost_row
from search.algorithms.hypervolume import PredictedPoint, rank_by_hypervolume_gain
from search.algorithms.surrogate import SurrogateModel
from search.config.objectives import METRICS, Goal
from search.storage.records import Params
from search.storage.results import Point
from spaces.analysis.channel_groups import ChannelGroup
from spaces.definition.grid import list_levels, list_resolution_levels
from spaces.definition.parameter_names import (
    PRECISION_PARAMETER,
    RESOLUTION_PARAMETER,
    get_family_parameter,
    get_option_parameter,
    get_width_parameter,
)

_MULTIPLIER_COUNT = 48
_SWEEP_COUNT = 3


@dataclass(frozen=True)
class _WidthTable:
    """How the groups' widths narrow one channel group."""

    fractions: dict[int, Array]  # by the index of a group that produces it: the fraction left at each width level
    is_consumer: Array  # by layer
    is_producer: Array


class Planner:
    """A plan here is a row of indices: each group's grid point, each group's width level, and the resolution level."""

    def __init__(self, surrogate: SurrogateModel, goal: Goal, seed: int) -> None:
        self._surrogate = surrogate
        self._goal = goal
        self._generator = np.random.default_rng(seed)
        encoder, tables = surrogate.encoder, surrogate.tables
        self._encoder = encoder
        self._groups = encoder.groups
        self._precision = tables.precision
        self._width_levels: list[list[Any]] = [
            list_levels("width", group.width) if group.width else [None] for group in self._groups
        ]
        self._costs = [
            np.array([get_cost_row(cost, tables.precision) for cost in tables.costs[name]])
            for name in encoder.layer_names
        ]
        self._kinds = []
        self._sensitivity = []
        self._width_sensitivity = []
        self._reference_widths = []  # the least sensitive level of each group
        allowed_points = []
        allowed_widths = []
        for group in self._groups:
            families = [grid_point.family for grid_point in encoder.grid_points[group.name]]
            width_sensitivity = np.array(tables.width_sensitivity.get(group.name, [0.0]))
            measured_points = tables.measured_points[group.name]
            measured_widths = tables.measured_widths.get(group.name, [0])
            self._kinds.append(np.array([KINDS.index(family) for family in families]))
            self._sensitivity.append(np.array(tables.sensitivity[group.name]))
            self._width_sensitivity.append(width_sensitivity)
            self._reference_widths.append(measured_widths[width_sensitivity[measured_widths].argmin()])
            allowed_points.append([index for index in measured_points if families[index] in group.families])
            allowed_widths.append(measured_widths)
        allowed_resolutions = list(range(len(encoder.resolution_rows)))
        self.allowed_indices = [*allowed_points, *allowed_widths, allowed_resolutions]  # for each column of a row
        width_tables = map(self._build_width_table, surrogate.space.channel_groups)
        self._width_tables = [table for table in width_tables if table.fractions]

    def rank_plans(self, tried: list[PlanFeatures], baseline: Point) -> list[Params]:
        """Return plans' parameters, first those expected to add most to the front of the `tried` plans."""
        drop_weights = self._surrogate.sample_drop_weights(self._generator)
        cost_field = METRICS[self._goal.costs[self._generator.integers(len(self._goal.costs))]].field
        if cost_field == "speedup":
            cost_field = "latency_ms"
        rows = np.unique(self._solve_lagrangian(drop_weights, cost_field), axis=0)
        dense = self.encode_rows(np.array([[0] * len(self._groups) + self._reference_widths + [0]]))
        # The dense model has the full size, even where the space does not.
        dense = replace(dense, resolution_sensitivity=np.zeros(1), resolution_fractions=np.ones((1, 3)))
        selected = [point for plans in (dense, *tried) for point in self._predict_points(plans, drop_weights, baseline)]
        candidates = self._predict_points(self.encode_rows(rows), drop_weights, baseline)
        order = rank_by_hypervolume_gain(self._goal, candidates, selected, baseline)
        return [self._decode_row(rows[index]) for index in order]

    def encode_rows(self, rows: Array) -> PlanFeatures:
        """Return the features of plans on the grid, by table lookups alone."""
        point_indices, width_indices = np.split(rows[:, :-1], 2, axis=1)
        resolution_rows = self._encoder.resolution_rows[rows[:, -1]]
        input_fractions, output_fractions = np.ones((2, len(rows), len(self._costs)))
        for table in self._width_tables:
            requested = [fractions[width_indices[:, group]] for group, fractions in table.fractions.items()]
            remaining = np.max(requested, 0)[:, None]
            input_fractions[:, table.is_consumer] = remaining
            output_fractions[:, table.is_producer] = remaining
        return PlanFeatures(
            costs=_gather_columns(self._costs, point_indices[:, self._encoder.group_indices]),
            kinds=_gather_columns(self._kinds, point_indices),
            sensitivity=_gather_columns(self._sensitivity, point_indices),
            width_sensitivity=_gather_columns(self._width_sensitivity, width_indices),
            input_fractions=input_fractions,
            output_fractions=output_fractions,
            resolution_sensitivity=resolution_rows[:, -1],
            resolution_fractions=resolution_rows[:, :-1],
        )

    def _build_width_table(self, channel_group: ChannelGroup) -> _WidthTable:
        fractions = {}
        for index, group in enumerate(self._groups):
            if not group.width or not any(layer.name in channel_group.producers for layer in group.layer_infos):
                continue
            counts = []
            for level in self._width_levels[index]:
                narrowed = self._surrogate.space.resolve_channel_counts({group.name: group.width.get_value(level)})
                counts.append(narrowed.get(channel_group, channel_group.channels))
            fractions[index] = np.array(counts) / channel_group.channels
        names = self._encoder.layer_names
        return _WidthTable(fractions, np.isin(names, channel_group.consumers), np.isin(names, channel_group.producers))

    def _predict_points(self, plans: PlanFeatures, drop_weights: Array, baseline: Point) -> list[PredictedPoint]:
        costs = self._surrogate.predict_costs(plans, self._precision)
        drops = self._surrogate.compute_sensitivity_terms(plans) @ drop_weights
        return [
            PredictedPoint(
                accuracy=baseline.accuracy - drop,
                equal_training_drop=drop,
                speedup=baseline.latency_ms / costs["latency_ms"][index],
                **{field: values[index] for field, values in costs.items()},
            )
            for index, drop in enumerate(drops)
        ]

    def _solve_lagrangian(self, drop_weights: Array, cost_field: str) -> Array:
        """Minimize drop + multiplier * cost by coordinate descent, and return a row for each multiplier.

        Widths couple the layers, so this is no knapsack problem.
        """
        rows = np.tile([allowed[0] for allowed in self.allowed_indices], (_MULTIPLIER_COUNT, 1))
        rows[:, len(self._groups) : -1] = self._reference_widths
        max_cost = self._surrogate.predict_costs(self.encode_rows(rows[:1]), self._precision)[cost_field][0]
        # Points lost for a cost e times lower, and then per unit of cost, which rises as the plans get cheaper.
        multipliers = np.geomspace(0.3, 60, _MULTIPLIER_COUNT) * self._generator.uniform(0.9, 1.1)
        multipliers = multipliers * np.geomspace(1, 40, _MULTIPLIER_COUNT) / max_cost
        for _ in range(_SWEEP_COUNT):
            for column, allowed in enumerate(self.allowed_indices):
                if len(allowed) == 1:
                    continue
                candidates = rows.repeat(len(allowed), 0)
                candidates[:, column] = np.tile(allowed, _MULTIPLIER_COUNT)
                plans = self.encode_rows(candidates)
                drops = self._surrogate.compute_sensitivity_terms(plans) @ drop_weights
                costs = self._surrogate.predict_costs(plans, self._precision)[cost_field]
                objectives = drops + multipliers.repeat(len(allowed)) * costs
                rows[:, column] = np.array(allowed)[objectives.reshape(_MULTIPLIER_COUNT, -1).argmin(1)]
        return rows

    def _decode_row(self, row: Array) -> Params:
        params: Params = {PRECISION_PARAMETER: self._precision}
        if resolution := self._surrogate.space.resolution:
            params[RESOLUTION_PARAMETER] = list(list_resolution_levels(resolution).values())[row[-1]]
        for index, group in enumerate(self._groups):
            grid_point = self._encoder.grid_points[group.name][row[index]]
            params[get_family_parameter(group.name)] = grid_point.family
            params[get_width_parameter(group.name)] = self._width_levels[index][row[len(self._groups) + index]]
            for option, value in grid_point.parameters.items():
                params[get_option_parameter(group.name, grid_point.family, option)] = value
        return params


def _gather_columns(tables: list[Array], indices: Array) -> Array:
    """Return `tables[column][indices[row, column]]` as [row, column, ...]."""
    return np.stack([table[column] for table, column in zip(tables, indices.T, strict=True)], 1)
