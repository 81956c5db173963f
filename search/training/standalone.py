"""Trains a module on tensors that the caller holds, with a study's trainer."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from layers.error_context import convert_validation_errors
from layers.errors import InputError
from layers.families import BLOCK_SIZES
from layers.modules.memory_format import set_memory_format
from layers.modules.output_adapter import adapt_output
from layers.options import suggest_match
from search.config.kinds import TargetKind
from search.config.study import TrainSection
from search.data.preprocessing import Preprocessing
from search.data.splits import Split
from search.models.output_kinds import infer_output_kind
from search.training.batch_norms import ALIGNMENT_IMAGES, align_batch_norms, has_trained_norms
from search.training.losses import compute_cross_entropy
from search.training.task import Task
from search.training.trainer import Trainer, TrainingConfig

_OPTION_NAMES = ("learning_rate", "batch", "optimiser", "schedule", "weight_decay", "old_rate")


@dataclass(frozen=True, eq=False)
class InMemorySplit(Split):
    arrays: dict[str, NDArray[Any]]

    @property
    def target_kind(self) -> TargetKind:
        return "classes" if self.arrays["labels"].dtype.kind == "i" else "arrays"

    def _map_array(self, kind: str) -> NDArray[Any]:
        return self.arrays[kind]


def create_in_memory_split(images: Any, labels: Any) -> Split:
    images = torch.as_tensor(images).detach().cpu()
    labels = torch.as_tensor(labels).cpu()
    if images.ndim != 4 or not images.is_floating_point() or not len(images):
        raise InputError(f"images must be normalised floats in NCHW, got {images.dtype} {tuple(images.shape)}.")
    if labels.shape != images.shape[:1] or labels.is_floating_point():
        raise InputError(f"labels must be a class for each of {len(images)} images, got {labels.dtype} {labels.shape}.")
    channels = images.shape[1]
    inputs = Preprocessing(tuple(images.shape[1:]), (0,) * channels, (1,) * channels, ready=True)
    arrays = {"pixels": images.float().permute(0, 2, 3, 1).contiguous().numpy(), "labels": labels.long().numpy()}
    return InMemorySplit(Path(), "train", inputs, arrays)


def train_classifier(
    model: nn.Module, split: Split, image_count: int, precision: str, augment: bool, seed: int, options: dict[str, Any]
) -> None:
    for name in options:
        if name not in _OPTION_NAMES:
            raise InputError(f"{name} is not an option of training. {suggest_match(name, _OPTION_NAMES)}")
    if precision not in BLOCK_SIZES:
        raise InputError(f"precision must be one of {', '.join(BLOCK_SIZES)}, got {precision!r}.")
    with convert_validation_errors():
        train = TrainSection.model_validate(options | {"start": "scratch", "images": image_count})
    config = replace(
        TrainingConfig.from_config(train, image_count, train.default_hyperparameters),
        old_rate=train.old_rate if "old_rate" in options else None,
    )
    try:
        with adapt_output(model, split.inputs.shape):
            output_kind, _ = infer_output_kind(model, split.inputs.shape)
            loss = partial(compute_cross_entropy, kind=output_kind)
            task = Task(flip=augment, shift=augment, loss=loss, output_kind=output_kind)
            if has_trained_norms(model) and not config.is_few_shot:
                align_batch_norms(model, split.read_images(slice(ALIGNMENT_IMAGES)))
            Trainer(model, split, task, config, seed, block_size=BLOCK_SIZES[precision]).train()
    finally:
        set_memory_format(model, torch.contiguous_format)
