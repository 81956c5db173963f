"""Reads a checkpoint in the layouts of common libraries, and loads it into a model. No code in the file is run."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import Tensor, nn

from layers.errors import InputError, Problem
from search.config.model_factory import MODULE_REQUIREMENT
from search.models.unpickling import load_torch_file, read_numpy_array
from spaces.analysis.head import resize_head

# timm, ultralytics and BasicSR load the moving average where there is one.
_EMA_KEYS = ("state_dict_ema", "model_ema", "ema", "params_ema")
_STANDARD_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "params")
_WRAPPER_NAMES = frozenset(("", "module", "model", "net", "network"))
_MAX_NESTING_DEPTH = 3
_MIN_RELATIVE_SIZE = 0.01  # a state dict that is smaller than this fraction of the largest is not a model's
_TRAINING_STATE = re.compile(r"^(optim|opt$|opt_)|_opt$|optimi[sz]er|scheduler|scaler|rng|callbacks", re.IGNORECASE)
_TRAINING_MODULE = re.compile(r"loss|criterion|aux|metric", re.IGNORECASE)
_LAYER_NAME = re.compile(r"(conv|bn|norm|fc|linear|layer|block|stage)s?_?\d*")
_LEARNED_TENSOR = re.compile(r"weight|bias$|gamma|beta|alpha|scale|running_|lora_")
_SAVING_REMEDY = "Save the weights alone, with torch.save(model.state_dict(), FILE) or as safetensors."


@dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Tensor]
    classes: tuple[str, ...] = ()
    key: str | None = None  # the dotted path of `state` in the file; None for a bare state dict
    other_keys: tuple[str, ...] = ()  # the paths of the file's other state dicts


def read_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """Return the state dict at the dotted path `key`, or by default the one that the saving library would load."""
    if not path.is_file():
        raise InputError(f"there is no file {path}. Paths are relative to the study.")
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path.name} is an ONNX file. {MODULE_REQUIREMENT}")
    try:
        stored = load_file(path) if path.suffix.lower() == ".safetensors" else load_torch_file(path)
        states = _find_state_dicts(stored, _MAX_NESTING_DEPTH)
        classes = _find_classes(stored)
    except Exception as error:  # a damaged pickle can raise anything
        cause = f"{type(error).__name__}: {str(error)[:80]}"
        raise InputError(f"{path.name} is damaged, or is not a checkpoint ({cause}). {_SAVING_REMEDY}") from error
    if not states:
        raise InputError(f"{path.name} holds no state dict. {_SAVING_REMEDY}")
    sizes = {name: sum(tensor.numel() for tensor in state.values()) for name, state in states.items()}
    min_size = _MIN_RELATIVE_SIZE * max(sizes.values())
    model_states = {name: state for name, state in states.items() if sizes[name] >= min_size}
    if key is None:
        key = _select_default_key(model_states, path)
    state = _get_state_dict(states, key)
    nested_keys = [name for name in model_states if name]
    if not state:
        available = _format_names(nested_keys) or f"one, with the keys {_format_names(model_states[''], 3)}"
        raise InputError(f"{path.name} has no state dict at model.weights_key {key!r}. It has {available}.")
    other_keys = tuple(name for name in nested_keys if not f"{key}.".startswith(f"{name}."))
    return Checkpoint(state, classes, key or None, other_keys)


def describe_checkpoint(checkpoint: Checkpoint, ignored_keys: Iterable[str]) -> list[str]:
    """Return lines that name the chosen state dict, and the keys that `load_weights` ignored."""
    lines = []
    if checkpoint.other_keys:
        chosen = checkpoint.key or "the top-level tensors"
        others = _format_names(checkpoint.other_keys)
        lines.append(f"Weights: {chosen} is used. The checkpoint also has {others}; model.weights_key selects one")
    if ignored_keys := list(ignored_keys):
        names = _format_names(ignored_keys)
        lines.append(f"Weights: ignored keys that the model does not have ({len(ignored_keys)}): {names}")
    return lines


def find_class_names(stored: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the class names that a checkpoint, a model or its configuration holds."""
    for key in ("classes", "class_names", "label_names", "class_to_idx", "idx_to_class", "id2label"):
        names = stored.get(key)
        if isinstance(names, np.ndarray):
            names = names.tolist()
        elif elements := read_numpy_array(names):
            names = elements
        if isinstance(names, list | tuple):
            return tuple(map(str, names))
        if not isinstance(names, dict) or not names:
            continue
        if all(isinstance(index, Integral) for index in names.values()):
            return tuple(str(name) for name, _ in sorted(names.items(), key=lambda item: item[1]))
        if all(isinstance(index, Integral) for index in names):
            return tuple(str(names[index]) for index in sorted(names))
    return ()


def _find_classes(stored: Any) -> tuple[str, ...]:
    """Return the class names beside the weights, or those of a pickled model."""
    if not isinstance(stored, Mapping):
        return ()
    for container in [stored, *filter(_is_module, stored.values())]:
        if names := find_class_names(container):
            return names
    return ()


def _is_module(stored: Any) -> bool:
    return isinstance(stored, Mapping) and "_modules" in stored and "_parameters" in stored


def _find_state_dicts(stored: Any, depth: int) -> dict[str, dict[str, Tensor]]:
    """Return the state dicts and pickled modules in `stored` by dotted path. The path of `stored` itself is empty."""
    if _is_module(stored):
        state = _flatten_module(stored)
        return {"": state} if state else {}
    if not isinstance(stored, Mapping):
        return {}
    items = {name: value for name, value in stored.items() if isinstance(name, str)}
    tensors = {name: value for name, value in items.items() if isinstance(value, Tensor)}
    states = {"": tensors} if any(tensor.is_floating_point() and tensor.ndim for tensor in tensors.values()) else {}
    if depth == 0:
        return states
    for name, value in items.items():
        if not _TRAINING_STATE.search(name):
            for path, state in _find_state_dicts(value, depth - 1).items():
                states[f"{name}.{path}" if path else name] = state
    return states


def _flatten_module(module: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return what `state_dict()` would, from the attributes of a pickled nn.Module."""
    skipped = module.get("_non_persistent_buffers_set", ())
    tensors = {**module["_parameters"], **module.get("_buffers", {})}
    state = {name: value for name, value in tensors.items() if isinstance(value, Tensor) and name not in skipped}
    for name, child in module["_modules"].items():
        if _is_module(child):
            state |= {f"{name}.{key}": tensor for key, tensor in _flatten_module(child).items()}
    return state


def _select_default_key(states: dict[str, dict[str, Tensor]], path: Path) -> str:
    """Return the path of the state dict that the saving library loads."""

    def find_paths(names: Iterable[str]) -> list[str]:
        return [key for name in names for key in states if key.partition(".")[0] == name]

    standard_paths = find_paths(_STANDARD_KEYS)
    if top_level_paths := [key for key in standard_paths if "." not in key]:
        standard_paths = top_level_paths[:1]
    # Some moving averages omit the buffers.
    tensor_count = len(states[standard_paths[0]]) if standard_paths else 0
    ema_paths = [key for key in find_paths(_EMA_KEYS) if len(states[key]) >= tensor_count][:1]
    keys = ema_paths or standard_paths or list(states)
    if len(keys) > 1:
        names = _format_names(keys)
        raise InputError(f"{path.name} holds several sets of weights ({names}). Name one in model.weights_key.")
    return keys[0]


def _get_state_dict(states: dict[str, dict[str, Tensor]], key: str) -> dict[str, Tensor]:
    """Return the tensors at `key`, which may end with a prefix of a state dict's keys. The result may be empty."""
    if key in states:
        return states[key]
    tensors = {}
    for path, state in states.items():
        for name, tensor in state.items():
            full_name = f"{path}.{name}" if path else name
            if full_name.startswith(f"{key}."):
                tensors[full_name.removeprefix(f"{key}.")] = tensor
    return tensors


def load_weights(model: nn.Module, state: dict[str, Tensor], head: str | None) -> tuple[str, ...]:
    """Load `state` into `model`, and return its ignored keys. The `head` takes as many outputs as the weights have.

    Missing, misshapen and non-finite weights are errors, and so are extra keys that imply another architecture.
    """
    state = {key.replace("_orig_mod.", ""): tensor for key, tensor in state.items()}
    prefix = _find_prefix(state, set(model.state_dict()))
    unprefixed_keys = [key for key in state if not key.startswith(prefix)]
    state = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    head_weight = state.get(f"{head}.weight")
    if head and head_weight is not None and head_weight.ndim > 1:
        resize_head(model, head, len(head_weight))
    destinations = _get_destination_tensors(model)
    matched_state = {key: tensor for key, tensor in state.items() if key in destinations}
    extra_state = {key: tensor for key, tensor in state.items() if key not in destinations}
    if mismatches := _describe_mismatches(model, destinations, matched_state, extra_state):
        raise InputError.from_problems(Problem(f"do not fit the model. {mismatch}") for mismatch in mismatches)
    model.load_state_dict(matched_state, strict=False)
    return *unprefixed_keys, *(prefix + key for key in extra_state)


def _get_destination_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's state dict, with the Parameter objects themselves, so that tied weights are identical."""
    parameters = model.state_dict(keep_vars=True)
    return {key: parameters.get(key, value) for key, value in model.state_dict().items() if isinstance(value, Tensor)}


def _describe_mismatches(
    model: nn.Module, destinations: dict[str, Tensor], matched_state: dict[str, Tensor], extra_state: dict[str, Tensor]
) -> list[str]:
    """Return one line for each kind of mismatch that prevents loading."""
    # Safetensors keeps one name for tied weights, and old checkpoints have no `num_batches_tracked`.
    matched_ids = {id(destinations[key]) for key in matched_state}
    missing_keys = [
        key
        for key, destination in destinations.items()
        if id(destination) not in matched_ids and not key.endswith("num_batches_tracked")
    ]
    structural_keys = [key for key, tensor in extra_state.items() if _implies_other_architecture(model, key, tensor)]
    shape_mismatches = []
    non_finite_keys = []
    for key, tensor in matched_state.items():
        destination = destinations[key]
        if tensor.shape != destination.shape:
            shape_mismatches.append(f"{key} {tuple(tensor.shape)} for {tuple(destination.shape)}")
        if _has_invalid_values(key, tensor, destination):
            non_finite_keys.append(key)

    lines = []
    if missing_keys:
        lines.append(_describe_keys("Missing", missing_keys))
        if extra_state:
            lines.append(_describe_keys("Extra", list(extra_state)))
    elif structural_keys:
        extra_line = _describe_keys("Extra", structural_keys)
        lines.append(f"{extra_line} The weights are for a deeper or different architecture.")
    if shape_mismatches:
        lines.append(_describe_keys("Of another shape", shape_mismatches))
    if non_finite_keys:
        lines.append(_describe_keys("Not finite", non_finite_keys))
    return lines


def _describe_keys(category: str, keys: list[str]) -> str:
    return f"{category} ({len(keys)}) {_format_names(keys)}."


def _find_prefix(keys: Iterable[str], expected_keys: set[str]) -> str:
    """Return the prefix under which most of the model's keys are, as added by DataParallel or Lightning."""
    counts: Counter[str] = Counter()
    for key in keys:
        starts = [0, *(match.end() for match in re.finditer(r"\.", key))]
        counts.update(key[:start] for start in starts if key[start:] in expected_keys)
    prefixes = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    wrapper_prefixes = [prefix for prefix in prefixes if _WRAPPER_NAMES.issuperset(prefix.split("."))]
    if not wrapper_prefixes and len(prefixes) > 1 and counts[prefixes[0]] == len(expected_keys):
        names = [prefix.removesuffix(".") for prefix in prefixes]
        raise InputError(
            f"hold the model several times, under the prefixes {_format_names(names)}. "
            f"Name one in model.weights_key, after the state dict's key if it has one: state_dict.{names[0]}"
        )
    return min(wrapper_prefixes or prefixes, key=len, default="")


def _implies_other_architecture(model: nn.Module, key: str, tensor: Tensor) -> bool:
    """Return whether an extra key is a weight within one of the model's modules, or of an additional layer."""
    *path, name = key.split(".")
    if not path or not tensor.is_floating_point() or not _LEARNED_TENSOR.search(name):
        return False
    children = dict(model.named_children())
    if path[0] in children:
        return not _TRAINING_MODULE.search(".".join(path[1:])) and not re.search("fake_quant|post_process", key)
    stems = {child.rstrip("0123456789") for child in children}
    return path[0].rstrip("0123456789") in stems or bool(_LAYER_NAME.fullmatch(path[0]))


def _has_invalid_values(key: str, tensor: Tensor, destination: Tensor) -> bool:
    """Return whether `tensor` has NaN, or infinity outside a buffer such as an attention mask."""
    if isinstance(destination, nn.Parameter) or "running_" in key:
        return not tensor.to(destination.dtype).isfinite().all()
    return bool(tensor.isnan().any())


def _format_names(names: Iterable[str], max_count: int = 8) -> str:
    names = list(names)
    text = ", ".join(names[:max_count])
    return f"{text}, ..." if len(names) > max_count else text
