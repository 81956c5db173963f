"""Runs trials in Ray Tune, for a driver that proposes them one at a time."""

import os
import pickle
import re
import secrets
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from ray import tune
from ray.exceptions import RayTaskError

from layers.errors import ExecutionError
from search.execution import ray_compat, worker
from search.execution.crashes import describe_crash, fetch_crash_log
from search.execution.executor import TrialDriver
from search.execution.resources import ResourceAllocation
from search.execution.watchdog import TrialTimeoutError
from search.storage.records import TrialFailed, TrialOutcome, TrialSpec
from search.system.failures import describe_error

TrainFunction = Callable[[TrialSpec, str], TrialOutcome]
"""A picklable function that trains a trial on a device."""

ResizeFunction = Callable[[ResourceAllocation], ResourceAllocation]

QUIET_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
}
_OUT_OF_MEMORY_CAUSE = "the machine ran out of memory, and Ray ended it; try a lower budget.workers or train.batch"
_COLOR_CODE = re.compile(r"\x1b\[\d+m")
_WORKING_POLL_SECONDS = 0.02  # a longer poll has computed something, and the next one probably will too
_WORKING_EVENT_TIMEOUT_SECONDS = 0.005
_IDLE_POLL_INTERVAL_SECONDS = 0.02
_RESIZE_INTERVAL_SECONDS = 2


def run_trials(
    train: TrainFunction,
    driver: TrialDriver,
    allocation: ResourceAllocation,
    resize: ResizeFunction = lambda allocation: allocation,
) -> None:
    """Call `train` in Ray's workers until `driver` stops. `resize` updates the allocation as nodes join."""
    searcher = _DriverSearcher(train, driver, allocation, resize)
    callback = _DriverCallback(driver, searcher)
    with (
        TemporaryDirectory(prefix="cs", ignore_cleanup_errors=True) as storage_path,
        patch.dict(os.environ, QUIET_TUNE_ENVIRONMENT, TUNE_MAX_PENDING_TRIALS_PG=str(allocation.worker_count + 1)),
        ray_compat.convert_out_of_memory_errors(),
        ray_compat.intercept_event_wait(callback.get_event_timeout, callback.record_event),
        ray_compat.keep_idle_workers(),
        ray_compat.catch_tune_abort(),
    ):
        tune.run(
            worker.run_tune_trial,
            resources_per_trial={"cpu": allocation.cpus, "gpu": allocation.gpus},
            search_alg=searcher,
            callbacks=[callback],
            num_samples=-1,
            reuse_actors=True,
            raise_on_failed_trial=False,
            storage_path=storage_path,
            verbose=0,
        )
    if service := ray_compat.find_dead_service():
        raise ExecutionError(f"Ray's {service} has died. All finished trials are saved. Run the same command again.")


def classify_lost_trial(error: BaseException | None, crash_log_name: str) -> TrialFailed:
    """Return the outcome of a trial that returned no result, from the error that Ray raised for it."""
    if isinstance(error, ray_compat.WorkerOutOfMemoryError):
        return TrialFailed(_OUT_OF_MEMORY_CAUSE, traceback=str(error))
    if isinstance(error, RayTaskError):  # its text is the worker's traceback
        cause = str(error.cause) if isinstance(error.cause, TrialTimeoutError) else describe_error(error.cause)
        return TrialFailed(cause, traceback=_COLOR_CODE.sub("", str(error)))
    crash_log = fetch_crash_log(crash_log_name)
    return TrialFailed(describe_crash(crash_log), traceback=crash_log or str(error or ""))


class _DriverSearcher(tune.search.Searcher):
    """Passes the driver's proposals to Tune, and their outcomes back."""

    def __init__(
        self, train: TrainFunction, driver: TrialDriver, allocation: ResourceAllocation, resize: ResizeFunction
    ) -> None:
        super().__init__()
        self._train = train
        self._driver = driver
        self._allocation = allocation
        self._resize = resize
        self._resize_time = time.monotonic()
        self._live_specs: dict[str, TrialSpec] = {}  # by Tune's trial ID

    @property
    def worker_count(self) -> int:
        return self._allocation.worker_count

    @property
    def live_count(self) -> int:
        return len(self._live_specs)

    def suggest(self, trial_id: str) -> Any:
        if time.monotonic() - self._resize_time > _RESIZE_INTERVAL_SECONDS:
            self._allocation = self._resize(self._allocation)
            self._resize_time = time.monotonic()
        # One trial is queued for the next free worker, unless there are resources on which it would run at once.
        queued_count = 1 if self._allocation.capacity <= self.worker_count else 0
        if self.live_count >= self.worker_count + queued_count:
            return None
        spec = self._request_proposal()
        if spec is None:
            return None
        self._live_specs[trial_id] = spec
        task = pickle.dumps((self._train, spec, self._allocation))
        return {worker.TASK_KEY: task, worker.CRASH_LOG_KEY: secrets.token_hex(8)}

    def _request_proposal(self) -> TrialSpec | None:
        """Return the driver's next proposal. Without a live trial, poll the driver until it has one."""
        while True:
            spec = self._driver.propose_trial(self.worker_count)
            if spec is not None or self.live_count:
                return spec
            # Without a live trial, Tune would call no callback, and would sleep for a second between requests.
            if not self._driver.poll(is_busy=True, is_idle=True):
                ray_compat.abort_tune()
            time.sleep(_IDLE_POLL_INTERVAL_SECONDS)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not error:  # only the callback can read the cause of an error
            self.report_outcome(trial_id, result[worker.OUTCOME_KEY])

    def report_outcome(self, trial_id: str, outcome: TrialOutcome) -> None:
        self._driver.on_trial_result(self._live_specs.pop(trial_id), outcome)

    def save(self, checkpoint_path: str) -> None:
        """Save nothing, since all state is in the trial store."""


class _DriverCallback(tune.Callback):
    """Polls the driver after each step of Tune's loop, and reports lost trials."""

    def __init__(self, driver: TrialDriver, searcher: _DriverSearcher) -> None:
        self._driver = driver
        self._searcher = searcher
        self._is_driver_working = False
        self._had_event = False

    def get_event_timeout(self) -> float:
        """Return how long Tune may block, which is short while the driver has work of its own."""
        return _WORKING_EVENT_TIMEOUT_SECONDS if self._is_driver_working else ray_compat.TUNE_EVENT_TIMEOUT_SECONDS

    def record_event(self, had_event: bool) -> None:
        self._had_event = had_event

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if ray_compat.find_dead_service():  # not the trial's failure, so it stays unfinished
            ray_compat.abort_tune()
        outcome = classify_lost_trial(ray_compat.read_trial_error(trial), trial.config[worker.CRASH_LOG_KEY])
        self._searcher.report_outcome(trial.trial_id, outcome)

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if ray_compat.find_dead_service():
            ray_compat.abort_tune()
        live_count = self._searcher.live_count
        running_count = sum(trial.status == "RUNNING" for trial in trials)
        # Tune handles one event in a step, and a trial's end is several, so a long poll waits until they are over.
        is_busy = running_count >= min(self._searcher.worker_count, live_count) and not self._had_event
        self._had_event = False
        start_time = time.monotonic()
        if not self._driver.poll(is_busy=is_busy, is_idle=live_count == 0):
            ray_compat.abort_tune()
        self._is_driver_working = time.monotonic() - start_time > _WORKING_POLL_SECONDS
