"""A family that defines only the required hooks needs nothing but its row of FAMILIES."""

import pytest
import torch
from torch import nn

import spaces
from layers.convolutions import build_like
from layers.families import FAMILIES
from layers.family import Family
from layers.fitting.linalg import solve_ridge
from layers.ir.operators import OnnxSubgraph
from layers.options import Size, StrictModel, resolve_size
from spaces.analysis.complexity import count_macs, count_parameters
from spaces.analysis.layer_info import inspect_layers
from spaces.definition.binding import bind_rules
from spaces.definition.default_rules import derive_default_rules
from spaces.definition.initial_plans import generate_initial_plans
from spaces.definition.plan import read_plan
from spaces.definition.rules import read_rules
from spaces.sensitivity import ProfilingContext, measure_tables
from spaces.transforms.fitting import LayerFitter
from spaces.transforms.serialization import load_student, save_student
from tests.networks import assert_engine_agrees

PIXEL_COUNT = 6 * 6
PLAN = {"layers": {"0": {"family": "lowrank", "rank": 4}}}


class LowRankOptions(StrictModel):
    rank: Size = "50%"


class LowRankConv2d(Family):
    """A convolution with few filters, and then a 1x1 convolution."""

    Options = LowRankOptions
    OUTPUT_SIZES = ("rank",)

    def __init__(self, conv, options):
        super().__init__(conv, options)
        rank = resolve_size(options.rank, conv.out_channels)
        self.basis = build_like(conv, nn.Conv2d, conv.in_channels, rank, bias=False)
        self.mix = nn.Conv2d(rank, conv.out_channels, 1)

    def forward(self, x):
        return self.mix(self.basis(x))

    @torch.no_grad()
    def fit(self, calibration, block_size, seed):
        directions = torch.linalg.svd(calibration.conv.weight.flatten(1), full_matrices=False).Vh
        self.basis.weight.copy_(directions[: self.basis.out_channels].reshape(self.basis.weight.shape))
        weight, bias = solve_ridge(calibration.sample_pixels(self.basis(calibration.inputs)), calibration.outputs)
        self.mix.load_state_dict({"weight": weight[:, :, None, None], "bias": bias})

    def randomize(self, conv, block_size, seed):
        self.basis.reset_parameters()
        self.mix.reset_parameters()

    def get_sparsity(self):
        return 0.0


@pytest.fixture(autouse=True)
def register_family(monkeypatch):
    monkeypatch.setitem(FAMILIES, "lowrank", LowRankConv2d)


@pytest.fixture
def model():
    """A convolution whose weight has rank 4."""
    conv = nn.Conv2d(8, 12, 3, padding=1)
    conv.weight.data = (torch.randn(12, 4) @ torch.randn(4, 72)).view(12, 8, 3, 3) / 16
    return nn.Sequential(conv, nn.ReLU()).eval()


@pytest.fixture
def images():
    return torch.randn(32, 8, 6, 6)


def count_low_rank_weights(rank):
    return rank * 8 * 9 + 12 * rank


def test_the_family_is_in_the_default_space_and_its_initial_plans(model, images):
    layer_infos = inspect_layers(model, images)
    space = bind_rules(read_rules(derive_default_rules(layer_infos)), layer_infos, ("fp32",))
    assert list(space.groups[0].families) == ["dense", "lcnn", "lbc", "lccl", "lowrank"]
    assert "lowrank" in {parameters["0.family"] for parameters in generate_initial_plans(space)}


def test_the_family_is_fitted_and_counted(model, images):
    student = spaces.apply(model, PLAN, images)
    assert (student(images) - model(images)).norm() < 0.02 * model(images).norm()
    assert count_macs(student, images).total == count_low_rank_weights(4) * PIXEL_COUNT
    assert count_parameters(student) == count_low_rank_weights(4) + 12


def test_the_family_is_measured_in_the_tables(model, images):
    fitter = LayerFitter(model, images)
    rules = read_rules([{"layers": "0", "lowrank": {"rank": [2, 4]}}])
    context = ProfilingContext(
        images,
        divergence=lambda expected, actual: float((actual - expected).square().mean()),
        profile=lambda graph: {node.name: 1.0 for node in graph.nodes},
    )
    tables = measure_tables(bind_rules(rules, fitter.layer_infos, ("fp32",)), fitter, context, 0, lambda _: None)
    _, *costs = tables.costs["0"]
    assert [cost.macs for cost in costs] == [count_low_rank_weights(rank) * PIXEL_COUNT for rank in (2, 4)]
    assert [cost.ms["fp32"] for cost in costs] == [2, 2]
    _, rank_2_sensitivity, rank_4_sensitivity = tables.sensitivity["0"]
    assert rank_2_sensitivity > 10 * rank_4_sensitivity


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_family_compiles_without_a_fallback(model, images, precision):
    compiled = assert_engine_agrees(spaces.apply(model, PLAN, images), images, precision)
    assert not any(isinstance(node, OnnxSubgraph) for node in compiled.graph.nodes)


def test_the_family_is_saved_and_loaded(model, images, tmp_path):
    student = spaces.apply(model, PLAN, images, start="scratch")
    save_student(tmp_path, read_plan(PLAN), student, images.shape[1:])
    assert torch.equal(load_student(tmp_path, model)(images), student(images))
