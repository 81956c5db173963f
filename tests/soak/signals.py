"""Sends SIGINT and SIGTERM in each stage, and during one long torch call."""

import signal
import time

from tests.search.conftest import TINY
from tests.soak.running import read_completed_trials, signal_and_wait, start_command, wait_for_line

# The status line to wait for, and the delay in seconds after it.
_SIGNAL_POINTS = (("Training the original", 0.5), ("Trial 0", 0), ("Searching", 1), ("Trial", 2))
_LARGE_MODEL_OVERRIDES = [
    "--set=model.name=torchvision/resnet50",
    "--set=model.pretrained=false",
    "--set=data.size=224",
    "--set=data.limit=200",
]


def run_check(directory):
    exit_seconds = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        run_path = directory / signal_number.name
        for status_line, delay_seconds in _SIGNAL_POINTS:
            with start_command("run", TINY, "--out", run_path, "--trials", 50) as process:
                wait_for_line(process, status_line)
                time.sleep(delay_seconds)
                seconds, stdout = signal_and_wait(process, signal_number)
            assert ("is on the front" in stdout) == bool(read_completed_trials(run_path))
            exit_seconds.append(seconds)
    with start_command("run", TINY, "--out", directory / "large", *_LARGE_MODEL_OVERRIDES) as process:
        wait_for_line(process, "Training the original")
        seconds, _ = signal_and_wait(process, signal.SIGTERM)
        exit_seconds.append(seconds)
    assert max(exit_seconds) < 5, exit_seconds
    return f"stopped in {', '.join(f'{seconds:.1f}' for seconds in exit_seconds)} s"
