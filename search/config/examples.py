"""The example studies that ship with the package."""

from importlib.resources import files
from pathlib import Path

from layers.errors import InputError
from layers.options import suggest_match


def write_example(name: str, directory: Path) -> Path:
    """Copy an example study, and its Python file if it has one, into `directory`. Return the study's path."""
    resources = {resource.name: resource for resource in files("search.studies").iterdir()}
    examples = sorted(file_name.removesuffix(".yaml") for file_name in resources if file_name.endswith(".yaml"))
    name = name.removesuffix(".yaml")
    if name not in examples:
        raise InputError(f"There is no example named {name}. {suggest_match(name, examples)}")
    paths = [directory / file_name for file_name in (f"{name}.yaml", f"{name}.py") if file_name in resources]
    for path in paths:
        if path.exists():
            raise InputError(f"{path} already exists. Move it, or run this in another directory.")
    for path in paths:
        path.write_bytes(resources[path.name].read_bytes())
    return directory / f"{name}.yaml"
