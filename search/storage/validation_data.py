"""Stores and reads each trial's results on the validation images, from which its noise and worst class follow."""

import base64
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from search.config.kinds import AccuracyKind
from search.metrics.noise import Spread, compute_spread
from search.storage.run_directory import BASELINE_FILE, RunDirectory
from search.storage.schemas import Real, StoredStudy, TaskConfig, translate_read_errors

ORIGINAL_PREDICTIONS = "original"
"""The kind of a split's array that replaces its labels where accuracy is agreement."""

_BUILT_IN_KINDS: dict[str, AccuracyKind] = {"segmentation": "miou", "multi-label": "f1", "detection": "map"}
_METRIC_NAMES = {"miou": "mIoU", "f1": "F1", "map": "mAP", "map50": "mAP50"}

SAMPLE_KEY = "validation_sample"
"""The key of a `StoredSample` in a trial's measurement."""


class StoredSample(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    hits: str | None = None  # base64, one bit for each image
    resamples: list[Real | None] | None = None  # of any accuracy that is no mean of hits
    metric_seconds: Real = 0


@dataclass(frozen=True)
class Sample:
    """One trial's results. Runs of formats 1 and 2 have only `class_hits`."""

    spread: Spread | None = None
    class_hits: NDArray[np.int64] | None = None  # correct images, in the order of `ValidationData.class_names`
    metric_seconds: float = 0  # of one call of the user's metric


def encode_sample(hits: NDArray[np.bool_] | None, resamples: Spread | None, metric_seconds: float) -> dict[str, Any]:
    """Return the JSON form of a `StoredSample`."""
    stored = StoredSample(metric_seconds=round(metric_seconds, 5))
    if hits is not None:
        stored.hits = base64.b64encode(np.packbits(hits).tobytes()).decode()
    if resamples is not None:
        stored.resamples = [round(value, 3) if abs(value) < 1e29 else None for value in resamples.tolist()]
    return stored.model_dump(exclude_defaults=True)


@dataclass(frozen=True)
class ValidationData:
    """A run's validation split and each trial's results on it. The defaults describe a run without its data."""

    image_count: int = 0
    labels: NDArray[np.int64] | None = None  # None unless the model is a classifier
    all_class_names: tuple[str, ...] = ()
    accuracy_kind: AccuracyKind = "top-1"
    validation_seen: bool = False
    test_seen: bool = False
    samples: dict[int, Sample] = field(default_factory=dict)  # by trial
    metric_name: str | None = None  # where points have a `metric`
    metric_sign: int = 1  # -1 if a lower metric is better
    is_imitation: bool = False  # a dense model can then gain nothing from training

    @cached_property
    def _classes(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        labels = np.zeros(0, np.int64) if self.labels is None else self.labels
        return np.unique(labels, return_inverse=True, return_counts=True)

    @property
    def class_sizes(self) -> NDArray[np.int64]:
        return self._classes[2]

    @cached_property
    def class_names(self) -> list[str]:
        """The names of the classes that have validation images."""
        names = dict(enumerate(self.all_class_names))
        return [names.get(label, str(label)) for label in self._classes[0].tolist()]

    @property
    def _counts_hits(self) -> bool:
        if self.accuracy_kind == "agreement":
            return self.labels is not None
        return self.accuracy_kind in ("top-1", "balanced")

    @cached_property
    def image_weight(self) -> float:
        """The points of accuracy that one image is worth, or 0 where that is unknown."""
        if not self._counts_hits or not self.image_count:
            return 0
        if self.accuracy_kind == "balanced" and len(self.class_sizes):
            return 100 * float((1 / self.class_sizes).sum()) / len(self.class_sizes) ** 2
        return 100 / self.image_count

    @property
    def max_standard_error(self) -> float:
        """The largest standard error of a percentage on this many images."""
        return 50 / math.sqrt(self.image_count) if self.image_count else 0

    def get_sample(self, trial: int) -> Sample:
        return self.samples.get(trial, Sample())

    def decode_sample(self, content: Any) -> Sample:
        """Return the sample for the JSON form of a `StoredSample`."""
        stored = StoredSample.model_validate(content)
        spread = class_hits = None
        if stored.hits is not None and self.labels is not None:
            packed = np.frombuffer(base64.b64decode(stored.hits), np.uint8)
            if len(packed) != math.ceil(self.image_count / 8):
                raise ValueError(f"{SAMPLE_KEY} has {len(packed)} bytes, for {self.image_count} validation images")
            hits = np.unpackbits(packed, count=self.image_count).astype(bool)
            spread = compute_spread(hits, self.labels, self.accuracy_kind == "balanced")
            class_hits = np.bincount(self._classes[1], hits).astype(np.int64)
        if not self._counts_hits:
            spread = np.array(stored.resamples or [], float)
        return Sample(spread, class_hits, stored.metric_seconds)

    def decode_class_accuracies(self, by_class: list[float | None] | None) -> Sample:
        """Return the sample of a trial that stored only its accuracy by class."""
        if not by_class or self.labels is None:
            return Sample()
        percentages = np.array([by_class[label] or 0 for label in self._classes[0].tolist()]).clip(0, 100)
        return Sample(class_hits=np.rint(percentages * self.class_sizes / 100).astype(np.int64))


def get_accuracy_kind(task: Any, baseline: TaskConfig) -> AccuracyKind:
    """Return what a run is judged by. `task` is the study's section, as it is validated or stored."""
    if task.metric:
        return "metric"
    if baseline.scores_agreement:
        return "agreement"
    if task.accuracy == "map50":
        return "map50"
    return _BUILT_IN_KINDS.get(baseline.task, "balanced" if task.accuracy == "balanced" else "top-1")


def read_validation_data(run_directory: RunDirectory, study: StoredStudy) -> ValidationData:
    """Return the description of the run's validation split, without samples."""
    user_metric_name = study.task.metric.rpartition(":")[2] if study.task.metric else None
    metric_sign = -1 if study.task.better == "lower" else 1
    if not (run_directory.data / BASELINE_FILE).exists():
        kind: AccuracyKind = "balanced" if study.task.accuracy == "balanced" else "top-1"
        kind = "metric" if user_metric_name else kind
        return ValidationData(accuracy_kind=kind, metric_name=user_metric_name, metric_sign=metric_sign)
    baseline = run_directory.read_baseline_config()
    accuracy_kind = get_accuracy_kind(study.task, baseline)
    array_kind = ORIGINAL_PREDICTIONS if baseline.scores_agreement else "labels"
    labels_path = run_directory.data / f"validation-{array_kind}.npy"
    labels = np.zeros(0)
    if labels_path.exists() and labels_path.stat().st_size:
        with translate_read_errors(labels_path):
            labels = np.atleast_1d(np.load(labels_path, mmap_mode="r"))
    has_classes = baseline.classifies and labels.ndim == 1 and labels.dtype.kind in "iu" and len(labels)
    return ValidationData(
        image_count=len(labels),
        labels=np.array(labels, np.int64) if has_classes else None,
        all_class_names=tuple(baseline.classes),
        accuracy_kind=accuracy_kind,
        validation_seen=baseline.validation_seen,
        test_seen=baseline.test_seen,
        metric_name=user_metric_name or _METRIC_NAMES.get(accuracy_kind),
        metric_sign=metric_sign,
        is_imitation=baseline.is_imitation,
    )
