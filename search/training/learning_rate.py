"""Scales a trial's learning rate to what it has to repair, and to the steps that it has for that.

A high rate repairs a heavily pruned network fastest. On one that is nearly right, it adds more noise than a short
schedule removes.
"""

import math

from layers.fitting.global_pruning import MIN_KEPT_FRACTION

_FULL_RATE_STEPS = 1000
_FULL_RATE_DIVERGENCE = 1.5


def compute_rate_factor(step_count: int, divergence: float, pruned_fraction: float) -> float:
    """Return a factor up to 1. `pruned_fraction` is of the time of the non-zero weights at the trial's start."""
    length_factor = math.sqrt(step_count / _FULL_RATE_STEPS)
    return min(1.0, max(length_factor, divergence / _FULL_RATE_DIVERGENCE, pruned_fraction / (1 - MIN_KEPT_FRACTION)))
