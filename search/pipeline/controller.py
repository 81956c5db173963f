"""Hands trials to the executor, and decides after each event whether the search continues."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from typing import assert_never

from layers.backends.registry import NATIVE_ENGINE
from search.algorithms.scheduler import SuccessiveHalvingScheduler
from search.benchmarking.target import MeasurementTarget
from search.config.study import StudyConfig
from search.execution.executor import Executor
from search.execution.file_sync import RunPaths
from search.pipeline.failure_policy import FailurePolicy
from search.pipeline.finalization import estimate_finalization_seconds, finalize_run, remeasure_on_new_host
from search.pipeline.run_status import RunStatus
from search.pipeline.table_stage import TableStage
from search.storage.records import (
    InfrastructureFailure,
    TrialFailed,
    TrialOutcome,
    TrialPruned,
    TrialSpec,
    TrialTrained,
)
from search.storage.retention import evict_checkpoints, remove_weights
from search.storage.run_directory import BASELINE_TRIAL
from search.storage.trial_store import TrialStore
from search.system.disk import check_disk_space
from search.system.failures import describe_error, is_trial_error
from search.system.memory import release_memory

_GRACE_FRACTION = 0.03  # of the time budget, by which work that is nearly done may overrun it

logger = logging.getLogger(__name__)


class SearchController:
    """The `TrialDriver` of a run. A trial is queued, then running, then trained, and ends once it is measured."""

    def __init__(
        self, config: StudyConfig, store: TrialStore, status: RunStatus, executor: Executor, paths: RunPaths
    ) -> None:
        self.config = config
        self.store = store
        self.status = status
        self.paths = paths
        self.target: MeasurementTarget = executor.create_target(paths)
        self._executor = executor
        self._failure_policy = FailurePolicy()
        self._scheduler: SuccessiveHalvingScheduler | None = None
        self._table_stage: TableStage | None = None
        self._queued_specs: deque[TrialSpec] = deque()
        self._running_count = 0
        self._worker_count = 1
        self._trained_specs: deque[TrialSpec] = deque()
        self._is_scheduler_idle = False  # it had no trial to offer, and none has ended since
        self._finalization_seconds = 0.0

    @property
    def remaining_seconds(self) -> float:
        """The time left for trials, with enough reserved to confirm the front."""
        return self.status.deadline.remaining_seconds - self._finalization_seconds

    @property
    def _is_within_grace(self) -> bool:
        return self.remaining_seconds > -self.status.deadline.get_fraction(_GRACE_FRACTION)

    def enqueue_trials(self, specs: Iterable[TrialSpec]) -> None:
        """Measure the trials whose training is on disk, and queue the others."""
        remeasure_on_new_host(self.store, self.target, self.status.report_stage)
        # A search may have been killed between recording an eviction and removing the files.
        remove_weights(self.store, [point.trial for point in self.store.get_results().trials if not point.has_weights])
        for spec in specs:
            if self.store.directory.get_trial_path(spec.number).exists():
                self._trained_specs.append(spec)
            else:
                self._queued_specs.append(spec)
        while self._trained_specs:
            self._measure_next_trial()
        self._publish_results()

    def run_trials(
        self, scheduler: SuccessiveHalvingScheduler | None = None, table_stage: TableStage | None = None
    ) -> None:
        """Train the queued trials and those of `scheduler`, and measure the tables beside the first of them."""
        self._scheduler = scheduler
        self._table_stage = table_stage
        self._end_finished_table_stage()
        self._evict_checkpoints()  # budget.keep may be lower than last time
        first_spec = self._get_next_spec(worker_count=1)
        if first_spec:
            self._queued_specs.appendleft(first_spec)
        elif not self._table_stage:
            return
        self.status.report_stage("Searching")
        release_memory()
        self._executor.run_trials(self.paths, self)
        while self._trained_specs and self._is_within_grace:  # the next command measures the rest
            self._measure_next_trial()

    def finalize_run(self, timeout_seconds: float = math.inf) -> None:
        """Confirm the front and score it on the test images, within about `timeout_seconds`."""
        finalize_run(self.store, self.target, self.status.report_stage, timeout_seconds)
        self.status.report_engine_failures(self.target.list_engine_failures())

    def propose_trial(self, worker_count: int) -> TrialSpec | None:
        self._worker_count = worker_count
        # A queued trial would take the worker that a descent's next step needs.
        if self._active_descent_count and self._running_count >= worker_count:
            return None
        spec = self._get_next_spec(worker_count)
        if spec:
            self._running_count += 1
        return spec

    def on_trial_result(self, spec: TrialSpec, outcome: TrialOutcome) -> None:
        self._running_count = max(0, self._running_count - 1)
        is_stored = self.store.directory.get_trial_path(spec.number).exists()
        match outcome:
            case InfrastructureFailure():  # the trial stays unfinished, for the next command
                raise OSError(outcome.cause)
            case TrialTrained():
                self._trained_specs.append(spec)
            case TrialFailed() if is_stored:  # its worker died after the training
                self._trained_specs.append(spec)
            case TrialFailed():
                logger.info("Trial %d failed in its worker:\n%s", spec.number, outcome.traceback or outcome.cause)
                self._fail_trial(spec, outcome.cause)
            case TrialPruned():
                self.store.prune_trial(spec, outcome.divergence)
                self._publish_results(spec)
            case _:
                assert_never(outcome)

    def poll(self, is_busy: bool, is_idle: bool) -> bool:
        has_new_point = is_busy and bool(self._trained_specs)
        if has_new_point:
            self._measure_next_trial()
        if not self._trained_specs:
            self._failure_policy.check_failure_limit(self.store)
        self._end_finished_table_stage()
        table_stage = self._table_stage if self._has_core_for_tables else None
        self.status.report_stage(table_stage.describe_progress() if table_stage else "Searching")
        # A step is long, so a descent first gets to continue from its new point.
        if table_stage and is_busy and not (has_new_point and self._active_descent_count):
            table_stage.measure_step(self._running_count)
        self.status.refresh_report()
        has_work = self._trained_specs or self._queued_specs or self._table_stage or self._active_descent_count
        if is_idle and not has_work and (self._is_scheduler_idle or not self._scheduler):
            return False
        if self.remaining_seconds > 0:
            return True
        # Without the dense model of its rung, a plan's equal-training drop would look smaller than it is.
        return not is_idle and self._is_within_grace and self._is_dense_reference_running()

    @property
    def _active_descent_count(self) -> int:
        return self._scheduler.active_descent_count if self._scheduler else 0

    @property
    def _has_core_for_tables(self) -> bool:
        """The tables replace one worker, but not that of a descent."""
        return self._active_descent_count < self._worker_count or self._worker_count == 1

    def _get_next_spec(self, worker_count: int) -> TrialSpec | None:
        has_table_turn = bool(self._table_stage) and self._running_count >= max(1, worker_count - 1)
        if self._queued_specs:
            is_startable = self.remaining_seconds > 0 and not has_table_turn
            return self._queued_specs.popleft() if is_startable else None
        scheduler = self._scheduler
        if not scheduler:
            return None
        clock = (self.remaining_seconds, self.status.deadline.elapsed_seconds)
        is_blocked = self._is_scheduler_idle or has_table_turn
        is_blocked |= bool(self._table_stage and self._table_stage.blocks_proposals)
        yields_turn = worker_count == 1 and not is_blocked and scheduler.is_descent_ahead()
        if not yields_turn and (spec := scheduler.start_descent_trial(*clock)):
            return spec
        # A descent continues only from a measured point, and keeps its worker until then.
        if is_blocked or any(spec.pruning for spec in self._trained_specs):
            return None
        spec = scheduler.start_next_trial(worker_count, *clock)
        self._is_scheduler_idle = spec is None
        return spec

    def _end_finished_table_stage(self) -> None:
        if self._table_stage and self._table_stage.try_finish(has_time=self.remaining_seconds > 0):
            self._table_stage = None
            self._is_scheduler_idle = False

    def _is_dense_reference_running(self) -> bool:
        max_image_count = max(point.train_images for point in self.store.get_results().trials)
        return any(
            spec.source == "dense" and spec.image_count and spec.total_image_count <= max_image_count
            for spec in (self.store.specs[number] for number in self.store.unfinished)
        )

    def _measure_next_trial(self) -> None:
        spec = self._trained_specs.popleft()
        engines = []
        if spec.parent:  # more training does not change which engine suits a plan
            points = self.store.get_results().trials
            engines = [point.engine for point in points if point.trial == spec.parent and point.plan == spec.plan]
            if spec.pruning and engines != [NATIVE_ENGINE]:  # more zeros may make it the fastest
                engines = []
        try:
            measurement = self.target.measure_trial(spec.number, engines)
        except Exception as error:  # one engine's refusal of one graph must not end the search
            if spec.number == BASELINE_TRIAL or isinstance(error, OSError) or not is_trial_error(error):
                raise
            logger.info("Trial %d failed in its measurement:", spec.number, exc_info=True)
            self._fail_trial(spec, describe_error(error))
            return
        self.store.complete_trial(spec, measurement, round(self.status.deadline.elapsed_seconds, 1))
        self._failure_policy.record_success(spec)
        release_memory()
        self._publish_results(spec)

    def _fail_trial(self, spec: TrialSpec, cause: str) -> None:
        check_disk_space(self.store.directory.path)
        self.store.fail_trial(spec, cause)
        remove_weights(self.store, [spec.number])
        self._failure_policy.record_failure(cause)
        self._publish_results(spec)

    def _evict_checkpoints(self) -> None:
        if self._scheduler:
            evict_checkpoints(self.store, self.config.budget.keep)

    def _publish_results(self, ended_spec: TrialSpec | None = None) -> None:
        """Update all that depends on the results."""
        self.status.report_engine_failures(self.target.list_engine_failures())
        self._evict_checkpoints()
        self._is_scheduler_idle = False
        self._finalization_seconds = estimate_finalization_seconds(self.store.get_results(), self.config.target.batch)
        search_seconds = 0.0
        if self._scheduler:
            self.store.elapsed_seconds = self.status.deadline.elapsed_seconds
            search_seconds = self._scheduler.estimate_remaining_seconds()
        self.status.show_results(self.store, ended_spec, search_seconds)
