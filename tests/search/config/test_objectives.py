from dataclasses import replace

import pytest

import search
from layers.errors import InputError
from search.config.loader import read_study
from search.config.objectives import Goal
from search.storage.results import find_front_or_misses
from tests.search.conftest import TINY


@pytest.fixture(scope="module")
def points(finished):
    rows = [(90, 1, 900), (88, 4, 100), (87, 3, 50), (80, 8, 200)]
    baseline = search.front(finished[0]).baseline
    return [
        replace(
            baseline, trial=number, accuracy=accuracy, speedup=speedup, latency_ms=8 / speedup, size_bytes=kb * 1000
        )
        for number, (accuracy, speedup, kb) in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("goal", "expected_trials"),
    [
        ({}, {0, 1, 3}),
        ({"objectives": ["accuracy", "size"]}, {0, 1, 2}),
        ({"objectives": ["accuracy", "latency", "size"]}, {0, 1, 2, 3}),
        ({"objectives": "speedup", "constraints": {"accuracy": {"min": "85%"}}}, {1}),
        ({"constraints": {"size": {"max": "60kB"}}}, {2}),
        ({"constraints": {"latency": {"max": "2ms"}, "macs": {"max": "1G"}}}, {1, 3}),
    ],
)
def test_the_goal_determines_the_front(points, goal, expected_trials):
    front, _ = find_front_or_misses(points, Goal(**goal))
    assert {point.trial for point in front} == expected_trials


def test_nearest_misses_are_sorted_by_violation_when_no_point_is_feasible(points):
    front, misses = find_front_or_misses(points, Goal(constraints={"speedup": {"min": "5x"}, "accuracy": {"min": 89}}))
    assert (front, [point.trial for point in misses]) == ([], [3, 1, 2])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("goal.constraints.accuracy.min=0.85", r"goal\.constraints\.accuracy\.min: must be a percentage .* got 0\.85"),
        ("goal.constraints.latency.max=2", r"latency\.max: must be a time"),
        ("goal.constraints.size.max=big", "must be a size such as"),
        ("goal.objectives=[flops]", "got 'flops'"),
        ("train.distillation={min: 0, max: 2}", r"train\.distillation: must be a number in \[0, 1\], got 2"),
    ],
)
def test_an_invalid_goal_or_hyperparameter_names_its_key_and_value(override, message):
    with pytest.raises(InputError, match=message):
        read_study(TINY, [override])
