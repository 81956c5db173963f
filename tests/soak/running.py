"""Starts, monitors and signals `search` as a subprocess, and checks the invariants of the run that it leaves."""

import json
import signal
import subprocess
import time
from contextlib import contextmanager
from functools import partial

import psutil

import search
from layers.ir.serialization import read_graph
from search.storage.reader import read_run
from search.storage.run_directory import RunDirectory
from search.system.processes import kill_processes
from tests.search.conftest import COMMAND


@contextmanager
def start_command(*arguments, **popen_options):
    """Start the command, and kill it and its descendants if it is still running when the block ends."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # If the tests run as a shell's background job, the command would inherit an ignored SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, preexec_fn=restore_sigint, **pipes, **popen_options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_processes([*list_child_processes(process), psutil.Process(process.pid)])


def list_child_processes(process):
    """Return all descendants of `process`, or none if it has exited."""
    try:
        return psutil.Process(process.pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def wait_for_line(process, text):
    """Read the command's stderr up to the first line that contains `text`."""
    lines = []
    for line in process.stderr:
        lines.append(line)
        if text in line:
            return
    raise AssertionError(f"the command exited before printing {text!r}:\n{''.join(lines)}")


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(processes, timeout_seconds):
    """Wait for `processes` to exit, and return those that are still alive after the timeout."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        processes = [process for process in processes if _is_alive(process)]
        if not processes or time.monotonic() >= deadline:
            return processes
        time.sleep(0.05)


def signal_and_wait(process, signal_number):
    """Send a signal and assert a clean exit. Return the seconds until the exit, and the command's stdout."""
    descendants = list_child_processes(process)
    start_time = time.monotonic()
    process.send_signal(signal_number)
    stdout, stderr = process.communicate()
    seconds = time.monotonic() - start_time
    assert process.returncode == 128 + signal_number, stderr
    assert "The same command resumes the run: search run " in stderr and "Traceback" not in stderr, stderr
    assert not wait_for_exit(descendants, 1)
    return seconds, stdout


def read_completed_trials(run_path):
    """Return each completed trial's plan and training image count, by trial number."""
    if not (run_path / "run.json").exists():
        return {}
    return {point.trial: (point.plan, point.train_images) for point in search.front(run_path).trials}


def assert_run_complete(run_path, plan_count):
    """Assert that every trial completed exactly once, and that its files can be read."""
    results, records = read_run(RunDirectory(run_path))
    assert not results.failures, results.failures
    assert sorted(records) == list(range(len(records)))
    specs = [record.spec for record in records.values()]
    identities = [json.dumps([spec.plan, spec.parent, spec.image_count], sort_keys=True) for spec in specs]
    assert len(set(identities)) == len(identities)
    assert sum(spec.parent is None for spec in specs) - 1 == plan_count  # the original model is not a plan
    for point in results.trials:
        if point.has_weights:
            assert read_graph(results.directory.get_trial_path(point.trial))
    assert all(point.test_accuracy for point in results.front)
    assert not list(run_path.rglob(".partial-*"))
