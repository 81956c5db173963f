"""Runs 500 plans, and tracks the memory of all the search's processes and the size of its run directory."""

import re
from contextlib import suppress

import psutil

from tests.search.conftest import TINY
from tests.soak.running import assert_run_complete, list_child_processes, start_command

PLAN_COUNT = 500
_SAMPLE_INTERVAL = 50  # plans
_OVERRIDES = ["--set=train.images=64", "--set=train.rungs=1", "--set=data.validation=100", "--set=space[0].per=layer"]


def _measure_memory_mb(process):
    total_bytes = 0
    for member in (psutil.Process(process.pid), *list_child_processes(process)):
        with suppress(psutil.NoSuchProcess):
            total_bytes += member.memory_full_info().pss
    return round(total_bytes / 1e6)


def run_check(directory):
    run_path = directory / "run"
    memory_mb = {}
    with start_command("run", TINY, "--out", run_path, "--trials", PLAN_COUNT, *_OVERRIDES) as process:
        for line in process.stderr:
            match = re.search(r"(\d+) of \d+ plans", line)
            plan_count = int(match[1]) if match else 0
            if plan_count > 0 and plan_count % _SAMPLE_INTERVAL == 0:
                memory_mb[plan_count] = _measure_memory_mb(process)
                print(f"  {plan_count} plans: {memory_mb[plan_count]} MB", flush=True)
        assert process.wait() == 0, line
    assert_run_complete(run_path, PLAN_COUNT)
    checkpoint_count = len(list(run_path.glob("trials/*/model.safetensors")))
    assert checkpoint_count < 80, checkpoint_count
    assert memory_mb[PLAN_COUNT - _SAMPLE_INTERVAL] < 1.1 * memory_mb[100], memory_mb
    size_mb = sum(file.stat().st_size for file in run_path.rglob("*")) / 1e6
    return f"MB of memory by plan {memory_mb}; {checkpoint_count} trials kept weights, in a run of {size_mb:.0f} MB"
