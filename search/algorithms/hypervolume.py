"""Ranks candidates by the hypervolume that they add to a front, estimated from fixed random samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from search.config.objectives import METRICS, Goal
from search.storage.results import Point

_MAX_DROP = 20
_MAX_GAIN = 300
_RECOVERABLE_DROP_FACTOR = 3  # times the limit on the drop, from which more training may still meet it
_USEFUL_SPEEDUP_FACTOR = 1.25  # times the minimum speedup
_SAMPLES = np.random.default_rng(0).random((8192, len(METRICS)))


@dataclass(frozen=True)
class PredictedPoint:
    """The metrics that the surrogate model expects of a plan, under the names that a `Point` has."""

    accuracy: float
    equal_training_drop: float
    speedup: float
    latency_ms: float
    macs: float
    parameters: float
    size_bytes: float


Candidate = Point | PredictedPoint


def compute_dominated_samples(goal: Goal, point: Candidate, baseline: Point) -> NDArray[np.bool_]:
    """Return which samples a point dominates. Their fraction is its hypervolume.

    Every axis is logarithmic. For the drop, that makes the first points lost count most, as they do for users.
    A limit on the drop or on the speedup narrows that axis to the limit's surroundings.
    """
    drop, max_drop = point.equal_training_drop, float(_MAX_DROP)
    if goal.max_drop is not None:
        drop -= goal.max_drop / 2
        max_drop = _RECOVERABLE_DROP_FACTOR * goal.max_drop + 1
    coordinates = [1 - math.log1p(max(0, drop)) / math.log1p(max_drop)]
    for name in goal.costs:
        metric = METRICS[name]
        gain = (max(getattr(point, metric.field), 1e-9) / getattr(baseline, metric.field)) ** metric.sign
        if name == "speedup" and goal.min_speedup is not None and goal.max_drop is None:
            gain = min(gain, _USEFUL_SPEEDUP_FACTOR * goal.min_speedup)
        coordinates.append(math.log(4 * gain) / math.log(4 * _MAX_GAIN))
    return np.asarray((_SAMPLES[:, : len(coordinates)] <= coordinates).all(1))


def rank_by_hypervolume_gain(
    goal: Goal, candidates: Sequence[Candidate], selected: Sequence[Candidate], baseline: Point
) -> list[int]:
    """Return the indices of candidates with any hypervolume: feasible first, then by what they add to `selected`."""
    covered = np.zeros(len(_SAMPLES), bool)
    for point in selected:
        if goal.sum_violations(point, trained=False) == 0:
            covered |= compute_dominated_samples(goal, point, baseline)
    sort_keys = {}
    for index, candidate in enumerate(candidates):
        dominated = compute_dominated_samples(goal, candidate, baseline)
        if dominated.any():
            violation = goal.sum_violations(candidate, trained=False)
            sort_keys[index] = (violation, -(dominated & ~covered).sum(), -dominated.sum())
    return sorted(sort_keys, key=lambda index: sort_keys[index])
