"""Reads torch data sets: torchvision's, and those that a user builds."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.error_context import error_location
from layers.errors import InputError
from layers.options import suggest_match
from search.config.study import DataSection
from search.config.user_code import UserProject
from search.data.dataset_items import parse_item
from search.data.dataset_targets import (
    create_box_source,
    create_mask_source,
    create_multi_label_source,
    infer_target_kind,
    is_class_label,
)
from search.data.image_directory import normalize_class_name
from search.data.loaders import CollatedDataset, create_indexed_dataset, is_array_pair
from search.data.parallel import ProgressCallback, map_chunks
from search.data.source import (
    SPLITS,
    DatasetSource,
    SourceSplit,
    drop_all_targets,
    parse_split_name,
    resolve_class_names,
)
from search.data.targets import is_numeric
from search.system.cache import lease_download_directory
from search.system.seeding import seed_generators

logger = logging.getLogger(__name__)

_VERIFIED_LABEL_COUNT = 16
_INSPECTED_ITEM_COUNT = 32
_TORCHVISION_SPLITS = ("train", "trainval", "val", "valid", "test")


def build_user_datasets(project: UserProject, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Call the function `name`, which returns one data set, a tuple in the order of SPLITS, or a dict by split."""
    with seed_generators(0):
        result = project.call(project.load(name), **arguments)
    if isinstance(result, dict):
        return result
    has_labels_array = is_array_pair(result) and np.ndim(result[1]) < 3  # and not one of validation images
    if isinstance(result, tuple | list) and len(result) in (2, 3) and not has_labels_array:
        return dict(zip(SPLITS, result, strict=False))
    return {"train": result}


def load_torchvision_datasets(project: UserProject, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    from torchvision import datasets

    classes = {key: value for key, value in vars(datasets).items() if inspect.isclass(value)}
    parameters = {key: inspect.signature(dataset_class).parameters for key, dataset_class in classes.items()}
    parameters |= dict.fromkeys(("EMNIST", "QMNIST"), parameters["MNIST"])  # they take these through **kwargs
    supported_names = [key for key in classes if "download" in parameters[key] or key == "ImageNet"]
    if name not in supported_names:
        suggestion = suggest_match(name, supported_names)
        raise InputError(f"must be a data set that torchvision can fetch, got {name}. {suggestion}")
    root = project.resolve_path(str(arguments["root"])) if "root" in arguments else lease_download_directory()
    keywords = arguments | {"root": str(root)}
    if "download" in parameters[name]:
        keywords.setdefault("download", True)
    return dict(project.call(_build_torchvision_splits, classes[name], parameters[name], keywords))


def _build_torchvision_splits(
    dataset_class: type, parameters: Mapping[str, inspect.Parameter], keywords: dict[str, Any]
) -> dict[str, Any]:
    if "train" in parameters:
        return {split: dataset_class(**keywords | {"train": split == "train"}) for split in ("train", "test")}
    datasets: dict[str, Any] = {}
    if "split" in parameters:
        for split in _TORCHVISION_SPLITS:
            with suppress(ValueError):  # the data set has no such split
                datasets.setdefault(parse_split_name(split) or "train", dataset_class(**keywords | {"split": split}))
    return datasets or {"train": dataset_class(**keywords)}


def create_dataset_source(
    named_data: Mapping[str, Any],
    data: DataSection,
    project: UserProject,
    has_custom_loss: bool,
    report: ProgressCallback | None,
) -> DatasetSource:
    """Return the source for data sets, DataLoaders, iterables or arrays by split name."""
    datasets = _index_datasets(named_data, project)
    parts = {split: _create_split(project, split, dataset) for split, dataset in datasets.items()}
    labelled_splits = [split for split in SPLITS if split in parts and parts[split].has_targets]
    if not labelled_splits or data.labels == "none":
        return drop_all_targets(DatasetSource(parts, ()))
    unused_splits = [split for split in parts if split not in ("train", *labelled_splits)]
    notes = [f"Not used, as it has no targets: the {split} data" for split in unused_splits]
    parts = {split: part for split, part in parts.items() if split not in unused_splits}
    datasets = {split: datasets[split] for split in parts if split in labelled_splits}

    items = _read_sample(parts[labelled_splits[0]])
    _, first_target = items[0]
    match kind := infer_target_kind(items, data, has_custom_loss):
        case "classes":
            for split, dataset in datasets.items():
                parts[split] = replace(parts[split], labels=_find_labels(project, split, dataset))
            source = DatasetSource(parts, resolve_class_names(_unify_classes(datasets, parts), parts))
        case "masks":
            source = create_mask_source(parts, data, report)
        case "boxes":
            source = create_box_source(parts, data, report)
        case "multi-label":
            source = create_multi_label_source(parts, len(first_target), data.classes, report)
        case _:
            source = DatasetSource(parts, (), target_kind=kind)
    if kind == "records" and isinstance(first_target, Mapping):
        dropped_keys = [str(key) for key, value in first_target.items() if not is_numeric(value)]
        notes += [f"Not kept, as it is not numeric: {key} of each target" for key in dropped_keys]
    return replace(source, notes=(*source.notes, *notes))


def _index_datasets(named_data: Mapping[str, Any], project: UserProject) -> dict[str, Any]:
    datasets = {}
    for key, value in named_data.items():
        split = parse_split_name(str(key))
        if split is None:
            raise InputError(f"must name its data sets train, validation and test, got {list(named_data)}.")
        if value is not None:
            with error_location(f"the {split} data"):
                datasets[split] = create_indexed_dataset(value, project)
                if not len(datasets[split]):
                    raise InputError("has no items.")
    if "train" not in datasets:
        raise InputError("must return a data set to train on.")
    return datasets


def _read_sample(part: SourceSplit) -> list[tuple[Any, Any]]:
    """Return items from all over `part`. An unreadable one is left out, so that decoding names it with the others."""
    with seed_generators(0):
        first_item = part.read(0)
    items = [first_item]
    if is_class_label(first_item[1]) and np.ndim(first_item[1]) == 0:
        return items
    for index in np.unique(np.linspace(0, len(part) - 1, _INSPECTED_ITEM_COUNT).astype(int))[1:].tolist():
        with suppress(InputError), seed_generators(index):
            items.append(part.read(index))
    return items


def _unify_classes(datasets: dict[str, Any], parts: dict[str, SourceSplit]) -> list[str] | None:
    """Return the class names of all splits, if they have any, and renumber the labels of `parts` in place to match.

    Each ImageFolder numbers only the classes that it has, so a class that one split lacks would shift its labels.
    """
    names_by_split = {split: names for split, dataset in datasets.items() if (names := _get_class_names(dataset))}
    classes = next(iter(names_by_split.values()), None)
    if all(names == classes for names in names_by_split.values()):
        return classes
    classes = sorted(set().union(*names_by_split.values()))
    for split, names in names_by_split.items():
        new_labels = np.array([classes.index(name) for name in names])
        parts[split].labels[:] = new_labels[parts[split].labels]
    return classes


def _is_subset(dataset: Any) -> bool:
    return hasattr(dataset, "indices") and hasattr(dataset, "dataset")


def _get_class_names(dataset: Any) -> list[str]:
    if getattr(dataset, "target_transform", None):
        return []
    if hasattr(dataset, "classes"):
        return [normalize_class_name(name[0] if isinstance(name, tuple) else name) for name in dataset.classes]
    is_wrapper = _is_subset(dataset) or isinstance(dataset, CollatedDataset)
    return _get_class_names(dataset.dataset) if is_wrapper else []


def _read_item(project: UserProject, dataset: Any, index: int) -> tuple[Any, Any]:
    with project.enter_user_context():
        item = dataset[index]
    return parse_item(item)


def _describe_item(split: str, index: int) -> str:
    return f"item {index} of the {split} data"


def _create_split(project: UserProject, split: str, dataset: Any) -> SourceSplit:
    """Return a split with zeros for labels. Its first item decides whether it has targets."""
    read = partial(_read_item, project, dataset)
    with seed_generators(0):
        has_targets = read(0)[1] is not None
    return SourceSplit(read, partial(_describe_item, split), np.zeros(len(dataset), np.int64), has_targets=has_targets)


def _find_labels(project: UserProject, split: str, dataset: Any) -> NDArray[np.int64]:
    """Return the labels that the data set lists, if a sample of its items confirms them. Otherwise read every item."""
    read_labels = partial(_read_labels, project, split, dataset)
    listed_labels = _get_listed_labels(dataset)
    if listed_labels is not None:
        indices = np.linspace(0, len(dataset) - 1, _VERIFIED_LABEL_COUNT).astype(int).tolist()
        if read_labels(indices) == listed_labels[indices].tolist():
            return listed_labels
    logger.info("Reading every item of the %s data, since it has no list of labels that matches its items", split)
    chunks = []
    for chunk in map_chunks(read_labels, len(dataset)):
        if isinstance(chunk, InputError):
            raise chunk
        chunks.append(np.array(chunk))
    return np.concatenate(chunks)


def _read_labels(project: UserProject, split: str, dataset: Any, indices: Iterable[int]) -> list[int] | InputError:
    """Return the labels, or the first error. It is not raised, so that the earliest one of all workers is reported."""
    labels = []
    for index in indices:
        try:
            _, target = _read_item(project, dataset, index)
            labels.append(int(np.asarray(target).item()))
        except (ValueError, TypeError) as error:
            return InputError(f"{_describe_item(split, index)} cannot be read: {error}")
    return labels


def _get_listed_labels(dataset: Any) -> NDArray[np.int64] | None:
    """Return the labels from a conventional attribute, without reading any image, or None if there is none."""
    if getattr(dataset, "target_transform", None):
        return None
    for attribute in ("targets", "labels", "_labels"):
        with suppress(AttributeError, ValueError, TypeError):
            return np.asarray(getattr(dataset, attribute)).astype(np.int64).reshape(len(dataset))
    if not _is_subset(dataset):
        return None
    all_labels = _get_listed_labels(dataset.dataset)
    return None if all_labels is None else all_labels[np.asarray(dataset.indices)]
