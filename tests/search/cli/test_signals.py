"""Sends signals to the `search` command in a subprocess."""

import signal

import pytest

from layers.errors import StorageError
from search.storage.run_directory import RunDirectory
from search.storage.trial_store import TrialStore
from search.system.processes import kill_processes
from tests.search.conftest import TINY, invoke_command
from tests.soak.kills import kill_command
from tests.soak.running import (
    assert_run_complete,
    read_completed_trials,
    signal_and_wait,
    start_command,
    wait_for_exit,
    wait_for_line,
)


def test_a_run_holds_its_lock_and_keeps_its_trials_after_sigint_sigkill_and_sigterm(tmp_path, without_ray):
    run = tmp_path / "run"
    overrides = ["teacher.images=1280", "train.images=128", "train.rungs=1", "planner=false"]
    arguments = ["run", TINY, "--out", run, *(f"--set={override}" for override in overrides), "--trials"]
    with start_command(*arguments, 99) as process:
        wait_for_line(process, "Training the original")
        with pytest.raises(StorageError, match="Another search is running"), RunDirectory(run).acquire_lock({}):
            pass
        signal_and_wait(process, signal.SIGINT)
    with start_command(*arguments, 99) as process:
        wait_for_line(process, "Trial 3")
        kill_processes(wait_for_exit(kill_command(process), 0))
    earlier_trials = read_completed_trials(run)
    with start_command(*arguments, 99) as process:
        wait_for_line(process, "Searching")
        wait_for_line(process, "Trial")
        assert "is on the front" in signal_and_wait(process, signal.SIGTERM)[1]
    plan_count = sum(spec.is_new_plan for spec in TrialStore(RunDirectory(run)).specs) + 1
    invoke_command(*arguments, plan_count)  # the previous command has shown that Ray's workers resume a run
    assert len(earlier_trials) >= 3 and earlier_trials.items() < read_completed_trials(run).items()
    assert_run_complete(run, plan_count)
