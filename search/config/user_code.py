"""Loads and calls the user's Python files.

A project may have a layers.py, a spaces.py or a search.py, which collide with our package names. Its files are
therefore imported into a private package, and their import statements look in that package first.
"""

import ast
import importlib
import os
import re
import secrets
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from layers.errors import InputError
from layers.options import suggest_match
from search.config.import_hook import PRIVATE_PREFIX, ProjectFinder
from search.system.cache import compute_digest
from search.system.process_state import preserve_torch_flags


def is_code_reference(name: str) -> bool:
    """Return whether `name` has the form FILE.py or FILE.py:NAME."""
    return bool(re.search(r"\.py(:\w*)?$", name))


def compute_code_digest(file: Path) -> str:
    """Return a digest of a Python file that ignores comments and formatting."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:  # before Python 3.11.4, a null byte is a ValueError
        raise InputError(str(error), location=str(file)) from None
    return compute_digest(ast.unparse(tree))


def find_user_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return the file name and line of the last of `frames` that is in the user's code, or "" if none is."""
    location = ""
    for frame, line_number in frames:
        if frame.f_globals.get("__name__", "").startswith(PRIVATE_PREFIX):
            location = f"{Path(frame.f_code.co_filename).name}, line {line_number}"
    return location


@dataclass(frozen=True)
class UserProject:
    """The directories against which a study's paths and imports are resolved."""

    directory: Path = field(default_factory=Path.cwd)  # of the study file
    cwd: Path = field(default_factory=Path.cwd)
    home: Path = field(default_factory=Path.home)
    mirror: Path | None = None  # on another node, the root under which the files have their absolute paths
    # Names the private package, so that a new project imports its files again, as a notebook needs after an edit.
    token: str = field(default_factory=lambda: secrets.token_hex(4))

    def resolve_path(self, name: str) -> Path:
        """Return the path on this node of `name`, which is absolute, under `~` or relative to the study."""
        path = Path(name)
        if path.parts[:1] == ("~",):
            return self._to_local_path(self.home.joinpath(*path.parts[1:]))
        return self._to_local_path(self.directory / path)

    def load(self, name: str) -> Callable[..., Any]:
        """Return the function that a reference such as `my_model.py:build` names."""
        match = re.fullmatch(r"(.+\.py):(\w+)", name)
        if not match:
            raise InputError(f"must name a Python file and a function in it, such as my_code.py:build, got {name}.")
        file_name, function_name = match.groups()
        module = self._import_file(self.resolve_path(file_name))
        function = getattr(module, function_name, None)
        if not callable(function):
            suggestion = suggest_match(function_name, _list_defined_names(module))
            raise InputError(f"{file_name} has no function named {function_name}. {suggestion}")
        return function

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call the user's `function`, and undo its changes to torch's global flags."""
        with (
            preserve_torch_flags(),
            self.enter_user_context(),
            redirect_stdout(sys.stderr),
        ):  # standard output is for results
            return function(*arguments, **keywords)

    @contextmanager
    def enter_user_context(self) -> Iterator[None]:
        """Run the block in the user's working directory, and raise its exceptions as InputError."""
        try:
            with chdir(self._to_local_path(self.cwd)):
                yield
        except (Exception, SystemExit) as error:
            raise InputError(_describe_user_error(error)) from error

    def compute_import_digests(self) -> dict[str, str]:
        """Return the digest of each project file that has been imported, by its path relative to the study."""
        files = set()
        for name, module in list(sys.modules.items()):
            if name.startswith(PRIVATE_PREFIX + self.token):
                files.add(getattr(module, "__file__", None) or "")
        digests = {}
        for file in sorted(files):
            if file.endswith(".py"):
                relative_path = Path(os.path.relpath(file, self.directory)).as_posix()
                digests[relative_path] = compute_code_digest(Path(file))
        return digests

    def _import_file(self, file: Path) -> ModuleType:
        if not file.is_file():
            raise InputError(f"there is no file {file}. Paths are relative to the study.")
        directories = (file.parent, self._to_local_path(self.directory), self._to_local_path(self.cwd))
        search_path = list(dict.fromkeys(map(str, directories)))
        package = f"{PRIVATE_PREFIX}{self.token}_{compute_digest(search_path)[:6]}"
        if package not in sys.modules:
            spec = ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = search_path
            sys.modules[package] = module_from_spec(spec)
            importlib.invalidate_caches()
        if ProjectFinder not in sys.meta_path:
            sys.meta_path.insert(0, ProjectFinder)
        return self.call(importlib.import_module, f"{package}.{file.stem}")

    def _to_local_path(self, path: Path) -> Path:
        path = Path(os.path.normpath(path))
        return self.mirror / path.relative_to(path.anchor) if self.mirror else path


def _list_defined_names(module: ModuleType) -> list[str]:
    """Return the names of the functions and classes that `module` defines, without those that it imports."""
    return [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]


def _describe_user_error(error: BaseException) -> str:
    """Return the exception's type and first line, after the innermost line of the user's code in its traceback."""
    first_line = str(error).strip().partition("\n")[0]
    cause = re.sub(rf"{PRIVATE_PREFIX}\w+\.", "", first_line)
    if isinstance(error, SystemExit):
        cause += '. Keep a script\'s top-level code under `if __name__ == "__main__":`'
    description = f"{type(error).__name__} ({cause.rstrip('.')})."
    location = find_user_line(traceback.walk_tb(error.__traceback__))
    return f"{location}, raised {description}" if location else description
