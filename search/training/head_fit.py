"""Starts fine-tuning from a head that is fitted to cached features, since a random one would disturb the body."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from layers.fitting.mixed_precision import observe_layers
from layers.modules.output_adapter import adapt_output
from layers.modules.outputs import get_main_output
from layers.modules.state import eval_mode, get_device, is_close
from search.config.kinds import CLASS_TASK_TYPES
from search.data.splits import Split
from search.training.task import Task

logger = logging.getLogger(__name__)

_IMAGE_COUNT = 2048
_IMAGES_PER_OUTPUT = 16  # for a head with so many outputs that `_IMAGE_COUNT` is too few
_MIN_IMAGE_COUNT = 32
_MAX_FEATURE_VALUES = 2**25
_BATCH_SIZE = 128
_INFERENCE_FRACTION = 0.7  # of the timeout
_HOLDOUT_INTERVAL = 5  # every fifth image is held out, to select the penalty
# On the squared weights of standardized features, relative to the loss of zero weights.
_PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)
_BIAS_PENALTY = 1e-6  # bounds the bias of a class that the sample lacks
_ITERATION_COUNT = 20  # of L-BFGS for each penalty, from the previous solution
_PROBE_SCALE = 3  # of the scores that identify the activation, beyond the linear range of each
_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda scores: scores,
    lambda scores: scores.log_softmax(1),
    lambda scores: scores.softmax(1),
    torch.sigmoid,
    torch.tanh,
)


class _Solution(NamedTuple):
    weight: Tensor
    bias: Tensor  # constant zeros for a head without one


@dataclass(frozen=True)
class _Objective:
    """The task's loss as a function of the head's scores. It is convex for cross-entropy and for a norm."""

    task: Task
    activation: Callable[[Tensor], Tensor]
    output_shape: torch.Size  # of one image
    has_bias: bool
    score_unit: float = 1.0  # makes the penalties independent of the unit of a regression's targets

    def compute_loss(self, solution: _Solution, features: Tensor, targets: Tensor) -> Tensor:
        outputs = self.activation(
            self.score_unit * F.linear(features, solution.weight, solution.bias if self.has_bias else None)
        )
        assert self.task.loss
        return self.task.loss(outputs.reshape(-1, *self.output_shape), targets)


def fit_head_on_features(
    model: nn.Module,
    head_name: str,
    split: Split,
    task: Task,
    max_image_count: int,
    seed: int = 0,
    timeout: float = math.inf,
    on_batch: Callable[[], None] = lambda: None,
) -> int:
    """Fit the head in place, within about `timeout` seconds, and return the number of images that the fit used.

    The result is 0, and the model is unchanged, if the head is not a plain trainable layer or if the fit does not
    lower the loss on held-out images.
    """
    start_time = time.monotonic()
    head: Any = model.get_submodule(head_name)
    if not _is_plain_head(head):
        logger.info("The head %s is not fitted first, since it is not a plain trainable layer", head_name)
        return 0
    output_count, channel_count = head.weight.shape[:2]
    preferred_count = max(_IMAGE_COUNT, _IMAGES_PER_OUTPUT * output_count)
    image_count = min(len(split), max_image_count, preferred_count, _MAX_FEATURE_VALUES // channel_count)
    if image_count < _MIN_IMAGE_COUNT or split.target_kind not in ("classes", "multi-label", "arrays"):
        return 0
    if task.layout.structure != 0 and task.type not in CLASS_TASK_TYPES:  # the loss needs the other outputs too
        return 0
    with adapt_output(model, split.inputs.shape):
        objective = _find_objective(model, head, split, task)
    if objective is None:
        logger.info("The head %s is not fitted first, since the outputs are no known function of its own", head_name)
        return 0
    indices = np.random.default_rng(seed).permutation(len(split))[:image_count]
    features = _compute_features(model, head, split, indices, start_time + _INFERENCE_FRACTION * timeout, on_batch)
    targets = torch.from_numpy(split.read_rows("labels", indices[: len(features)])).to(features.device)
    solution = _fit_layer(head, objective, features, targets, start_time + timeout)
    if solution is None:
        logger.info("The head %s is unchanged, since no fit lowered the held-out loss", head_name)
        return 0
    with torch.no_grad():
        head.weight.copy_(solution.weight.view(head.weight.shape))
        if head.bias is not None:
            head.bias.copy_(solution.bias)
    return len(features)


def _is_plain_head(head: Any) -> bool:
    is_pointwise = type(head) is nn.Conv2d and head.kernel_size == head.stride == (1, 1)
    is_pointwise = is_pointwise and head.padding == (0, 0) and head.groups == 1
    return (type(head) is nn.Linear or is_pointwise) and all(weight.requires_grad for weight in head.parameters())


def _pool_channels(head: nn.Module, values: Tensor) -> Tensor:
    """Return [image, channel] for the inputs or the outputs of `head`. A linear layer commutes with the mean."""
    channels_second = values.movedim(-1, 1) if isinstance(head, nn.Linear) else values
    return channels_second.float().reshape(*channels_second.shape[:2], -1).mean(2)


def _find_objective(model: nn.Module, head: nn.Module, split: Split, task: Task) -> _Objective | None:
    """Replace the head's scores by random ones, and identify the activation that turns them into the outputs."""
    generator = torch.Generator().manual_seed(0)
    probes: list[Tensor] = []

    def replace_scores(_module: nn.Module, _inputs: Any, scores: Tensor) -> Tensor:
        probes.append(_PROBE_SCALE * torch.randn(scores.shape, generator=generator).to(scores))
        return probes[-1].clone()

    images = split.read_images(slice(8)).to(get_device(model))
    with eval_mode(model), head.register_forward_hook(replace_scores):
        outputs = get_main_output(model(images))
    if len(probes) != 1 or probes[0].ndim < 2:
        return None
    scores = _pool_channels(head, probes[0])
    if len(scores) != len(images) or scores.numel() != outputs.numel():
        return None
    for activation in _ACTIVATIONS:
        if is_close(activation(scores), outputs.reshape(scores.shape)):
            return _Objective(task, activation, outputs.shape[1:], has_bias=head.bias is not None)
    return None


def _compute_features(
    model: nn.Module,
    head: nn.Module,
    split: Split,
    indices: NDArray[np.int64],
    end_time: float,
    on_batch: Callable[[], None],
) -> Tensor:
    """Return the head's inputs for the first of `indices`: as many batches as start before `end_time`."""
    features: list[Tensor] = []

    def record_inputs(_module: nn.Module, inputs: Any, _scores: Tensor) -> None:
        features.append(_pool_channels(head, inputs[0]))

    # Batches of equal size, since a single image would be padded.
    for batch_indices in np.array_split(indices, math.ceil(len(indices) / _BATCH_SIZE)):
        observe_layers(model, split.read_images(batch_indices), [head], record_inputs)
        on_batch()
        if time.monotonic() > end_time:
            break
    return torch.cat(features)


def _fit_layer(
    head: Any, objective: _Objective, features: Tensor, targets: Tensor, end_time: float
) -> _Solution | None:
    """Return the weights for the penalty with the lowest held-out loss, or None if the head's own are as good."""
    mean = features.mean(0) if objective.has_bias else torch.zeros_like(features[0])
    variance = (features - mean).square().mean(0)
    # The mean variance keeps a channel that is rarely active from getting a large weight.
    scale = (variance + variance.mean() + 1e-12).rsqrt()
    inputs = (features - mean) * scale
    is_held_out = torch.arange(len(features), device=features.device) % _HOLDOUT_INTERVAL == 0
    fit_rows = (inputs[~is_held_out], targets[~is_held_out])
    zero_bias = features.new_zeros(len(head.weight))
    present = _Solution(head.weight.detach().flatten(1), head.bias.detach() if objective.has_bias else zero_bias)
    best_loss = float(objective.compute_loss(present, features[is_held_out], targets[is_held_out]))
    best = None
    if not objective.task.classifies and objective.activation is _ACTIVATIONS[0] and targets.is_floating_point():
        objective = replace(objective, score_unit=float(targets.nan_to_num().square().mean().sqrt()) or 1.0)
    solution = _Solution(torch.zeros_like(present.weight), zero_bias)
    for penalty in _PENALTIES:
        solution = _minimize_loss(objective, solution, *fit_rows, penalty)
        loss = float(objective.compute_loss(solution, inputs[is_held_out], targets[is_held_out]))
        if loss < best_loss:
            best_loss, best = loss, (solution, penalty)
        elif best:
            break
        if time.monotonic() > end_time:
            break
    if best is None:
        return None
    solution, penalty = best
    if time.monotonic() < end_time:
        solution = _minimize_loss(objective, solution, inputs, targets, penalty)
    weight = objective.score_unit * solution.weight * scale
    return _Solution(weight, objective.score_unit * solution.bias - weight @ mean) if weight.isfinite().all() else None


def _minimize_loss(
    objective: _Objective, start: _Solution, inputs: Tensor, targets: Tensor, penalty: float
) -> _Solution:
    """Return the result of L-BFGS from `start`, with `penalty` on the squared weights."""
    zeros = _Solution(*(torch.zeros_like(tensor) for tensor in start))
    loss_scale = abs(float(objective.compute_loss(zeros, inputs, targets))) + 1e-12
    solution = _Solution(*(tensor.clone().requires_grad_() for tensor in start))
    optimizer = torch.optim.LBFGS(solution, max_iter=_ITERATION_COUNT, history_size=10, line_search_fn="strong_wolfe")

    def compute_gradient() -> Tensor:
        optimizer.zero_grad()
        loss = objective.compute_loss(solution, inputs, targets) / loss_scale
        loss = loss + (penalty * solution.weight.square().sum() + _BIAS_PENALTY * solution.bias.square().sum()) / 2
        loss.backward()
        return loss

    optimizer.step(compute_gradient)
    return _Solution(*(tensor.detach() for tensor in solution))
