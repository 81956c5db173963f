"""Converts a trained student back to plain layers, so that another plan can be fitted to it."""

from torch import nn

from layers.modules.state import copy_model
from spaces.transforms.replacement import find_family_layers


def convert_to_dense(student: nn.Module) -> nn.Module:
    """Return a copy with the same outputs, in which each family layer that has a dense form is replaced by it."""
    dense = copy_model(student)
    for name, layer in find_family_layers(dense).items():
        if layer.HAS_DENSE_FORM:
            dense.set_submodule(name, layer.convert_to_dense())
    return dense.eval()
