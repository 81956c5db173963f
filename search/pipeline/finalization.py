"""Ends a run: times the front again until it is stable, and only then reads the test images."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from search.algorithms.selection import find_default_point, get_advised_drop
from search.benchmarking.engine_process import EngineCrashError
from search.benchmarking.holdout import HoldoutScorer
from search.benchmarking.latency import MAX_OPEN_MODELS, estimate_confirming_seconds
from search.benchmarking.target import MeasurementTarget
from search.data.splits import open_split
from search.storage.results import Point, Results
from search.storage.run_directory import BASELINE_TRIAL
from search.storage.trial_store import TrialStore
from search.training.scoring import MAX_RESAMPLE_COUNT, RESAMPLING_SECONDS

StatusCallback = Callable[[str], None]

_OPENING_SECONDS = 0.3  # to compile one model for an engine
_CONTENTION_WAIT_SECONDS = 20  # that a measurement may wait for a busy machine
_CLOSING_SECONDS = 2  # the database's last writes, and the report


def estimate_finalization_seconds(results: Results, batch: int) -> float:
    points = results.reported
    groups = [points[start : start + MAX_OPEN_MODELS] for start in range(0, len(points), MAX_OPEN_MODELS)]
    timing_seconds = sum(_estimate_timing_seconds(results, group)[1] for group in groups)
    return _CLOSING_SECONDS + timing_seconds + sum(_estimate_test_seconds(results, points, batch))


def _estimate_timing_seconds(results: Results, points: list[Point]) -> tuple[float, float]:
    """Return the minimum and the default duration of a confirmation of `points`."""
    latencies_ms = [point.latency_ms for point in points if point.trial != BASELINE_TRIAL]
    min_seconds, default_seconds = estimate_confirming_seconds([*results.trials[0].engines_ms.values(), *latencies_ms])
    return min_seconds + _OPENING_SECONDS * len(points), default_seconds + _OPENING_SECONDS * len(points)


def _estimate_test_seconds(results: Results, points: list[Point], batch: int) -> list[float]:
    validation, test = (open_split(results.directory.data, name) for name in ("validation", "test"))
    size_ratio = test.size_bytes / validation.size_bytes
    call_count = size_ratio * len(validation) / batch / 1.5  # two threads share the images and the memory bus
    metric_seconds = max(1, size_ratio) * results.validation.get_sample(BASELINE_TRIAL).metric_seconds
    metric_seconds += min(RESAMPLING_SECONDS, MAX_RESAMPLE_COUNT * metric_seconds)
    return [_OPENING_SECONDS + metric_seconds + call_count * point.latency_ms / 1e3 for point in points]


def remeasure_on_new_host(store: TrialStore, target: MeasurementTarget, report: StatusCallback) -> None:
    """Measure again what was timed on another machine. It is all one write, so no front ever mixes the two."""
    host_info = target.get_host_info()
    points = [point for point in store.get_results().trials if point.has_weights and not point.was_timed_on(host_info)]
    measurements = {}
    for index, point in enumerate(points):
        report(f"Timing the points again, for this machine's CPU and engines: {index} of {len(points)}")
        with suppress(EngineCrashError):  # the point stays listed as timed on another machine
            measurements[point.trial] = target.measure_trial(point.trial)
    if measurements:
        store.replace_measurements(measurements)


def _remeasure_failed(store: TrialStore, target: MeasurementTarget) -> bool:
    """Move each point whose engine has since failed on it to its fastest other engine, and return whether any moved.

    A point that no engine runs any longer keeps its figures.
    """
    failed_entries = {(failure.model, failure.engine) for failure in target.list_engine_failures()}
    measurements = {}
    for point in store.get_results().trials:
        if (point.trial, point.engine) in failed_entries and point.has_weights:
            with suppress(EngineCrashError):
                measurements[point.trial] = target.measure_trial(point.trial)
    if measurements:
        store.replace_measurements(measurements)
    return bool(measurements)


def finalize_run(
    store: TrialStore, target: MeasurementTarget, report: StatusCallback, seconds: float = math.inf
) -> None:
    """Confirm the front's timings and score it on the test images, within about `seconds`.

    Test scores have the first claim on the time. The reference, the original and the default export always get them.
    A final front stays as it is, unless it was disturbed or lacks test scores.
    """
    end_time = time.monotonic() + seconds - _CLOSING_SECONDS
    batch = store.directory.read_record().study.target.batch
    target.reset_wait_budget()
    _remeasure_contended(store, target, report, end_time, batch)
    _remeasure_failed(store, target)
    was_final = store.is_final
    if not was_final:
        _confirm_front(store, target, report, end_time, batch)
    has_new_scores = _score_front(store, target, report, end_time, batch)
    if has_new_scores or not was_final:
        store.mark_final()


def _list_essential_points(results: Results) -> list[Point]:
    points = (results.reference, results.baseline, find_default_point(results))
    return list({point.trial: point for point in points if point}.values())


def _sort_by_priority(results: Results) -> list[Point]:
    """Return the reported points, the likeliest exports first."""
    advised = (results.find_fastest_within(get_advised_drop(results.goal)), results.dense_int8)
    points = (*_list_essential_points(results), *advised, *sorted(results.reported, key=lambda point: point.drop))
    return list({point.trial: point for point in points if point}.values())


def _remeasure_contended(
    store: TrialStore, target: MeasurementTarget, report: StatusCallback, end_time: float, batch: int
) -> None:
    """Measure again what was timed under contention, while there is none and time is left."""
    results = store.get_results()
    points = [point for point in results.trials if point.disturbed and point.has_weights]
    if not points:
        return
    reserved_seconds = estimate_finalization_seconds(results, batch) + _CONTENTION_WAIT_SECONDS
    for index, point in enumerate(sorted(points, key=lambda point: point not in results.reported)):
        if time.monotonic() + reserved_seconds + _estimate_timing_seconds(results, [point])[1] > end_time:
            return
        report(f"Timing again what a busy machine disturbed: {index} of {len(points)}")
        try:
            measurement = target.measure_trial(point.trial)
        except EngineCrashError:
            continue
        if measurement.latency.disturbed:
            return
        store.replace_measurements({point.trial: measurement})


def _confirm_front(
    store: TrialStore, target: MeasurementTarget, report: StatusCallback, end_time: float, batch: int
) -> None:
    """Time the reported points again, in the time that their test scores leave: fewer rounds, then fewer points."""
    confirmed: set[int] = set()
    while True:
        results = store.get_results()
        pending = [point for point in _sort_by_priority(results) if point.trial not in confirmed]
        spare_seconds = end_time - time.monotonic() - sum(_estimate_test_seconds(results, results.reported, batch))
        points = pending[:MAX_OPEN_MODELS]
        while points and _estimate_timing_seconds(results, points)[0] > spare_seconds:
            points.pop()
        if not points:
            return
        report(f"Timing the front again: {len(confirmed)} of {len(confirmed) + len(pending)}")
        max_seconds = spare_seconds * len(points) / len(pending) - _OPENING_SECONDS * len(points)
        latencies = target.remeasure_latency([(point.trial, point.engine) for point in points], max_seconds)
        updates = {}
        for point in points:
            latency = latencies.get((point.trial, point.engine))
            if latency and (point.disturbed or not latency.disturbed):  # a contended timing never replaces a clean one
                updates[point.trial] = latency
        store.update_latencies(updates)
        has_moved_points = len(latencies) < len(points) and _remeasure_failed(store, target)
        confirmed.update(updates if has_moved_points else (point.trial for point in points))


def _score_front(
    store: TrialStore, target: MeasurementTarget, report: StatusCallback, end_time: float, batch: int
) -> bool:
    """Score the reported points that lack test figures, and return whether any was scored."""
    results = store.get_results()
    pending = [point for point in _sort_by_priority(results) if results.needs_test_score(point)]
    essential = _list_essential_points(results)
    scorer = HoldoutScorer(target, results)
    start_time = time.monotonic()
    estimated_seconds = 0.0  # for the points scored so far
    for index, seconds in enumerate(_estimate_test_seconds(results, pending, batch)):
        now = time.monotonic()
        slowdown = (now - start_time) / estimated_seconds if estimated_seconds else 1
        if pending[index] not in essential and now + slowdown * seconds > end_time:
            break
        report(f"Scoring the front on the test images: {index} of {len(pending)}")
        try:
            store.update_holdout(pending[index].trial, scorer.score_point(pending[index]))
        except EngineCrashError:
            if _remeasure_failed(store, target):  # the front may have changed
                _score_front(store, target, report, end_time, batch)
                return True
        estimated_seconds += seconds
    return estimated_seconds > 0
