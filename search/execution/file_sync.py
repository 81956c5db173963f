"""Copies a run's files to nodes that share no file system with it, and trained models back."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from search.config.user_code import UserProject
from search.storage.run_directory import RUN_FILE, RunDirectory
from search.storage.trusted_projects import find_project
from search.system.atomic import atomic_write
from search.training.teacher_cache import TEACHER_OUTPUTS_FILE

# A file's name is its path under one of three roots: `run`, `fits` and `code`.
TRAINING_FILES = ("run/data/train-*", "fits/*.safetensors")
TIMING_FILES = ("run/data/test-*",)
_COMMON_FILES = (f"run/{RUN_FILE}", "run/data/*.json", "run/data/validation-*", "code/*", "run/trials/0/**/*")
_LOCK_FILE = ".lock"
_NODE_LOCAL_FILES = (TEACHER_OUTPUTS_FILE, _LOCK_FILE)  # each node computes the teacher's outputs itself
_CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class RunPaths:
    """The locations of a trial's inputs on one node."""

    directory: RunDirectory
    project: UserProject
    fits: Path | None = None


class FileService(Protocol):
    def list_files(self, patterns: Sequence[str]) -> dict[str, int]:
        """Return the size in bytes of each file that matches a pattern, by name."""

    def read_chunk(self, name: str, offset: int) -> bytes:
        """Return up to _CHUNK_BYTES of a file that has been listed."""

    def write_trial(self, number: int, files: dict[str, bytes]) -> None:
        """Create a trial's directory, atomically."""


class FileServer:
    """The FileService of one run. It serves no other file of its host."""

    def __init__(self, paths: RunPaths) -> None:
        self._paths = paths
        self._code_files = _list_code_files(paths)
        self._listed_files: dict[str, Path] = {}

    def list_files(self, patterns: Sequence[str]) -> dict[str, int]:
        sizes = {}
        for pattern in patterns:
            for name, path in self._match_pattern(pattern).items():
                if path.is_file() and path.name not in _NODE_LOCAL_FILES:
                    self._listed_files[name] = path
                    sizes[name] = path.stat().st_size
        return sizes

    def read_chunk(self, name: str, offset: int) -> bytes:
        with self._listed_files[name].open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)

    def write_trial(self, number: int, files: dict[str, bytes]) -> None:
        with atomic_write(self._paths.directory.get_trial_path(int(number))) as partial_directory:
            partial_directory.mkdir()
            for name, content in files.items():
                (partial_directory / Path(name).name).write_bytes(content)

    def _match_pattern(self, pattern: str) -> dict[str, Path]:
        root_name, _, relative_pattern = pattern.partition("/")
        root = {"run": self._paths.directory.path, "fits": self._paths.fits}.get(root_name)
        if root:
            return {f"{root_name}/{path.relative_to(root).as_posix()}": path for path in root.glob(relative_pattern)}
        return {name: path for name, path in self._code_files.items() if fnmatchcase(name, pattern)}


def _list_code_files(paths: RunPaths) -> dict[str, Path]:
    """Return the user's files that a trial needs, by name."""
    record = paths.directory.read_record()
    if not find_project(record.identity):  # only a run that this user has made may name files to send
        return {}
    files = [paths.project.resolve_path(name) for name in record.study.files if name != record.study.model.weights]
    return {f"code/{path.relative_to(path.anchor).as_posix()}": path for path in files}


class FileSyncClient:
    """Keeps a partial copy of a run under `root`."""

    def __init__(self, root: Path, source_paths: RunPaths, server: FileService) -> None:
        self._root = root
        self._server = server
        project = replace(source_paths.project, mirror=root / "code")
        self.paths = RunPaths(RunDirectory(root / "run"), project, root / "fits")
        for directory in (root / "fits", project.resolve_path(str(project.cwd))):
            directory.mkdir(parents=True, exist_ok=True)

    def download_files(self, patterns: Iterable[str] = (), trials: Iterable[int] = ()) -> None:
        """Download the missing files among the common ones, those of `patterns` and those of `trials`."""
        all_patterns = [*_COMMON_FILES, *patterns, *(f"run/trials/{number}/*" for number in trials)]
        with FileLock(self._root / _LOCK_FILE):  # one worker downloads for its whole node
            for name, size_bytes in self._server.list_files(all_patterns).items():
                if not (self._root / name).exists():
                    self._download_file(name, size_bytes)

    def upload_trial(self, number: int) -> None:
        """Move a trial's directory to the server."""
        directory = self.paths.directory.get_trial_path(number)
        self._server.write_trial(number, {path.name: path.read_bytes() for path in directory.iterdir()})
        shutil.rmtree(directory)

    def _download_file(self, name: str, size_bytes: int) -> None:
        with atomic_write(self._root / name) as partial_path, partial_path.open("wb") as file:
            for offset in range(0, size_bytes, _CHUNK_BYTES):
                file.write(self._server.read_chunk(name, offset))
