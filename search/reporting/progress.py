"""Displays a running search: a live view on a terminal, and otherwise one line for each event."""

import logging
import math
import threading
import time
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from search.config.study import BudgetSection
from search.reporting.tables import build_points_table
from search.storage.results import Results
from search.storage.run_directory import RunDirectory
from search.system.deadline import Deadline
from search.system.durations import format_clock
from search.system.escaping import escape_controls
from search.system.logs import is_logging_to_stderr

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 5
_MIN_REDRAW_SECONDS = 0.5


class Progress:
    """Displays and logs a run's stages, notes and trials, and holds its deadline.

    A status is `stage` or `stage: detail`, such as "Decoding the images: 40%". A new stage is displayed and logged at
    once. A new detail is only displayed, at a limited rate.
    """

    def __init__(
        self, directory: RunDirectory, budget: BudgetSection | None, quiet: bool, started: float | None = None
    ) -> None:
        """`started` is the command's start on the monotonic clock."""
        self.deadline = Deadline(budget.time if budget else None, started or time.monotonic())
        self._budget = budget
        self._console = Console(stderr=True, quiet=quiet, highlight=False, markup=False)
        self._is_verbose = is_logging_to_stderr()
        self._is_live = self._console.is_terminal and not self._is_verbose  # a redraw would overwrite log records
        # No automatic refresh, because frequent redraws from a thread would disturb timings.
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._results = Results(directory)
        self._status = ""
        self._last_output_time = time.monotonic()
        self._plan_count = 0
        self._estimated_total_seconds = math.inf
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._repeat_status, daemon=True)

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        self._heartbeat.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._closed.set()
        self._heartbeat.join()
        self._live.stop()

    @property
    def elapsed_seconds(self) -> float:
        return self.deadline.elapsed_seconds

    def set_status(self, text: str) -> None:
        is_new_stage = _get_stage(text) != _get_stage(self._status)
        self._status = text
        if is_new_stage:
            self._report_event(text + self._format_budget_use(), is_printed=not self._is_live)
        if self._is_live and (is_new_stage or self._get_idle_seconds() > _MIN_REDRAW_SECONDS):
            self._redraw()

    def report_required_stage(self, text: str) -> None:
        """Set the status of a stage that must complete, and raise if the time budget has ended."""
        self.deadline.check_stage(text)
        self.set_status(text)

    def print_note(self, text: str) -> None:
        self._report_event(text)

    def show_results(self, results: Results, trial_number: int | None, plan_count: int, seconds_needed: float) -> None:
        """Update the displayed results, and report the trial that has just ended, if there is one.

        `plan_count` new plans have been tried. `seconds_needed` estimates the remaining time, and is 0 if unknown.
        """
        self._results = results
        self._plan_count = plan_count
        self._estimated_total_seconds = self.elapsed_seconds + (seconds_needed or math.inf)
        if trial_number is not None:
            # The live view's table stands for the lines of all trials but failed ones.
            is_printed = trial_number in results.failures or not self._is_live
            self._report_event(self._describe_trial(trial_number), is_printed)

    def _describe_trial(self, number: int) -> str:
        results = self._results
        if number in results.failures:
            return f"Trial {number} failed: {results.failures[number]}"
        if number in results.stopped:
            return f"Trial {number}: stopped before training, for its stitched score{self._format_budget_use()}"
        point = results.get_point(number)
        speedup = f"~{point.speedup:.2f}x" if point.disturbed else f"{point.speedup:.2f}x"
        text = (
            f"Trial {number}: {point.format_score()} at {speedup} ({point.precision} {point.summary};"
            f" {point.train_images:,} images){self._format_budget_use()}"
        )
        if point in results.front:
            front = ", ".join(
                f"{member.speedup:.1f}x {member.format_score(is_named=False)}" for member in results.front
            )
            text += f"\n       front: {front}"
        return text

    def _format_budget_use(self) -> str:
        """Return the suffix of a line: the plans tried and, if it is known, the time remaining."""
        if self._budget is None or not self._results.trials:
            return ""
        text = f" · {self._plan_count} of {self._budget.trials} plans"
        total_seconds = min(self._estimated_total_seconds, self._budget.time or math.inf)
        if total_seconds < math.inf:
            text += f" · about {format_clock(total_seconds - self.elapsed_seconds)} left"
        return text

    def _report_event(self, text: str, is_printed: bool = True) -> None:
        logger.info("%s", text)
        if self._is_verbose:  # the record itself went to standard error
            self._last_output_time = time.monotonic()
        elif is_printed:
            self._print_line(text)

    def _print_line(self, text: str) -> None:
        self._console.print(f"{format_clock(self.elapsed_seconds):>6} {escape_controls(text)}", soft_wrap=True)
        self._last_output_time = time.monotonic()

    def _redraw(self) -> None:
        view = Group()
        if self._results.trials:
            view.renderables.append(build_points_table(self._results.reported, self._results))
        view.renderables.append(Text(escape_controls(self._status + self._format_budget_use()), "bold"))
        self._live.update(view, refresh=True)
        self._last_output_time = time.monotonic()

    def _repeat_status(self) -> None:
        """Repeat the status during library calls that report nothing."""
        while not self._closed.wait(1):
            if not self._status or self._get_idle_seconds() < _HEARTBEAT_SECONDS:
                continue
            if self._is_live:
                self._redraw()
            else:
                self._print_line(self._status + self._format_budget_use())

    def _get_idle_seconds(self) -> float:
        return time.monotonic() - self._last_output_time


def _get_stage(status: str) -> str:
    return status.partition(": ")[0]
