"""Measures latency in interleaved rounds, so that a temporary slowdown of the host affects all runners equally."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from layers.backends.registry import Runner
from search.benchmarking.isolated_runner import IsolatedRunner
from search.system.processes import get_current_core, move_to_core

RunnerKey = TypeVar("RunnerKey", bound=Hashable)
Batch = NDArray[np.float32]
Batches = list[Batch] | Mapping[Any, list[Batch]]  # for all runners, or by each runner's key
Round = list[float]  # each runner's median latency in one round, in milliseconds

_SLOW_TURN_SECONDS = 0.05  # calls this long are stable enough without a median of three
_MAX_CALLS_PER_TURN = 1000


@dataclass(frozen=True)
class LatencySamples:
    """One runner's median latency in each round."""

    ms: NDArray[np.float64]

    @property
    def latency_ms(self) -> float:
        return float(np.median(self.ms))

    @property
    def best_ms(self) -> float:
        return float(self.ms.min())

    def compute_speedup(self, baseline: "LatencySamples") -> tuple[float, float]:
        """Return the median of the per-round speedups, and half of their interquartile range."""
        low, median, high = np.percentile(baseline.ms / self.ms, [25, 50, 75])
        return float(median), float(high - low) / 2


def time_interleaved(
    runners: Mapping[RunnerKey, Runner], batches: Batches, rounds: int = 5, seconds: float = 0.01
) -> dict[RunnerKey, LatencySamples]:
    """Time each runner for about `seconds` in each of `rounds` rounds, cycling through `batches`."""
    return group_samples(runners, list(islice(iterate_rounds(runners, batches, seconds), rounds)))


def iterate_rounds(runners: Mapping[RunnerKey, Runner], batches: Batches, turn_seconds: float) -> Iterator[Round]:
    """Yield an unbounded sequence of rounds, in which each runner has one turn."""
    turns = [
        _bind_turn(runner, batches if isinstance(batches, list) else batches[key], turn_seconds)
        for key, runner in runners.items()
    ]
    while True:
        yield [time_turn() for time_turn in turns]


def group_samples(runners: Mapping[RunnerKey, Runner], rounds: list[Round]) -> dict[RunnerKey, LatencySamples]:
    """Transpose `rounds` into the samples of each runner."""
    return {key: LatencySamples(column) for key, column in zip(runners, np.array(rounds).T, strict=True)}


def estimate_latencies(samples: Mapping[RunnerKey, LatencySamples]) -> dict[RunnerKey, float]:
    """Return each runner's median milliseconds over the fastest third of the rounds.

    Load from other virtual machines cannot be observed, and slows some models more than others. All runners use the
    same rounds, so that a change in the host's speed cannot bias a model against its baseline.
    """
    latencies_ms = np.array([runner_samples.ms for runner_samples in samples.values()])
    round_count = max(3, latencies_ms.shape[1] // 3)
    fastest_rounds = np.log(latencies_ms).sum(0).argsort()[:round_count]
    return dict(zip(samples, np.median(latencies_ms[:, fastest_rounds], 1).tolist(), strict=True))


def time_single_call(runner: Runner, batch: Batch) -> float:
    """Return the milliseconds of one call, as a rough latency."""
    if isinstance(runner, IsolatedRunner):
        return runner.execute(time_single_call, batch)
    start_time = time.perf_counter()
    runner(batch)
    return 1e3 * (time.perf_counter() - start_time)


def _bind_turn(runner: Runner, batches: list[Batch], turn_seconds: float) -> Callable[[], float]:
    """Return the function that times the runner's next turn."""
    if isinstance(runner, IsolatedRunner):
        return partial(_time_isolated_turn, runner, batches, turn_seconds)
    return partial(_time_turn, runner, cycle(batches), turn_seconds)


def _time_isolated_turn(runner: IsolatedRunner, batches: list[Batch], turn_seconds: float) -> float:
    """Time a turn inside the runner's process, so that no message is part of a timed call.

    Cores differ in clock and in what shares them, so each turn starts on the core on which the previous one ended.
    """
    latency_ms, core = runner.execute_on_stream(_time_turn_on_core, batches, turn_seconds, get_current_core())
    move_to_core(core)
    return latency_ms


def _time_turn_on_core(
    runner: Runner, batches: Iterator[Batch], turn_seconds: float, core: int | None
) -> tuple[float, int | None]:
    move_to_core(core)
    return _time_turn(runner, batches, turn_seconds), get_current_core()


def _time_turn(runner: Runner, batches: Iterator[Batch], turn_seconds: float) -> float:
    """Return the median milliseconds of the calls in about `turn_seconds`."""
    # The previous runner has evicted this one's data from the CPU caches, and it takes a few calls to refill them.
    warmup_end_time = time.perf_counter() + turn_seconds / 2
    while True:
        runner(next(batches))
        if time.perf_counter() > warmup_end_time:
            break
    durations: list[float] = []
    for batch in islice(batches, _MAX_CALLS_PER_TURN):
        start_time = time.perf_counter()
        runner(batch)
        durations.append(time.perf_counter() - start_time)
        total_seconds = sum(durations)
        if total_seconds >= turn_seconds and (len(durations) >= 3 or total_seconds >= _SLOW_TURN_SECONDS):
            break
    return float(np.median(durations)) * 1e3
