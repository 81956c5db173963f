"""Pareto dominance on arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from search.config.objectives import METRICS


def build_objective_matrix(points: Sequence[object], metric_names: Sequence[str]) -> NDArray[np.float64]:
    """Return the points' metrics as [point, metric], signed so that larger is better."""
    metrics = [METRICS[name] for name in metric_names]
    rows = [[metric.sign * getattr(point, metric.field) for metric in metrics] for point in points]
    return np.array(rows, float).reshape(len(points), len(metrics))


def compute_nondominated_mask(scores: NDArray[np.float64], competitors: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return which rows of `scores` no row of `competitors` matches in all columns and exceeds in one."""
    is_dominated = [((competitors >= row).all(1) & (competitors > row).any(1)).any() for row in scores]
    return ~np.array(is_dominated, bool)
