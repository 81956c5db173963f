"""Implements `search bench`, which times an export or a run's front and modifies neither."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from layers.backends.registry import EXTERNAL_ENGINES, Runner, list_installed_engines
from layers.error_context import error_location
from layers.errors import InputError
from layers.ir.call_validation import MAX_THREADS
from layers.ir.export_directory import get_export_file
from layers.ir.graph import Graph
from layers.ir.serialization import GRAPH_FILE, read_graph
from search.benchmarking.contention import ContentionAwareTimer
from search.benchmarking.engine_process import EngineCrashError
from search.benchmarking.engine_supervisor import EngineSupervisor
from search.benchmarking.host_info import get_host_info
from search.benchmarking.timer import Batch, LatencySamples
from search.data.preprocessing import Preprocessing
from search.deployment.device_timings import read_device_points
from search.deployment.manifest import read_manifest
from search.deployment.prediction import check_graph_matches_manifest, collect_image_files, iterate_image_batches
from search.storage.comparison import add_relative_metrics
from search.storage.reader import build_results, read_measured_results
from search.storage.records import dump_record
from search.storage.results import Point, Results
from search.storage.run_directory import ONNX_FILE, RUN_FILE, RunDirectory
from search.storage.trusted_projects import find_trusted_project
from search.storage.validation_data import ValidationData

if TYPE_CHECKING:
    from search.benchmarking.target import LocalTarget

_MAX_IMAGE_COUNT = 32
_RANDOM_IMAGE_COUNT = 4
_MAX_BATCH_SIZE = 1024


def benchmark_directory(
    directory: Path, images: list[Path], overrides: dict[str, int], timings_path: Path | None = None
) -> Results | dict[str, Any]:
    """Time a run or an export, or read a run's timings on a device. `overrides` may replace `threads` and `batch`."""
    if timings_path:
        if images or overrides:
            raise InputError(
                "--timings takes no --threads, --batch or --images, since the device has already been timed. "
                "`search compile RUN` has --threads and --sample-images."
            )
        stored = read_measured_results(RunDirectory(directory))
        return _rebuild_results(stored, read_device_points(stored, timings_path), stored.validation)
    limits = {"threads": min(MAX_THREADS, os.cpu_count() or 1), "batch": _MAX_BATCH_SIZE}
    for key, limit in limits.items():
        if not 1 <= overrides.get(key, 1) <= limit:
            raise InputError(f"{key} must be from 1 to {limit}, got {overrides[key]}.")
    if not (directory / RUN_FILE).exists():
        return benchmark_export(directory, images, overrides)
    if images:
        raise InputError("A run is timed on its own validation images. --images is for an export.")
    return benchmark_front(RunDirectory(directory), overrides)


def benchmark_export(directory: Path, image_paths: list[Path], overrides: dict[str, int]) -> dict[str, Any]:
    """Return the latency of each of an export's files on each installed engine, the fastest first."""
    manifest, preprocessing = read_manifest(directory)
    threads = overrides.get("threads", manifest.measured.threads)
    batch_size = overrides.get("batch", manifest.measured.batch)
    graph = read_graph(directory)
    check_graph_matches_manifest(directory, graph)
    batches = _create_batches(directory, graph, image_paths, preprocessing, batch_size)
    supervisor = EngineSupervisor()
    runners = _open_export_files(directory, graph, threads, supervisor)
    timer = ContentionAwareTimer(threads)

    def time_usable_runners() -> tuple[dict[tuple[str, str], LatencySamples], bool]:
        usable_runners = {key: runner for key, runner in runners.items() if not supervisor.has_failed(*key)}
        if not usable_runners:
            raise EngineCrashError(f"Every engine has crashed or hung on {directory}.")
        for (file, _), runner in usable_runners.items():
            with error_location(str(directory / file)):
                runner(batches[0])
        return timer.time_interleaved(usable_runners, batches, round_count=25, turn_seconds=0.01)

    samples, is_contended = supervisor.retry_after_failures(time_usable_runners)
    timings = [
        {"file": file, "engine": engine, "latency_ms": file_samples.best_ms, "median_ms": file_samples.latency_ms}
        for (file, engine), file_samples in sorted(samples.items(), key=lambda item: item[1].best_ms)
    ]
    return {
        "machine": get_host_info(),
        "threads": threads,
        "batch": batch_size,
        "timings": timings,
        "disturbed": is_contended,
        "engine_failures": [dump_record(failure) for failure in supervisor.list_failures()],
        "measured": manifest.measured.model_dump(),
        "resized": manifest.resized_from is not None,
    }


def _create_batches(
    directory: Path, graph: Graph, image_paths: list[Path], preprocessing: Preprocessing, batch_size: int
) -> list[Batch]:
    """Return full batches of the user's images, or of random ones if the latency does not depend on the input."""
    if image_paths:
        files = collect_image_files(image_paths)[:_MAX_IMAGE_COUNT]
        images = np.concatenate(list(iterate_image_batches(files, preprocessing)))
    elif graph.has_gates:
        raise InputError(
            f"{directory} has gates, so its latency depends on its input. Give it real images with --images."
        )
    else:
        images = np.random.default_rng(0).standard_normal((_RANDOM_IMAGE_COUNT, *preprocessing.shape), np.float32)
    starts = range(0, len(images), batch_size)
    return [images[np.arange(start, start + batch_size) % len(images)] for start in starts]


def _open_export_files(
    directory: Path, graph: Graph, threads: int, supervisor: EngineSupervisor
) -> dict[tuple[str, str], Runner]:
    """Return a runner for each file and each installed engine that runs it."""
    engines = list_installed_engines()
    runners = {(GRAPH_FILE, engine): supervisor.open_graph(GRAPH_FILE, graph, threads, engine) for engine in engines}
    onnx_content = get_export_file(directory, ONNX_FILE).read_bytes()
    for engine in engines:
        if engine in EXTERNAL_ENGINES:
            runners[ONNX_FILE, engine] = supervisor.open_onnx(ONNX_FILE, onnx_content, threads, engine)
    return runners


def benchmark_front(directory: RunDirectory, overrides: dict[str, int]) -> Results:
    """Return the points that the run reports, with their latency on this host and the front among them."""
    from search.benchmarking.target import LocalTarget  # imports torch, which timing an export does not need

    stored = read_measured_results(directory)
    target = LocalTarget(directory, find_trusted_project(directory), overrides=overrides)
    return target.supervisor.retry_after_failures(lambda: _remeasure_front(target, stored))


def _remeasure_front(target: "LocalTarget", stored: Results) -> Results:
    remeasured = _remeasure_points(target, stored.reported)
    validation = replace(stored.validation, samples=dict(stored.validation.samples))
    # int8 can round differently on another engine or CPU. The test images are not read again.
    if target.evaluator.can_score:
        for trial, point in remeasured.items():
            score = target.score_trial(trial, point.engine, "validation")
            remeasured[trial] = replace(point, accuracy=score.accuracy, metric=score.metric)
            validation.samples[trial] = validation.decode_sample(score.encode_sample())
    return _rebuild_results(stored, remeasured, validation)


def _rebuild_results(stored: Results, remeasured: dict[int, Point], validation: ValidationData) -> Results:
    """Return the results of the `remeasured` points, by trial, with the front among them."""
    directory = stored.directory
    points = add_relative_metrics([remeasured.get(point.trial, point) for point in stored.trials], validation)
    reported = [point for point in points if point.trial in remeasured or point.trial == point.reference_trial]
    if stored.dense_int8 and stored.dense_int8.trial not in remeasured:  # its speedup is from another machine
        reported = [replace(point, speedup_over_int8=None) for point in reported]
    return build_results(directory, directory.read_record().study, reported, validation)


def _remeasure_points(target: "LocalTarget", points: list[Point]) -> dict[int, Point]:
    """Return the points by trial, each with its fastest engine on `target` and its latency there.

    A point on which every engine fails is omitted.
    """
    from search.benchmarking.latency import MAX_OPEN_MODELS

    remeasured = {}
    for point in points:
        with suppress(EngineCrashError):
            selection = target.benchmark.select_engine(point.trial).selection
            remeasured[point.trial] = replace(point, engine=selection.engine, engines_ms=selection.engines_ms)
    entries = [(trial, point.engine) for trial, point in remeasured.items()]
    for start in range(0, len(entries), MAX_OPEN_MODELS):
        for (trial, _), latency in target.remeasure_latency(entries[start : start + MAX_OPEN_MODELS]).items():
            remeasured[trial] = replace(remeasured[trial], **dump_record(latency))
    for trial, engine in entries:
        target.supervisor.require_engines(trial, [engine])  # it may have failed since its selection
    return remeasured
