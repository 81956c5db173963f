"""Per-layer tables: each grid point's cost on the target, and its sensitivity when it is the only change."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn

from layers.families import DENSE, FAMILIES
from layers.fitting.mixed_precision import sample_outputs
from layers.ir.graph import Graph
from layers.lowering.simulation import simulate
from layers.modules.memory_format import select_memory_format
from layers.modules.state import copy_model
from spaces.analysis.channel_groups import ChannelGroup
from spaces.analysis.complexity import OTHER_LAYERS, count_macs, count_parameters, sum_by_layer
from spaces.definition.grid import GridPoint, get_options, list_grid_points, list_levels, list_resolution_levels
from spaces.definition.plan import LayerConfig, Plan
from spaces.definition.resolution import ImageSize
from spaces.definition.space import Group, Space, resolve_layer_config
from spaces.transforms.fitting import LayerFitter
from spaces.transforms.replacement import close_gates, find_family_layers
from spaces.transforms.resizing import correct_norms_for_size, resize_images

Profiler = Callable[[Graph], dict[str, float]]
"""Returns the milliseconds on the target, by the name of each node."""

_Step = Callable[[], None]
_Column = list[tuple[Group, int]]
"""Groups, each with the index of one grid point. They are fitted and timed as one network."""

_CALIBRATION_IMAGES = 4
_DENSE_INDEX = 0  # in every group's grid


class LayerCost(BaseModel):
    """The cost of one layer at one grid point."""

    choice: dict[str, Any]  # as in a plan
    sparsity: float  # as it was timed
    ms: dict[str, float]  # by precision
    macs: int
    parameters: int


class ResolutionCost(BaseModel):
    """The dense network at one input size. Its fractions are of the costs at the full size."""

    size: ImageSize
    sensitivity: float = 0.0
    time_fraction: float = 1.0
    mac_fraction: float = 1.0


class SensitivityTables(BaseModel):
    """Grid points and widths that were not measured hold the dense layer's values."""

    precision: str  # the faster one, which the fits are for
    costs: dict[str, list[LayerCost]]  # by layer, in the order of its group's grid points
    sensitivity: dict[str, list[float]]  # by group, in the same order
    width_sensitivity: dict[str, list[float]]  # by group, for each level of its width
    rest: LayerCost  # of all layers that no plan changes
    measured_points: dict[str, list[int]]  # by group, as indices of grid points
    measured_widths: dict[str, list[int]]  # by group, as indices of levels
    resolutions: list[ResolutionCost] = []  # for each level of the space's resolution, the largest first


@dataclass(frozen=True)
class ProfilingContext:
    images: Tensor
    divergence: Callable[[Any, Any], float]  # from the original's outputs to a changed network's
    profile: Profiler


class TableBuilder:
    """Measures the tables in short steps, from coarse to fine, so that any prefix of the steps is usable."""

    def __init__(self, space: Space, fitter: LayerFitter, context: ProfilingContext, seed: int) -> None:
        self._space = space
        self._fitter = fitter
        self._context = context
        self._seed = seed
        self._precision = space.precisions[0]
        self._grids = {group.name: list_grid_points(group) for group in space.cost_groups}
        self._costs: dict[str, dict[int, LayerCost]] = defaultdict(dict)  # by layer and grid point
        self._other_layers_cost: LayerCost | None = None
        self._sensitivity: dict[str, dict[int, float]] = defaultdict(dict)  # by group and grid point
        self._width_sensitivity: dict[str, dict[int, float]] = defaultdict(dict)  # by group and level
        self._input_sizes = list(list_resolution_levels(space.resolution)) if space.resolution else []
        self._resolution_costs: list[ResolutionCost] = []
        self._steps = self._schedule_steps()
        self._step_index = 0

    @property
    def progress(self) -> float:
        """The fraction of the steps that is done."""
        return self._step_index / len(self._steps)

    def measure_step(self) -> None:
        self._steps[self._step_index]()
        self._step_index += 1

    def build_tables(self) -> SensitivityTables | None:
        """Return what has been measured, or None until that covers every resolution and each group's families."""
        groups = self._space.cost_groups
        if self._other_layers_cost is None or not all(map(self._has_measured_all_families, groups)):
            return None
        if len(self._resolution_costs) < len(self._input_sizes):
            return None
        cells = {}
        sensitivity = {}
        width_sensitivity = {}
        measured_widths = {}
        for group in groups:
            indices = range(len(self._grids[group.name]))
            sensitivity[group.name] = [self._sensitivity[group.name].get(index, 0.0) for index in indices]
            for info in group.layer_infos:
                costs = self._costs[info.name]
                cells[info.name] = [costs.get(index, costs[_DENSE_INDEX]).model_copy() for index in indices]
            if group.width:
                levels = self._list_channel_counts(group)
                # The widest level is the reference, whether or not it has been measured.
                by_level = {_order_widths(levels)[0]: 0.0} | self._width_sensitivity[group.name]
                width_sensitivity[group.name] = [by_level.get(index, 0.0) for index in range(len(levels))]
                measured_widths[group.name] = sorted(by_level)
        return SensitivityTables(
            precision=self._precision,
            costs=cells,
            sensitivity=sensitivity,
            width_sensitivity=width_sensitivity,
            rest=self._other_layers_cost.model_copy(),
            measured_points={name: sorted(measured) for name, measured in self._sensitivity.items()},
            measured_widths=measured_widths,
            resolutions=self._resolution_costs,
        )

    def _has_measured_all_families(self, group: Group) -> bool:
        grid = self._grids[group.name]
        measured_families = {grid[index].family for index in self._sensitivity[group.name]}
        return measured_families == {point.family for point in grid}

    def _schedule_steps(self) -> list[_Step]:
        """Return one column for each family, the resolutions, and then rounds of widths between the other columns."""
        columns = self._list_column_steps()
        family_count = max(len({point.family for point in grid}) for grid in self._grids.values())
        steps = columns[:family_count]
        steps += [partial(self._measure_resolution, size) for size in self._input_sizes]
        for column, width_round in zip_longest(columns[family_count:], self._list_width_rounds()):
            if width_round:
                steps += width_round
            if column:
                steps.append(column)
        return steps

    def _list_column_steps(self) -> list[_Step]:
        """Return steps that each measure the next grid point of every group."""
        groups = self._space.cost_groups
        orders = [_order_grid_points(self._grids[group.name]) for group in groups]
        steps: list[_Step] = []
        for indices in zip_longest(*orders):
            column = [(group, index) for group, index in zip(groups, indices, strict=True) if index is not None]
            steps.append(partial(self._measure_column, column))
        return steps

    def _list_width_rounds(self) -> list[list[_Step]]:
        """Return rounds that each have a step for the next width level of every group."""
        steps_by_group = []
        for group in self._space.cost_groups:
            if group.width:
                order = _order_widths(self._list_channel_counts(group))
                steps_by_group.append([partial(self._measure_width, group, index) for index in order])
        return [[step for step in steps if step] for steps in zip_longest(*steps_by_group)]

    @cached_property
    def _dense_copy(self) -> nn.Module:
        model = copy_model(self._fitter.model)
        select_memory_format(model, tuple(self._context.images.shape[1:]))
        return model

    @cached_property
    def _original_outputs(self) -> Any:
        return sample_outputs(self._fitter.model, self._context.images)

    def _measure_column(self, column: _Column) -> None:
        plan = self._build_column_plan(column)
        student = self._fitter.fit_layers(plan, self._seed, update_cache=True)
        for group, index in column:
            point = self._grids[group.name][index]
            self._sensitivity[group.name][index] = self._measure_sensitivity(student, group, point)
        indices = {info.name: index for group, index in column for info in group.layer_infos}
        costs = self._measure_costs(student, plan, list(indices))
        if self._other_layers_cost is None:  # this is the first column, which is all dense
            self._other_layers_cost = costs[OTHER_LAYERS]
            total_ms = {name: sum(cost.ms[name] for cost in costs.values()) for name in self._space.precisions}
            self._precision = min(total_ms, key=lambda precision: total_ms[precision])
        for name, index in indices.items():
            self._costs[name][index] = costs[name]

    def _build_column_plan(self, column: _Column) -> Plan:
        configs: dict[str, LayerConfig] = {}
        for group, index in column:
            point = self._grids[group.name][index]
            if point.family != DENSE:
                options = get_options(group, point)
                for info in group.layer_infos:
                    configs[info.name] = resolve_layer_config(info, point.family, options, {})
        return Plan(self._precision, configs)

    def _measure_sensitivity(self, student: nn.Module, group: Group, point: GridPoint) -> float:
        if point.family == DENSE:
            return 0.0
        family = FAMILIES[point.family]
        if not family.HAS_MEASURED_SENSITIVITY:
            layer_fraction = len(group.layer_infos) / sum(len(other.layer_infos) for other in self._space.cost_groups)
            return family.estimate_prior_sensitivity(get_options(group, point)) * layer_fraction
        original_outputs = self._original_outputs
        outputs = _run_with_group_replaced(self._dense_copy, student, group, self._context.images)
        return self._context.divergence(original_outputs, outputs)

    def _measure_costs(self, student: nn.Module, plan: Plan, names: list[str]) -> dict[str, LayerCost]:
        """Close the student's gates, and return the cost of each named layer and of `OTHER_LAYERS`."""
        images = self._context.images[:_CALIBRATION_IMAGES]
        close_gates(student, images)
        ms_by_precision = {}
        for precision in self._space.precisions:
            graph = simulate(student, images, precision, max_error=None).build_graph()
            ms_by_precision[precision] = sum_by_layer(self._context.profile(graph), names)
        mac_counts = count_macs(student, images)
        macs = {name: mac_counts.by_module[name] for name in names}
        macs[OTHER_LAYERS] = mac_counts.total - sum(macs.values())
        parameter_counts = {name: count_parameters(student.get_submodule(name)) for name in names}
        parameter_counts[OTHER_LAYERS] = count_parameters(student) - sum(parameter_counts.values())
        family_layers = find_family_layers(student)
        configs = plan.as_dict()["layers"]
        return {
            name: LayerCost(
                choice=configs.get(name, {"family": DENSE}),
                sparsity=family_layers[name].get_sparsity() if name in family_layers else 0,
                ms={precision: ms[name] for precision, ms in ms_by_precision.items()},
                macs=macs[name],
                parameters=parameter_counts[name],
            )
            for name in (*names, OTHER_LAYERS)
        }

    def _measure_width(self, group: Group, index: int) -> None:
        sensitivity = 0.0
        if channel_counts := self._list_channel_counts(group)[index]:
            outputs = sample_outputs(self._fitter.channel_pruner.prune(channel_counts), self._context.images)
            sensitivity = self._context.divergence(self._original_outputs, outputs)
        self._width_sensitivity[group.name][index] = sensitivity

    def _measure_resolution(self, size: ImageSize) -> None:
        cost = ResolutionCost(size=size)
        if size != self._context.images.shape[2:]:
            model = correct_norms_for_size(self._fitter, size)
            images = resize_images(self._context.images, size)
            cost.sensitivity = self._context.divergence(self._original_outputs, sample_outputs(model, images))
            assert self._other_layers_cost
            dense_costs = [self._other_layers_cost, *(costs[_DENSE_INDEX] for costs in self._costs.values())]
            graph = simulate(model, images[:_CALIBRATION_IMAGES], self._precision, max_error=None).build_graph()
            dense_ms = sum(dense.ms[self._precision] for dense in dense_costs)
            cost.time_fraction = sum(self._context.profile(graph).values()) / dense_ms
            cost.mac_fraction = count_macs(model, images).total / sum(dense.macs for dense in dense_costs)
        self._resolution_costs.append(cost)

    def _list_channel_counts(self, group: Group) -> list[dict[ChannelGroup, int]]:
        """Return, for each level of the group's width, the channel counts of the channel groups that it narrows."""
        assert group.width
        levels = list_levels("width", group.width)
        return [self._space.resolve_channel_counts({group.name: group.width.get_value(level)}) for level in levels]


def measure_tables(
    space: Space, fitter: LayerFitter, context: ProfilingContext, seed: int, report: Callable[[float], None]
) -> SensitivityTables:
    """Measure the complete tables. `report` is called with the progress before each step."""
    builder = TableBuilder(space, fitter, context, seed)
    while builder.progress < 1:
        report(builder.progress)
        builder.measure_step()
    tables = builder.build_tables()
    assert tables
    return tables


def _order_by_bisection(indices: list[int]) -> list[int]:
    """Return the middle entry first, and then always the one farthest from those before it."""
    if not indices:
        return []
    positions = [len(indices) // 2]

    def get_distance(candidate: int) -> int:
        return min(abs(candidate - position) for position in positions)

    while len(positions) < len(indices):
        positions.append(max(range(len(indices)), key=get_distance))
    return [indices[position] for position in positions]


def _order_grid_points(grid: list[GridPoint]) -> list[int]:
    """Return the grid's indices: dense first, and then the families in round-robin order."""
    by_family = defaultdict(list)
    for index, point in enumerate(grid):
        by_family[point.family].append(index)
    rounds = zip_longest(*map(_order_by_bisection, by_family.values()))
    return [index for indices in rounds for index in indices if index is not None]


def _order_widths(levels: list[dict[ChannelGroup, int]]) -> list[int]:
    """Return the levels' indices, the widest first."""

    def count_removed_channels(index: int) -> int:
        return sum(group.channels - count for group, count in levels[index].items())

    widest, *others = sorted(range(len(levels)), key=count_removed_channels)
    return [widest, *_order_by_bisection(others)]


def _run_with_group_replaced(dense: nn.Module, student: nn.Module, group: Group, images: Tensor) -> Any:
    """Return the outputs of `dense` with one group's layers temporarily taken from `student`."""
    dense_layers = {info.name: dense.get_submodule(info.name) for info in group.layer_infos}
    for name in dense_layers:
        dense.set_submodule(name, student.get_submodule(name))
    outputs = sample_outputs(dense, images)
    for name, layer in dense_layers.items():
        dense.set_submodule(name, layer)
    return outputs
