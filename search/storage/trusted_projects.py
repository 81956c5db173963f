"""Records where a run's study and code are on this machine.

A run's directory may be untrusted, so it never decides which code runs. The user's cache does.
"""

import json
from pathlib import Path
from typing import Any

from layers.errors import InputError
from search.config.stored_objects import MODEL_BUILDER, compute_model_file_digest
from search.config.user_code import UserProject, compute_code_digest, is_code_reference
from search.storage.run_directory import RunDirectory
from search.storage.schemas import RunRecord, StoredModel
from search.system.atomic import write_json
from search.system.cache import compute_digest, get_cache_directory

_MAX_CACHE_ENTRIES = 1000


def register_project(identity: dict[str, Any], project: UserProject) -> None:
    write_json(_get_entry_path(identity), [str(project.directory), str(project.cwd)])


def find_project(identity: dict[str, Any]) -> UserProject | None:
    """Return the project that has run this study on this machine, whether or not its code has changed since."""
    path = _get_entry_path(identity)
    if not path.exists():
        return None
    directory, cwd = json.loads(path.read_bytes())
    return UserProject(Path(directory), Path(cwd))


def find_trusted_project(directory: RunDirectory) -> UserProject | None:
    """Return the run's project, or None if its code is unknown or has changed."""
    try:
        return load_trusted_project(directory.read_record(), directory.path)
    except InputError:
        return None


def load_trusted_project(record: RunRecord, run_path: Path) -> UserProject:
    """Return a project whose code is still that of the run."""
    study = record.study
    if not references_external_files(study.model) and not any(
        (study.task.loss, study.task.metric, study.task.postprocess)
    ):
        return UserProject()
    advice = f"`search run STUDY --out {run_path}` shows it where the code is."
    if study.model.name == MODEL_BUILDER:
        advice = f"`search.optimize` with the same arguments and out={str(run_path)!r} stores the model again."
    project = find_project(record.identity)
    if not project:
        raise InputError(
            f"{run_path} needs its study's own code or files, and has not been run on this machine. {advice}"
        )
    for name, expected_digest in study.files.items():
        if name == study.model.weights:
            continue
        path = project.resolve_path(name)
        get_digest = compute_model_file_digest if name in study.model.files else compute_code_digest
        if not path.is_file() or get_digest(path) != expected_digest:
            raise InputError(f"{path} has changed or moved since {run_path} was made. If it has moved, {advice}")
    return project


def load_model_project(run: RunDirectory) -> UserProject:
    """Return a project that can build the run's model, which needs neither its loss nor its metric."""
    record = run.read_record()
    return load_trusted_project(record, run.path) if references_external_files(record.study.model) else UserProject()


def references_external_files(model: StoredModel) -> bool:
    """Return whether building the model may run or read a file. Any string can be a path, as in timm's arguments."""
    if is_code_reference(model.name) or model.files:
        return True
    return model.name.startswith("timm/") and _contains_string(model.arguments)


def _contains_string(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_string, value.values()))
    if isinstance(value, list):
        return any(map(_contains_string, value))
    return isinstance(value, str)


def _get_entry_path(identity: dict[str, Any]) -> Path:
    return get_cache_directory("origins", compute_digest(identity), _MAX_CACHE_ENTRIES) / "origin.json"
