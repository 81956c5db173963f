"""Compares training recipes at equal CPU seconds, on a short descent of a prepared run's original.

    python -m benchmarks.recipe RUN features=0 features=5,learning_rate=0.03 optimiser=muon

Each argument overrides keys of the study's `train` section. Time is modelled by MACs, so that every recipe prunes to
the same cost. The figures are on the validation images, in fp32.
"""

import time
from pathlib import Path
from typing import Annotated

import torch
import typer
import yaml
from torch import nn

from layers.families import BLOCK_SIZES
from layers.fitting.mixed_precision import run_inference
from layers.modules.state import copy_model
from search.config.study import TrainSection
from search.storage.records import LayerPruning, PruningSpec
from search.storage.run_directory import RunDirectory
from search.storage.trusted_projects import load_trusted_project
from search.system.memory import reduce_gc_frequency
from search.training.batch_norms import align_batch_norms
from search.training.context import TrialContext
from search.training.trainer import Trainer, TrainingConfig
from spaces.definition.learned_sparsity import compute_start_sparsity
from spaces.definition.plan import read_plan

_UNTIMED_STEPS = 2
_MAX_SPARSITY = 0.995


def fit_start(context: TrialContext) -> tuple[nn.Module, PruningSpec]:
    """Return a descent's first student, and a pruning of the largest size."""
    layers = {}
    pruning = {}
    for name, info in context.fitter.layer_infos.items():
        if info.size and not info.get_unsupported_reason():
            sparsity = compute_start_sparsity(info.conv.weight.numel())
            layers[name] = {"family": "lcnn", "dictionary": "100%", "sparsity": sparsity}
            pruning[name] = LayerPruning(name, 0, _MAX_SPARSITY, info.size[0] * info.size[1], 0)
    student = context.fitter.apply(read_plan({"precision": "int8", "layers": layers}))
    align_batch_norms(student, context.calibration_images)
    return student, PruningSpec(pruning, saved_cost=1e30)


def train_for_seconds(trainer: Trainer, seconds: float) -> int:
    """Fit the trainer's schedule into that much CPU time, and return its images."""
    for step in trainer.run_steps():
        if step <= _UNTIMED_STEPS:
            start_time = time.process_time()
        elif step < 0.8 * trainer.total_steps:
            trainer.total_steps = max(step, int(seconds * (step - _UNTIMED_STEPS) / (time.process_time() - start_time)))
    return trainer.step * trainer.config.batch_size


def main(
    run: Path,
    recipes: list[str],
    steps: Annotated[int, typer.Option(help="Of the descent.")] = 2,
    seconds: Annotated[float, typer.Option(help="Of each step, on one thread.")] = 20,
) -> None:
    torch.set_num_threads(1)
    reduce_gc_frequency()
    directory = RunDirectory(run)
    context = TrialContext(directory, load_trusted_project(directory.read_record(), run))
    images = context.validation.read_images(slice(1000))
    labels = torch.from_numpy(context.validation.labels[: len(images)])
    expected = run_inference(context.fitter.model, images)
    print(f"original: {100 * (expected.argmax(1) == labels).float().mean():.1f}%")
    start, pruning = fit_start(context)
    for recipe in recipes:
        overrides = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in recipe.split(","))}
        train = TrainSection.model_validate(overrides)
        student = copy_model(start)
        image_count = 0
        for step in range(steps):
            config = TrainingConfig.from_config(train, 40 * train.batch, train.default_hyperparameters)
            arguments = (context.train, context.task, config, step, context.teacher, BLOCK_SIZES["int8"])
            image_count += train_for_seconds(Trainer(student, *arguments, False, pruning), seconds)
        outputs = run_inference(student, images)
        accuracy = 100 * (outputs.argmax(1) == labels).float().mean()
        divergence = context.task.compute_divergence(expected, outputs)
        print(f"{recipe}: {accuracy:.1f}%, divergence {divergence:.3f}, {image_count:,} images", flush=True)


if __name__ == "__main__":
    typer.run(main)
