"""Channels that can only be pruned together, such as all that a residual path adds up.

Torch-Pruning finds the groups that span whole layers, in any model. Its indices are unreliable after a split, so the
other groups come from the model's trace.
"""

import importlib
import logging
import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from layers.lowering.errors import UnsupportedModelError
from layers.lowering.tracing import trace_model
from layers.modules.outputs import list_outputs
from layers.modules.state import copy_model, create_probe, eval_mode, seed_temporarily
from layers.options import resolve_size
from spaces.analysis.channel_flow import UNCOUPLED, CoupledChannels, Port, find_coupled_channels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChannelGroup:
    """Parts that keep equal channel counts, such as the halves of a split. Most groups have one part."""

    channels: int  # of one part
    producers: tuple[str, ...]  # plain convolutions and linear layers, all of whose outputs are in the group
    consumers: tuple[str, ...]  # such layers, and transposed convolutions, that read any of its channels
    ports: Mapping[Port, tuple[int, ...]] = field(compare=False, repr=False)  # as in `CoupledChannels`
    part_count: int = 1
    pruning_functions: Mapping[Port, Any] = field(default_factory=dict, compare=False, repr=False)

    def count_parts(self, name: str, is_output: bool) -> int:
        """Return how many inputs or outputs the named layer loses when each part loses one channel."""
        numbers = self.ports.get(Port(name, is_output), ())
        return (len(numbers) - numbers.count(UNCOUPLED)) // self.channels

    def compute_input_fraction(self, name: str) -> float:
        """Return the fraction of a consumer's inputs that are in this group. After a concatenation, it is below 1."""
        numbers = self.ports.get(Port(name, False), ())
        return 1 - numbers.count(UNCOUPLED) / max(len(numbers), 1)

    def list_surplus(self, count: int, ranking: Iterable[int] | None = None) -> list[int]:
        """Return the numbers of the channels that follow the first `count` of each part, in the order of `ranking`."""
        parts = defaultdict(list)
        for number in range(self.part_count * self.channels) if ranking is None else ranking:
            parts[number // self.channels].append(number)
        return [number for part in parts.values() for number in part[count:]]

    def align_channel_count(self, requested: int) -> int:
        """Return the nearest count that fills the engine's vectors, or in a narrow layer its int8 words.

        Each threshold is a multiple of the step below it, which makes the rounding idempotent and monotonic.
        """
        if requested >= self.channels:
            return self.channels
        if requested > 40:
            step = 16
        elif requested > 12:
            step = 8
        else:
            step = 4
        return min(self.channels, max(1, round(requested / step)) * step)


def resolve_channel_counts(groups: Iterable[ChannelGroup], widths: Mapping[str, int | str]) -> dict[ChannelGroup, int]:
    """Return the channels in a part of each group that `widths` narrow, for the largest width among its producers."""
    counts = {}
    for group in groups:
        requested = []
        for name in group.producers:
            if name in widths:
                part_count = group.count_parts(name, is_output=True)
                requested.append(math.ceil(resolve_size(widths[name], part_count * group.channels) / part_count))
        if requested and max(requested) < group.channels:
            counts[group] = max(requested)
    return counts


def locate_channels(numbers: Mapping[ChannelGroup, Collection[int]]) -> dict[Port, list[int]]:
    """Return the indices, in each port, of the groups' channels with those numbers."""
    indices: dict[Port, list[int]] = defaultdict(list)
    for group, group_numbers in numbers.items():
        selected = set(group_numbers)
        for port, port_numbers in group.ports.items():
            indices[port] += [index for index, number in enumerate(port_numbers) if number in selected]
    return {port: sorted(port_indices) for port, port_indices in indices.items()}


def remove_channels(model: nn.Module, numbers: Mapping[ChannelGroup, Collection[int]]) -> None:
    """Remove the groups' channels with those numbers. It takes all groups at once, since a removal shifts indices."""
    functions = {port: function for group in numbers for port, function in group.pruning_functions.items()}
    for port, indices in locate_channels(numbers).items():
        functions[port](model.get_submodule(port.name), indices)


def find_channel_groups(model: nn.Module, shape: tuple[int, ...]) -> tuple[ChannelGroup, ...]:
    """Return the prunable groups.

    Channels that are shuffled, split unevenly, grouped, flattened from a map, or the model's output are in none.
    """
    model = copy_model(model).cpu().eval().requires_grad_()
    expected_shapes = _measure_output_shapes(model, shape)
    graph = _import_torch_pruning().DependencyGraph()
    candidates = _find_whole_layer_groups(graph, model, shape)
    groups = _filter_prunable(model, candidates, shape, expected_shapes)
    covered_ports = {port for group in groups for port in group.ports}
    others = [
        group
        for group in _find_traced_groups(graph, model, shape)
        if group not in candidates and covered_ports.isdisjoint(group.ports)
    ]
    return (*groups, *_filter_prunable(model, others, shape, expected_shapes))


def _import_torch_pruning() -> Any:
    """Import it with timm hidden. It would import timm, which takes seconds, for a MAC counter that we do not use."""
    is_timm_hidden = "timm" not in sys.modules
    sys.modules.setdefault("timm", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module("torch_pruning")
    finally:
        if is_timm_hidden:
            del sys.modules["timm"]


def _find_whole_layer_groups(graph: Any, model: nn.Module, shape: tuple[int, ...]) -> list[ChannelGroup]:
    names = {module: name for name, module in model.named_modules()}
    try:
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            graph.build_dependency(model, create_probe(model, shape), output_transform=list_outputs, verbose=False)
        all_dependencies = list(graph.get_all_groups(root_module_types=(nn.Conv2d,)))
    # Around splits and slices it can infer a channel count of zero or None, as in ShuffleNet.
    except (ZeroDivisionError, IndexError, TypeError) as error:
        logger.info("Finding the channel groups from the trace alone, since Torch-Pruning raised %r", error)
        return []
    groups = [_convert_group(graph, dependencies, names) for dependencies in all_dependencies]
    return [group for group in groups if group]


def _convert_group(graph: Any, dependencies: Any, names: Mapping[nn.Module, str]) -> ChannelGroup | None:
    """Convert a group of Torch-Pruning's. Return None unless it covers all channels of each of its modules."""
    channel_count = len(dependencies[0].idxs)
    ports = {}
    functions = {}
    for dependency, indices in dependencies:
        module = dependency.target.module
        is_output = graph.is_out_channel_pruning_fn(dependency.handler)
        if module not in names or (port := Port(names[module], is_output)) in ports:
            continue
        module_channels = graph.get_out_channels(module) if is_output else graph.get_in_channels(module)
        if module_channels is None:  # a PReLU with one slope
            continue
        if list(indices) != list(range(module_channels)) or getattr(module, "groups", 1) not in (1, channel_count):
            return None
        ports[port] = tuple(indices)
        functions[port] = dependency.handler
    return _build_group(graph.model, CoupledChannels(channel_count, 1, ports), functions)


def _find_traced_groups(graph: Any, model: nn.Module, shape: tuple[int, ...]) -> list[ChannelGroup]:
    try:
        traced = trace_model(model, create_probe(model, shape))
    except UnsupportedModelError as error:
        logger.info("Concatenated and split channels are not pruned, since the model cannot be traced: %s", error)
        return []
    if next(traced.children(), None) is model:  # a single layer, which the trace has wrapped
        return []
    groups = []
    for coupled in find_coupled_channels(traced):
        functions = {}
        for port in coupled.ports:
            pruner = graph.get_pruner_of_module(model.get_submodule(port.name))
            functions[port] = pruner.prune_out_channels if port.is_output else pruner.prune_in_channels
        groups.append(_build_group(model, coupled, functions))
    return [group for group in groups if group]


def _build_group(model: nn.Module, coupled: CoupledChannels, functions: Mapping[Port, Any]) -> ChannelGroup | None:
    """Return the group, or None if no width can name it or no layer reads it."""
    producers = []
    consumers = []
    for name, is_output in sorted(coupled.ports):
        module = model.get_submodule(name)
        if getattr(module, "groups", 1) > 1:
            continue
        if is_output and isinstance(module, nn.Conv2d | nn.Linear):
            producers.append(name)
        elif not is_output and isinstance(module, nn.Conv2d | nn.Linear | nn.ConvTranspose2d):
            consumers.append(name)
    if coupled.channels <= 1 or not producers or not consumers:
        return None
    return ChannelGroup(
        coupled.channels, tuple(producers), tuple(consumers), coupled.ports, coupled.part_count, functions
    )


def _filter_prunable(
    model: nn.Module, groups: list[ChannelGroup], shape: tuple[int, ...], expected_shapes: list[list[torch.Size] | None]
) -> list[ChannelGroup]:
    """Return the groups that can lose a channel without changing the output's shapes, found by bisection.

    A forward pass may hold a channel count that no dependency graph sees, or have a side head that runs in training.
    """
    if not groups:
        return []
    pruned = copy_model(model)
    remove_channels(pruned, {group: group.list_surplus(group.channels - 1) for group in groups})
    if _measure_output_shapes(pruned, shape) == expected_shapes:
        return groups
    if len(groups) == 1:
        return []
    middle = len(groups) // 2
    first_half = _filter_prunable(model, groups[:middle], shape, expected_shapes)
    return first_half + _filter_prunable(model, groups[middle:], shape, expected_shapes)


def _measure_output_shapes(model: nn.Module, shape: tuple[int, ...]) -> list[list[torch.Size] | None]:
    """Return the shapes of the outputs in eval mode and in training mode. They are None where the model fails."""
    shapes: list[list[torch.Size] | None] = []
    for is_training in (False, True):
        with eval_mode(model), seed_temporarily(model):
            model.train(is_training)
            try:
                shapes.append([output.shape for output in list_outputs(model(create_probe(model, shape)))])
            except (RuntimeError, AssertionError, ValueError, IndexError, TypeError):
                shapes.append(None)
    return shapes
