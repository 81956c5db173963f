"""Removes the overlap between the user's splits, so that all copies of an image are in one of them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from search.data.sampling import rank_within_class
from search.data.source import SourceSplit

_MIN_DISTINCT_IMAGES = 4  # in a split after the removal, since it may still be halved
_MIN_UNSEEN_IMAGES = 20  # fewer cannot replace a much larger split
_SPLIT_PAIRS = (("validation", "test"), ("train", "test"), ("train", "validation"))


@dataclass(frozen=True)
class Separation:
    parts: dict[str, SourceSplit]
    overlapping_splits: frozenset[str]  # those that still share images with an earlier split
    notes: tuple[str, ...]


def separate_splits(parts: dict[str, SourceSplit], trained: bool) -> Separation:
    """Return `parts` with each of their `groups` in one split only, unless that would empty a split.

    A shared image stays in the test or validation split, so that scores are on the user's held-out images. With
    `trained`, the model has seen the training split already, so a shared image stays there instead.
    """
    parts = dict(parts)
    overlapping_splits = set()
    notes = []
    if copy_count := sum(len(part) - part.distinct_count for part in parts.values()):
        notes.append(f"Copies within a split: {copy_count:,}. All copies of an image stay in one split")
    for first_name, second_name in _SPLIT_PAIRS:
        if first_name not in parts or second_name not in parts:
            continue
        first = parts[first_name]
        second = parts[second_name]
        shared_groups = np.intersect1d(_get_groups(first), _get_groups(second))
        if not len(shared_groups):
            continue
        if trained and first_name == "train":
            released_groups = shared_groups[:0]
            min_second_count = max(_MIN_DISTINCT_IMAGES, min(_MIN_UNSEEN_IMAGES, second.distinct_count // 2))
        elif first_name == "validation":
            # Removing only some of the shared images would leave the user neither of their two splits.
            can_release_all = 2 * len(shared_groups) <= first.distinct_count
            released_groups = shared_groups if can_release_all else shared_groups[:0]
            min_second_count = max(_MIN_DISTINCT_IMAGES, second.distinct_count // 2)
        else:
            released_groups = _select_released_groups(first, shared_groups)
            min_second_count = _MIN_DISTINCT_IMAGES
        new_first = first[~np.isin(_get_groups(first), released_groups)]
        new_second = second[~np.isin(_get_groups(second), _get_groups(new_first))]
        overlap = f"Images in both the {first_name} and the {second_name} split: {len(shared_groups):,}"
        if new_second.distinct_count < min(min_second_count, second.distinct_count):
            notes.append(f"{overlap}. Too few others remain, so they are kept, and scores may be too high")
            overlapping_splits.add(second_name)
            continue
        parts[first_name] = new_first
        parts[second_name] = new_second
        removed_counts = {first_name: len(first) - len(new_first), second_name: len(second) - len(new_second)}
        removed = " and ".join(f"{count:,} from {name}" for name, count in removed_counts.items() if count)
        notes.append(f"{overlap}. Left out: {removed}")
    return Separation(parts, frozenset(overlapping_splits), tuple(notes))


def _select_released_groups(part: SourceSplit, shared_groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the shared groups that `part` can lose while it keeps half of each class's distinct images."""
    _, first_rows = np.unique(_get_groups(part), return_index=True)
    distinct = part[np.sort(first_rows)]
    shared = distinct[np.isin(_get_groups(distinct), shared_groups)]
    max_counts = np.bincount(distinct.stratum_labels) // 2
    return _get_groups(shared)[rank_within_class(shared.stratum_labels) < max_counts[shared.stratum_labels]]


def _get_groups(part: SourceSplit) -> NDArray[np.int64]:
    assert part.groups is not None
    return part.groups
