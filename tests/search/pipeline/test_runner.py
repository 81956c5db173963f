import argparse
import csv
import gc
import json
import shutil
import weakref
from unittest.mock import patch

import optuna
import pytest

import search
from layers.errors import InputError
from search.pipeline.controller import SearchController
from tests.search.conftest import TINY, invoke_command, run_command


def test_a_run_tries_the_dense_models_and_every_family(finished):
    results = search.front(finished[0])
    assert not results.failures
    assert results.baseline.speedup == 1 and results.baseline.accuracy > 60
    assert results.dense_int8.macs == results.baseline.macs
    families = {layer["family"] for point in results.trials for layer in point.plan["layers"].values()}
    assert families >= {"lcnn", "lbc", "lccl"}


def test_the_front_holds_the_nondominated_trials_and_has_test_accuracies(finished):
    printed = json.loads(run_command("front", finished[0], "--json", "--all").stdout)
    candidates = [point for point in printed["trials"] if not point["lost_classes"]]

    def is_dominated(point):
        return any(
            other["accuracy"] >= point["accuracy"] and other["speedup"] > point["speedup"] for other in candidates
        )

    expected = {point["trial"] for point in candidates if not is_dominated(point)}
    assert {point["trial"] for point in printed["front"]} == expected
    assert all(abs(point["test_accuracy"] - point["accuracy"]) < 10 for point in printed["front"])
    rows = csv.DictReader(invoke_command("front", finished[0], "--csv").splitlines())
    assert [float(row["speedup"]) for row in rows] == [point["speedup"] for point in printed["front"]]


def test_optuna_shows_the_same_front_with_the_studys_metric_and_parameter_names(finished):
    storage = f"sqlite:///{finished[0]}/study.db"
    front_study = optuna.load_study(study_name="front", storage=storage)
    search_study = optuna.load_study(study_name="search", storage=storage)
    assert front_study.metric_names == ["accuracy", "speedup"]
    expected_values = sorted([point.accuracy, point.speedup] for point in search.front(finished[0]).front)
    assert sorted(trial.values for trial in front_study.best_trials) == expected_values
    names = {name for trial in search_study.trials for name in trial.params}
    assert {"precision", "layer1.0.family", "layer2.0.lcnn.lambda", "layer3.0.lbc.anchors"} <= names
    assert all(trial.user_attrs["macs"] and trial.user_attrs["parameters"] for trial in search_study.best_trials)


def test_the_terminal_shows_progress_and_no_library_output(finished):
    _, process = finished
    assert "left" in process.stderr and "front:" in process.stderr and "accuracy (%) against speedup" in process.stdout
    assert not [word for word in ("Warning", "INFO", "ray", "optuna") if word in process.stderr + process.stdout]


def test_plans_near_the_front_are_promoted_with_the_dense_model(finished):
    results = search.front(finished[0])
    promoted = [point for point in results.trials if point.source == "promoted"]
    dense = [point for point in results.trials if point.is_dense and point.precision == "fp32"]
    assert promoted and [point.train_images for point in dense] == [0, 640, 1920]
    for point in promoted:
        assert (point.plan, point.train_images) == (results.get_point(point.parent).plan, 1920)
        assert point.drop == pytest.approx(max(reference.accuracy for reference in dense) - point.accuracy, abs=1e-3)


def test_each_family_has_a_front_at_equal_training(finished):
    fronts = json.loads(invoke_command("front", finished[0], "--by", "family", "--json"))["by_family"]
    assert set(fronts) >= {"lcnn", "lbc", "lccl"}
    assert {point["train_images"] for points in fronts.values() for point in points} == {640}


def test_train_adds_a_longer_trial_of_a_plan_to_the_run(finished, tmp_path, without_ray):
    run = shutil.copytree(finished[0], tmp_path / "run")
    before = search.front(run).by_family()["lbc"][0]
    after = search.train(run, before.trial, images=2560, quiet=True)
    assert (after.parent, after.train_images) == (before.trial, 3200) and after.accuracy > before.accuracy
    assert [point.is_dense for point in search.front(run).trials if point.train_images == 3200].count(True) == 1


def test_all_files_of_a_run_have_the_same_read_permissions(finished):
    assert len({file.stat().st_mode & 0o444 for file in finished[0].rglob("*.*")}) == 1


def test_a_finished_run_is_not_run_again(finished, tmp_path):
    before = search.front(finished[0])
    # The scheduler could find a new promotion, since the final timing has changed the front.
    with patch.object(SearchController, "run_trials", side_effect=AssertionError("the search was restarted")):
        after = search.run(TINY, shutil.copytree(finished[0], tmp_path / "moved"), quiet=True)
    assert [point.ended_seconds for point in after.trials] == [point.ended_seconds for point in before.trials]


def test_a_search_restores_the_garbage_collectors_state(finished, tmp_path, without_ray):
    cycle = argparse.Namespace()
    cycle.itself = cycle
    reference = weakref.ref(cycle)
    thresholds = gc.get_threshold()
    search.run(TINY, shutil.copytree(finished[0], tmp_path / "run"), 6, quiet=True)
    del cycle
    gc.collect()
    assert reference() is None and gc.get_threshold() == thresholds


def test_a_changed_study_does_not_resume_a_run(finished):
    with pytest.raises(InputError, match=r"data\.size\[0\] was 16 and is now 20"):
        search.run(TINY, finished[0], settings=["data.size=20"])


def test_a_directory_of_other_files_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds something that is not a run"):
        search.run(TINY, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
