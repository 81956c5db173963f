"""Implements `search compile RUN`, which builds one program that times the run's front on a device without Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.errors import InputError
from layers.ir.call_validation import check_thread_count
from layers.ir.constraints import is_int_in_range
from layers.ir.graph import INPUT, Graph
from layers.ir.serialization import read_graph
from layers.native.benchmark_program import TimedModel, build_benchmark_program
from layers.native.specification import ModelSpec, check_spec, select_targets
from search.deployment.compilation import create_output_directory
from search.deployment.device_timings import TIMINGS_FORMAT, compute_point_fingerprint, has_baseline_latency
from search.storage.reader import read_measured_results
from search.storage.results import Point
from search.storage.run_directory import BASELINE_TRIAL, RunDirectory
from search.system.atomic import check_directory_is_new

PROGRAM_FILE = "benchmark"
MAX_SAMPLE_COUNT = 64


def compile_front(
    directory: RunDirectory,
    output_directory: Path,
    architecture: str | None,
    thread_count: int | None,
    kernel_names: Sequence[str],
    sample_count: int,
) -> dict[str, Any]:
    """Write the program to the new `output_directory`, and return a summary of it.

    Gated points are timed on `sample_count` of the run's validation images. With none, they are omitted.
    """
    targets = select_targets(architecture, kernel_names)
    if not is_int_in_range(sample_count, 0, MAX_SAMPLE_COUNT):
        raise InputError(f"expected a count from 0 to {MAX_SAMPLE_COUNT}, got {sample_count!r}.", key="sample-images")
    results = read_measured_results(directory)
    if thread_count is None:
        thread_count = directory.read_record().study.target.threads
    check_thread_count(thread_count)
    check_directory_is_new(output_directory, "compiling")

    models = {}
    omitted = {}
    for point in sorted(results.reported, key=lambda point: point.trial):
        if point.trial != BASELINE_TRIAL and has_baseline_latency(point):
            continue
        try:
            models[point.trial] = _prepare_model(directory, point, thread_count, sample_count)
        except InputError as error:
            if point.trial == BASELINE_TRIAL:
                raise InputError(f"The original model is the reference for each speedup. {error}") from None
            omitted[point.trial] = str(error)

    with create_output_directory(output_directory) as partial_directory:
        path = partial_directory / PROGRAM_FILE
        is_static = build_benchmark_program(list(models.values()), targets, path, {"format": TIMINGS_FORMAT})
        size_bytes = path.stat().st_size
    return {
        "target": targets[0].architecture,
        "kernels": [target.name for target in targets],
        "threads": thread_count,
        "trials": list(models),
        "omitted": [{"trial": trial, "cause": cause} for trial, cause in omitted.items()],
        "sample_images": max((len(model.inputs) for model in models.values() if model.spec.graph.has_gates), default=0),
        "static": is_static,
        "file_bytes": {PROGRAM_FILE: size_bytes},
    }


def _prepare_model(directory: RunDirectory, point: Point, thread_count: int, sample_count: int) -> TimedModel:
    """Raise InputError if the point cannot be timed."""
    if not point.has_weights:
        raise InputError("Its weights were removed.")
    spec = ModelSpec(read_graph(directory.get_trial_path(point.trial)), f"trial{point.trial}", thread_count)
    check_spec(spec)
    labels: dict[str, int | str] = {"trial": point.trial, "fingerprint": compute_point_fingerprint(point)}
    return TimedModel(spec, _create_inputs(directory, spec.graph, sample_count), labels)


def _create_inputs(directory: RunDirectory, graph: Graph, sample_count: int) -> NDArray[np.float32]:
    shape = graph.values[INPUT].shape
    if not graph.has_gates:
        return np.random.default_rng(0).standard_normal((1, *shape), np.float32)
    if not sample_count:
        raise InputError(
            "It has gates, so its latency depends on its input. "
            "--sample-images 16 puts that many of your validation images in the program."
        )
    from search.data.splits import open_split  # imports torch

    validation = open_split(directory.data, "validation").with_input_size(shape[1:])
    # Evenly spaced, since a split may be sorted by class.
    indices = np.unique(np.linspace(0, len(validation) - 1, sample_count).astype(np.int64))
    return validation.read_images(indices).numpy()
