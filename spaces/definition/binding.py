"""Binds a study's rules to the layers of a network."""

import posixpath
from collections import Counter, defaultdict
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from layers.error_context import error_key, map_problems
from layers.errors import InputError, Problem
from layers.families import DENSE, FAMILIES
from layers.options import resolve_size
from spaces.analysis.channel_groups import ChannelGroup
from spaces.analysis.layer_info import LayerInfo
from spaces.definition.distributions import Distribution, bind_channels
from spaces.definition.rules import Rule, expand_preset
from spaces.definition.space import Group, Space, get_narrowed_conv, resolve_layer_config


def bind_rules(
    rules: list[Rule],
    layer_infos: dict[str, LayerInfo],
    precisions: tuple[str, ...],
    channel_groups: tuple[ChannelGroup, ...] = (),
    fitted: bool = True,
) -> Space:
    """Return the space. Unless `fitted`, layers may have options that only training from scratch allows."""
    prunable_names = {name for channel_group in channel_groups for name in channel_group.producers}
    expanded_rules: list[Rule] = []
    rule_keys: list[str] = []
    rule_indices: dict[str, int] = {}  # by layer: the last of `expanded_rules` that matches it
    for index, study_rule in enumerate(rules):
        with error_key(f"space[{index}].{'preset' if study_rule.preset else 'layers'}"):
            for rule in expand_preset(study_rule, layer_infos):
                for pattern in rule.patterns:
                    for name in _match_layers(pattern, layer_infos, rule, prunable_names):
                        rule_indices[name] = len(expanded_rules)
                expanded_rules.append(rule)
                rule_keys.append(f"space[{index}]")

    groups = _build_groups(expanded_rules, rule_indices, layer_infos, prunable_names)
    coupled_names = {name for group in channel_groups for name in (*group.producers, *group.consumers)}
    dependent_names = coupled_names - rule_indices.keys()
    dependent_layers = tuple(info for name, info in layer_infos.items() if name in dependent_names and info.size)
    space = Space(groups, precisions, channel_groups, dependent_layers)

    min_widths = {group.name: group.width.get_value(group.width.get_quantile(0)) for group in groups if group.width}
    min_channels = space.resolve_channel_counts(min_widths)
    for name, index in rule_indices.items():
        with error_key(rule_keys[index]):
            _check_rule(expanded_rules[index], layer_infos[name], min_channels, fitted)
    return space


def _match_layers(pattern: str, layer_infos: dict[str, LayerInfo], rule: Rule, prunable_names: set[str]) -> list[str]:
    """Return the names of the layers that match `pattern` and that the rule's families support."""
    matches = [name for name in layer_infos if fnmatchcase(name, pattern)]
    if not matches:
        examples = ", ".join(list(layer_infos)[:4])
        raise InputError(
            f'"{pattern}" matches nothing. The model has {len(layer_infos)} layers, starting with {examples}.'
        )
    reasons = {name: layer_infos[name].get_unsupported_reason(rule.families) for name in matches}
    if supported := [name for name in matches if not reasons[name]]:
        return supported
    # Width and precision apply to any convolution, and width to a linear layer that is pruned with one.
    dense_names = [name for name in matches if layer_infos[name].size or name in prunable_names]
    if dense_names and set(rule.families) == {DENSE}:
        return dense_names
    raise InputError(f'"{pattern}" matches only layers that must stay dense. {matches[0]}: {reasons[matches[0]]}.')


def _build_groups(
    rules: list[Rule],
    rule_indices: dict[str, int],
    layer_infos: dict[str, LayerInfo],
    prunable_names: set[str],
) -> tuple[Group, ...]:
    members: dict[tuple[int, Any], list[LayerInfo]] = defaultdict(list)
    for name, info in layer_infos.items():
        if name in rule_indices:
            index = rule_indices[name]
            grouping_keys = {"layer": name, "block": info.block, "stage": info.size, "all": None}
            members[index, grouping_keys[rules[index].per]].append(info)
    group_names = _name_groups(list(members.values()))
    groups = []
    for group_name, ((index, _), infos) in zip(group_names, members.items(), strict=True):
        is_prunable = any(info.name in prunable_names for info in infos)
        width = rules[index].width if is_prunable else None
        groups.append(_build_group(group_name, tuple(infos), rules[index].families, width))
    return tuple(groups)


def _name_groups(groups: list[list[LayerInfo]]) -> list[str]:
    """Name each group by its layers' common prefix, such as `layer2`, or else by its first and last layers."""
    prefixes = []
    for infos in groups:
        paths = [info.name.replace(".", "/") for info in infos]
        prefixes.append(posixpath.commonpath(paths).replace("/", "."))
    prefix_counts = Counter(prefixes)
    return [
        prefix if prefix and prefix_counts[prefix] == 1 else f"{infos[0].name}..{infos[-1].name}"
        for prefix, infos in zip(prefixes, groups, strict=True)
    ]


def _build_group(
    name: str, infos: tuple[LayerInfo, ...], families: dict[str, dict[str, Distribution]], width: Distribution | None
) -> Group:
    """Return the group, with each size's distribution bound to the channel counts of its layers."""
    input_channels = tuple(info.conv.in_channels for info in infos)
    output_channels = tuple(info.conv.out_channels for info in infos)
    bound = {family: dict(distributions) for family, distributions in families.items()}
    for family in bound.keys() - {DENSE}:
        for option, distribution in families[family].items():
            if option in FAMILIES[family].INPUT_SIZES:
                bound[family][option] = bind_channels(distribution, input_channels)
            elif option in FAMILIES[family].OUTPUT_SIZES:
                bound[family][option] = bind_channels(distribution, output_channels)
    return Group(name, infos, bound, bind_channels(width, output_channels) if width else None)


def _check_rule(rule: Rule, info: LayerInfo, min_channels: dict[ChannelGroup, int], is_fitted: bool) -> None:
    """Raise InputError unless the endpoints of the rule's width and options are valid for the layer."""

    def add_layer_name(problem: Problem) -> Problem:
        layer = f"{info.name}, at its narrowest" if min_channels else info.name
        return replace(problem, message=f"{problem.message} The layer is {layer}.")

    if rule.width:
        _check_width(rule.width, info)
    for family, distributions in rule.families.items():
        if family != DENSE:
            with error_key(family), map_problems(add_layer_name):
                _check_options(family, distributions, info, min_channels, is_fitted)


def _check_width(distribution: Distribution, info: LayerInfo) -> None:
    limit = info.conv.out_channels
    for width in distribution.endpoints:
        if resolve_size(width, limit) > limit:
            raise InputError(f"must be at most the {limit} output channels of {info.name}, got {width}.", key="width")


def _check_options(
    family: str,
    distributions: dict[str, Distribution],
    info: LayerInfo,
    min_channels: dict[ChannelGroup, int],
    is_fitted: bool,
) -> None:
    """Check the family's defaults, and then each endpoint of each option with the others at their defaults."""
    cases: list[dict[str, Any]] = [{}]
    for option, distribution in distributions.items():
        cases += [{option: value} for value in distribution.endpoints]
    for raw_options in cases:
        options = resolve_layer_config(info, family, raw_options, min_channels).options
        info.check_norm_input(FAMILIES[family], options)
        if is_fitted:
            FAMILIES[family].check_fit(get_narrowed_conv(info, min_channels), options)
