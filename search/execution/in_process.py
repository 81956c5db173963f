"""An executor without Ray, for tests and debugging. A trial that crashes or hangs takes the search with it."""

from search.benchmarking.target import LocalTarget, MeasurementTarget
from search.config.study import StudyConfig
from search.execution.executor import TrialDriver, check_target_threads
from search.execution.file_sync import RunPaths
from search.execution.resources import allocate_resources, get_local_resources
from search.system.processes import count_cores
from search.training.trial import run_trial


class InProcessExecutor:
    """Trains one trial at a time on the CPU, in the calling thread."""

    def __init__(self, config: StudyConfig) -> None:
        # It rejects the same budgets as LocalExecutor does.
        allocate_resources(config.budget, [get_local_resources(use_gpus=config.budget.gpus != 0)], "this machine")
        check_target_threads(config, count_cores(), "this machine")

    def create_target(self, paths: RunPaths) -> MeasurementTarget:
        return LocalTarget(paths.directory, paths.project)

    def run_trials(self, paths: RunPaths, driver: TrialDriver) -> None:
        while True:
            spec = driver.propose_trial(worker_count=1)
            if not driver.poll(is_busy=True, is_idle=spec is None):
                return
            if spec is not None:
                driver.on_trial_result(spec, run_trial(paths.directory, paths.project, paths.fits, spec, "cpu"))
