"""Runs a study, from its file to a Pareto front of accuracy against measured speedup, and exports its points.

There is one function for each command. Each imports its dependencies itself, so that the fast commands load no torch.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from search.system.hub import configure_hub

if TYPE_CHECKING:
    from torch import nn

    from search.storage.results import Point, Results
    from search.system.cache import CacheEntry

# Ray reads these as it is imported. Without them it reports usage, and listens on the machine's external address.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # the handler dumps the stack on SIGTERM
os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # under `uv run`, workers would start in another environment
configure_hub()

__all__ = [
    "bench",
    "check",
    "clear_cache",
    "compile",
    "export",
    "front",
    "init",
    "learn",
    "list_cache",
    "optimize",
    "plot",
    "predict",
    "report",
    "run",
    "show",
    "train",
]

PathLike = str | os.PathLike[str]


def run(
    study: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    trials: int | None = None,
    time: str | float | None = None,
    settings: Sequence[str] = (),
    quiet: bool = False,
    address: str | None = None,
    time_on: str | None = None,
    *,
    max_drop: str | float | None = None,
    min_speedup: str | float | None = None,
    start_time: float | None = None,
) -> "Results":
    """Run a study into `out`, by default runs/<study>. A repeated call resumes or extends that run.

    `study` is a file, or a dict with a file's keys, whose paths are relative to the working directory.
    `time` is written as in a study file, or is a number of seconds. `address` is that of a Ray cluster, and `time_on`
    names the node in it that does all the timing. The time budget counts from `start_time`, a value of
    `time.monotonic()`, and by default from this call.

    `max_drop` and `min_speedup` replace the goal's constraints `drop.max` and `speedup.min`. Either may change when
    the run is resumed.
    """
    start_time = monotonic() if start_time is None else start_time
    from search.config.loader import MAPPING_PATH, apply_limits, read_study
    from search.storage.run_directory import RunDirectory, get_default_run_path

    path = MAPPING_PATH if isinstance(study, Mapping) else Path(study)
    directory = RunDirectory(get_default_run_path(path) if out is None else Path(out).expanduser())
    overrides = [*settings, *_list_budget_overrides(trials, time)]
    parsed_study = apply_limits(read_study(_expand_study(study), overrides), max_drop, min_speedup)
    with _isolate_process_state("torch", "optuna"):
        from search.pipeline.runner import ExecutionOptions, run_study

        return run_study(parsed_study, directory, ExecutionOptions(address, time_on), quiet, started=start_time)


def optimize(
    model: "nn.Module",
    train_data: Any,
    validation_data: Any = None,
    out: PathLike = "runs/optimize",
    time: str | float | None = "10m",
    *,
    test_data: Any = None,
    loss: Callable[..., Any] | None = None,
    metric: Callable[..., Any] | None = None,
    better: str | None = None,
    postprocess: Callable[..., Any] | None = None,
    space: Sequence[Mapping[str, Any]] | None = None,
    trials: int | None = None,
    max_drop: str | float | None = None,
    min_speedup: str | float | None = None,
    settings: Sequence[str] = (),
    quiet: bool = False,
    address: str | None = None,
    time_on: str | None = None,
) -> "Results":
    """Search for faster variants of a module in memory, which is not changed. A repeated call resumes the run in `out`.

    The data are data sets, DataLoaders or arrays of images, with or without targets. `loss`, `metric`, `better` and
    `postprocess` are the keys of a study's `task`, and `space` is its `space`. The rest are as in `run`.
    """
    start_time = monotonic()
    with _isolate_process_state("torch", "optuna"):
        from search.config.loader import apply_limits
        from search.pipeline.in_memory_study import create_study
        from search.pipeline.runner import ExecutionOptions, run_study
        from search.storage.run_directory import RunDirectory

        directory = RunDirectory(Path(out).expanduser())
        datasets = {"train": train_data, "validation": validation_data, "test": test_data}
        task = {"loss": loss, "metric": metric, "better": better, "postprocess": postprocess}
        overrides = [*settings, *_list_budget_overrides(trials, time)]
        study = apply_limits(
            create_study(model, datasets, task, space, overrides, directory.path), max_drop, min_speedup
        )
        return run_study(study, directory, ExecutionOptions(address, time_on), quiet, started=start_time)


def train(
    run: PathLike,
    trial: int,
    images: int | None = None,
    quiet: bool = False,
    address: str | None = None,
    time_on: str | None = None,
) -> "Point":
    """Train a trial on `images` more images, and the dense model equally. Return the point that this adds."""
    with _isolate_process_state("torch", "optuna"):
        from search.pipeline.runner import ExecutionOptions, train_longer

        results, number = train_longer(Path(run).expanduser(), trial, images, ExecutionOptions(address, time_on), quiet)
    return results.get_point(number)


def learn(
    model: "nn.Module",
    images: Any,
    labels: Any,
    count: int,
    precision: str = "fp32",
    augment: bool = True,
    seed: int = 0,
    **recipe: Any,
) -> "nn.Module":
    """Train a classifier in place, as a trial without a teacher, until it has seen `count` of the normalised images.

    `recipe` takes a study's learning_rate, batch, optimiser, schedule, weight_decay and, for few-shot, old_rate.
    """
    with _isolate_process_state("torch"):
        from search.training import standalone

        split = standalone.create_in_memory_split(images, labels)
        standalone.train_classifier(model, split, count, precision, augment, seed, recipe)
    return model


def check(
    study: PathLike | Mapping[str, Any],
    settings: Sequence[str] = (),
    *,
    on_progress: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Validate a study without training, and describe its model's layers. `on_progress` receives status lines."""
    with _isolate_process_state("torch"):
        from search.config.loader import read_study
        from search.pipeline.dry_run import check_study

        return check_study(read_study(_expand_study(study), settings), on_progress)


def front(run: PathLike) -> "Results":
    """Return a run's current results, also while it is running."""
    from search.storage.reader import read_results
    from search.storage.run_directory import RunDirectory

    return read_results(RunDirectory(Path(run).expanduser()))


def show(run: PathLike, trial: int) -> dict[str, Any]:
    """Return a point's fields, with its `layers`, its `accuracy_by_class` and the command that exports it."""
    from search.reporting.trial_details import describe_trial
    from search.storage.reader import read_run
    from search.storage.run_directory import RunDirectory

    results, records = read_run(RunDirectory(Path(run).expanduser()))
    return describe_trial(results, records, trial)


def plot(runs: PathLike | Sequence[PathLike], to: PathLike) -> None:
    """Draw the fronts of one run or several, as PNG, SVG or PDF."""
    from search.reporting.static_plot import save_plot

    save_plot({str(run): front(run) for run in _expand_paths(runs)}, Path(to).expanduser())


def report(run: PathLike) -> Path:
    """Write the run's report again, and return its path."""
    from search.reporting.html.page import write_report
    from search.storage.run_directory import RunDirectory

    directory = RunDirectory(Path(run).expanduser())
    write_report(directory)
    return directory.report


def export(
    run: PathLike,
    to: PathLike,
    trial: int | None = None,
    max_drop: str | float | None = None,
    min_speedup: str | float | None = None,
    max_latency: str | float | None = None,
    all: bool = False,
    size: int | str | Sequence[int] | None = None,
) -> dict[Path, dict[str, Any]]:
    """Export one point, or the whole front, and return each export's manifest by its directory.

    `size` is another input size, written as `data.size` is. The points are rebuilt and measured at that size.
    """
    from layers.errors import InputError
    from search.algorithms.selection import select_point
    from search.deployment.exporter import export_points, parse_export_size

    input_size = parse_export_size(size)
    selectors = [value for value in (trial, max_drop, min_speedup, max_latency) if value is not None]
    if len(selectors) > 1 or (all and selectors):
        raise InputError("Choose by one of trial, max-drop, min-speedup, max-latency and all.")
    results = front(run)
    if all and results.front:
        points = results.front
    else:
        points = [select_point(results, trial, max_drop, min_speedup, max_latency)]
    with _isolate_process_state(*(["torch"] if input_size else [])):
        return export_points(results, points, Path(to).expanduser(), use_subdirectories=all, size=input_size)


def compile(
    export: PathLike,
    to: PathLike,
    name: str = "net",
    target: str | None = None,
    threads: int | None = None,
    kernels: str | Sequence[str] = (),
    sample_images: int = 0,
) -> dict[str, Any]:
    """Compile an export to a C library, and return its `kernels`, `workspace_bytes` and `file_bytes`.

    `target` is x86-64 or aarch64, by default this machine's. `kernels` limits the library to those instruction sets.

    If `export` is a run, compile a program that times its front on a device, for `bench`. Gated points are timed on
    `sample_images` validation images, which the program then holds. `threads` defaults to the study's, or to 1.
    """
    from layers.errors import InputError
    from search.storage.run_directory import RUN_FILE, RunDirectory

    source, output_directory = Path(export).expanduser(), Path(to).expanduser()
    kernel_names = [kernels] if isinstance(kernels, str) else kernels
    if (source / RUN_FILE).exists():
        from search.deployment.device_benchmark import compile_front

        if name != "net":
            raise InputError("--name is for an export's library. A run's program is named benchmark.")
        with _isolate_process_state(*(["torch"] if sample_images else [])):
            return compile_front(RunDirectory(source), output_directory, target, threads, kernel_names, sample_images)
    from search.deployment.compilation import compile_export

    if sample_images:
        raise InputError("--sample-images is for a run. An export's library holds no images.")
    return compile_export(source, output_directory, name, target, 1 if threads is None else threads, kernel_names)


def predict(
    export: PathLike, images: PathLike | Sequence[PathLike], top: int = 1, to: PathLike = "masks"
) -> list[dict[str, Any]]:
    """Return each image's `file`, with its `label` and `probabilities` or its `output`.

    `images` are files, or directories to search for them. A segmenter writes each image's `mask` into the directory
    `to`, and gives its classes' `areas`. A multi-label classifier gives `labels`.
    """
    from search.deployment.prediction import predict_files

    return predict_files(Path(export).expanduser(), _expand_paths(images), top, Path(to).expanduser())


def bench(
    folder: PathLike,
    threads: int | None = None,
    batch: int | None = None,
    images: PathLike | Sequence[PathLike] = (),
    timings: PathLike | None = None,
) -> "Results | dict[str, Any]":
    """Time a run's front or an export on this machine. Return the remeasured front, or the export's timings.

    `timings` is a file with the output of the run's compiled benchmark program. The front is then that of its device.
    """
    from search.deployment.benchmark import benchmark_directory

    target = {key: value for key, value in (("threads", threads), ("batch", batch)) if value is not None}
    timings_path = None if timings is None else Path(timings).expanduser()
    with _isolate_process_state():
        return benchmark_directory(Path(folder).expanduser(), _expand_paths(images), target, timings_path)


def list_cache() -> list["CacheEntry"]:
    """Return the cached images, tables and downloads, each with `kind`, `path`, `size_bytes` and `in_use`."""
    from search.system.cache import list_entries

    return list_entries()


def clear_cache() -> list["CacheEntry"]:
    """Remove the cache entries that no process is using, and return them. Runs and exports stay complete."""
    from search.system.cache import clear_entries

    return clear_entries()


def init(example: str = "resnet18", folder: PathLike = ".") -> Path:
    """Write a commented example study, and return its path."""
    from search.config.examples import write_example

    return write_example(example, Path(folder).expanduser())


@contextmanager
def _isolate_process_state(*modules: str) -> Iterator[None]:
    from search.benchmarking.engine_process import ENGINE_PROCESSES
    from search.system.process_state import isolate_process_state

    with isolate_process_state(*modules), ENGINE_PROCESSES.scope_processes():
        yield


def _list_budget_overrides(trials: int | None, time: str | float | None) -> list[str]:
    overrides = [] if trials is None else [f"budget.trials={trials}"]
    if isinstance(time, int | float):
        overrides.append(f"budget.time={time:f}s")
    elif time is not None:
        overrides.append(f"budget.time={time}")
    return overrides


def _expand_study(study: PathLike | Mapping[str, Any]) -> Path | Mapping[str, Any]:
    return study if isinstance(study, Mapping) else Path(study).expanduser()


def _expand_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    return [Path(path).expanduser() for path in paths]
