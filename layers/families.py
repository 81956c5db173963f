"""The table of families."""

from torch import nn

from layers.family import Family
from layers.lbc import LocalBinaryConv2d
from layers.lccl import CollaborativeConv2d
from layers.lcnn import LookupLayer

DENSE = "dense"
FAMILIES: dict[str, type[Family]] = {"lcnn": LookupLayer, "lbc": LocalBinaryConv2d, "lccl": CollaborativeConv2d}
BLOCK_SIZES = {"fp32": 1, "int8": 4}
"""Input channels that one multiply-add covers, by precision. Lookups are kept or pruned in such blocks."""


def tie_family_weights(model: nn.Module) -> None:
    for family in FAMILIES.values():
        family.tie_weights(model)
