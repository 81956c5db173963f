"""Orders the rows of a split by their labels."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def rank_within_class(labels: NDArray[Any]) -> NDArray[np.int64]:
    """Return, for each label, the number of equal labels before it."""
    counts = np.bincount(labels)
    ranks = np.empty(len(labels), np.int64)
    ranks[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks


def compute_balanced_order(labels: NDArray[Any]) -> NDArray[np.int64]:
    """Return a permutation of the rows in which every prefix is as class-balanced as the data allows."""
    return np.argsort(rank_within_class(labels), kind="stable")


def compute_rarest_class_strata(label_sets: Sequence[Collection[int]]) -> NDArray[np.int64]:
    """Return a stratum for each image that has several labels: 1 plus its rarest label, or 0 if it has none."""
    image_counts = Counter(label for labels in label_sets for label in set(labels))
    rarest = [min(labels, key=lambda label: (image_counts[label], label), default=-1) for labels in label_sets]
    return np.array(rarest, np.int64) + 1


def compute_stratified_order(labels: NDArray[Any], seed: int) -> NDArray[np.int64]:
    """Return a random permutation of the rows in which every prefix has the classes in proportion."""
    random = np.random.default_rng(seed)
    _, class_sizes = np.unique(labels, return_counts=True)
    ranks = np.empty(len(labels))
    for class_rows in np.split(np.argsort(labels, kind="stable"), class_sizes.cumsum()[:-1]):
        ranks[class_rows] = (random.permutation(len(class_rows)) + random.random()) / len(class_rows)
    return np.argsort(ranks)
