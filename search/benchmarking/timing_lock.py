"""The file lock that serializes the timings of one user's concurrent searches."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from search.system.cache import get_cache_directory
from search.system.processes import suspend_workers

_MAX_HOLD_SECONDS = 60  # a process that holds the lock for longer may have been suspended


@contextmanager
def hold_timing_lock(max_wait_seconds: float = math.inf) -> Iterator[None]:
    """Hold the lock for the block, which runs without it if the wait times out."""
    with ExitStack() as stack:
        with suppress(OSError):  # a timeout, or a host without a writable cache directory
            timeout = min(_get_remaining_hold_seconds(), max(0, max_wait_seconds)) + 0.1
            stack.enter_context(FileLock(_get_lock_directory() / ".lock", timeout))
            _get_lock_directory().touch()  # its modification time is the start of the hold
        yield


def wait_for_timing_lock() -> None:
    """Suspend this search's workers while another process holds the lock, for up to _MAX_HOLD_SECONDS."""
    lock = FileLock(_get_lock_directory() / ".lock")
    try:
        with lock.acquire(0):
            pass
    except Timeout:
        with suspend_workers(), suppress(Timeout), lock.acquire(_get_remaining_hold_seconds()):
            pass


@cache
def _get_lock_directory() -> Path:
    return get_cache_directory("timing", "turn", 1)


def _get_remaining_hold_seconds() -> float:
    directory = _get_lock_directory()
    directory.mkdir(parents=True, exist_ok=True)
    held_seconds = time.time() - directory.stat().st_mtime
    return max(0, _MAX_HOLD_SECONDS - held_seconds)
