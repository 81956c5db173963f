"""A trial that allocates memory until Ray kills it. Ray's threshold is lowered, so the machine never runs out."""

import os

import psutil

import search
from tests.search.conftest import TINY, run_command, write_file

_HEADROOM_BYTES = 5 * 2**30
# Only the first trial allocates, since it removes the marker file. The teacher trains in the main thread.
_ALLOCATING_LOSS = f"""
import threading, time, torch
from contextlib import suppress
from pathlib import Path

def loss(outputs, targets):
    if threading.current_thread() is not threading.main_thread():
        with suppress(FileNotFoundError):
            Path(__file__).with_name("marker").unlink()
            tensors = []
            for _ in range({_HEADROOM_BYTES} // 2**28):
                tensors.append(torch.ones(2**26))
                time.sleep(0.2)
    return torch.nn.functional.cross_entropy(outputs, targets)
"""


def run_check(directory):
    write_file(directory, _ALLOCATING_LOSS, "allocating.py")
    (directory / "marker").touch()
    study_path = write_file(directory, TINY.read_text() + "task: {loss: allocating.py:loss}\n")
    memory = psutil.virtual_memory()
    assert memory.available > 2 * _HEADROOM_BYTES, "this check needs 10 GB of free memory"
    threshold = (memory.total - memory.available + _HEADROOM_BYTES) / memory.total
    environment = os.environ | {"RAY_memory_usage_threshold": str(threshold)}
    process = run_command("run", study_path, "--trials", 12, cwd=directory, env=environment)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    results = search.front(directory / "runs" / "study")
    assert results.failures, process.stderr
    assert all("ran out of memory" in cause for cause in results.failures.values()), process.stderr
    assert results.front[-1].test_accuracy and results.trials[-1].trial > max(results.failures)
    return f"{len(results.failures)} failed and {len(results.trials)} completed"
