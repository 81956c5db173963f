"""What all trials of a run share. A worker keeps it from one trial to the next."""

import copy
import math
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from layers.fitting.effort import QUICK
from layers.ir.output_structure import map_leaves
from layers.lowering.precision import disable_reduced_precision
from layers.modules.state import eval_mode, get_device
from search.config.model_factory import build_model
from search.config.user_code import UserProject
from search.data.splits import open_split
from search.models.initialization import create_initializer
from search.storage.run_directory import SOURCE_DIRECTORY, RunDirectory
from search.training.scoring import compute_score
from search.training.task import Task
from search.training.teacher_cache import TeacherCache
from spaces.analysis.head import count_outputs
from spaces.definition.resolution import ImageSize
from spaces.transforms.fitting import LayerFitter
from spaces.transforms.resizing import create_resized_fitter
from spaces.transforms.serialization import load_student, read_head_name

CALIBRATION_IMAGES = 64
SCORING_BATCH_SIZE = 8
_MAX_FIT_VALUES = 24_000_000  # in all the images that fits use


def count_fit_images(shape: tuple[int, ...]) -> int:
    """Return how many training images of that shape the fits use."""
    return min(QUICK.max_patches // 4, max(16, _MAX_FIT_VALUES // math.prod(shape)))


def run_module(model: nn.Module, images: NDArray[Any]) -> Any:
    """Run a torch module as an engine is run: in fp32, from an array to arrays."""
    device = get_device(model)
    with eval_mode(model), disable_reduced_precision(device):
        return map_leaves(lambda output: output.cpu().numpy(), model(torch.tensor(images, device=device)))


class TrialContext:
    def __init__(
        self, directory: RunDirectory, project: UserProject, fits: Path | None = None, device: Any = "cpu"
    ) -> None:
        """`fits` is a directory of layer fits that processes share."""
        self.directory = directory
        self.fits = fits
        self.config = directory.read_config()
        self.train = open_split(directory.data, "train")
        self.validation = open_split(directory.data, "validation")
        self.task = Task.from_baseline(self.config, project, directory.read_baseline_config())
        self.head = read_head_name(directory.original)
        self.shape = self.train.inputs.shape
        original = load_student(directory.original, build_model(self.config, project)).to(device)
        self.teacher = TeacherCache(original, self.train, directory.original)
        fit_images = self.train.read_images(slice(count_fit_images(self.shape)))
        self.fitter = LayerFitter(original, fit_images.to(device), fits)
        self.calibration_images = self.fitter.images[:CALIBRATION_IMAGES]
        self.device = self.calibration_images.device
        source = directory.original / SOURCE_DIRECTORY if self.config.train.source else None
        output_count = count_outputs(original, self.shape)
        self.initializer = create_initializer(self.config, project, self.shape, output_count, source)
        self.student_size: ImageSize | None = None
        self._full_size_context: TrialContext | None = None  # set in a context from `with_student_size`

    def with_student_size(self, size: ImageSize | None) -> "TrialContext":
        """Return the context whose `fitter`, `calibration_images` and `validation` have a plan's resolution.

        `train`, `teacher` and `shape` keep the original's.
        """
        if size == self.student_size:
            return self
        full_size_context = self._full_size_context or self
        if size is None:
            return full_size_context
        context = copy.copy(full_size_context)
        context._full_size_context = full_size_context
        context.student_size = size
        context.fitter = create_resized_fitter(full_size_context.fitter, size)
        context.calibration_images = context.fitter.images[:CALIBRATION_IMAGES]
        context.validation = full_size_context.validation.with_input_size(size)
        return context

    @cached_property
    def original_metric(self) -> float | None:
        """The user's metric for the original on the validation split, if the study has one."""
        if not self.task.user_metric:
            return None
        if self._full_size_context:
            return self._full_size_context.original_metric
        run_original = partial(run_module, self.fitter.model)
        return compute_score(self.task, run_original, self.validation, SCORING_BATCH_SIZE, 1).metric
