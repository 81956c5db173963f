"""Measures the tables in the search's own process while the first trials train, and hands them to the proposer."""

from dataclasses import dataclass

import torch

from search.algorithms.proposer import Proposer
from search.pipeline.sensitivity_cache import TableJob
from search.reporting.progress import Progress


@dataclass(frozen=True)
class TableStage:
    job: TableJob
    proposer: Proposer
    max_plan_count: int
    progress: Progress

    @property
    def blocks_proposals(self) -> bool:
        return self.proposer.is_waiting_for_tables

    def describe_progress(self) -> str:
        return f"Searching, and measuring each layer's choices: {self.job.progress:.0%}"

    def measure_step(self, running_trial_count: int) -> None:
        """Measure one step, with the threads that the running trials leave."""
        thread_count = torch.get_num_threads()
        torch.set_num_threads(max(1, thread_count // (1 + running_trial_count)))
        try:
            self.job.measure_step()
        finally:
            torch.set_num_threads(thread_count)

    def try_finish(self, has_time: bool) -> bool:
        """Return whether the stage has ended: the proposer has the tables, or no plan is left to use them."""
        if not has_time or self.proposer.is_exhausted or self.proposer.plan_count >= self.max_plan_count:
            return True
        if not self.job.is_finished:
            return False
        if tables := self.job.get_tables():
            self.proposer.use_tables(tables)
        if 0 < self.job.progress < 1:
            self.progress.print_note(
                f"The per-layer tables have had their share of the time, and stay {self.job.progress:.0%} complete"
            )
        return True
