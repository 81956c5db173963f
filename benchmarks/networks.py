"""The networks on which the engine is timed. Each is fitted as a trial would fit it, and none is trained."""

import functools
from collections.abc import Callable
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from benchmarks.images import FIRST_TIMED_IMAGE, load_images
from spaces.analysis.complexity import count_macs
from spaces.architectures.registry import build_reference_network
from spaces.definition.plan import read_plan
from spaces.transforms.fitting import LayerFitter
from spaces.transforms.replacement import find_family_layers, replace_layers

MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": lambda: timm.create_model("resnet18.a1_in1k", pretrained=True),
    "resnet50": lambda: timm.create_model("resnet50.a1_in1k", pretrained=True),
    "alexnet": torchvision.models.alexnet,
    "vgg11": torchvision.models.vgg11,
    "resnet20": lambda: build_reference_network("cifar/resnet20", 10),
}
# Dictionary size, and the factor by which ResNet-18's MACs fall.
LOOKUP_VARIANTS = {"lcnn-20x": ("25%", 20), "lcnn-10x": ("50%", 10), "lcnn-5x": ("50%", 5)}
# Gate type, and the fraction of closed gates.
GATE_VARIANTS = {"shared-gates": ("shared", 0.5), "pointwise-gates": ("pointwise", 0.8)}
VARIANTS = (*LOOKUP_VARIANTS, "lbc", "unchanged")


def get_default_image_size(model_name: str) -> int:
    return 32 if model_name == "resnet20" else 224


@functools.lru_cache(1)
def get_fitter(model_name: str) -> LayerFitter:
    torch.manual_seed(0)
    return LayerFitter(MODELS[model_name]().eval(), load_images(get_default_image_size(model_name), 32))


@functools.cache
def compute_lookup_sparsity(model_name: str, variant: str) -> float:
    """Return the uniform sparsity at which the model's MACs fall by the variant's factor."""
    fitter = get_fitter(model_name)
    dictionary_size, reduction_factor = LOOKUP_VARIANTS[variant]
    plan = read_plan({"layers": _build_lookup_layers(fitter, dictionary_size, 0)})
    unpruned_macs = count_macs(replace_layers(fitter.model, plan, fitter.images.shape[1:]), fitter.images)
    lookup_macs = sum(count for name, count in unpruned_macs.by_module.items() if name.endswith(".lookup"))
    other_macs = unpruned_macs.total - lookup_macs
    target_macs = count_macs(fitter.model, fitter.images).total / reduction_factor
    return 1 - (target_macs - other_macs) / lookup_macs


def _build_lookup_layers(fitter: LayerFitter, dictionary_size: str, sparsity: float) -> dict[str, Any]:
    return {
        name: {
            "family": "lcnn",
            "dictionary": dictionary_size if info.conv.in_channels > 3 else 3,
            "sparsity": sparsity,
        }
        for name, info in fitter.layer_infos.items()
        if info.size
    }


@functools.lru_cache(14)
def build_student(model_name: str, variant: str, precision: str) -> nn.Module:
    """Return a variant of the model. All models use the lookup sparsity that is computed for ResNet-18."""
    sparsity = compute_lookup_sparsity("resnet18", variant) if variant in LOOKUP_VARIANTS else 0
    fitter = get_fitter(model_name)
    spatial_layers = [name for name, info in fitter.layer_infos.items() if info.conv.kernel_size != (1, 1)]
    layer_configs: dict[str, Any] = {}
    if variant in LOOKUP_VARIANTS:
        dictionary_size, _ = LOOKUP_VARIANTS[variant]
        layer_configs = _build_lookup_layers(fitter, dictionary_size, sparsity)
    elif variant == "lbc":
        layer_configs = {name: {"family": "lbc", "anchors": "100%", "sparsity": 0.995} for name in spatial_layers}
    elif variant in GATE_VARIANTS:
        gate, sparsity = GATE_VARIANTS[variant]
        layer_configs = {name: {"family": "lccl", "gate": gate, "sparsity": sparsity} for name in spatial_layers[1:]}
    student = fitter.apply(read_plan({"precision": precision, "layers": layer_configs}))
    if variant in GATE_VARIANTS:
        _close_gates(student, load_images(get_default_image_size(model_name), 8, FIRST_TIMED_IMAGE))
    return student


@torch.no_grad()
def _close_gates(student: nn.Module, batch: Tensor) -> None:
    """Close the gates as training does, on batch statistics, and keep those as the running statistics."""
    step_hooks = [layer.create_step_hook(1) for layer in find_family_layers(student).values()]
    for module in student.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    student.train()
    for _ in range(6):
        student(batch)
        for hook in step_hooks:
            hook(1, 1)
    student(batch)
    student.eval()
