"""Finds the images, the annotations and the splits of a directory by its conventional names."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.errors import InputError
from search.data.file_listing import FileListing, describe_first, list_subdirectories
from search.data.source import SPLITS, SourceSplit, parse_split_name

IMAGE_DIRECTORY_NAMES = ("images", "imgs", "jpegimages")
ANNOTATION_DIRECTORY_NAMES = ("masks", "segmentationclass", "labels", "annotations")  # in order of precedence
_MAX_SPLIT_DEPTH = 2  # train/images/1.jpg or images/train/1.jpg


def parse_numbered_split(name: str) -> str | None:
    """Return the split for a name that may end with a year, such as val2017."""
    return parse_split_name(re.sub(r"\d{4}$", "", name))


def find_path_split(relative_path: str) -> str | None:
    """Return the split that one of the outermost directories of a path names, if any does."""
    directories = relative_path.split(os.sep)[:-1]  # noqa: PTH206
    return next(filter(None, map(parse_numbered_split, directories[:_MAX_SPLIT_DEPTH])), None)


def find_path_splits(files: FileListing) -> list[str | None]:
    return [find_path_split(files.get_relative_path(index)) for index in range(len(files))]


def list_split_directories(root: Path) -> list[Path]:
    return [directory for directory in list_subdirectories(root) if parse_numbered_split(directory.name)]


def find_named_directories(root: Path, names: Sequence[str]) -> list[Path]:
    """Return the directory with one of `names` in `root`, or else those in its split directories."""
    for parents in ([root], list_split_directories(root)):
        children = [child for parent in parents for child in list_subdirectories(parent)]
        if matches := [child for child in children if child.name.lower() in names]:
            return matches
    return []


def list_images(
    root: Path, excluded: Iterable[Path] = (), is_excluded_name: Callable[[str], bool] | None = None
) -> FileListing:
    """Return the files in the conventional image directories, or else all under `root` that are not excluded."""
    images = FileListing(root)
    excluded_paths = frozenset(directory.resolve() for directory in excluded)
    for directory in find_named_directories(root, IMAGE_DIRECTORY_NAMES) or [root]:
        for entry in images.iterate_files(directory, excluded_paths - {directory.resolve()}):
            if not (is_excluded_name and is_excluded_name(entry.name)):
                images.add_file(entry)
    if not images:
        skipped = f" These are not read: {images.describe_skipped_files()}." if images.skipped_count else ""
        raise InputError(f"{root} has no images.{skipped}")
    return images


def create_file_split(images: FileListing, item_indices: Any) -> SourceSplit:
    """Return a split of these images, without targets."""
    return SourceSplit(
        read=lambda index: (images.get_path(index), None),
        name=images.get_path,
        labels=np.zeros(len(item_indices), np.int64),
        index=np.asarray(item_indices, np.int64),
        has_targets=False,
    )


def find_unannotated_items(images: FileListing, item_splits: Mapping[int, str]) -> dict[int, str]:
    """Return the split of each image that lacks an annotation, although others of its split have one."""
    annotated_splits = set(item_splits.values())
    path_splits = enumerate(split or "train" for split in find_path_splits(images))
    return {index: split for index, split in path_splits if index not in item_splits and split in annotated_splits}


def create_annotated_splits(
    images: FileListing,
    item_splits: Mapping[int, str],
    read_target: Callable[[int], Any],
    *,
    labels: NDArray[np.int64] | None = None,
    strata: NDArray[np.int64] | None = None,
) -> tuple[dict[str, SourceSplit], list[str]]:
    """Return the splits and notes for annotated images, which are the keys of `item_splits`.

    `labels` and `strata` have a row for each of `images`. If no training image is annotated, the images without an
    annotation are the training split.
    """
    parts = {}
    for split in SPLITS:
        indices = np.array(sorted(index for index, name in item_splits.items() if name == split), np.int64)
        if len(indices):
            parts[split] = SourceSplit(
                read=lambda index: (images.get_path(index), read_target(index)),
                name=images.get_path,
                labels=np.zeros(len(indices), np.int64) if labels is None else labels[indices],
                index=indices,
                strata=None if strata is None else strata[indices],
            )
    unused = [index for index in range(len(images)) if index not in item_splits]
    if "train" not in parts:
        train = {index for index in unused if find_path_split(images.get_relative_path(index)) in (None, "train")}
        unused = [index for index in unused if index not in train]
        if train:
            parts = {"train": create_file_split(images, sorted(train))} | parts
        elif len(parts) == 1:
            parts = {"train": parts.popitem()[1]}
        else:
            raise InputError(f"{images.root} has validation and test images, but no training images.")
    if not unused:
        return parts, []
    return parts, [
        f"Not used, as they have no labels: {describe_first(images.get_relative_path(unused[0]), len(unused))}"
    ]
