"""The commonly deployed networks that `benchmarks.contenders` times, and a sparse student of each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn

from benchmarks.dense_prediction import Detector, UNet
from layers.families import BLOCK_SIZES
from layers.fitting.block_masks import compute_block_norms, compute_density_mask, expand_blocks
from layers.modules.normalization import normalize_model
from layers.modules.outputs import list_outputs
from search.system.hub import describe_download_failure, prefer_cached_files
from search.training.batch_norms import list_batch_norms
from spaces.analysis.layer_info import inspect_layers
from spaces.definition.plan import read_plan
from spaces.transforms.norm_correction import NormCorrector
from spaces.transforms.replacement import build_student

SPARSITY = 0.85
_PROBE_SHAPE = (3, 64, 64)  # a network's layers do not depend on the image size, and a small one is quick to run
_RESIDUAL_SCALE = 0.25


@dataclass(frozen=True)
class Architecture:
    source: str | Callable[[], nn.Module]  # a name in timm, or a constructor
    image_size: int = 224


DEFAULT_NETWORKS = {
    "resnet18": Architecture("resnet18.a1_in1k"),
    "resnet50": Architecture("resnet50.a1_in1k"),
    "mobilenetv2": Architecture("mobilenetv2_100.ra_in1k"),
    "mobilenetv3": Architecture("mobilenetv3_large_100.ra_in1k"),
    "efficientnet": Architecture("efficientnet_b0.ra_in1k"),
    "regnety": Architecture("regnety_008.pycls_in1k"),
    "densenet": Architecture("densenet121.tv_in1k"),
    "convnext": Architecture("convnext_tiny.fb_in1k"),
    "unet": Architecture(UNet, 320),
    "detector": Architecture(Detector, 320),
}
NETWORKS = DEFAULT_NETWORKS | {
    "unet-bilinear": Architecture(partial(UNet, upsampling="bilinear"), 320),
    "detector-nano": Architecture(partial(Detector, width=16), 320),
}


@dataclass(frozen=True)
class Network:
    model: nn.Module
    is_pretrained: bool


def load_pretrained_model(timm_name: str) -> nn.Module:
    with prefer_cached_files():
        return timm.create_model(timm_name, pretrained=True).eval()


def build_network(name: str, images: Tensor) -> Network:
    """Return the network with pretrained weights if they download, and otherwise random ones scaled on `images`."""
    source = NETWORKS[name].source
    if isinstance(source, str):
        try:
            return Network(load_pretrained_model(source), is_pretrained=True)
        except Exception as error:  # the hub's errors depend on its version
            if not describe_download_failure(error):
                raise
    torch.manual_seed(0)
    model = timm.create_model(source) if isinstance(source, str) else source()
    _condition_random_weights(model.eval(), images)
    return Network(model, is_pretrained=False)


@torch.no_grad()
def _condition_random_weights(model: nn.Module, images: Tensor) -> None:
    """Give an untrained model activations of a trained model's magnitude."""
    for name, parameter in model.named_parameters():
        # Residual branches are initialized with a scale of about zero, which would let an engine skip them.
        if name.endswith((".weight", ".gamma")) and parameter.abs().max() < 1e-3:
            parameter.fill_(_RESIDUAL_SCALE)

    def set_statistics(norm: Any, inputs: tuple[Tensor]) -> None:
        norm.running_var, norm.running_mean = torch.var_mean(inputs[0], (0, 2, 3))

    hooks = []
    for norm in list_batch_norms(model):
        # With a shift of zero, each random layer multiplies the variance of a rounding error by pi / (pi - 1).
        norm.bias.uniform_(0.5, 1.5)
        hooks.append(norm.register_forward_pre_hook(set_statistics))
    if hooks:
        model(images)
    for hook in hooks:
        hook.remove()


class _ConcatenatedOutputs(nn.Module):
    """Joins a model's outputs, since a plan may replace only the layers that the main output depends on."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([output.flatten(1) for output in list_outputs(self.model(images))], 1)


@torch.no_grad()
def build_sparse_student(model: nn.Module, images: Tensor, sparsity: float = SPARSITY) -> nn.Module:
    """Return a copy with int8 lookups in each layer that takes them. It is pruned by magnitude, and is not accurate."""
    dense = normalize_model(_ConcatenatedOutputs(model).eval(), _PROBE_SHAPE)
    layer_infos = inspect_layers(dense, torch.zeros(1, *_PROBE_SHAPE))
    names = [name for name, info in layer_infos.items() if not info.get_unsupported_reason(["lcnn"])]
    config = {"family": "lcnn", "dictionary": "100%", "sparsity": sparsity}
    plan = read_plan({"precision": "int8", "layers": {name: dict(config) for name in names}})
    student = build_student(dense, plan, _PROBE_SHAPE)
    for name in names:
        layer = layer_infos[name].layer
        bias = torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias
        weight = _prune_blocks(layer.weight, sparsity)
        student.get_submodule(f"{name}.lookup").load_state_dict({"weight": weight, "bias": bias})
    NormCorrector(dense, images).correct_norms(student)
    return student.get_submodule("model")


def _prune_blocks(weight: Tensor, sparsity: float) -> Tensor:
    """Keep the blocks that are largest relative to their filter, and restore each filter's norm."""

    def compute_filter_norms(filters: Tensor) -> Tensor:
        return torch.linalg.vector_norm(filters, dim=tuple(range(1, filters.ndim)), keepdim=True).clamp(min=1e-12)

    block_size = BLOCK_SIZES["int8"]
    filter_norms = compute_filter_norms(weight)
    mask = compute_density_mask(compute_block_norms(weight / filter_norms, block_size), 1 - sparsity)
    pruned = weight * expand_blocks(mask, block_size, weight)
    return pruned * (filter_norms / compute_filter_norms(pruned))
