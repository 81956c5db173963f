"""Finds the classes that a model no longer recognises."""

import math

import numpy as np
from numpy.typing import NDArray

_MIN_RETAINED_FRACTION = 1 / 3  # of the images of a class that the dense model classifies correctly
_CHANCE_LOSS_RATE = 0.15  # the probability, at most, that a sound model misses such an image
_MAX_EXPECTED_BY_CHANCE = 0.2  # classes
_MAX_SMALL_CLASS_HITS = 30  # a larger class is lost by chance with a probability below 1e-9


def find_lost_classes(class_hits: NDArray[np.int64], dense_hits: NDArray[np.int64]) -> list[int]:
    """Return the indices of classes whose count of correct images fell below a third, beyond chance.

    Among many classes of a few images each, some fall that far by chance, and do not count.
    """
    indices = np.flatnonzero(class_hits < _MIN_RETAINED_FRACTION * dense_hits).tolist()
    if not indices:
        return []
    class_counts = np.bincount(dense_hits[dense_hits <= _MAX_SMALL_CLASS_HITS]).tolist()
    outcomes = {index: (int(class_hits[index]), int(dense_hits[index])) for index in indices}
    expected = {outcome: _count_expected_by_chance(*outcome, class_counts) for outcome in set(outcomes.values())}
    return [index for index, outcome in outcomes.items() if expected[outcome] < _MAX_EXPECTED_BY_CHANCE]


def _count_expected_by_chance(retained: int, total: int, class_counts: list[int]) -> float:
    """Return how many classes are expected to have an outcome as improbable as `retained` of `total`.

    `class_counts[n]` is the number of classes of which the dense model classifies n images correctly.
    """
    if total > _MAX_SMALL_CLASS_HITS:
        return 0
    observed = _compute_tail_probabilities(total)[retained]
    expected = 0.0
    for size, class_count in enumerate(class_counts):
        if class_count:
            as_improbable = [tail for tail in _compute_tail_probabilities(size) if tail <= observed]
            expected += class_count * max(as_improbable, default=0)
    return expected


def _compute_tail_probabilities(total: int) -> list[float]:
    """Return the probability of retaining at most n of `total` images, for each n that counts as a loss."""
    counts = range(math.ceil(_MIN_RETAINED_FRACTION * total))
    terms = [math.comb(total, n) * (1 - _CHANCE_LOSS_RATE) ** n * _CHANCE_LOSS_RATE ** (total - n) for n in counts]
    return list(np.cumsum(terms))
