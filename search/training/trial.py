"""One trial: from its specification to a trained model on disk. It imports neither Ray nor Optuna."""

import copy
import functools
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from layers.families import BLOCK_SIZES
from layers.fitting.effort import QUICK, THOROUGH
from layers.fitting.mixed_precision import sample_outputs
from layers.ir.graph import Graph
from layers.ir.serialization import read_graph
from layers.lowering.simulation import simulate
from search.config.user_code import UserProject, find_user_line
from search.storage.records import (
    InfrastructureFailure,
    TrainingSummary,
    TrialFailed,
    TrialOutcome,
    TrialPruned,
    TrialSpec,
    TrialTrained,
)
from search.storage.run_directory import RunDirectory
from search.system.atomic import atomic_write
from search.system.failures import describe_error, is_trial_error
from search.system.logs import log_to_file
from search.system.memory import release_memory
from search.training.artifacts import read_training_result, save_trial
from search.training.batch_norms import ALIGNMENT_IMAGES, align_batch_norms
from search.training.context import TrialContext
from search.training.learning_rate import compute_rate_factor
from search.training.quantization import QAT_FRACTION, QatModel, prepare_qat_model, score_graph
from search.training.regression_guard import RegressionGuard
from search.training.trainer import Trainer, TrainingConfig
from spaces.analysis.head import find_head
from spaces.definition.plan import Plan, read_plan
from spaces.transforms.dense_form import convert_to_dense
from spaces.transforms.fitting import LayerFitter
from spaces.transforms.replacement import find_family_layers
from spaces.transforms.serialization import load_student

_DIVERGENCE_IMAGES = 128
_RATE_PROBE_IMAGES = 48
_MIN_THOROUGH_FIT_IMAGES = 12_800  # of training, beside which the slower fit costs little


class TrialPrunedError(Exception):
    """The fitted network is too far from the original to be worth training."""

    def __init__(self, divergence: float) -> None:
        super().__init__(divergence)
        self.divergence = divergence


class TrialRunner:
    def __init__(
        self, directory: RunDirectory, project: UserProject, fits: Path | None = None, device: Any = "cpu"
    ) -> None:
        self.context = TrialContext(directory, project, fits, device)

    def run(self, spec: TrialSpec, node: str = "") -> None:
        """Train the trial and write its directory. `node` is this machine's name in a cluster."""
        student, graph, summary = self.build_and_train(spec)
        spec = spec.record_sparsities(summary.sparsity)
        context = self.context
        summary = replace(summary, trained_on=f"{node} {context.device.type}".strip())
        head = find_head(student, context.shape) if "arguments" in spec.plan else context.head
        with atomic_write(context.directory.get_trial_path(spec.number)) as path:
            save_trial(
                path, read_plan(spec.plan), student, graph, context.calibration_images, summary, head, context.shape
            )

    def build_and_train(self, spec: TrialSpec) -> tuple[nn.Module, Graph, TrainingSummary]:
        """Initialize the student, or load its parent's checkpoint, and train it."""
        plan = read_plan(spec.plan)
        context = self.context = self.context.with_student_size(plan.resolution)
        torch.manual_seed(context.config.seed)
        divergence = None
        parent_sparsity = {}
        if spec.is_fitted:
            student = self._create_student(spec, plan)
            if context.initializer.uses_fits and not plan.needs_training:
                divergence = self._measure_divergence(student)
                if spec.max_divergence is not None and divergence > spec.max_divergence:
                    raise TrialPrunedError(divergence)
        else:
            student = self._load_parent(spec, plan)
            parent_sparsity = read_training_result(self._get_parent_path(spec)).sparsity
        fitted = self._measure_sparsity(student)
        fitted |= {name: values["fitted"] for name, values in parent_sparsity.items()}
        guard = self._create_guard(student, spec, plan)
        graph, summary = self.train_student(student, spec)
        if guard and (start_graph := guard.restore_if_worse(graph)):
            graph = start_graph
            summary = replace(summary, trained_with_rounding=self._has_parent_rounding(spec), was_restored=True)
        trained = self._measure_sparsity(student)
        sparsity = {name: {"fitted": fitted[name], "trained": trained[name]} for name in fitted}
        return student, graph, replace(summary, stitched_divergence=divergence, sparsity=sparsity)

    def train_student(self, student: nn.Module, spec: TrialSpec) -> tuple[Graph, TrainingSummary]:
        """Distill the original into the student. A spec with no images only quantizes it."""
        context = self.context
        precision = spec.plan["precision"]
        start_time = time.monotonic()
        qat_image_count = QAT_FRACTION * context.config.train.images
        image_count = spec.image_count or math.ceil(qat_image_count)
        config = TrainingConfig.from_config(context.config.train, image_count, spec.hyperparameters)
        if spec.source == "dense":  # matching the original's maps would keep it from improving on the original
            config = replace(config, feature_weight=0)
        if context.config.train.adaptive_rate:
            config = replace(config, learning_rate=config.learning_rate * self._get_rate_factor(student, spec, config))
        if context.initializer.uses_fits and spec.image_count and not spec.parent_image_count:
            align_batch_norms(student, context.fitter.images[:ALIGNMENT_IMAGES])
        trainer = Trainer(
            student,
            context.train,
            context.task,
            config,
            seed=context.config.seed + spec.parent_image_count,
            teacher=context.teacher,
            block_size=BLOCK_SIZES[precision],
            anneal_sparsity=spec.is_fitted,
            pruning=spec.pruning,
            student_size=context.student_size,
        )
        trainer.train(until=1 - qat_image_count / image_count)
        estimated_seconds = (time.monotonic() - start_time) * config.step_count / max(1, trainer.step)
        # A plan that has done without simulated rounding so far is not checked again.
        may_need_qat = spec.is_fitted or not spec.image_count or self._has_parent_rounding(spec)
        qat_model = prepare_qat_model(context, student) if precision == "int8" and may_need_qat else None
        if spec.image_count:
            trainer.train(qat_model=qat_model.simulation if qat_model else None)
        elif qat_model and not self._try_qat(trainer, qat_model):
            qat_model = None
            trainer.step = 0
        summary = TrainingSummary(
            train_images=spec.parent_image_count + trainer.step * config.batch_size,
            train_seconds=estimated_seconds if spec.image_count else 0,
            trained_with_rounding=qat_model is not None,
        )
        simulation = qat_model.simulation if qat_model else simulate(student, context.calibration_images, precision)
        return simulation.build_graph(), summary

    def _get_rate_factor(self, student: nn.Module, spec: TrialSpec, config: TrainingConfig) -> float:
        if spec.is_fitted and read_plan(spec.plan).needs_training:  # what gates and λ will remove is not known yet
            return 1
        pruned_fraction = spec.pruning.saved_cost / spec.pruning.sum_block_costs(spec.plan) if spec.pruning else 0
        divergence = 0 if spec.source == "dense" else self._measure_divergence(student, _RATE_PROBE_IMAGES)
        return compute_rate_factor(config.step_count, divergence, pruned_fraction)

    def _try_qat(self, trainer: Trainer, qat_model: QatModel) -> bool:
        """Train with rounding, and return whether that helped. If it did not, restore the weights.

        A model that has finished its training can lose more to a few further steps than to the rounding.
        """
        state = copy.deepcopy(trainer.model.state_dict())
        trainer.train(qat_model=qat_model.simulation)
        if score_graph(self.context, qat_model.simulation.build_graph()) > qat_model.calibrated_accuracy:
            return True
        trainer.model.load_state_dict(state)
        return False

    def _create_student(self, spec: TrialSpec, plan: Plan) -> nn.Module:
        """Initialize a new plan from the original, or fit it to its parent."""
        context = self.context
        fitter = context.fitter
        if spec.parent is not None:
            fitter = LayerFitter(convert_to_dense(self._load_parent(spec, plan)), fitter.images)
        effort = THOROUGH if spec.image_count >= _MIN_THOROUGH_FIT_IMAGES else QUICK
        return context.initializer.create_student(plan, fitter, effort).to(context.device)

    def _load_parent(self, spec: TrialSpec, plan: Plan) -> nn.Module:
        initializer = self.context.initializer
        student = load_student(self._get_parent_path(spec), initializer.build_architecture(plan.arguments))
        student.to(self.context.device)
        initializer.freeze_transferred(student, plan)
        return student

    def _get_parent_path(self, spec: TrialSpec) -> Path:
        assert spec.parent is not None
        return self.context.directory.get_trial_path(spec.parent)

    def _has_parent_rounding(self, spec: TrialSpec) -> bool:
        return not spec.is_fitted and read_training_result(self._get_parent_path(spec)).trained_with_rounding

    def _create_guard(self, student: nn.Module, spec: TrialSpec, plan: Plan) -> RegressionGuard | None:
        """Return None where the start is no alternative to the result: it is random, or training makes it faster."""
        context = self.context
        if not spec.image_count or (spec.pruning and spec.pruning.saved_cost):
            return None
        if not spec.is_fitted:
            load_graph = functools.partial(read_graph, self._get_parent_path(spec))
            return RegressionGuard(context, student, load_graph, spec.parent_accuracy)
        if plan.needs_training or not context.initializer.uses_fits:
            return None

        def build_graph() -> Graph:
            return simulate(student, context.calibration_images, plan.precision).build_graph()

        return RegressionGuard(context, student, build_graph, accuracy=None)

    def _measure_divergence(self, student: nn.Module, image_count: int = _DIVERGENCE_IMAGES) -> float:
        images = self.context.fitter.images
        teacher_outputs = self.context.teacher.sample_outputs(np.arange(len(images))[-image_count:])
        outputs = sample_outputs(student, images[-image_count:].cpu())
        return self.context.task.compute_divergence(teacher_outputs, outputs)

    def _measure_sparsity(self, student: nn.Module) -> dict[str, float]:
        layers = find_family_layers(student)
        if layers:
            sample_outputs(student, self.context.calibration_images)  # gates report their last batch
        return {name: round(layer.get_sparsity(), 5) for name, layer in layers.items()}


_get_cached_runner = functools.lru_cache(1)(TrialRunner)


def run_trial(
    directory: RunDirectory, project: UserProject, fits: Path | None, spec: TrialSpec, device: str, node: str = ""
) -> TrialOutcome:
    """Run a trial in a worker, which keeps its runner for the next one."""
    with log_to_file(directory.log_file):
        return capture_outcome(lambda: _get_cached_runner(directory, project, fits, device).run(spec, node))


def capture_outcome(train: Callable[[], None]) -> TrialOutcome:
    """Call `train`, and return any error as an outcome, so that the worker stays alive."""
    try:
        train()
    except TrialPrunedError as error:
        return TrialPruned(error.divergence)
    except (Exception, SystemExit) as error:
        cause = describe_error(error)
        if line := find_user_line(traceback.walk_tb(error.__traceback__)):
            cause = f"{cause}, at {line}"
        if is_trial_error(error):
            return TrialFailed(cause, traceback.format_exc())
        return InfrastructureFailure(cause)
    finally:
        release_memory()
    return TrialTrained()
