"""Runs experiments in a process pool, and stores each result so that an interrupted command resumes."""

import json
import multiprocessing
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.papers.workspace import Workspace
from search.system.atomic import write_json
from search.system.processes import count_cores

Result = dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    label: str
    function: Callable[..., Result]  # called with the workspace and with `params` as keyword arguments
    params: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "-".join([self.label, *(f"{key}={value}" for key, value in self.params.items())])

    def get_result_path(self, workspace: Workspace) -> Path:
        return workspace.directory / f"{self.name}.json"

    def read_result(self, workspace: Workspace) -> Result:
        return dict(json.loads(self.get_result_path(workspace).read_bytes()))


def repeat_over_seeds(label: str, function: Callable[..., Result], seed_count: int, **params: Any) -> list[Experiment]:
    return [Experiment(label, function, params | {"seed": seed}) for seed in range(seed_count)]


def read_values(workspace: Workspace, experiments: Iterable[Experiment], key: str) -> list[Any]:
    return [experiment.read_result(workspace)[key] for experiment in experiments]


def run_experiments(workspace: Workspace, experiments: Sequence[Experiment], worker_count: int | None = None) -> None:
    """Run the experiments that have no result yet, by default one per core."""
    pending = [experiment for experiment in experiments if not experiment.get_result_path(workspace).exists()]
    with ProcessPoolExecutor(worker_count or count_cores(), multiprocessing.get_context("spawn")) as pool:
        try:
            futures = [pool.submit(_run_experiment, workspace, experiment) for experiment in pending]
            for count, future in enumerate(as_completed(futures), 1):
                print(f"{count} of {len(pending)}: {future.result()}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)


def _run_experiment(workspace: Workspace, experiment: Experiment) -> str:
    torch.set_num_threads(1)
    torch.manual_seed(experiment.params.get("seed", 0))
    start_time = time.monotonic()
    result = experiment.function(workspace, **experiment.params)
    seconds = time.monotonic() - start_time
    write_json(experiment.get_result_path(workspace), result | {"seconds": seconds})
    return f"{experiment.name}, {seconds:.0f} s"
