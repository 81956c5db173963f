"""The entry point of a Ray worker. It configures the process before it unpickles the task, which imports torch."""

import pickle
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from search.execution.crashes import record_crash
from search.system.memory import reduce_gc_frequency

if TYPE_CHECKING:
    from search.storage.records import TrialOutcome

# The keys of a Tune trial's config, and of its result, which must be a dict.
TASK_KEY = "task"
CRASH_LOG_KEY = "crash_log"
OUTCOME_KEY = "outcome"


def run_tune_trial(config: dict[str, Any]) -> dict[str, "TrialOutcome"]:
    reduce_gc_frequency()
    with record_crash(config[CRASH_LOG_KEY]) as crash_log:
        return {OUTCOME_KEY: _run_task(config[TASK_KEY], crash_log)}


def _run_task(pickled_task: bytes, crash_log: TextIO) -> "TrialOutcome":
    import torch

    from search.execution.watchdog import run_with_watchdog
    from search.system.gpus import find_usable_gpus

    train, spec, allocation = pickle.loads(pickled_task)  # from this search's own driver
    torch.set_num_threads(allocation.cpus)
    # A cluster's node counts its GPUs without probing them.
    device = "cuda" if allocation.gpus and find_usable_gpus() else "cpu"
    # A timeout propagates as an exception, so that Tune ends this worker and the stalled thread with it.
    return run_with_watchdog(partial(train, spec, device), allocation.stall_timeout, crash_log)
