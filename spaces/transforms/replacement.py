"""Replaces a trained network's convolutions by the families that a plan names."""

import zlib
from functools import partial

import torch
from torch import Tensor, nn

from layers.error_context import error_key, error_location
from layers.errors import InputError
from layers.families import FAMILIES
from layers.family import Family
from layers.modules.normalization import normalize_model
from layers.modules.state import copy_model, get_device
from layers.options import resolve_size, suggest_match
from spaces.analysis.channel_groups import ChannelGroup, find_channel_groups, remove_channels, resolve_channel_counts
from spaces.analysis.layer_info import LayerInfo, inspect_layers
from spaces.definition.plan import LayerConfig, Plan


def replace_layers(model: nn.Module, plan: Plan, shape: tuple[int, ...]) -> nn.Module:
    """Return a normalised copy with the plan's shapes and modules, not yet fitted. `shape` is that of one input."""
    return build_student(normalize_model(model, shape), plan, shape)


def build_student(model: nn.Module, plan: Plan, shape: tuple[int, ...]) -> nn.Module:
    """Return what `replace_layers` does, without normalising the model first."""
    student = copy_model(model)
    device = get_device(model)
    if plan.widths:
        counts = get_channel_counts(find_channel_groups(student, shape), plan)
        remove_channels(student, {group: group.list_surplus(count) for group, count in counts.items()})
    infos = inspect_layers(student, torch.zeros(1, *shape, device=device)) if plan.layers else {}
    for name, config in plan.layers.items():
        with error_location("plan"), error_key(f"layers.{name}"):
            if name not in infos:
                raise InputError(f"the model has no such layer, or never calls it. {suggest_match(name, infos)}")
            _replace_layer(student, infos[name], config)
    return student.to(device).eval()


def _replace_layer(student: nn.Module, info: LayerInfo, config: LayerConfig) -> None:
    family = FAMILIES[config.family]
    if reason := info.get_unsupported_reason([config.family]):
        raise InputError(f"must stay dense, because {reason}.")
    info.check_norm_input(family, config.options)
    layer = family(info.layer, family.resolve_options(info.conv, config.options))
    student.set_submodule(info.name, layer)
    if info.norm_before and family.reads_before_norm(layer.options):
        student.get_submodule(info.norm_before).register_forward_pre_hook(layer.capture_norm_input)


def get_layer_seed(layer: Family, name: str, seed: int) -> int:
    return zlib.crc32(f"{seed} {'' if layer.shares_seed else name}".encode())


def get_channel_counts(channel_groups: tuple[ChannelGroup, ...], plan: Plan) -> dict[ChannelGroup, int]:
    """Validate the plan's widths, and return the channel count of each group that they narrow."""
    limits = {
        name: group.channels * group.count_parts(name, is_output=True)
        for group in channel_groups
        for name in group.producers
    }
    for name, width in plan.widths.items():
        with error_location("plan"), error_key(f"layers.{name}.width"):
            if name not in limits:
                raise InputError("the model has no such layer whose channels can be pruned.")
            if resolve_size(width, limits[name]) > limits[name]:
                raise InputError(f"must be at most its {limits[name]} channels, got {width}.")
    return resolve_channel_counts(channel_groups, plan.widths)


def find_family_layers(student: nn.Module) -> dict[str, Family]:
    return {name: module for name, module in student.named_modules() if isinstance(module, Family)}


@torch.no_grad()
def close_gates(student: nn.Module, images: Tensor) -> None:
    """Give each layer the sparsity that training would, without the training that recovers the accuracy."""
    for layer in find_family_layers(student).values():
        layer.apply_target_sparsity(partial(student, images))
