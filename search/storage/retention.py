"""Bounds a run's size: trials far from the front lose their weights, and keep their plans and figures."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from layers.ir.serialization import GRAPH_FILE
from search.config.objectives import METRICS, Goal
from search.metrics.pareto import build_objective_matrix
from search.storage.results import Point, find_front_or_misses, find_pareto_front
from search.storage.trial_store import TrialStore
from spaces.transforms.serialization import WEIGHTS_FILE

_POINTS_PER_DOUBLING = 5  # of accuracy, that are as far from the front as twice the cost


def evict_checkpoints(store: TrialStore, keep_count: int) -> None:
    """Remove weights until `keep_count` trials have them, besides the fronts, the dense models and active parents."""
    results = store.get_results()
    points = [point for point in results.trials if point.has_weights]
    if len(points) <= keep_count:
        return
    rungs = defaultdict(list)
    for point in points:
        rungs[point.train_images].append(point)
    protected_numbers = _find_protected_trials(store, rungs.values())
    parents = {point.parent for point in results.trials}

    def get_eviction_rank(point: Point) -> tuple[bool, float]:
        return point.trial in parents, _compute_front_distance(point, rungs[point.train_images], results.goal)

    candidates = [
        point for point in points if point.trial not in protected_numbers and store.specs[point.trial].weights_evictable
    ]
    candidates.sort(key=get_eviction_rank)
    if evicted_numbers := [point.trial for point in candidates[keep_count:]]:
        store.mark_weights_evicted(evicted_numbers)
        remove_weights(store, evicted_numbers)


def _find_protected_trials(store: TrialStore, rungs: Iterable[list[Point]]) -> set[int]:
    results = store.get_results()
    # A sampler may propose a dense model too, and drops are measured against those.
    points = [point for point in results.trials if point.is_dense] + results.reported
    for family_front in results.by_family().values():
        points += family_front
    for rung in rungs:
        points += find_pareto_front(rung, results.goal)
        points += find_front_or_misses(rung, results.goal)[0]
    active_parents = {store.specs[number].parent or 0 for number in store.unfinished}
    return {point.trial for point in points} | active_parents


def _compute_front_distance(point: Point, rung: list[Point], goal: Goal) -> float:
    """Return the largest margin by which a point with as much training dominates `point`."""
    scores = build_objective_matrix([point, *rung], ["accuracy", *goal.costs])
    signs = [METRICS[name].sign for name in goal.costs]
    scores[:, 1:] = _POINTS_PER_DOUBLING * np.log2(np.abs(scores[:, 1:]) + 1e-9) * signs
    margins = scores[1:] - scores[0]
    return float((margins.min(1) + 0.01 * margins.sum(1)).max())


def remove_weights(store: TrialStore, numbers: Iterable[int]) -> None:
    for number in numbers:
        for name in (WEIGHTS_FILE, GRAPH_FILE):
            (store.directory.get_trial_path(number) / name).unlink(missing_ok=True)
