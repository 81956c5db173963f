"""Keeps the terminal and the report current while a run works."""

from search.benchmarking.timing_lock import wait_for_timing_lock
from search.reporting.html.page import ReportWriter
from search.reporting.progress import Progress
from search.storage.records import EngineFailure, TrialSpec
from search.storage.run_directory import BASELINE_TRIAL, RunDirectory
from search.storage.trial_store import TrialStore


class RunStatus:
    def __init__(self, directory: RunDirectory, progress: Progress) -> None:
        self.progress = progress
        self.deadline = progress.deadline
        self._report_writer = ReportWriter(directory)
        self._reported_failures: set[tuple[str, bool]] = set()  # the engine, and whether the model was the original

    def report_stage(self, status: str) -> None:
        """Show `status`. All long work calls this between its steps, so it also waits for another search's timing."""
        wait_for_timing_lock()
        self.progress.set_status(status)

    def report_engine_failures(self, failures: list[EngineFailure]) -> None:
        """Print each engine's first failure, and its failure on the original, which changes what a speedup means."""
        for failure in failures:
            key = (failure.engine, failure.model == BASELINE_TRIAL)
            if key not in self._reported_failures:
                self._reported_failures.add(key)
                self.progress.print_note(f"{failure} The search continues, and search.log lists any further failures.")

    def refresh_report(self) -> None:
        self._report_writer.refresh()

    def show_results(self, store: TrialStore, ended_spec: TrialSpec | None, search_seconds: float) -> None:
        """Show the current results. `search_seconds` is the estimated time for the remaining trials."""
        self._report_writer.is_stale = True
        self._report_writer.refresh()
        plan_count = sum(spec.is_new_plan and spec.number not in store.unfinished for spec in store.specs)
        number = ended_spec.number if ended_spec else None
        self.progress.show_results(store.get_results(), number, plan_count, search_seconds)
