"""A linear layer over a channels-last map is treated as the 1x1 convolution that it equals."""

import pytest
import torch
from torch import nn
from torchvision.ops import Permute

import spaces
from spaces.analysis.channel_groups import find_channel_groups
from spaces.analysis.complexity import count_macs
from spaces.analysis.layer_info import inspect_layers
from spaces.definition.binding import bind_rules
from spaces.definition.default_rules import derive_default_rules
from spaces.definition.learned_sparsity import find_sparsity_ranges
from spaces.definition.rules import read_rules
from spaces.transforms.serialization import load_student, save_student

SHAPE = (3, 6, 5)


def build_linear_model():
    mlp = [nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)]
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), Permute([0, 2, 3, 1]), *mlp, Permute([0, 3, 1, 2]))


def convert_to_convolutions(model):
    first, second = inspect_layers(model, torch.zeros(1, *SHAPE))["2"].conv, nn.Conv2d(64, 16, 1)
    second.load_state_dict({"weight": model[4].weight[:, :, None, None], "bias": model[4].bias})
    return nn.Sequential(model[0], nn.Identity(), first, nn.GELU(), second)


@pytest.mark.parametrize("effort", ["quick", "thorough"])
@torch.no_grad()
def test_fit_has_the_error_and_the_macs_of_the_convolutions(effort):
    model = build_linear_model()
    images = torch.randn(32, *SHAPE)
    lookups = {"family": "lcnn", "sparsity": 0.75}
    plan = {"layers": {"2": lookups | {"dictionary": "100%"}, "4": lookups | {"dictionary": 32}}}
    students = [spaces.apply(net, plan, images, effort=effort) for net in (model, convert_to_convolutions(model))]
    linear_error, conv_error = (float((student(images) - model(images)).norm()) for student in students)
    assert linear_error == pytest.approx(conv_error, rel=0.1)
    macs = count_macs(students[0], images).by_module
    assert (macs["2"], macs["4"]) == (30 * 16 * 64 // 4, 30 * (64 * 32 + 32 * 16 // 4))


def test_derived_space_gives_it_lookups_a_learned_sparsity_and_a_width(tmp_path):
    model = build_linear_model()
    images = torch.randn(8, *SHAPE)
    layer_infos = inspect_layers(model, images)
    assert layer_infos["2"].size == (6, 5)
    rules = read_rules(derive_default_rules(layer_infos))
    space = bind_rules(rules, layer_infos, ("fp32",), find_channel_groups(model, SHAPE))
    plan = space.build_plan(lambda name, choices: "lcnn" if name.endswith("family") else choices.get_quantile(0.5))
    assert find_sparsity_ranges(space, plan).keys() == {"0", "2", "4"}
    student = spaces.apply(model, plan, images, effort="quick")
    assert student[2].lookup.out_features == student[4].lookup.in_features == plan.widths["2"] < 64
    save_student(tmp_path, plan, student, SHAPE)
    torch.testing.assert_close(load_student(tmp_path, model)(images), student(images))
