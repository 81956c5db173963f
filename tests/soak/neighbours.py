"""Runs a study under intermittent CPU load, and two studies concurrently. Each is then timed on the idle machine."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

import search
from search.system.processes import count_cores
from tests.search.conftest import TINY, run_command
from tests.soak.running import assert_run_complete, start_command, wait_for_line

_LOAD_SCRIPT = """
import sys, time, numpy
busy_seconds, idle_seconds = map(float, sys.argv[1:])
block = numpy.ones(2**22)
print(flush=True)
while True:
    while time.time() % (busy_seconds + idle_seconds) < busy_seconds:
        block += 1
    time.sleep(0.02)
"""


@contextmanager
def generate_cpu_load(busy_seconds, idle_seconds):
    """Load every core for `busy_seconds` and release it for `idle_seconds`, repeatedly, until the block ends."""
    with ExitStack() as stack:
        for _ in range(2 * count_cores()):
            process = subprocess.Popen(
                [sys.executable, "-c", _LOAD_SCRIPT, str(busy_seconds), str(idle_seconds)], stdout=subprocess.PIPE
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            process.stdout.readline()  # waits until the process has started
        yield


def _measure_max_speedup_error(run_path):
    """Return the largest relative error of the recorded speedups, against a timing on the idle machine."""
    recorded = search.front(run_path)
    assert not [point.trial for point in recorded.trials if point.disturbed]
    retimed = search.bench(run_path).trials
    return max(abs(recorded.get_point(point.trial).speedup / point.speedup - 1) for point in retimed)


def run_check(directory):
    loaded_run = directory / "loaded"
    with generate_cpu_load(busy_seconds=4, idle_seconds=4):
        process = run_command("run", TINY, "--out", loaded_run)
        assert process.returncode == 0, process.stderr

    first_run = directory / "first"
    second_run = directory / "second"
    first_arguments = ["run", TINY, "--out", first_run, "--trials", 10, "--set", "seed=3"]
    second_arguments = ["run", TINY, "--out", second_run, "--trials", 10, "--set", "seed=5"]
    with start_command(*first_arguments) as first_process, start_command(*second_arguments) as second_process:
        wait_for_line(first_process, "Loading")
        assert "Another search is running" in run_command(*first_arguments).stderr
        assert (first_process.wait(), second_process.wait()) == (0, 0)
    assert_run_complete(first_run, 10)
    assert_run_complete(second_run, 10)
    errors = ", ".join(f"{_measure_max_speedup_error(path):.0%}" for path in (loaded_run, first_run, second_run))
    return f"no timing was marked as disturbed; the fronts' speedups were within {errors} of the idle machine's"
