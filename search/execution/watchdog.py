"""Raises when a trial hangs. A slow trial is not affected, since ConvSearch's stack frames keep advancing in it."""

import faulthandler
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from types import FrameType
from typing import TextIO, TypeVar

import torch

from search.config.user_code import find_user_line

Result = TypeVar("Result")
_PACKAGES = ("search", "spaces", "layers")
# The timeout is counted in polls and not in seconds, so that it excludes the time for which a worker is suspended.
_POLLS_PER_TIMEOUT = 20
_STDERR_DESCRIPTOR = 2


class TrialTimeoutError(Exception):
    """A trial has made no progress. Its thread cannot be stopped, so its process must end."""


def run_with_watchdog(
    function: Callable[[], Result], stall_timeout: float, crash_log: TextIO | int = _STDERR_DESCRIPTOR
) -> Result:
    """Return `function()`, called in a new thread. Raise TrialTimeoutError if it stalls for `stall_timeout` seconds."""
    future: Future[Result] = Future()
    torch_thread_count = torch.get_num_threads()

    def resolve_future() -> None:
        torch.set_num_threads(torch_thread_count)
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=resolve_future, daemon=True)
    thread.start()
    previous_positions = _sample_frame_positions()
    stalled_poll_count = 0
    try:
        while stalled_poll_count < _POLLS_PER_TIMEOUT:
            # A hang that holds the GIL would stop this loop too.
            faulthandler.dump_traceback_later(60 + 2 * stall_timeout, exit=True, file=crash_log)
            if wait([future], stall_timeout / _POLLS_PER_TIMEOUT).done:
                return future.result()
            positions = _sample_frame_positions()
            stalled_poll_count = stalled_poll_count + 1 if positions == previous_positions else 0
            previous_positions = positions
    finally:
        faulthandler.cancel_dump_traceback_later()
    raise _create_timeout_error(thread, stall_timeout)


def _create_timeout_error(thread: threading.Thread, stall_timeout: float) -> TrialTimeoutError:
    """Return the error for a stalled thread, with that thread's stack as a note."""
    frame = sys._current_frames()[thread.ident or 0]
    stack = list(traceback.walk_stack(frame))
    location = find_user_line(reversed(stack)) or f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
    error = TrialTimeoutError(f"it made no progress for {stall_timeout:g} s (budget.patience), at {location}")
    error.add_note("Stack of the stalled thread:\n" + "".join(traceback.format_stack(frame)))
    return error


def _sample_frame_positions() -> set[tuple[FrameType, int]]:
    """Return each of ConvSearch's frames in the other threads, with its instruction offset.

    The result references the frames, so that a later call cannot reuse one's address and compare equal.
    """
    top_frames = [frame for thread_id, frame in sys._current_frames().items() if thread_id != threading.get_ident()]
    positions = set()
    for top_frame in top_frames:
        for frame, _ in traceback.walk_stack(top_frame):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in _PACKAGES:
                positions.add((frame, frame.f_lasti))
    return positions
