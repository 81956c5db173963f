"""Estimates each search parameter's importance for accuracy and for speedup."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from search.storage.records import Params
from search.storage.results import Point

_MIN_TRIAL_COUNT = 6  # that have the parameter
_MAX_BIN_COUNT = 4


class Importance(NamedTuple):
    """The fractions of variance that one parameter explains."""

    accuracy: float
    speedup: float


def compute_importances(trials: list[tuple[Params, Point]]) -> dict[str, Importance]:
    """Return the fraction of variance that each parameter explains alone, beyond chance, the most important first.

    The variance is that of ranks, so that one collapsed trial does not dominate. A family's option is evaluated only
    among the trials that have it.
    """
    if not trials:
        return {}
    ranks = rankdata([[point.accuracy, point.speedup] for _, point in trials], axis=0)
    values_by_name: dict[str, dict[int, Any]] = defaultdict(dict)
    for index, (params, _) in enumerate(trials):
        for name, value in params.items():
            values_by_name[name][index] = value
    importances = {}
    for name, values_by_index in values_by_name.items():
        trial_count = len(values_by_index)
        bins = _assign_bins(list(values_by_index.values()))
        if trial_count < _MIN_TRIAL_COUNT or not 1 < bins.max() + 1 < trial_count:
            continue
        explained_variance = _compute_explained_variance(ranks[list(values_by_index)], bins) * trial_count / len(trials)
        fractions = np.clip(explained_variance / (ranks.var(0, ddof=1) + 1e-12), 0, 1)
        importances[name] = Importance(*fractions.tolist())
    return dict(sorted(importances.items(), key=lambda item: -sum(item[1])))


def _assign_bins(values: list[Any]) -> np.ndarray:
    """Return each value's bin index: a quantile for a number with many values, and otherwise one bin per value."""
    is_numeric = all(isinstance(value, int | float) for value in values)
    if is_numeric and len(set(values)) > _MAX_BIN_COUNT:
        bin_count = min(_MAX_BIN_COUNT, max(2, len(values) // 3))
        values = list((rankdata(values) - 1) * bin_count // len(values))
    _, bins = np.unique(list(map(str, values)), return_inverse=True)
    return bins


def _compute_explained_variance(ranks: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return each column's variance minus its pooled variance within bins. Both estimates are unbiased."""
    groups = [ranks[bins == index] for index in range(bins.max() + 1)]
    pooled_variance = sum(group.var(0) * len(group) for group in groups) / (len(ranks) - len(groups))
    return ranks.var(0, ddof=1) - pooled_variance
