"""The program of an engine's child process, which holds models and answers requests. Imports no torch.

A request is a function and its arguments, pickled. The only peer is the parent process.
"""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from layers.backends.errors import translate_engine_errors
from layers.backends.registry import Runner
from layers.errors import ConvSearchError
from search.system.processes import die_with_parent

_runners: dict[int, Runner] = {}  # by model ID
_batch_streams: dict[int, Iterator[Any]] = {}


@dataclass(frozen=True)
class Reply:
    result: Any
    error: Exception | None
    cpu_seconds: float  # of this process since its start


def open_model(model_id: int, create_runner: Callable[[], Runner]) -> None:
    _runners[model_id] = create_runner()


def close_model(model_id: int) -> None:
    _runners.pop(model_id, None)
    _batch_streams.pop(model_id, None)


def store_batches(model_id: int, batches: list[Any]) -> None:
    _batch_streams[model_id] = cycle(batches)


def apply_to_model(model_id: int, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_runners[model_id], *arguments)


def apply_to_model_and_batches(model_id: int, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_runners[model_id], _batch_streams[model_id], *arguments)


def run_model(runner: Runner, images: Any, engine: str) -> Any:
    with translate_engine_errors(engine):
        return runner(images)


def main() -> None:
    """Serve each connection in its own thread. The arguments are the parent's ID and the connections' descriptors."""
    parent_id, *descriptors = map(int, sys.argv[1:])
    if sys.platform == "linux":  # a hung engine would not notice that its connections have closed
        die_with_parent()
    if os.getppid() != parent_id:
        return
    faulthandler.enable(all_threads=False)
    connections: list[Connection] = [Connection(descriptor) for descriptor in descriptors]
    for connection in connections[:-1]:
        threading.Thread(target=_serve_connection, args=(connection,), daemon=True).start()
    _serve_connection(connections[-1])


def _serve_connection(connection: Connection) -> NoReturn:
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                connection.send(_execute_request(*connection.recv()))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _execute_request(function: Callable[..., Any], *arguments: Any) -> Reply:
    try:
        return Reply(function(*arguments), None, time.process_time())
    except ConvSearchError as error:
        return Reply(None, error, time.process_time())
    except Exception as error:  # to unpickle an engine's own exception, the parent would have to import the engine
        portable_error = RuntimeError(f"{type(error).__name__}: {error}")
        portable_error.add_note(traceback.format_exc())
        return Reply(None, portable_error, time.process_time())
