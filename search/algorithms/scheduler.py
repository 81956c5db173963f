"""Divides the budget between new plans and promotions, by successive halving.

A rung is an amount of training. Plans near the front of their rung are promoted to the next, from their checkpoints,
and the dense model goes with them. With a time limit, enough is reserved for the higher rungs.
Descents come first, and each of their steps counts as a new plan on the first rung.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, pairwise

from search.algorithms.convergence import has_converged
from search.algorithms.descent import Descent, SearchClock
from search.algorithms.durations import DurationModel
from search.algorithms.hypervolume import rank_by_hypervolume_gain
from search.algorithms.proposer import Proposer
from search.config.study import StudyConfig
from search.metrics.pareto import build_objective_matrix, compute_nondominated_mask
from search.storage.records import TrialSpec
from search.storage.results import Point
from search.storage.trial_store import TrialStore
from spaces.definition.plan import Plan

_PROMOTED_FRACTION = 1 / 3
_FINALIST_COUNT = 3  # that time is reserved for on the last rung, with one more on each rung below
_MAX_PROMOTION_TIME_FRACTION = 0.7  # of the search's time
_MAX_DENSE_ATTEMPTS = 2
_DESCENT_SHARE = 3  # images of descents, for each image of other trials
_MAX_FRONT_DISTANCE = 1.0  # points of accuracy, for a promotion


def create_resume_spec(store: TrialStore, point: Point, total_image_count: int) -> TrialSpec:
    """Return the trial that trains a point to `total_image_count`. Without its weights, it starts again."""
    if not point.has_weights:
        return TrialSpec("promoted", point.plan, point.recipe, total_image_count)
    return TrialSpec(
        "dense" if point.is_dense else "promoted",
        point.plan,
        point.recipe,
        image_count=total_image_count - point.train_images,
        parent=point.trial,
        parent_image_count=point.train_images,
        params=store.specs[point.trial].params,
        parent_accuracy=point.accuracy,
    )


def create_int8_spec(dense: Point) -> TrialSpec:
    """Return the trial that quantizes a dense model."""
    plan = Plan("int8").as_dict()
    return TrialSpec("dense", plan, dense.recipe, parent=dense.trial, parent_image_count=dense.train_images)


def list_dense_points(store: TrialStore) -> list[Point]:
    """Return the original and its fp32 checkpoints, the least trained first."""
    points = [point for point in store.get_results().trials if point.is_dense and point.precision == "fp32"]
    return sorted(points, key=lambda point: point.train_images)


class SuccessiveHalvingScheduler:
    def __init__(
        self,
        config: StudyConfig,
        store: TrialStore,
        proposer: Proposer,
        durations: DurationModel,
        descents: Sequence[Descent] = (),
    ) -> None:
        self._descents = descents
        self._store = store
        self._proposer = proposer
        self._durations = durations
        self._budget = config.budget
        self._rung_totals = config.train.rung_images
        self._rung_increments = [total - previous for previous, total in pairwise((0, *self._rung_totals))]
        self._worker_count = 1

    @property
    def active_descent_count(self) -> int:
        """The descents that each need a worker for their next step."""
        return sum(not descent.has_ended for descent in self._descents)

    def start_descent_trial(self, remaining_seconds: float, elapsed_seconds: float) -> TrialSpec | None:
        """Start and return the next step of a descent, if one is due."""
        clock = SearchClock(remaining_seconds, self._get_search_seconds(remaining_seconds, elapsed_seconds))
        for descent in self._descents:
            if self._proposer.plan_count >= self._budget.trials:
                descent.has_ended = True
            elif spec := descent.start_next_trial(clock):
                return spec
        return None

    def is_descent_ahead(self) -> bool:
        """Return whether descents have had more than their share of the training, for a search with one worker."""
        descent_count = sum(spec.image_count for spec in self._store.specs if spec.pruning)
        other_count = sum(spec.image_count for spec in self._store.specs if not spec.pruning)
        return descent_count > _DESCENT_SHARE * (other_count + self._rung_totals[0])

    def start_next_trial(self, worker_count: int, remaining_seconds: float, elapsed_seconds: float) -> TrialSpec | None:
        """Start and return a trial that should end within `remaining_seconds`, if there is one."""
        self._worker_count = max(1, worker_count - self.active_descent_count)
        timeout = remaining_seconds
        if not self.active_descent_count:  # otherwise no trial is queued behind the running ones
            timeout -= self._durations.estimate_running_seconds() / worker_count
        top_rung = self._find_top_rung(self._get_search_seconds(remaining_seconds, elapsed_seconds))
        return (
            self._start_missing_dense_trial(remaining_seconds)
            or self._start_reserved_trial(timeout)
            or self._start_within_quotas(top_rung, timeout)
            or self._start_in_spare_time(top_rung, timeout)
            or self._start_final_int8_trial(timeout)
        )

    def _get_search_seconds(self, remaining_seconds: float, elapsed_seconds: float) -> float:
        return remaining_seconds + elapsed_seconds - self._store.record_search_start(elapsed_seconds)

    def estimate_remaining_seconds(self) -> float:
        """Return the time for all trials that `budget.trials` still allows."""
        quota = self._budget.trials
        seconds = self._durations.estimate_running_seconds()
        plan_rate = self._durations.estimate_seconds_per_image(is_dense=False)
        for rung, image_count in enumerate(self._rung_increments):
            pending_count = max(0, quota - len(self._list_specs(rung)))
            seconds += image_count * (plan_rate * pending_count + self._estimate_pending_dense_rate(rung))
            quota = _compute_quota(quota)
        return seconds / self._worker_count

    def _start_missing_dense_trial(self, timeout: float) -> TrialSpec | None:
        """Start the dense model on a rung whose training a plan has had without it."""
        max_image_count = max((spec.total_image_count for spec in self._store.specs if self._has_rung(spec)), default=0)
        for rung, total in enumerate(self._rung_totals):
            is_missing = max_image_count >= total and self._needs_dense_trial(rung)
            if is_missing and (spec := self._start_dense_trial(rung, timeout)):
                return spec
        return None

    def _start_reserved_trial(self, timeout: float) -> TrialSpec | None:
        """Start a family's first plan, before the promotions of a descent's points take all the time."""
        if self._descents and self._proposer.untried_family_count > 0:
            return self._start_on_rung(0, timeout, timeout)
        return None

    def _start_within_quotas(self, top_rung: int, timeout: float) -> TrialSpec | None:
        rungs = list(range(top_rung + 1))
        if self._budget.time:
            # Promotions cannot wait for the last new plan, since there would be time for few of them.
            rungs = [rung for rung in range(top_rung, 0, -1) if self._is_promotion_due(rung)] + rungs
        for rung in rungs:
            if rung and len(self._list_specs(rung)) >= _compute_quota(len(self._list_specs(rung - 1))):
                continue
            if spec := self._start_on_rung(rung, timeout, timeout - self._compute_reserved_seconds(rung, top_rung)):
                return spec
        return None

    def _start_in_spare_time(self, top_rung: int, timeout: float) -> TrialSpec | None:
        """Give the time that the quotas leave to the front's points, the best trained first."""
        if self._budget.time:
            for rung in range(top_rung, -1, -1):
                if spec := self._start_on_rung(rung, timeout, timeout):
                    return spec
        return None

    def _start_final_int8_trial(self, timeout: float) -> TrialSpec | None:
        dense = list_dense_points(self._store)[-1]
        is_quantized = any(spec.parent == dense.trial and not spec.image_count for spec in self._store.specs)
        if is_quantized or timeout <= self._durations.overhead_seconds:
            return None
        return self._store.start_trial(create_int8_spec(dense))

    def _start_on_rung(self, rung: int, timeout: float, spare_seconds: float) -> TrialSpec | None:
        """Start a trial that ends within `timeout`. `spare_seconds` is the part that the higher rungs do not need."""
        started_count = len(self._list_specs(rung))
        promotion = None
        if rung == 0:
            reserved_count = sum(descent.remaining_step_count for descent in self._descents)
            if started_count + reserved_count >= self._budget.trials or self._proposer.is_exhausted:
                return None
            # The very first plan is always worth a try, and precedes the dense model so that a result comes early.
            if not started_count and timeout > 0:
                return self._proposer.propose_trial()
            seconds = self._rung_totals[0] * self._durations.estimate_seconds_per_image(is_dense=False)
        else:
            parent = self._select_promotion(rung - 1)
            if parent is None:
                return None
            promotion = create_resume_spec(self._store, parent, parent.train_images + self._rung_increments[rung])
            seconds = self._durations.estimate_training_seconds(promotion)
        seconds += self._durations.overhead_seconds / 2  # later trials reuse the statistics and fits of earlier ones
        if seconds > timeout or (started_count and seconds / self._worker_count > spare_seconds):
            return None
        if self._needs_dense_trial(rung):
            # The dense model comes first, so that no plan is compared with one that had less training.
            return self._start_dense_trial(rung, timeout)
        if promotion:
            return self._store.start_trial(replace(promotion, weights_evictable=True))
        return self._proposer.propose_trial()

    def _start_dense_trial(self, rung: int, timeout: float) -> TrialSpec | None:
        total = self._rung_totals[rung]
        parent = [point for point in list_dense_points(self._store) if point.train_images < total][-1]
        spec = create_resume_spec(self._store, parent, total)
        running_specs = [self._store.specs[number] for number in self._store.unfinished]
        is_dense_running = any(running.source == "dense" and running.image_count for running in running_specs)
        if is_dense_running or self._durations.estimate_training_seconds(spec) > timeout:
            return None
        return self._store.start_trial(spec)

    def _is_promotion_due(self, rung: int) -> bool:
        lower_count = len(self._list_specs(rung - 1))
        if lower_count < 2 * _FINALIST_COUNT:
            return False
        return len(self._list_specs(rung)) < math.floor(lower_count * _PROMOTED_FRACTION)

    def _select_promotion(self, rung: int) -> Point | None:
        """Return the most useful point of a rung that is near its front and has not been promoted."""
        results = self._store.get_results()
        goal = results.goal
        numbers = {spec.number for spec in self._list_specs(rung)}
        if 2 * len(numbers & self._store.unfinished) > len(numbers):
            return None
        points = [point for point in results.trials if point.trial in numbers and point.has_weights]
        points = [point for point in points if not point.lost_classes] or points
        min_violation = min((goal.sum_violations(point, trained=False) for point in points), default=0)
        points = [point for point in points if goal.sum_violations(point, trained=False) == min_violation]
        scores = build_objective_matrix(points, ["accuracy", *goal.costs])
        tolerant_scores = scores.copy()
        tolerant_scores[:, 0] += _MAX_FRONT_DISTANCE
        near_points = compress(points, compute_nondominated_mask(tolerant_scores, scores))
        parents = {spec.parent for spec in self._list_specs(rung + 1)}
        candidates = [
            point for point in near_points if point.trial not in parents and not has_converged(point, results)
        ]
        selected = [point for point in results.trials if point.trial in parents or point.is_dense]
        order = rank_by_hypervolume_gain(goal, candidates, selected, results.trials[0])
        return candidates[order[0]] if order else None

    def _find_top_rung(self, search_seconds: float) -> int:
        """Return the highest rung that the budget affords."""
        max_seconds = _MAX_PROMOTION_TIME_FRACTION * max(0, search_seconds)
        rungs = range(len(self._rung_totals))
        return max(rung for rung in rungs if self._compute_reserved_seconds(0, rung, count_started=True) <= max_seconds)

    def _compute_reserved_seconds(self, rung: int, top_rung: int, count_started: bool = False) -> float:
        """Return the time for the rungs above `rung`. `count_started` includes dense trials that have started."""
        plan_rate = self._durations.estimate_seconds_per_image(is_dense=False)
        seconds = 0.0
        for higher_rung in range(rung + 1, top_rung + 1):
            if count_started:
                dense_rate = self._durations.estimate_seconds_per_image(is_dense=True)
            else:
                dense_rate = self._estimate_pending_dense_rate(higher_rung)
            total_rate = dense_rate + (_FINALIST_COUNT + top_rung - higher_rung) * plan_rate
            seconds += self._rung_increments[higher_rung] * max(total_rate / self._worker_count, dense_rate)
        return seconds

    def _list_specs(self, rung: int) -> list[TrialSpec]:
        """Return the new plans and promotions on a rung."""
        return [spec for spec in self._store.specs if self._find_rung(spec) == rung]

    def _has_rung(self, spec: TrialSpec) -> bool:
        return self._find_rung(spec) is not None

    def _find_rung(self, spec: TrialSpec) -> int | None:
        """Return how often a plan has been promoted. Dense models and the trials of `search train` have no rung."""
        if spec.is_new_plan:
            return 0
        if spec.source != "promoted" or not spec.parent:
            return None
        parent_rung = self._find_rung(self._store.specs[spec.parent])
        if parent_rung is None or self._rung_increments[parent_rung + 1 : parent_rung + 2] != [spec.image_count]:
            return None
        return parent_rung + 1

    def _needs_dense_trial(self, rung: int) -> bool:
        """Return whether the rung lacks its dense model, without which equal-training drops would look too small."""
        results = self._store.get_results()
        total = self._rung_totals[rung]
        if results.trials[0].train_images == total:  # the original is that model
            return False
        if results.validation.is_imitation or has_converged(list_dense_points(self._store)[-1], results):
            return False
        attempts = [
            spec.number
            for spec in self._store.specs
            if spec.source == "dense" and spec.image_count and spec.total_image_count == total
        ]
        return len(attempts) < _MAX_DENSE_ATTEMPTS and all(number in results.failures for number in attempts)

    def _estimate_pending_dense_rate(self, rung: int) -> float:
        return self._durations.estimate_seconds_per_image(is_dense=True) if self._needs_dense_trial(rung) else 0


def _compute_quota(lower_count: int) -> int:
    """Return how many trials a rung takes from the `lower_count` on the rung below."""
    return min(lower_count, max(_FINALIST_COUNT, math.ceil(lower_count * _PROMOTED_FRACTION)))
