"""Builds the study of `search.optimize`, from objects in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from layers.errors import InputError
from search.config.loader import Study, read_study
from search.config.model_factory import MODULE_REQUIREMENT
from search.config.stored_objects import CODE_FILE, MODEL_BUILDER, OBJECTS_FILE, store_objects
from search.config.user_code import UserProject

_DATA_NAME = "in-memory"


def create_study(
    model: Any,
    datasets: Mapping[str, Any],
    task: Mapping[str, Any],
    space: Any,
    overrides: Sequence[str],
    run_path: Path,
) -> Study:
    """`task` holds the keys of the study's section, with functions in place of references. None is no value."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"must be a torch module, got a {type(model).__name__}. {MODULE_REQUIREMENT}", key="model")
    section = {key: value for key, value in task.items() if value is not None}
    functions: dict[str, Callable[..., Any]] = {}
    for key in ("loss", "metric", "postprocess"):
        if key in section:
            if not callable(section[key]):
                raise InputError(f"must be a function, got {section[key]!r:.60}.", key=key)
            name = getattr(section[key], "__name__", "") if key == "metric" else ""  # reports show a metric's name
            name = name if name.isidentifier() and name not in ("loss", "postprocess", "build_model") else key
            functions[name] = section[key]
            section[key] = f"{CODE_FILE}:{name}"
    document = {"model": {"name": MODEL_BUILDER, "files": [OBJECTS_FILE]}, "data": _DATA_NAME, "task": section}
    study = read_study(document | {"space": space}, overrides)
    project = UserProject(store_objects(model, functions, run_path))
    return replace(study, path=Path("search.optimize"), project=project, datasets=datasets)
