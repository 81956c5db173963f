"""The papers' plans. A preset selects layers and their options, and its name starts with its family."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from layers.errors import InputError
from spaces.analysis.layer_info import LayerInfo

Selections = list[tuple[list[LayerInfo], dict[str, Any]]]
"""Lists of layers, each with its options."""


def get_preset_family(preset: str) -> str:
    return preset.partition("-")[0]


def _list_convolutions(infos: list[LayerInfo]) -> list[LayerInfo]:
    return [info for info in infos if info.size]


def _list_spatial_convolutions(infos: list[LayerInfo]) -> list[LayerInfo]:
    """Return the convolutions but for the first and the 1x1 ones: in a bottleneck, only the middle one."""
    return [info for info in _list_convolutions(infos)[1:] if info.conv.kernel_size != (1, 1)]


def _add_lookup_options(row_counts: list[tuple[list[LayerInfo], int]], epsilon: float, strength: float) -> Selections:
    pruning = {"pruning": "threshold", "epsilon": epsilon, "lambda": strength}
    return [(infos, {"dictionary": row_count} | pruning) for infos, row_count in row_counts]


def _select_lcnn_resnet(row_counts: tuple[int, ...], strength: float, infos: list[LayerInfo]) -> Selections:
    body = _list_convolutions(infos)[1:]
    widths = sorted({info.conv.out_channels for info in body})
    if len(widths) != len(row_counts):
        raise InputError(f"is for a ResNet with four stages of basic blocks, and this model has the widths {widths}.")
    stages = [[info for info in body if info.conv.out_channels == width] for width in widths]
    return _add_lookup_options([(infos[:1], 3), *zip(stages, row_counts, strict=True)], 0.001, strength)


def _select_lcnn_alexnet(conv_rows: int, linear_rows: int, strength: float, infos: list[LayerInfo]) -> Selections:
    body = _list_convolutions(infos)[1:]
    linear_layers = [info for info in infos if not info.size]
    return _add_lookup_options([(infos[:1], 3), (body, conv_rows), (linear_layers, linear_rows)], 0.01, strength)


def _select_lbc_alexnet(infos: list[LayerInfo]) -> Selections:
    return [(_list_convolutions(infos), {"anchors": 256})]


def _select_lccl_resnet(infos: list[LayerInfo]) -> Selections:
    return [(_list_spatial_convolutions(infos), {})]


def _select_lccl_bottleneck(infos: list[LayerInfo]) -> Selections:
    """Select each spatial convolution, and the layer before it in its block."""
    spatial_names = {info.name for info in _list_spatial_convolutions(infos)}
    names = set(spatial_names)
    for info, next_info in pairwise(infos[1:]):
        if next_info.name in spatial_names and next_info.block == info.block:
            names.add(info.name)
    return [([info for info in infos if info.name in names], {})]


def _select_lccl_resnet34(infos: list[LayerInfo]) -> Selections:
    """Select the spatial convolutions, except those in the first block of each stage."""
    spatial = _list_spatial_convolutions(infos)
    first_blocks: dict[tuple[int, ...], str] = {}
    for info in spatial:
        first_blocks.setdefault(info.size, info.block)
    return [([info for info in spatial if info.block not in first_blocks.values()], {})]


PRESETS: dict[str, Callable[[list[LayerInfo]], Selections]] = {
    "lcnn-resnet18-fast": partial(_select_lcnn_resnet, (16, 32, 64, 128), 0.3),
    "lcnn-resnet18-accurate": partial(_select_lcnn_resnet, (128, 256, 512, 1024), 0.1),
    "lcnn-alexnet-fast": partial(_select_lcnn_alexnet, 30, 512, 0.3),
    "lcnn-alexnet-accurate": partial(_select_lcnn_alexnet, 500, 1024, 0.1),
    "lbc-alexnet": _select_lbc_alexnet,
    "lccl-resnet": _select_lccl_resnet,
    "lccl-bottleneck": _select_lccl_bottleneck,
    "lccl-resnet34": _select_lccl_resnet34,
}
