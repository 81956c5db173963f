import pytest
import torch
import torchvision
from torch import nn

import spaces
from layers.errors import InputError
from spaces.analysis.channel_groups import ChannelGroup, find_channel_groups
from spaces.analysis.layer_info import inspect_layers
from spaces.architectures.registry import build_reference_network
from spaces.definition.binding import bind_rules
from spaces.definition.plan import read_plan
from spaces.definition.rules import convert_plan_to_rules, read_rules
from spaces.transforms.serialization import load_student, save_student
from tests.model_zoo import models
from tests.networks import VARIANTS, assert_engine_agrees, randomize_norms

SHAPE = (3, 32, 32)


def build_width_plan(width, *names):
    return {"layers": {name: {"family": "dense", "width": width} for name in names}}


def test_a_residual_path_is_one_channel_group():
    groups = {group.producers: group for group in find_channel_groups(torchvision.models.resnet18(), SHAPE)}
    assert len(groups) == 4 + 8
    last = groups["layer4.0.conv2", "layer4.0.downsample.0", "layer4.1.conv2"]
    assert (last.channels, last.consumers) == (512, ("fc", "layer4.1.conv1"))


def test_duplicate_channels_are_pruned_without_error():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 5, 3))
    for parameter in model[0].parameters():
        parameter.data[4:] = 2 * parameter.data[:4]
    x = torch.randn(16, *SHAPE)
    student = spaces.apply(model, build_width_plan(4, "0"), x)
    assert student[0].out_channels == student[2].in_channels == 4
    assert (student(x) - model(x)).norm() < 0.03 * model(x).norm()


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_width_combines_with_every_family_and_int8_and_loads_again(config, tmp_path):
    model = randomize_norms(build_reference_network("cifar/resnet8", 10))
    x = torch.randn(8, *SHAPE)
    plan = {"precision": "int8", "layers": {f"layer3.0.conv{i}": config | {"width": "25%"} for i in (1, 2)}}
    student = spaces.apply(model, plan, x)
    assert student.fc.in_features == student.layer3[0].downsample[0].out_channels == 16
    assert_engine_agrees(student, x, "int8")
    save_student(tmp_path, read_plan(plan), student, SHAPE)
    torch.testing.assert_close(load_student(tmp_path, model)(x), student(x))


def test_a_depthwise_layer_is_pruned_with_its_producer():
    model = randomize_norms(torchvision.models.mobilenet_v2(width_mult=0.25))
    x = torch.randn(4, *SHAPE)
    student = spaces.apply(model, build_width_plan("50%", "features.2.conv.0.0"), x)
    assert student.features[2].conv[1][0].groups == 24
    assert_engine_agrees(student, x, "fp32")


@pytest.mark.parametrize(
    ("name", "width", "message"), [("1", 2, "no such layer whose channels"), ("0", 9, "its 8 chan")]
)
def test_an_invalid_width_is_rejected(name, width, message):
    with pytest.raises(InputError, match=message):
        spaces.apply(
            nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 3)), build_width_plan(width, name), torch.randn(2, *SHAPE)
        )


def test_a_space_aligns_widths_and_takes_percentages_of_the_remaining_channels():
    model = torchvision.models.resnet18()
    rules = read_rules([{"layers": "layer4.*.conv*", "per": "stage", "width": "30%", "lcnn": {"dictionary": "50%"}}])
    space = bind_rules(
        rules, inspect_layers(model, torch.zeros(1, *SHAPE)), ("int8",), find_channel_groups(model, SHAPE)
    )
    layers = space.build_plan(None).as_dict()["layers"]
    assert layers["layer4.0.downsample.0"] == {"family": "dense", "width": 160}
    assert [layers[f"layer4.0.conv{i}"]["dictionary"] for i in (1, 2)] == [128, 80]


@pytest.mark.parametrize("channels", [3, 14, 18, 44, 64, 100, 512])
def test_width_rounding_is_idempotent_and_monotonic(channels):
    channel_group = ChannelGroup(channels, (), (), ())
    rounded = [channel_group.align_channel_count(width) for width in range(1, channels + 1)]
    assert rounded == sorted(rounded) == [channel_group.align_channel_count(width) for width in rounded]
    assert rounded[-1] == channels


def test_the_rules_converted_from_a_plan_give_the_same_widths():
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 4, 1))
    layer_infos = inspect_layers(model, torch.zeros(1, *SHAPE))
    channel_groups = find_channel_groups(model, SHAPE)
    plan = bind_rules(read_rules([{"layers": "0", "width": "60%"}]), layer_infos, ("int8",), channel_groups).build_plan(
        None
    )
    converted = bind_rules(read_rules(convert_plan_to_rules(plan)), layer_infos, ("int8",), channel_groups).build_plan(
        None
    )
    assert plan.widths == converted.widths == {"0": 40}


def test_channels_that_a_side_head_reads_in_training_are_not_pruned():
    groups = find_channel_groups(models.AuxiliaryHead(), (3, 16, 16))
    assert [group.producers for group in groups] == [("features.1.0",)]


@pytest.mark.parametrize(
    "build",
    [models.build_reflect_padding, models.build_circular_padding, models.build_timm_layers, models.build_pruned],
)
def test_width_applies_to_padded_and_computed_convolutions(build):
    images = torch.randn(8, 3, 16, 16)
    student = spaces.apply(build(), build_width_plan(4, "features.0.0", "features.1.0"), images)
    assert student.features[1][0].weight.shape == (4, 4, 3, 3)
    assert student(images).shape == (8, 3)
