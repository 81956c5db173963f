"""One whole study, in a network namespace with only loopback, whose trials fail in every way."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import search
from search.storage.reader import read_run
from search.storage.run_directory import RunDirectory
from tests.search.conftest import TINY, write_file
from tests.soak.network import run_in_network_namespace

EXPECTED_CAUSES = {
    "hang": "no progress for 15 s (budget.patience), at faulty.py, line",
    "kill": "its worker crashed or was killed",
    "raise": "faulty.py, line",
    "nan": "the loss became nan",
    "memory": "can't allocate memory",
}
OVERRIDES = ["budget.patience=15s", "budget.trials=7", "train.rungs=1", "train.images=128", "teacher.images=1280"]

OFFLINE_CHECK_SCRIPT = """
import socket, sys
def reject_network_access(event, arguments):
    assert event not in ("socket.connect", "socket.sendto", "socket.getaddrinfo"), (event, arguments)
sys.addaudithook(reject_network_access)
from search.execution.local import start_local_ray
import ray
from ray._common.usage.usage_lib import usage_stats_enabled
from ray._private.node import Node
assert ray.util.get_node_ip_address() == "127.0.0.1" and not usage_stats_enabled()
ray.init = lambda **_: Node.start_api_server(None)  # the unpatched method would raise
with start_local_ray():
    import onnxruntime, openvino
"""


@pytest.fixture(scope="module")
def offline_check():
    """Check that the libraries are configured to stay offline, before any study starts."""
    subprocess.run(["unshare", "-rn", sys.executable, "-c", OFFLINE_CHECK_SCRIPT], check=True)


@pytest.fixture(scope="module")
def faulty_run(tmp_path_factory, offline_check):
    directory = tmp_path_factory.mktemp("faults")
    shutil.copy(Path(__file__).parents[1] / "faulty.py", directory)
    for index, fault in enumerate(EXPECTED_CAUSES):
        (directory / f"{index}-{fault}.fault").touch()
    study_path = write_file(directory, TINY.read_text() + "task: {loss: faulty.py:loss}\n")
    options = [f"--set={override}" for override in OVERRIDES]
    process, network = run_in_network_namespace(directory, "run", study_path, "--out", directory / "run", *options)
    return SimpleNamespace(directory=directory, path=directory / "run", process=process, network=network)


def test_each_fault_is_recorded_with_its_cause_and_the_study_continues(faulty_run):
    results = search.front(faulty_run.path)
    for expected_cause in EXPECTED_CAUSES.values():
        assert any(expected_cause in cause for cause in results.failures.values()), expected_cause
    assert any(not point.is_dense for point in results.trials)
    assert results.front[0].test_accuracy
    stderr = faulty_run.process.stderr
    assert "injected fault" in stderr
    assert "\x1b" not in stderr
    assert "Traceback" not in stderr


def test_log_has_the_traceback_of_an_exception_and_the_stack_of_a_hang(faulty_run):
    log = RunDirectory(faulty_run.path).log_file.read_text()
    assert "raise KeyError(" in log
    assert "time.sleep(1000)" in log


def test_failed_dense_trial_is_retried(faulty_run):
    results, records = read_run(RunDirectory(faulty_run.path))
    numbers = [
        number for number, record in records.items() if record.spec.source == "dense" and record.spec.image_count
    ]
    assert len(numbers) == 2
    assert numbers[0] in results.failures


def test_no_process_opens_the_test_images_until_every_trial_has_ended(faulty_run):
    end_time = max(trial.datetime_complete for trial in search.front(faulty_run.path).study().trials)
    read_times = map(float, (faulty_run.directory / "test-reads.txt").read_text().split())
    assert min(read_times) > end_time.timestamp()


def test_search_listens_only_on_loopback_and_attempts_no_other_connection(faulty_run):
    assert faulty_run.network == {"addresses": ["127.0.0.1"], "attempts": {}}
