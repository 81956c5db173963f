"""A loaded model in the conditions of a server: forks, pickles, late threads and read-only file systems."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import layers
from layers.backends import openvino as openvino_backend
from layers.backends.registry import list_installed_engines
from layers.ir.serialization import write_graph

ROOT = Path(layers.__file__).parents[1]

LIFECYCLE_SCRIPT = """
import json, os, signal, sys, threading
import numpy as np
import layers
from layers.backends.registry import list_installed_engines

signal.alarm(300)
images, expected = np.load("images.npy"), np.load("expected.npy")
models = {engine: layers.load(".", threads=2, engine=engine) for engine in list_installed_engines()}

def print_report(stage):
    for engine, model in models.items():
        thread_count = len(os.listdir("/proc/self/task"))
        error = float(abs(model(images) - expected).max())
        print(json.dumps([stage, engine, error, len(os.listdir("/proc/self/task")) - thread_count]), flush=True)

def print_report_after_main_thread():
    threading.main_thread().join()
    models["late"] = layers.load(".", threads=2, engine="convsearch")
    print_report("after main")

print_report("parent")
if os.fork() == 0:
    signal.alarm(120)
    print_report("child")
    sys.exit()
assert os.wait()[1] == 0
threading.Thread(target=print_report_after_main_thread).start()
"""

SERVING_SCRIPT = """
import numpy as np
import layers
from layers.engine import executor

outputs = layers.load(".", engine="convsearch")(np.load("images.npy"))
cache_hit_count = sum(executor.run_main_thread.stats.cache_hits.values())
print(abs(outputs - np.load("expected.npy")).max() < 1e-4, cache_hit_count)
"""


def write_export(model, directory):
    images = torch.randn(2, 3, 8, 8)
    write_graph(layers.compile(model, images).graph, directory)
    np.save(directory / "images.npy", images.numpy())
    np.save(directory / "expected.npy", model(images).detach().numpy())
    return directory


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.Conv2d(8, 4, 3))
    return write_export(model, tmp_path_factory.mktemp("export"))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_model_runs_after_a_fork_and_after_the_main_thread(export_directory):
    process = subprocess.run(
        [sys.executable, "-c", LIFECYCLE_SCRIPT], cwd=export_directory, capture_output=True, text=True, check=False
    )
    reports = [json.loads(line) for line in process.stdout.splitlines()]
    assert process.returncode == 0 and len(reports) == 3 * len(list_installed_engines()) + 1, process.stderr
    for stage, engine, error, new_thread_count in reports:
        assert error < 1e-4, (stage, engine)
        if stage == "child":
            assert new_thread_count >= 1, engine


@pytest.mark.parametrize("engine", list_installed_engines())
def test_model_can_be_pickled(export_directory, engine):
    images = np.load(export_directory / "images.npy")
    model = layers.load(export_directory, threads=2, engine=engine)
    model(images)
    restored = pickle.loads(pickle.dumps(model))
    assert restored.threads == 2
    np.testing.assert_allclose(restored(images), np.load(export_directory / "expected.npy"), atol=1e-4)


def test_worker_threads_end_with_their_model(export_directory):
    existing_threads = set(threading.enumerate())
    model = layers.load(export_directory, threads=2, engine="convsearch")
    model(np.load(export_directory / "images.npy"))
    [worker] = set(threading.enumerate()) - existing_threads
    del model
    worker.join(30)
    assert not worker.is_alive()


@pytest.mark.skipif("openvino" not in list_installed_engines(), reason="needs OpenVINO")
def test_openvino_compiles_a_bounded_number_of_batch_sizes(export_directory, monkeypatch):
    core_class = type(openvino_backend._get_core())
    compile_model = core_class.compile_model
    compiled_networks = []

    def record_compilation(core, network, *arguments):
        compiled_networks.append(network)
        return compile_model(core, network, *arguments)

    monkeypatch.setattr(core_class, "compile_model", record_compilation)
    model = layers.load(export_directory, engine="openvino")
    images = np.random.default_rng(0).normal(size=(30, 3, 8, 8)).astype(np.float32)
    expected = layers.load(export_directory, engine="convsearch")(images)
    for batch_size in (*range(7, 31), *range(1, 7)):
        np.testing.assert_allclose(model(images[:batch_size]), expected[:batch_size], atol=1e-4)
    assert len(compiled_networks) == openvino_backend.MAX_COMPILED_BATCH_SIZES + 1


def can_create_mount_namespace():
    return shutil.which("unshare") and subprocess.run(["unshare", "-rm", "true"], check=False).returncode == 0


@pytest.mark.parametrize("is_cache_filled", [True, False])
def test_model_runs_on_a_read_only_file_system(tmp_path, is_cache_filled):
    if not can_create_mount_namespace():
        pytest.skip("needs a mount namespace")
    write_export(nn.Flatten(), tmp_path)
    ignored_files = None if is_cache_filled else shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "layers", tmp_path / "layers", ignore=ignored_files)
    # Every directory in which Numba looks for a cache is under tmp_path, which is mounted read-only.
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", SERVING_SCRIPT]
    if is_cache_filled:
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    mount = 'mount --bind "$HOME" "$HOME" && mount -o remount,bind,ro "$HOME" && cd "$HOME" && ! touch x && exec "$@"'
    process = subprocess.run(
        ["unshare", "-rm", "sh", "-c", mount, "sh", *command], env=environment, capture_output=True, text=True
    )
    assert process.stdout.split() == ["True", str(int(is_cache_filled))], process.stderr
