"""Finds which output of a trained classifier belongs to which class of the data."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from search.data.source import DatasetSource

_MIN_ORDER_Z_SCORE = 2
_MIN_PERMUTATION_Z_SCORE = 3
_MIN_PERMUTATION_IMAGES = 4  # for each class, on average
_MIN_DOMINANT_FRACTION = 0.75
_FOLD_COUNT = 4
_MAX_LOSS = 12  # for one image, so that an outlier does not decide


@dataclass(frozen=True)
class ClassOrder:
    name: str
    output_indices: tuple[int, ...]  # for each class of the data

    def map_labels(self, labels: NDArray[Any]) -> NDArray[np.int64]:
        """Return the output index for each label."""
        return np.array(self.output_indices)[labels]


def create_identity_order(class_count: int) -> ClassOrder:
    """Return the order in which class i is output i."""
    return ClassOrder("the data's order", tuple(range(class_count)))


def find_numbered_order(classes: tuple[str, ...], output_count: int) -> ClassOrder | None:
    """Return the order in which each class's name is its output index, if the names are distinct valid indices."""
    indices = tuple(int(name) for name in classes if name.isdecimal() and int(name) < output_count)
    return ClassOrder("numeric order", indices) if len(set(indices)) == len(classes) else None


def list_class_orders(classes: tuple[str, ...], output_count: int) -> list[ClassOrder]:
    """Return the distinct orders in which data loaders number classes, starting with the data's order."""
    sort_keys: dict[str, Callable[[str], Any]] = {
        "numeric order": lambda name: _split_numbers(name.lower()),
        "case-sensitive numeric order": _split_numbers,
        "case-insensitive order": str.lower,
        "sorted order": str,
    }
    orders = [create_identity_order(len(classes))]
    if numbered := find_numbered_order(classes, output_count):
        orders.append(numbered)
    for name, sort_key in sort_keys.items():
        keys = list(map(sort_key, classes))
        sorted_labels = sorted(range(len(classes)), key=keys.__getitem__)
        orders.append(ClassOrder(name, tuple(np.argsort(sorted_labels).tolist())))
    distinct: dict[tuple[int, ...], ClassOrder] = {}
    for order in orders:
        distinct.setdefault(order.output_indices, order)
    return list(distinct.values())


def compute_losses(log_probabilities: NDArray[Any], labels: NDArray[Any], order: ClassOrder) -> NDArray[Any]:
    """Return each image's cross-entropy under `order`."""
    return np.minimum(-log_probabilities[np.arange(len(labels)), order.map_labels(labels)], _MAX_LOSS)


def select_class_order(log_probabilities: NDArray[Any], labels: NDArray[Any], orders: list[ClassOrder]) -> ClassOrder:
    """Return the first order, unless a later one has a significantly lower loss."""
    best = orders[0]
    for order in orders[1:]:
        gains = compute_losses(log_probabilities, labels, best) - compute_losses(log_probabilities, labels, order)
        if _compute_z_score(gains) > _MIN_ORDER_Z_SCORE:
            best = order
    return best


def find_permutation(log_probabilities: NDArray[Any], labels: NDArray[Any], current: ClassOrder) -> ClassOrder | None:
    """Return an arbitrary order that is clearly better than `current`, if there is one.

    A model for other classes also beats chance under its best assignment, so the accuracy must be high as well.
    """
    class_count = len(current.output_indices)
    output_count = log_probabilities.shape[1]
    if len(labels) < _MIN_PERMUTATION_IMAGES * class_count or output_count > 2 * class_count:
        return None
    probabilities = np.exp(log_probabilities)
    predictions = probabilities.argmax(1)
    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLD_COUNT
    held_out_hits = np.zeros(len(labels))
    for fold in range(_FOLD_COUNT):
        is_held_out = folds == fold
        fitted = _assign_outputs(probabilities[~is_held_out], labels[~is_held_out], current)
        held_out_hits[is_held_out] = predictions[is_held_out] == fitted.map_labels(labels[is_held_out])
    gains = held_out_hits - (predictions == current.map_labels(labels))
    if _compute_z_score(gains) < _MIN_PERMUTATION_Z_SCORE:
        return None
    present_labels = np.unique(labels)
    balanced_accuracy = np.average(held_out_hits, weights=1 / np.bincount(labels)[labels])
    if balanced_accuracy < max(0.35, 1.5 / len(present_labels)):
        return None
    order = _assign_outputs(probabilities, labels, current)
    top_outputs = _average_by_class(probabilities, labels, class_count)[present_labels].argmax(1)
    return order if np.mean(top_outputs == order.map_labels(present_labels)) >= _MIN_DOMINANT_FRACTION else None


def apply_class_order(source: DatasetSource, order: ClassOrder, output_count: int) -> DatasetSource:
    """Return `source` with output indices as labels. Outputs without a class get placeholder names."""
    names = dict(zip(order.output_indices, source.classes, strict=True))
    is_numbered = all(name == str(index) for index, name in names.items())
    prefix = "" if is_numbered else "output "
    classes = tuple(names.get(index, f"{prefix}{index}") for index in range(output_count))
    parts = {name: replace(part, labels=order.map_labels(part.labels)) for name, part in source.parts.items()}
    return replace(source, parts=parts, classes=classes)


def _assign_outputs(probabilities: NDArray[Any], labels: NDArray[Any], current: ClassOrder) -> ClassOrder:
    class_count = len(current.output_indices)
    scores = _average_by_class(probabilities, labels, class_count)
    scores[np.arange(class_count), current.output_indices] += 0.02  # nearly equal scores keep the current order
    output_indices = linear_sum_assignment(scores, maximize=True)[1]
    return ClassOrder("the order that matches the model's predictions", tuple(output_indices.tolist()))


def _average_by_class(probabilities: NDArray[Any], labels: NDArray[Any], class_count: int) -> NDArray[Any]:
    sums = np.zeros((class_count, probabilities.shape[1]))
    np.add.at(sums, labels, probabilities)
    return sums / np.maximum(np.bincount(labels, minlength=class_count), 1)[:, None]


def _compute_z_score(gains: NDArray[Any]) -> float:
    return float(gains.mean() / (gains.std() + 1e-9) * np.sqrt(len(gains)))


def _split_numbers(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
