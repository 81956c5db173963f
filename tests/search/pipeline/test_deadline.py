"""The time budget: the estimate, the rejection, each stage's fraction and the progress lines. Clocks are simulated."""

import re
import time
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.numpy import load_file

import search
from layers.errors import ExecutionError, InputError
from search.algorithms.planner import Planner
from search.algorithms.surrogate import SurrogateModel
from search.config.loader import read_study
from search.config.objectives import Goal
from search.config.units import parse_seconds
from search.pipeline import budgeting, preparation
from search.pipeline.resolution import resolve_study
from search.reporting import progress
from search.storage.run_directory import RunDirectory
from search.system.deadline import Deadline, DeadlineExceededError
from search.system.durations import format_duration
from spaces.sensitivity import ProfilingContext, TableBuilder, measure_tables
from spaces.transforms.fitting import LayerFitter
from tests.search.conftest import TINY, prepare_run, write_file

STUDY = """
model: {name: cifar/resnet8, arguments: {width: 4}}
data: {name: fashion-sample, size: 16, validation: 50, limit: 200}
"""
COSTS = budgeting.CostEstimate(
    startup_seconds=10,
    setup_seconds=20,
    decoding_seconds=5,
    teacher_seconds=20,
    trial_seconds_per_image=0.02,
    trial_overhead_seconds=4,
    min_trial_images=384,
    finish_seconds=10,
    worker_count=2,
)


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    return resolve_study(read_study(write_file(tmp_path_factory.mktemp("study"), STUDY)))


def start_deadline(budget_seconds):
    return Deadline(budget_seconds, time.monotonic())


def test_too_small_a_budget_is_rejected_before_any_work_with_the_minimum(tmp_path):
    study = write_file(tmp_path, STUDY + "teacher: {images: 100000000}\nbudget: {time: 10s}")
    with pytest.raises(InputError, match=r"line 5: budget\.time: must be at least \w+ .* got 10s") as raised:
        search.run(study, tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()
    assert parse_seconds(re.search(r"at least (\w+)", str(raised.value))[1]) > 1000


def test_the_advised_budget_is_accepted(resolved):
    config = budgeting.fit_to_budget(resolved, COSTS, start_deadline(COSTS.minimum_seconds))
    assert config.train.images == COSTS.min_trial_images
    with pytest.raises(InputError, match=f"at least {format_duration(COSTS.minimum_seconds)} "):
        budgeting.fit_to_budget(resolved, COSTS, start_deadline(COSTS.required_seconds - 1))


def test_the_default_training_grows_with_the_budget_and_a_stated_one_is_kept(resolved):
    configs = [budgeting.fit_to_budget(resolved, COSTS, start_deadline(seconds)) for seconds in (200, 500, 5000)]
    assert configs[0].train.images < configs[1].train.images < configs[2].train.images == 3200
    stated = replace(resolved, study=replace(resolved.study, stated_keys=frozenset({"train.images"})))
    assert budgeting.fit_to_budget(stated, COSTS, start_deadline(200)).train.images == 3200


@pytest.mark.parametrize("duration", [1, 59, 60, 150, 3600, 7290])
def test_an_advised_duration_is_valid_in_a_study(duration):
    assert parse_seconds(format_duration(duration)) == duration


def test_a_long_teacher_ends_its_schedule_within_its_time_limit(resolved, tmp_path, capsys):
    directory = RunDirectory(tmp_path / "run")
    ticks = count()  # one second for each step
    display = progress.Progress(directory, None, quiet=False)
    with (
        directory.acquire_lock(resolved.identity),
        patch.object(preparation, "time", SimpleNamespace(monotonic=lambda: next(ticks))),
    ):
        preparation.prepare_baseline(resolved, directory, display, teacher_seconds=12)
    assert f"trained on {11 * 64} of 20,000 images" in capsys.readouterr().err
    assert directory.original.exists()


def test_a_required_stage_stops_at_the_deadline(resolved, tmp_path):
    directory = RunDirectory(tmp_path / "run")
    budget = resolved.study.settings.budget.model_copy(update={"time": 60})
    display = progress.Progress(directory, budget, quiet=True, started=time.monotonic() - 61)
    with directory.acquire_lock(resolved.identity), pytest.raises(ExecutionError, match="ended before the first plan"):
        preparation.prepare_baseline(resolved, directory, display)
    assert not directory.original.exists()
    with pytest.raises(DeadlineExceededError):
        display.report_required_stage("Decoding the images: 1%")


def test_a_stage_that_reports_nothing_still_shows_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_HEARTBEAT_SECONDS", 0)
    printed = ""
    with progress.Progress(RunDirectory(tmp_path), None, quiet=False) as display:
        display.set_status("Preparing the original model")
        for _ in range(600):
            time.sleep(0.05)
            printed += capsys.readouterr().err
            if printed.count("Preparing") > 1:
                break
    assert printed.count("Preparing the original model") > 1


def test_incomplete_tables_agree_with_complete_ones_and_the_planner_uses_only_measured_points():
    resolved = resolve_study(read_study(TINY, ["model.arguments.width=8"]))
    space = resolved.space
    images = torch.randn(32, 3, 16, 16)
    profiling = ProfilingContext(
        images, resolved.task.compute_divergence, lambda graph: {node.name: 1 for node in graph.nodes}
    )
    builder = TableBuilder(space, LayerFitter(resolved.model, images), profiling, seed=0)
    while not (tables := builder.build_tables()):
        builder.measure_step()
    assert builder.progress < 0.5
    complete = measure_tables(space, LayerFitter(resolved.model, images), profiling, 0, lambda _: None)
    for name, indices in tables.measured_points.items():
        expected = [complete.sensitivity[name][index] for index in indices]
        assert [tables.sensitivity[name][index] for index in indices] == pytest.approx(expected, abs=1e-5)
    surrogate = SurrogateModel(space, tables)
    baseline = SimpleNamespace(latency_ms=1, speedup=1, accuracy=90, macs=10**6)
    plans = Planner(surrogate, Goal(objectives=["accuracy", "macs"]), seed=0).rank_plans([], baseline)
    assert plans
    for plan in plans:
        for group in space.cost_groups:
            family = plan[f"{group.name}.family"]
            grid_points = surrogate.encoder.grid_points[group.name]
            measured_points = [grid_points[index] for index in tables.measured_points[group.name]]
            [expected_point] = [point for point in measured_points if point.family == family]
            for key, value in expected_point.parameters.items():
                assert plan[f"{group.name}.{family}.{key}"] == value


def test_a_plan_is_trained_before_the_tables_are_complete(tmp_path, without_ray):
    study = write_file(tmp_path, STUDY + "teacher: {images: 64}\ntrain: {images: 64, rungs: 1}\nbudget: {trials: 4}")
    plan_counts = []
    measure_step = TableBuilder.measure_step

    def record_step(builder):
        plan_counts.append(sum(not point.is_dense for point in search.front(tmp_path / "run").trials))
        measure_step(builder)

    space = "space=[{layers: 'layer*.conv*', per: all, lcnn: {sparsity: {min: 0.5, max: 0.9}}}]"
    with patch.object(TableBuilder, "measure_step", record_step):
        results = search.run(study, tmp_path / "run", settings=[space], quiet=True)
    assert plan_counts[-1] >= 1
    assert any(point.predicted_speedup for point in results.trials)


def test_the_studys_seed_determines_the_weights_of_an_original_with_dropout(tmp_path):
    model = (
        "from torch import nn\n"
        "def build():\n"
        "    return nn.Sequential(nn.Conv2d(3, 8, 3, 4), nn.Flatten(), nn.Dropout(0.5), nn.Linear(128, 10))\n"
    )
    weights = []
    for seed in (1, 2):
        write_file(tmp_path / str(seed), model, "net.py")
        study = write_file(tmp_path / str(seed), STUDY)
        torch.manual_seed(seed)
        directory, _ = prepare_run(study, "model={name: 'net.py:build', arguments: {}}", "teacher.images=256")
        weights.append(load_file(directory.original / "model.safetensors"))
    assert all((weights[0][name] == weights[1][name]).all() for name in weights[0])
