"""Ray's workers, under a long TMPDIR and in a network namespace with only loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest

from search.execution.crashes import describe_crash

BATCHES = [["pair", "pair"], ["return", "return"], ["segfault"], ["raise"]]
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("a temporary directory with a name as long as those of macOS")
    environment = os.environ | {"TMPDIR": str(temporary_directory), "PYTHONPATH": str(Path(__file__).parents[3])}
    environment["CUDA_VISIBLE_DEVICES"] = "99"
    script = [sys.executable, "-m", "tests.search.scripted_trials", tmp_path_factory.mktemp("pair")]
    command = [*LOOPBACK_ONLY, *script, json.dumps(BATCHES)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_trials_run_under_a_long_tmpdir_and_on_the_cpu_when_the_gpu_is_unusable(outcomes):
    assert outcomes[:4] == [{"pid": ANY, "device": "cpu"}] * 4


def test_larger_allocation_adds_a_worker_and_idle_workers_are_reused(outcomes):
    first_pids, second_pids = ({outcome["pid"] for outcome in batch} for batch in (outcomes[:2], outcomes[2:4]))
    assert len(first_pids) == 2
    assert second_pids == first_pids


def test_segmentation_fault_is_reported_by_its_signal(outcomes):
    assert "SIGSEGV" in outcomes[4]["cause"]
    assert "memory" not in outcomes[4]["cause"]
    assert "run_scripted_trial" in outcomes[4]["traceback"]


def test_exception_outside_the_trial_is_not_reported_as_a_crash(outcomes):
    assert outcomes[5]["cause"] == "ImportError: no such library"
    assert "run_scripted_trial" in outcomes[5]["traceback"]


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGKILL"])
def test_each_fatal_signal_is_named_and_only_sigkill_suggests_memory(name, tmp_path):
    code = f"import signal; signal.raise_signal(signal.{name})"
    command = [sys.executable, "-S", "-X", "faulthandler", "-c", code]
    cause = describe_crash(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr)
    assert name in cause
    assert ("memory" in cause) == (name == "SIGKILL")
