"""Timing under CPU load and beside other searches. These tests assert what is detected, and never a latency."""

import threading
import time

import numpy as np
import pytest

from search.benchmarking import contention
from search.benchmarking.contention import WAIT_VARIABLE, ContentionAwareTimer, CpuLoadMonitor
from search.benchmarking.timer import LatencySamples, estimate_latencies
from search.benchmarking.timing_lock import hold_timing_lock, wait_for_timing_lock
from tests.soak.neighbours import generate_cpu_load


def patch_rounds(monkeypatch, round_seconds, get_latency_ms):
    def iterate_rounds(*_):
        while True:
            time.sleep(round_seconds)
            yield [get_latency_ms()]

    monkeypatch.setattr(contention, "iterate_rounds", iterate_rounds)


def test_contended_rounds_are_discarded_and_repeated(monkeypatch):
    # The load is scripted, since the other test process would keep a real CPU busy.
    monkeypatch.setenv(WAIT_VARIABLE, "60")
    contended_windows = [True, True, False, True, *[False] * 99]  # the first is the current one
    monkeypatch.setattr(CpuLoadMonitor, "is_contended", lambda _: contended_windows.pop(0))
    patch_rounds(monkeypatch, 0.05, lambda: 2 if contended_windows[0] else 1)
    timer = ContentionAwareTimer(1)
    samples, is_contended = timer.time_interleaved({"model": None}, [], round_count=7, turn_seconds=0)
    assert not is_contended
    assert set(samples["model"].ms) == {1}
    assert len(samples["model"].ms) >= 7


def test_timer_reports_contention_when_cpu_load_outlasts_timeout(monkeypatch):
    monkeypatch.setenv(WAIT_VARIABLE, "0.5")
    timer = ContentionAwareTimer(1)
    with generate_cpu_load(busy_seconds=1, idle_seconds=0):
        _, is_contended = timer.time_interleaved({"model": np.sin}, [np.ones(9)], round_count=7, turn_seconds=0.005)
    assert is_contended


def test_wait_for_timing_lock_blocks_while_the_lock_is_held():
    waiting_thread = threading.Thread(target=wait_for_timing_lock)
    with hold_timing_lock():
        waiting_thread.start()
        waiting_thread.join(0.5)
        assert waiting_thread.is_alive()
    waiting_thread.join(30)
    assert not waiting_thread.is_alive()


def test_undetected_slowdown_does_not_change_a_speedup():
    samples = {
        "original": LatencySamples(np.array([10, 15, 15, 10, 15, 10, 15, 15, 10.0])),
        "small": LatencySamples(np.array([1, 1.1, 1.1, 1, 1.1, 1, 1.1, 0.9, 1.1])),
    }
    assert estimate_latencies(samples) == pytest.approx({"original": 10, "small": 1})


def test_call_with_zero_max_wait_leaves_the_wait_budget_to_later_calls(monkeypatch):
    monkeypatch.setenv(WAIT_VARIABLE, "600")
    contended_windows = [True, True, False]
    monkeypatch.setattr(CpuLoadMonitor, "is_contended", lambda _: contended_windows.pop(0))
    patch_rounds(monkeypatch, 0.13, lambda: 1)
    timer = ContentionAwareTimer(1)
    _, is_contended = timer.time_interleaved({"model": None}, [], round_count=1, turn_seconds=0, max_wait_seconds=0)
    assert is_contended
    _, is_contended = timer.time_interleaved({"model": None}, [], round_count=1, turn_seconds=0)
    assert not is_contended
