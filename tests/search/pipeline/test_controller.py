"""The search controller on a real run, with its trials trained in this process."""

import errno
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import search
from layers.errors import ExecutionError, InputError, StorageError
from search.benchmarking import host_info
from search.config.user_code import UserProject
from search.storage.run_directory import RunDirectory
from search.storage.trial_store import TrialStore
from search.training import artifacts
from search.training.trial import TrialRunner
from tests.search.conftest import TINY, prepare_run, write_file
from tests.search.synthetic_runs import read_measurement


@pytest.fixture
def run_path(finished, tmp_path, without_ray):
    return shutil.copytree(finished[0], tmp_path / "run")


def test_consecutive_similar_failures_stop_the_search_with_their_cause(tmp_path, without_ray):
    errors = [ValueError(f"shape {index} is wrong") for index in range(99)]
    overrides = ["teacher.images=64", "planner=false"]
    with (
        patch.object(TrialRunner, "build_and_train", side_effect=errors),
        pytest.raises(ExecutionError, match=r"3 trials in a row failed alike: ValueError: shape \d is wrong"),
    ):
        search.run(TINY, tmp_path / "new", 50, settings=overrides, quiet=True)
    assert len(search.front(tmp_path / "new").failures) == 3


def test_a_full_disk_is_reported_and_fails_no_trial(run_path):
    with (
        patch.object(artifacts, "save_student", side_effect=OSError(errno.ENOSPC, "No space left on device")),
        pytest.raises(StorageError, match="The disk is full"),
    ):
        search.run(TINY, run_path, 6, quiet=True)
    [unfinished_number] = TrialStore(RunDirectory(run_path)).unfinished
    results = search.run(TINY, run_path, 6, quiet=True)
    assert not results.failures
    assert unfinished_number in results.stopped or results.get_point(unfinished_number)


def test_every_point_is_timed_again_on_another_cpu(run_path):
    before = search.front(run_path)
    with patch.object(host_info, "_get_processor_name", lambda: "Another CPU"):
        after = search.run(TINY, run_path, quiet=True)
    assert {point.machine["processor"] for point in after.trials} == {"Another CPU"}
    assert all(new.latency_ms != old.latency_ms for new, old in zip(after.trials, before.trials, strict=True))
    assert all(point.test_accuracy for point in after.front) and after == search.front(run_path)


def add_dominated_trial(store, point, plan, penalty):
    """Store a copy of `point` with `penalty` points less accuracy and a `penalty` times lower speedup."""
    spec = store.start_trial(replace(store.specs[point.trial], plan=plan, params={}))
    shutil.copytree(store.directory.get_trial_path(point.trial), store.directory.get_trial_path(spec.number))
    changes = {"accuracy": point.accuracy - penalty, "speedup": point.speedup / penalty, "disturbed": False}
    store.complete_trial(spec, read_measurement(store.directory, point.trial, **changes))
    return spec.number


def test_trials_far_from_the_front_lose_their_weights_and_can_be_trained_again(run_path, tmp_path):
    store = TrialStore(RunDirectory(run_path))
    best = store.get_results().by_family()["lcnn"][0]
    far_number = add_dominated_trial(store, best, best.plan, penalty=30)
    near_number = add_dominated_trial(store, best, best.plan, penalty=5)
    dense_number = add_dominated_trial(store, best, store.specs[0].plan, penalty=20)
    results = search.run(TINY, run_path, settings=["budget.keep=0"], quiet=True)
    numbers_with_weights = {int(path.parent.name) for path in run_path.glob("trials/*/*.safetensors")}
    assert numbers_with_weights == {point.trial for point in results.trials if point.has_weights}
    assert numbers_with_weights >= {best.trial, *(point.trial for point in results.reported)}
    assert numbers_with_weights & {far_number, near_number, dense_number} == {dense_number}

    with pytest.raises(InputError, match=rf"weights were removed\. `search train .* --trial {far_number}`"):
        search.export(run_path, tmp_path / "out", trial=far_number)
    retrained = search.train(run_path, far_number, quiet=True)
    assert (retrained.plan, retrained.train_images, retrained.has_weights) == (best.plan, best.train_images, True)
    assert retrained.accuracy == pytest.approx(best.accuracy, abs=3)


def test_a_seed_gives_the_same_split_anchors_and_weights_in_any_trial_order(finished, tmp_path):
    store = TrialStore(RunDirectory(finished[0]))
    family_fronts = store.get_results().by_family().values()
    specs = [replace(store.specs[points[0].trial], max_divergence=None) for points in family_fronts]

    def train_trials(name, ordered_specs, global_seed):
        torch.manual_seed(global_seed)
        directory, _ = prepare_run(write_file(tmp_path / name, TINY.read_text()), "teacher.images=640")
        runner = TrialRunner(directory, UserProject())
        for spec in ordered_specs:
            runner.run(spec)
        return directory.path

    forward_run = train_trials("forward", specs, global_seed=3)
    reverse_run = train_trials("reverse", specs[::-1], global_seed=5)
    for path in forward_run.glob("data/*.npy"):
        assert path.read_bytes() == (reverse_run / "data" / path.name).read_bytes(), path.name
    for path in forward_run.glob("trials/*/*.safetensors"):
        relative_path = path.relative_to(forward_run)
        np.testing.assert_equal(load_file(path), load_file(reverse_run / relative_path), str(relative_path))


def test_a_model_that_already_has_family_layers_is_searched_and_resumed(tmp_path, without_ray):
    study = """
model: {name: cifar/lbcnn, arguments: {depth: 1, width: 8, anchors: 8, hidden: 8}}
data: {name: fashion-sample, size: 16, validation: 50, limit: 200}
space: [{layers: stem.0, lcnn: {sparsity: [0.3, 0.5, 0.7]}}]
teacher: {images: 64}
train: {images: 64, rungs: 1}
target: {precision: fp32}
"""
    for trial_count in (2, 3):
        results = search.run(write_file(tmp_path, study), tmp_path / "run", trial_count, quiet=True)
        assert sum(not point.is_dense for point in results.trials) + len(results.stopped) == trial_count
