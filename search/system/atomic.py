"""Writes files and directories so that a reader sees them complete or not at all."""

import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from layers.errors import InputError

_PARTIAL_PREFIX = ".partial-"
_MAX_NAME_LENGTH = 64


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{_PARTIAL_PREFIX}{path.name[:_MAX_NAME_LENGTH]}."
    with TemporaryDirectory(prefix=prefix, dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        yield temporary_path
        # The contents must reach the disk before the name does, in case of a power failure.
        for file in filter(Path.is_file, (temporary_path, *temporary_path.rglob("*"))):
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        temporary_path.replace(path)


def check_directory_is_new(directory: Path, operation: str) -> None:
    """Raise InputError, which names `operation`, unless `directory` is absent or empty."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists, and {operation} overwrites nothing. Choose a new directory.")


def remove_partial_files(directory: Path, name: str = "") -> None:
    """Remove the temporary directories that a killed process left in `directory`, or only those for `name`."""
    for partial_directory in list_partial_directories(directory, name):
        shutil.rmtree(partial_directory, ignore_errors=True)


def list_partial_directories(directory: Path, name: str = "") -> list[Path]:
    """Return the temporary directories of `atomic_write` in `directory`, or only those for `name`."""
    name_pattern = glob.escape(name[:_MAX_NAME_LENGTH]) or "*"
    random_suffix_pattern = "[a-z0-9_]" * 8
    pattern = f"{_PARTIAL_PREFIX}{name_pattern}.{random_suffix_pattern}"
    return [path for path in directory.glob(pattern) if path.is_dir()]


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write_text(json.dumps(content, indent=1) + "\n")
