"""The selection rule: the best dense model, validation noise, lost classes, and the advice after a run."""

import csv
import json
from dataclasses import asdict, replace
from statistics import NormalDist

import numpy as np
import pytest

from layers.errors import InputError
from search.algorithms.selection import select_point
from search.cli import deployment_output, output
from search.metrics.lost_classes import find_lost_classes
from search.reporting.advice import list_advice
from search.reporting.csv_output import format_points_csv
from tests.search.synthetic_runs import build_run_results, create_record, create_run_directory, predict_with_errors

LABELS = np.arange(2000) % 10
DENSE_ACCURACY = 88
INT8_DROP = 0.2
SPREAD_DROPS = np.linspace(0, 1, 30) ** 1.5 * 10


def create_record_with_errors(error_count, speedup, kind="plan", train_images=0):
    return create_record(LABELS, predict_with_errors(LABELS, slice(error_count)), speedup, kind, train_images)


def select_within(results, max_drop):
    return select_point(results, None, max_drop, None, None)


def simulate_runs(path, image_count, plan_drops, run_count, is_paired=True):
    """Yield results whose trials have the true drops 0, INT8_DROP and `plan_drops`, from slowest to fastest.

    An image is correct if its margin is positive. Each model adds independent noise to the dense model's margins.
    """
    labels = LABELS[:image_count]
    run_directory = create_run_directory(path, labels)
    generator = np.random.default_rng(image_count)
    models = [("fp32", 0, 0), ("int8", INT8_DROP, 0.05)]  # kind, true drop and noise
    models += [("plan", drop, 0.3 + drop / 25) for drop in plan_drops]
    for _ in range(run_count):
        dense_margins = generator.standard_normal(image_count)
        records = []
        for index, (kind, drop, noise) in enumerate(models):
            margins = (dense_margins + noise * generator.standard_normal(image_count)) / np.hypot(1, noise)
            errors = margins + NormalDist().inv_cdf((DENSE_ACCURACY - drop) / 100) < 0
            records.append(create_record(labels, predict_with_errors(labels, errors), 1 + index, kind, 0, is_paired))
        yield build_run_results(run_directory, records)


@pytest.mark.parametrize("is_paired", [True, False])
@pytest.mark.parametrize("image_count", [100, 400, 2000])
def test_at_most_one_export_in_ten_is_more_than_a_point_past_its_limit(tmp_path, image_count, is_paired):
    true_drops = np.array([0, INT8_DROP, *SPREAD_DROPS])
    runs = list(simulate_runs(tmp_path, image_count, SPREAD_DROPS, 60, is_paired))
    for limit in (1, 3):
        selected = np.array([select_within(results, limit).trial for results in runs])
        assert np.mean(true_drops[selected] > limit + 1) <= 0.1
        if is_paired:  # the rule must not default to fp32, nor to dense int8 when there are enough images
            assert np.mean(selected > 0) > 0.5
            assert image_count < 2000 or np.median(true_drops[selected]) > limit / 2
    if image_count == 100:
        naive = [max(point.trial for point in results.trials if point.drop <= 1) for results in runs]
        assert np.mean(true_drops[naive] > 2) > 0.5


def test_many_candidates_just_past_the_limit_are_rarely_selected(tmp_path):
    runs = simulate_runs(tmp_path, 400, np.linspace(4.05, 5, 30), 100)
    assert np.mean([select_within(results, 3).trial > 1 for results in runs]) <= 0.1


def test_noise_falls_back_to_a_dominated_point_and_names_the_excluded_one(tmp_path, capsys):
    labels = LABELS[:100]
    error_indices = {"fp32": slice(10), "int8": slice(10), "plan": slice(6, 15)}
    records = [
        create_record(labels, predict_with_errors(labels, errors), 1 + index, kind)
        for index, (kind, errors) in enumerate(error_indices.items())
    ]
    results = build_run_results(create_run_directory(tmp_path, labels), records)
    assert [point.trial for point in results.front] == [2]
    assert [select_within(results, limit).trial for limit in (0, 1, 10)] == [0, 1, 2]
    assert [point.trial for point in results.reported] == [0, 1, 2]
    differences = 100.0 * np.array([-1] * 6 + [1] * 5 + [0] * 89)
    assert results.get_point(2).drop_margin == pytest.approx(1.96 * differences.std(ddof=1) / 10, abs=1e-3)
    output.print_selection(results, None)
    printed = capsys.readouterr().out
    assert "trial 1 (int8 dense)" in printed and "Trial 2 (3.00x) has a measured drop of -1.0" in printed
    assert select_within(results, float(printed.split("--max-drop ")[1].split()[0])).trial == 2


def test_drop_is_from_the_best_dense_model_and_equal_training_drop_is_separate(tmp_path):
    records = [
        create_record_with_errors(400, 1, "fp32"),
        create_record_with_errors(290, 1, "fp32", 3200),
        create_record_with_errors(306, 8, "plan", 3200),
        create_record_with_errors(200, 0.99, "fp32", 86400),
        create_record_with_errors(224, 5, "plan", 86400),
    ]
    results = build_run_results(create_run_directory(tmp_path, LABELS), records)
    assert [(point.drop, point.equal_training_drop) for point in results.trials[2::2]] == [(5.3, 0.8), (1.2, 1.2)]
    assert [select_within(results, limit).trial for limit in (1, 2, 6)] == [3, 4, 2]
    assert results.reference.trial == 3


def test_selection_ignores_test_metrics(tmp_path):
    records = [create_record_with_errors(200, 1, "fp32"), create_record_with_errors(204, 4)]
    records[1]["measured"] |= {"test_accuracy": 10.0, "test_drop": 80.0}
    assert select_within(build_run_results(create_run_directory(tmp_path, LABELS), records), 1).trial == 1


@pytest.mark.parametrize("is_paired", [True, False])
@pytest.mark.parametrize("image_count", [40, 100, 2000])
def test_a_point_that_loses_a_class_is_never_selected_and_dominates_no_other(tmp_path, image_count, is_paired, capsys):
    labels = (np.arange(image_count) % 20 == 19).astype(np.int64)
    accurate = predict_with_errors(labels, np.flatnonzero(labels == 0)[: image_count // 16])
    collapsed = np.zeros_like(labels)
    models = [(accurate, 1, "fp32"), (collapsed, 1, "fp32"), (accurate, 3, "plan"), (collapsed, 9, "plan")]
    records = [create_record(labels, *model, is_paired=is_paired) for model in models]
    results = build_run_results(create_run_directory(tmp_path, labels), records)
    assert results.get_point(3).accuracy >= results.get_point(2).accuracy
    assert (results.reference.trial, [point.trial for point in results.front]) == (0, [2])
    assert [point.trial for point in results.by_family()["lcnn"]] == [2]
    selectors = [(100, None, None), (None, 2, None), (None, None, "1s")]
    assert {select_point(results, None, *selector).trial for selector in selectors} == {2}
    with pytest.raises(InputError, match="each loses a class: 3"):
        select_point(results, None, None, 5, None)
    point = select_point(results, 3, None, None, None)
    assert (point.worst_class, point.worst_class_accuracy, point.lost_classes) == ("class-1", 0, ["class-1"])
    output.print_front(results, everything=True)
    printed = capsys.readouterr().out
    assert "!0" in printed and "It loses the class class-1" in printed and "task.accuracy: balanced" in printed


@pytest.mark.parametrize(("class_count", "class_size"), [(10, 10), (37, 3), (200, 2), (1000, 5)])
def test_small_classes_are_not_lost_by_chance(class_count, class_size):
    generator = np.random.default_rng(0)
    dense_hits = generator.binomial(class_size, 0.8, (50, class_count))
    class_hits = generator.binomial(dense_hits, 0.94)
    assert np.mean([bool(find_lost_classes(*pair)) for pair in zip(class_hits, dense_hits, strict=True)]) <= 0.1


def test_balanced_accuracy_is_the_mean_recall_and_its_margin_matches_a_bootstrap(tmp_path):
    labels = (np.arange(1000) < 100).astype(np.int64)
    dense = predict_with_errors(labels, slice(90, 190))
    plan = predict_with_errors(labels, slice(70, 190))
    records = [create_record(labels, *model, is_balanced=True) for model in ((dense, 1, "fp32"), (plan, 3))]
    run_directory = create_run_directory(tmp_path, labels, {"task": {"accuracy": "balanced"}})
    point = build_run_results(run_directory, records).get_point(1)
    assert (point.accuracy, point.drop, point.accuracy_kind) == ((70 + 90) / 2, 10, "balanced")
    bootstrap_drops = np.random.default_rng(0).binomial(100, 0.2, 10_000) / 2
    assert point.drop_margin == pytest.approx(1.96 * bootstrap_drops.std(), rel=0.05)


@pytest.mark.parametrize("is_seen", [True, False])
def test_every_output_says_when_the_images_were_seen(tmp_path, capsys, is_seen):
    run_directory = create_run_directory(tmp_path, LABELS, validation_seen=is_seen, test_seen=is_seen)
    results = build_run_results(run_directory, [create_record_with_errors(200, 1, "fp32")])
    [row] = csv.DictReader(format_points_csv({"run": (results.front, results)}).splitlines())
    [point] = json.loads(json.dumps(results.as_dict()))["front"]
    assert [row["validation_seen"], row["test_seen"]] == [str(is_seen)] * 2
    assert [point["validation_seen"], point["test_seen"]] == [is_seen] * 2
    output.print_front(results)
    output.print_trial(point | {"layers": [], "export": ""})
    measured = {key: value for key, value in point.items() if key != "plan"}
    deployment_output.print_export("exported", {"input": {}, "measured": measured, "checked": {}})
    printed = capsys.readouterr().out
    assert printed.count("The validation and test images may have been seen") == (3 if is_seen else 0)
    assert ("(seen)" in printed) == is_seen


def test_export_prints_the_test_drop_its_margin_and_the_agreement(tmp_path, capsys):
    results = build_run_results(create_run_directory(tmp_path, LABELS), [create_record_with_errors(200, 1, "fp32")])
    test_metrics = {"test_accuracy": 88.0, "test_drop": 1.25, "test_drop_margin": 0.6, "test_agreement": 96.5}
    measured = asdict(replace(results.baseline, test_reference_trial=7, **test_metrics))
    del measured["plan"]
    deployment_output.print_export("exported", {"input": {}, "measured": measured, "checked": {}})
    assert "drop 1.2 ± 0.6 from trial 7. It agrees with the original on 96.5%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("plans", "expected"),
    [
        ([], ["No plan but the dense ones", "--time"]),
        ([(200, 2), (210, 3.1)], ["nothing better than dense int8 (trial 1, 3.00x)", "trial 3", "add `width`"]),
        ([(400, 6), (900, 9)], ["nothing better than dense int8", "drops 10.0 points", "--trial 2`"]),
        ([(230, 4)], []),
    ],
)
def test_a_run_without_a_plan_better_than_dense_int8_says_what_to_change(tmp_path, plans, expected):
    dense = [create_record_with_errors(200, 1, "fp32"), create_record_with_errors(202, 3, "int8")]
    records = dense + [create_record_with_errors(*plan) for plan in plans]
    advice = " ".join(list_advice(build_run_results(create_run_directory(tmp_path, LABELS), records)))
    assert all(text in advice for text in expected) and bool(advice) == bool(expected)


@pytest.mark.parametrize(("accuracy", "is_different"), [("top-1", False), ("balanced", True)])
def test_keys_that_an_earlier_format_lacks_do_not_make_runs_differ(tmp_path, capsys, accuracy, is_different):
    studies = {"stored": {}, "new": {"task": {"accuracy": accuracy}, "data": {"name": "images", "crop_mode": None}}}
    records = [create_record_with_errors(200, 1, "fp32")]
    runs = {
        name: build_run_results(create_run_directory(tmp_path / name, LABELS, study), records)
        for name, study in studies.items()
    }
    output.print_comparison(runs, everything=False)
    assert ("These runs differ in" in capsys.readouterr().out) == is_different
