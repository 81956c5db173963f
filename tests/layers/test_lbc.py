import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from skimage import feature
from torch import nn

import layers
import spaces
from layers.ir.onnx_export import to_onnx
from layers.ir.serialization import GRAPH_FILE, read_graph, write_graph
from layers.lbc import local_binary_pattern
from layers.loader import open_graph
from layers.lowering.simulation import simulate
from spaces.analysis.complexity import count_macs, count_parameters
from spaces.definition.plan import read_plan
from spaces.transforms.serialization import save_student
from tests.networks import assert_engine_agrees, compute_relative_error, count_learned_filter_weights


def fit_student(seed=0, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(10, 8, 3, padding=1))
    x = torch.randn(64, 10, 6, 7)
    return spaces.apply(model, {"layers": {"0": {"family": "lbc", **options}}}, x, seed), model, x


def test_even_the_sparsest_anchor_has_both_signs():
    student, _, _ = fit_student(anchors=50, sparsity=0.999)
    anchors = student[0].anchors.weight.flatten(1)
    assert set(anchors.unique().tolist()) == {-1, 0, 1}
    assert (anchors.amax(1) == 1).all()
    assert (anchors.amin(1) == -1).all()


def test_only_the_mixing_weights_train():
    student, _, _ = fit_student()
    trainable = [name for name, parameter in student[0].named_parameters() if parameter.requires_grad]
    assert trainable == ["mix.weight", "mix.bias"]


def test_macs_match_the_analytic_count():
    student, _, x = fit_student(anchors=20, sparsity=0.9)
    assert count_macs(student, x).total == (20 * 90 // 10 + 20 * 8) * 6 * 7


def measure_fit_error(**options):
    student, model, x = fit_student(**options)
    return (student(x) - model(x)).norm()


def test_more_anchors_fit_better():
    assert measure_fit_error(anchors=128) < 0.8 * measure_fit_error(anchors=8)


def test_the_seed_decides_the_anchors():
    first, again, other = (fit_student(seed)[0][0].anchors.weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(("kernel", "factor"), [(3, 9), (5, 25), (7, 49), (9, 81), (11, 121), (13, 169)])
def test_one_anchor_per_input_channel_divides_the_learned_weights_by_the_kernel_area(kernel, factor):
    model = nn.Sequential(nn.Conv2d(8, 12, kernel, padding=kernel // 2))
    x = torch.randn(4, 8, 15, 14)
    student = spaces.apply(model, {"layers": {"0": {"family": "lbc", "anchors": 8, "sparsity": 0.9}}}, x)
    assert count_learned_filter_weights(model) == factor * count_learned_filter_weights(student)
    assert_engine_agrees(student, x, "fp32")


def test_shared_anchors_are_stored_once_and_are_shared_after_loading(tmp_path):
    model = nn.Sequential(*(nn.Conv2d(6, 6, 3, padding=1) for _ in range(3)))
    x = torch.randn(8, 6, 5, 5)
    plans = [
        {"layers": {name: {"family": "lbc", "anchors": 10, "sparsity": 0.8, "shared": shared} for name in "012"}}
        for shared in (True, False)
    ]
    student, unshared = (spaces.apply(model, plan, x) for plan in plans)
    assert count_parameters(unshared) - count_parameters(student) == 2 * 108
    save_student(tmp_path, read_plan(plans[0]), student, x.shape[1:])
    graph = layers.compile(student, x).graph
    write_graph(graph, tmp_path)
    for file, suffix in (("model.safetensors", "indices"), (GRAPH_FILE, "columns")):
        assert sum(key.endswith(suffix) for key in load_file(tmp_path / file)) == 1
    assert sum(list(tensor.dims) == [10, 6, 3, 3] for tensor in to_onnx(graph).graph.initializer) == 1
    loaded = spaces.load(tmp_path, model)
    assert loaded[0].anchors.weight is loaded[2].anchors.weight
    assert torch.equal(loaded(x), student(x))
    for engine in ("convsearch", "onnxruntime"):
        assert compute_relative_error(open_graph(read_graph(tmp_path), 1, engine)(x.numpy()), student(x)) < 1e-4


def test_anchors_stay_fixed_even_if_all_parameters_are_set_to_train():
    student, _, x = fit_student(sparsity=0.8)
    initial_anchors = student[0].anchors.weight.clone()
    optimizer = torch.optim.AdamW(student.requires_grad_().parameters(), 0.1)
    for network in (student, simulate(student, x, "int8")):
        network(x).square().mean().backward()
        optimizer.step()
    assert torch.equal(student[0].anchors.weight, initial_anchors)


@pytest.mark.parametrize("engine", ["convsearch", "onnxruntime"])
def test_the_sigmoid_is_accurate_over_its_whole_range(engine):
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.Sigmoid())
    nn.init.ones_(model[0].weight)
    x = torch.cat([torch.linspace(-30, 30, 996), torch.tensor([-1e30, -200, 200, 1e30])]).view(1, 1, 20, 50)
    result = open_graph(layers.compile(model, x).graph, 1, engine)(x.numpy())
    np.testing.assert_allclose(result, x.sigmoid(), atol=1e-6)


def test_eight_anchors_give_scikit_images_local_binary_pattern():
    image = np.random.default_rng(0).integers(0, 6, (20, 23)).astype(np.uint8)  # few levels, so many equal pixels
    # On a circle, scikit-image interpolates. These two radii put the sides, and the corners, on integer coordinates.
    sides, corners = (feature.local_binary_pattern(image, 8, radius).astype(int) for radius in (1, 2**0.5))
    expected = sides & 0b01010101 | corners & 0b10101010
    x = torch.tensor(image).float()[None, None]
    assert np.array_equal(local_binary_pattern()(x)[0, 0], expected)
    assert np.array_equal(layers.compile(local_binary_pattern(), x)(x.numpy())[0, 0], expected)
