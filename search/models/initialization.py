"""The start modes: one strategy for each value of `train.start`, which gives a new student its weights."""

import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from layers.error_context import error_key
from layers.errors import InputError
from layers.families import BLOCK_SIZES, FAMILIES
from layers.fitting.effort import QUICK, FitEffort
from layers.ir.export_directory import get_export_file
from search.config.loader import Study
from search.config.model_factory import build_model, needs_pretrained_weights
from search.config.study import StudyConfig
from search.config.user_code import UserProject
from search.models.checkpoints import read_checkpoint
from spaces.analysis.head import find_head, resize_head
from spaces.definition.plan import PLAN_FILE, Plan
from spaces.transforms.fitting import LayerFitter
from spaces.transforms.initialization import (
    copy_dictionaries,
    freeze_dictionaries,
    initialize_from_scratch,
    replace_classifier,
)
from spaces.transforms.serialization import WEIGHTS_FILE, load_student

_SOURCE_FILES = (PLAN_FILE, WEIGHTS_FILE)


@dataclass(frozen=True)
class StudentInitializer(ABC):
    uses_fits: ClassVar[bool] = False
    """Whether students are fitted to the original, so that tables and a fit's divergence can judge a plan."""
    adapts_export: ClassVar[bool] = False
    """Whether a trained export learns new classes, with `train.old_rate` for all but its head."""

    config: StudyConfig
    project: UserProject
    shape: tuple[int, ...]  # of one input
    output_count: int
    source: Path | None  # the export that `train.source` names

    @staticmethod
    @abstractmethod
    def trains_original_as_trial(config: StudyConfig) -> bool:
        """Return whether the original is trained as a trial is, and so is the dense model of the first rung."""

    @abstractmethod
    def create_student(self, plan: Plan, fitter: LayerFitter | None = None, effort: FitEffort = QUICK) -> nn.Module:
        """Return the plan's network, ready to train. Only a mode that `uses_fits` needs `fitter`."""

    @abstractmethod
    def freeze_transferred(self, student: nn.Module, plan: Plan) -> None:
        """Freeze the weights that come from the source. A stored checkpoint does not say which those are."""

    def build_architecture(self, arguments: dict[str, Any]) -> nn.Module:
        """Return the untrained model for a plan's `arguments`, with a head for the data."""
        model = build_model(self.config, self.project, plan_arguments=arguments)
        if head := self.project.call(find_head, model, self.shape):
            resize_head(model, head, self.output_count)
        return model


class FittedInitializer(StudentInitializer):
    """Fits each layer to the trained original."""

    uses_fits = True

    @staticmethod
    def trains_original_as_trial(config: StudyConfig) -> bool:
        return False

    def create_student(self, plan: Plan, fitter: LayerFitter | None = None, effort: FitEffort = QUICK) -> nn.Module:
        assert fitter
        return fitter.apply(plan, self.config.seed, effort)

    def freeze_transferred(self, student: nn.Module, plan: Plan) -> None:
        """Freeze nothing, since this mode has no source."""


class ScratchInitializer(StudentInitializer):
    """Draws random weights, and takes the dictionaries of the source if there is one."""

    @staticmethod
    def trains_original_as_trial(config: StudyConfig) -> bool:
        return not config.model.weights and not needs_pretrained_weights(config)

    def create_student(self, plan: Plan, fitter: LayerFitter | None = None, effort: FitEffort = QUICK) -> nn.Module:
        student = initialize_from_scratch(self.build_architecture(plan.arguments), plan, self.shape, self.config.seed)
        self.freeze_transferred(student, plan)
        return student

    def freeze_transferred(self, student: nn.Module, plan: Plan) -> None:
        if self.source and any(FAMILIES[layer.family].IS_TRANSFERABLE for layer in plan.layers.values()):
            copy_dictionaries(student, read_checkpoint(self.source / WEIGHTS_FILE).state)


class FewShotInitializer(StudentInitializer):
    """Loads the source's trained network, and replaces its classifier."""

    adapts_export = True

    @staticmethod
    def trains_original_as_trial(config: StudyConfig) -> bool:
        return True

    def create_student(self, plan: Plan, fitter: LayerFitter | None = None, effort: FitEffort = QUICK) -> nn.Module:
        assert self.source
        student = load_student(self.source, self.build_architecture(plan.arguments))
        block_size = BLOCK_SIZES[plan.precision]
        replace_classifier(student, self._find_head(student), self.output_count, block_size, self.config.seed)
        self.freeze_transferred(student, plan)
        return student

    def freeze_transferred(self, student: nn.Module, plan: Plan) -> None:
        freeze_dictionaries(student, self._find_head(student))

    def _find_head(self, student: nn.Module) -> str:
        if head := find_head(student, self.shape):
            return head
        raise InputError("its outputs do not come from a linear layer, a convolution or lookups.")


INITIALIZERS: dict[str, type[StudentInitializer]] = {
    "fitted": FittedInitializer,
    "scratch": ScratchInitializer,
    "few-shot": FewShotInitializer,
}


def create_initializer(
    config: StudyConfig, project: UserProject, shape: tuple[int, ...], output_count: int, source: Path | None
) -> StudentInitializer:
    return INITIALIZERS[config.train.start](config, project, shape, output_count, source)


def find_source_export(study: Study) -> Path | None:
    """Return the export that `train.source` names, after checking that its files exist."""
    if not study.settings.train.source:
        return None
    directory = study.project.resolve_path(study.settings.train.source)
    with error_key("train.source"):
        for name in _SOURCE_FILES:
            get_export_file(directory, name)
    return directory


def copy_source_export(source: Path, destination: Path) -> None:
    destination.mkdir()
    for name in _SOURCE_FILES:
        shutil.copyfile(source / name, destination / name)
