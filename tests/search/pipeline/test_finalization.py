"""Finalization within its time limit, the cost of slow metrics, stored test scores and the report's gate maps."""

import base64
import io
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import search
from search.data.splits import open_split
from search.pipeline import finalization
from search.reporting.trial_details import summarize_point
from search.storage.records import LatencyResult
from search.storage.run_directory import GATE_MAPS_FILE, RunDirectory
from search.storage.trial_store import TrialStore
from search.training import scoring
from search.training.scoring import compute_score, score_predictions
from search.training.task import Task
from tests.search.synthetic_runs import predict_with_errors, read_measurement

TEST_LABELS = np.arange(200) % 2
TEST_SECONDS = 10


@pytest.fixture
def run_directory(format_2_sample):
    return RunDirectory(format_2_sample / "run")


@pytest.fixture
def clock(monkeypatch):
    state = SimpleNamespace(now=0.0)
    for module in (finalization, scoring):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: state.now))
    return state


class FakeTarget:
    """A measurement target that reproduces the stored timings. On the test images, trial n makes n errors."""

    def __init__(self, store, clock):
        self.store = store
        self.clock = clock
        self.confirmed_count = 0

    def reset_wait_budget(self):
        pass

    def list_engine_failures(self):
        return []

    def remeasure_latency(self, entries, max_seconds):
        self.clock.now += min(max_seconds, 15)
        self.confirmed_count += len(entries)
        latencies = {}
        for number, engine in entries:
            point = self.store.get_results().get_point(number)
            latencies[number, engine] = LatencyResult(
                point.latency_ms, point.speedup, point.speedup_spread, point.machine
            )
        return latencies

    def score_test_split(self, number, engine):
        self.clock.now += TEST_SECONDS
        return score_predictions(predict_with_errors(TEST_LABELS, slice(number)), TEST_LABELS, is_balanced=False)


@pytest.fixture
def store(run_directory, monkeypatch):
    """Six trials on the front, none of them scored on the test images. Trial 2 is the best dense model."""
    accuracies = {0: 90, 1: 89, 2: 95, 3: 94, 4: 93, 6: 92, 8: 91, 9: 90}
    store = TrialStore(run_directory)
    measurements = {}
    for point in store.get_results().trials:
        accuracy = accuracies.get(point.trial, 50)
        speedup = 1 + point.trial if point.trial in accuracies else 1
        measurements[point.trial] = read_measurement(
            run_directory, point.trial, accuracy=accuracy, speedup=speedup, disturbed=False
        )
    store.replace_measurements(measurements)
    monkeypatch.setattr(finalization, "_estimate_test_seconds", lambda _, points, batch: [TEST_SECONDS] * len(points))
    return store


@pytest.mark.parametrize(("seconds", "scored_count", "is_confirmed"), [(0, 2, False), (55, 5, False), (90, 8, True)])
def test_finalization_drops_timing_rounds_and_then_points_to_end_in_time(
    store, clock, seconds, scored_count, is_confirmed
):
    target = FakeTarget(store, clock)
    finalization.finalize_run(store, target, lambda _: None, seconds)
    results = store.get_results()
    scored = [point for point in results.trials if point.test_accuracy is not None]
    assert clock.now <= max(seconds, 2 * TEST_SECONDS)
    assert (len(scored), bool(target.confirmed_count), store.is_final) == (scored_count, is_confirmed, True)
    assert results.find_fastest_within(1) in scored
    finalization.finalize_run(store, target, lambda _: None)
    for point in store.get_results().reported:
        expected = ((point.trial - 2) / 2, 100 - point.trial / 2, 2)
        assert (point.test_drop, point.test_agreement, point.test_reference_trial) == pytest.approx(expected)


def test_a_stored_test_drop_names_the_dense_model_that_it_was_measured_against(run_directory):
    # The public updates would also clear the stored test scores.
    TrialStore(run_directory)._write_updates({0: {"accuracy": 97.5}, 1: {"accuracy": 97.5}})
    results = search.front(run_directory.path)
    point = results.dense_int8
    assert (point.drop, point.reference_trial, point.test_drop, point.test_reference_trial) == (2.5, 2, 0, 0)
    assert "On test: 100.0%, drop 0.0 from trial 0." in summarize_point(point) and results.needs_test_score(point)
    assert results.get_point(5).worst_class_accuracy == min(search.show(run_directory.path, 5)["accuracy_by_class"])


def test_a_slow_metric_is_resampled_for_a_bounded_time_and_stays_paired(run_directory, clock):
    split = open_split(run_directory.data, "test")

    def score_with_slow_metric(call_seconds):
        def compute_mean(outputs, targets):
            clock.now += call_seconds
            return outputs.mean()

        clock.now = 0
        task = Task("regression", user_metric=compute_mean)
        score = compute_score(task, lambda images: images[:, 0, 0, :1], split, 4, 1, original=1, spread=True)
        assert clock.now <= scoring.RESAMPLING_SECONDS + 2 * call_seconds
        return score

    fast, slow, slowest = map(score_with_slow_metric, (0, 0.125, 30))
    assert [len(score.spread) for score in (fast, slow, slowest)] == [200, 16, 0]
    values = split.read_images(slice(None))[:, 0, 0, 0].numpy()
    assert fast.margin == pytest.approx(196 * values.std() / len(values) ** 0.5, rel=0.15)
    assert (slow.compute_drop(fast), slowest.compute_drop(fast)) == ((0, 0), (0, None))


def read_report_gate_maps(run_directory):
    [encoded] = re.findall(r'<img alt="Gate maps[^>]*base64,([^"]+)"', search.report(run_directory.path).read_text())
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB"))


def test_the_report_holds_training_images_only_if_the_study_asks(run_directory):
    path = run_directory.get_trial_path(5) / GATE_MAPS_FILE
    gate_maps = np.array(Image.open(path))
    before = read_report_gate_maps(run_directory)
    gate_maps[:, :84] = np.random.default_rng(0).integers(256, size=gate_maps[:, :84].shape)
    Image.fromarray(gate_maps).save(path)
    np.testing.assert_array_equal(read_report_gate_maps(run_directory), before)
    assert before.shape == (84, gate_maps.shape[1] - 84, 3)
    assert before.mean() == pytest.approx(gate_maps[:, 84:].mean(), abs=1)
    record_path = run_directory.record_file
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"report": {"images": True}}))
    np.testing.assert_array_equal(read_report_gate_maps(run_directory), gate_maps)
