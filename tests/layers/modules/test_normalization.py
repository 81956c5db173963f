"""Normalisation of a user's module: which layers are replaced, which are kept, and the padding of the result."""

import numpy as np
import onnx
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import layers
import spaces
from layers.backends.registry import open_onnx
from layers.ir.operators import Conv
from layers.lowering.onnx_fallback import export_onnx
from layers.modules.normalization import normalize_model
from spaces.analysis.head import find_head, resize_head
from spaces.definition.plan import Plan
from spaces.transforms.serialization import load_student, save_student
from tests.model_zoo import models
from tests.networks import assert_engine_agrees, build_fitted_student, compute_relative_error, randomize_norms

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same':UserWarning")

SHAPE = (3, 16, 16)
PADDED_CONVS = {
    "reflect": lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
    "circular": lambda: nn.Conv2d(8, 8, (3, 5), 2, (1, 2), padding_mode="circular"),
    "replicate": lambda: nn.Conv2d(8, 8, 3, padding=2, dilation=2, padding_mode="replicate"),
    "even_kernel": lambda: nn.Conv2d(8, 8, (4, 1), padding="same"),
    "subclass": lambda: timm.layers.Conv2dSame(8, 8, 3, 2),
}


class ClampedConv2d(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).clamp(-50, 50)


class RectifiedConv2d(nn.Conv2d):
    """Its zero weights hide the ReLU."""

    def reset_parameters(self):
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x):
        return super().forward(x).relu()


class ScaledConv2d(nn.Conv2d):
    scale = 2


class ReadsAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = ScaledConv2d(3, 4, 3)
        self.second = ScaledConv2d(4, 4, 3)

    def forward(self, x):
        return self.second(self.first(x) * self.first.scale)


def test_plain_or_normalized_model_is_not_copied():
    plain = models.build_classifier()
    assert normalize_model(plain, SHAPE) is plain
    for model in (models.build_pruned(), models.BareSqueeze()):
        normalized = normalize_model(model, SHAPE)
        assert normalized is not model
        assert normalize_model(normalized, SHAPE) is normalized


@pytest.mark.parametrize("layer_class", [ClampedConv2d, RectifiedConv2d])
def test_subclass_that_computes_another_function_is_kept(layer_class):
    assert type(normalize_model(nn.Sequential(layer_class(3, 4, 3)), SHAPE)[0]) is layer_class


def test_subclass_is_kept_if_its_parent_reads_its_attributes():
    normalized = normalize_model(ReadsAttribute(), SHAPE)
    assert (type(normalized.first), type(normalized.second)) == (ScaledConv2d, nn.Conv2d)


def test_timm_model_keeps_its_outputs_and_configuration_and_its_head_is_found():
    model = randomize_norms(timm.create_model("tf_mobilenetv3_small_minimal_100", num_classes=5))
    images = torch.randn(2, 3, 32, 32)
    normalized = normalize_model(model, (3, 32, 32))
    assert {type(module) for module in normalized.modules() if isinstance(module, nn.Conv2d)} == {nn.Conv2d}
    assert normalized.pretrained_cfg == model.pretrained_cfg
    assert normalized.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close(normalized(images), model(images))
    assert find_head(model, (3, 32, 32)) == "classifier"
    resize_head(model, "classifier", 3)
    assert model(images).shape == (2, 3)


def test_resized_cosine_head_is_restored_as_a_cosine_head(tmp_path):
    model = normalize_model(models.build_cosine_head().eval(), SHAPE)
    images = torch.randn(2, *SHAPE)
    resize_head(model, "fc", 5)
    save_student(tmp_path, Plan(), model, SHAPE, "fc")
    expected = 8 * F.cosine_similarity(model[:-1](images)[:, None], model.fc.weight, dim=2)
    torch.testing.assert_close(load_student(tmp_path, models.build_cosine_head())(images), expected)


@pytest.mark.parametrize("model_class", [models.DictOutput, models.FeaturesFirst, models.OneLogit])
def test_head_is_the_layer_that_gives_the_main_output(model_class):
    assert find_head(model_class(), SHAPE) == "fc"


@pytest.mark.parametrize("build_model", [models.build_standardized_weights, models.build_parametrized])
def test_weights_stored_before_normalisation_load_into_the_raw_architecture(build_model, tmp_path):
    model = build_model().eval()
    images = torch.randn(2, *SHAPE)
    (tmp_path / "plan.json").write_text("{}")
    save_file(model.state_dict(), tmp_path / "model.safetensors", {"input": "[3, 16, 16]"})
    torch.testing.assert_close(spaces.load(tmp_path, build_model())(images), model(images))


@pytest.mark.parametrize("name", PADDED_CONVS)
def test_each_family_accepts_a_padded_convolution_and_gets_int8_kernels(name):
    model = nn.Sequential(PADDED_CONVS[name]()).eval()
    images = torch.randn(16, 8, 8, 8)
    expected = model(images)
    lossless_configs = [{"family": "lcnn", "dictionary": "100%", "sparsity": 0}, {"family": "lccl", "sparsity": 0}]
    for layer_config, tolerance in zip(lossless_configs, (0.01, 0.4), strict=True):
        student = spaces.apply(model, {"layers": {"0": layer_config}}, images)
        assert compute_relative_error(student(images).detach().numpy(), expected) < tolerance
    for family in ("lcnn", "lbc", "lccl"):
        student = build_fitted_student(model, {"0": {"family": family}}, images)
        assert student(images).shape == expected.shape
        graph = assert_engine_agrees(student, images, "fp32").graph
        assert sum(isinstance(node, Conv) for node in graph.nodes) == 2
    compiled = layers.compile(model, images, precision="int8")
    [conv] = [node for node in compiled.graph.nodes if isinstance(node, Conv)]
    assert compiled.graph.values[conv.source].int8
    assert compute_relative_error(compiled(images.numpy()), expected) < 0.05


@pytest.mark.parametrize("build_model", [models.SqueezeBeforeNorm, models.LengthView])
def test_onnx_export_keeps_the_batch_axis_and_holds_no_source_paths(build_model):
    model = build_model().eval()
    images = torch.randn(3, *SHAPE)
    exported = export_onnx(normalize_model(model, SHAPE), images)
    onnx.checker.check_model(exported)
    serialized = exported.SerializeToString()
    assert b".py" not in serialized
    output = open_onnx("onnxruntime", serialized, 1)(images[:1].numpy())
    np.testing.assert_allclose(output, model(images)[:1].detach(), atol=1e-5, strict=True)
