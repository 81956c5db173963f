"""Opens models so that an external engine's crash or hang costs only that model on that engine."""

import logging
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from layers.backends.registry import NATIVE_ENGINE, Runner, open_onnx
from layers.errors import InputError
from layers.ir.graph import INPUT, Graph
from layers.ir.operators import OnnxSubgraph
from layers.loader import open_graph
from layers.options import parse_number
from search.benchmarking.engine_process import EngineCrashError
from search.benchmarking.isolated_runner import TIMEOUT_SECONDS_PER_BYTE, IsolatedRunner
from search.storage.records import EngineFailure
from search.storage.run_directory import BASELINE_TRIAL

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

ModelKey = int | str
"""A trial's number, or the description of another model."""

TIMEOUT_VARIABLE = "CONVSEARCH_ENGINE_TIMEOUT_SECONDS"
_DEFAULT_TIMEOUT_SECONDS = 60
_BASELINE_RETRY_COUNT = 1  # dropping one of the original's engines can raise every later speedup


class EngineSupervisor:
    """Records which engine has failed on which model, and does not open that pair again."""

    def __init__(self) -> None:
        self._timeout_seconds = parse_number(os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT_SECONDS))
        if not self._timeout_seconds > 0:
            raise InputError(f"{TIMEOUT_VARIABLE} must be above 0 seconds, got {os.environ[TIMEOUT_VARIABLE]}.")
        self._failures: dict[tuple[ModelKey, str], EngineFailure] = {}

    def list_failures(self) -> list[EngineFailure]:
        """Return the failures in the order in which they occurred."""
        return list(self._failures.values())

    def has_failed(self, model: ModelKey, engine: str) -> bool:
        return (model, engine) in self._failures

    def filter_engines(self, model: ModelKey, engines: Iterable[str]) -> list[str]:
        """Return the engines that have not failed on the model."""
        return [engine for engine in engines if not self.has_failed(model, engine)]

    def require_engines(self, model: ModelKey, engines: list[str]) -> list[str]:
        """Return `filter_engines`, or raise EngineCrashError if none is left."""
        if usable_engines := self.filter_engines(model, engines):
            return usable_engines
        causes = ", and ".join(f"{engine} {self._failures[model, engine].cause}" for engine in dict.fromkeys(engines))
        raise EngineCrashError(f"no engine is left to run {EngineFailure.describe_model(model)}: {causes}")

    def retry_after_failures(self, operation: Callable[[], Result]) -> Result:
        """Call `operation` again for as long as it ends in a new failure. It must avoid the failures that are known."""
        while True:
            failure_count = len(self._failures)
            try:
                return operation()
            except EngineCrashError:
                if len(self._failures) == failure_count:
                    raise

    def open_graph(self, model: ModelKey, graph: Graph, threads: int, engine: str) -> Runner:
        """Return the graph's runner. The native engine is isolated only where it calls ONNX Runtime."""
        create_runner = partial(open_graph, graph, threads, engine)
        if engine == NATIVE_ENGINE and not any(isinstance(node, OnnxSubgraph) for node in graph.nodes):
            return create_runner()
        model_bytes = sum(array.nbytes for array in graph.arrays.values())
        return self._isolate_runner(model, engine, create_runner, model_bytes, graph.values[INPUT].shape)

    def open_onnx(
        self, model: ModelKey, content: bytes, threads: int, engine: str, input_shape: tuple[int, ...] | None = None
    ) -> Runner:
        """Return the ONNX model's runner. It is scored and timed at `input_shape`, by default the run's."""
        create_runner = partial(open_onnx, engine, content, threads)
        return self._isolate_runner(model, engine, create_runner, len(content), input_shape)

    def _isolate_runner(
        self,
        model: ModelKey,
        engine: str,
        create_runner: Callable[[], Runner],
        model_bytes: int,
        input_shape: tuple[int, ...] | None,
    ) -> Runner:
        self.require_engines(model, [engine])
        retry_count = _BASELINE_RETRY_COUNT if model == BASELINE_TRIAL else 0
        on_failure = partial(self._record_failure, model, engine)
        timeout_seconds = self._timeout_seconds + TIMEOUT_SECONDS_PER_BYTE * model_bytes
        return IsolatedRunner(engine, create_runner, timeout_seconds, input_shape, on_failure, retry_count)

    def _record_failure(self, model: ModelKey, engine: str, cause: str) -> None:
        self._failures[model, engine] = EngineFailure(model, engine, cause)
        # Where no handler is set, as in `search bench`, Python prints a warning to standard error.
        logger.warning("%s", self._failures[model, engine])
