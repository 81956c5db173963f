"""Sends SIGKILL at 30 seeded moments: while a run prepares, trains and times, and while it is exported."""

import json
import time
from collections import Counter
from contextlib import suppress
from random import Random

import psutil

import layers
from search.system.processes import kill_processes
from tests.search.conftest import TINY, run_command
from tests.soak.running import (
    assert_run_complete,
    list_child_processes,
    read_completed_trials,
    start_command,
    wait_for_exit,
    wait_for_line,
)

PLAN_COUNT = 100
# The stage, the status line to wait for, the maximum delay in seconds after it, and the number of kills.
# Without a maximum delay, the kill follows the suspension of a worker for a timing.
KILL_POINTS = [
    ("preparation", "Decoding the images", 0.3, 2),
    ("preparation", "Training the original", 3, 2),
    ("preparation", "Preparing the original", 3, 2),
    ("preparation", "measuring each layer", 1, 2),
    ("training", "Searching", 10, 3),
    ("training", "Trial", 3, 7),
    ("timing", "Trial", None, 4),
    ("timing", "Timing the front again", 1, 3),
]
_EXPORT_KILL_COUNT = 5


def _is_suspended(process):
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def _wait_for_suspended_worker(process):
    while not any(map(_is_suspended, list_child_processes(process))):
        assert process.poll() is None
        time.sleep(0.02)


def kill_command(process):
    """Kill only the command, assert that its workers exit even if suspended, and return all its descendants."""
    descendants = list_child_processes(process)
    workers = []
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            if "".join(descendant.cmdline()).startswith("ray::ImplicitFunc"):
                workers.append(descendant)
    assert process.poll() is None, "the command exited before the kill"
    process.kill()
    process.wait()
    assert not wait_for_exit(workers, 10)
    return descendants


def _kill_raylet(arguments):
    """Assert that the command reports the death of its raylet, and return its descendants."""
    with start_command(*arguments) as process:
        wait_for_line(process, "Searching")
        wait_for_line(process, "Trial")
        descendants = list_child_processes(process)
        kill_processes(descendant for descendant in descendants if descendant.name() == "raylet")
        _, stderr = process.communicate(timeout=30)
    assert process.returncode == 1 and "Ray's raylet has died" in stderr and "Traceback" not in stderr, stderr
    return descendants


def _kill_runs(run_path, random):
    """Kill and resume a run at each kill point, then finish it. Return the descendants of the killed commands."""
    overrides = ["--set", "train.images=320", "--set", "budget.keep=5"]
    arguments = ["run", TINY, "--out", run_path, "--trials", PLAN_COUNT, *overrides]
    previous_trials = {}
    descendants = []
    for stage, status_line, max_delay_seconds, kill_count in KILL_POINTS:
        for attempt in range(kill_count):
            with start_command(*arguments) as process:
                # An earlier attempt may have completed a short stage, whose status line is then not printed again.
                may_be_complete = stage == "preparation" and attempt > 0
                wait_for_line(process, "" if may_be_complete else status_line)
                if max_delay_seconds is None:
                    _wait_for_suspended_worker(process)
                time.sleep(random.uniform(0, max_delay_seconds or 0.1))
                descendants += kill_command(process)
            trials = read_completed_trials(run_path)
            assert previous_trials.items() <= trials.items()
            previous_trials = trials
            print(f"  killed after {status_line!r}, with {len(trials)} trials kept", flush=True)
        if stage == "training" and status_line == "Trial":
            descendants += _kill_raylet(arguments)
    process = run_command(*arguments)
    assert process.returncode == 0, process.stderr
    assert previous_trials.items() <= read_completed_trials(run_path).items()
    assert_run_complete(run_path, PLAN_COUNT)
    return descendants


def _kill_exports(run_path, export_path, random):
    """Kill several exports, then finish one. Return the descendants of the killed commands."""
    arguments = ["export", run_path, "--to", export_path, "--max-drop", 100]
    descendants = []
    for _ in range(_EXPORT_KILL_COUNT):
        with start_command(*arguments) as process:
            time.sleep(random.uniform(0.4, 4))
            descendants += kill_command(process)
        assert not export_path.exists()
    process = run_command(*arguments)
    assert process.returncode == 0, process.stderr
    assert list(export_path.parent.iterdir()) == [export_path]
    assert json.loads((export_path / "manifest.json").read_text())["checked"]
    assert layers.load(export_path)
    return descendants


def run_check(directory):
    random = Random(0)
    descendants = _kill_runs(directory / "run", random)
    descendants += _kill_exports(directory / "run", directory / "exports/out", random)
    kill_processes(wait_for_exit(descendants, 0))  # two of Ray's agents take a minute to exit by themselves
    kill_counts = Counter()
    for stage, _, _, kill_count in KILL_POINTS:
        kill_counts[stage] += kill_count
    kill_counts["export"] = _EXPORT_KILL_COUNT
    return ", ".join(f"{count} in {stage}" for stage, count in kill_counts.items())
