from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spaces
from layers.errors import InputError
from layers.fitting.effort import THOROUGH
from spaces.analysis.layer_info import inspect_layers
from spaces.definition.plan import read_plan
from spaces.transforms import sequential_fit
from spaces.transforms.calibration_images import CalibrationImages
from spaces.transforms.filter_importance import measure_filter_importance
from spaces.transforms.fitting import LayerFitter
from spaces.transforms.norm_correction import NormCorrector
from tests.fake_cuda import CUDA, use_fake_gpu
from tests.networks import VARIANTS, randomize_norms

INDEPENDENT = replace(THOROUGH, is_sequential=False)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")
        self.norm = nn.BatchNorm2d(8)
        self.shortcut = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.norm(self.conv(x)) + self.shortcut(x)


class DataDependent(Residual):
    def forward(self, x):
        return super().forward(x if x.isfinite().all() else x.nan_to_num())


class Aliased(Residual):
    def forward(self, x):
        x = 2 * x
        F.relu(x[:, :4], inplace=True)
        return self.conv(x) + self.shortcut(x)


def create_images(count=32):
    return torch.randn(count, 8, 8, 8)


def build_plan(sparsities):
    config = {"family": "lcnn", "dictionary": "100%"}
    return read_plan({"layers": {name: config | {"sparsity": sparsity} for name, sparsity in sparsities.items()}})


@torch.no_grad()
def measure_error(model, sparsities, effort):
    torch.manual_seed(0)
    student = LayerFitter(model, create_images()).apply(build_plan(sparsities), effort=effort)
    images = create_images()
    return float((student(images) - model(images)).square().mean())


def test_a_layer_corrects_the_error_of_its_predecessor():
    model = nn.Sequential(nn.Conv2d(8, 32, 1), nn.Conv2d(32, 4, 1))
    sparsities = {"0": 0.6, "1": 0}
    assert measure_error(model, sparsities, THOROUGH) < 0.2 * measure_error(model, sparsities, INDEPENDENT)


def test_a_layer_corrects_the_error_of_its_shortcut():
    model = Residual().eval()
    nn.init.uniform_(model.norm.weight, 2, 3)
    sparsities = {"conv": 0, "shortcut": 0.8}
    assert measure_error(model, sparsities, THOROUGH) < 0.05 * measure_error(model, sparsities, INDEPENDENT)


@pytest.mark.parametrize("model_class", [DataDependent, Aliased])
def test_a_model_without_an_equivalent_trace_is_fitted_independently(model_class):
    model = model_class().eval()
    assert measure_error(model, {"conv": 0.5}, THOROUGH) == measure_error(model, {"conv": 0.5}, INDEPENDENT)


def test_the_memory_limit_reduces_the_images_of_a_layer(monkeypatch):
    model = Residual().eval()
    images = create_images()

    def count_calibration_images():
        traced = sequential_fit.trace_for_fit(model, images)
        sequence = CalibrationImages(images, THOROUGH)
        fitter = sequential_fit.SequentialFitter(traced, inspect_layers(model, images), ["conv"], sequence)
        return len(fitter.collect_calibration("conv", torch.ones(8)).inputs)

    assert count_calibration_images() == THOROUGH.max_views * len(images)
    monkeypatch.setattr(sequential_fit, "_MAX_SUSPENDED_BYTES", 1)
    assert 0 < count_calibration_images() < THOROUGH.max_views * len(images)


def test_calibration_images_are_the_originals_and_then_mirrored_crops():
    ramps = torch.linspace(0, 1, 16).expand(3, 1, 16, 16)
    sequence = CalibrationImages(ramps, THOROUGH)
    images = sequence.read(0, 9)
    slopes = images[:, 0, 0, -1] - images[:, 0, 0, 0]
    assert torch.equal(images[:3], ramps)
    assert (slopes[3:6] < -0.6).all() and (slopes[6:] > 0.6).all()
    assert len(slopes[3:].unique()) == 6
    assert torch.equal(sequence.read(2, 5), images[2:5])


def test_a_filter_that_the_output_ignores_is_less_important():
    model = nn.Sequential(nn.Conv2d(8, 2, 3), nn.ReLU(inplace=True), nn.Conv2d(2, 4, 1)).requires_grad_(False)
    model[2].weight[:, 1] = 0
    images = create_images()
    used, ignored = measure_filter_importance(model, inspect_layers(model, images), images)["0"]
    assert used > 3 * ignored > 0


@torch.no_grad()
def test_a_preserved_norm_gets_new_statistics_and_keeps_its_outputs():
    model, student = (randomize_norms(nn.Sequential(nn.Conv2d(8, 4, 3), nn.BatchNorm2d(4))) for _ in range(2))
    student[1].load_state_dict(model[1].state_dict())
    images = create_images()
    expected = student(images)
    NormCorrector(model, images).correct_norms(student, {"1"})
    assert not torch.allclose(student[1].running_mean, model[1].running_mean)
    torch.testing.assert_close(student(images), expected)


@pytest.mark.parametrize("value", [0.0, 100.3])
@pytest.mark.parametrize("dictionary", ["50%", "100%"])
def test_constant_inputs_give_the_constant_output(value, dictionary):
    model = nn.Sequential(nn.Conv2d(32, 4, 3))
    images = torch.full((8, 32, 6, 6), value)
    student = spaces.apply(model, {"layers": {"0": {"family": "lcnn", "dictionary": dictionary}}}, images)
    torch.testing.assert_close(student(images), model(images), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(("sparsity", "center_count"), [(0.5, 64), (17 / 18, 32)])
def test_on_a_map_of_one_pixel_the_center_tap_gets_its_lookups_first(sparsity, center_count):
    model = nn.Sequential(nn.Conv2d(16, 4, 3, padding=1))
    student = LayerFitter(model, torch.randn(64, 16, 1, 1)).apply(build_plan({"0": sparsity}))
    assert student[0].lookup.weight[:, :, 1, 1].count_nonzero() == center_count
    assert student[0].get_sparsity() == pytest.approx(sparsity)


@pytest.mark.parametrize("effort", ["quick", "thorough"])
@pytest.mark.parametrize("variant", ["lcnn", "lbc", "lccl-shared"])
def test_a_fit_on_a_gpu_is_as_accurate_as_on_the_cpu(variant, effort):
    model = nn.Sequential(Residual(), nn.ReLU(), nn.Conv2d(8, 32, 1), nn.Conv2d(32, 4, 3, padding=1)).eval()
    plan = {"layers": dict.fromkeys(["0.conv", "3"], VARIANTS[variant])}
    images = create_images(8)

    @torch.no_grad()
    def measure_fit_error(model, images):
        student = spaces.apply(model, plan, images, effort=effort)
        assert {parameter.device for parameter in student.parameters()} == {images.device}
        return float((student(images) - model(images)).square().mean())

    expected = measure_fit_error(model, images)
    with use_fake_gpu():
        assert measure_fit_error(model.to(CUDA), images.to(CUDA)) == pytest.approx(expected, rel=0.05)


def test_an_unknown_effort_is_rejected():
    with pytest.raises(InputError, match="effort must be quick or thorough, got 'fast'"):
        spaces.apply(Residual(), {"layers": {}}, create_images(), effort="fast")
