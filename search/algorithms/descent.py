"""A descent: a chain of trials, each of which prunes its parent further and trains on. Every step yields a point.

The size of a step follows the drop. The chain moves fast while it has accuracy to spare, and otherwise mostly trains.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from layers.backends.registry import NATIVE_ENGINE
from search.algorithms.convergence import has_converged
from search.algorithms.durations import DurationModel
from search.algorithms.proposer import Proposer
from search.algorithms.selection import DEFAULT_DROP
from search.config.study import StudyConfig
from search.storage.records import LayerPruning, PruningSpec, TrialSpec
from search.storage.results import Point
from search.storage.trial_store import TrialStore
from spaces.block_costs import BlockCost
from spaces.definition.learned_sparsity import (
    build_start_parameters,
    find_learnable_family,
    find_sparsity_ranges,
    set_start_sparsities,
)
from spaces.definition.plan import Plan, read_plan
from spaces.definition.space import Space

BlockCostProfiler = Callable[[Plan, list[str]], dict[str, BlockCost]]
"""Returns each named layer's cost, in fractions of the original's latency."""

TARGET_STEP_COUNT = 14  # that a descent divides its time into
_TRIAL_FRACTION = 0.6  # of the trials that the families' reserved ones leave
_MIN_STEP_COUNT = 3
_FIRST_SAVED_FRACTION = 0.3  # of the time of the fitted weights
_FULL_PRUNING_STEPS = 60  # of the optimizer; a shorter first trial prunes less
_NARROW_WIDTH_QUANTILE = 1 / 3
_NARROW_STEP_COUNT = 4
_FINAL_ALLOWED_DROP = 5.0
_MAX_USEFUL_DROP = 15.0
_MAX_INT8_DROP = 5.0  # of the dense model, past which a descent is in fp32
# The speedup of a step over its parent: at the allowed drop, at no drop, and the least while no limit is stated.
_NEUTRAL_RATIO = 1.08
_MAX_RATIO = 1.4
_MIN_RATIO = 1.04
_MIN_GAIN_OVER_INT8 = 1.25
_SPEEDUP_MARGIN = 1.03  # over `min_speedup`, for timing noise
_ARRIVAL_FRACTION = 0.6  # of the search, by which `min_speedup` is reached


@dataclass(frozen=True)
class SearchClock:
    timeout: float  # the seconds that a new trial may take
    total_seconds: float  # of the search; infinite without a time budget


class Descent:
    def __init__(
        self,
        start: TrialSpec,
        max_step_count: int,
        config: StudyConfig,
        store: TrialStore,
        durations: DurationModel,
        start_root: Callable[[TrialSpec], TrialSpec],
    ) -> None:
        """`start` is the first trial, which `start_root` completes and records."""
        self._start = start
        self._max_step_count = max_step_count
        self._config = config
        self._store = store
        self._durations = durations
        self._start_root = start_root
        self.has_ended = False

    @property
    def specs(self) -> list[TrialSpec]:
        """The chain's trials. Its width identifies it in a resumed run."""
        return [spec for spec in self._store.specs if spec.pruning and _is_narrow(spec) == _is_narrow(self._start)]

    @property
    def _is_short(self) -> bool:
        """Whether it takes few and large steps. With a drop limit, the size of every step follows the drop."""
        return self._max_step_count <= _NARROW_STEP_COUNT and self._config.goal.max_drop is None

    @property
    def is_running(self) -> bool:
        return any(spec.number in self._store.unfinished for spec in self.specs)

    @property
    def remaining_step_count(self) -> int:
        return 0 if self.has_ended else max(0, self._max_step_count - len(self.specs))

    def start_next_trial(self, clock: SearchClock) -> TrialSpec | None:
        """Start the next step, unless one is running or the descent has ended."""
        if self.has_ended or self.is_running:
            return None
        specs = self.specs
        if not specs:
            return self._start_root(self._start) if clock.timeout > 0 else None
        results = self._store.get_results()
        tip = next((point for point in results.trials if point.trial == specs[-1].number), None)
        spec = None
        if tip and tip.has_weights and len(specs) < self._max_step_count:
            spec = self._build_step(specs, tip, clock)
        self.has_ended = spec is None
        return self._store.start_trial(spec) if spec else None

    def _build_step(self, specs: list[TrialSpec], tip: Point, clock: SearchClock) -> TrialSpec | None:
        previous = specs[-1]
        assert previous.pruning
        progress = len(specs) / self._max_step_count
        if math.isfinite(clock.total_seconds):
            progress = max(progress, 1 - clock.timeout / clock.total_seconds)
        ratio = self._select_ratio(tip, progress, len(specs)) if _can_prune(tip, previous.pruning) else 1
        is_stalled = ratio == 1 and (tip.drop <= 0 or has_converged(tip, self._store.get_results()))
        image_count = self._count_images(tip, clock)
        max_drop = max(_MAX_USEFUL_DROP, self._config.goal.max_drop or 0)
        # The first steps of a descent at full width may only lack training.
        is_mature = len(specs) >= _MIN_STEP_COUNT
        is_lost = (is_mature and tip.drop > max_drop) or (self._is_short and tip.drop > 2 * max_drop)
        if is_stalled or is_lost or not image_count:
            return None
        learned_parameters = {layer.parameter for layer in previous.pruning.layers.values()}
        return replace(
            previous,
            image_count=image_count,
            parent=tip.trial,
            parent_image_count=tip.train_images,
            parent_accuracy=tip.accuracy,
            params={name: value for name, value in previous.params.items() if name not in learned_parameters},
            predicted_speedup=tip.speedup * ratio,
            pruning=replace(previous.pruning, saved_cost=(1 - 1 / ratio) / tip.speedup),
        )

    def _select_ratio(self, tip: Point, progress: float, step_count: int) -> float:
        """Return how many times faster than `tip` the next point is to be."""
        goal = self._config.goal
        if self._is_short:
            ratio = _MAX_RATIO
        elif goal.max_drop is not None:
            ratio = _compute_ratio(tip.drop, max(goal.max_drop, 0.25), neutral_ratio=_MIN_RATIO, min_ratio=1)
        else:
            allowed_drop = DEFAULT_DROP * (_FINAL_ALLOWED_DROP / DEFAULT_DROP) ** progress
            ratio = _compute_ratio(tip.drop, allowed_drop, _NEUTRAL_RATIO, _MIN_RATIO)
        if int8 := self._store.get_results().dense_int8:  # a point that is no faster is of no use, however accurate
            ratio = max(ratio, min(_MAX_RATIO, _MIN_GAIN_OVER_INT8 * int8.speedup / tip.speedup))
        if goal.min_speedup is None:
            return ratio
        missing_ratio = _SPEEDUP_MARGIN * goal.min_speedup / tip.speedup
        if missing_ratio <= 1.01:
            return 1 if goal.max_drop is None else ratio
        steps_to_arrival = max(1, step_count * (_ARRIVAL_FRACTION / progress - 1))
        return min(missing_ratio, max(ratio, missing_ratio ** (1 / steps_to_arrival)))

    def _count_images(self, tip: Point, clock: SearchClock) -> int:
        """Return a step's images: a first rung, or more if there is time and accuracy to recover. Zero if none fits."""
        train = self._config.train
        image_count = train.rung_images[0]
        if math.isinf(clock.total_seconds):
            return image_count
        rate = self._durations.estimate_point_seconds_per_image(tip)
        overhead_seconds = self._durations.overhead_seconds / 4  # a step has no fit
        if tip.drop > DEFAULT_DROP / 2:
            affordable_count = clock.total_seconds / TARGET_STEP_COUNT / rate
            image_count = int(min(max(image_count, affordable_count), train.rung_images[-1]))
        image_count = min(image_count, int((clock.timeout - overhead_seconds) / rate))
        return image_count // train.batch * train.batch if 2 * image_count >= train.rung_images[0] else 0


def _is_narrow(spec: TrialSpec) -> bool:
    return any("width" in layer for layer in spec.plan["layers"].values())


def _compute_ratio(drop: float, allowed_drop: float, neutral_ratio: float, min_ratio: float) -> float:
    ratio = neutral_ratio + (_MAX_RATIO - neutral_ratio) * (1 - drop / allowed_drop)
    return min(max(ratio, min_ratio), _MAX_RATIO)


def _can_prune(tip: Point, pruning: PruningSpec) -> bool:
    """Return whether the layers could still lose a twentieth of the time of their non-zero weights."""
    min_cost = sum(layer.block_cost * layer.block_count * (1 - layer.max_sparsity) for layer in pruning.layers.values())
    return min_cost < 0.95 * pruning.sum_block_costs(tip.plan)


def create_descents(
    space: Space,
    config: StudyConfig,
    store: TrialStore,
    proposer: Proposer,
    durations: DurationModel,
    profile: BlockCostProfiler,
) -> list[Descent]:
    """Return the descent at full width and, if the space has widths, a short one of a narrow network."""
    family = find_learnable_family(space)
    step_count = int(_TRIAL_FRACTION * (config.budget.trials - proposer.family_count))
    has_engine = not config.target.engines or NATIVE_ENGINE in config.target.engines
    if family is None or step_count < _MIN_STEP_COUNT or not has_engine or config.sampler == "grid":
        return []
    int8 = store.get_results().dense_int8
    is_int8_usable = "int8" in space.precisions and not (int8 and int8.drop > _MAX_INT8_DROP)
    precision = "int8" if is_int8_usable else min(space.precisions)

    def build_start(width_quantile: float) -> TrialSpec:
        spec, _ = proposer.build_spec("descent", build_start_parameters(space, family, precision, width_quantile))
        return replace(spec, plan=set_start_sparsities(space, read_plan(spec.plan)).as_dict())

    def start_root(spec: TrialSpec) -> TrialSpec:
        plan = read_plan(spec.plan)
        ranges = find_sparsity_ranges(space, plan)
        layers = {
            name: LayerPruning(ranges[name].parameter, ranges[name].low, ranges[name].high, cost, count)
            for name, (cost, count) in profile(plan, list(ranges)).items()
        }
        distributions = proposer.build_spec(spec.source, spec.params)[1]
        learned_parameters = {layer.parameter for layer in layers.values()}
        params = {name: value for name, value in spec.params.items() if name not in learned_parameters}
        saved_fraction = _FIRST_SAVED_FRACTION * min(1, spec.image_count / config.train.batch / _FULL_PRUNING_STEPS)
        saved_cost = saved_fraction * PruningSpec(layers, 0).sum_block_costs(spec.plan)
        return store.start_trial(replace(spec, params=params, pruning=PruningSpec(layers, saved_cost)), distributions)

    wide, narrow = build_start(1), build_start(_NARROW_WIDTH_QUANTILE)
    has_narrow = _is_narrow(narrow) and not _is_narrow(wide) and config.goal.max_drop is None
    if has_narrow and step_count > 3 * _NARROW_STEP_COUNT:
        counts = [(wide, step_count - _NARROW_STEP_COUNT), (narrow, _NARROW_STEP_COUNT)]
    else:
        counts = [(wide, step_count)]
    return [Descent(start, count, config, store, durations, start_root) for start, count in counts]
