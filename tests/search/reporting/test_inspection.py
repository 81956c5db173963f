import csv
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import search
from layers.errors import InputError, StorageError
from search.reporting.html.importance import compute_importances
from tests.search.conftest import TINY, invoke_command


def test_layer_costs_sum_to_the_trials_totals(finished):
    results = search.front(finished[0])
    for point in results.trials:
        description = search.show(finished[0], point.trial)
        total = {key: sum(layer[key] for layer in description["layers"]) for key in ("macs", "macs_before", "ms")}
        assert total == pytest.approx(
            {"macs": point.macs, "macs_before": results.baseline.macs, "ms": point.latency_ms}, rel=1e-3
        )
        assert np.mean(description["accuracy_by_class"]) == pytest.approx(point.accuracy, abs=1)


def find_predicted_lcnn_point(run):
    """Return an lcnn plan that was proposed after the tables existed. Earlier ones have no sensitivities."""
    for trial_count in range(6, 16):
        for point in search.front(run).trials:
            if "lcnn" in point.kinds and point.predicted_speedup:
                return point
        search.run(TINY, run, trial_count, quiet=True)
    raise AssertionError("no lcnn plan was proposed from the tables")


def test_show_lists_each_layers_config_and_sensitivity(finished, tmp_path, without_ray):
    run = shutil.copytree(finished[0], tmp_path / "run")
    point = find_predicted_lcnn_point(run)
    lcnn_layers = [layer for layer in search.show(run, point.trial)["layers"] if layer["family"] == "lcnn"]
    assert {layer["layer"] for layer in lcnn_layers} == {
        name for name, layer in point.plan["layers"].items() if layer["family"] == "lcnn"
    }
    assert all(layer["damage"] > 0 and layer["macs"] < layer["macs_before"] for layer in lcnn_layers)
    printed = invoke_command("show", run, point.trial)
    assert "dictionary" in printed and f"--trial {point.trial}" in printed
    with pytest.raises(InputError, match="Trial 999 has not been measured"):
        search.show(run, 999)


def test_runs_are_compared_in_every_format(finished, tmp_path):
    runs = [finished[0], shutil.copytree(finished[0], tmp_path / "$other_$")]
    printed = invoke_command("front", *runs, "--plot", tmp_path / "front.png")
    assert "A: " in printed and "B: " in printed and "within 3" in printed
    assert Image.open(tmp_path / "front.png").size == (1100, 720)
    assert list(json.loads(invoke_command("front", *runs, "--json"))) == list(map(str, runs))
    rows = csv.DictReader(invoke_command("front", *runs, "--csv").splitlines())
    assert {row["run"] for row in rows} == set(map(str, runs))


@pytest.mark.parametrize(("name", "signature"), [("front.svg", b"<?xml"), ("front.PDF", b"%PDF")])
def test_a_plot_takes_its_format_from_its_suffix(finished, tmp_path, name, signature):
    search.plot(finished[0], tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(signature)


def test_results_provide_a_data_frame_and_a_copy_of_the_study(finished):
    results = search.front(finished[0])
    frame = results.dataframe()
    study = results.study()
    assert sorted(frame[frame.on_front].speedup) == [point.speedup for point in results.front]
    study.ask()
    assert len(results.study().trials) == len(study.trials) - 1 >= len(frame)


def test_a_damaged_database_is_reported_by_name(finished, tmp_path):
    shutil.copy(finished[0] / "run.json", tmp_path)
    (tmp_path / "study.db").write_bytes(b"not a database" * 100)
    with pytest.raises(StorageError, match=r"study\.db is damaged"):
        search.front(tmp_path)


def test_the_parameter_that_determines_a_metric_has_the_highest_importance():
    rows = np.random.default_rng(0).random((200, 3))
    importances = compute_importances(
        [({"a": a, "b": b > 0.5, "c": c}, SimpleNamespace(accuracy=a, speedup=b)) for a, b, c in rows]
    )
    assert importances["a"].accuracy > 0.9
    assert importances["b"].speedup > 0.7
    assert max(*importances["c"], importances["a"].speedup, importances["b"].accuracy) < 0.05
