"""A student on disk: its plan as JSON, and its weights as safetensors."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from layers.errors import InputError
from layers.families import tie_family_weights
from layers.ir.export_directory import get_export_file
from layers.modules.normalization import normalize_model
from layers.modules.state import copy_model
from spaces.analysis.head import count_outputs, resize_head
from spaces.definition.plan import PLAN_FILE, Plan, read_plan
from spaces.transforms.replacement import build_student

WEIGHTS_FILE = "model.safetensors"


def save_student(
    directory: Path, plan: Plan, student: nn.Module, shape: tuple[int, ...], head: str | None = None
) -> None:
    """Write the plan and the weights.

    `shape` is that of one input, and is stored because finding the channel groups again runs the model. The size of
    `head` is stored because it may differ from the architecture's.
    """
    (directory / PLAN_FILE).write_text(json.dumps(plan.as_dict(), indent=1) + "\n")
    state = normalize_model(student, shape).state_dict()
    # Copies, because safetensors rejects tied and channels-last tensors.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    metadata = {"input": json.dumps(list(shape)), "normalized": "true"}
    if head:
        metadata["head"] = json.dumps([head, count_outputs(student, shape)])
    (directory / WEIGHTS_FILE).write_bytes(save(tensors, metadata))


def read_head_name(directory: Path) -> str | None:
    with safe_open(directory / WEIGHTS_FILE, "pt") as file:
        metadata = file.metadata()
    if "head" not in metadata:
        return None
    return json.loads(metadata["head"])[0]


def load_student(directory: Path, model: nn.Module) -> nn.Module:
    """Return the stored student, normalised. `model` is its architecture, and is not changed.

    Weights that are stored without the key `normalized` belong to the architecture as its code builds it.
    """
    plan_file = get_export_file(directory, PLAN_FILE)
    weights_file = get_export_file(directory, WEIGHTS_FILE)
    try:
        with safe_open(weights_file, "pt") as file:
            metadata = {key: json.loads(text) for key, text in file.metadata().items()}
        shape = tuple(metadata["input"])
        if metadata.get("normalized"):
            model = normalize_model(model, shape)
        if "head" in metadata:
            model = copy_model(model)
            resize_head(model, *metadata["head"])
        student = build_student(model, read_plan(plan_file), shape)
        tie_family_weights(student)
        student.load_state_dict(load_file(weights_file))
    # The file's metadata is unvalidated, and the model is the user's, so a mismatch can raise any of these.
    except (RuntimeError, LookupError, TypeError, AttributeError, json.JSONDecodeError, SafetensorError) as error:
        raise InputError(f"{weights_file} does not fit this model: {error}") from None
    return student if metadata.get("normalized") else normalize_model(student, shape)
