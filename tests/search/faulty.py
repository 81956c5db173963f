"""A user's loss that injects each `N-NAME.fault` beside it into one trial, and logs reads of the test images."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

DIRECTORY = Path(__file__).parent
_trial_state = threading.local()  # each trial runs in a new thread


def _log_test_read(event, arguments):
    if event == "open" and arguments[1] in ("r", "rb") and Path(str(arguments[0])).match("data/test-*"):
        with (DIRECTORY / "test-reads.txt").open("a") as file:
            print(time.time(), file=file)


sys.addaudithook(_log_test_read)


def _claim_fault():
    """Return the name of the next fault that no trial has claimed, or None."""
    for path in sorted(DIRECTORY.glob("*.fault")):
        try:
            path.rename(path.with_suffix(".done"))
        except FileNotFoundError:  # the other worker has claimed it
            continue
        return path.stem.partition("-")[2]
    return None


def loss(outputs, targets):
    if threading.current_thread() is not threading.main_thread() and not hasattr(_trial_state, "fault"):
        _trial_state.fault = _claim_fault()
    fault = getattr(_trial_state, "fault", None)
    if fault == "hang":
        time.sleep(1000)
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    elif fault == "raise":
        raise KeyError("\x1b[2Jinjected fault")
    cross_entropy = torch.nn.functional.cross_entropy(outputs, targets)
    return cross_entropy * torch.nan if fault == "nan" else cross_entropy
