"""Decides a study's training augmentations, at a bounded cost."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from layers.ir.output_structure import map_leaves
from search.baseline.input_prior import replace_size
from search.baseline.label_invariance import (
    MAX_IMAGE_COUNT,
    MAX_PREDICTED_COUNT,
    MAX_SIDE,
    LabelInvariance,
    infer_augmentation,
)
from search.baseline.prober import BATCH_SIZE, Prober
from search.baseline.records import STATED_EVIDENCE, Decision, StatusCallback
from search.baseline.spatial_invariance import infer_spatial_augmentation
from search.baseline.training_sample import TrainingSample
from search.config.loader import Study
from search.config.user_code import UserProject
from search.data.preprocessing import Preprocessing
from search.data.source import DatasetSource
from search.training.task import Task

_STAGE = "Trying flips and shifts"
_MIN_IMAGE_COUNT = 128
_MAX_DECODED_PIXELS = 5e8
_MIN_PREDICTED_COUNT = 32
_PREDICTION_BUDGET_MACS = 3e10  # for each of the three passes


@dataclass(frozen=True)
class Augmentations:
    flip: Decision
    shift: Decision


def decide_augmentations(
    study: Study,
    source: DatasetSource,
    inputs: Preprocessing,
    trained_model: nn.Module | None,
    task: Task,
    is_imitation: bool,
    report: StatusCallback,
) -> Augmentations | None:
    """Return `data.flip` and `data.shift` as the study states them, or else by whether they preserve the labels.

    Return None for targets of the user's own meaning, which cannot be moved with their images.
    """
    if task.type == "regression" and not is_imitation:
        return None
    data = study.settings.data
    flip = Decision("data.flip", data.flip, STATED_EVIDENCE)
    shift = Decision("data.shift", data.shift, STATED_EVIDENCE)
    if data.flip is None or data.shift is None:
        if is_imitation:
            invariance = LabelInvariance(True, True, "the original runs on each changed image")
        elif task.type in ("segmentation", "detection"):
            invariance = infer_spatial_augmentation(
                _read_spatial_targets(source, inputs), inputs.shape[2], source.target_names
            )
        else:
            invariance = _test_invariance(source, inputs, trained_model, task, study.project, report)
        if data.flip is None:
            flip = replace(flip, value=invariance.flip, evidence=invariance.evidence)
        if data.shift is None:
            shift = replace(shift, value=invariance.shift, evidence=invariance.evidence)
    return Augmentations(flip, shift)


def _read_spatial_targets(source: DatasetSource, inputs: Preprocessing) -> Any:
    sample = TrainingSample(source, inputs)
    return sample.read_targets(inputs, range(min(len(sample), _MIN_IMAGE_COUNT)))


def _test_invariance(
    source: DatasetSource,
    inputs: Preprocessing,
    trained_model: nn.Module | None,
    task: Task,
    project: UserProject,
    report: StatusCallback,
) -> LabelInvariance:
    """Return the augmentations that preserve the labels, according to a simple classifier and to a trained model."""
    sample = TrainingSample(source, inputs)
    affordable_count = int(_MAX_DECODED_PIXELS / sample.read_first_area())
    image_count = min(len(sample), MAX_IMAGE_COUNT, max(_MIN_IMAGE_COUNT, affordable_count))
    pixels = _read_reduced_pixels(sample, inputs, image_count, report)
    by_classifier = infer_augmentation(
        pixels, sample.get_labels(image_count), None, source.classes or source.target_names
    )
    if trained_model is None or not task.classifies or not (by_classifier.flip or by_classifier.shift):
        return by_classifier

    prober = Prober(trained_model, sample, inputs, project, task)

    def predict_classes(pixels: NDArray[Any]) -> NDArray[Any]:
        report(f"{_STAGE}: trying the model")
        starts = range(0, len(pixels), BATCH_SIZE)
        batches = (prober.run(inputs.normalize(pixels[start : start + BATCH_SIZE])) for start in starts)
        return np.concatenate([task.predict_classes(map_leaves(Tensor.numpy, outputs)) for outputs in batches])

    affordable_count = int(_PREDICTION_BUDGET_MACS / prober.estimate_cost(inputs.shape))
    image_count = min(image_count, MAX_PREDICTED_COUNT, max(_MIN_PREDICTED_COUNT, affordable_count))
    pixels = sample.read_pixels(inputs, range(image_count))
    by_model = infer_augmentation(pixels, sample.get_labels(image_count), predict_classes, source.classes)
    flip = by_classifier.flip and by_model.flip
    shift = by_classifier.shift and by_model.shift
    if flip == by_classifier.flip and shift == by_classifier.shift:
        return by_classifier
    return LabelInvariance(flip, shift, by_model.evidence)


def _read_reduced_pixels(
    sample: TrainingSample, inputs: Preprocessing, image_count: int, report: StatusCallback
) -> NDArray[Any]:
    """Return the first `image_count` images at the size that the simple classifier uses."""
    scale = 1 if inputs.ready else min(1, MAX_SIDE / min(inputs.shape[1:]))
    reduced_inputs = replace_size(inputs, tuple(math.ceil(side * scale) for side in inputs.shape[1:]))
    batches = []
    for start in range(0, image_count, BATCH_SIZE):
        report(f"{_STAGE}: {start / image_count:.0%}")
        batches.append(sample.read_pixels(reduced_inputs, range(start, min(image_count, start + BATCH_SIZE))))
    return np.concatenate(batches)
