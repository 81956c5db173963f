from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import search
from layers.engine.model import Model
from search.config.user_code import UserProject
from search.storage.records import TrialSpec
from search.storage.run_directory import RunDirectory
from search.training import quantization
from search.training.regression_guard import RegressionGuard
from search.training.scoring import compute_score
from search.training.trial import TrialPrunedError, TrialRunner

LAYER = "layer3.0.conv2"


@pytest.fixture(scope="module")
def runner(finished):
    return TrialRunner(RunDirectory(finished[0]), UserProject())


def train_with_one_layer(runner, precision="fp32", max_divergence=None, **layer_config):
    """Train a plan that replaces only LAYER. Return the student, its graph and the training summary."""
    plan = {"precision": precision, "layers": {LAYER: layer_config}}
    hyperparameters = runner.context.config.train.default_hyperparameters
    return runner.build_and_train(TrialSpec("sampler", plan, hyperparameters, 640, max_divergence=max_divergence))


def measure_accuracy(runner, graph):
    return compute_score(runner.context.task, Model(graph), runner.context.validation, 64, 1).accuracy


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_larger_lambda_ends_a_short_trial_with_fewer_non_zeros(runner, precision):
    sparsities = []
    for strength in (0, 0.3, 0.5):
        _, _, summary = train_with_one_layer(runner, precision, family="lcnn", sparsity=0.5, **{"lambda": strength})
        sparsities.append(summary.sparsity[LAYER])
    assert [sparsity["fitted"] for sparsity in sparsities] == pytest.approx([0.5] * 3, abs=0.01)
    assert sparsities[0]["fitted"] == sparsities[0]["trained"] < sparsities[1]["trained"] < sparsities[2]["trained"]


def test_a_high_divergence_prunes_a_plan_unless_its_layers_change_in_training(runner):
    with pytest.raises(TrialPrunedError):
        train_with_one_layer(runner, max_divergence=0.001, family="lcnn", sparsity=0.99)
    for layer_config in ({"family": "lcnn", "sparsity": 0.99, "lambda": 0.1}, {"family": "lccl"}):
        _, _, summary = train_with_one_layer(runner, max_divergence=0, **layer_config)
        assert summary.train_images == 640


def test_gates_close_during_a_trial(runner):
    _, _, summary = train_with_one_layer(runner, family="lccl", sparsity=0.5)
    assert summary.sparsity[LAYER]["fitted"] < 0.01
    assert summary.sparsity[LAYER]["trained"] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize(("max_calibration_drop", "expects_qat"), [(100, False), (-100, True)])
def test_a_trial_uses_qat_only_if_calibration_costs_too_much_accuracy(runner, max_calibration_drop, expects_qat):
    with (
        patch.object(quantization, "MAX_CALIBRATION_DROP", max_calibration_drop),
        patch.object(RegressionGuard, "restore_if_worse", return_value=None),
    ):
        _, graph, summary = train_with_one_layer(runner, "int8", family="lcnn", sparsity=0.5)
    assert summary.trained_with_rounding == expects_qat
    assert measure_accuracy(runner, graph) > 60


def test_dense_int8_keeps_its_calibration_if_qat_lowers_its_accuracy(runner):
    hyperparameters = runner.context.config.train.default_hyperparameters | {"learning_rate": 5}
    spec = TrialSpec("dense", {"precision": "int8", "layers": {}}, hyperparameters)
    with patch.object(quantization, "MAX_CALIBRATION_DROP", -100):
        _, graph, summary = runner.build_and_train(spec)
    assert (summary.trained_with_rounding, summary.train_images) == (False, 0)
    assert measure_accuracy(runner, graph) > 60


def test_the_output_of_a_fully_pruned_filter_is_its_norms_bias(runner):
    student, _, _ = train_with_one_layer(runner, family="lcnn", dictionary="100%", sparsity=0.999)
    is_pruned = ~student.get_submodule(LAYER).lookup.weight.flatten(1).any(1)
    norm = student.get_submodule(LAYER.replace("conv", "bn"))
    norm_outputs = []
    norm.register_forward_hook(lambda _module, _inputs, output: norm_outputs.append(output.detach().clone()))
    student(runner.context.calibration_images)
    assert is_pruned.any()
    assert (norm_outputs[0] - norm.bias[:, None, None])[:, is_pruned].abs().max() < 1e-4


@pytest.mark.parametrize("has_parent", [False, True])
def test_training_that_makes_a_model_worse_is_undone(runner, finished, has_parent):
    original = search.front(finished[0]).baseline
    hyperparameters = runner.context.config.train.default_hyperparameters | {"learning_rate": 5}
    spec = TrialSpec("sampler", {"precision": "fp32", "layers": {}}, hyperparameters, 192)
    if has_parent:
        spec = replace(spec, source="dense", parent=0, parent_accuracy=original.accuracy)
    student, graph, summary = runner.build_and_train(spec)
    assert summary.was_restored
    assert measure_accuracy(runner, graph) == pytest.approx(original.accuracy, abs=0.01)
    images = runner.context.calibration_images
    torch.testing.assert_close(student.eval()(images), runner.context.fitter.model(images), atol=1e-3, rtol=1e-3)
