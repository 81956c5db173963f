"""Studies that reference the user's Python files."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import layers
import search
from layers.errors import InputError
from search.benchmarking.target import LocalTarget
from search.data.splits import open_split
from search.storage.records import TrialSpec
from search.training.trial import TrialRunner
from tests.search.conftest import prepare_run, run_command, write_file

STUDY = """
model: net.py:build
data: {name: fashion-sample, size: 16, validation: 200, limit: 1000}
teacher: {images: 6400, learning_rate: 0.1}
"""
NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 32, 3, 2, 1)
        self.twice, self.depthwise = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, 1, 1, groups=32)
        self.tied, self.twin, self.head = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 1), nn.Linear(512, 10)
        self.twin.weight = self.tied.weight

    def forward(self, x):
        BRANCH
        x = self.second(self.first(x).relu()).relu()
        x = x + self.twice(self.twice(self.depthwise(x))) + self.tied(x) + self.twin(x)
        return self.head(x.flatten(1))

def build():
    return Net()
"""


def write_net_study(directory, branch="pass"):
    write_file(directory, NET.replace("BRANCH", branch), "net.py")
    return write_file(directory, STUDY)


def test_a_project_that_shadows_our_packages_runs_from_another_directory_with_a_custom_metric(
    tmp_path, monkeypatch, without_ray
):
    project = tmp_path / "my project"
    cwd = tmp_path / "cwd"
    project.mkdir()
    study = search.init("locate", project)
    code = (project / "locate.py").read_text()
    code = code.replace("SIDE = 32", "from layers import SIDE\nimport search, spaces.sub")
    write_file(project, code + "\nassert search.IS_USER_MODULE and spaces.sub.IS_USER_MODULE\n", "locate.py")
    write_file(project, "SIDE = 32", "layers.py")
    write_file(cwd, "IS_USER_MODULE = True", "search.py")
    write_file(cwd / "spaces", "IS_USER_MODULE = True", "sub.py")
    write_file(cwd, "raise SystemExit('the layers.py beside the model file must take precedence')", "layers.py")
    overrides = ["planner=false", "teacher.images=6400", "train={images: 320, rungs: 1}", "data.arguments.images=1500"]
    overrides.append("budget.workers=1")  # the other commands on Ray have two
    result = run_command("run", study, "--trials", 2, *(f"--set={override}" for override in overrides), cwd=cwd)
    assert result.returncode == 0 and "pixel_error" in result.stdout, result.stderr
    run = cwd / "runs" / "locate"
    results = search.front(run)
    assert not results.failures and results.baseline.accuracy == 100
    assert results.baseline.metric < 6.5  # always guessing the centre is 7.7 pixels off
    point = results.trials[-1]
    split = open_split(run / "data", "validation")
    [export] = search.export(run, tmp_path / "out", trial=point.trial)
    errors = np.linalg.norm(layers.load(export)(split.read_images(slice(None)).numpy()) - split.labels, axis=1)
    assert point.metric == pytest.approx(32 * errors.mean(), rel=1e-3)
    assert point.accuracy == pytest.approx(200 - 100 * point.metric / results.baseline.metric, abs=0.01)
    monkeypatch.chdir(cwd)
    assert search.check(export / "study.yaml")["input_shape"] == [1, 32, 32]
    Image.fromarray(split.read_rows("pixels", 0)[..., 0]).save(tmp_path / "ring.png")
    [prediction] = search.predict(export, tmp_path / "ring.png")
    assert np.linalg.norm(prediction["output"] - split.labels[0]) == pytest.approx(errors[0], abs=1e-4)
    assert search.train(run, point.trial, images=320, quiet=True).parent == point.trial

    write_file(project, "SIDE = 33", "layers.py")
    with pytest.raises(InputError, match=r"layers\.py has changed"):
        search.train(run, point.trial)


def test_an_untrusted_run_cannot_execute_the_code_that_it_names(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    stored = json.loads((run / "run.json").read_text())
    model_file = write_file(run, "open(__file__ + '.ran', 'w')", "net.py")
    stored["study"]["model"]["name"] = f"{model_file}:build"
    (run / "run.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="has not been run on this machine"):
        search.train(run, 3)
    [manifest] = search.export(run, tmp_path / "out", trial=3).values()
    assert manifest["checked"]["model.safetensors"] is None and not (run / "net.py.ran").exists()


def test_check_reports_why_layers_stay_dense(tmp_path):
    reasons = {layer["name"]: layer["why_dense"] for layer in search.check(write_net_study(tmp_path))["layers"]}
    assert reasons["first"] is reasons["second"] is None
    assert "more than once" in reasons["twice"] and "tied" in reasons["twin"] and "depthwise" in reasons["depthwise"]


def test_a_network_without_batch_norm_is_fitted_closely(tmp_path):
    directory, resolved = prepare_run(write_net_study(tmp_path))
    trial_runner = TrialRunner(directory, resolved.study.project)
    plan = {"layers": {"second": {"family": "lcnn", "dictionary": "75%", "sparsity": 0.5}}, "precision": "fp32"}
    spec = TrialSpec("sampler", plan, resolved.study.settings.train.default_hyperparameters)
    _, _, summary = trial_runner.build_and_train(spec)
    assert summary.stitched_divergence < 0.05


def test_a_model_that_fx_cannot_trace_is_timed_through_onnx_in_both_precisions(tmp_path, capsys):
    directory, resolved = prepare_run(write_net_study(tmp_path, "if x.abs().max() > 100: x = x / 255"))
    assert "timed through ONNX" in capsys.readouterr().err
    trial_runner = TrialRunner(directory, resolved.study.project)
    hyperparameters = resolved.study.settings.train.default_hyperparameters
    for number, precision in enumerate(("fp32", "int8"), 1):
        plan = {"precision": precision, "layers": {"second": {"family": "lcnn", "sparsity": 0.5}}}
        trial_runner.run(TrialSpec("sampler", plan, hyperparameters, 320, number=number))
    target = LocalTarget(directory, resolved.study.project)
    original, fp32, int8 = map(target.measure_trial, range(3))
    assert min(fp32.validation.accuracy, int8.validation.accuracy) > original.validation.accuracy - 8 > 55
    assert int8.training.size_bytes < fp32.training.size_bytes


def test_a_model_with_data_dependent_control_flow_is_rejected(tmp_path):
    with pytest.raises(InputError, match="different paths for different images"):
        prepare_run(write_net_study(tmp_path, "if x[0].mean() > -0.7: x = -x"), "teacher.images=64")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def built(): pass", r"has no function named build\. Did you mean built"),
        ("def build():\n    return 1 / 0", r"net\.py, line 2, raised ZeroDivisionError"),
        ("import absent", "No module named 'absent'"),
        ("def build(): return 3", "must return a torch module, got a int"),
        ("import sys\nsys.exit(2)", "__main__"),
    ],
)
def test_an_error_in_user_code_has_its_location(tmp_path, code, message):
    write_file(tmp_path, code, "net.py")
    with pytest.raises(InputError, match=rf"line 2: model\.name: .*{message}"):
        search.check(write_file(tmp_path, STUDY))
