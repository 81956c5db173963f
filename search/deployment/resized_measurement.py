"""Measures a point at another input size, against the original and the best dense model at that size."""

from dataclasses import replace

from layers.ir.serialization import read_graph
from search.benchmarking.target import LocalTarget
from search.deployment.check_report import ResizedMeasurement
from search.deployment.resized_run import ResizedRun
from search.storage.results import Point, Results
from search.storage.run_directory import RunDirectory
from search.storage.trusted_projects import find_trusted_project
from search.training.artifacts import read_training_result


def open_resized_target(run: ResizedRun) -> LocalTarget:
    """Return the target that measures the rebuilt trials. It scores them only if the run's labels still apply."""
    target = LocalTarget(run, find_trusted_project(run), baseline_shape=run.input_shape)
    # Masks and boxes are compared at the run's own size.
    is_rescaled = run.read_baseline_config().task in ("segmentation", "detection")
    if not is_rescaled and _read_output_shapes(run) != _read_output_shapes(RunDirectory(run.path)):
        target.evaluator.can_score = False
    return target


def measure_resized_point(target: LocalTarget, results: Results, point: Point) -> tuple[Point, ResizedMeasurement]:
    """Return the point with the engine and the accuracy that its export must reproduce, and all its new figures."""
    measurement = target.supervisor.retry_after_failures(lambda: _measure_point(target, results, point))
    point = replace(point, engine=measurement.selection.engine, machine=measurement.latency.machine)
    if measurement.accuracy is not None:
        point = replace(point, accuracy=measurement.accuracy, accuracy_margin=measurement.accuracy_margin)
    return point, measurement


def _measure_point(target: LocalTarget, results: Results, point: Point) -> ResizedMeasurement:
    timed = target.benchmark.select_engine(point.trial)
    training = read_training_result(target.directory.get_trial_path(point.trial))
    measurement = ResizedMeasurement(timed.selection, timed.latency, training.macs, training.size_bytes)
    if not target.evaluator.can_score:
        return measurement
    score = target.evaluator.score_runner(timed.runners[timed.selection.engine], "validation", resample=True)
    reference = results.get_point(point.reference_trial)
    reference_score = score
    if reference.trial != point.trial:
        engine = target.benchmark.get_usable_engine(reference.trial, reference.engine)
        reference_score = target.score_trial(reference.trial, engine, "validation")
    drop, drop_margin = score.compute_drop(reference_score)
    return replace(
        measurement,
        accuracy=score.accuracy,
        accuracy_margin=score.margin,
        metric=score.metric,
        drop=drop,
        drop_margin=drop_margin,
    )


def _read_output_shapes(run: RunDirectory) -> list[tuple[int, ...]]:
    graph = read_graph(run.original)
    return [graph.values[index].shape for index in graph.outputs]
