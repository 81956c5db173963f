"""A model that runs in its engine's child process, where a crash cannot end this one."""

import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from layers.backends.registry import Runner
from search.benchmarking import engine_server
from search.benchmarking.engine_process import ENGINE_PROCESSES, EngineCrashError, EngineProcess

Result = TypeVar("Result")
Array = NDArray[np.float32]

TIMEOUT_SECONDS_PER_BYTE = 1e-6  # of a model and of a batch, so that slow calls are not mistaken for hangs

_model_ids = itertools.count()


class IsolatedRunner:
    """Opens the model on first use, and again when its process has been replaced. It is thread-safe."""

    def __init__(
        self,
        engine: str,
        create_runner: Callable[[], Runner],
        timeout_seconds: float,
        input_shape: tuple[int, ...] | None,
        on_failure: Callable[[str], None],
        retry_count: int = 0,
    ) -> None:
        """`create_runner` is pickled, and called in the child.

        A request that crashes the engine is repeated `retry_count` times in all. After that, `on_failure` gets the
        cause, and every use raises EngineCrashError.
        """
        self.engine = engine
        self.input_shape = input_shape
        self._create_runner = create_runner
        self._timeout_seconds = timeout_seconds
        self._on_failure = on_failure
        self._retry_count = retry_count
        self._model_id = next(_model_ids)
        self._lock = threading.Lock()
        self._process: EngineProcess | None = None  # in which the model is open
        self._stored_batches: list[Array] | None = None
        self._crashed_processes: set[EngineProcess] = set()  # concurrent calls all see one crash
        self._failure_cause = ""
        ENGINE_PROCESSES.get_process(engine)  # it starts up while this process continues

    def __call__(self, images: Array) -> Any:
        return self.execute(engine_server.run_model, images, self.engine)

    def execute(self, function: Callable[..., Result], batch: Array, *arguments: Any) -> Result:
        """Return `function(runner, batch, *arguments)`, called in the child."""
        result: Result = self._request(engine_server.apply_to_model, (function, batch, *arguments), batch.nbytes)
        return result

    def execute_on_stream(self, function: Callable[..., Result], batches: list[Array], *arguments: Any) -> Result:
        """Return `function(runner, cycle(batches), *arguments)`. The child keeps the iterator for the next call."""
        handler = engine_server.apply_to_model_and_batches
        result: Result = self._request(handler, (function, *arguments), batches[0].nbytes, batches)
        return result

    def _request(
        self,
        handler: Callable[..., Any],
        arguments: tuple[Any, ...],
        batch_bytes: int,
        batches: list[Array] | None = None,
    ) -> Any:
        timeout_seconds = self._timeout_seconds + TIMEOUT_SECONDS_PER_BYTE * batch_bytes
        while not self._failure_cause:
            process = self._get_process()
            try:
                self._upload_state(process, batches, timeout_seconds)
                return process.call(timeout_seconds, handler, self._model_id, *arguments)
            except EngineCrashError as error:
                self._record_crash(process, str(error))
        raise EngineCrashError(f"{self.engine} {self._failure_cause}")

    def _get_process(self) -> EngineProcess:
        """Return the engine's process. Before this model is opened in it, models that are no longer used are closed."""
        process = ENGINE_PROCESSES.get_process(self.engine)
        if process is self._process:
            return process
        # A crash here is not this model's.
        with suppress(EngineCrashError, IndexError):
            while True:
                process.call(self._timeout_seconds, engine_server.close_model, process.unused_model_ids.popleft())
        return ENGINE_PROCESSES.get_process(self.engine)

    def _upload_state(self, process: EngineProcess, batches: list[Array] | None, timeout_seconds: float) -> None:
        with self._lock:
            if process is not self._process:
                process.call(timeout_seconds, engine_server.open_model, self._model_id, self._create_runner)
                weakref.finalize(self, process.unused_model_ids.append, self._model_id)
                self._process = process
                self._stored_batches = None
            if batches is not None and batches is not self._stored_batches:
                process.call(timeout_seconds, engine_server.store_batches, self._model_id, batches)
                self._stored_batches = batches

    def _record_crash(self, process: EngineProcess, cause: str) -> None:
        with self._lock:
            self._crashed_processes.add(process)
            if len(self._crashed_processes) > self._retry_count and not self._failure_cause:
                self._failure_cause = cause
                self._on_failure(cause)
