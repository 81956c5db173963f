"""Opens the data set that a study names, or data sets that are in memory."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from layers.errors import InputError
from search.config.study import DataSection
from search.config.user_code import UserProject, is_code_reference
from search.data.directory_formats import read_directory
from search.data.label_table import read_label_table
from search.data.npz import SAMPLE_FILE, SAMPLE_NAME, read_npz
from search.data.parallel import ProgressCallback
from search.data.source import DatasetSource, drop_all_targets
from search.data.torch_datasets import build_user_datasets, create_dataset_source, load_torchvision_datasets

_TABLE_SUFFIXES = (".csv", ".tsv")


def open_source(
    data: DataSection, project: UserProject, *, has_custom_loss: bool = False, report: ProgressCallback | None = None
) -> DatasetSource:
    """Return the source that `data.name` names. `has_custom_loss` says whether the study has a `task.loss`."""
    path = SAMPLE_FILE if data.name == SAMPLE_NAME else project.resolve_path(data.name)
    if is_code_reference(data.name):
        datasets = build_user_datasets(project, data.name, data.arguments)
    elif data.name.startswith("torchvision/") and not path.exists():
        datasets = load_torchvision_datasets(project, data.name.partition("/")[2], data.arguments)
    else:
        return _apply_target_keys(_read_path(path, data, project, report), data)
    return open_datasets(datasets, data, project, has_custom_loss=has_custom_loss, report=report)


def open_datasets(
    datasets: Mapping[str, Any],
    data: DataSection,
    project: UserProject,
    *,
    has_custom_loss: bool = False,
    report: ProgressCallback | None = None,
) -> DatasetSource:
    """Return the source for data sets, DataLoaders, iterables or arrays by split name. A value of None is no split.

    `data.name` and `data.arguments` are not used. The source has no fingerprint, so it is not cached.
    """
    _reject_annotation_paths(data)
    return _apply_target_keys(create_dataset_source(datasets, data, project, has_custom_loss, report), data)


def _read_path(path: Path, data: DataSection, project: UserProject, report: ProgressCallback | None) -> DatasetSource:
    if data.arguments:
        raise InputError("takes no arguments. They are for my_data.py:build and torchvision's data sets.")
    if path.is_dir():
        return read_directory(path, data, project, report)
    if path.is_file() and path.suffix.lower() == ".npz":
        _reject_annotation_paths(data)
        return read_npz(path)
    if path.is_file() and path.suffix.lower() in _TABLE_SUFFIXES:
        _reject_annotation_paths(data)
        return read_label_table(path.parent, path, data)
    kinds = f"a directory of images, a .csv or .npz file, my_data.py:build, torchvision/NAME or {SAMPLE_NAME}"
    message = f"must be {kinds}, got {data.name}."
    if not path.exists():
        message += f" There is no {path}."
    raise InputError(message)


def _reject_annotation_paths(data: DataSection) -> None:
    if data.annotation_keys:
        raise InputError(f"must be a directory of images, since data.{data.annotation_keys[0]} is given.")


def _apply_target_keys(source: DatasetSource, data: DataSection) -> DatasetSource:
    if data.labels == "none":
        return drop_all_targets(source)
    if source.target_kind != "masks" and (data.mask_values or data.ignore_index):
        key = "data.ignore_index" if data.ignore_index else "a mapping in data.classes"
        raise InputError(f"has no masks, which {key} needs. Name their directory as data.masks.")
    return replace(source, withholds_train_targets=data.labels is False)
