"""Descents, warm starts and convergence in the real scheduler, on trials whose results follow a formula."""

import math
import shutil
from dataclasses import replace

import pytest

from search.algorithms.descent import create_descents
from search.algorithms.durations import DurationModel
from search.algorithms.proposer import Proposer
from search.algorithms.scheduler import SuccessiveHalvingScheduler
from search.algorithms.warm_start import find_warm_start
from search.config.loader import read_study
from search.pipeline.resolution import resolve_study
from search.storage.records import TrialSpec
from search.storage.results import Results
from search.storage.run_directory import RunDirectory
from search.storage.trial_store import TrialStore
from spaces.block_costs import BlockCost
from tests.search.conftest import TINY
from tests.search.synthetic_runs import read_measurement

LOOKUPS = "space=[{layers: 'layer*.conv*', per: stage, dense: {}, lcnn: {sparsity: %s}}]"
RANGE = LOOKUPS % "{min: 0.5, max: 0.99}"


class SimulatedSearch:
    """The latency of a pruned plan is its density. `get_accuracy` maps its speedup and images to its accuracy."""

    def __init__(self, source, path, get_accuracy, *overrides):
        study = read_study(TINY, ["budget.trials=24", "train.rungs=4", *overrides])
        shutil.copy(source / "run.json", path)
        self.store = TrialStore(RunDirectory(path))
        self._measurement = read_measurement(RunDirectory(source), 0, validation_sample=None)
        self._get_accuracy = get_accuracy
        self._complete(self.store.start_trial(TrialStore(RunDirectory(source)).specs[0]))
        space = resolve_study(study).space
        proposer = Proposer(space, study.settings, self.store)
        durations = DurationModel(self.store)

        def profile(_, names):
            return dict.fromkeys(names, BlockCost(1 / len(names), 1))

        descents = create_descents(space, study.settings, self.store, proposer, durations, profile)
        scheduler = SuccessiveHalvingScheduler(study.settings, self.store, proposer, durations, descents)
        while spec := scheduler.start_descent_trial(math.inf, 0) or scheduler.start_next_trial(1, math.inf, 0):
            self._complete(spec)

    def list_points(self, source):
        return [point for point in self.store.get_results().trials if point.source == source]

    def _complete(self, spec):
        layers = spec.plan["layers"]
        density = sum(1 - layer["sparsity"] for layer in layers.values()) / len(layers) if layers else 1
        if spec.pruning:
            density = max(0.01, density - spec.pruning.saved_cost)
        sparsity = {name: {"fitted": 0.5, "trained": 1 - density} for name in layers}
        measurement = self._measurement
        training = replace(measurement.training, train_images=spec.total_image_count, sparsity=sparsity)
        accuracy = self._get_accuracy(1 / density, spec.total_image_count)
        validation = replace(measurement.validation, accuracy=accuracy)
        latency = replace(measurement.latency, speedup=1 / density)
        self.store.complete_trial(spec, replace(measurement, training=training, validation=validation, latency=latency))


@pytest.fixture
def simulate(finished, tmp_path):
    shutil.copytree(finished[0] / "data", tmp_path / "data")
    return lambda *arguments: SimulatedSearch(finished[0], tmp_path, *arguments)


def lose_past_6x(speedup, _):
    return 90 - 4 * max(0, math.log2(speedup / 6))


def test_a_descent_is_a_chain_of_faster_trials_that_each_report_all_inherited_training(simulate):
    search = simulate(lose_past_6x, RANGE)
    points = search.list_points("descent")
    assert len(points) == 13
    assert [point.parent for point in points] == [None] + [point.trial for point in points[:-1]]
    assert [point.train_images for point in points] == [640 * step for step in range(1, 14)]
    assert [point.speedup for point in points] == sorted({point.speedup for point in points})
    assert sum(spec.is_new_plan for spec in search.store.specs) == 24


@pytest.mark.parametrize("max_drop", [1, 4])
def test_a_descent_stays_near_the_limit_on_the_drop(simulate, max_drop):
    points = simulate(lose_past_6x, RANGE, f"goal.constraints={{drop: {{max: {max_drop}}}}}").list_points("descent")
    assert 0.7 * max_drop < points[-1].drop < max_drop + 1


def test_a_descent_of_few_steps_only_trains_past_the_limit_on_the_drop(simulate):
    overrides = RANGE, "budget.trials=8", "goal.constraints={drop: {max: 1}}"
    points = simulate(lambda speedup, _: 90 - 5 * (speedup > 1), *overrides).list_points("descent")
    assert len(points) > 1
    assert points[-1].speedup == pytest.approx(points[0].speedup, rel=0.01)


def test_a_descent_reaches_the_minimum_speedup_and_then_only_trains(simulate):
    def gain_with_training(speedup, image_count):
        return 90 if speedup == 1 else 80 + math.log(image_count)

    points = simulate(gain_with_training, RANGE, "goal.constraints={speedup: {min: 12x}}").list_points("descent")
    assert [point.speedup for point in points[-4:]] == pytest.approx([12.3] * 4, abs=0.15)


@pytest.mark.parametrize("sparsity", ["0.9", "[0.5, 0.9]", "{min: 0.5, max: 0.9, step: 0.2}"])
def test_stated_sparsities_are_not_learned(simulate, sparsity):
    search = simulate(lose_past_6x, LOOKUPS % sparsity, "budget.trials=8")
    assert not search.list_points("descent")
    values = {layer["sparsity"] for spec in search.store.specs for layer in spec.plan["layers"].values()}
    assert values and values <= {0.5, 0.7, 0.9}


def test_nothing_is_trained_on_once_it_makes_no_error(simulate):
    search = simulate(lambda *_: 100, LOOKUPS % "[0.5, 0.9]", "budget.trials=8")
    assert max(spec.total_image_count for spec in search.store.specs) == 640


@pytest.mark.parametrize(("gain", "expected_images"), [(0, 5760), (1, 17280)])
def test_the_dense_model_trains_on_only_while_it_improves(simulate, gain, expected_images):
    def get_accuracy(speedup, image_count):
        return 70 + (gain if speedup == 1 else 1) * math.log1p(image_count) - 10 * (speedup > 1)

    search = simulate(get_accuracy, LOOKUPS % "[0.5, 0.9]", "budget.trials=8")
    assert max(point.train_images for point in search.list_points("promoted")) == 17280
    assert max(point.train_images for point in search.list_points("dense")) == expected_images


def test_a_new_plan_starts_from_the_nearest_slower_point_that_has_all_it_needs(finished):
    original = TrialStore(RunDirectory(finished[0])).get_results().baseline

    def create_plan(**layer):
        return {"precision": "int8", "layers": {"conv": {"family": "lcnn"} | layer}}

    front = [
        replace(original, trial=1, speedup=2, plan=create_plan()),
        replace(original, trial=2, speedup=3, plan=create_plan(width=32)),
        replace(original, trial=3, speedup=4, plan=create_plan(family="lbc")),
        replace(original, trial=4, speedup=5, plan=create_plan(), drop=10),
        replace(original, trial=5, speedup=9, plan=create_plan()),
    ]

    def find_parent(source="planner", **layer):
        spec = TrialSpec(source, create_plan(**layer), {}, predicted_speedup=6)
        parent = find_warm_start(spec, Results(RunDirectory(finished[0]), front=front))
        return parent and parent.trial

    assert [find_parent(), find_parent(width=48), find_parent(width=16)] == [1, 1, 2]
    assert [find_parent(family="lbc"), find_parent(source="ladder")] == [None, None]
