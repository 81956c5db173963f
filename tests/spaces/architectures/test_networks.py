import pytest
import torch
from torchvision import models

import spaces
from spaces.analysis.complexity import count_macs, count_parameters
from spaces.analysis.layer_info import inspect_layers
from tests.networks import assert_engine_agrees, count_learned_filter_weights, randomize_norms


@pytest.mark.parametrize(
    ("name", "depth", "parameters_in_millions"),
    [
        ("preact-resnet20", 20, 0.27),
        ("preact-resnet32", 32, 0.47),
        ("preact-resnet44", 44, 0.66),
        ("preact-resnet56", 56, 0.86),
        ("preact-resnet110", 110, 1.73),
        ("preact-resnet164", 164, 1.70),
        ("resnet10", 10, 4.90),
        ("resnet18", 18, 11.17),
        ("wrn16-4", 14, 2.75),  # a wide ResNet's name counts two shortcuts
        ("wrn40-2", 38, 2.24),
    ],
)
def test_resnets_have_their_published_depth_and_size(name, depth, parameters_in_millions):
    model = spaces.network(f"cifar/{name}")
    assert sum("downsample" not in name for name in inspect_layers(model, torch.zeros(1, 3, 8, 8))) == depth
    assert count_parameters(model) / 1e6 == pytest.approx(parameters_in_millions, abs=0.006)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("preact-resnet164", {"width": 4}), ("wrn10-2", {"kernel": 5}), ("lbcnn", {"depth": 2, "kernel": 13})],
)
def test_reference_networks_run_on_the_engine(name, arguments):
    assert_engine_agrees(randomize_norms(spaces.network(f"cifar/{name}", **arguments)), torch.randn(2, 3, 8, 8), "fp32")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cifar/resnet21", {}, "depth: must be 2 more than a multiple of 6, such as 20, 26, 32, got 21"),
        ("cifar/lbcnn", {"kernel": 4}, "kernel: must be odd"),
        ("cifar/lbcnn", {"widht": 4}, "Did you mean width"),
        ("cifar/vgg", {}, "must be cifar/resnetN"),
    ],
)
def test_an_invalid_name_or_argument_is_rejected(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        spaces.network(name, **arguments)


def test_alexnet_has_the_lbc_papers_weight_counts():
    model = spaces.network("imagenet/alexnet", 1000)
    x = torch.zeros(1, 3, 227, 227)
    student = spaces.apply(model, spaces.preset("lbc-alexnet", model, x), x, start="scratch")
    assert count_learned_filter_weights(model) == 2_332_704
    assert count_learned_filter_weights(student) == 352_256
    assert student(x).shape == (1, 1000)


def test_the_lcnn_papers_fast_resnet_has_the_analytic_mac_count():
    model = models.resnet18()
    x = torch.zeros(1, 3, 224, 224)
    assert count_macs(model, x).total == 1_814_073_344
    plan = spaces.preset("lcnn-resnet18-fast", model, x, pruning="top-s", s=1)
    student = spaces.apply(model, plan, x, start="scratch")
    expected = 3 * 3 * 224**2 + 64 * 49 * 112**2 + 4 * (16 * 64 + 64 * 9) * 56**2 + 512_000
    for rows, width, side in ((32, 128, 28), (64, 256, 14), (128, 512, 7)):
        dictionaries = rows * (width // 2 * 4 + width // 2 + 3 * width)
        expected += (dictionaries + width * (4 * 9 + 1)) * side**2
    assert count_macs(student, x).total == expected


def test_the_lcnn_papers_alexnet_has_lookups_in_every_layer():
    plan = spaces.preset("lcnn-alexnet-accurate", models.alexnet(), torch.zeros(1, 3, 64, 64))
    assert [layer["dictionary"] for layer in plan["layers"].values()] == [3, *[500] * 4, *[1024] * 3]
    assert {(layer["epsilon"], layer["lambda"]) for layer in plan["layers"].values()} == {(0.01, 0.1)}


@pytest.mark.parametrize(
    ("preset", "build_model", "layer_count", "included", "excluded"),
    [
        ("lccl-resnet", models.resnet50, 16, "layer1.0.conv2", "layer1.0.conv1"),
        ("lccl-bottleneck", models.resnet50, 32, "layer1.0.conv1", "layer1.0.conv3"),
        ("lccl-resnet34", models.resnet34, 24, "layer2.1.conv1", "layer2.0.conv2"),
    ],
)
def test_an_lccl_preset_selects_the_papers_layers(preset, build_model, layer_count, included, excluded):
    layers = spaces.preset(preset, build_model(), torch.zeros(1, 3, 64, 64))["layers"]
    assert len(layers) == layer_count
    assert included in layers
    assert not {excluded, "conv1"} & set(layers)
