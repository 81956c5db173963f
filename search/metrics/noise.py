"""Estimates how much of a measured drop may be sampling noise of the validation images."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Spread = NDArray[np.float64]
"""Values whose standard deviation is a score's standard error. Two models' values are paired by index."""

DROP_TOLERANCE = 1.0
"""Points by which the upper bound of a selected point's drop may exceed the user's limit."""

INTERVAL_Z = 1.96
MIN_RESAMPLE_COUNT = 8

# The probability that a bound on a drop is too low. A run's plans share theirs, by Bonferroni's correction.
DENSE_ERROR_RATE = 0.1
PLANS_ERROR_RATE = 0.05


def compute_spread(hits: NDArray[np.bool_], labels: NDArray[np.int64], is_balanced: bool) -> Spread:
    """Return each image's influence on the top-1 or balanced accuracy."""
    if not is_balanced:
        return 100 * hits / math.sqrt(len(hits))
    _, class_index, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(class_index, hits) / class_sizes
    weights = len(hits) / (len(class_sizes) * class_sizes)
    return np.asarray(100 * weights[class_index] * (hits - recalls[class_index]) / math.sqrt(len(hits)))


def compute_standard_error(spread: Spread) -> float | None:
    """Return the standard error, or None if `spread` has too few finite values to estimate it."""
    values = spread[np.isfinite(spread)]
    if len(values) < MIN_RESAMPLE_COUNT:
        return None
    # The first-order correction from normal to Student's t quantiles, which matters for few resamples.
    correction = 1 + (INTERVAL_Z**2 + 1) / (4 * (len(values) - 1)) if len(values) < 100 else 1
    return correction * float(values.std(ddof=1))


def compute_paired_error(first: Spread, second: Spread) -> float | None:
    """Return the standard error of the difference. Resamples come in a fixed order, so any common prefix is paired."""
    count = min(len(first), len(second))
    return compute_standard_error(first[:count] - second[:count])


def compute_upper_bound(drop: float, standard_error: float, image_weight: float, error_rate: float) -> float:
    """Return a one-sided confidence bound, which the true drop exceeds with probability `error_rate`.

    `image_weight` is the points of accuracy that one image is worth.
    """
    z = NormalDist().inv_cdf(1 - error_rate)
    # Few observed disagreements understate the error. A true drop d has a variance of at least d * image_weight,
    # which gives the score bound: the larger root of (d - drop)^2 = z^2 * d * image_weight.
    offset = z**2 * image_weight / 2
    score_bound = drop + offset + math.sqrt(max(0, offset**2 + 2 * offset * drop))
    return max(drop + z * standard_error, score_bound)
