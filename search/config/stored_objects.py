"""Turns a module and functions in memory into a project, which workers and later commands load like a user's files.

The project is in the user's cache, and never in the run, whose directory may come from someone else.
"""

import hashlib
import inspect
import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from layers.errors import InputError
from search.system.atomic import atomic_write
from search.system.cache import compute_digest, compute_file_digest, get_cache_directory

if TYPE_CHECKING:
    from torch import nn

CODE_FILE = "in_memory.py"
OBJECTS_FILE = "in_memory.objects"  # a line with the fingerprint, and a pickle
MODEL_BUILDER = f"{CODE_FILE}:build_model"

_MAX_PROJECT_COUNT = 16
_CODE = f"""\
import importlib

# An import statement would prefer a search.py of the user's.
globals().update(importlib.import_module("{__name__}").load_objects(__file__))
"""

Functions = Mapping[str, Callable[..., Any]]

# Unpickling a notebook's class in its own process would replace its methods with copies.
_local_objects: dict[Path, tuple["nn.Module", Functions]] = {}


def store_objects(model: "nn.Module", functions: Functions, run_path: Path) -> Path:
    """Return the directory of a project whose CODE_FILE defines `build_model` and each of `functions`."""
    from layers.modules.state import copy_model

    try:
        model = copy_model(model).cpu()
        content = _pickle_objects((model, functions))
    except Exception as error:  # an object's own methods may raise anything
        raise InputError(f"the model, the loss and the metric must be picklable, for the workers: {error}") from None
    fingerprint = _compute_fingerprint(model, functions)
    directory = get_cache_directory("models", compute_digest(fingerprint, str(run_path.resolve())), _MAX_PROJECT_COUNT)
    for name, data in ((OBJECTS_FILE, f"{fingerprint}\n".encode() + content), (CODE_FILE, _CODE.encode())):
        with atomic_write(directory / name) as path:
            path.write_bytes(data)
    _local_objects.clear()
    _local_objects[directory] = model, functions
    return directory


def load_objects(code_path: str) -> dict[str, Callable[..., Any]]:
    """Return the globals of a project's CODE_FILE."""
    from layers.modules.state import copy_model

    directory = Path(code_path).parent
    if directory in _local_objects:
        model, functions = _local_objects[directory]
    else:
        with (directory / OBJECTS_FILE).open("rb") as file:
            file.readline()
            model, functions = pickle.load(file)
    return {**functions, "build_model": lambda: copy_model(model)}


def compute_model_file_digest(path: Path) -> str:
    """Return the digest of one of `model.files`. Equal objects have different pickles, so theirs is the fingerprint."""
    if path.name != OBJECTS_FILE:
        return compute_file_digest(path)
    with path.open("rb") as file:
        return file.readline().decode().strip()


def _pickle_objects(objects: Any) -> bytes:
    """Pickle the user's own modules by value, since another process may not be able to import them."""
    import cloudpickle

    modules = [module for module in list(sys.modules.values()) if _is_user_module(module)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(objects))
    finally:
        for module in set(modules):
            cloudpickle.unregister_pickle_by_value(module)


def _is_user_module(module: Any) -> bool:
    if type(module) is not ModuleType or sys.modules.get(module.__name__) is not module:
        return False
    path = Path(vars(module).get("__file__") or "")
    if path.suffix != ".py" or module.__name__.partition(".")[0] in ("layers", "spaces", "search"):
        return False
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not is_installed and not path.is_relative_to(sysconfig.get_path("stdlib"))


def _compute_fingerprint(model: "nn.Module", functions: Functions) -> str:
    """Return a digest of the weights, the structure and the code, which is the same in every process."""
    import torch

    digest = hashlib.sha256()
    modules = [model, *(function for function in functions.values() if isinstance(function, torch.nn.Module))]
    for module in modules:
        for name, tensor in module.state_dict().items():
            if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
                digest.update(name.encode())
                digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    parts = [_describe_callable(part) for module in modules for part in module.modules()]
    return compute_digest(digest.hexdigest(), parts, {key: _describe_callable(part) for key, part in functions.items()})


def _describe_callable(function: Any) -> list[Any]:
    """Return the user's bytecode of a function or a module's `forward`, and the plain values that it can read."""
    values = {key: value for key, value in getattr(function, "__dict__", {}).items() if key != "training"}
    description: list[Any] = [type(function).__name__, getattr(function, "__name__", "")]
    function = getattr(type(function), "forward", function)
    module = inspect.getmodule(function)
    if inspect.isfunction(function) and (not module or module.__name__ == "__main__" or _is_user_module(module)):
        variables = inspect.getclosurevars(function)
        values |= {**variables.globals, **variables.nonlocals}
        description.append(_describe_code(function.__code__))
    plain_values = {key: value for key, value in values.items() if isinstance(value, int | float | str)}
    return [*description, {key: value for key, value in plain_values.items() if not key.startswith("_")}]


def _describe_code(code: CodeType) -> list[Any]:
    constants = [constant for constant in code.co_consts if not isinstance(constant, frozenset)]  # which have no order
    parts = [_describe_code(constant) if isinstance(constant, CodeType) else repr(constant) for constant in constants]
    return [code.co_code.hex(), code.co_names, parts]
