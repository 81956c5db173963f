"""A study's resolution values, the input sizes that they give, and the plan's key."""

import pytest

from layers.errors import InputError
from spaces.definition.distributions import read_distribution
from spaces.definition.grid import enumerate_params
from spaces.definition.initial_plans import generate_initial_plans
from spaces.definition.plan import Plan, read_plan
from spaces.definition.resolution import bind_resolution, parse_resolution
from spaces.definition.space import Space


def bind_values(values, full_size=(160, 160)):
    return bind_resolution(read_distribution(values, parse_resolution), full_size)


@pytest.mark.parametrize(
    ("values", "full_side", "expected_sides"),
    [
        (100, 160, [100]),
        ([96, "100%", "75%"], 160, [160, 120, 96]),
        ({"min": "70%", "max": "100%"}, 160, [160, 152, 144, 136, 128, 120, 112]),
        ({"min": 99, "max": 125}, 160, [125, 120, 112, 104, 99]),
        ({"min": 90, "max": 150, "step": 30}, 160, [150, 120, 90]),
        ({"min": "50%", "max": "100%"}, 30, [30, 28, 24, 20, 16]),
    ],
)
def test_percentages_and_continuous_ranges_are_rounded_and_stated_sides_are_exact(values, full_side, expected_sides):
    assert bind_values(values, (full_side, full_side)).list_sizes() == [(side, side) for side in expected_sides]


def test_resolution_is_the_shorter_side_and_keeps_the_aspect_ratio():
    assert bind_values([48, "75%"], (128, 96)).list_sizes() == [(96, 72), (64, 48)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([96, 192], "at most data.size, which is 160 pixels, got 192"),
        ("120%", "up to 100% of data.size"),
        (0.75, "Did you mean 75%"),
        ("2%", "at least 8 pixels"),
        ({"min": 96, "max": "100%"}, "of one kind"),
    ],
)
def test_invalid_resolution_is_rejected(values, message):
    with pytest.raises(InputError, match=message):
        bind_values(values)


def test_only_a_plan_below_the_full_size_has_the_key():
    space = Space((), ("int8",), resolution=bind_values(["100%", 96]))
    plans = [
        space.build_plan(lambda name, _, params=params: params[name]) for params in enumerate_params(space.build_plan)
    ]
    dense = {"format": 1, "precision": "int8", "layers": {}}
    assert [plan.as_dict() for plan in plans] == [dense, dense | {"resolution": [96, 96]}]
    assert [read_plan(plan.as_dict()) for plan in plans] == plans


def test_plan_accepts_one_side_and_rejects_a_percentage():
    assert read_plan({"resolution": 96}) == Plan(resolution=(96, 96))
    with pytest.raises(InputError, match="resolution: must be a side"):
        read_plan({"resolution": "50%"})


def test_ladder_descends_through_the_lower_resolutions():
    space = Space((), ("fp32", "int8"), resolution=bind_values([96, "100%", "80%"]))
    assert generate_initial_plans(space) == [{"precision": "int8", "resolution": value} for value in ("80%", 96)]
