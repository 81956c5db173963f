"""A real descent, from its trials to an export."""

import json
from itertools import pairwise

import pytest

import search
from search.config.user_code import UserProject
from search.storage.records import TrialSpec
from search.storage.run_directory import RunDirectory
from search.training.trial import TrialRunner
from spaces.transforms.replacement import find_family_layers
from tests.search.conftest import replace_ray, write_file
from tests.search.in_process_check import patch_check_process

STUDY = """
model: {name: cifar/resnet8}
data: {name: fashion-sample, size: 16, validation: 200, limit: 1000}
space:
  - {layers: "layer[23].*.conv*", per: stage, lcnn: {dictionary: 100%, sparsity: {min: 0.4, max: 0.9}}}
  - {layers: "layer1.*.conv*", per: stage, lcnn: {dictionary: 100%, sparsity: 0.25}}
teacher: {images: 3200, learning_rate: 0.1}
train: {images: 320, rungs: 1}
target: {precision: int8}
budget: {trials: 6}
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("descent")
    with replace_ray():
        search.run(write_file(directory, STUDY), directory / "run", quiet=True)
    return search.front(directory / "run")


@pytest.fixture(scope="module")
def steps(results):
    assert not results.failures
    return [point for point in results.trials if point.source == "descent"]


def test_each_step_has_fewer_macs_and_inherits_its_parents_training(steps):
    assert [point.train_images for point in steps] == [320, 640, 960]
    assert all(child.parent == parent.trial and child.macs < parent.macs for parent, child in pairwise(steps))


def test_plans_and_optuna_record_the_learned_sparsities_and_fixed_ones_stay(results, steps):
    point = steps[-1]
    reached = {name: values["trained"] for name, values in point.sparsity.items()}
    planned = {name: layer["sparsity"] for name, layer in point.plan["layers"].items()}
    assert planned == pytest.approx(reached, abs=0.005)
    assert [reached.pop(f"layer1.0.conv{index}") for index in (1, 2)] == pytest.approx([0.25] * 2, abs=0.005)
    assert len(set(reached.values())) > 1 and all(0.399 < value <= 0.9 for value in reached.values())
    params = results.study().trials[point.trial].params
    expected = (reached["layer3.0.conv1"] + reached["layer3.0.conv2"]) / 2
    assert params.keys() == {"layer2.0.lcnn.sparsity", "layer3.0.lcnn.sparsity"}
    assert params["layer3.0.lcnn.sparsity"] == pytest.approx(expected, abs=0.005)


def test_a_step_exports_with_its_learned_plan(results, steps, tmp_path):
    with patch_check_process():
        search.export(results.directory.path, tmp_path / "export", trial=steps[-1].trial)
    assert json.loads((tmp_path / "export/plan.json").read_text()) == steps[-1].plan


def test_a_plan_that_is_fitted_to_a_trained_point_inherits_its_zeros_and_its_training(results, steps):
    parent = steps[-1]
    runner = TrialRunner(RunDirectory(results.directory.path), UserProject())
    name = "layer3.0.conv2"
    plan = {"precision": "int8", "layers": {name: {"family": "lcnn", "dictionary": "100%", "sparsity": 0.95}}}
    spec = TrialSpec("planner", plan, parent.recipe | {"learning_rate": 1e-9}, 64, parent.trial, parent.train_images)
    student, _, summary = runner.build_and_train(spec)
    assert summary.train_images == parent.train_images + 64
    assert find_family_layers(student)[name].get_sparsity() == pytest.approx(0.95, abs=0.005)
    small_fraction = (student.get_submodule("layer3.0.conv1").weight.abs() < 1e-6).float().mean()
    assert small_fraction == pytest.approx(parent.sparsity["layer3.0.conv1"]["trained"], abs=0.01)
