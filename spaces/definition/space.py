"""A space: rules bound to a network's layers. A point of it is a flat dict of parameters with readable names."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from torch import nn

from layers.convolutions import build_like
from layers.families import DENSE, FAMILIES
from spaces.analysis.channel_groups import ChannelGroup, resolve_channel_counts
from spaces.analysis.layer_info import LayerInfo
from spaces.definition.distributions import Categorical, Distribution, bind_option
from spaces.definition.parameter_names import (
    PRECISION_PARAMETER,
    RESOLUTION_PARAMETER,
    get_argument_parameter,
    get_family_parameter,
    get_option_parameter,
    get_width_parameter,
)
from spaces.definition.plan import LayerConfig, Plan
from spaces.definition.resolution import ImageSize, ResolutionRange

Suggest = Callable[[str, Distribution], Any]
"""Returns the parameter for a name and its distribution, for example from an Optuna trial or a stored dict."""


@dataclass(frozen=True)
class Group:
    """Layers that share one set of parameters."""

    name: str
    layer_infos: tuple[LayerInfo, ...]
    families: dict[str, dict[str, Distribution]]
    width: Distribution | None


@dataclass(frozen=True)
class Space:
    groups: tuple[Group, ...]
    precisions: tuple[str, ...]
    channel_groups: tuple[ChannelGroup, ...] = ()
    dependent_layers: tuple[LayerInfo, ...] = ()  # in no group, but pruned along with one
    arguments: dict[str, Distribution] = field(default_factory=dict)  # of the model, where its architecture is searched
    rebuild: Callable[[dict[str, Any]], "Space"] | None = None  # returns the space of the model with such arguments
    resolution: ResolutionRange | None = None

    @property
    def cost_groups(self) -> tuple[Group, ...]:
        """The groups, and one for the dependent layers: all the layers whose cost depends on the plan."""
        if not self.dependent_layers:
            return self.groups
        return (*self.groups, Group("(followers)", self.dependent_layers, {DENSE: {}}, None))

    def build_plan(self, suggest: Suggest) -> Plan:
        """Return the plan for the parameters from `suggest`, which is called only where there is a choice."""
        if self.rebuild:
            arguments = self._pick_changed_arguments(suggest)
            return replace(self.rebuild(arguments).build_plan(suggest), arguments=arguments)
        precision = pick_value(suggest, PRECISION_PARAMETER, Categorical(self.precisions))
        channel_counts = self.resolve_channel_counts(self._pick_widths(suggest))
        layers: dict[str, LayerConfig] = {}
        for group in self.groups:
            layers |= _pick_layer_configs(suggest, group, channel_counts)
        widths: dict[str, int | str] = {}
        for channel_group, count in channel_counts.items():
            for name in channel_group.producers:
                widths[name] = count * channel_group.count_parts(name, is_output=True)
        return Plan(precision, layers, widths, resolution=self.pick_resolution(suggest))

    def pick_resolution(self, suggest: Suggest) -> ImageSize | None:
        """Return the input's size, or None for the original's."""
        if not self.resolution:
            return None
        size = self.resolution.resolve_value(pick_value(suggest, RESOLUTION_PARAMETER, self.resolution.distribution))
        return None if size == self.resolution.full_size else size

    def resolve_channel_counts(self, widths: dict[str, Any]) -> dict[ChannelGroup, int]:
        """Return the aligned channel count of each channel group that `widths`, by group name, make narrower."""
        layer_widths = {}
        for group in self.groups:
            if group.name in widths:
                for info in group.layer_infos:
                    layer_widths[info.name] = widths[group.name]
        counts = {}
        for channel_group, requested in resolve_channel_counts(self.channel_groups, layer_widths).items():
            count = channel_group.align_channel_count(requested)
            if count < channel_group.channels:
                counts[channel_group] = count
        return counts

    def sample_params(self, random: Random) -> dict[str, Any]:
        """Return the parameters of a random plan."""
        parameters: dict[str, Any] = {}

        def suggest(name: str, distribution: Distribution) -> Any:
            if isinstance(distribution, Categorical):
                parameters[name] = random.choice(distribution.values)
            else:
                parameters[name] = distribution.get_quantile(random.random())
            return parameters[name]

        self.build_plan(suggest)
        return parameters

    def _pick_changed_arguments(self, suggest: Suggest) -> dict[str, Any]:
        """Return the model's arguments that differ from the original's, which has the largest of each."""
        arguments = {}
        for argument, distribution in self.arguments.items():
            value = pick_value(suggest, get_argument_parameter(argument), bind_option(distribution, argument))
            if value != distribution.largest:
                arguments[argument] = value
        return arguments

    def _pick_widths(self, suggest: Suggest) -> dict[str, Any]:
        return {
            group.name: pick_value(suggest, get_width_parameter(group.name), bind_option(group.width, "width"))
            for group in self.groups
            if group.width
        }


def _pick_layer_configs(
    suggest: Suggest, group: Group, channel_counts: dict[ChannelGroup, int]
) -> dict[str, LayerConfig]:
    family = pick_value(suggest, get_family_parameter(group.name), Categorical(tuple(group.families)))
    if family == DENSE:
        return {}
    options = {}
    for option, distribution in group.families[family].items():
        name = get_option_parameter(group.name, family, option)
        options[option] = pick_value(suggest, name, bind_option(distribution, option))
    return {info.name: resolve_layer_config(info, family, options, channel_counts) for info in group.layer_infos}


def pick_value(suggest: Suggest, name: str, distribution: Distribution) -> Any:
    """Return the distribution's only value, or else the value for the parameter from `suggest`."""
    if isinstance(distribution, Categorical) and len(distribution.values) == 1:
        return distribution.values[0]
    return distribution.get_value(suggest(name, distribution))


def resolve_layer_config(
    info: LayerInfo, family: str, raw_options: dict[str, Any], channel_counts: dict[ChannelGroup, int]
) -> LayerConfig:
    """Return the family's options for a layer, with percentages converted to counts of its channels after pruning."""
    options = FAMILIES[family].Options.model_validate(raw_options)
    return LayerConfig(family, FAMILIES[family].resolve_options(get_narrowed_conv(info, channel_counts), options))


def get_narrowed_conv(info: LayerInfo, channel_counts: dict[ChannelGroup, int]) -> nn.Conv2d:
    """Return a convolution with the layer's shape after pruning. Its weights may be on the meta device."""
    conv = info.conv
    if not channel_counts:
        return conv
    in_channels, out_channels = conv.in_channels, conv.out_channels
    for group, count in channel_counts.items():
        if info.name in group.consumers:
            in_channels -= (group.channels - count) * group.count_parts(info.name, is_output=False)
        if info.name in group.producers:
            out_channels = count * group.count_parts(info.name, is_output=True)
    return build_like(conv, nn.Conv2d, in_channels, out_channels, device="meta")
