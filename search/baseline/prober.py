"""Runs the user's model in fp32 on a training sample, and records its outputs and batch-norm statistics."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from layers.errors import InputError
from layers.ir.output_structure import map_leaves
from layers.modules.memory_format import find_input_format
from layers.modules.outputs import get_main_output
from layers.modules.state import eval_mode
from search.baseline.batch_losses import compute_batch_losses, has_loss
from search.baseline.training_sample import RandomCrop, TrainingSample
from search.config.user_code import UserProject
from search.data.preprocessing import Preprocessing
from search.training.batch_norms import has_statistics, list_batch_norms
from search.training.task import Task

BATCH_SIZE = 16

_MAX_MOMENT_IMAGE_COUNT = 256
_CHANNELS_PER_NORM = 32  # the others add cost and little evidence
_MACS_PER_PIXEL = 12_000  # the equivalent of the memory-bound work


@dataclass
class Recording:
    """A model's results on a prefix of the sample, in batches."""

    outputs: list[Tensor] = field(default_factory=list)  # as from `Prober.summarize_outputs`
    moments: dict[nn.BatchNorm2d, list[Tensor]] = field(default_factory=dict)  # [image, mean or mean square, channel]

    def __len__(self) -> int:
        return sum(map(len, self.outputs))

    def compute_norm_distance(self, weights: NDArray[np.float32]) -> float | None:
        """Return how far the activations of the first `len(weights)` images are from the running statistics."""
        distances = []
        for norm, batches in self.moments.items():
            moments = torch.cat(batches)[: len(weights)]
            if len(moments) < len(weights):
                continue
            assert norm.running_mean is not None and norm.running_var is not None
            mean, mean_square = torch.tensordot(torch.from_numpy(weights), moments, 1)
            variance = (mean_square - mean.square()).clamp(min=0) + norm.eps
            running_variance = norm.running_var[:_CHANNELS_PER_NORM] + norm.eps
            mean_error = (mean - norm.running_mean[:_CHANNELS_PER_NORM]).square() / running_variance
            variance_error = (variance / running_variance).log().square() / 2
            # Twice the KL divergence of two close Gaussians. The logarithm limits the weight of outliers.
            distances.append(float((mean_error + variance_error).log1p().mean()))
        return float(np.mean(distances)) if distances else None


class ForwardError(Exception):
    """The model does not run on a candidate's inputs."""


class Prober:
    """Runs the model under candidate inputs, and caches the results so that a longer prefix reuses them."""

    def __init__(
        self, model: nn.Module, sample: TrainingSample, default_inputs: Preprocessing, project: UserProject, task: Task
    ) -> None:
        """`model` is normalized."""
        self._task = task
        self.has_targets = sample.has_targets and has_loss(task)
        self.sample = sample
        self._model = model
        self._project = project
        self._memory_format = find_input_format(model, default_inputs.shape)
        self._norms = [norm for norm in list_batch_norms(model) if has_statistics(norm)]
        self.has_norms = bool(self._norms)
        self._recordings: dict[tuple[Preprocessing, RandomCrop | None], Recording] = {}
        self._costs: dict[tuple[int, ...], float] = {}
        self._fixed_sizes = self._measure_fixed_sizes(default_inputs.shape)

    def run(self, images: NDArray[np.float32]) -> Any:
        """Return the outputs for a normalized NCHW batch."""
        batch = torch.from_numpy(images).contiguous(memory_format=self._memory_format)
        try:
            with eval_mode(self._model):
                outputs = self._project.call(self._model, batch)
        except InputError as error:
            raise ForwardError(str(error)) from error
        main_output = self._task.layout.get_main(outputs)
        if main_output.shape[:1] != batch.shape[:1]:
            raise ForwardError(f"it returns shape {tuple(main_output.shape)} for {len(batch)} images.")
        return map_leaves(Tensor.float, outputs)

    def summarize_outputs(self, outputs: Any, inputs: Preprocessing, indices: range) -> Tensor:
        """Return a row for each image: a classifier's scores, any other model's losses, or without targets none."""
        if not self.has_targets:
            return torch.empty(len(indices), 0)
        if self._task.classifies:
            scores: Tensor = self._task.layout.get_main(outputs)
            return scores
        return compute_batch_losses(self._task, outputs, self.sample.read_targets(inputs, indices))

    def _measure_fixed_sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the sizes of the main output that must be the same at every input size."""
        output_shape = tuple(self._task.layout.get_main(self.run(np.zeros((2, *shape), np.float32))).shape)
        follows_input = self._task.type in ("segmentation", "detection") or not (
            self.has_targets or self._task.classifies
        )
        return () if follows_input else output_shape

    def record(self, inputs: Preprocessing, count: int, augmentation: RandomCrop | None = None) -> Recording:
        """Return the results on at least the first `count` images."""
        recording = self._recordings.setdefault((inputs, augmentation), Recording())
        for start in range(len(recording), count, BATCH_SIZE):
            indices = range(start, min(count, start + BATCH_SIZE))
            pixels = self.sample.read_pixels(inputs, indices, augmentation)
            records_moments = start < _MAX_MOMENT_IMAGE_COUNT
            outputs, moments = self._run_with_moments(inputs.normalize(pixels), records_moments)
            recording.outputs.append(self.summarize_outputs(outputs, inputs, indices))
            for norm, batch_moments in moments.items():
                recording.moments.setdefault(norm, []).append(batch_moments)
        return recording

    def get_image_count(self, inputs: Preprocessing, augmentation: RandomCrop | None) -> int:
        """Return how many images have been run under these inputs."""
        return len(self._recordings.get((inputs, augmentation), ()))

    def estimate_cost(self, shape: tuple[int, ...]) -> float:
        """Return the work for one image in MACs, or infinity if the model does not take that shape.

        Budgets use this in place of time, so that `check` and `run` decide alike.
        """
        if shape not in self._costs:
            macs = [_MACS_PER_PIXEL * math.prod(shape[1:])]

            def count_macs(layer: Any, _inputs: Any, output: Any) -> None:
                macs.append(get_main_output(output).numel() // 2 * layer.weight[0].numel())

            with ExitStack() as hooks:
                for module in self._model.modules():
                    if isinstance(module, nn.Conv2d | nn.Linear):
                        hooks.enter_context(module.register_forward_hook(count_macs))
                try:
                    is_accepted = self._measure_fixed_sizes(shape) == self._fixed_sizes
                except ForwardError:
                    is_accepted = False
            self._costs[shape] = sum(macs) if is_accepted else math.inf
        return self._costs[shape]

    def _run_with_moments(
        self, images: NDArray[np.float32], records_moments: bool
    ) -> tuple[Any, dict[nn.BatchNorm2d, Tensor]]:
        moments = {}

        def record_moments(norm: Any, inputs: Any) -> None:
            if inputs and len(inputs[0]) == len(images):
                maps = inputs[0][:, :_CHANNELS_PER_NORM]
                moments[norm] = torch.stack([maps.mean((2, 3)), maps.square().mean((2, 3))], 1)

        with ExitStack() as hooks:
            if records_moments:
                for norm in self._norms:
                    hooks.enter_context(norm.register_forward_pre_hook(record_moments))
            return self.run(images), moments
