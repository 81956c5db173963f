"""Measures latency on a shared host, and discards the rounds during which other processes load the CPU."""

import math
import os
import time
from collections.abc import Iterator, Mapping

import psutil

from layers.backends.registry import Runner
from layers.errors import InputError
from layers.options import parse_number
from search.benchmarking.engine_process import ENGINE_PROCESSES
from search.benchmarking.timer import Batches, LatencySamples, Round, RunnerKey, group_samples, iterate_rounds
from search.benchmarking.timing_lock import hold_timing_lock

WAIT_VARIABLE = "CONVSEARCH_WAIT_SECONDS"
_DEFAULT_WAIT_SECONDS = 20
_WAIT_REFILL_RATE = 0.1  # the fraction of elapsed time that is added back to the wait budget
_SAMPLE_WINDOW_SECONDS = 0.12  # the kernel counts CPU time in units of 10 ms
_MIN_ROUND_COUNT = 3
_BUSY_STATES = ("user", "nice", "system", "steal")


class CpuLoadMonitor:
    """Measures the load that other processes put on the cores in this process's affinity mask."""

    def __init__(self, threads: int) -> None:
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        # The spare cores share caches with ours, and half of them may be hyperthreads of the same physical cores.
        self._max_load = max(0.35, (len(self._cores) - threads) / 4)
        self._external_seconds = self._read_external_seconds()
        self._sample_time = time.monotonic()

    def is_contended(self) -> bool:
        """Return whether the load has exceeded the limit since the previous call."""
        external_seconds = self._read_external_seconds()
        now = time.monotonic()
        is_contended = external_seconds - self._external_seconds > self._max_load * (now - self._sample_time)
        self._external_seconds = external_seconds
        self._sample_time = now
        return is_contended

    def _read_external_seconds(self) -> float:
        """Return the cumulative CPU time on the monitored cores, less that of this process and its engines."""
        return self._read_busy_seconds() - time.process_time() - ENGINE_PROCESSES.cpu_seconds

    def _read_busy_seconds(self) -> float:
        busy_seconds = 0.0
        for core, times in enumerate(psutil.cpu_times(percpu=True)):
            if core in self._cores:
                busy_seconds += sum(getattr(times, state, 0) for state in _BUSY_STATES)
        return busy_seconds


class ContentionAwareTimer:
    """Repeats contended rounds within one wait budget, so that a study still finishes on a host that is never idle."""

    def __init__(self, threads: int) -> None:
        self._max_budget_seconds = parse_number(os.environ.get(WAIT_VARIABLE, _DEFAULT_WAIT_SECONDS))
        if not self._max_budget_seconds >= 0:
            raise InputError(f"{WAIT_VARIABLE} must be a number of seconds, got {os.environ[WAIT_VARIABLE]}.")
        self._threads = threads
        self.reset_wait_budget()

    def reset_wait_budget(self) -> None:
        self._set_budget(self._max_budget_seconds)

    def time_interleaved(
        self,
        runners: Mapping[RunnerKey, Runner],
        batches: Batches,
        round_count: int,
        turn_seconds: float,
        max_wait_seconds: float = math.inf,
    ) -> tuple[dict[RunnerKey, LatencySamples], bool]:
        """Return each runner's samples, and whether they include contended rounds for lack of others.

        The wait for the timing lock and the wait for an idle CPU are each limited to `max_wait_seconds`.
        """
        with hold_timing_lock(max_wait_seconds):
            budget_seconds = self._compute_budget_seconds()
            reserved_seconds = max(0, budget_seconds - max_wait_seconds)  # remains for later calls
            rounds = iterate_rounds(runners, batches, turn_seconds)
            monitor = CpuLoadMonitor(self._threads)
            clean_rounds: list[Round] = []
            contended_rounds: list[Round] = []
            while len(clean_rounds) < round_count:
                if budget_seconds <= reserved_seconds and len(clean_rounds) + len(contended_rounds) >= round_count:
                    break
                start_time = time.monotonic()
                window = _sample_window(rounds)
                if monitor.is_contended():
                    contended_rounds += window
                    budget_seconds -= time.monotonic() - start_time
                else:
                    clean_rounds += window
        self._set_budget(max(0, budget_seconds))
        is_contended = len(clean_rounds) < min(round_count, _MIN_ROUND_COUNT)
        used_rounds = clean_rounds + contended_rounds if is_contended else clean_rounds
        return group_samples(runners, used_rounds), is_contended

    def _set_budget(self, seconds: float) -> None:
        self._budget_seconds = seconds
        self._budget_time = time.monotonic()

    def _compute_budget_seconds(self) -> float:
        refill_seconds = _WAIT_REFILL_RATE * (time.monotonic() - self._budget_time)
        return min(self._max_budget_seconds, self._budget_seconds + refill_seconds)


def _sample_window(rounds: Iterator[Round]) -> list[Round]:
    """Run rounds for long enough that the CPU load during them can be measured."""
    window = []
    start_time = time.monotonic()
    while time.monotonic() - start_time < _SAMPLE_WINDOW_SECONDS:
        window.append(next(rounds))
    return window
