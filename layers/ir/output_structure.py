"""The tuples, lists and dicts in which a model returns its outputs.

A structure is that nesting with each output replaced by its index, in order from 0. A single output is just 0.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

OutputStructure = Any

_MAX_SAMPLED_PIXELS = 64 * 64
_ONNX_INTERNAL_NAME = re.compile(r"images|(value|constant|[A-Z]\w*?)\d+")


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    """Return `nested` with `function` applied to each leaf other than None. A dataclass becomes a dict."""
    if isinstance(nested, Mapping):
        return {key: map_leaves(function, part) for key, part in nested.items()}
    if dataclasses.is_dataclass(nested):
        return {field.name: map_leaves(function, getattr(nested, field.name)) for field in dataclasses.fields(nested)}
    if isinstance(nested, tuple | list):
        parts = [map_leaves(function, part) for part in nested]
        return tuple(parts) if isinstance(nested, tuple) else parts
    return None if nested is None else function(nested)


def flatten_outputs(nested: Any) -> tuple[list[Any], OutputStructure]:
    """Return the leaves of `nested` and its structure."""
    leaves = []

    def record_leaf(leaf: Any) -> int:
        leaves.append(leaf)
        return len(leaves) - 1

    return leaves, map_leaves(record_leaf, nested)


def nest_outputs(outputs: Sequence[Any], structure: OutputStructure) -> Any:
    """Invert `flatten_outputs`."""
    return outputs[0] if structure == 0 else map_leaves(outputs.__getitem__, structure)


def count_outputs(structure: OutputStructure) -> int:
    return len(flatten_outputs(structure)[0])


def list_output_paths(structure: OutputStructure, keys: tuple[str, ...] = ()) -> list[str]:
    """Return the keys and indices that lead to each output, joined by dots. A single output is "output"."""
    if isinstance(structure, dict | tuple | list):
        parts = structure.items() if isinstance(structure, dict) else enumerate(structure)
        return [path for key, part in parts for path in list_output_paths(part, (*keys, str(key)))]
    return [] if structure is None else [".".join(keys) or "output"]


def has_missing_outputs(structure: OutputStructure) -> bool:
    """Return whether any leaf is None."""
    if isinstance(structure, dict | tuple | list):
        return any(map(has_missing_outputs, structure.values() if isinstance(structure, dict) else structure))
    return structure is None


def list_output_names(structure: OutputStructure) -> list[str]:
    """Name each output by its keys, such as `boxes` or `heads.0`. Without a dict they are `output`, `output1`, ..."""
    names: list[str] = []
    for index, path in enumerate(list_output_paths(structure)):
        name = path if re.search(r"[^\d.]", path) else f"output{index or ''}"
        while name in names or _ONNX_INTERNAL_NAME.fullmatch(name):
            name += "_output"
        names.append(name)
    return names


def concatenate_outputs(batches: Sequence[Any], concatenate: Callable[[Any], Any]) -> Any:
    """Join the nested outputs of several batches, with NumPy's or torch's function."""
    leaves, structures = zip(*map(flatten_outputs, batches), strict=True)
    return nest_outputs([concatenate(parts) for parts in zip(*leaves, strict=True)], structures[0])


def subsample_map(output: Any) -> Any:
    """Return a view of a regular grid of a large NCHW output's pixels, and any other output unchanged."""
    if output.ndim != 4:
        return output
    # An odd stride visits every phase of an upsampled map.
    stride = math.ceil(math.sqrt(math.prod(output.shape[2:]) / _MAX_SAMPLED_PIXELS)) | 1
    return output[:, :, ::stride, ::stride]


def encode_structure(structure: OutputStructure) -> Any:
    """Return JSON data that distinguishes tuples from lists, and keeps the type of a dict's keys."""
    if isinstance(structure, dict):
        return {"dict": [[key, encode_structure(part)] for key, part in structure.items()]}
    if isinstance(structure, tuple | list):
        return {type(structure).__name__: [encode_structure(part) for part in structure]}
    return structure


def decode_structure(stored: Any) -> OutputStructure:
    """Invert `encode_structure`."""
    if not isinstance(stored, dict):
        return stored
    [(kind, parts)] = stored.items()
    if kind == "dict":
        return {key: decode_structure(part) for key, part in parts}
    return {"tuple": tuple, "list": list}[kind](map(decode_structure, parts))
