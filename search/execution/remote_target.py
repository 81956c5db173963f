"""Measures trials on a chosen node of a cluster."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from layers.ir.graph import Graph
from search.benchmarking.latency import TrialEngine
from search.benchmarking.target import LocalTarget
from search.execution.file_sync import TIMING_FILES
from search.execution.mirror import SyncContext
from search.execution.nodes import pin_to_node, summarize_remote_error
from search.storage.records import EngineFailure, LatencyResult, Measurement
from search.storage.schemas import HostInfo
from search.system.processes import suspend_workers
from search.training.scoring import Score


class RemoteTarget:
    """A MeasurementTarget that calls an actor on the node `node_id`."""

    def __init__(self, context: SyncContext, node_id: str, node_name: str) -> None:
        self._actor = pin_to_node(node_id, _TimingActor).remote(context, node_name)

    def get_host_info(self) -> HostInfo:
        return _get_result(self._actor.get_host_info.remote())

    def measure_trial(self, number: int, engines: Sequence[str] = ()) -> Measurement:
        return _get_result(self._actor.measure_trial.remote(number, engines))

    def remeasure_latency(
        self, entries: Sequence[TrialEngine], max_seconds: float = math.inf
    ) -> dict[TrialEngine, LatencyResult]:
        return _get_result(self._actor.remeasure_latency.remote(entries, max_seconds))

    def profile_graph(self, graph: Graph) -> dict[str, float]:
        return _get_result(self._actor.profile_graph.remote(graph))

    def score_test_split(self, number: int, engine: str) -> Score:
        return _get_result(self._actor.score_test_split.remote(number, engine))

    def list_engine_failures(self) -> list[EngineFailure]:
        return _get_result(self._actor.list_engine_failures.remote())

    def reset_wait_budget(self) -> None:
        _get_result(self._actor.reset_wait_budget.remote())


def _get_result(reference: Any) -> Any:
    """Return the result of a call of the actor, or raise its exception as a local call would."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        error.cause.add_note(str(error))  # the remote traceback
        raise error.cause from None
    except RayError as error:  # an OSError ends the search, where any other would only fail this trial
        raise OSError(f"The machine that measures latency has failed: {summarize_remote_error(error)}") from None


class _TimingActor(LocalTarget):
    """A LocalTarget that downloads a trial's files before it uses them."""

    def __init__(self, context: SyncContext, node_name: str) -> None:
        self._client = context.create_client()
        if self._client:
            self._client.download_files(TIMING_FILES)
        paths = self._client.paths if self._client else context.paths
        super().__init__(paths.directory, paths.project, lambda: suspend_workers(context.iterate_workers()), node_name)

    def measure_trial(self, number: int, engines: Sequence[str] = ()) -> Measurement:
        self._download_trials([number])
        return super().measure_trial(number, engines)

    def remeasure_latency(
        self, entries: Sequence[TrialEngine], max_seconds: float = math.inf
    ) -> dict[TrialEngine, LatencyResult]:
        self._download_trials(number for number, _ in entries)
        return super().remeasure_latency(entries, max_seconds)

    def score_test_split(self, number: int, engine: str) -> Score:
        self._download_trials([number])
        return super().score_test_split(number, engine)

    def _download_trials(self, numbers: Iterable[int]) -> None:
        if self._client:
            self._client.download_files(trials=numbers)
