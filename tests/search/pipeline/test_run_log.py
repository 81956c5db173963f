"""The run's search.log holds the details that the terminal leaves out."""

import re
from unittest.mock import patch

import search
from search.training.trial import TrialRunner
from tests.search.conftest import write_file

STUDY = """
model: net.py:build
data: {name: fashion-sample, size: 16, validation: 50, limit: 200}
space: [{layers: "0", lcnn: {dictionary: 100%, sparsity: [0.3, 0.5]}}]
teacher: {images: 64}
train: {images: 64, rungs: 1}
target: {precision: fp32}
planner: false
budget: {trials: 1}
"""
MODEL = """
from torch import nn

def build():
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)]
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.{activation}(), *head)
"""


def run_study(directory, activation):
    """Run a one-plan study of a model with that activation. Return the results and the log's text."""
    write_file(directory, MODEL.format(activation=activation), "net.py")
    results = search.run(write_file(directory, STUDY), directory / "run", quiet=True)
    return results, (directory / "run/search.log").read_text("utf-8")


def test_the_log_holds_a_failed_trials_traceback(tmp_path, without_ray):
    build_and_train = TrialRunner.build_and_train

    def fail_new_plans(runner, spec):
        if spec.is_new_plan:
            raise RuntimeError("injected failure")
        return build_and_train(runner, spec)

    with patch.object(TrialRunner, "build_and_train", fail_new_plans):
        results, log = run_study(tmp_path, "ReLU")
    [(number, cause)] = results.failures.items()
    assert "injected failure" in cause and "Traceback" not in cause
    assert re.search(rf"Trial {number} failed.*\nTraceback \(most recent call last\):\n", log)
    assert "in fail_new_plans\n" in log and "\nRuntimeError: injected failure\n" in log
    assert "runs in ONNX Runtime" not in log


def test_the_log_holds_the_reason_for_a_fallback_to_onnx_runtime(tmp_path, without_ray):
    results, log = run_study(tmp_path, "Softsign")
    assert not results.failures
    assert re.search(r"runs in ONNX Runtime: .*Softsign", log)
