"""Infers which of the trainer's augmentations, flips and shifts, preserve a data set's labels.

A kernel ridge classifier on fixed features substitutes for a model, so the test also works before any training.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from search.training.augmentation import draw_transform

Predict = Callable[[NDArray[Any]], NDArray[Any]]

MAX_IMAGE_COUNT = 512
MAX_PREDICTED_COUNT = 192
MAX_SIDE = 32
_FILTER_COUNT = 32
_RIDGE = 0.1
_MIN_Z_SCORE = 3.0
_MAX_MIRRORED_LOSS = 0.45  # fractions of the correct predictions
_MAX_SWAPPED_LOSS = 0.3
_MAX_SHIFTED_LOSS = 0.12
_MAX_CLASS_SHIFTED_LOSS = 0.3
_MIN_CLASS_ACCURACY = 0.95  # the predictions for a harder class vary too much to test it alone
_MAX_MODEL_SHIFTED_LOSS = 0.5
_MIRRORED_WORDS = {"left": "right", "west": "east", "northwest": "northeast", "southwest": "southeast", "ccw": "cw"}


@dataclass(frozen=True)
class LabelInvariance:
    """Whether each augmentation preserves the labels."""

    flip: bool
    shift: bool
    evidence: str


def infer_augmentation(
    pixels: NDArray[Any], labels: NDArray[Any], predict: Predict | None = None, classes: Sequence[str] = ()
) -> LabelInvariance:
    """Return the augmentations that preserve the labels of a class-balanced NHWC sample.

    `predict` maps pixels to class indices, for a trained model. Without evidence against it, each one is enabled.
    """
    pixels = pixels[:MAX_IMAGE_COUNT]
    labels = labels[:MAX_IMAGE_COUNT]
    flip_evidence, shift_evidence = _test_with_classifier(pixels, labels, classes)
    flip_evidence = find_mirrored_names(classes) or flip_evidence
    if predict:
        pixels = pixels[:MAX_PREDICTED_COUNT]
        labels = labels[:MAX_PREDICTED_COUNT]
        predicted = predict(pixels)
        if not flip_evidence:
            flip_evidence = _test_flip(labels, predicted, predict(pixels[:, :, ::-1].copy()), classes, "the model")
        if not shift_evidence:
            shifted = predict(_shift_images(torch.tensor(pixels), 0).numpy())
            if change := _describe_loss(predicted == labels, shifted == labels, _MAX_MODEL_SHIFTED_LOSS):
                shift_evidence = f"shifts take the model {change}"
    reasons = [evidence for evidence in (flip_evidence, shift_evidence) if evidence]
    evidence = "; ".join(reasons) or "neither flips nor shifts were found to change a label"
    return LabelInvariance(flip=not flip_evidence, shift=not shift_evidence, evidence=evidence)


def find_mirrored_names(classes: Sequence[str]) -> str | None:
    """Return evidence if two class names differ only by a horizontal direction, such as turn_left and turn_right."""
    names = {tuple(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)): name for name in classes}
    names = {tuple(word.lower() for word in words): name for words, name in names.items()}
    for words, name in names.items():
        mirrored = tuple(_MIRRORED_WORDS.get(word, word) for word in words)
        if mirrored != words and mirrored in names:
            return f"the class names {name} and {names[mirrored]} are mirror images"
    return None


def _test_with_classifier(
    pixels: NDArray[Any], labels: NDArray[Any], classes: Sequence[str]
) -> tuple[str | None, str | None]:
    """Return the evidence against flips and against shifts, from leave-one-out predictions."""
    images = torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)
    height, width = pixels.shape[1:3]
    images = functional.adaptive_avg_pool2d(images, (min(height, MAX_SIDE), min(width, MAX_SIDE)))
    # A copy of the image that is left out would leak its label.
    _, first_rows = np.unique(images.flatten(1).numpy(), axis=0, return_index=True)
    distinct_rows = np.sort(first_rows)
    images = images[distinct_rows]
    labels = labels[distinct_rows]
    if len(np.unique(labels)) < 2 or min(images.shape[2:]) < 4:
        return None, None
    images = (images - images.mean()) / images.std()
    shifted = _shift_images(images.permute(0, 2, 3, 1).contiguous(), 0).permute(0, 3, 1, 2)
    views = zip(_extract_features(images), _extract_features(images.flip(3)), _extract_features(shifted), strict=True)
    flip_evidence = []
    correct = []
    shifted_correct = []
    for features, mirrored_features, shifted_features in views:
        predicted, mirrored = _predict_left_out(features, labels, [features, mirrored_features])
        flip_evidence.append(_test_flip(labels, predicted, mirrored, classes, "a simple classifier"))
        correct.append(predicted == labels)
        shifted_correct.append(_predict_left_out(shifted_features, labels, [shifted_features])[0] == labels)
    best_view = int(np.argmax(np.sum(correct, axis=1)))
    return flip_evidence[best_view], _test_shift(labels, correct[best_view], shifted_correct)


def _test_shift(labels: NDArray[Any], correct: NDArray[Any], shifted_correct: list[NDArray[Any]]) -> str | None:
    """Return evidence if no feature set recovers the accuracy, overall or of one class, when trained on shifts."""
    subject = "training on shifted images takes a simple classifier"
    if change := _describe_loss(correct, max(shifted_correct, key=np.sum), _MAX_SHIFTED_LOSS):
        return f"{subject} {change}"
    for label in np.unique(labels):
        in_class = labels == label
        if correct[in_class].mean() < _MIN_CLASS_ACCURACY:
            continue
        best_shifted = max((view_correct[in_class] for view_correct in shifted_correct), key=np.sum)
        if change := _describe_loss(correct[in_class], best_shifted, _MAX_CLASS_SHIFTED_LOSS):
            return f"{subject} {change} on one class"
    return None


def _shift_images(pixels: Tensor, seed: int) -> Tensor:
    return draw_transform(pixels, False, True, torch.Generator().manual_seed(seed)).move_pixels(pixels)


def _extract_features(images: Tensor) -> list[Tensor]:
    """Return feature sets that range from position-dependent to translation-invariant."""
    generator = torch.Generator().manual_seed(0)
    filters = torch.randn(_FILTER_COUNT, images.shape[1], 3, 3, generator=generator)
    filters -= filters.mean((2, 3), keepdim=True)
    edges = functional.conv2d(functional.pad(images, (1, 1, 1, 1), "replicate"), filters).relu_()
    edges = functional.avg_pool2d(edges, 2)
    filters = torch.randn(4 * _FILTER_COUNT, _FILTER_COUNT, 3, 3, generator=generator)
    shapes = functional.conv2d(functional.pad(edges, (1, 1, 1, 1), "replicate"), filters).relu_()
    return [
        images.flatten(1),
        functional.adaptive_avg_pool2d(edges, 4).flatten(1).sqrt(),
        functional.adaptive_max_pool2d(shapes, 1).flatten(1),
    ]


def _predict_left_out(features: Tensor, labels: NDArray[Any], queries: list[Tensor]) -> list[NDArray[Any]]:
    """Return the class of row i of each query, from an RBF ridge classifier that is fitted without row i."""
    present_labels, dense_labels = np.unique(labels, return_inverse=True)
    targets = functional.one_hot(torch.from_numpy(dense_labels)).float() - 1 / len(present_labels)
    center = features.mean(0)
    features = features - center
    bandwidth = 2 * features.square().sum(1).mean().clamp_min(1e-12)

    def compute_kernel(query: Tensor) -> Tensor:
        return torch.exp(-torch.cdist(query, features).square() / bandwidth)

    inverse = torch.linalg.inv(compute_kernel(features) + _RIDGE * torch.eye(len(features)))
    weights = inverse @ targets
    predictions = []
    for query in queries:
        kernel = compute_kernel(query - center)
        # Without row i, the weights are `weights - inverse[:, i] * weights[i] / inverse[i, i]`.
        scores = kernel @ weights - ((kernel * inverse).sum(1) / inverse.diagonal())[:, None] * weights
        predictions.append(present_labels[scores.argmax(1).numpy()])
    return predictions


def _test_flip(
    labels: NDArray[Any], predicted: NDArray[Any], mirrored: NDArray[Any], classes: Sequence[str], subject: str
) -> str | None:
    """Return evidence if mirroring exchanges two classes, as with arrows, or destroys most of them, as with digits.

    A few classes that merely face one way, such as shoes in a catalogue, do neither.
    """
    correct = predicted == labels
    mirrored_correct = mirrored == labels
    lost = correct & ~mirrored_correct
    confusions = set(zip(labels[lost].tolist(), mirrored[lost].tolist(), strict=True))
    for first, second in sorted(pair for pair in confusions if pair[0] < pair[1] and pair[::-1] in confusions):
        in_pair = np.isin(labels, (first, second))
        other_labels = first + second - labels
        swapped = in_pair & correct & (mirrored == other_labels)
        restored = in_pair & mirrored_correct & (predicted == other_labels)
        net_swaps = swapped.astype(int) - restored
        is_mutual = all(
            net_swaps[labels == label].sum() > _MAX_SWAPPED_LOSS * correct[labels == label].sum()
            for label in (first, second)
        )
        if is_mutual and _is_significant(swapped, restored):
            names = [classes[label] if classes else str(label) for label in (first, second)]
            return f"to {subject}, mirroring exchanges the classes {names[0]} and {names[1]}"
    change = _describe_loss(correct, mirrored_correct, _MAX_MIRRORED_LOSS)
    return f"mirroring takes {subject} {change}" if change else None


def _describe_loss(correct: NDArray[Any], changed_correct: NDArray[Any], max_loss: float) -> str | None:
    """Return the two accuracies as text, if significantly more than `max_loss` of the correct predictions are lost."""
    if changed_correct.mean() >= (1 - max_loss) * correct.mean():
        return None
    if not _is_significant(correct & ~changed_correct, changed_correct & ~correct):
        return None
    return f"from {correct.mean():.0%} to {changed_correct.mean():.0%}"


def _is_significant(lost: NDArray[Any], gained: NDArray[Any]) -> bool:
    """Return whether McNemar's test finds more losses than gains."""
    return bool(lost.sum() - gained.sum() >= _MIN_Z_SCORE * np.sqrt(lost.sum() + gained.sum()))
