"""Compares each point with the run's dense models: its drop, the noise of that drop, and its lost classes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from search.metrics.lost_classes import find_lost_classes
from search.metrics.noise import (
    DENSE_ERROR_RATE,
    INTERVAL_Z,
    PLANS_ERROR_RATE,
    compute_paired_error,
    compute_upper_bound,
)
from search.storage.results import Point, find_dense_int8
from search.storage.validation_data import ValidationData


def find_equal_training_reference(point: Point, points: list[Point]) -> Point:
    """Return the best dense fp32 model that had no more training than `point`."""
    dense = [other for other in points if other.is_dense and other.precision == "fp32"]
    return max((other for other in dense if other.train_images <= point.train_images), key=lambda other: other.accuracy)


def add_relative_metrics(points: list[Point], validation: ValidationData | None = None) -> list[Point]:
    """Return the points with the fields that compare them with one another. The first is the baseline."""
    if not points:
        return []
    validation = validation or ValidationData()
    int8 = find_dense_int8(points)
    dense = [point for point in points if point.is_dense]
    reference = _find_reference(dense, validation)
    dense_hits = _get_best_class_hits([points[0], reference], validation)
    completed = []
    for point in points:
        equal_training = find_equal_training_reference(point, dense)
        test_reference = point.test_reference_trial
        if test_reference is None and point.test_drop is not None:  # stored by a run of format 1 or 2
            test_reference = equal_training.trial
        # A selected plan is the luckiest of many, and a dense model is not.
        error_rate = DENSE_ERROR_RATE if point.is_dense else PLANS_ERROR_RATE / (len(points) - len(dense))
        completed.append(
            replace(
                point,
                equal_training_drop=round(equal_training.accuracy - point.accuracy, 4),
                fewer_macs=points[0].macs / max(1, point.macs),
                speedup_over_int8=point.speedup / int8.speedup if int8 and point.precision == "int8" else None,
                test_reference_trial=test_reference,
                accuracy_kind=validation.accuracy_kind,
                metric_name=validation.metric_name,
                metric_step=_compute_metric_step(points[0], validation),
                validation_seen=validation.validation_seen,
                test_seen=validation.test_seen,
                **_compute_drop_fields(point, reference, validation, error_rate),
                **_compute_class_fields(point, dense_hits, validation),
            )
        )
    return completed


def _compute_metric_step(baseline: Point, validation: ValidationData) -> float | None:
    if baseline.metric is None:
        return None
    return validation.metric_sign * ((abs(baseline.metric) or 1) if validation.accuracy_kind == "metric" else 1) / 100


def _find_reference(dense: list[Point], validation: ValidationData) -> Point:
    """Return the most accurate dense fp32 model that has lost none of the original's classes."""
    original_hits = _get_best_class_hits(dense[:1], validation)
    candidates = [
        point
        for point in dense
        if point.precision == "fp32" and not _compute_class_fields(point, original_hits, validation).get("lost_classes")
    ]
    return max(candidates, key=lambda point: point.accuracy)


def _get_best_class_hits(points: list[Point], validation: ValidationData) -> NDArray[np.int64]:
    best = np.zeros_like(validation.class_sizes)
    for point in points:
        class_hits = validation.get_sample(point.trial).class_hits
        if class_hits is not None:
            best = np.maximum(best, class_hits)
    return best


def _compute_class_fields(point: Point, dense_hits: NDArray[np.int64], validation: ValidationData) -> dict[str, Any]:
    class_hits = validation.get_sample(point.trial).class_hits
    if class_hits is None:
        return {}
    recalls = 100 * class_hits / validation.class_sizes
    return {
        "worst_class": validation.class_names[recalls.argmin()],
        "worst_class_accuracy": round(float(recalls.min()), 1),
        "lost_classes": [validation.class_names[index] for index in find_lost_classes(class_hits, dense_hits)],
    }


def _compute_drop_fields(
    point: Point, reference: Point, validation: ValidationData, error_rate: float
) -> dict[str, Any]:
    drop = round(reference.accuracy - point.accuracy, 4)
    error = upper_bound = 0.0
    if point.trial != reference.trial:
        error = _estimate_drop_error(point, reference, validation)
        upper_bound = compute_upper_bound(drop, error, validation.image_weight, error_rate)
    return {
        "reference_trial": reference.trial,
        "drop": drop,
        "drop_margin": round(INTERVAL_Z * error, 4),
        "drop_upper_bound": round(upper_bound, 4),
    }


def _estimate_drop_error(point: Point, reference: Point, validation: ValidationData) -> float:
    """Return the paired standard error, or without per-image results the larger one of independent scores."""
    first, second = (validation.get_sample(model.trial).spread for model in (point, reference))
    if first is not None and second is not None and (error := compute_paired_error(first, second)) is not None:
        return error
    margins = (point.accuracy_margin, reference.accuracy_margin)
    return math.hypot(*(validation.max_standard_error if margin is None else margin / INTERVAL_Z for margin in margins))
