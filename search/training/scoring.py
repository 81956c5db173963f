"""Scores a model on a split, with the uncertainty of the score."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.backends.registry import Runner
from layers.errors import InputError
from layers.ir.output_structure import concatenate_outputs, map_leaves
from search.data.splits import Split
from search.metrics.detection import AveragePrecision
from search.metrics.noise import (
    INTERVAL_Z,
    MIN_RESAMPLE_COUNT,
    Spread,
    compute_paired_error,
    compute_spread,
    compute_standard_error,
)
from search.metrics.overlap import compute_f1, compute_iou, count_labels, count_pixels
from search.models.output_kinds import BINARY_KINDS
from search.storage.validation_data import encode_sample
from search.training.predictions import iterate_outputs, postprocess_outputs, predict_targets, read_expected
from search.training.task import Task

MAX_RESAMPLE_COUNT = 200
RESAMPLING_SECONDS = 2.0  # for one model on one split
_ALL_ROWS = slice(None)

Rows = NDArray[np.int64]
Chunks = Iterator[tuple[slice, Any]]  # as from `iterate_outputs`


@dataclass(frozen=True)
class Score:
    accuracy: float  # in percent: of a built-in metric, or the user's as a percentage of the original model's
    metric: float | None  # None for top-1, balanced accuracy and agreement
    spread: Spread
    by_class: list[float | None] | None = None
    predictions: NDArray[np.int64] | None = None  # a classifier's class for each image
    hits: NDArray[np.bool_] | None = None
    metric_seconds: float = 0

    @property
    def margin(self) -> float | None:
        """Half of the accuracy's 95% interval."""
        error = compute_standard_error(self.spread)
        return None if error is None else round(INTERVAL_Z * error, 3)

    def compute_drop(self, dense: "Score") -> tuple[float, float | None]:
        """Return the drop, and the half width of its paired 95% interval. A metric too slow to resample has none."""
        error = compute_paired_error(dense.spread, self.spread)
        return round(dense.accuracy - self.accuracy, 4), None if error is None else round(INTERVAL_Z * error, 4)

    def compute_agreement(self, other: "Score") -> float | None:
        """Return the percentage of images on which two classifiers predict the same class."""
        if self.predictions is None or other.predictions is None:
            return None
        return round(100 * float(np.mean(self.predictions == other.predictions)), 4)

    def encode_sample(self) -> dict[str, Any]:
        """Return the per-image results in their stored form."""
        return encode_sample(
            self.hits, self.spread if self.metric is not None or self.hits is None else None, self.metric_seconds
        )


def compute_score(
    task: Task, run: Runner, split: Split, batch: int, threads: int, original: float | None = None, spread: bool = False
) -> Score:
    """Score a model on `split`, at the model's own input size.

    `original` is the user's metric that counts as 100%, by default this model's. `spread` resamples the images, where
    the accuracy is no mean of hits.
    """
    split = split.with_runner_size(run)
    chunks = iterate_outputs(run, split, batch, threads)
    if task.user_metric:
        return _score_user_metric(task, chunks, split, original, spread)
    if task.classifies:
        predictions = np.concatenate([task.predict_classes(outputs) for _, outputs in chunks])
        return score_predictions(predictions, read_expected(task, split, _ALL_ROWS), task.accuracy_kind == "balanced")
    compute_by_class = _accumulate_statistics(task, chunks, split)

    def compute_metric(rows: Rows) -> float:
        values = compute_by_class(rows)
        return float(np.nanmean(values)) if np.isfinite(values).any() else math.nan

    metric, resamples, seconds = _evaluate_metric(compute_metric, len(split), spread)
    if math.isnan(metric):
        source = "the original predicts" if task.accuracy_kind == "agreement" else "the targets hold"
        raise InputError(f"{source} no object or class in any {split.name} image, so nothing can be scored.")
    by_class = [
        None if math.isnan(value) else round(100 * value, 1) for value in compute_by_class(np.arange(len(split)))
    ]
    return Score(
        accuracy=round(100 * metric, 4),
        metric=None if task.accuracy_kind == "agreement" else metric,
        spread=100 * resamples,
        by_class=None if task.type == "regression" else by_class,
        metric_seconds=seconds,
    )


def _accumulate_statistics(task: Task, chunks: Chunks, split: Split) -> Callable[[Rows], NDArray[np.float64]]:
    """Return the function that scores each class on some rows, from 0 to 1. In a regression it scores each output."""
    if task.type == "detection":
        detections = [image for _, outputs in chunks for image in predict_targets(task, outputs, split)]
        targets = read_expected(task, split, _ALL_ROWS)
        return AveragePrecision(detections, targets, is_strict=task.accuracy_kind == "map").compute_by_class
    if task.type == "regression":
        predicted = np.concatenate([predict_targets(task, outputs, split) for _, outputs in chunks])
        expected = read_expected(task, split, _ALL_ROWS)
        errors = np.square(predicted - expected).mean(2)
        variances = expected.var(0).mean(1) + 1e-8 * np.square(expected).mean((0, 2)) + 1e-12
        return lambda rows: np.maximum(0, 1 - errors[rows].mean(0, np.float64) / variances)
    parts = []
    for rows, outputs in chunks:
        predicted, expected = predict_targets(task, outputs, split), read_expected(task, split, rows)
        if task.type == "segmentation":
            class_count = 2 if task.output_kind in BINARY_KINDS else task.layout.get_main(outputs).shape[1]
            parts.append(count_pixels(predicted, expected, class_count))
        else:
            parts.append(count_labels(predicted, expected))
    counts = np.concatenate(parts)
    compute_overlap = compute_iou if task.type == "segmentation" else compute_f1
    return lambda rows: compute_overlap(counts[rows])


def _score_user_metric(task: Task, chunks: Chunks, split: Split, original: float | None, spread: bool) -> Score:
    parts = []
    classes = []
    for _, outputs in chunks:
        parts.append(postprocess_outputs(task, outputs))
        if task.classifies:
            classes.append(task.predict_classes(outputs))
    # A list from `postprocess` has an item for each image. Any other result has an array's row for each.
    is_listed = bool(task.postprocess) and isinstance(parts[0], list)
    predictions = list(chain(*parts)) if is_listed else concatenate_outputs(parts, np.concatenate)
    targets = split.read_targets(_ALL_ROWS)

    def compute_metric(rows: Rows) -> float:
        return task.compute_metric(
            _select_rows(predictions, rows, is_listed), _select_rows(targets, rows, isinstance(targets, list))
        )

    metric, resamples, seconds = _evaluate_metric(compute_metric, len(split), spread)
    if not math.isfinite(metric):
        raise InputError(f"must be finite, got {metric}.", key="task.metric")
    original = metric if original is None else original
    percentages = 100 + 100 * task.sign * (np.array([metric, *resamples]) - original) / (abs(original) or 1)
    score = Score(round(float(percentages[0]), 3), metric, percentages[1:], metric_seconds=seconds)
    if task.classifies and targets.ndim == 1:
        top_1 = score_predictions(np.concatenate(classes), targets, is_balanced=False)
        return replace(score, by_class=top_1.by_class, predictions=top_1.predictions, hits=top_1.hits)
    return score


def _select_rows(values: Any, rows: Rows, is_listed: bool) -> Any:
    return [values[row] for row in rows] if is_listed else map_leaves(itemgetter(rows), values)


def score_predictions(predictions: NDArray[np.int64], labels: NDArray[np.int64], is_balanced: bool) -> Score:
    """Return the top-1 accuracy, or its mean over the classes that have images."""
    hits = predictions == labels
    class_hits, class_sizes = np.bincount(labels, hits).tolist(), np.bincount(labels).tolist()
    recalls = [100 * count / size if size else None for count, size in zip(class_hits, class_sizes, strict=True)]
    accuracy = np.mean([recall for recall in recalls if recall is not None]) if is_balanced else 100 * hits.mean()
    by_class = [None if recall is None else round(recall, 1) for recall in recalls]
    spread = compute_spread(hits, labels, is_balanced)
    return Score(round(float(accuracy), 4), None, spread, by_class, predictions, hits)


def _evaluate_metric(
    compute_metric: Callable[[Rows], float], image_count: int, resample: bool
) -> tuple[float, Spread, float]:
    """Return the metric, its values on bootstrap resamples, and the seconds of one call.

    There are as many resamples as fit in RESAMPLING_SECONDS. Every model gets the same ones.
    """
    start_time = time.monotonic()
    metric = compute_metric(np.arange(image_count))
    call_seconds = time.monotonic() - start_time
    metrics: list[float] = []
    if resample and call_seconds * MIN_RESAMPLE_COUNT <= RESAMPLING_SECONDS:
        generator = np.random.default_rng(0)
        end_time = time.monotonic() + RESAMPLING_SECONDS
        while len(metrics) < MAX_RESAMPLE_COUNT and time.monotonic() < end_time:
            try:
                metrics.append(compute_metric(generator.integers(image_count, size=image_count)))
            except InputError:  # a resample may lack a rare class
                metrics.append(math.nan)
    return metric, np.array(metrics), call_seconds
