"""Lists a directory of images: loose, or in a subdirectory for each class, optionally inside one for each split."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from layers.errors import InputError
from search.data.file_listing import FileListing, list_entries, list_subdirectories
from search.data.layout import create_file_split, find_path_splits, list_images
from search.data.source import SPLITS, DatasetSource, SourceSplit, parse_split_name, resolve_class_names

_MAX_LISTED_CLASSES = 5

# The item indices of each class. It has several ranges if the names of its directories differ only in Unicode form.
_ClassRanges = dict[str, list[range]]


def normalize_class_name(name: object) -> str:
    """Return `name` in Unicode form NFC. macOS stores file names decomposed, and keyboards type them composed."""
    return unicodedata.normalize("NFC", os.fsencode(str(name)).decode(errors="replace"))


def read_image_directory(root: Path, requires_classes: bool = True) -> DatasetSource:
    """Return the images under `root`. Without `requires_classes`, a single subdirectory is not read as a class."""
    images = FileListing(root)
    directories = _find_split_directories(root)
    has_train_classes = _has_class_directories(directories["train"])
    if not any(map(_has_class_directories, directories.values())):
        return read_unlabelled_directory(root)
    ranges_by_split = {
        split: _add_class_directories(images, directory)
        for split, directory in directories.items()
        if has_train_classes or split != "train"
    }
    classes = sorted(set().union(*ranges_by_split.values()))
    if len(classes) == 1:
        if not requires_classes:
            return read_unlabelled_directory(root)
        raise InputError(
            f"needs two classes or more, and {root} has only a directory for {classes[0]}. Put the images in a "
            "directory for each class, such as cats/1.jpg or train/cats/1.jpg, or set `data.labels: none`."
        )
    labels_by_name = {name: label for label, name in enumerate(classes)}
    parts = {
        split: _create_split(images, class_ranges, labels_by_name)
        for split, class_ranges in ranges_by_split.items()
        if class_ranges
    }
    if not has_train_classes:
        parts = {"train": create_file_split(images, images.add_directory(directories["train"]))} | parts
        _check_train_images(parts, images)
    notes = []
    if images.skipped_count:
        notes.append(f"Not read, as they are not images in a class's directory: {images.describe_skipped_files()}")
    if has_train_classes and (absent_classes := [name for name in classes if name not in ranges_by_split["train"]]):
        listed_names = absent_classes[:_MAX_LISTED_CLASSES]
        if len(absent_classes) > _MAX_LISTED_CLASSES:
            listed_names.append("...")
        notes.append(f"No training images for {', '.join(listed_names)}")
    return DatasetSource(parts, resolve_class_names(classes, parts), images.fingerprint, notes=tuple(notes))


def read_unlabelled_directory(root: Path) -> DatasetSource:
    """Return the images under `root` at any depth, without targets."""
    images = list_images(root)
    item_splits = np.array([split or "train" for split in find_path_splits(images)])
    if len(set(item_splits)) == 1:
        item_splits = np.full(len(images), "train")
    parts = {
        split: create_file_split(images, np.flatnonzero(item_splits == split))
        for split in SPLITS
        if split in item_splits
    }
    _check_train_images(parts, images)
    notes = [f"Not read, as they are not images: {images.describe_skipped_files()}"] if images.skipped_count else []
    return DatasetSource(parts, (), images.fingerprint, notes=tuple(notes), target_kind="none")


def list_image_files(directory: Path) -> list[str]:
    """Return the paths of all images in `directory` and its subdirectories."""
    return [entry.path for entry in FileListing(directory).iterate_files(directory)]


def _check_train_images(parts: dict[str, SourceSplit], images: FileListing) -> None:
    if not parts.get("train"):
        raise InputError(f"{images.root} has no images in a directory named train.")


def _has_class_directories(directory: Path) -> bool:
    listing = FileListing(directory)
    excluded = frozenset([directory.resolve()])
    return any(any(listing.iterate_files(child, excluded)) for child in list_subdirectories(directory))


def _add_class_directories(images: FileListing, directory: Path) -> _ClassRanges:
    """Add the images in each subdirectory of `directory`, and return their indices."""
    class_ranges: _ClassRanges = {}
    for entry in list_entries(directory):
        if not entry.is_dir():
            images.skip_file(entry)
        elif indices := images.add_directory(entry, frozenset([directory.resolve()])):
            class_ranges.setdefault(normalize_class_name(entry.name), []).append(indices)
    return class_ranges


def _find_split_directories(root: Path) -> dict[str, Path]:
    """Return the directory of each split. Without split directories, `root` is the training split."""
    directories: dict[str, Path] = {}
    for directory in list_subdirectories(root):
        if split := parse_split_name(directory.name):
            if split in directories:
                raise InputError(f"{root} has both {directories[split].name} and {directory.name}. Keep one of them.")
            directories[split] = directory
    if "train" in directories:
        return directories
    for directory in directories.values():
        if list_subdirectories(directory):  # it would be read as a class
            raise InputError(f"{root} has a {directory.name} split, but no directory named train.")
    return {"train": root}


def _create_split(images: FileListing, class_ranges: _ClassRanges, labels_by_name: dict[str, int]) -> SourceSplit:
    labels = []
    item_indices = []
    for name, ranges in class_ranges.items():
        for indices in ranges:
            labels.append(np.full(len(indices), labels_by_name[name], np.int64))
            item_indices.append(np.arange(indices.start, indices.stop))
    return SourceSplit(
        read=lambda index: (images.get_path(index), None),
        name=images.get_path,
        labels=np.concatenate(labels),
        index=np.concatenate(item_indices),
    )
