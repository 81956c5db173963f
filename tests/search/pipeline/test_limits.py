"""The limits on the drop and the speedup: their syntax, the front, the selection, the advice and a resumed run."""

import numpy as np
import pytest
from typer.testing import CliRunner

import search
from layers.errors import InputError
from search.algorithms.hypervolume import PredictedPoint
from search.algorithms.optuna_sampler import Sampler
from search.algorithms.selection import select_point
from search.cli import output
from search.cli.commands import app
from search.config.loader import apply_limits, read_study
from search.config.objectives import Goal
from search.reporting.advice import describe_next_command, list_advice
from search.storage.run_directory import RunDirectory
from search.storage.trial_store import TrialStore
from tests.search.conftest import TINY
from tests.search.synthetic_runs import build_run_results, create_record, create_run_directory, predict_with_errors

LABELS = np.arange(10_000) % 10
# The drop from trial 0, the speedup, and the kind.
TRIALS = [(0, 1, "fp32"), (0.1, 2.5, "int8"), (0.8, 3, "plan"), (1.8, 5, "plan"), (2.8, 8, "plan"), (6, 12, "plan")]


def build_results(path, constraints, trials=TRIALS):
    records = [
        create_record(LABELS, predict_with_errors(LABELS, slice(round(1000 + 100 * drop))), *others)
        for drop, *others in trials
    ]
    return build_run_results(create_run_directory(path, LABELS, {"goal": {"constraints": constraints}}), records)


def list_front(results):
    return [point.trial for point in results.front]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("{max: 2}", 2), ("{max: 2%}", 2), ("{max: 0}", 0), ("{max: 0.5 points}", 0.5), ("2", 2), ("1.5%", 1.5)],
)
def test_a_drop_is_in_points(text, expected):
    goal = read_study(TINY, [f"goal.constraints.drop={text}"]).settings.goal
    assert (goal.max_drop, goal.min_speedup, goal.costs) == (expected, None, ["speedup"])


@pytest.mark.parametrize("value", ["-1", "100", "small", "2x", "true", ".nan", "2%%", "[2]"])
def test_an_invalid_drop_names_its_key(value):
    with pytest.raises(InputError, match=r"goal\.constraints\.drop\.max: must be points of accuracy"):
        read_study(TINY, [f"goal.constraints.drop.max={value}"])


def test_a_drop_is_neither_a_minimum_nor_an_objective():
    with pytest.raises(InputError, match=r"drop\.min: .* only an upper limit"):
        read_study(TINY, ["goal.constraints.drop.min=1"])
    with pytest.raises(InputError, match="got 'drop'"):
        read_study(TINY, ["goal.objectives=[drop, speedup]"])


def test_a_flag_replaces_only_its_own_limit():
    study = read_study(TINY, ["goal.constraints={drop: 2, speedup: {min: 2x, max: 9}, macs: {max: 1M}}"])
    expected = {"drop.max": 2, "speedup.min": 2, "speedup.max": 9, "macs.max": 1e6}
    assert apply_limits(study, 0, None).settings.goal.limits == expected | {"drop.max": 0}
    assert apply_limits(study, None, "4x").settings.goal.limits == expected | {"speedup.min": 4}


@pytest.mark.parametrize(("flag", "value"), [("max_drop", -1), ("max_drop", "little"), ("min_speedup", 0)])
def test_an_invalid_flag_is_refused_before_a_run_is_created(tmp_path, flag, value):
    with pytest.raises(InputError, match=f"{flag.replace('_', '-')}: must be .* got {value}"):
        search.run(TINY, tmp_path / "run", **{flag: value})
    assert not (tmp_path / "run").exists()


def test_an_untrained_point_is_checked_for_its_speedup_but_not_its_drop():
    goal = Goal(constraints={"drop": 0, "speedup": {"min": 4}})
    assert goal.sum_violations(PredictedPoint(50, 40, 3, 1, 1, 1, 1), trained=False) == 0.25


@pytest.mark.parametrize(
    ("constraints", "expected_front", "expected_export"),
    [
        ({}, [0, 1, 2, 3, 4, 5], 2),
        ({"drop": 0}, [0], 0),
        ({"drop": 2}, [0, 1, 2, 3], 3),
        ({"speedup": {"min": 6}}, [4, 5], 4),
        ({"drop": 3, "speedup": {"min": 4}}, [3, 4], 4),
    ],
)
def test_the_limits_determine_the_front_and_the_default_export(
    tmp_path, capsys, constraints, expected_front, expected_export
):
    results = build_results(tmp_path, constraints)
    assert list_front(results) == expected_front
    assert select_point(results, None, None, None, None).trial == expected_export
    output.print_run_summary(results)
    printed = capsys.readouterr().out
    assert f": trial {expected_export} (" in printed
    assert ("The front is limited to" in printed) == ("within 1 point" not in printed) == bool(constraints)
    assert describe_next_command(results).endswith("--to exported") == bool(constraints)


def test_a_selector_overrides_the_limit_of_the_same_name(tmp_path):
    results = build_results(tmp_path, {"drop": 2, "speedup": {"min": 4}})
    assert select_point(results, None, "7%", None, None).trial == 5
    assert select_point(results, None, None, "2.8x", None).trial == 2
    with pytest.raises(InputError, match="limited to a drop of at most 2 points and a speedup of at least 4x"):
        select_point(results, None, None, 8, None)


def test_a_better_dense_model_removes_points_from_the_front(tmp_path):
    results = build_results(tmp_path, {"drop": 2}, [*TRIALS, (-1, 1, "fp32", 3200)])
    assert list_front(results) == [6, 1, 2]


def test_limits_that_no_point_meets_give_the_excess_in_points_and_a_remedy(tmp_path, capsys):
    results = build_results(tmp_path, {"drop": 2.5, "speedup": {"min": 8}})
    output.print_run_summary(results)
    printed = capsys.readouterr().out
    assert "Trial 4 misses drop.max by 0.3 points." in printed
    assert f"`search train {tmp_path} --trial 4`" in printed


def test_the_advice_judges_plans_by_the_run_s_limit(tmp_path):
    trials = [TRIALS[0], TRIALS[1], TRIALS[5]]
    assert list_advice(build_results(tmp_path / "wide", {"drop": 7}, trials)) == []
    assert list_advice(build_results(tmp_path / "narrow", {"drop": 2}, trials))[0].endswith("within 2 points.")


def test_the_sampler_compares_a_first_training_with_an_equally_trained_dense_model(tmp_path):
    results = build_results(tmp_path, {"drop": 2}, [*TRIALS, (-5, 1, "fp32", 3200)])
    sampler = Sampler("tpe", results.goal, 0)
    for trial in (3, 4):
        sampler.add_result({}, {}, results.get_point(trial))
    assert [trial.constraints["drop.max"] for trial in sampler._study.trials] == pytest.approx([-0.1, 0.4])


def test_a_stored_run_resumes_with_other_limits_but_not_with_other_constraints(format_2_sample, without_ray):
    study, run = format_2_sample / "study.yaml", format_2_sample / "run"
    results = search.run(study, run, trials=5, quiet=True, max_drop="0", min_speedup=0.01)
    assert search.front(run).goal.limits == {"drop.max": 0, "speedup.min": 0.01}
    assert results.front and all(point.drop <= 0 for point in results.front)
    assert "a drop of at most 0 points" in (run / "report.html").read_text()
    constraints = {trial.number: trial.constraints for trial in results.study().trials}
    assert all(constraints[point.trial]["drop.max"] == point.drop for point in results.trials)

    record = RunDirectory(run).read_record()
    assert TrialStore(RunDirectory(run)).is_final
    with RunDirectory(run).acquire_lock(record.identity | {"goal": {"constraints": {"drop": 50}}}):
        assert not TrialStore(RunDirectory(run)).is_final

    results = search.run(study, run, trials=5, quiet=True)
    assert results.goal.limits == {} and not any(trial.constraints for trial in results.study().trials)
    assert [trial.user_attrs["trial"] for trial in results.study("front").trials] == list_front(results)
    with pytest.raises(InputError, match=r"another study: goal\.constraints\.macs"):
        search.run(study, run, settings=["goal.constraints.macs.max=1M"], quiet=True)


def test_the_command_line_passes_both_limits_with_their_units(format_2_sample, without_ray):
    study, run = str(format_2_sample / "study.yaml"), str(format_2_sample / "run")
    arguments = ["run", study, "--out", run, "--trials", "5", "--max-drop", "40%", "--min-speedup", "0.01x"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "a drop of at most 40 points and a speedup of at least 0.01x" in result.stdout
    assert result.stdout.endswith(f"Next: search export {run} --to exported\n")
