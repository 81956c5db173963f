"""Starts, watches and stops the child process in which an engine runs. Each engine has one, which is reused."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import LifoQueue
from tempfile import TemporaryFile
from typing import Any

from layers.errors import ExecutionError

logger = logging.getLogger(__name__)

MAX_CONCURRENT_CALLS = 4  # in one process; further calls wait
_POLL_SECONDS = 0.25
_MAX_LOGGED_BYTES = 4000
# With -P, a user's layers.py in the working directory does not shadow ours.
_COMMAND = (sys.executable, "-P", "-c", "from search.benchmarking.engine_server import main; main()")


class EngineCrashError(ExecutionError):
    """An engine's process has died or hung on a model."""


@dataclass(eq=False)
class _PendingCall:
    timeout_seconds: float
    waited_seconds: float = 0  # counted in polls, which excludes the time for which the search is suspended


class EngineProcess:
    """A running `engine_server`. It is thread-safe."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.cpu_seconds = 0.0  # as of the last reply
        self.unused_model_ids: deque[int] = deque()  # finalizers only append, since they may run during a call
        self._idle_connections: LifoQueue[Connection] = LifoQueue()
        self._pending_calls: set[_PendingCall] = set()
        self._stop_requested = threading.Event()
        self._exit_cause = ""
        started: Future[subprocess.Popen[bytes]] = Future()
        # Linux kills the child when the thread that started it ends, so that must not be the caller's thread.
        self._watchdog = threading.Thread(target=self._run_child, args=(started,), daemon=True)
        self._watchdog.start()
        self._child = started.result()

    @property
    def is_running(self) -> bool:
        return not self._stop_requested.is_set() and self._child.poll() is None

    def call(self, timeout_seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)` from the child. Raise EngineCrashError if it dies or times out."""
        connection = self._idle_connections.get()
        pending_call = _PendingCall(timeout_seconds)
        self._pending_calls.add(pending_call)
        try:
            connection.send((function, *arguments))
            reply = connection.recv()
        except (EOFError, OSError):
            self._watchdog.join()
            raise EngineCrashError(self._exit_cause) from None
        except BaseException:  # an interrupt leaves part of a message in the connection
            self.stop()
            raise
        finally:
            self._pending_calls.discard(pending_call)
            self._idle_connections.put(connection)
        self.cpu_seconds = max(self.cpu_seconds, reply.cpu_seconds)
        if reply.error:
            raise reply.error
        return reply.result

    def stop(self) -> None:
        self._stop_requested.set()
        self._watchdog.join()

    def _run_child(self, started: "Future[subprocess.Popen[bytes]]") -> None:
        with ExitStack() as stack:
            try:
                output = stack.enter_context(TemporaryFile())
                child = self._start_child(output.fileno())
            except Exception as error:  # raised in the constructor
                started.set_exception(error)
                return
            started.set_result(child)
            self._exit_cause = self._wait_for_exit(child)
            child.kill()
            child.wait()
            if not self._stop_requested.is_set():
                output.seek(max(0, output.seek(0, os.SEEK_END) - _MAX_LOGGED_BYTES))
                text = output.read().decode(errors="replace")
                logger.info("The process of %s %s. Its last output:\n%s", self.engine, self._exit_cause, text)

    def _start_child(self, output_descriptor: int) -> "subprocess.Popen[bytes]":
        with ExitStack() as stack:
            descriptors = []
            for _ in range(MAX_CONCURRENT_CALLS):
                parent_socket, child_socket = socket.socketpair()
                for end in (parent_socket, child_socket):
                    end.setblocking(True)  # the user's code may have set a default timeout
                self._idle_connections.put(Connection(parent_socket.detach()))
                descriptors.append(stack.enter_context(child_socket).fileno())
            return subprocess.Popen(
                [*_COMMAND, *map(str, (os.getpid(), *descriptors))],
                stdin=subprocess.DEVNULL,
                stdout=output_descriptor,
                stderr=output_descriptor,
                pass_fds=descriptors,
                process_group=0,  # Ctrl-C must not look like a crash
            )

    def _wait_for_exit(self, child: "subprocess.Popen[bytes]") -> str:
        """Block until the child has exited or must be killed, and return the cause."""
        while not self._stop_requested.wait(_POLL_SECONDS):
            if (status := child.poll()) is not None:
                return _describe_exit_status(status)
            for call in self._pending_calls.copy():
                call.waited_seconds += _POLL_SECONDS
                if call.waited_seconds > call.timeout_seconds:
                    return f"did not respond for {call.timeout_seconds:.0f} s"
        return "was stopped"


def _describe_exit_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    name = names.get(-status, f"signal {-status}")
    return f"was killed by {name}" if name in ("SIGKILL", "SIGTERM") else f"crashed with {name}"


class EngineProcessPool:
    """The current process of each engine."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the processes without stopping them, as a fork must."""
        self._processes: dict[str, EngineProcess] = {}
        self._retired_cpu_seconds = 0.0
        self._scope_count = 0
        self._lock = threading.Lock()

    @property
    def cpu_seconds(self) -> float:
        """The CPU time that all processes have reported, including those that have ended."""
        with self._lock:
            return self._retired_cpu_seconds + sum(process.cpu_seconds for process in self._processes.values())

    def get_process(self, engine: str) -> EngineProcess:
        """Return the engine's process, which is started if none is running."""
        with self._lock:
            if engine in self._processes and not self._processes[engine].is_running:
                self._retire_process(engine)
            if engine not in self._processes:
                self._processes[engine] = EngineProcess(engine)
            return self._processes[engine]

    @contextmanager
    def scope_processes(self) -> Iterator[None]:
        """Stop all processes when the last open scope ends. Outside any scope, they end with this process."""
        with self._lock:
            self._scope_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._scope_count -= 1
                if self._scope_count <= 0:
                    for engine in list(self._processes):
                        self._retire_process(engine)

    def _retire_process(self, engine: str) -> None:
        process = self._processes.pop(engine)
        process.stop()
        self._retired_cpu_seconds += process.cpu_seconds


ENGINE_PROCESSES = EngineProcessPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ENGINE_PROCESSES.reset)
