"""Lowers whole networks from torch to the engine."""

import pytest
import timm
import torch
import torchvision
from torch import nn

import layers
from layers.ir.operators import Conv, OnnxSubgraph
from layers.lowering.simulation import simulate
from spaces.architectures.registry import build_reference_network
from tests.networks import VARIANTS, assert_engine_agrees, build_fitted_student, compute_relative_error, randomize_norms

parametrize_precision = pytest.mark.parametrize("precision", ["fp32", "int8"])
NATIVE_NETWORKS = {
    "resnet18": lambda: timm.create_model("resnet18", num_classes=10),
    "resnext": lambda: torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1] * 4, 10, False, 4, 4),
    "preact": lambda: build_reference_network("cifar/preact-resnet14", 10),
    "mobilenet_v2": lambda: torchvision.models.mobilenet_v2(num_classes=10, width_mult=0.35),
    "convnext": lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 16), num_classes=10),
    "regnet": lambda: timm.create_model("regnety_002", num_classes=10),
    "densenet": lambda: torchvision.models.DenseNet(8, (2, 2), 16, num_classes=10),
    "mobilenet_v3": lambda: torchvision.models.mobilenet_v3_small(num_classes=10, width_mult=0.25),
    "shufflenet": lambda: torchvision.models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 32], 10),
}


def count_nodes(compiled, operator):
    return sum(isinstance(node, operator) for node in compiled.graph.nodes)


@parametrize_precision
@pytest.mark.parametrize("name", NATIVE_NETWORKS)
def test_common_network_needs_no_onnx_subgraph(name, precision):
    model = randomize_norms(NATIVE_NETWORKS[name]())
    compiled = assert_engine_agrees(model, torch.randn(8, 3, 45, 40), precision)
    assert count_nodes(compiled, OnnxSubgraph) == 0


@parametrize_precision
def test_only_ops_without_a_kernel_run_in_onnxruntime(precision):
    model = randomize_norms(build_reference_network("cifar/resnet8", 10))
    model.layer2 = nn.Sequential(nn.Mish(), model.layer2)
    compiled = assert_engine_agrees(model, torch.randn(8, 3, 20, 20), precision)
    assert count_nodes(compiled, OnnxSubgraph) == 1
    assert count_nodes(compiled, Conv) >= sum(isinstance(module, nn.Conv2d) for module in model.modules())


@parametrize_precision
def test_resnet_with_all_families_matches_torch(precision):
    model = randomize_norms(build_reference_network("cifar/resnet14", 10))
    images = torch.randn(8, 3, 32, 32)
    names = [name for name, _ in model.named_modules() if name.endswith((".conv1", ".conv2"))]
    layer_configs = dict(zip(names, [*VARIANTS.values()] * 2, strict=False))
    assert_engine_agrees(build_fitted_student(model, layer_configs, images, precision), images, precision)


def test_batch_norms_sums_and_relus_are_fused():
    compiled = layers.compile(torchvision.models.resnet18(), torch.randn(1, 3, 32, 32))
    assert count_nodes(compiled, Conv) == 20 + 1


def test_compile_leaves_a_training_model_unchanged():
    model = build_reference_network("cifar/resnet8", 10).train()
    initial_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    layers.compile(model, torch.randn(4, 3, 16, 16), precision="int8")
    assert all(module.training for module in model.modules())
    assert all(torch.equal(tensor, initial_state[name]) for name, tensor in model.state_dict().items())


class ChangesInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        x = self.conv(x)
        self.relu(x[:, :2])
        return x


def build_hooked_model():
    model = nn.Sequential(nn.Conv2d(3, 4, 3))
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


@pytest.mark.parametrize("build_model", [ChangesInPlace, build_hooked_model])
def test_model_whose_trace_differs_runs_entirely_in_onnxruntime(build_model):
    model = build_model()
    images = torch.randn(2, 3, 8, 8)
    with pytest.warns(UserWarning, match="all of it runs in ONNX Runtime"):
        assert compute_relative_error(layers.compile(model, images)(images.numpy()), model(images)) < 1e-4


def test_int8_simulation_passes_gradients_to_the_model():
    model = randomize_norms(build_reference_network("cifar/resnet8", 10))
    images = torch.randn(8, 3, 16, 16)
    gradients = [
        torch.autograd.grad(network(images).square().sum(), model.conv1.weight)[0].flatten()
        for network in (model, simulate(model, images, "int8"))
    ]
    assert 0.95 < torch.cosine_similarity(*gradients, 0) < 1
