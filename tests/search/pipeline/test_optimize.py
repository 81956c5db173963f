"""`search.optimize`, on a class of `__main__` as a notebook has it, through real Ray."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import layers
import search
from layers.errors import InputError
from tests.manual import find_examples
from tests.search.conftest import run_command

SETTINGS = ["train.images=64", "train.rungs=1", "planner=false", "target.engines=[convsearch,onnxruntime]"]
SCRIPT = f"""
import functools, sys, torch, search
from torch import nn
from torch.utils.data import DataLoader

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU())
        self.head = nn.Linear(16, 4)

    def forward(self, images):
        features = self.body(images).mean((2, 3))
        return {{"features": features, "scores": self.head(features), "size": images.shape[2]}}

torch.manual_seed(0)
model = Net()
images = torch.randn(160, 3, 1, 1) + 0.1 * torch.randn(160, 3, 12, 12)
train_loader, validation_loader = (DataLoader(part, 16, shuffle=True) for part in images.split([100, 60]))
search.optimize = functools.partial(search.optimize, trials=1, settings={SETTINGS})
forward = Net.forward
{find_examples("python")["python-0"]}
assert Net.forward is forward and model.training
assert (student(images)["scores"] - torch.tensor(fast(images.numpy())["scores"])).abs().max() < 0.05
print(len(results.trials), results.baseline.accuracy_kind)
"""


def test_a_module_of_a_script_is_searched_resumed_and_exported_by_the_command_line(tmp_path):
    def run_script():
        process = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout.split()

    first_output = run_script()
    assert first_output[1] == "agreement"
    assert run_script() == first_output

    results = search.front(tmp_path / "runs/mine")
    assert not results.failures and not list(results.directory.path.rglob("*.objects"))
    assert "agree-" in run_command("front", results.directory.path).stdout
    process = run_command(
        "export", results.directory.path, "--trial", results.trials[-1].trial, "--to", tmp_path / "out"
    )
    assert process.returncode == 0, process.stderr
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["outputs"], manifest["main_output"]) == (["features", "scores"], 1)
    assert manifest["checked"]["model.safetensors"]
    outputs = layers.load(tmp_path / "out")(np.zeros((1, 3, 12, 12), np.float32))
    assert outputs["features"].shape == (1, 16) and outputs["size"] is None


def test_multi_label_targets_train_the_model_and_a_changed_model_is_refused(tmp_path, without_ray):
    colors = torch.randint(2, (200, 3))
    data = TensorDataset((colors[:, :, None, None] * 150 + torch.randint(100, (200, 3, 16, 16))).byte(), colors.float())
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU())
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)])
    options = {"out": tmp_path / "run", "time": None, "trials": 1, "quiet": True}
    options["settings"] = [*SETTINGS, "teacher.images=1600", "model.trained=false", "data.size=16"]

    results = search.optimize(model, data, **options)

    assert not results.failures
    assert results.baseline.metric_name == "F1" and results.baseline.metric > 0.85
    with pytest.raises(InputError, match="the model, its weights or one of the task's functions has changed"):
        search.optimize(model.append(nn.Identity()), data, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "net.onnx"}, "must be a torch module, got a str.*ONNX"),
        ({"metric": len}, "needs both a metric and `better"),
        ({"loss": "mse"}, "loss: must be a function"),
    ],
)
def test_an_invalid_argument_is_named(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        search.optimize(**{"model": nn.Conv2d(3, 4, 1), "train_data": [], "out": tmp_path / "run"} | arguments)
