"""The interface to the host that measures a run's trials, and its implementation for this host."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Protocol

import numpy as np

from layers.errors import InputError
from layers.ir.graph import Graph
from layers.ir.output_structure import flatten_outputs
from search.benchmarking.evaluation import Evaluator
from search.benchmarking.latency import LatencyBenchmark, SuspendWorkers, TrialEngine
from search.config.user_code import UserProject
from search.storage.records import EngineFailure, LatencyResult, Measurement, TrialDetails, ValidationResult
from search.storage.run_directory import RunDirectory
from search.storage.schemas import HostInfo
from search.training.artifacts import read_training_result
from search.training.scoring import Score
from spaces.analysis.complexity import sum_by_layer

_MAX_LISTED_CLASSES = 1000


class MeasurementTarget(Protocol):
    def get_host_info(self) -> HostInfo: ...

    def measure_trial(self, number: int, engines: Sequence[str] = ()) -> Measurement:
        """Time a trained trial on `engines`, by default all, then score and profile it."""

    def remeasure_latency(
        self, entries: Sequence[TrialEngine], max_seconds: float = math.inf
    ) -> dict[TrialEngine, LatencyResult]:
        """Time `entries` together and for longer, within about `max_seconds`. Those whose engine fails are omitted."""

    def profile_graph(self, graph: Graph) -> dict[str, float]:
        """Return each node's latency, as a fraction of the original's."""

    def score_test_split(self, number: int, engine: str) -> Score:
        """Raise EngineCrashError if the engine fails on the trial."""

    def list_engine_failures(self) -> list[EngineFailure]:
        """Return every crash and hang of an engine so far, the earliest first."""

    def reset_wait_budget(self) -> None:
        """Allow the following timings a full wait for an idle CPU."""


class LocalTarget:
    """Measures on this host."""

    def __init__(
        self,
        directory: RunDirectory,
        project: UserProject | None,
        suspend: SuspendWorkers = nullcontext,
        node: str = "",
        overrides: Mapping[str, int] | None = None,
        baseline_shape: tuple[int, ...] | None = None,
    ) -> None:
        """`overrides` replaces the study's target.threads or target.batch. The rest are as in LatencyBenchmark."""
        config = directory.read_config()
        self.config = config.model_copy(update={"target": config.target.model_copy(update=overrides)})
        self.directory = directory
        self.project = project
        self.benchmark = LatencyBenchmark(directory, self.config.target, suspend, node, baseline_shape)
        self.supervisor = self.benchmark.supervisor
        self.evaluator = Evaluator(directory, self.config, project, self.benchmark.get_baseline_runner)

    def get_host_info(self) -> HostInfo:
        return self.benchmark.get_host_info()

    def measure_trial(self, number: int, engines: Sequence[str] = ()) -> Measurement:
        return self.supervisor.retry_after_failures(lambda: self._measure_trial(number, engines))

    def _measure_trial(self, number: int, engines: Sequence[str]) -> Measurement:
        timed = self.benchmark.select_engine(number, engines)
        training = read_training_result(self.directory.get_trial_path(number))
        runner = timed.runners[timed.selection.engine]
        outputs, _ = flatten_outputs(runner(self.benchmark.read_batches(runner)[0]))
        if not all(np.isfinite(output).all() for output in outputs):
            raise InputError(f"its outputs on {timed.selection.engine} are not finite")
        score = self.evaluator.score_runner(runner, "validation", resample=True)
        details = _complete_details(training.details, self.benchmark.profile_trial(number, timed), score)
        validation = ValidationResult(score.accuracy, score.margin, score.metric, score.encode_sample())
        return Measurement(replace(training, details=details), timed.selection, timed.latency, validation)

    def remeasure_latency(
        self, entries: Sequence[TrialEngine], max_seconds: float = math.inf
    ) -> dict[TrialEngine, LatencyResult]:
        return self.benchmark.remeasure_latency(entries, max_seconds)

    def profile_graph(self, graph: Graph) -> dict[str, float]:
        return self.benchmark.profile_graph(graph)

    def score_test_split(self, number: int, engine: str) -> Score:
        return self.score_trial(number, engine, "test")

    def score_trial(self, number: int, engine: str, split_name: str) -> Score:
        # A user's metric also runs the original, whose engine may be the one that fails.
        return self.supervisor.retry_after_failures(
            lambda: self.evaluator.score_runner(self.benchmark.open_trial(number, engine), split_name, resample=True)
        )

    def list_engine_failures(self) -> list[EngineFailure]:
        return self.supervisor.list_failures()

    def reset_wait_budget(self) -> None:
        self.benchmark.reset_wait_budget()


def _complete_details(details: TrialDetails, node_fractions: dict[str, float], score: Score) -> TrialDetails:
    """Return `details` with each layer's fraction of the latency and each class's accuracy."""
    layer_names = [name for name in details.macs if name]
    layer_fractions = sum_by_layer(node_fractions, layer_names)
    return replace(
        details,
        time_fractions={name: round(fraction, 5) for name, fraction in layer_fractions.items()},
        class_accuracies=score.by_class if len(score.by_class or ()) <= _MAX_LISTED_CLASSES else None,
    )
