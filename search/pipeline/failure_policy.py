"""Ends a search whose trials keep failing in the same way."""

from layers.errors import ExecutionError
from search.storage.records import TrialSpec
from search.storage.trial_store import TrialStore
from search.system.failures import are_causes_similar

_MAX_INITIAL_FAILURES = 3  # before any plan has been measured
_MAX_CONSECUTIVE_FAILURES = 10


class FailurePolicy:
    def __init__(self) -> None:
        self._causes: list[str] = []  # of the failures since a plan last succeeded

    def record_failure(self, cause: str) -> None:
        self._causes.append(cause)

    def record_success(self, spec: TrialSpec) -> None:
        if spec.source != "dense":
            self._causes.clear()

    def check_failure_limit(self, store: TrialStore) -> None:
        """Raise ExecutionError after too many consecutive failures with similar causes."""
        if len(self._causes) < _MAX_INITIAL_FAILURES:
            return
        has_plans = any(not point.is_dense for point in store.get_results().trials)
        limit = _MAX_CONSECUTIVE_FAILURES if has_plans else _MAX_INITIAL_FAILURES
        if len(self._causes) >= limit and are_causes_similar(self._causes[-limit:]):
            raise ExecutionError(
                f"The search has stopped, because {limit} trials in a row failed alike: {self._causes[-1]}"
            )
