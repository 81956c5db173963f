"""Initializations other than a fit: random weights, another network's dictionaries, and a head for new classes."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from layers.errors import InputError
from layers.families import BLOCK_SIZES, tie_family_weights
from layers.family import Family
from spaces.analysis.head import resize_head
from spaces.definition.plan import Plan
from spaces.transforms.replacement import build_student, find_family_layers, get_layer_seed, replace_layers


def initialize_from_scratch(model: nn.Module, plan: Plan, shape: tuple[int, ...], seed: int) -> nn.Module:
    """Return a student whose planned layers are random. Other layers, and a gated layer's filters, are the model's."""
    dense = replace_layers(model, replace(plan, layers={}), shape)
    student = build_student(dense, replace(plan, widths={}), shape)
    layers = find_family_layers(student)
    for name in plan.layers:
        layer = layers[name]
        layer.randomize(dense.get_submodule(name), BLOCK_SIZES[plan.precision], get_layer_seed(layer, name, seed))
    tie_family_weights(student)
    return student


def _find_transferable_layers(model: nn.Module) -> dict[str, Family]:
    return {name: layer for name, layer in find_family_layers(model).items() if layer.IS_TRANSFERABLE}


def copy_dictionaries(student: nn.Module, state: Mapping[str, Tensor]) -> list[str]:
    """Copy and freeze a dictionary from `state` for each layer whose input channels match one, and return its name."""
    names = []
    for name, layer in _find_transferable_layers(student).items():
        for key, dictionary in layer.get_dictionaries().items():
            source = _select_dictionary(state, name, key, dictionary)
            if source is not None:
                dictionary.requires_grad_(False).copy_(source.view(dictionary.shape))
                names.append(name)
    if not names:
        raise InputError("it has no dictionary for any layer of the plan.")
    return list(dict.fromkeys(names))


def _select_dictionary(state: Mapping[str, Tensor], layer_name: str, key: str, dictionary: Tensor) -> Tensor | None:
    """Return the matrix in `state` to copy to a layer's `dictionary`, or None if none has its input channels."""
    row_count, channel_count = dictionary.shape[:2]
    suffix = f".{key}"
    matrices = {path.removesuffix(suffix): tensor.flatten(1) for path, tensor in state.items() if path.endswith(suffix)}
    candidates = {name: matrix for name, matrix in matrices.items() if matrix.shape[1] == channel_count}
    if not candidates:
        return None
    matching_names = [name for name, matrix in candidates.items() if len(matrix) == row_count]
    if not matching_names:
        sizes = " or ".join(map(str, sorted({len(matrix) for matrix in candidates.values()})))
        raise InputError(
            f"its dictionaries for {channel_count} channels have {sizes} rows, and {layer_name} has {row_count}."
        )
    return candidates[_find_closest_name(layer_name, matching_names)]


def _find_closest_name(name: str, candidates: list[str]) -> str:
    """Return the candidate whose components best match, earliest first: `layer2.0.conv2` for `layer2.1.conv1`."""

    def compare_components(candidate: str) -> list[bool]:
        return [left == right for left, right in zip(name.split("."), candidate.split("."), strict=False)]

    return max(candidates, key=compare_components)


def replace_classifier(student: nn.Module, head: str, output_count: int, block_size: int = 1, seed: int = 0) -> None:
    """Give the student an untrained head. A head that belongs to a family stays in it, and keeps its dictionary."""
    layer = student.get_submodule(head)
    if isinstance(layer, Family):
        layer.reset_outputs(output_count, block_size, seed)
    else:
        resize_head(student, head, output_count, reinitialize=True)


def freeze_dictionaries(student: nn.Module, head: str) -> None:
    """Freeze all but the head and what the transferable layers train. Without such layers, nothing is frozen."""
    layers = _find_transferable_layers(student)
    if not layers:
        return
    student.requires_grad_(False)
    student.get_submodule(head).requires_grad_()
    for name, layer in layers.items():
        layer.prepare_few_shot(is_head=name == head)
