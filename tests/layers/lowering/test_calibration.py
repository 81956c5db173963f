"""int8 on networks whose channels differ widely in magnitude, compared with the fp32 module."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import layers
from layers.backends.registry import EXTERNAL_ENGINES, list_installed_engines, open_onnx
from layers.errors import GraphError
from layers.ir.onnx_export import to_onnx
from layers.ir.serialization import write_graph
from layers.loader import open_graph
from layers.lowering.onnx_fallback import _export_with_dynamo
from layers.lowering.simulation import simulate
from tests.networks import assert_engine_agrees

INSTALLED_EXTERNAL_ENGINES = [engine for engine in list_installed_engines() if engine in EXTERNAL_ENGINES]


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(48, 3, 12, 12)


def compute_relative_error(actual, expected):
    """Return the error's norm, relative to how much the expected outputs vary between images."""
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(0))


class TwoLayers(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first = nn.Conv2d(3, 16, 3, padding=1)
        self.middle = middle
        self.second = nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, x):
        return self.second(self.middle(self.first(x)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 1)

    def forward(self, x):
        x = x.relu()
        return (self.conv(x) + x).relu()


@torch.no_grad()
def rescale_channels(model, factor):
    """Scale the first four channels, and undo that in the weights that read them."""
    convs = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    for conv in convs:
        if conv is not model.first:
            conv.weight[:, :4] /= factor
        if conv is not model.second:
            conv.weight[:4] *= factor
            conv.bias[:4] *= factor


@pytest.mark.parametrize("value", [-50, 0.7], ids=["dead", "constant"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Hardswish], ids=["fused", "subgraph"])
@torch.no_grad()
def test_huge_weights_on_invariant_channels_cost_no_precision(images, activation, value):
    model = TwoLayers(activation())
    model.first.weight[:10] = 0
    model.first.bias[:10] = value
    model.second.weight[range(10), range(10), 1, 1] = 300
    model.second.bias[:10] -= 300 * model.middle(torch.tensor(float(value)))
    compiled = assert_engine_agrees(model, images[:16], "int8")
    assert compute_relative_error(compiled(images[16:].numpy()), model(images[16:])) < 0.04


@pytest.mark.parametrize(
    ("build_middle", "factor"),
    [
        (nn.ReLU, 1e3),
        (nn.ReLU6, 1e-3),
        (nn.Hardswish, 1e-3),
        (Residual, 1e-3),
        (lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), 1e-3),
    ],
)
def test_rescaled_channels_keep_their_signal(images, build_middle, factor):
    model = TwoLayers(build_middle())
    rescale_channels(model, factor)
    compiled = assert_engine_agrees(model, images[:16], "int8")
    assert compute_relative_error(compiled(images[16:].numpy()), model(images[16:])) < 0.05


@pytest.mark.parametrize("engine", list_installed_engines())
@torch.no_grad()
def test_gains_of_input_channels_are_stored_and_applied(images, tmp_path, engine):
    model = nn.Conv2d(3, 8, 3)
    model.weight[:, 1] *= 1000
    images[:, 1] /= 1000
    write_graph(layers.compile(model, images, precision="int8").graph, tmp_path)
    assert compute_relative_error(layers.load(tmp_path, engine=engine)(images.numpy()), model(images)) < 0.04


@torch.no_grad()
def test_constant_input_channel_with_huge_weights_costs_no_precision(images):
    images[:, 2] = 1
    model = nn.Conv2d(3, 8, 3)
    model.weight[:, 2] = 40
    model.bias -= 9 * 40
    compiled = layers.compile(model, images, precision="int8")
    assert compute_relative_error(compiled(images.numpy()), model(images)) < 0.04


def test_channels_that_are_inactive_only_during_calibration_keep_their_weights(images):
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 64), nn.ReLU(), nn.Linear(64, 10))
    compiled = layers.compile(model, 1.5 * images[:2], precision="int8")  # a quarter of the hidden units are zero
    assert compute_relative_error(compiled(images.numpy()), model(images)) < 0.05


@torch.no_grad()
def test_dead_channel_does_not_widen_the_range_of_sums_before_a_residual(images):
    model = TwoLayers(Residual())
    model.middle.conv.bias[0] = -500
    graph = layers.compile(model, images, precision="int8").graph
    outputs = open_onnx("onnxruntime", to_onnx(graph, weight_format="uint8").SerializeToString(), 1)(images.numpy())
    assert compute_relative_error(outputs, model(images)) < 0.05


@pytest.mark.parametrize("engine", INSTALLED_EXTERNAL_ENGINES)
def test_onnx_weight_formats_neither_saturate_nor_shrink(images, engine):
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, groups=groups, padding=1), nn.ReLU()) for groups in (1, 32, 1, 32)]
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), *blocks)
    for block in blocks:
        nn.init.uniform_(block[0].weight, 0, 2 / block[0].weight[0].numel())  # all products have one sign
        block[0].weight.data[:, 0, 1, 1] *= 2
    compiled = layers.compile(model, images, precision="int8")
    expected = compiled(images.numpy())
    for weight_format, tolerance in (("uint8", 0.001), ("int7", 0.006)):
        runner = open_onnx(engine, to_onnx(compiled.graph, engine, weight_format).SerializeToString(), 1)
        assert np.linalg.norm(runner(images.numpy()) - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("engine", INSTALLED_EXTERNAL_ENGINES)
@torch.no_grad()
def test_filter_of_zeros_keeps_its_bias_in_onnx(images, engine):
    model = TwoLayers(nn.ReLU())
    model.first.weight[:8] = 0
    model.first.weight[8:] /= 100
    model.first.bias[:] = 0.01
    runner = open_graph(layers.compile(model, images, precision="int8").graph, 1, engine)
    assert compute_relative_error(runner(images.numpy()), model(images)) < 0.05


class Classifier(nn.Module):
    def __init__(self, activate, is_traceable):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 10), nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(8, 6)
        self.head.weight.data *= 80  # confident, so that most probabilities are under 1 / 255
        self.activate = activate
        self.is_traceable = is_traceable

    def forward(self, x):
        if not self.is_traceable and x.ndim == 3:
            x = x[None]
        return self.activate(self.head(self.features(x)).view(-1, 6))


@pytest.mark.filterwarnings("ignore:torch.fx cannot follow")
@pytest.mark.parametrize(
    ("activate", "is_traceable"),
    [(nn.Softmax(1), True), (nn.LogSoftmax(1), True), (nn.Sigmoid(), True), (nn.Softmax(1), False)],
)
def test_final_probabilities_are_not_rounded(images, activate, is_traceable):
    model = Classifier(activate, is_traceable)
    actual = layers.compile(model, images, precision="int8")(images.numpy())
    assert len(np.unique(actual)) > 0.95 * actual.size
    expected = model(images).detach().numpy()
    if not isinstance(activate, nn.LogSoftmax):
        actual, expected = np.log(actual), np.log(expected)
    assert compute_relative_error(actual, expected) < 0.1


@pytest.mark.parametrize("engine", list_installed_engines())
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nonfinite_pixel_gives_nan_for_its_image_only(images, engine, value):
    runner = open_graph(layers.compile(TwoLayers(nn.ReLU()), images, precision="int8").graph, 1, engine)
    batch = images[:3].numpy()
    expected = runner(batch)
    expected[1] = np.nan
    batch[1, -1, -1, -1] = value
    np.testing.assert_array_equal(runner(batch), expected)


class SquareRoot(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_nan_from_an_operator_without_a_kernel_reaches_the_output(images):
    compiled = layers.compile(nn.Sequential(SquareRoot(), nn.Conv2d(3, 4, 12)), images.abs(), precision="int8")
    assert np.isnan(compiled(images[:2].numpy())).all()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6], ids=["visible", "hidden"])
def test_error_names_the_infinite_weight(images, activation, precision):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), activation())
    model[0].weight.data[1, 0, 0, 0] = torch.inf
    with pytest.raises(GraphError, match=r"NaN or infinity in 0\.weight"):
        layers.compile(model, images, precision=precision)


def test_fp32_precision_settings_are_accepted_and_kept(images, request):
    for operator, precision in ((torch.backends.cudnn.conv, "ieee"), (torch.backends.mkldnn.conv, "bf16")):
        request.addfinalizer(partial(setattr, operator, "fp32_precision", operator.fp32_precision))
        operator.fp32_precision = precision
    model = TwoLayers(nn.ReLU())
    assert not simulate(model, images, "int8").lowered.tracing_error
    assert _export_with_dynamo(model, (images[:2],), ["output"]).graph.node
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.mkldnn.conv.fp32_precision == "bf16"


def test_compile_folds_computed_weights(images):
    model = TwoLayers(nn.ReLU())
    nn.utils.parametrizations.weight_norm(model.second)
    compiled = layers.compile(model, images)
    assert not any(name.endswith("onnx") for name in compiled.graph.arrays)
    assert compute_relative_error(compiled(images.numpy()), model(images)) < 1e-4
