"""The two commands that train: a study within its budget, and one plan for longer."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from layers.errors import ExecutionError, InputError
from layers.ir.operators import OnnxSubgraph
from layers.ir.serialization import read_graph
from search.algorithms.descent import Descent, create_descents
from search.algorithms.durations import DurationModel
from search.algorithms.proposer import Proposer
from search.algorithms.scheduler import (
    SuccessiveHalvingScheduler,
    create_int8_spec,
    create_resume_spec,
    list_dense_points,
)
from search.benchmarking.target import MeasurementTarget
from search.benchmarking.timing_lock import wait_for_timing_lock
from search.config.loader import Study
from search.config.study import StudyConfig
from search.execution.cluster import join_cluster
from search.execution.executor import Executor
from search.execution.file_sync import RunPaths
from search.execution.local import LocalExecutor
from search.execution.resources import select_device
from search.pipeline.budgeting import (
    TABLES_FRACTION,
    TABLES_FRACTION_WITH_DESCENT,
    CostEstimate,
    estimate_costs,
    fit_to_budget,
    get_teacher_seconds,
)
from search.pipeline.controller import SearchController
from search.pipeline.preparation import prepare_baseline
from search.pipeline.resolution import ResolvedStudy, resolve_study
from search.pipeline.run_status import RunStatus
from search.pipeline.sensitivity_cache import TableJob, get_fits_directory
from search.pipeline.table_stage import TableStage
from search.reporting.html.page import write_report
from search.reporting.progress import Progress
from search.storage.records import TrialSpec
from search.storage.results import Results
from search.storage.run_directory import RunDirectory
from search.storage.run_identity import inherit_defaults
from search.storage.schemas import RunRecord
from search.storage.trial_store import TrialStore
from search.storage.trusted_projects import load_trusted_project, register_project
from search.system.disk import translate_disk_errors
from search.system.logs import log_to_file
from search.system.memory import reduced_gc_frequency
from search.system.processes import count_cores
from search.training.context import TrialContext
from search.training.trial import TrialRunner, capture_outcome
from spaces.block_costs import BlockCost, measure_block_costs
from spaces.definition.plan import Plan
from spaces.definition.space import Space

_DEFAULT_TRAINING_FACTOR = 4  # `train` adds this many times the images that a point has had
_MAX_IMAGE_COUNT = 10**9
_MIN_RESOLUTION_SECONDS = 60
_BLOCK_COST_IMAGES = 2
_FINALIZATION_GRACE_FRACTION = 0.02  # of the time budget
_MIN_RESUME_FRACTION = 0.1  # of the time budget; with less left, a finished run stays as it is


@dataclass(frozen=True)
class ExecutionOptions:
    address: str | None = None  # of a Ray cluster
    time_on: str | None = None

    @contextmanager
    def open_executor(self, config: StudyConfig) -> Iterator[Executor]:
        # In a container, torch counts the host's cores.
        torch.set_num_threads(min(torch.get_num_threads(), count_cores(), config.budget.cpus or count_cores()))
        if self.address:
            with join_cluster(self.address, config, self.time_on) as executor:
                yield executor
        elif self.time_on:
            raise InputError("--time-on names a machine of a cluster, so it needs --address.")
        else:
            yield LocalExecutor(config)


@reduced_gc_frequency()
def run_study(
    study: Study, directory: RunDirectory, options: ExecutionOptions, quiet: bool, started: float | None = None
) -> Results:
    """Run or resume a study. `started` is the command's start on the monotonic clock."""
    with (
        translate_disk_errors(directory.path),
        Progress(directory, study.settings.budget, quiet, started) as progress,
        options.open_executor(study.settings) as executor,
    ):
        resolved = _resolve_for_run(study, directory, progress)
        costs = None
        if study.settings.budget.time is not None:
            progress.set_status("Estimating the time that each stage takes")
            costs = estimate_costs(resolved)
            if not directory.original.exists():
                resolved = _apply_budget(resolved, costs, progress)
        config = resolved.study.settings
        identity = resolved.identity
        mutable_sections = config.model_dump(mode="json", include={"budget", "report"})
        with (
            directory.acquire_lock(identity, stated_keys=sorted(study.stated_keys), **mutable_sections),
            log_to_file(directory.log_file),
        ):
            register_project(identity, study.project)
            teacher_seconds = get_teacher_seconds(resolved, costs, progress.deadline) if costs else math.inf
            prepare_baseline(resolved, directory, progress, teacher_seconds)
            space = resolved.space
            del resolved  # frees its model and its list of files
            store = TrialStore(directory)
            progress.deadline.start_time -= store.elapsed_seconds
            paths = RunPaths(RunDirectory(directory.path.resolve()), study.project, get_fits_directory(directory))
            status = RunStatus(directory, progress)
            status.report_stage("Measuring the dense models")
            _search_and_finalize(SearchController(config, store, status, executor, paths), space, costs)
            return store.get_results()


def _resolve_for_run(study: Study, directory: RunDirectory, progress: Progress) -> ResolvedStudy:
    """Return the study with all its decisions made, or with those of the run that it resumes."""
    is_resumed = directory.original.exists()

    def report_stage(status: str) -> None:
        # A short budget may overrun here, since the refusal that follows names the least budget.
        if not is_resumed and progress.elapsed_seconds > _MIN_RESOLUTION_SECONDS:
            progress.deadline.check_stage(status)
        wait_for_timing_lock()
        progress.set_status(status)

    report_stage("Examining the model and the images")
    if is_resumed:
        stored_study = inherit_defaults(study, directory.read_record())
        return resolve_study(stored_study, directory.read_baseline_config(), report_stage)
    resolved = resolve_study(study, None, report_stage)
    if resolved.error:
        with study.locate_errors():
            raise resolved.error
    return resolved


def _apply_budget(resolved: ResolvedStudy, costs: CostEstimate, progress: Progress) -> ResolvedStudy:
    study = resolved.study
    costs = replace(costs, startup_seconds=max(costs.startup_seconds, progress.elapsed_seconds))
    with study.locate_errors():
        config = fit_to_budget(resolved, costs, progress.deadline)
    if config.train.images < study.settings.train.images:
        progress.print_note(f"To suit the time budget, a plan's first training has {config.train.images:,} images")
    return replace(resolved, study=replace(study, settings=config))


def _search_and_finalize(controller: SearchController, space: Space, costs: CostEstimate | None) -> None:
    store = controller.store
    config = controller.config
    deadline = controller.status.deadline
    initial_trial_count = len(store.specs)
    try:
        if not store.specs:
            store.start_trial(TrialSpec("original", Plan().as_dict(), config.train.default_hyperparameters))
        controller.enqueue_trials(store.specs[number] for number in sorted(store.unfinished))
        has_time = controller.remaining_seconds > _MIN_RESUME_FRACTION * (config.budget.time or 0)
        # The final timing can make another point eligible for promotion, which must not restart a finished run.
        is_exhausted = config.budget.time is None and store.exhausted_trial_limit == config.budget.trials
        if not store.is_final or (has_time and not is_exhausted):
            proposer = Proposer(space, config, store)
            durations = DurationModel(store)
            if costs:
                durations = DurationModel(store, costs.trial_seconds_per_image, costs.trial_overhead_seconds)
            descents: list[Descent] = []
            table_stage = None
            if context := _prepare_search(controller):
                profile = partial(_measure_block_costs, context, controller.target)
                descents = create_descents(space, config, store, proposer, durations, profile)
                timeout = (TABLES_FRACTION_WITH_DESCENT if descents else TABLES_FRACTION) * controller.remaining_seconds
                job = TableJob(space, context, controller.target, store.get_results().trials[0].latency_ms, timeout)
                table_stage = TableStage(job, proposer, config.budget.trials, controller.status.progress)
            controller.run_trials(SuccessiveHalvingScheduler(config, store, proposer, durations, descents), table_stage)
            if config.budget.time is None:
                store.exhausted_trial_limit = config.budget.trials
        if len(store.specs) > initial_trial_count:
            timeout = max(0, deadline.remaining_seconds) + deadline.get_fraction(_FINALIZATION_GRACE_FRACTION)
        else:  # a command that only times the front again has the whole budget for it
            timeout = deadline.get_fraction(1)
        controller.finalize_run(timeout)
    finally:
        if len(store.specs) > initial_trial_count:
            store.elapsed_seconds = deadline.elapsed_seconds
        write_report(store.directory)


def _prepare_search(controller: SearchController) -> TrialContext | None:
    """Make dense int8 with all cores. Return the context for per-layer measurements, if the search uses them."""
    if controller.remaining_seconds <= 0:
        return None
    store, config, paths = controller.store, controller.config, controller.paths
    baseline = store.get_results().trials[0]
    runner = TrialRunner(paths.directory, paths.project, paths.fits, select_device(config.budget))
    if len(store.specs) == 1:
        spec = store.start_trial(create_int8_spec(baseline))
        controller.on_trial_result(spec, capture_outcome(lambda: runner.run(spec)))
        controller.enqueue_trials([])
    has_layer_times = not all(isinstance(node, OnnxSubgraph) for node in read_graph(paths.directory.original).nodes)
    if not config.planner or not runner.context.initializer.uses_fits or not has_layer_times:
        return None
    return runner.context


def _measure_block_costs(
    context: TrialContext, target: MeasurementTarget, plan: Plan, names: list[str]
) -> dict[str, BlockCost]:
    images = context.calibration_images[:_BLOCK_COST_IMAGES]
    return measure_block_costs(context.fitter.model, plan, names, images, target.profile_graph)


@reduced_gc_frequency()
def train_longer(
    path: Path, number: int, image_count: int | None, options: ExecutionOptions, quiet: bool
) -> tuple[Results, int]:
    """Train a trial for `image_count` more images. Return the run's results, and the new trial's number."""
    directory = RunDirectory(path)
    record = directory.read_record()
    config = _restore_config(record)
    if image_count is not None and not 1 <= image_count <= _MAX_IMAGE_COUNT:
        raise InputError(f"images must be from 1 to {_MAX_IMAGE_COUNT:,}, got {image_count}.")
    paths = RunPaths(RunDirectory(path.resolve()), load_trusted_project(record, path))
    with (
        translate_disk_errors(path),
        options.open_executor(config) as executor,
        directory.acquire_lock(record.identity),
        log_to_file(directory.log_file),
        Progress(directory, None, quiet) as progress,
    ):
        store = TrialStore(directory)
        point = store.get_results().get_point(number)
        if image_count is None:
            base_count = max(point.train_images, config.train.images) if point.has_weights else 0
            image_count = _DEFAULT_TRAINING_FACTOR * base_count
        total = point.train_images + math.ceil(image_count / config.train.batch) * config.train.batch
        dense = [candidate for candidate in list_dense_points(store) if candidate.train_images <= total][-1]
        parents = [dense, point] if dense.train_images < total and dense is not point else [point]
        specs = [_find_or_start_trial(store, create_resume_spec(store, parent, total)) for parent in parents]
        controller = SearchController(config, store, RunStatus(directory, progress), executor, paths)
        controller.enqueue_trials(spec for spec in specs if spec.number in store.unfinished)
        controller.run_trials()
        for spec, parent in zip(specs, parents, strict=True):
            if cause := store.get_results().failures.get(spec.number):
                raise ExecutionError(f"Trial {parent.trial} ({parent.summary}) could not be trained on: {cause}")
        controller.finalize_run()
        write_report(directory)
        return store.get_results(), specs[-1].number


def _restore_config(record: RunRecord) -> StudyConfig:
    """Return a run's settings, with the resources of its last budget. Its time and trials limit only the search."""
    budget = {key: value for key, value in record.budget.items() if key not in ("time", "trials")}
    if "patience" in budget:
        budget["patience"] = f"{budget['patience']}s"
    return StudyConfig.from_identity(record.identity | {"budget": budget})


def _find_or_start_trial(store: TrialStore, requested: TrialSpec) -> TrialSpec:
    """Return an equal trial that an earlier command started, unless it failed or lost its weights, or a new one."""
    results = store.get_results()
    unusable_numbers = {*results.failures, *(point.trial for point in results.trials if not point.has_weights)}
    for spec in store.specs:
        if spec.number not in unusable_numbers and replace(spec, number=-1, weights_evictable=False) == requested:
            return spec
    return store.start_trial(requested)
