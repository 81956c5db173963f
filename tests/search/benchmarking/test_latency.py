"""LatencyBenchmark on a stored run, with a fake clock and a fake timer."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import spaces
from layers.ir.serialization import write_graph
from layers.lowering.simulation import simulate
from search.benchmarking import timer
from search.benchmarking.contention import ContentionAwareTimer
from search.benchmarking.latency import LatencyBenchmark
from search.benchmarking.timer import LatencySamples
from search.storage.run_directory import BASELINE_TRIAL, RunDirectory


@pytest.fixture
def benchmark(format_2_sample):
    directory = RunDirectory(format_2_sample / "run")
    return LatencyBenchmark(directory, directory.read_config().target)


@pytest.mark.parametrize(("latency_seconds", "expected_round_count"), [(0.001, 7), (0.07, 5), (2, 3)])
def test_slow_model_is_timed_for_fewer_rounds(benchmark, monkeypatch, latency_seconds, expected_round_count):
    clock = SimpleNamespace(now=0.0)
    round_counts = []

    def run_batch(_):
        clock.now += latency_seconds

    def time_interleaved(_timer, runners, batches, round_count, *_):
        round_counts.append(round_count)
        return dict.fromkeys(runners, LatencySamples(np.ones(round_count))), False

    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(ContentionAwareTimer, "time_interleaved", time_interleaved)
    benchmark.baseline_runners = {(BASELINE_TRIAL, "onnxruntime"): run_batch}
    benchmark.compare_runners({(3, "convsearch"): run_batch}, round_count=7, turn_seconds=0.006)
    assert round_counts == [expected_round_count]


def test_speedup_is_relative_to_the_fastest_engine_of_the_original(benchmark, monkeypatch):
    latencies_ms = {(BASELINE_TRIAL, "onnxruntime"): 8, (BASELINE_TRIAL, "openvino"): 6, "model.onnx": 2}
    samples = {key: LatencySamples(np.full(3, latency_ms)) for key, latency_ms in latencies_ms.items()}
    monkeypatch.setattr(ContentionAwareTimer, "time_interleaved", lambda *_: (samples, False))
    benchmark.baseline_runners = {(BASELINE_TRIAL, engine): np.sin for engine in ("onnxruntime", "openvino")}
    comparison = benchmark.compare_runners({"model.onnx": np.sin}, round_count=3, turn_seconds=0)
    assert comparison.get_result("model.onnx").speedup == 3
    original = comparison.get_result((BASELINE_TRIAL, "onnxruntime"))
    assert (original.latency_ms, original.speedup) == (6, 1)


@pytest.mark.parametrize(("external_ms", "expected_engine_count"), [(1e6, 1), (1e-6, 2)])
def test_external_engine_is_skipped_only_where_it_has_lost_by_far_on_a_sparse_graph(
    benchmark, format_2_sample, monkeypatch, external_ms, expected_engine_count
):
    def time_interleaved(_timer, runners, *_):
        latencies_ms = {key: external_ms if key[0] and key[1] != "convsearch" else 1 for key in runners}
        return {key: LatencySamples(np.full(3, latency_ms)) for key, latency_ms in latencies_ms.items()}, False

    monkeypatch.setattr(ContentionAwareTimer, "time_interleaved", time_interleaved)
    benchmark.engines = ["convsearch", "onnxruntime"]
    images = torch.from_numpy(np.concatenate(benchmark.batches))
    model = nn.Sequential(nn.Conv2d(images.shape[1], 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)).eval()
    sparse_model = spaces.apply(model, {"layers": {"2": {"family": "lcnn", "sparsity": 0.9}}}, images)

    def count_engines(module):
        write_graph(simulate(module, images).build_graph(), RunDirectory(format_2_sample / "run").get_trial_path(1))
        return len(benchmark.select_engine(1).selection.engines_ms)

    assert [count_engines(sparse_model), count_engines(sparse_model)] == [2, expected_engine_count]
    assert count_engines(model) == 2
