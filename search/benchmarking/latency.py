"""Measures the latency of a run's models on each engine, interleaved with the original model."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from layers.backends.registry import NATIVE_ENGINE, Runner, list_installed_engines
from layers.engine.model import Model
from layers.ir.graph import Graph
from layers.ir.serialization import read_graph
from search.benchmarking.contention import ContentionAwareTimer
from search.benchmarking.engine_history import EngineHistory
from search.benchmarking.engine_process import EngineCrashError
from search.benchmarking.engine_supervisor import EngineSupervisor, ModelKey
from search.benchmarking.host_info import get_host_info
from search.benchmarking.profiling import compute_time_fractions, count_node_macs
from search.benchmarking.timer import (
    Batch,
    LatencySamples,
    RunnerKey,
    estimate_latencies,
    time_interleaved,
    time_single_call,
)
from search.config.study import TargetSection
from search.data.splits import Split, open_split
from search.storage.records import EngineSelection, LatencyResult
from search.storage.run_directory import BASELINE_TRIAL, ORIGINAL_ONNX_FILE, RunDirectory
from search.storage.schemas import HostInfo

SuspendWorkers = Callable[[], AbstractContextManager[Any]]
"""Returns a context in which none of the search's workers runs."""

TrialEngine = tuple[int, str]
"""A trial's number, and an engine that runs it."""

CONFIRMING_ROUNDS = 50
MAX_OPEN_MODELS = 16  # in one timing
_TIMED_IMAGE_COUNT = 32
_MAX_CACHED_SIZES = 4  # of the timed batches
_MIN_ROUND_COUNT = 3
_SCREENING_SECONDS = 0.02  # for the native engine's rough latency
_MAX_SCREENING_CALLS = 20
_CALLS_PER_TURN = 4  # at most, for a model whose one call outlasts its turn
_CONFIRMING_TURN_SECONDS = 0.008
_MAX_CONFIRMING_SECONDS = 15.0
_MAX_TIMING_SECONDS = 3.0
_PROFILE_SECONDS = 0.2
_PROFILE_TURN_SECONDS = 0.004


def estimate_round_seconds(latencies_ms: Iterable[float], turn_seconds: float) -> float:
    """Return the duration of one timing round, in which each model warms up for half a turn and then has a turn."""
    return sum(max(1.5 * turn_seconds, _CALLS_PER_TURN * latency_ms / 1e3) for latency_ms in latencies_ms)


def estimate_confirming_seconds(latencies_ms: Iterable[float]) -> tuple[float, float]:
    """Return the minimum and the default duration of `remeasure_latency`, for models of those latencies."""
    round_seconds = estimate_round_seconds(latencies_ms, _CONFIRMING_TURN_SECONDS)
    round_count = count_repeats(round_seconds, _MAX_CONFIRMING_SECONDS, _MIN_ROUND_COUNT, CONFIRMING_ROUNDS)
    return _MIN_ROUND_COUNT * round_seconds, round_count * round_seconds


def count_repeats(repeat_seconds: float, max_seconds: float, min_count: int, max_count: int) -> int:
    """Return how many repeats fit in `max_seconds`, within the bounds."""
    return int(min(max_count, max(min_count, max_seconds / max(repeat_seconds, 1e-9))))


@dataclass(frozen=True)
class Comparison:
    """One interleaved timing of some runners and of the original model on each of its engines."""

    samples: dict[Hashable, LatencySamples]
    latencies_ms: dict[Hashable, float]
    baseline_keys: list[TrialEngine]
    is_contended: bool
    host: HostInfo

    def get_result(self, key: Hashable) -> LatencyResult:
        """Return a runner's latency, and its speedup over the original on the original's fastest engine."""
        baseline_key = min(self.baseline_keys, key=lambda baseline_key: self.latencies_ms[baseline_key])
        if key in self.baseline_keys:  # the original is one point, on whichever engine is fastest
            key = baseline_key
        _, spread = self.samples[key].compute_speedup(self.samples[baseline_key])
        return LatencyResult(
            latency_ms=self.latencies_ms[key],
            speedup=self.latencies_ms[baseline_key] / self.latencies_ms[key],
            speedup_spread=spread,
            machine=self.host,
            disturbed=self.is_contended,
        )


@dataclass(frozen=True)
class TimedTrial:
    runners: dict[str, Runner]  # by engine
    selection: EngineSelection
    latency: LatencyResult  # on the selected engine


class LatencyBenchmark:
    """Times a run's models on this host, on its validation images. An engine that fails on a model is left out."""

    def __init__(
        self,
        directory: RunDirectory,
        target: TargetSection,
        suspend: SuspendWorkers = nullcontext,
        node: str = "",
        baseline_shape: tuple[int, ...] | None = None,
    ) -> None:
        """All timings run inside `suspend()`. `node` is this host's name in a cluster.

        `baseline_shape` is that of the original's input, if it is not that of the run's images.
        """
        self.supervisor = EngineSupervisor()
        self._baseline_shape = baseline_shape
        self._probe_numbers = itertools.count(1)
        self._directory = directory
        self._suspend = suspend
        self._node = node
        self.threads = target.threads
        installed_engines = list_installed_engines()
        requested_engines: list[str] = [engine for engine in target.engines if engine in installed_engines]
        self.engines = requested_engines or installed_engines
        self._batch_size = target.batch
        self._validation = open_split(directory.data, "validation")
        self.batches = _read_batches(self._validation, target.batch)  # at the original's input size
        self._read_resized_batches = functools.lru_cache(_MAX_CACHED_SIZES)(_read_batches)
        self.baseline_runners = self._open_baseline()
        self._timer = ContentionAwareTimer(self.threads)
        self._baseline_ms: dict[Hashable, float] = {}  # a cache of the latest estimates, which saves calls
        self._min_baseline_ms = math.inf  # of all timings
        self._engine_history = EngineHistory()

    def get_host_info(self) -> HostInfo:
        return get_host_info(self._node)

    def reset_wait_budget(self) -> None:
        self._timer.reset_wait_budget()

    def read_batches(self, runner: Runner) -> list[Batch]:
        """Return the timed batches at the runner's input size."""
        split = self._validation.with_runner_size(runner)
        if not split.inputs.decoded_size:
            return self.batches
        return self._read_resized_batches(split, self._batch_size)

    def get_baseline_runner(self) -> Runner:
        """Return the original model on any engine that runs it."""
        self._replace_failed_baselines()
        return next(iter(self.baseline_runners.values()))

    def get_usable_engine(self, model: ModelKey, preferred_engine: str) -> str:
        """Return `preferred_engine`, or another if that one is not installed or has failed on the model."""
        installed_engines = list_installed_engines()
        engines = [name for name in (preferred_engine, *self.engines, *installed_engines) if name in installed_engines]
        return self.supervisor.require_engines(model, engines)[0]

    def open_trial(self, number: int, engine: str) -> Runner:
        """Return a trial's model, compiled for `engine`."""
        if number == BASELINE_TRIAL:
            return self.baseline_runners.get((number, engine)) or self._open_original(engine)
        return self._open_graph(number, read_graph(self._directory.get_trial_path(number)), engine)

    def select_engine(self, number: int, engines: Sequence[str] = ()) -> TimedTrial:
        """Time a trial briefly on each of `engines`, by default all that may be the fastest, and select the fastest.

        If all of `engines` fail, the study's other engines are tried. Raise EngineCrashError if those fail too.
        """
        return self.supervisor.retry_after_failures(lambda: self._select_engine(number, engines))

    def _select_engine(self, number: int, engines: Sequence[str]) -> TimedTrial:
        self._replace_failed_baselines()
        engines = self.supervisor.filter_engines(number, engines)
        graph = None if number == BASELINE_TRIAL else read_graph(self._directory.get_trial_path(number))
        if graph is None:
            engines = engines or [engine for _, engine in self.baseline_runners]
            runners = {engine: self.open_trial(number, engine) for engine in engines}
        elif engines:
            runners = {engine: self._open_graph(number, graph, engine) for engine in engines}
        else:
            runners = self._open_candidate_engines(number, graph)
        keyed_runners = {(number, engine): runner for engine, runner in runners.items()}
        comparison = self.compare_runners(keyed_runners, round_count=7, turn_seconds=0.006)
        engines_ms = {engine: comparison.latencies_ms[number, engine] for engine in runners}
        fastest = min(engines_ms, key=lambda engine: engines_ms[engine])
        if graph is not None and not comparison.is_contended:
            for engine in _filter_external(list(runners)):
                self._engine_history.record_latency(graph, engine, 1 / comparison.get_result((number, engine)).speedup)
        return TimedTrial(runners, EngineSelection(fastest, engines_ms), comparison.get_result((number, fastest)))

    def remeasure_latency(
        self, entries: Sequence[TrialEngine], max_seconds: float = math.inf
    ) -> dict[TrialEngine, LatencyResult]:
        """Time many trials in one long interleaved timing, which gives each more uncontended rounds.

        `max_seconds` bounds the rounds and the wait for an idle CPU together. The result lacks each entry whose engine
        has failed on it.
        """
        timing_seconds = min(max_seconds, _MAX_CONFIRMING_SECONDS)

        def time_usable_entries() -> dict[TrialEngine, LatencyResult]:
            runners = {entry: self.open_trial(*entry) for entry in entries if not self.supervisor.has_failed(*entry)}
            comparison = self.compare_runners(
                runners, CONFIRMING_ROUNDS, _CONFIRMING_TURN_SECONDS, timing_seconds, max_seconds
            )
            return {entry: comparison.get_result(entry) for entry in runners}

        return self.supervisor.retry_after_failures(time_usable_entries)

    def compare_runners(
        self,
        runners: Mapping[RunnerKey, Runner],
        round_count: int,
        turn_seconds: float,
        max_seconds: float = _MAX_TIMING_SECONDS,
        timeout_seconds: float = math.inf,
    ) -> Comparison:
        """Time `runners`, interleaved with the original.

        Slow models get as many of the `round_count` rounds as fit in `max_seconds`, and at least three. The wait for an
        idle CPU ends in time for `timeout_seconds`. Raise EngineCrashError if an engine fails meanwhile.
        """
        self._replace_failed_baselines()
        all_runners: dict[Hashable, Runner] = dict([*self.baseline_runners.items(), *runners.items()])
        batches = {key: self.read_batches(runner) for key, runner in all_runners.items()}
        with self._suspend():
            rough_latencies_ms = [
                self._baseline_ms.get(key) or time_single_call(runner, batches[key][0])
                for key, runner in all_runners.items()
            ]
            round_seconds = estimate_round_seconds(rough_latencies_ms, turn_seconds)
            round_count = count_repeats(round_seconds, max_seconds, _MIN_ROUND_COUNT, round_count)
            max_wait_seconds = max(0, timeout_seconds - round_count * round_seconds)
            samples, is_contended = self._timer.time_interleaved(
                all_runners, batches, round_count, turn_seconds, max_wait_seconds
            )
        latencies_ms = estimate_latencies(samples)
        self._baseline_ms = {key: latencies_ms[key] for key in self.baseline_runners}
        self._min_baseline_ms = min(self._min_baseline_ms, *self._baseline_ms.values())
        return Comparison(samples, latencies_ms, list(self.baseline_runners), is_contended, self.get_host_info())

    def profile_trial(self, number: int, timed: TimedTrial) -> dict[str, float]:
        """Return each node's fraction of a trial's latency."""
        runner = timed.runners.get(NATIVE_ENGINE)
        graph = runner.graph if isinstance(runner, Model) else read_graph(self._directory.get_trial_path(number))
        if runner is None and NATIVE_ENGINE in self.supervisor.filter_engines(number, self.engines):
            runner = self.supervisor.open_graph(number, graph, self.threads, NATIVE_ENGINE)
        repeat_count = count_repeats(timed.latency.latency_ms / 1e3, _PROFILE_SECONDS, 1, 3)
        batch = self.read_batches(timed.runners[timed.selection.engine])[0]
        with self._suspend():
            return compute_time_fractions(graph, runner, batch, repeat_count)

    def profile_graph(self, graph: Graph) -> dict[str, float]:
        """Return each node's latency, as a fraction of the original's. If every engine fails, MACs stand for it."""
        name = f"the planner's probe {next(self._probe_numbers)}"
        try:
            return self.supervisor.retry_after_failures(lambda: self._profile_graph(name, graph))
        except EngineCrashError:
            macs = sum(count_node_macs(graph).values())
            baseline_macs = sum(count_node_macs(read_graph(self._directory.original)).values())
            mac_ratio = macs / baseline_macs if macs and baseline_macs else 1
            fractions = compute_time_fractions(graph, None, self.batches[0], 0)
            return {node: mac_ratio * fraction for node, fraction in fractions.items()}

    def _profile_graph(self, name: str, graph: Graph) -> dict[str, float]:
        engines = self.supervisor.require_engines(name, self.engines)
        engine = NATIVE_ENGINE if NATIVE_ENGINE in engines else engines[0]
        model = self.supervisor.open_graph(name, graph, self.threads, engine)
        runners = {"original": self._find_fastest_baseline(), "model": model}
        batches = {"original": self.batches, "model": self.read_batches(model)}
        call_seconds = time_single_call(model, batches["model"][0]) / 1e3
        repeat_count = count_repeats(call_seconds, _PROFILE_SECONDS, 2, 9)
        round_count = count_repeats(2 * _CALLS_PER_TURN * call_seconds, 2 * _PROFILE_SECONDS, 1, 3)
        with self._suspend():
            fractions = compute_time_fractions(graph, model, batches["model"][0], repeat_count)
            samples = time_interleaved(runners, batches, round_count, _PROFILE_TURN_SECONDS)
        relative_latency = samples["model"].best_ms / samples["original"].best_ms
        return {node: relative_latency * fraction for node, fraction in fractions.items()}

    def _open_baseline(self) -> dict[TrialEngine, Runner]:
        """Return the original model on the study's external engines, or else on the others, or else on the native."""
        installed_engines = list_installed_engines()
        engines = (
            self.supervisor.filter_engines(BASELINE_TRIAL, _filter_external(self.engines))
            or self.supervisor.filter_engines(BASELINE_TRIAL, _filter_external(installed_engines))
            or self.supervisor.require_engines(BASELINE_TRIAL, installed_engines)
        )
        return {(BASELINE_TRIAL, engine): self._open_original(engine) for engine in engines}

    def _open_original(self, engine: str) -> Runner:
        """Return the original model. An external engine runs it as torch exported it."""
        if engine == NATIVE_ENGINE:
            graph = read_graph(self._directory.original)
            return self.supervisor.open_graph(BASELINE_TRIAL, graph, self.threads, engine)
        content = (self._directory.original / ORIGINAL_ONNX_FILE).read_bytes()
        return self.supervisor.open_onnx(BASELINE_TRIAL, content, self.threads, engine, self._baseline_shape)

    def _replace_failed_baselines(self) -> None:
        runners = {key: runner for key, runner in self.baseline_runners.items() if not self.supervisor.has_failed(*key)}
        self.baseline_runners = runners or self._open_baseline()

    def _open_graph(self, number: int, graph: Graph, engine: str) -> Runner:
        runner = self.supervisor.open_graph(number, graph, self.threads, engine)
        runner(self.read_batches(runner)[0])  # some engines compile on the first call
        return runner

    def _open_candidate_engines(self, number: int, graph: Graph) -> dict[str, Runner]:
        """Return the graph on each of the study's engines, except those that earlier trials rule out."""
        engines = self.supervisor.require_engines(number, self.engines)
        if NATIVE_ENGINE not in engines:
            return {engine: self._open_graph(number, graph, engine) for engine in engines}
        native = self._open_graph(number, graph, NATIVE_ENGINE)
        # The workers keep running. Their load can only raise this estimate, and so keep an engine.
        batch = self.read_batches(native)[0]
        call_seconds = time_single_call(native, batch) / 1e3
        call_count = count_repeats(call_seconds, _SCREENING_SECONDS, 1, _MAX_SCREENING_CALLS)
        relative_latency = min(time_single_call(native, batch) for _ in range(call_count)) / self._min_baseline_ms
        return {
            engine: native if engine == NATIVE_ENGINE else self._open_graph(number, graph, engine)
            for engine in engines
            if engine == NATIVE_ENGINE or self._engine_history.can_win(graph, engine, relative_latency)
        }

    def _find_fastest_baseline(self) -> Runner:
        self._replace_failed_baselines()
        if self.baseline_runners.keys() - self._baseline_ms.keys():
            with self._suspend():
                samples = time_interleaved(self.baseline_runners, self.batches, _MIN_ROUND_COUNT, _PROFILE_TURN_SECONDS)
            self._baseline_ms = {key: samples[key].best_ms for key in samples}
        return self.baseline_runners[min(self.baseline_runners, key=lambda key: self._baseline_ms[key])]


def _filter_external(engines: list[str]) -> list[str]:
    return [engine for engine in engines if engine != NATIVE_ENGINE]


def _read_batches(validation: Split, batch_size: int) -> list[Batch]:
    """Return at least two batches of validation images, which repeat if there are too few."""
    batch_count = max(2, _TIMED_IMAGE_COUNT // batch_size)
    indices = np.arange(batch_count * batch_size) % len(validation)
    return [batch.numpy() for batch in validation.read_images(indices).split(batch_size)]
