from random import Random

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from layers.errors import InputError
from spaces.analysis.channel_groups import find_channel_groups
from spaces.analysis.layer_info import inspect_layers
from spaces.definition.binding import bind_rules
from spaces.definition.default_rules import derive_default_rules
from spaces.definition.grid import enumerate_params
from spaces.definition.initial_plans import generate_initial_plans
from spaces.definition.plan import read_plan
from spaces.definition.rules import read_rules

RESNET_LAYERS = inspect_layers(torchvision.models.resnet18(), torch.zeros(1, 3, 64, 64))
FULL_RULE = {
    "layers": "layer*.conv*",
    "per": "stage",
    "dense": {},
    "lcnn": {"dictionary": ["25%", 32], "sparsity": {"min": 0.8, "max": 0.99}, "lambda": {"min": 0, "max": 0.3}},
    "lbc": {"anchors": {"min": "50%", "max": "200%", "step": "50%"}},
    "lccl": {"sparsity": [0.2, 0.6]},
}


def build_space(*rules, layer_infos=RESNET_LAYERS):
    return bind_rules(read_rules(list(rules)), layer_infos, ("fp32", "int8"))


def build_plan(space, parameters):
    return space.build_plan(lambda name, _: parameters[name]).as_dict()


@pytest.mark.parametrize(
    ("per", "group_count", "first_name"),
    [
        ("layer", 16, "layer1.0.conv1"),
        ("block", 8, "layer1.0"),
        ("stage", 4, "layer1"),
        ("all", 1, "layer1.0.conv1..layer4.1.conv2"),
    ],
)
def test_per_decides_which_layers_share_parameters(per, group_count, first_name):
    groups = build_space(FULL_RULE | {"per": per}).groups
    assert len(groups) == group_count
    assert sum(len(group.layer_infos) for group in groups) == 16
    assert groups[0].name == first_name


def test_a_later_rule_overrides_an_earlier_one():
    groups = build_space(FULL_RULE, {"layers": "layer4.*", "per": "all", "dense": {}}).groups
    assert [list(group.families) for group in groups][2:] == [["dense", "lcnn", "lbc", "lccl"], ["dense"]]


def test_parameters_have_readable_names_and_percentages_become_counts():
    parameters = {"precision": "int8", "layer1.family": "dense", "layer2.family": "dense", "layer3.family": "lccl"}
    parameters |= {"layer3.lccl.sparsity": 0.6, "layer4.family": "lcnn", "layer4.lcnn.dictionary": "25%"}
    plan = build_plan(build_space(FULL_RULE), parameters | {"layer4.lcnn.sparsity": 0.9, "layer4.lcnn.lambda": 0.1})
    assert plan["precision"] == "int8"
    assert len(plan["layers"]) == 8
    assert plan["layers"]["layer3.1.conv2"]["family"] == "lccl"
    assert plan["layers"]["layer4.0.conv1"] == {"family": "lcnn", "dictionary": 64, "sparsity": 0.9, "lambda": 0.1}
    assert plan["layers"]["layer4.0.conv2"]["dictionary"] == 128


@given(st.integers(0, 10**6))
def test_any_build_plan_a_space_reads_back_as_itself(seed):
    space = build_space(FULL_RULE)
    plan = build_plan(space, space.sample_params(Random(seed)))
    assert read_plan(plan).as_dict() == plan


def test_initial_plans_use_one_family_each_and_reach_the_highest_sparsity():
    space = build_space(FULL_RULE)
    plans = [build_plan(space, parameters)["layers"] for parameters in generate_initial_plans(space)]
    assert {tuple({layer["family"] for layer in plan.values()}) for plan in plans} == {("lcnn",), ("lbc",), ("lccl",)}
    assert max(plan["layer4.1.conv2"]["sparsity"] for plan in plans) == 0.99


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": "layer5.*"}, r'space\[0\]\.layers: "layer5\.\*" matches nothing'),
        ({"per": "each"}, r"space\[0\]\.per: must be one of layer, block, stage, all, got each"),
        ({"lcn": {}}, r"space\[0\]\.lcn: is not a known key\. Did you mean lcnn\?"),
        ({"lcnn": {"sparsity": 90}}, r"space\[0\]\.lcnn\.sparsity: .* got 90\. Did you mean 0\.9 or 90%\?"),
        ({"lcnn": {"dictionary": 0.25}}, r"lcnn\.dictionary: .* got 0\.25\. Did you mean 25%\?"),
        ({"lcnn": {"dictionary": [32, 65]}}, r"at most the layer's 64 input channels, got 65.* layer1\.0\.conv1"),
        ({"lcnn": {"sparsity": []}}, "must list at least one value"),
        ({"lcnn": {"sparsity": {"min": 0.9, "max": 0.5}}}, "min must not be above max, got 0.9 and 0.5"),
        ({"lcnn": {"lambda": {"min": 0, "max": 1, "log": True}}}, "a log range needs a min above 0"),
        ({"lbc": {"anchors": {"min": 8, "max": "50%"}}}, "must be numbers of one kind"),
        ({"lbc": {"anchors": {"min": 8, "max": 20, "step": 5}}}, "step must lead from min to max"),
    ],
)
def test_an_invalid_rule_reports_its_key_constraint_and_value(change, message):
    with pytest.raises(InputError, match=message):
        build_space(FULL_RULE | change)


def test_an_option_that_does_not_suit_a_layer_has_its_full_key():
    with pytest.raises(InputError) as raised:
        build_space(FULL_RULE | {"lcnn": {"dictionary": 65}})
    assert raised.value.key == "space[0].lcnn.dictionary"


def test_a_linear_layer_is_rejected_with_the_families_that_support_it():
    with pytest.raises(InputError, match="fc: it is linear, which only lcnn takes"):
        build_space({"layers": "fc", "lbc": {}})


def test_a_grid_has_five_levels_of_sparsity_and_three_of_another_interval():
    lookups = {"sparsity": {"min": 0.5, "max": 0.9}, "lambda": {"min": 0, "max": 0.3}}
    grid = list(enumerate_params(build_space({"layers": "conv1", "lcnn": lookups}).build_plan))
    assert len({parameters["conv1.lcnn.sparsity"] for parameters in grid}) == 5
    assert len(grid) == 2 * 5 * 3


def test_layers_that_no_family_supports_are_not_in_the_space():
    reused = nn.Conv2d(4, 4, 1)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, groups=4), reused, reused)
    layer_infos = inspect_layers(model, torch.zeros(1, 4, 8, 8))
    assert [group.name for group in build_space({"layers": "*", "lcnn": {}}, layer_infos=layer_infos).groups] == ["0"]
    with pytest.raises(InputError, match=r"must stay dense\. 1: it is grouped"):
        build_space({"layers": "1", "lcnn": {}}, layer_infos=layer_infos)


def test_counts_and_percentages_are_ordered_as_channel_counts():
    model = nn.Sequential(nn.Conv2d(32, 64, 1), nn.Conv2d(64, 4, 1))
    rule = {
        "layers": "0",
        "width": [16, "100%"],
        "lcnn": {"dictionary": [24, "50%", 8]},
        "lbc": {"anchors": [24, "50%"]},
    }
    layer_infos = inspect_layers(model, torch.zeros(1, 32, 4, 4))
    [group] = bind_rules(read_rules([rule]), layer_infos, ("int8",), find_channel_groups(model, (32, 4, 4))).groups
    assert [group.width.get_quantile(0), group.width.get_quantile(1)] == [16, "100%"]
    assert [group.families["lcnn"]["dictionary"].get_quantile(position) for position in (0, 0.5, 1)] == [8, "50%", 24]
    assert group.families["lbc"]["anchors"].largest == "50%"


class ActivatedConv2d(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("conv_class", [nn.Conv2d, ActivatedConv2d])
def test_the_derived_space_always_searches_width_and_precision(conv_class):
    model = nn.Sequential(
        conv_class(3, 6, 3), conv_class(6, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)
    )
    layer_infos = inspect_layers(model, torch.zeros(1, 3, 8, 8))
    space = bind_rules(
        read_rules(derive_default_rules(layer_infos)),
        layer_infos,
        ("fp32", "int8"),
        find_channel_groups(model, (3, 8, 8)),
    )
    plans = [build_plan(space, space.sample_params(Random(seed))) for seed in range(20)]
    assert {plan["precision"] for plan in plans} == {"fp32", "int8"}
    assert any("width" in plan["layers"].get("1", {}) for plan in plans)


def test_a_model_of_only_depthwise_layers_has_a_derived_space():
    layer_infos = inspect_layers(nn.Sequential(nn.Conv2d(3, 3, 3, groups=3)), torch.zeros(1, 3, 8, 8))
    space = build_space(*derive_default_rules(layer_infos), layer_infos=layer_infos)
    assert build_plan(space, {"precision": "int8"}) == {"format": 1, "precision": "int8", "layers": {}}
