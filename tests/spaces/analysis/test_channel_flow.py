"""Width through concatenations, splits and squeeze-excite blocks."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import spaces
from spaces.analysis.channel_groups import find_channel_groups
from spaces.analysis.layer_info import inspect_layers
from spaces.definition.binding import bind_rules
from spaces.definition.plan import read_plan
from spaces.definition.rules import convert_plan_to_rules, read_rules
from spaces.transforms.serialization import load_student, save_student
from tests.model_zoo import models
from tests.networks import assert_engine_agrees, randomize_norms

SHAPE = (3, 16, 16)


class CrossStage(nn.Module):
    """Splits a map in two, and concatenates the halves with a chain of residual layers on the second."""

    def __init__(self, split=lambda x: x.chunk(2, 1)):
        super().__init__()
        self.expand = nn.Conv2d(3, 32, 3, padding=1)
        self.chain = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.merge = nn.Conv2d(64, 5, 1)
        self.split = split

    def forward(self, x):
        parts = list(self.split(self.expand(x).relu()))
        parts.extend(parts[-1] + conv(parts[-1]).relu() for conv in self.chain)
        return self.merge(torch.cat(parts, 1))


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Conv2d(3, 16, 3, padding=1)
        self.down = nn.Conv2d(16, 24, 3, 2, 1)
        self.up = nn.ConvTranspose2d(24, 6, 2, 2)
        self.decode = nn.Conv2d(6 + 3 + 16, 5, 3, padding=1)

    def forward(self, x):
        skip = self.encode(x).relu()
        return self.decode(torch.cat([self.up(self.down(skip).relu()), x, skip], dim=1))


class Ghost(nn.Module):
    def __init__(self):
        super().__init__()
        self.primary = nn.Conv2d(3, 16, 3)
        self.cheap = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.project = nn.Conv2d(32, 5, 1)

    def forward(self, x):
        x = self.primary(x).relu()
        return self.project(torch.cat([x, self.cheap(x)], 1))


class ExcitedBranches(nn.Module):
    def __init__(self, excite):
        super().__init__()
        self.left = nn.Conv2d(3, 16, 1)
        self.right = nn.Conv2d(3, 16, 3, padding=1)
        self.excite = excite
        self.project = nn.Conv2d(32, 5, 1)

    def forward(self, x):
        return self.project(self.excite(torch.cat([self.left(x), self.right(x)], 1).relu()))


class LinearExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(32, 4)
        self.fc2 = nn.Linear(4, 32)

    def forward(self, x):
        batch_size, channels = x.shape[:2]
        scale = self.fc2(self.fc1(F.adaptive_avg_pool2d(x, 1).view(batch_size, channels)).relu()).sigmoid()
        return x * scale.view(batch_size, channels, 1, 1)


def build_densenet():
    return randomize_norms(torchvision.models.DenseNet(16, (2,), 16, bn_size=1, num_classes=5))


EXCITED_WIDTHS = {"left": 8, "right": 8, "excite.fc2": 16}
# Each model, with the widths that a plan has where all of its convolutions ask for 50%.
CASES = {
    "cross_stage": (CrossStage, {"expand": 16, "chain.0": 8, "chain.1": 8}),
    "skip": (Skip, {"encode": 8, "down": 12}),
    "ghost": (Ghost, {"primary": 8}),
    "conv_excite": (
        lambda: ExcitedBranches(torchvision.ops.SqueezeExcitation(32, 8)),
        EXCITED_WIDTHS | {"excite.fc1": 4},
    ),
    "linear_excite": (lambda: ExcitedBranches(LinearExcite()), EXCITED_WIDTHS),
    "single_linear_excite": (models.SqueezeExcite, {"features.0.0": 4, "features.1.0": 8, "excite.2": 8}),
    "densenet": (
        build_densenet,
        {"features.conv0": 8}
        | {f"features.denseblock1.denselayer{layer}.conv{conv}": 8 for layer in (1, 2) for conv in (1, 2)},
    ),
}


def build_plan(model, raw_rules):
    layer_infos = inspect_layers(model, torch.zeros(1, *SHAPE))
    return bind_rules(read_rules(raw_rules), layer_infos, ("fp32",), find_channel_groups(model, SHAPE)).build_plan(None)


def build_width_plan(widths):
    return {"layers": {name: {"family": "dense", "width": width} for name, width in widths.items()}}


@pytest.mark.parametrize(("build_model", "widths"), CASES.values(), ids=CASES)
def test_a_narrow_plan_applies_reloads_and_converts_to_rules(build_model, widths, tmp_path):
    model = build_model().eval()
    images = torch.randn(4, *SHAPE)
    lookups = {"dictionary": "100%", "sparsity": 0.5}
    plan = build_plan(model, [{"layers": "*", "width": "50%"}, {"layers": "*", "width": "50%", "lcnn": lookups}])
    assert plan.widths == widths

    student = spaces.apply(model, plan, images, effort="quick")
    for name, config in plan.layers.items():
        layer = student.get_submodule(name)
        assert isinstance(layer.dictionary, nn.Identity)  # the plan has the layer's input channels after pruning
        assert layer.lookup.weight.shape[1] == config.options.dictionary
        assert len(layer.lookup.weight) == widths.get(name, len(model.get_submodule(name).weight))
    save_student(tmp_path, plan, student, SHAPE)
    torch.testing.assert_close(load_student(tmp_path, model)(images), student(images))
    assert build_plan(model, convert_plan_to_rules(read_plan(build_width_plan(widths)))).widths == widths


@torch.no_grad()
def duplicate_filters(conv, sources, targets):
    for parameter in conv.parameters():
        parameter[targets] = 2 * parameter[sources]


def measure_error(model, widths):
    images = torch.randn(16, *SHAPE)
    student = spaces.apply(model, build_width_plan(widths), images)
    return (student(images) - model(images)).norm() / model(images).norm()


def test_each_half_of_a_split_keeps_its_own_channels():
    model = CrossStage()
    duplicate_filters(model.expand, slice(0, 8), slice(8, 16))
    for conv, start in ((model.expand, 16), (model.chain[0], 0), (model.chain[1], 0)):
        duplicate_filters(conv, slice(start, start + 16, 2), slice(start + 1, start + 16, 2))
    assert measure_error(model, {"expand": 16}) < 0.03


def test_readers_of_a_concatenation_and_transposed_convolutions_are_refitted():
    model = Skip()
    duplicate_filters(model.encode, slice(0, 8), slice(8, 16))
    duplicate_filters(model.down, slice(0, 12), slice(12, 24))
    model.up.weight.data *= 10
    assert measure_error(model, {"encode": 8, "down": 12}) < 0.03


def test_a_width_is_rounded_up_to_equal_halves():
    images = torch.randn(4, *SHAPE)
    student = spaces.apply(CrossStage(), build_width_plan({"expand": 7}), images)
    assert (student.expand.out_channels, student.chain[1].out_channels, student.merge.in_channels) == (8, 4, 16)
    assert_engine_agrees(student, images, "fp32")


@pytest.mark.parametrize(
    "split",
    [
        lambda x: x.split(16, 1),
        lambda x: (x[:, :16], x[:, 16:]),
        lambda x: F.channel_shuffle(x, 2).chunk(2, 1),
        lambda x: (x if x.isfinite().all() else -x).chunk(2, 1),
    ],
    ids=["fixed_size", "slices", "shuffle", "untraceable"],
)
def test_channels_whose_split_cannot_be_followed_are_not_pruned(split):
    assert not find_channel_groups(CrossStage(split), SHAPE)


def test_a_shuffled_network_has_the_groups_outside_its_shuffles():
    model = torchvision.models.ShuffleNetV2([2, 2, 2], [8, 16, 32, 64, 32], 5)
    producers = {name for group in find_channel_groups(model, (3, 32, 32)) for name in group.producers}
    assert {"conv1.0", "stage2.1.branch2.0", "conv5.0"} <= producers
    assert "stage2.1.branch2.5" not in producers


@pytest.mark.parametrize("slope_count", [1, 8])
def test_width_passes_through_a_prelu(slope_count):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.PReLU(slope_count), nn.Conv2d(8, 4, 3))
    duplicate_filters(model[0], slice(0, 4), slice(4, 8))
    assert measure_error(model, {"0": 4}) < 0.03
