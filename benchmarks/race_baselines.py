"""The methods that a competent user would try without ConvSearch's search. Both start from a prepared run directory.

Each writes its trials in our format, so that the same code can time and score all methods.
"""

import json
import os
import time
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import optuna
import torch
import torch.nn.functional as F
import torch_pruning
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from torch import nn

from layers.families import DENSE
from layers.fitting.mixed_precision import run_inference
from search.algorithms.optuna_sampler import suggest_value
from search.benchmarking.target import LocalTarget
from search.config.user_code import UserProject
from search.execution.local import start_local_ray
from search.execution.ray_tune import QUIET_TUNE_ENVIRONMENT
from search.storage.records import TrialSpec
from search.storage.run_directory import RunDirectory
from search.system.atomic import atomic_write
from search.system.processes import count_cores
from search.training.artifacts import save_trial
from search.training.context import TrialContext
from search.training.trainer import Trainer, TrainingConfig
from search.training.trial import TrialRunner
from spaces.definition.plan import Plan
from spaces.definition.space import Space

STOCK_IMAGES = 6400
MEASUREMENT_FILE = "ended.json"  # in the directory of each stock trial that has completed
PRUNING_RATIOS = (0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75)  # of trials 1, 2 and so on; the first is only quantized


def _run_tune(trainable: Any, **options: Any) -> None:
    repository_root = str(Path(__file__).parents[1])  # workers import this module from there
    with (
        patch.dict(os.environ, QUIET_TUNE_ENVIRONMENT, PYTHONPATH=repository_root),
        start_local_ray(num_cpus=count_cores()) as storage_path,
    ):
        tune.run(
            trainable,
            resources_per_trial={"cpu": 1},
            reuse_actors=True,
            verbose=0,
            storage_path=storage_path,
            **options,
        )


@lru_cache(1)
def _get_worker_state(run_path: Path) -> tuple[TrialRunner, LocalTarget]:
    torch.set_num_threads(1)
    directory = RunDirectory(run_path)
    return TrialRunner(directory, UserProject()), LocalTarget(directory, UserProject())


def _run_stock_trial(config: dict[str, Any]) -> dict[str, Any]:
    runner, target = _get_worker_state(config["run"])
    hyperparameters = runner.context.config.train.default_hyperparameters
    spec = TrialSpec("sampler", json.loads(config["plan"]), hyperparameters, STOCK_IMAGES, number=config["number"])
    runner.run(spec)
    measurement = target.measure_trial(spec.number)
    path = runner.context.directory.get_trial_path(spec.number) / MEASUREMENT_FILE
    path.write_text(json.dumps(measurement.to_stored()))
    return {"accuracy": measurement.validation.accuracy, "speedup": measurement.latency.speedup}


@dataclass(frozen=True)
class _StockSearchSpace:
    """A define-by-run search space for OptunaSearch."""

    space: Space
    run_path: Path

    def __call__(self, trial: optuna.Trial) -> dict[str, Any]:
        plan = self.space.build_plan(partial(suggest_value, trial))
        return {"plan": json.dumps(plan.as_dict()), "run": self.run_path, "number": trial.number + 1}


def run_stock_tune(directory: RunDirectory, space: Space, budget_seconds: float, seed: int) -> None:
    """Run Ray Tune's OptunaSearch with multi-objective TPE, on our space, layers and trial function."""
    start_time = time.monotonic()
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=8)
    dense_int8: dict[str, Any] = {"precision": "int8"}  # the first point that any user would try
    for group in space.groups:
        dense_int8[f"{group.name}.family"] = DENSE
        if group.width:
            dense_int8[f"{group.name}.width"] = group.width.get_quantile(1)
    search_space = _StockSearchSpace(space, directory.path)
    _run_tune(
        _run_stock_trial,
        search_alg=OptunaSearch(search_space, ["accuracy", "speedup"], ["max", "max"], [dense_int8], sampler),
        time_budget_s=budget_seconds - (time.monotonic() - start_time),
        num_samples=-1,
        max_concurrent_trials=count_cores(),
        raise_on_failed_trial=False,
    )


def _prune_model(context: TrialContext, ratio: float, use_taylor: bool) -> nn.Module:
    model = context.fitter.apply(Plan())
    if use_taylor:
        images = context.fitter.images[:256]
        F.cross_entropy(model(images), torch.from_numpy(context.train.labels[: len(images)])).backward()
        importance = torch_pruning.importance.GroupTaylorImportance()
    else:
        importance = torch_pruning.importance.GroupMagnitudeImportance()
    linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    pruner = torch_pruning.pruner.BasePruner(
        model,
        context.calibration_images[:1],
        importance,
        pruning_ratio=ratio,
        ignored_layers=linear_layers[-1:],
        round_to=8 if ratio else None,
    )
    pruner.step()
    model.zero_grad()
    return model


def _probe_pruning(context: TrialContext, ratio: float, use_taylor: bool, image_count: int) -> tuple[float, float]:
    """Prune and briefly distill a model. Return its validation accuracy, and the training seconds per image."""
    model = _prune_model(context, ratio, use_taylor)
    start_time = time.monotonic()
    train = context.config.train
    config = TrainingConfig.from_config(train, image_count, train.default_hyperparameters)
    Trainer(model, context.train, context.task, config, 0, context.teacher).train()
    seconds_per_image = (time.monotonic() - start_time) / image_count
    predictions = run_inference(model, context.validation.read_images(slice(1000))).argmax(1).numpy()
    return float((predictions == context.validation.labels[:1000]).mean()), seconds_per_image


def _run_pruning_trial(config: dict[str, Any]) -> dict[str, Any]:
    runner, _ = _get_worker_state(config["run"])
    context = runner.context
    ratio = config["ratio"]
    model = _prune_model(context, ratio, config["taylor"])
    plan = Plan("int8")
    image_count = config["images"] if ratio else 0
    spec = TrialSpec("sampler", plan.as_dict(), context.config.train.default_hyperparameters, image_count)
    graph, summary = runner.train_student(model, spec)
    with atomic_write(context.directory.get_trial_path(1 + PRUNING_RATIOS.index(ratio))) as path:
        save_trial(path, plan, model, graph, context.calibration_images, summary, None)
    return asdict(summary)


def run_pruning(directory: RunDirectory, budget_seconds: float) -> None:
    """Run Torch-Pruning at each ratio, with the better of two criteria and as much equal training as time allows."""
    start_time = time.monotonic()
    context = TrialContext(directory, UserProject())
    magnitude_accuracy, _ = _probe_pruning(context, 0.5, False, 3200)
    taylor_accuracy, _ = _probe_pruning(context, 0.5, True, 3200)
    use_taylor = taylor_accuracy > magnitude_accuracy
    core_count = count_cores()
    torch.set_num_threads(1)
    seconds_per_image = [_probe_pruning(context, ratio, False, 384)[1] for ratio in PRUNING_RATIOS[1:]]
    torch.set_num_threads(core_count)
    # Ray's start, and each trial's pruning, calibration and saving.
    overhead_seconds = 20 + 10 * len(PRUNING_RATIOS) / core_count
    training_seconds = budget_seconds - (time.monotonic() - start_time) - overhead_seconds
    image_count = max(3200, int(training_seconds / max(sum(seconds_per_image) / core_count, seconds_per_image[0])))
    ratios = tune.grid_search(list(PRUNING_RATIOS))
    _run_tune(
        _run_pruning_trial, config={"run": directory.path, "taylor": use_taylor, "images": image_count, "ratio": ratios}
    )
    criterion = "Taylor" if use_taylor else "magnitude"
    print(f"  pruned by {criterion}, {image_count:,} images each, {time.monotonic() - start_time:.0f} s")
