"""Prepares a run, once: decodes its images, trains the original if need be, and stores it as trial 0."""

import math
import time
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from layers.errors import InputError
from layers.lowering.onnx_fallback import export_onnx
from layers.lowering.simulation import Simulation, simulate
from search.benchmarking.timing_lock import wait_for_timing_lock
from search.config.model_factory import needs_pretrained_weights
from search.data.materialization import materialize_dataset
from search.data.splits import Split, open_split
from search.execution.resources import select_device
from search.models.initialization import INITIALIZERS, copy_source_export, find_source_export
from search.pipeline.resolution import ResolvedStudy, load_baseline_model
from search.reporting.progress import Progress
from search.storage.records import TrainingSummary
from search.storage.run_directory import BASELINE_FILE, ORIGINAL_ONNX_FILE, SOURCE_DIRECTORY, RunDirectory
from search.system.atomic import atomic_write, write_json
from search.training.artifacts import save_trial
from search.training.batch_norms import ALIGNMENT_IMAGES, align_batch_norms, has_trained_norms
from search.training.context import CALIBRATION_IMAGES, SCORING_BATCH_SIZE, run_module
from search.training.head_fit import fit_head_on_features
from search.training.predictions import write_original_predictions
from search.training.trainer import Trainer, TrainingConfig, TrainingDivergedError
from spaces.definition.plan import Plan

_TEACHER_BATCH_SIZE = 64  # larger than a trial's, since a dense model's optimizer step is slow
_UNTIMED_STEPS = 2  # the first steps build the library's kernels
_HEAD_FIT_FRACTION = 0.25  # at most, of the original's time


def prepare_baseline(
    resolved: ResolvedStudy, directory: RunDirectory, progress: Progress, teacher_seconds: float = math.inf
) -> None:
    """Decode the images and store the original, which trains for at most `teacher_seconds`.

    For a prepared run, it only verifies that the images are unchanged.
    """
    if directory.original.exists():
        _materialize_images(resolved, directory, progress)
        return
    for note in resolved.notes:
        progress.print_note(note)
    progress.set_status(f"Loading {resolved.study.settings.model.name}")
    with resolved.study.locate_errors():
        model = load_baseline_model(resolved)
    _materialize_images(resolved, directory, progress)
    write_json(directory.data / BASELINE_FILE, resolved.baseline.model_dump(mode="json", exclude_unset=True))
    train = open_split(directory.data, "train")
    image_count = 0 if resolved.is_trained else _train_original(resolved, model, train, progress, teacher_seconds)
    progress.set_status("Preparing the original model")
    if resolved.baseline.scores_agreement:
        _store_predictions(resolved, model.to(select_device(resolved.study.settings.budget)), directory, progress)
    _store_original(resolved, model.cpu(), train, image_count, directory, progress)


def _materialize_images(resolved: ResolvedStudy, directory: RunDirectory, progress: Progress) -> None:
    def report_progress(fraction: float) -> None:
        wait_for_timing_lock()
        progress.report_required_stage(f"Decoding the images: {fraction:.0%}")

    with resolved.study.locate_errors():
        materialize_dataset(
            resolved.source, resolved.inputs, directory.data, directory.original.exists(), report_progress
        )


def _train_original(resolved: ResolvedStudy, model: nn.Module, train: Split, progress: Progress, timeout: float) -> int:
    """Train the model on the data, and return how many images count as a trial's training."""
    config = resolved.study.settings
    if is_trial := INITIALIZERS[config.train.start].trains_original_as_trial(config):
        training = TrainingConfig.from_config(
            config.train, config.train.rung_images[0], config.train.default_hyperparameters
        )
    else:
        batch_size = config.train.batch if "train.batch" in resolved.study.stated_keys else _TEACHER_BATCH_SIZE
        training = TrainingConfig(config.teacher.images, config.teacher.learning_rate, batch_size, optimizer="muon")
    torch.manual_seed(config.seed)  # for dropout
    end_time = time.monotonic() + timeout
    model.to(select_device(config.budget))
    if not is_trial:  # a trial's training must equal that of the plans
        _fit_pretrained_head(resolved, model, train, progress, _HEAD_FIT_FRACTION * timeout)
    trainer = Trainer(model, train, resolved.task, training, config.seed)
    start_time = time.monotonic()
    try:
        for step in trainer.run_steps():
            wait_for_timing_lock()
            progress.report_required_stage(f"Training the original model: {step / trainer.total_steps:.0%}")
            now = time.monotonic()
            if step <= _UNTIMED_STEPS:
                start_time = now
            elif not is_trial:
                # A shorter schedule still decays its learning rate, which an interrupted one would not.
                affordable_steps = (end_time - now) * (step - _UNTIMED_STEPS) / (now - start_time)
                trainer.total_steps = int(min(training.step_count, step + max(0, affordable_steps)))
    except TrainingDivergedError as error:
        raise InputError(f"{error}.", key=f"{'train' if is_trial else 'teacher'}.learning_rate") from None
    if trainer.step < training.step_count:
        progress.print_note(
            f"The original has had its share of the time, and trained on {trainer.step * training.batch_size:,} of "
            f"{training.image_count:,} images"
        )
    return training.image_count if is_trial else 0


def _fit_pretrained_head(
    resolved: ResolvedStudy, model: nn.Module, train: Split, progress: Progress, timeout: float
) -> None:
    """Fit the head to the features of a pretrained body, and make the training that follows start from that fit."""
    config = resolved.study.settings
    # Only the statistics show that the user's code has loaded weights itself.
    has_weights = config.model.weights or needs_pretrained_weights(config) or has_trained_norms(model)
    if not resolved.head or not has_weights:
        return

    def report_progress() -> None:
        wait_for_timing_lock()
        progress.report_required_stage("Fitting the original model's head")

    report_progress()
    if fit_head_on_features(
        model, resolved.head, train, resolved.task, config.teacher.images, config.seed, timeout, report_progress
    ):
        align_batch_norms(model, train.read_images(slice(ALIGNMENT_IMAGES)))


def _store_predictions(resolved: ResolvedStudy, model: nn.Module, directory: RunDirectory, progress: Progress) -> None:
    def run_original(images: NDArray[Any]) -> Any:
        wait_for_timing_lock()
        progress.report_required_stage("Recording the original's predictions")
        return run_module(model, images)

    for name in ("validation", "test"):
        with resolved.study.locate_errors():
            write_original_predictions(
                resolved.task, run_original, open_split(directory.data, name), SCORING_BATCH_SIZE
            )


def _store_original(
    resolved: ResolvedStudy,
    model: nn.Module,
    train: Split,
    image_count: int,
    directory: RunDirectory,
    progress: Progress,
) -> None:
    images = train.read_images(slice(CALIBRATION_IMAGES))
    with atomic_write(directory.original) as staging, resolved.study.locate_errors():
        simulation = simulate(model, images)
        for note in describe_tracing_failure(simulation):
            progress.print_note(note)
        save_trial(
            staging, Plan(), model, simulation.build_graph(), images, TrainingSummary(image_count), resolved.head
        )
        # Through torch's exporter, so that the baseline owes nothing to our own lowering.
        (staging / ORIGINAL_ONNX_FILE).write_bytes(export_onnx(model, images).SerializeToString())
        if export := find_source_export(resolved.study):
            copy_source_export(export, staging / SOURCE_DIRECTORY)


def describe_tracing_failure(simulation: Simulation) -> list[str]:
    """Return a note if the model could not be traced, and otherwise none."""
    if reason := simulation.lowered.tracing_error:
        return [f"torch.fx cannot follow the model ({reason}), so it is timed through ONNX, where zeros save nothing"]
    return []
