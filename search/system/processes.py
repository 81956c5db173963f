"""Lists, suspends and kills the processes that a search has started, and moves threads between cores."""

import ctypes
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import psutil

_PR_SET_PDEATHSIG = 1
_WORKER_TITLE_PREFIX = "ray::"


def list_descendants() -> list[psutil.Process]:
    return list(psutil.Process().children(recursive=True))


def kill_processes(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def die_with_parent(_: object = None) -> None:
    """Have Linux kill this child process when the thread that started it exits.

    After a kill -9 of the parent, it would otherwise continue to write and to hold the run's lock.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


@contextmanager
def suspend_workers(processes: Iterable[psutil.Process] | None = None) -> Iterator[None]:
    """Suspend this search's workers during a timing. Waiting for their trials to end would leave cores idle."""
    if processes is None:
        processes = list_descendants()
    with ExitStack() as stack:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith(_WORKER_TITLE_PREFIX):
                    stack.callback(_resume_process, process)
                    process.suspend()
        yield


def _resume_process(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.resume()


def get_current_core() -> int | None:
    """Return the core on which this thread runs, or None if the platform cannot move threads."""
    return int(ctypes.CDLL(None).sched_getcpu()) if hasattr(os, "sched_setaffinity") else None


def move_to_core(core: int | None) -> None:
    """Migrate this thread to `core`, if its affinity mask allows that. The scheduler may move it again later."""
    if core is None or core == get_current_core():
        return
    allowed_cores = os.sched_getaffinity(0)
    if core in allowed_cores:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed_cores)


@cache
def count_cores() -> int:
    """Return the number of cores that this process may use, within a container's quota."""
    import joblib

    return int(joblib.cpu_count())
