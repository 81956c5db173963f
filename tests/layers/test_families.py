"""What every family must do. A new one is tested by being listed in VARIANTS."""

import pytest
import torch
from torch import nn

import layers
import spaces
from layers.families import BLOCK_SIZES, FAMILIES
from layers.ir.operators import OnnxSubgraph
from spaces.analysis.complexity import count_macs
from spaces.definition.plan import read_plan
from spaces.transforms.serialization import load_student, save_student
from tests.networks import VARIANTS, assert_engine_agrees, build_fitted_student, compute_relative_error, randomize_norms

GEOMETRIES = {
    "3x3": {"kernel_size": 3, "padding": 1},
    "1x1-strided": {"kernel_size": 1, "stride": 2, "bias": False},
    "5x3-strided-one-way": {"kernel_size": (5, 3), "stride": (2, 1), "padding": (2, 1)},
    "dilated": {"kernel_size": 3, "dilation": 2, "padding": "same", "bias": False},
    "7x7-strided": {"kernel_size": 7, "stride": 3, "padding": 3},
}
parametrize_variants = pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)


def build_block(geometry="3x3"):
    return randomize_norms(nn.Sequential(nn.Conv2d(10, 14, **GEOMETRIES[geometry]), nn.BatchNorm2d(14), nn.ReLU()))


def create_images(count=16):
    """Return inputs whose pixels and channels are correlated, as in a real network, so that a fit can exploit it."""
    return torch.einsum("nkhw,kc->nchw", nn.AvgPool2d(3, 1)(torch.randn(count, 3, 15, 21)), torch.randn(3, 10))


def test_every_family_has_a_variant():
    assert {config["family"] for config in VARIANTS.values()} == set(FAMILIES)


@parametrize_variants
@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("precision", BLOCK_SIZES)
def test_the_engine_agrees_with_the_module(config, geometry, precision):
    model = build_block(geometry)
    x = create_images()
    student = build_fitted_student(model, {"0": config}, x, precision)
    assert student(x).shape == model(x).shape
    compiled = assert_engine_agrees(student, x, precision)
    assert not any(isinstance(node, OnnxSubgraph) for node in compiled.graph.nodes)


@parametrize_variants
def test_a_fit_explains_most_of_the_dense_output_on_unseen_images(config):
    model = build_block()[:1]
    x = create_images(48)
    student = spaces.apply(model, {"layers": {"0": config}}, x[:32])
    assert (student(x[32:]) - model(x[32:])).square().mean() < 0.5 * model(x[32:]).var()


@parametrize_variants
@pytest.mark.parametrize("sparsity", [0.5, 0.9])
def test_the_layer_reaches_the_requested_sparsity(config, sparsity):
    x = create_images()
    student = build_fitted_student(build_block(), {"0": config | {"sparsity": sparsity}}, x)
    student(x)
    assert student[0].get_sparsity() == pytest.approx(sparsity, abs=0.02)


@pytest.mark.parametrize(
    ("family", "options"), [("lcnn", {"sparsity": 0.5, "lambda": 0.2}), ("lccl", {"sparsity": 0.5})]
)
def test_the_estimated_sparsity_rate_inverts_the_prediction(family, options):
    trained = FAMILIES[family].predict_trained_sparsity(options, 0.5, rate=0.8)
    assert FAMILIES[family].estimate_sparsity_rate(options, 0.5, trained) == pytest.approx(0.8)


@parametrize_variants
def test_more_sparsity_means_fewer_macs(config):
    model = build_block()
    x = create_images()
    more, fewer = (count_macs(build_fitted_student(model, {"0": config | {"sparsity": s}}, x), x) for s in (0.5, 0.9))
    assert fewer.total < more.total
    assert not set(fewer.uncounted) & {"aten::_convolution", "aten::conv2d"}


@parametrize_variants
def test_training_lowers_the_error_and_keeps_the_sparsity(config):
    model = build_block()[:1]
    x = create_images()
    student = build_fitted_student(model, {"0": config}, x).train()
    targets = 2 * model(x).detach()
    optimizer = torch.optim.Adam(student.parameters(), 3e-3)
    create_step_hook = student[0].create_step_hook(1)
    losses = []
    for _ in range(30):
        losses.append((student(x) - targets).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
        create_step_hook(1, 1)
    assert losses[-1] < 0.95 * losses[0]
    assert student[0].get_sparsity() == pytest.approx(config["sparsity"], abs=0.02)


@parametrize_variants
def test_a_saved_student_loads_onto_a_fresh_model(config, tmp_path):
    x = create_images()
    student = build_fitted_student(build_block(), {"0": config}, x)
    save_student(tmp_path, read_plan({"layers": {"0": config}}), student, x.shape[1:])
    assert torch.equal(load_student(tmp_path, build_block())(x), student(x))


@parametrize_variants
def test_int8_stays_near_the_float_module(config):
    x = create_images()
    student = build_fitted_student(build_block(), {"0": config}, x, "int8")
    assert compute_relative_error(layers.compile(student, x, precision="int8")(x.numpy()), student(x)) < 0.2


@parametrize_variants
def test_from_scratch_a_layer_learns_and_ends_at_its_sparsity(config):
    model = build_block()[:1]
    x = create_images()
    student = spaces.apply(build_block()[:1], {"layers": {"0": config}}, x, start="scratch").train()
    optimizer = torch.optim.Adam(student.parameters(), 1e-2)
    create_step_hook = student[0].create_step_hook(1)
    losses = []
    for step in range(60):
        losses.append((student(x) - model(x).detach()).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
        create_step_hook(min(1, (step + 1) / 30), min(1, step / 30))
    assert losses[-1] < 0.7 * losses[0]
    assert student[0].get_sparsity() == pytest.approx(config["sparsity"], abs=0.02)
