"""The time budget that all stages of a run share."""

import math
import time
from dataclasses import dataclass

from layers.errors import ExecutionError
from search.system.durations import format_clock


class DeadlineExceededError(ExecutionError):
    """The time budget ended in a stage that has no partial result."""


@dataclass
class Deadline:
    budget_seconds: float | None
    start_time: float  # on the monotonic clock; a resumed run moves it back by the time already spent

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        return self.get_fraction(1) - self.elapsed_seconds

    def get_fraction(self, fraction: float) -> float:
        """Return that fraction of the budget in seconds, or infinity without a budget."""
        return math.inf if self.budget_seconds is None else fraction * self.budget_seconds

    def check_stage(self, status: str) -> None:
        """Raise if the budget has ended. `status` describes the stage that cannot be completed."""
        if self.remaining_seconds <= 0:
            raise DeadlineExceededError(
                f"{format_clock(self.get_fraction(1))} ended before the first plan ({status}). "
                "The machine was slower than estimated. Give the same command a larger --time.",
                key="budget.time",
            )
