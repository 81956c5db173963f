"""Runs scripted trials on real Ray, and prints their outcomes as JSON. A spec's source says what its worker does."""

import ctypes
import json
import os
import sys
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import search  # noqa: F401  (configures Ray before it is imported)
from search.storage.records import TrialSpec

IDLE_POLLS_BETWEEN_BATCHES = 5


@dataclass(frozen=True)
class WorkerInfo:
    """The outcome of a scripted trial that succeeds."""

    pid: int
    device: str


def run_scripted_trial(directory, spec, device):
    if spec.source == "pair":  # returns only when another worker runs at the same time
        Path(directory, str(os.getpid())).touch()
        while len(list(Path(directory).iterdir())) < 2:
            time.sleep(0.05)
    elif spec.source == "segfault":
        ctypes.string_at(0)
    elif spec.source == "raise":
        raise ImportError("no such library")
    return WorkerInfo(os.getpid(), device)


class ScriptedDriver:
    """Proposes each batch of trials once the previous batch has ended and Tune has had time to remove idle workers."""

    def __init__(self, batches):
        self.batches = batches
        self.queue = []
        self.live_count = 0
        self.idle_poll_count = 0
        self.outcomes = []

    def propose_trial(self, worker_count):
        if not self.queue:
            return None
        self.live_count += 1
        return TrialSpec(self.queue.pop(0), {}, {})

    def on_trial_result(self, spec, outcome):
        self.live_count -= 1
        self.outcomes.append(asdict(outcome))

    def poll(self, is_busy, is_idle):
        if self.live_count or self.queue:
            return True
        self.idle_poll_count += 1
        if self.idle_poll_count % IDLE_POLLS_BETWEEN_BATCHES:
            return True
        if self.batches:
            self.queue = self.batches.pop(0)
        return bool(self.queue)


def main(directory, batches):
    from ray._private import ray_constants

    from search.execution.local import start_local_ray
    from search.execution.ray_tune import run_trials
    from search.execution.resources import ResourceAllocation
    from tests.search.scripted_trials import run_scripted_trial  # by its importable name, for the workers

    assert not ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    driver = ScriptedDriver(batches)
    initial_allocation = ResourceAllocation(worker_count=1, cpus=1, gpus=0.5, capacity=1)
    grown_allocation = ResourceAllocation(worker_count=2, cpus=1, gpus=0.5, capacity=2)
    with start_local_ray(num_cpus=2, num_gpus=1):  # a GPU that the workers cannot see
        run_trials(partial(run_scripted_trial, directory), driver, initial_allocation, lambda _: grown_allocation)
    print(json.dumps(driver.outcomes))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
