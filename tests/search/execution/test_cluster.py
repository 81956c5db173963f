import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

import search
from layers.errors import InputError
from search.config.user_code import UserProject
from search.execution import cluster, file_sync
from search.execution.file_sync import TRAINING_FILES, FileServer, FileSyncClient, RunPaths
from search.execution.mirror import SyncContext
from search.storage.records import TrialFailed, TrialSpec
from search.storage.run_directory import RunDirectory
from tests.search.conftest import TINY, write_file

TWO_NODES_COMMAND = ["unshare", "--map-root-user", "--net", sys.executable, Path(__file__).parents[1] / "two_nodes.py"]
MODEL_SOURCE = """
from spaces.architectures.registry import build_reference_network
from shapes import DEPTH

def build():
    return build_reference_network(f"cifar/resnet{DEPTH}", 10)
"""


def test_two_nodes_without_shared_disk_train_and_the_named_one_measures(tmp_path):
    write_file(tmp_path, MODEL_SOURCE, "net.py")
    write_file(tmp_path, "DEPTH = 8", "shapes.py")
    write_file(tmp_path, TINY.read_text().replace("cifar/resnet8", "net.py:build"))
    command = [*TWO_NODES_COMMAND, "run", "study.yaml", "--time-on", "remote", "--set", "train.rungs=1"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr
    results = search.front(tmp_path / "runs" / "study")
    assert not results.failures
    assert results.front[-1].test_accuracy > 40
    assert {point.machine["node"] for point in results.trials} == {"remote"}
    assert {point.trained_on for point in results.trials if point.train_seconds} == {"head cpu", "remote cpu"}


def test_address_without_listener_is_rejected_immediately(tmp_path):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="No Ray cluster answers"):
            search.run(TINY, tmp_path / "run", address=f"127.0.0.1:{unlistening_socket.getsockname()[1]}")
    assert not (tmp_path / "run").exists()


def test_node_that_joined_late_trains_under_its_name_if_its_version_matches(tmp_path, monkeypatch):
    node = {
        "NodeID": "new",
        "Alive": True,
        "NodeName": "late",
        "NodeManagerAddress": "127.0.0.1",
        "NodeManagerHostname": "localhost",
        "Resources": {},
    }
    monkeypatch.setattr(cluster.ray, "nodes", lambda: [node])
    monkeypatch.setattr(cluster.ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "new"))
    monkeypatch.setattr(SyncContext, "create_client", lambda _: None)
    monkeypatch.setattr(cluster, "run_trial", lambda *arguments: {"trained_on": arguments[-1]})
    context = SyncContext(RunPaths(RunDirectory(tmp_path), UserProject()), "driver", "search-id")
    spec = TrialSpec("sampler", {}, {})
    assert cluster._run_trial_on_node(context, version("convsearch"), spec, "cpu") == {"trained_on": "late"}
    outcome = cluster._run_trial_on_node(context, "0.0.1", spec, "cpu")
    assert isinstance(outcome, TrialFailed)
    assert outcome.cause.startswith("late has ConvSearch")


def test_client_downloads_only_the_requested_files_and_uploads_a_trial(format_2_sample, tmp_path, monkeypatch):
    monkeypatch.setattr(file_sync, "_CHUNK_BYTES", 1000)
    run = RunDirectory(format_2_sample / "run")
    paths = RunPaths(run, UserProject())
    client = FileSyncClient(tmp_path / "mirror", paths, FileServer(paths))
    client.download_files(TRAINING_FILES, trials=[1])
    mirror = client.paths.directory
    assert sorted(path.name for path in mirror.original.parent.iterdir()) == ["0", "1"]
    assert list(mirror.data.glob("train-*"))
    assert not list(mirror.data.glob("test-*"))
    mirror.get_trial_path(1).rename(mirror.get_trial_path(99))
    client.upload_trial(99)
    assert not mirror.get_trial_path(99).exists()
    for path in run.get_trial_path(1).iterdir():
        assert (run.get_trial_path(99) / path.name).read_bytes() == path.read_bytes()
