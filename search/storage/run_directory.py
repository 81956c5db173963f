"""A run's directory. It holds no pickle, and no file is visible before it is complete."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from layers.errors import InputError, StorageError
from search.storage.schemas import BaselineConfig, RunRecord, translate_read_errors
from search.system.atomic import list_partial_directories, remove_partial_files, write_json

if TYPE_CHECKING:
    from search.config.study import StudyConfig

RUN_FORMAT = 3
_READABLE_FORMATS = (1, 2, 3)  # each format only adds keys, whose defaults describe the earlier formats

BASELINE_TRIAL = 0
"""The original model's trial number."""

RUN_FILE = "run.json"
BASELINE_FILE = "inputs.json"
ORIGINAL_ONNX_FILE = "original.onnx"
ONNX_FILE = "model.onnx"
GATE_MAPS_FILE = "gates.png"
TRAINING_RESULT_FILE = "trained.json"

SOURCE_DIRECTORY = "source"  # beside the original: a copy of the export that `train.source` names
_LOCK_FILE = ".lock"


def get_default_run_path(study_path: Path) -> Path:
    return Path("runs", study_path.stem)


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / RUN_FILE

    @property
    def database(self) -> Path:
        return self.path / "study.db"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def log_file(self) -> Path:
        return self.path / "search.log"

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def original(self) -> Path:
        return self.get_trial_path(BASELINE_TRIAL)

    def get_trial_path(self, number: int) -> Path:
        return self.path / "trials" / f"{number:d}"

    def read_baseline_config(self) -> BaselineConfig:
        path = self.data / BASELINE_FILE
        with translate_read_errors(path):
            return BaselineConfig.model_validate(json.loads(path.read_bytes()))

    def read_record(self) -> RunRecord:
        """Return the validated contents of run.json."""
        if not self.record_file.is_file():
            raise StorageError(
                f"{self.path} is not a run: it has no run.json. `search run STUDY` makes one under runs/."
            )
        _check_links(self.path)
        with translate_read_errors(self.record_file):
            content = json.loads(self.record_file.read_bytes())
            if content["format"] not in _READABLE_FORMATS:
                raise StorageError(
                    f"{self.path} has format {content['format']!r}, and this ConvSearch reads up to {RUN_FORMAT}. "
                    "Upgrade it."
                )
            record = RunRecord.model_validate(content)
            record.study  # noqa: B018  (validates it)
        return record

    def read_config(self) -> "StudyConfig":
        """Return the settings that the run was made with. Those outside its identity have their defaults."""
        from search.config.study import StudyConfig

        return StudyConfig.from_identity(self.read_record().identity)

    @contextmanager
    def acquire_lock(self, identity: dict[str, Any], **options: Any) -> Iterator[None]:
        """Create or reopen the run, and hold its lock. `options` replace the other keys of `RunRecord`."""
        self._check_ownership()  # before locking, which may truncate another program's .lock
        self.path.mkdir(parents=True, exist_ok=True)
        _check_links(self.path)
        try:
            lock = FileLock(self.path / _LOCK_FILE, timeout=0).acquire()
        except Timeout:
            raise StorageError(f"Another search is running in {self.path}. Wait for it, or use --out.") from None
        with lock:
            content = {}
            if self.record_file.exists() or self.original.exists():
                record = self.read_record()
                self._check_resumable(record, identity)
                content = record.model_dump()
            for directory in (self.path, self.data, self.original.parent, self.original):
                remove_partial_files(directory)
            write_json(self.record_file, content | options | {"format": RUN_FORMAT, "study": identity})
            yield

    def _check_resumable(self, record: RunRecord, identity: dict[str, Any]) -> None:
        from search.storage.run_identity import find_change  # imports the study's schema, which readers do not need

        if not self.original.exists():
            if self.database.exists():
                raise StorageError(f"{self.original} is missing, so this run cannot go on. Start a new one with --out.")
            return  # nothing has been made from the settings yet, so they may change
        if change := find_change(record.identity, identity):
            raise InputError(
                f"{self.path} is a run of another study: {change}. Trials of the two cannot be compared.\n"
                "Undo the change to resume it, or start a new run with --out."
            )

    def _check_ownership(self) -> None:
        """Raise unless the directory is absent, a run, or holds only what `acquire_lock` writes before run.json."""
        if not self.path.exists():
            return
        if self.path.is_dir():
            foreign_paths = set(self.path.iterdir()) - set(list_partial_directories(self.path, RUN_FILE))
            lock_path = self.path / _LOCK_FILE
            if lock_path.is_file() and lock_path.stat().st_size == 0:
                foreign_paths.discard(lock_path)
            if not foreign_paths:
                return
            if self.record_file.exists():
                self.read_record()
                return
        raise InputError(f"{self.path} holds something that is not a run. Choose another directory with --out.")


def _check_links(directory: Path) -> None:
    """Raise if an entry leads out of `directory`. A run may be untrusted, and exporting it copies files."""
    root = directory.resolve()
    pending = [str(directory)]
    while pending:
        # A running search removes files.
        with suppress(FileNotFoundError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif not entry.is_file(follow_symlinks=False) and not _is_link_within(entry, root):
                    raise StorageError(f"{entry.path} leads out of its run. Replace it with the file or directory.")


def _is_link_within(entry: os.DirEntry[str], root: Path) -> bool:
    return entry.is_symlink() and Path(os.path.realpath(entry)).is_relative_to(root)
