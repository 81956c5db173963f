"""The space for a study that defines none."""

import glob
from typing import Any, get_args

from torch import nn

from layers.families import DENSE, FAMILIES
from layers.family import LayerKind
from spaces.analysis.layer_info import LayerInfo

_MAX_STEM_CHANNELS = 7
_MAX_NARROW_CHANNELS = 128


def derive_default_rules(layer_infos: dict[str, LayerInfo]) -> list[dict[str, Any]]:
    """Return a rule in a study's syntax for each kind of layer, with the families' default spaces for that kind.

    A model with any convolution gets a rule that has a width, so width and precision are always searched.
    """
    patterns: dict[LayerKind, list[str]] = {kind: [] for kind in get_args(LayerKind)}
    unsupported_patterns = []
    for name, info in layer_infos.items():
        kind = _classify_layer(info)
        if not info.get_unsupported_reason() and not info.get_unsupported_reason(_collect_default_spaces(kind)):
            patterns[kind].append(glob.escape(name))
        elif info.size:
            unsupported_patterns.append(glob.escape(name))

    spatial_count = len(patterns["narrow"]) + len(patterns["wide"])
    pointwise_count = len(patterns["pointwise"])
    # In a network made mostly of 1x1 layers they decide the width; elsewhere they are shortcuts, and follow it.
    is_mostly_pointwise = pointwise_count > spatial_count
    has_width = {
        "stem": not spatial_count and pointwise_count <= 1,
        "pointwise": is_mostly_pointwise,
        "narrow": True,
        "wide": True,
    }
    rules = []
    for kind, kind_patterns in patterns.items():
        if kind_patterns:
            per = "all" if kind == "pointwise" and not is_mostly_pointwise else "stage"
            rules.append(_build_rule(kind_patterns, per, _collect_default_spaces(kind), has_width[kind]))
    if unsupported_patterns and not spatial_count and not pointwise_count:
        rules.append(_build_rule(unsupported_patterns, "stage", {}, has_width=True))
    return rules


def _classify_layer(info: LayerInfo) -> LayerKind:
    conv = info.conv
    if conv.in_channels <= _MAX_STEM_CHANNELS and isinstance(info.layer, nn.Conv2d):
        return "stem"
    if conv.kernel_size == (1, 1):
        return "pointwise"
    return "narrow" if conv.in_channels <= _MAX_NARROW_CHANNELS else "wide"


def _collect_default_spaces(kind: LayerKind) -> dict[str, dict[str, Any]]:
    spaces = {name: family.get_default_space(kind) for name, family in FAMILIES.items()}
    return {name: space for name, space in spaces.items() if space is not None}


def _build_rule(patterns: list[str], per: str, families: dict[str, dict[str, Any]], has_width: bool) -> dict[str, Any]:
    rule: dict[str, Any] = {"layers": patterns, "per": per, DENSE: {}, **families}
    if has_width:
        rule["width"] = {"min": "25%", "max": "100%"}
    return rule
