"""The comparison's table and plot. A task's experiments ran at different times, so they are timed again together."""

import math
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from matplotlib.figure import Figure

from layers.backends.registry import Runner
from search.benchmarking.latency import CONFIRMING_ROUNDS
from search.benchmarking.target import LocalTarget
from search.benchmarking.timer import time_interleaved
from search.config.user_code import UserProject
from search.metrics.pareto import build_objective_matrix, compute_nondominated_mask
from search.storage.run_directory import BASELINE_TRIAL, RunDirectory

Result = dict[str, Any]  # an experiment's JSON file
ResultPoint = dict[str, Any]
REFERENCE_DROP = 10  # the hypervolume's reference point, in points of accuracy below the teacher
_ORIGINAL = "original"  # stands for an experiment's name in the keys of the baseline's runners


def filter_nondominated(points: list[ResultPoint]) -> list[ResultPoint]:
    """Return the points that no other point dominates in accuracy and speedup."""
    objectives: list[Any] = [SimpleNamespace(**point) for point in points]
    scores = build_objective_matrix(objectives, ["accuracy", "speedup"])
    mask = compute_nondominated_mask(scores, scores)
    return [point for point, is_nondominated in zip(points, mask, strict=True) if is_nondominated]


def measure_fronts(results: dict[str, Result], output_directory: Path) -> dict[str, list[ResultPoint]]:
    """Time the experiments of one task together, and return each one's Pareto front, slowest point first."""
    runners: dict[tuple[str, int, str], Runner] = {}
    for name, result in results.items():
        benchmark = LocalTarget(RunDirectory(output_directory / name), UserProject()).benchmark
        if not runners:  # the experiments share one original model
            for (number, engine), runner in benchmark.baseline_runners.items():
                runners[_ORIGINAL, number, engine] = runner
        for point in result["points"]:
            if point["accuracy"] > result["teacher"] - 2 * REFERENCE_DROP:
                for engine in point["engines"]:
                    runners[name, point["trial"], engine] = benchmark.open_trial(point["trial"], engine)
    best_ms: dict[tuple[str, int], float] = {}
    for (name, number, _), samples in time_interleaved(runners, benchmark.batches, CONFIRMING_ROUNDS, 0.008).items():
        best_ms[name, number] = min(best_ms.get((name, number), math.inf), samples.best_ms)
    baseline_ms = best_ms[_ORIGINAL, BASELINE_TRIAL]
    fronts = {}
    for name, result in results.items():
        points = [
            point | {"speedup": baseline_ms / best_ms[name, point["trial"]]}
            for point in result["points"]
            if (name, point["trial"]) in best_ms
        ]
        fronts[name] = sorted(filter_nondominated(points), key=lambda point: point["speedup"])
    return fronts


def compute_hypervolume(front: list[ResultPoint], teacher_accuracy: float) -> float:
    """Return the hypervolume in points of accuracy times log2 of the speedup. That of the teacher itself is 0."""
    volume = 0.0
    covered_accuracy = teacher_accuracy - REFERENCE_DROP
    for point in reversed(front):
        volume += max(0, point["accuracy"] - covered_accuracy) * max(0, math.log2(point["speedup"]))
        covered_accuracy = max(covered_accuracy, point["accuracy"])
    return volume


def format_summary(result: Result, front: list[ResultPoint]) -> str:
    line = f"{result['seconds']:5.0f} s  hypervolume {compute_hypervolume(front, result['teacher']):5.1f}"
    for max_drop in (1, 2, 3):
        speedups = [point["speedup"] for point in front if point["drop"] is not None and point["drop"] <= max_drop]
        if speedups:
            line += f"  within {max_drop}: {max(speedups):.1f}x"
    if reported_speedups := result.get("reported_speedups"):
        errors = [abs(point["speedup"] / reported_speedups[str(point["trial"])] - 1) for point in result["points"]]
        line += (
            f"  prediction off by {result['prediction_error']:.1%}  timings apart by {statistics.median(errors):.1%}"
        )
    return line


def write_report(results: dict[str, Result], output_directory: Path) -> None:
    """Print a line for each experiment, and draw race.png."""
    tasks = list(dict.fromkeys(name.split("/")[0] for name in results))
    methods = list(dict.fromkeys(name.split("/")[1] for name in results))
    figure = Figure((6.5 * len(tasks), 4.5), layout="constrained")
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        task_results = {name: result for name, result in results.items() if name.startswith(task)}
        for name, front in measure_fronts(task_results, output_directory).items():
            print(f"{name:22}{format_summary(task_results[name], front)}")
            _, method, seed = name.split("/")
            style = {"label": method} if seed == "0" else {"alpha": 0.35}
            speedups = [point["speedup"] for point in front]
            accuracies = [point["accuracy"] for point in front]
            axes.plot(speedups, accuracies, "o-", color=f"C{methods.index(method)}", markersize=4, **style)
        teacher_accuracy = task_results[name]["teacher"]
        axes.axhline(teacher_accuracy, color="grey", linestyle=":", label="teacher")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        accuracy_range = (teacher_accuracy - 1.5 * REFERENCE_DROP, teacher_accuracy + 2)
        axes.set(title=task, xlabel="speedup", ylabel="test accuracy (%)", ylim=accuracy_range)
        axes.legend(loc="lower left")
    figure.savefig(output_directory / "race.png", dpi=100)
