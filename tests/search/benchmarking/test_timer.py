"""The arithmetic of timing, on a fake clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from search.benchmarking import timer
from search.training.scoring import Score


def test_speedups_are_unaffected_by_a_slowdown_of_all_runners(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def create_runner(latency_seconds):
        def run_batch(_):
            slowdown = 3 if clock.now > 0.1 else 1
            clock.now += slowdown * latency_seconds

        return run_batch

    runners = {"original": create_runner(0.001), "slow": create_runner(0.002), "fast": create_runner(0.00025)}
    samples = timer.time_interleaved(runners, [None], rounds=9)
    assert samples["slow"].compute_speedup(samples["original"])[0] == pytest.approx(0.5)
    assert samples["fast"].compute_speedup(samples["original"])[0] == pytest.approx(4)


def test_drop_interval_counts_only_the_images_on_which_the_models_differ():
    def create_score(hit_count):
        return Score(hit_count / 10, None, 100 * (np.arange(1000) < hit_count) / 1000**0.5)

    expected_margin = 1.96 * 100 * (0.01 * 0.99 / 999) ** 0.5
    assert create_score(790).compute_drop(create_score(800)) == pytest.approx((1, expected_margin), abs=1e-3)
