"""Runs the model and the task's functions on a few images, so that their errors appear before any training."""

import warnings

import torch
from torch import Tensor, nn

from layers.error_context import error_key
from layers.errors import InputError
from layers.ir.output_structure import map_leaves
from layers.modules.state import eval_mode
from search.config.user_code import UserProject
from search.data.decoding import decode_sample
from search.data.preprocessing import Preprocessing
from search.data.source import DatasetSource
from search.training.predictions import detect_objects, postprocess_outputs
from search.training.task import Task, convert_to_tensors

_LOSS_IMAGE_COUNT = 4
_METRIC_IMAGE_COUNT = 32


def validate_task(
    task: Task, model: nn.Module, source: DatasetSource, inputs: Preprocessing, project: UserProject
) -> None:
    """`model` is normalized. The training split of `source` has targets if any split does."""
    pixels, targets = decode_sample(source, inputs, _METRIC_IMAGE_COUNT if task.user_metric else _LOSS_IMAGE_COUNT)
    with error_key("model.name"), eval_mode(model):
        outputs = project.call(model, torch.from_numpy(inputs.normalize(pixels)))
    if task.loss and source.target_kind != "none":
        with error_key("task.loss"):
            variables = map_leaves(lambda output: output.clone().requires_grad_(), outputs)
            loss = task.compute_loss(variables, convert_to_tensors(targets))
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise InputError(f"must return one number as a tensor that has a gradient, got {loss!r:.60}.")
    arrays = map_leaves(Tensor.numpy, outputs)
    if task.user_metric:
        predictions = postprocess_outputs(task, arrays)
        with error_key("task.metric"), warnings.catch_warnings(action="ignore"):
            task.compute_metric(predictions, targets)
    elif task.type == "detection":
        detect_objects(task, arrays)
