"""Sensitivity tables, the surrogate model, the planner and the proposer, on a real run's model and without Ray."""

import itertools
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

import search
from search.algorithms.planner import Planner
from search.algorithms.proposer import Proposer
from search.algorithms.surrogate import SurrogateModel
from search.benchmarking.target import LocalTarget
from search.config.loader import read_study
from search.config.objectives import Goal
from search.config.user_code import UserProject
from search.pipeline.resolution import resolve_study
from search.pipeline.sensitivity_cache import TableJob, get_fits_directory
from search.storage.run_directory import RunDirectory
from search.storage.trial_store import TrialStore
from search.training.context import TrialContext
from spaces.definition.grid import list_grid_points
from tests.search.conftest import TINY
from tests.search.synthetic_runs import read_measurement


@pytest.fixture(scope="module")
def surrogate(finished):
    directory = RunDirectory(finished[0])
    space = resolve_study(read_study(TINY)).space
    context = TrialContext(directory, UserProject(), get_fits_directory(directory))
    job = TableJob(space, context, LocalTarget(directory, UserProject()), 1.0, math.inf)
    assert job.is_finished, "the run should have cached its tables"
    return SurrogateModel(space, job.get_tables())


@pytest.fixture(scope="module")
def first_rung_trials(finished):
    """The spec and the point of each new plan."""
    store = TrialStore(RunDirectory(finished[0]))
    trials = [(store.specs[point.trial], point) for point in store.get_results().trials]
    return [(spec, point) for spec, point in trials if spec.is_new_plan]


def test_sparser_lookups_have_a_higher_sensitivity_and_fewer_macs(surrogate):
    group = surrogate.space.groups[-1]
    tables = surrogate.tables
    grid_points = list_grid_points(group)
    indices = [index for index, point in enumerate(grid_points) if point.parameters.get("dictionary") == "100%"]
    costs = [tables.costs[group.layer_infos[0].name][index] for index in indices]
    assert [cost.sparsity for cost in costs] == pytest.approx([0.5, 0.666, 0.776, 0.85, 0.9], abs=0.01)
    assert [cost.macs for cost in costs] == sorted((cost.macs for cost in costs), reverse=True)
    assert 0 < tables.sensitivity[group.name][indices[0]] < tables.sensitivity[group.name][indices[-1]]
    assert tables.width_sensitivity[group.name][0] > tables.width_sensitivity[group.name][1] == 0


def test_the_tables_predict_the_macs_of_trained_plans(surrogate, first_rung_trials):
    for spec, point in first_rung_trials:
        features = surrogate.encode_plan(spec.params, point.sparsity)
        assert surrogate.predict_costs(features, point.precision)["macs"][0] == pytest.approx(point.macs, rel=0.2)


def test_trials_correct_the_predicted_latency(surrogate, first_rung_trials):
    model = SurrogateModel(surrogate.space, surrogate.tables)

    def predict_latencies_ms():
        latencies_ms = []
        for spec, point in first_rung_trials:
            features = model.encode_plan(spec.params, point.sparsity)
            latencies_ms.append(model.predict_costs(features, point.precision)["latency_ms"][0])
        return np.array(latencies_ms)

    observed_ms = 1.5 * predict_latencies_ms()
    observations = [
        (spec, replace(point, speedup=1 / latency_ms))
        for (spec, point), latency_ms in zip(first_rung_trials, observed_ms, strict=True)
    ]
    model.fit_trials(observations, 1.0)
    np.testing.assert_allclose(predict_latencies_ms(), observed_ms, rtol=0.1)


def test_the_planners_plans_are_nearly_pareto_optimal_on_the_full_grid(surrogate, finished):
    baseline = replace(search.front(finished[0]).baseline, latency_ms=1.0)
    planner = Planner(surrogate, Goal(objectives=["accuracy", "macs"]), seed=0)
    drop_weights = surrogate.sample_drop_weights(np.random.default_rng(0))

    def predict_drops_and_macs(features):
        drops = surrogate.compute_sensitivity_terms(features) @ drop_weights
        return drops, surrogate.predict_costs(features, surrogate.tables.precision)["macs"]

    grid_rows = np.array(list(itertools.product(*planner.allowed_indices)))
    grid_drops, grid_macs = predict_drops_and_macs(planner.encode_rows(grid_rows))
    plans = planner.rank_plans([], baseline)
    assert len(plans) >= 5
    for params in plans:
        [drop], [macs] = predict_drops_and_macs(surrogate.encode_plan(params))
        is_cheaper = grid_macs <= 0.85 * macs
        assert drop <= 1.2 * grid_drops[is_cheaper].min(initial=np.inf) + 0.05


@pytest.mark.parametrize("sampler", ["tpe", "nsga2", "gp", "random", "grid"])
def test_every_sampler_tries_each_plan_of_a_small_space_once_and_then_ends(sampler, finished, tmp_path):
    space = "space=[{layers: 'layer[12].*.conv*', per: stage, dense: {}, lcnn: {sparsity: [0.5, 0.9]}}]"
    study = read_study(TINY, [space, f"sampler={sampler}", "target.precision=fp32", "train.temperature=[1, 4]"])
    shutil.copy(finished[0] / "run.json", tmp_path)
    store = TrialStore(RunDirectory(tmp_path))
    finished_store = TrialStore(RunDirectory(finished[0]))
    measurement = read_measurement(finished_store.directory, 0)
    store.complete_trial(store.start_trial(finished_store.specs[0]), measurement)
    proposer = Proposer(resolve_study(study).space, study.settings, store)
    tried = []
    while spec := proposer.propose_trial():
        tried.append(repr((spec.plan, spec.hyperparameters)))
        validation = replace(measurement.validation, accuracy=70 - len(tried) % 5)
        latency = replace(measurement.latency, speedup=1 + len(tried) % 7)
        store.complete_trial(spec, replace(measurement, validation=validation, latency=latency))
    # Three choices in each of two stages, at two temperatures, minus the dense model that every study trains anyway.
    assert len(tried) == len(set(tried)) == 3 * 3 * 2 - 1
