"""Matches images with their annotation files, and with the names that a table or a JSON file gives them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from layers.errors import InputError
from search.data.file_listing import FileListing, describe_first
from search.data.image_files import IMAGE_SUFFIXES
from search.data.layout import (
    ANNOTATION_DIRECTORY_NAMES,
    IMAGE_DIRECTORY_NAMES,
    find_path_split,
    parse_numbered_split,
)

_MASK_AFFIX = re.compile(r"^(mask|seg|label)[-_]|[-_.](masks?|seg|segmentation|labels?|gt|trimap|gtfine_labelids)$")
_IMAGE_AFFIX = re.compile(r"^(image|img)[-_]|[-_.](image|img|rgb|sat|leftimg8bit)$")


class _FileKey(NamedTuple):
    split: str | None
    directories: tuple[str, ...]  # without those that name a split or a role, such as train and images
    stem: str


@dataclass(frozen=True)
class FilePairs:
    annotations: dict[int, int]  # the index of each image's annotation file, if it has one
    item_splits: dict[int, str]  # of the same images
    notes: list[str]


def has_mask_affix(file_name: str) -> bool:
    return bool(_MASK_AFFIX.search(_normalize_name(file_name).rpartition(".")[0]))


def pair_files(images: FileListing, annotations: FileListing) -> FilePairs:
    """Match files one to one: by relative path, else by a unique stem, and then without affixes such as _mask."""
    image_keys = {index: _create_file_key(images, index) for index in range(len(images))}
    annotation_keys = {index: _create_file_key(annotations, index) for index in range(len(annotations))}
    pairs = {}
    item_splits = {}

    def pair_unique_files(select_fields: Callable[[_FileKey], Hashable]) -> None:
        annotation_groups = _group_indices(annotation_keys, select_fields)
        for fields, image_indices in _group_indices(image_keys, select_fields).items():
            annotation_indices = annotation_groups.get(fields, [])
            if len(image_indices) == len(annotation_indices) == 1:
                image, annotation = image_indices[0], annotation_indices[0]
                if split := _merge_splits(image_keys[image], annotation_keys[annotation]):
                    pairs[image] = annotation
                    item_splits[image] = split
                    del image_keys[image], annotation_keys[annotation]

    for keys, affix in ((image_keys, None), (annotation_keys, _MASK_AFFIX), (image_keys, _IMAGE_AFFIX)):
        if affix:
            keys |= {index: key._replace(stem=affix.sub("", key.stem)) for index, key in keys.items()}
        pair_unique_files(lambda key: key)
        pair_unique_files(lambda key: (key.split, key.stem))
        pair_unique_files(lambda key: key.stem)

    unpaired_images = _group_indices(image_keys, lambda key: key.stem)
    for index, key in annotation_keys.items():
        for image in unpaired_images.get(key.stem, []):
            if _merge_splits(image_keys[image], key):
                raise InputError(
                    f"{annotations.get_path(index)} may belong to {images.get_path(image)}, but several files have "
                    "that name. Give each image one annotation file, with the same relative path."
                )
    if not pairs:
        example = f", such as {annotations.get_relative_path(0)}," if annotations else ""
        raise InputError(
            f"no annotation file in {annotations.root}{example} has the name of an image, such as "
            f"{images.get_relative_path(0)}."
        )
    unused = [annotations.get_relative_path(index) for index in annotation_keys]
    notes = [f"Not used, as they have no image: {describe_first(unused[0], len(unused))}"] if unused else []
    return FilePairs(pairs, item_splits, notes)


class ImageFinder:
    """Finds an image by a path that may lack directories or the suffix, or that comes from another machine."""

    def __init__(self, images: FileListing) -> None:
        self.images = images
        self._indices_by_path: defaultdict[str, list[int]] = defaultdict(list)
        self._indices_by_tail: defaultdict[str, list[int]] = defaultdict(list)  # without the outer directories
        for index in range(len(images)):
            path, *tails = _list_tails(images.get_relative_path(index))
            for key in (path, _remove_suffix(path)):
                self._indices_by_path[key].append(index)
            for tail in tails:
                for key in (tail, _remove_suffix(tail)):
                    self._indices_by_tail[key].append(index)

    def list_matches(self, name: str) -> list[int]:
        """Return the indices of the images that `name` identifies best."""
        path, *tails = (_normalize_number(tail) for tail in _list_tails(name))
        candidates = [self._indices_by_path.get(path), self._indices_by_tail.get(path)]
        candidates += map(self._indices_by_path.get, tails)
        # The directories of a relative path may be classes, so only those of an absolute path may differ.
        if re.match(r"[/\\]|\w+:[/\\]", name):
            candidates += map(self._indices_by_tail.get, tails)
        return next(filter(None, candidates), [])

    def find_image(self, name: str, split: str | None) -> int:
        """Return the index of the image. Of several with that name, the one in the directory of `split` is chosen."""
        matches = self.list_matches(name)
        if not matches:
            raise InputError(f"there is no image {name:.200} in {self.images.root}.")
        if len(matches) == 1:
            return matches[0]
        paths = {index: self.images.get_relative_path(index) for index in matches}
        in_split = [index for index, path in paths.items() if split and find_path_split(path) == split]
        same_case = [index for index, path in paths.items() if path.endswith(name)]
        for candidates in (in_split, same_case):
            if len(candidates) == 1:
                return candidates[0]
        first, second, *_ = paths.values()
        raise InputError(f"{name} may be {first} or {second}. Give its path relative to {self.images.root}.")


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _list_tails(path: str) -> list[str]:
    """Return a normalized POSIX or Windows path, followed by what remains as each outer directory is removed."""
    parts = [part for part in _normalize_name(path).replace("\\", "/").split("/") if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))] or [""]


def _normalize_number(stem: str) -> str:
    """Return 7 for 0007 and 7.0, which a spreadsheet does not distinguish, and any other stem unchanged."""
    match = re.fullmatch(r"(\d+)(\.0+)?", stem)
    return match[1].lstrip("0") or "0" if match else stem


def _remove_suffix(path: str) -> str:
    return _normalize_number(path.rpartition(".")[0])


def _create_file_key(files: FileListing, index: int) -> _FileKey:
    path = files.get_relative_path(index)
    *directories, file_name = _normalize_name(path).split(os.sep)  # noqa: PTH206
    role_names = IMAGE_DIRECTORY_NAMES + ANNOTATION_DIRECTORY_NAMES
    directories = [name for name in directories if name not in role_names and not parse_numbered_split(name)]
    stem = file_name.rpartition(".")[0]
    if stem[stem.rfind(".") :] in IMAGE_SUFFIXES:  # 1.jpg.png
        stem = stem.rpartition(".")[0]
    return _FileKey(find_path_split(path), tuple(directories), stem)


def _group_indices(
    keys: dict[int, _FileKey], select_fields: Callable[[_FileKey], Hashable]
) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for index, key in keys.items():
        groups[select_fields(key)].append(index)
    return groups


def _merge_splits(image: _FileKey, annotation: _FileKey) -> str | None:
    """Return the split of a pair of files, or None if they are in different splits."""
    if image.split and annotation.split and image.split != annotation.split:
        return None
    return image.split or annotation.split or "train"
