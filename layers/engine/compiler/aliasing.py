"""Places the operands of concatenations and splits in one buffer, so that their channels need no copy.

A slot holds four consecutive channels. Two values may overlap in the slots where they have the same content.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from layers.engine.compiler.layout import ceil_div
from layers.ir.graph import Graph
from layers.ir.operators import SelectChannels

Slot = tuple[int, int]  # a value's index, and the index of a slot in that value


@dataclass(eq=False)
class AliasGroup:
    """The values that share one buffer."""

    starts: dict[int, int]  # the first slot of each value, by value index
    contents: dict[int, Slot]  # for each slot, where its channels were first computed

    @property
    def slot_range(self) -> range:
        return range(min(self.contents), max(self.contents) + 1)


@dataclass
class Aliases:
    groups: dict[int, AliasGroup] = field(default_factory=dict)  # by value index
    copied_slots: dict[SelectChannels, list[int]] = field(default_factory=dict)  # of each target


def locate_channels(graph: Graph, node: SelectChannels) -> NDArray[np.int64]:
    """Return [slot, 4, 2]: the source's value index and channel for each target channel.

    A partial slot is padded with the rest of its last source slot, or else with repeats of its last channel.
    """
    channel_counts = [graph.values[index].shape[0] for index in node.sources]
    starts = np.cumsum([0, *channel_counts])
    selected = graph.get_array(node, "channels")
    positions = np.searchsorted(starts, selected, side="right") - 1
    locations = np.stack([np.array(node.sources)[positions], selected - starts[positions]], axis=1)
    padding = np.repeat(locations[-1:], -len(selected) % 4, axis=0)
    if locations[-1, 1] % 4 == (len(selected) - 1) % 4:
        padding[:, 1] += 1 + np.arange(len(padding))
    return np.concatenate([locations, padding]).reshape(-1, 4, 2)


def find_aliases(graph: Graph) -> Aliases:
    aliases = Aliases()
    for node in graph.nodes:
        target = graph.values[node.target]
        if not target.is_packed:
            continue
        slots = range(ceil_div(target.shape[0], 4))
        aliases.groups[node.target] = AliasGroup({node.target: 0}, {slot: (node.target, slot) for slot in slots})
        if isinstance(node, SelectChannels):
            aliases.copied_slots[node] = _alias_sources(aliases.groups, node.target, locate_channels(graph, node))
    return aliases


def _alias_sources(groups: dict[int, AliasGroup], target: int, locations: NDArray[np.int64]) -> list[int]:
    """Merge the sources' groups into the target's where possible, and return the slots that must still be copied."""
    group = groups[target]
    first = locations[:, 0]
    is_whole = (first[:, 1] % 4 == 0) & (locations == first[:, None] + np.outer(range(4), [0, 1])).all((1, 2))
    # The slots that each placement of a source would fill. A placement is the source and its first slot.
    placements: dict[Slot, list[int]] = {}
    for slot in np.flatnonzero(is_whole).tolist():
        source, channel = first[slot].tolist()
        source_group = groups[source]
        group.contents[slot] = source_group.contents[source_group.starts[source] + channel // 4]
        placements.setdefault((source, slot - channel // 4), []).append(slot)

    copied_slots = set(range(len(locations)))
    for (source, start), slots in placements.items():
        if _merge_group(groups, group, source, start):
            copied_slots.difference_update(slots)
    return sorted(copied_slots)


def _merge_group(groups: dict[int, AliasGroup], group: AliasGroup, source: int, start: int) -> bool:
    """Place `source` and its aliases in `group` at slot `start`. Return False if other content is in the way."""
    source_group = groups[source]
    shift = start - source_group.starts[source]
    if source_group is group:
        return shift == 0
    contents = {slot + shift: content for slot, content in source_group.contents.items()}
    if any(group.contents.get(slot, content) != content for slot, content in contents.items()):
        return False
    group.contents |= contents
    for index, first_slot in source_group.starts.items():
        group.starts[index] = first_slot + shift
        groups[index] = group
    return True
