"""Runs the user's weights to find their preprocessing and class order, and compares their loss with chance."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from search.baseline.class_order import ClassOrder, compute_losses, find_permutation, select_class_order
from search.baseline.input_prior import InputPrior
from search.baseline.input_search import InputSearch
from search.baseline.prober import BATCH_SIZE, Prober
from search.baseline.records import StatusCallback
from search.data.preprocessing import Preprocessing
from search.models.output_kinds import convert_to_logits
from search.training.task import Task

_IMAGES_PER_CLASS = 32
_MIN_IMAGE_COUNT = 64
_MAX_IMAGE_COUNT = 4096
_MAX_LOSS_IMAGE_COUNT = 128
_BUDGET_MACS = 2.5e11
_SHUFFLE_COUNT = 30
_MIN_Z_SCORE = 2.5

_FORMATTERS: dict[str, Callable[[Preprocessing], str]] = {
    "data.size": lambda inputs: "x".join(map(str, inputs.shape[1:])),
    "data.crop": lambda inputs: f"{inputs.crop:.3g} {inputs.crop_mode}" if inputs.crop else "none",
    "data.interpolation": lambda inputs: inputs.interpolation,
    "data.mean": lambda inputs: f"mean {_format_values(inputs.mean)}, std {_format_values(inputs.std)}",
    "data.channel_order": lambda inputs: inputs.channel_order,
}


@dataclass(frozen=True)
class ChanceComparison:
    """The loss against the loss with shuffled targets. For a classifier, every class has the same weight."""

    image_count: int
    loss: float
    chance_loss: float
    chance_deviation: float
    accuracy: float | None = None
    chance_accuracy: float | None = None

    @property
    def gain(self) -> float:
        """The fraction of the chance loss that the model avoids."""
        return (self.chance_loss - self.loss) / (abs(self.chance_loss) + 1e-12)

    def beats_chance(self, min_gain: float) -> bool:
        if self.accuracy is not None and self.chance_accuracy and self.accuracy < 0.99 * self.chance_accuracy:
            return False  # the model predicts outputs that no class maps to
        return self.gain > min_gain and self.chance_loss - self.loss > _MIN_Z_SCORE * self.chance_deviation

    def __str__(self) -> str:
        text = f"on {self.image_count:,} training images, loss {self.loss:.3g} where chance is {self.chance_loss:.3g}"
        if self.accuracy is None:
            return text
        return f"{text}, and balanced accuracy {self.accuracy:.0%} where chance is {self.chance_accuracy:.0%}"


@dataclass(frozen=True)
class Examination:
    inputs: Preprocessing
    order: ClassOrder | None  # None where the outputs are not classes
    comparison: ChanceComparison | None  # None without targets, or without a loss for them
    evidence: dict[str, str]  # by study key, for each choice that had alternatives


def examine_weights(
    prior: InputPrior,
    prober: Prober,
    task: Task,
    orders: list[ClassOrder],
    report: StatusCallback,
    *,
    may_search_inputs: bool,
    may_permute: bool,
) -> Examination:
    """Return the best preprocessing and class order. `orders` are the candidate orders, starting with the default."""
    inputs = prior.defaults[0]
    evidence: dict[str, str] = {}
    if may_search_inputs and (prober.has_targets or prober.has_norms):
        inputs, evidence = _search_inputs(prior, prober, task, orders, report)
    if not prober.has_targets:
        return Examination(inputs, None, None, evidence)
    affordable_count = int(_BUDGET_MACS / prober.estimate_cost(inputs.shape))
    if not task.classifies:
        count = max(BATCH_SIZE, min(_MAX_LOSS_IMAGE_COUNT, affordable_count))
        return Examination(inputs, None, _compare_losses(_compute_outputs(prober, inputs, count, report)), evidence)

    preferred_count = min(_MAX_IMAGE_COUNT, _IMAGES_PER_CLASS * max(4, len(orders[0].output_indices)))
    count = max(_MIN_IMAGE_COUNT, min(preferred_count, affordable_count))
    log_probabilities = _compute_log_probabilities(task, _compute_outputs(prober, inputs, count, report))
    labels = prober.sample.get_labels(count)
    order = select_class_order(log_probabilities, labels, orders)
    if may_permute and (permutation := find_permutation(log_probabilities, labels, order)):
        # The loss could not guide the first search, since it had the wrong labels.
        result = examine_weights(
            prior, prober, task, [permutation], report, may_search_inputs=may_search_inputs, may_permute=False
        )
    else:
        result = Examination(inputs, order, _compare_classifier(log_probabilities, labels, order), evidence)
    if result.order == orders[0]:
        return result
    assert result.comparison
    default = _compare_classifier(log_probabilities, labels, orders[0])
    text = f"balanced accuracy {result.comparison.accuracy:.0%}; {default.accuracy:.0%} in {orders[0].name}"
    return replace(result, evidence=result.evidence | {"data.classes": text})


def _search_inputs(
    prior: InputPrior, prober: Prober, task: Task, orders: list[ClassOrder], report: StatusCallback
) -> tuple[Preprocessing, dict[str, str]]:
    compute_loss = partial(_compute_relative_loss, task, prober, orders)
    # A crop would move keypoints away from their targets, and leave parts of masks and boxes out.
    search = InputSearch(prior, prober, compute_loss, task.type in ("classification", "multi-label"), report)
    best = search.find_best()
    evidence = {key: search.describe_choice(best, format_value) for key, format_value in _FORMATTERS.items()}
    return best.inputs, {key: text for key, text in evidence.items() if text}


def _compute_outputs(prober: Prober, inputs: Preprocessing, count: int, report: StatusCallback) -> Tensor:
    count = min(count, len(prober.sample))
    for completed_count in range(0, count, _MIN_IMAGE_COUNT):
        report(f"accuracy, {completed_count / count:.0%}")
        recording = prober.record(inputs, min(count, completed_count + _MIN_IMAGE_COUNT))
    return torch.cat(recording.outputs)[:count]


def _compute_log_probabilities(task: Task, outputs: Tensor) -> NDArray[Any]:
    return convert_to_logits(outputs, task.output_kind).nan_to_num().log_softmax(1).numpy()


def _compute_relative_loss(task: Task, prober: Prober, orders: list[ClassOrder], outputs: Tensor) -> float | None:
    """Return the loss that training minimized, as a fraction of that of a model that ignores the image."""
    if not prober.has_targets:
        return None
    if not outputs.isfinite().all():
        return math.inf
    if not task.classifies:
        return max(0, 1 - _compare_losses(outputs).gain)
    labels = prober.sample.get_labels(len(outputs))
    weights = prober.sample.compute_weights(len(outputs))
    log_probabilities = _compute_log_probabilities(task, outputs)
    loss = min(weights @ compute_losses(log_probabilities, labels, order) for order in orders)
    return float(loss) / max(prober.sample.label_entropy, 1e-3)


def _compare_losses(rows: Tensor) -> ChanceComparison:
    """`rows` are from `compute_batch_losses`."""
    loss, *chance_losses = rows.double().mean(0).tolist()
    return ChanceComparison(len(rows), loss, float(np.mean(chance_losses)), float(np.std(chance_losses, ddof=1)))


def _compare_classifier(log_probabilities: NDArray[Any], labels: NDArray[Any], order: ClassOrder) -> ChanceComparison:
    targets = order.map_labels(labels)
    weights = 1 / np.bincount(labels)[labels]

    def compute_loss(rows: NDArray[np.int64]) -> float:
        return float(np.average(-log_probabilities[rows, targets].astype(np.float64), weights=weights))

    return replace(
        _compare_with_chance(compute_loss, len(labels)),
        accuracy=float(np.average(log_probabilities.argmax(1) == targets, weights=weights)),
        chance_accuracy=1 / len(np.unique(labels)),
    )


def _compare_with_chance(compute_loss: Callable[[NDArray[np.int64]], float], count: int) -> ChanceComparison:
    """Compare the loss with that of shuffled outputs. `compute_loss` takes the order of the output rows."""
    random = np.random.default_rng(0)
    shuffled = [compute_loss(random.permutation(count)) for _ in range(_SHUFFLE_COUNT)]
    return ChanceComparison(count, compute_loss(np.arange(count)), float(np.mean(shuffled)), float(np.std(shuffled)))


def _format_values(values: tuple[float, ...]) -> str:
    return " ".join(f"{value:.3g}" for value in (values if len(set(values)) > 1 else values[:1]))
