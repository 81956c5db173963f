"""Imports the user's files into a private package, in which their `layers`, `spaces` or `search` shadow ours."""

import builtins
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

PRIVATE_PREFIX = "_convsearch_project_"
_CONVSEARCH_PACKAGES = ("layers", "spaces", "search")
_PACKAGES_ROOT = Path(__file__).resolve().parents[2]  # the directory that holds those packages


class ProjectFinder:
    """A `sys.meta_path` finder for the modules of private packages."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(PRIVATE_PREFIX):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _ProjectLoader(name, spec.loader.path)
        return spec


class _ProjectLoader(SourceFileLoader):
    """Executes a module with an `__import__` that looks in the module's private package first."""

    def exec_module(self, module: ModuleType) -> None:
        package = self.name.partition(".")[0]

        def import_module(
            name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            top_level_name = name.partition(".")[0]
            if level or not _is_project_module(package, top_level_name):
                return builtins.__import__(name, scope, None, fromlist, level)
            imported = builtins.__import__(f"{package}.{name}", scope, None, fromlist)
            return imported if fromlist else sys.modules[f"{package}.{top_level_name}"]

        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_module}
        # No bytecode cache: it would miss an edit within the same second, and write to the user's directory.
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


def _is_project_module(package: str, name: str) -> bool:
    """Return whether the top-level `name` resolves to a module of the private `package`."""
    if f"{package}.{name}" in sys.modules:
        return True
    if name in sys.stdlib_module_names:
        return False
    spec = find_spec(f"{package}.{name}")
    if spec is None:
        return False
    if name in _CONVSEARCH_PACKAGES:
        if not spec.origin:
            return _has_python_files(spec)
        # In a checkout of ConvSearch, the project's directory holds our package itself.
        return Path(spec.origin).resolve() != _PACKAGES_ROOT / name / "__init__.py"
    if spec.origin:
        return True
    # As in Python itself, an installed package takes precedence over a directory without __init__.py.
    return name not in sys.modules and not getattr(find_spec(name), "origin", None)


def _has_python_files(spec: ModuleSpec) -> bool:
    return any(any(Path(directory).glob("*.py")) for directory in spec.submodule_search_locations or ())
