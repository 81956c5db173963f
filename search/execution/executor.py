"""The interfaces between a search and the hosts that run its trials."""

from typing import Protocol

from layers.errors import InputError
from search.benchmarking.target import MeasurementTarget
from search.config.study import StudyConfig
from search.execution.file_sync import RunPaths
from search.storage.records import TrialOutcome, TrialSpec


class TrialDriver(Protocol):
    """The search, as an executor calls it."""

    def propose_trial(self, worker_count: int) -> TrialSpec | None:
        """Return the next trial, or None if there is none at present."""

    def on_trial_result(self, spec: TrialSpec, outcome: TrialOutcome) -> None:
        """Receive the outcome of a proposed trial."""

    def poll(self, is_busy: bool, is_idle: bool) -> bool:
        """Do the driver's periodic work, and return False to stop all trials. Called many times a second.

        `is_busy` is true if no worker is waiting for a trial, so that a long call delays none. `is_idle` is true if
        no trial is running or queued.
        """


class Executor(Protocol):
    """Provides the processes that train trials, and the host that measures them."""

    def create_target(self, paths: RunPaths) -> MeasurementTarget: ...

    def run_trials(self, paths: RunPaths, driver: TrialDriver) -> None:
        """Train the trials that `driver` proposes, until its `poll` returns False."""


def check_target_threads(config: StudyConfig, cpu_count: int, host_name: str) -> None:
    """Raise InputError if target.threads exceeds the CPUs of the host that measures latency."""
    threads = config.target.threads
    if threads > cpu_count:
        raise InputError(f"must be at most the {cpu_count} CPUs of {host_name}, got {threads}.", key="target.threads")
