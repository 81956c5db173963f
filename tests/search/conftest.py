import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from layers.lowering import onnx_fallback
from search.benchmarking.engine_process import ENGINE_PROCESSES
from search.cli import app
from search.config.loader import read_study
from search.pipeline.preparation import prepare_baseline
from search.pipeline.resolution import resolve_study
from search.reporting.progress import Progress
from search.storage.run_directory import RunDirectory
from spaces.architectures.resnet import SmallResNet

TINY = Path(__file__).with_name("tiny.yaml")
COMMAND = str(Path(sys.executable).with_name("search"))
_FORMAT_2_ARCHIVE = Path(__file__).parents[1] / "samples/format-2.tar.xz"


def run_command(*arguments, **run_options):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, **run_options)


def invoke_command(*arguments):
    """Return the standard output of a command that succeeds. It runs in this process, which saves its imports."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Point the user's cache at a temporary directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_engine_processes():
    """Keep the engines' processes from one test to the next, which saves their start-up."""
    with ENGINE_PROCESSES.scope_processes():
        yield


@pytest.fixture(scope="session", autouse=True)
def trace_reference_resnets():
    """Write the ONNX of an original `cifar/resnet` by TorchScript, the fallback, since dynamo takes 4 s for each run.

    Other models, and commands in a subprocess such as that of `finished`, still use dynamo.
    """

    def export_original(model, images):
        if not isinstance(model, SmallResNet):
            return onnx_fallback.export_onnx(model, images)
        with patch.object(onnx_fallback, "_export_with_dynamo", side_effect=NotImplementedError("skipped")):
            return onnx_fallback.export_onnx(model, images)

    with patch("search.pipeline.preparation.export_onnx", export_original):
        yield


@pytest.fixture
def inject_engine_fault(tmp_path_factory, monkeypatch):
    """Replace OpenVINO in child processes with `faulty_openvino`, and return the function that sets its fault."""
    directory = tmp_path_factory.mktemp("engine")
    shutil.copy(Path(__file__).with_name("faulty_openvino.py"), directory / "openvino.py")
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)

    def set_fault(action, stage, precision="int8"):
        (directory / "fault.txt").write_text(f"{action} {stage} {precision}")

    ENGINE_PROCESSES.get_process("openvino").stop()
    yield set_fault
    ENGINE_PROCESSES.get_process("openvino").stop()


@pytest.fixture(scope="session")
def finished(tmp_path_factory, cache):
    """Run the tiny study through the command line and real Ray. Return the run's path and the completed process."""
    working_directory = tmp_path_factory.mktemp("home")
    process = run_command("run", TINY, cwd=working_directory)
    assert process.returncode == 0, process.stderr
    return working_directory / "runs" / "tiny", process


@contextmanager
def replace_ray(confirming_rounds=6):
    """Train trials in this process. Starting Ray's workers takes longer than a tiny study does."""
    from search.execution.in_process import InProcessExecutor

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("search.pipeline.runner.LocalExecutor", InProcessExecutor)
        monkeypatch.setattr("search.benchmarking.latency.CONFIRMING_ROUNDS", confirming_rounds)
        yield


@pytest.fixture
def without_ray():
    with replace_ray():
        yield


@pytest.fixture
def format_2_sample(tmp_path):
    """Unpack release 0.2.0's run and exports: all families, an operator without a kernel, and unfinished trial 12."""
    with tarfile.open(_FORMAT_2_ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def prepare_run(study_path, *overrides):
    """Prepare a run beside the study, up to the start of Ray. Return its directory and the resolved study."""
    resolved = resolve_study(read_study(study_path, overrides))
    directory = RunDirectory(study_path.parent / "run")
    with directory.acquire_lock(resolved.identity):
        prepare_baseline(resolved, directory, Progress(directory, None, quiet=False))
    return directory, resolved


def write_file(directory, text, name="study.yaml"):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text(text)
    return directory / name
