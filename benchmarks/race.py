"""Compares the search with stock Ray Tune with Optuna, and with Torch-Pruning with int8, under time budgets.

    python -m benchmarks.race CIFAR_DIRECTORY [EXPERIMENT ...] [--pets PETS_DIRECTORY] [--out runs/race]

Each directory holds train/CLASS/*.jpg and test/CLASS/*.jpg. An experiment is named TASK/METHOD/SEED, such as
cifar/ours/0, and the name may be a glob pattern. All experiments of a task share one teacher, whose preparation is not
counted. Completed experiments are not run again.
"""

import json
import math
import os
import shutil
import statistics
import time
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
import yaml

import search
from benchmarks import race_baselines
from benchmarks.race_report import Result, filter_nondominated, write_report
from layers.backends.registry import NATIVE_ENGINE, list_installed_engines
from layers.families import FAMILIES
from search.benchmarking.target import LocalTarget
from search.config.loader import Study, read_study
from search.data.splits import open_split
from search.pipeline.budgeting import estimate_costs, fit_to_budget
from search.pipeline.preparation import prepare_baseline
from search.pipeline.resolution import ResolvedStudy, resolve_study
from search.reporting.progress import Progress
from search.storage.records import dump_record
from search.storage.run_directory import BASELINE_TRIAL, RunDirectory
from search.system.atomic import write_json
from search.system.deadline import Deadline
from search.training.scoring import compute_score

BUDGET_SECONDS_BY_METHOD = {"stock": 720, "ours-short": 180}
# For the other methods, which are compared with one another.
BUDGET_SECONDS_BY_TASK = {"cifar": 300, "fashion": 180, "pets": 1800}
TASKS: dict[str, dict[str, Any]] = {
    "cifar": {
        "model": {"name": "timm/resnet18.a1_in1k"},
        "data": {"name": "cifar10", "size": 64},
        "teacher": {"images": 20_000},
    },
    "pets": {
        "model": {"name": "timm/resnet18.a1_in1k"},
        "data": {"name": "pets", "size": 160},
        "teacher": {"images": 3200, "learning_rate": 0.005},
        "goal": {"constraints": {"drop": {"max": 2}}},
    },
    "fashion": {
        "model": {"name": "cifar/preact-resnet20"},
        "data": {"name": "fashion-sample", "size": 28},
        "teacher": {"images": 80_000, "learning_rate": 0.1},
    },
}
EXPERIMENTS = [
    *(f"{task}/{method}/0" for task in ("cifar", "fashion") for method in ("pruning", "ours-short", "stock")),
    *(f"cifar/{method}/0" for method in ("ours", "no-families", "no-width")),
    *(f"pets/{method}/0" for method in ("ours", "no-families", "pruning")),
    *(f"cifar/{method}/{seed}" for seed in (1, 2) for method in ("ours-short", "stock")),
]
_ABLATED_RULE_KEYS = {"no-families": tuple(FAMILIES), "no-width": ("width",)}


@dataclass(frozen=True)
class Candidate:
    """A trial that a method submits for evaluation."""

    trial: int
    engines: list[str]  # that it may run on
    reference_trial: int | None  # the best dense trial


def write_study(name: str, output_directory: Path) -> Study:
    """Write and return an experiment's study: its task with the derived space, without any ablated keys."""
    task, method, seed = name.split("/")
    path = output_directory / f"{name.replace('/', '-')}.yaml"
    config = TASKS[task] | {"seed": int(seed), "budget": {"trials": 1000}}
    path.write_text(yaml.safe_dump(config))
    ablated_keys = _ABLATED_RULE_KEYS.get(method, ())
    resolved = resolve_study(read_study(path))
    derived_rules = resolved.study.settings.space or []
    rules = [{key: value for key, value in rule.items() if key not in ablated_keys} for rule in derived_rules]
    config["space"] = rules
    if method not in ("stock", "pruning"):
        config["train"] = {"images": count_first_rung_images(resolved, get_budget_seconds(name))}
    path.write_text(yaml.safe_dump(config))
    return read_study(path)


def get_budget_seconds(name: str) -> float:
    task, method, _ = name.split("/")
    return BUDGET_SECONDS_BY_METHOD.get(method, BUDGET_SECONDS_BY_TASK[task])


def count_first_rung_images(resolved: ResolvedStudy, budget_seconds: float) -> int:
    """Return the `train.images` that a new run would choose. A run that is prepared already does not choose."""
    costs = replace(estimate_costs(resolved), teacher_seconds=0, decoding_seconds=0, startup_seconds=0)
    deadline = Deadline(max(budget_seconds, costs.required_seconds), time.monotonic())
    return fit_to_budget(resolved, costs, deadline).train.images


def prepare_teacher(task: str, output_directory: Path) -> RunDirectory:
    directory = RunDirectory(output_directory / task / "teacher")
    if not directory.original.exists():
        directory.path.mkdir(parents=True, exist_ok=True)
        resolved = resolve_study(write_study(f"{task}/ours/0", output_directory))
        prepare_baseline(resolved, directory, Progress(directory, None, quiet=True))
    return directory


def run_experiment(name: str, output_directory: Path) -> Result:
    task, method, seed = name.split("/")
    teacher_directory = prepare_teacher(task, output_directory)  # first, since it writes a study too
    study = write_study(name, output_directory)
    directory = RunDirectory(output_directory / name)
    shutil.rmtree(directory.path, ignore_errors=True)
    shutil.copytree(teacher_directory.path, directory.path)
    write_json(directory.record_file, {"format": 1, "study": resolve_study(study).identity})
    os.environ["XDG_CACHE_HOME"] = str(directory.path / "cache")  # no experiment reuses another's sensitivity tables
    # Every method is scored on the test images afterwards, so only a few are present during its budget.
    for path in directory.data.glob("test-*.npy"):
        np.save(path, np.load(path)[:64])
    budget_seconds = get_budget_seconds(name)
    start_time = time.monotonic()
    if method == "stock":
        candidates, result = run_stock_method(directory, study, budget_seconds, int(seed))
    elif method == "pruning":
        candidates, result = run_pruning_method(directory, budget_seconds)
    else:
        candidates, result = run_convsearch_method(directory, study, budget_seconds)
    result["seconds"] = time.monotonic() - start_time
    shutil.copytree(teacher_directory.data, directory.data, dirs_exist_ok=True)
    return result | evaluate_candidates(directory, study, candidates)


def run_stock_method(
    directory: RunDirectory, study: Study, budget_seconds: float, seed: int
) -> tuple[list[Candidate], Result]:
    race_baselines.run_stock_tune(directory, resolve_study(study).space, budget_seconds, seed)
    paths = directory.path.glob(f"trials/*/{race_baselines.MEASUREMENT_FILE}")
    points = [json.loads(path.read_text()) | {"trial": int(path.parent.name)} for path in paths]
    candidates = [
        Candidate(point["trial"], sorted({point["engine"], NATIVE_ENGINE}), None)
        for point in filter_nondominated(points)
    ]
    return candidates, {"trials": len(points)}


def run_pruning_method(directory: RunDirectory, budget_seconds: float) -> tuple[list[Candidate], Result]:
    race_baselines.run_pruning(directory, budget_seconds)
    external_engines = list_installed_engines()[1:]
    numbers = range(1, 1 + len(race_baselines.PRUNING_RATIOS))
    return [Candidate(number, external_engines, BASELINE_TRIAL) for number in numbers], {}


def run_convsearch_method(
    directory: RunDirectory, study: Study, budget_seconds: float
) -> tuple[list[Candidate], Result]:
    results = search.run(study.path, directory.path, time=budget_seconds)
    candidates = [
        Candidate(point.trial, [point.engine], point.reference_trial)
        for point in results.reported
        if point.trial != BASELINE_TRIAL
    ]
    errors = [abs(point.speedup / point.predicted_speedup - 1) for point in results.trials if point.predicted_speedup]
    return candidates, {
        "trials": len(results.trials),
        "prediction_error": statistics.median(errors or [math.nan]),
        "reported_speedups": {point.trial: point.speedup for point in results.reported},
    }


def evaluate_candidates(directory: RunDirectory, study: Study, candidates: list[Candidate]) -> Result:
    """Time each candidate on the idle machine, and score it on the test images."""
    target = LocalTarget(directory, study.project)

    @cache
    def score_dense_trial(number: int) -> float:
        runner = target.benchmark.open_trial(number, list_installed_engines()[-1])
        return compute_score(target.evaluator.task, runner, open_split(directory.data, "test"), 50, 2).accuracy

    entries = [(candidate.trial, engine) for candidate in candidates for engine in candidate.engines]
    latencies = target.remeasure_latency(entries)
    points = []
    for candidate in candidates:
        speedups = {engine: latencies[candidate.trial, engine].speedup for engine in candidate.engines}
        fastest_engine = max(speedups, key=lambda engine: speedups[engine])
        accuracy = target.score_test_split(candidate.trial, fastest_engine).accuracy
        drop = None
        if candidate.reference_trial is not None:
            drop = score_dense_trial(candidate.reference_trial) - accuracy
        point = {"trial": candidate.trial, "engines": candidate.engines, "accuracy": accuracy, "drop": drop}
        points.append(point | dump_record(latencies[candidate.trial, fastest_engine]))
    return {"teacher": score_dense_trial(BASELINE_TRIAL), "points": sorted(points, key=lambda point: point["speedup"])}


def main(
    cifar: Path,
    experiments: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(EXPERIMENTS)}.")] = None,
    pets: Path | None = None,
    out: Path = Path("runs/race"),
) -> None:
    output_directory = out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    TASKS["cifar"]["data"]["name"] = str(cifar.resolve())
    TASKS["pets"]["data"]["name"] = str(pets.resolve()) if pets else None
    names = [name for name in EXPERIMENTS if pets or not name.startswith("pets/")]
    result_paths = {name: output_directory / f"{name}.json" for name in names}
    for name, path in result_paths.items():
        if not path.exists() and any(fnmatchcase(name, pattern) for pattern in experiments or ["*"]):
            print(name, flush=True)
            write_json(path, run_experiment(name, output_directory))
    results = {name: json.loads(path.read_text()) for name, path in result_paths.items() if path.exists()}
    if results:
        write_report(results, output_directory)


if __name__ == "__main__":
    typer.run(main)
