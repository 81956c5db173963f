"""Reads boxes from COCO JSON files."""

import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from layers.error_context import error_location
from layers.errors import InputError
from search.data.boxes import BoxTable, parse_box_label
from search.data.class_numbering import clean_class_name
from search.data.file_listing import check_file_size, list_entries
from search.data.file_matching import ImageFinder
from search.data.layout import find_path_split, list_images, list_split_directories, parse_numbered_split
from search.data.source import DatasetSource
from search.system.cache import compute_digest, compute_file_digest

MAX_COCO_BYTES = 2**30
_CONVENTIONAL_NAME = re.compile(r".*(annotations|instances|coco).*\.json", re.IGNORECASE)
_UNUSED_KEYS = ("segmentation", "keypoints")


class CocoFile(NamedTuple):
    path: Path
    split: str | None  # None if the images' directories decide


def find_coco_files(directory: Path, any_name: bool) -> list[CocoFile]:
    """Return the JSON files in `directory` and its split directories. Without `any_name`, only conventional ones."""
    paths = [
        Path(entry.path)
        for parent in (directory, *list_split_directories(directory))
        for entry in list_entries(parent)
        if entry.name.lower().endswith(".json") and (any_name or _CONVENTIONAL_NAME.fullmatch(entry.name))
    ]
    # COCO's own directory also has captions and keypoints.
    paths = [path for path in paths if path.name.startswith("instances")] or paths
    files: dict[str | None, CocoFile] = {}
    for path in paths:
        split = find_path_split(str(path.relative_to(directory))) or find_file_name_split(path)
        if split in files:
            raise InputError(
                f"{files[split].path} and {path.name} may both have the {split or 'same'} images' boxes. "
                "Name one COCO file as data.boxes, or one for each split."
            )
        files[split] = CocoFile(path, split)
    return list(files.values())


def find_file_name_split(path: Path) -> str | None:
    """Return the split that a word of the file's name gives, as in instances_val2017.json."""
    return next(filter(None, map(parse_numbered_split, re.split(r"[\W_]+", path.stem))), None)


def read_coco(root: Path, files: Sequence[CocoFile], stated_classes: Sequence[str] | None) -> DatasetSource:
    for file in files:
        check_file_size(file.path, MAX_COCO_BYTES)
    finder = ImageFinder(list_images(root))
    table = BoxTable(is_relative=False)
    for file in files:
        with error_location(str(file.path)):
            _CocoReader(table, finder, file.split).read_document(_load_document(file.path))
    digest = compute_digest([(compute_file_digest(file.path), file.split) for file in files])
    return table.create_source(finder.images, digest, stated_classes, [])


def _load_document(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            document = json.load(file, object_hook=_drop_unused_keys)
    except json.JSONDecodeError as error:
        raise InputError(f"is not valid JSON ({error.msg}).", location=f"line {error.lineno}") from None
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text. Save the file as UTF-8.") from None
    except (ValueError, RecursionError, OSError) as error:
        raise InputError(f"cannot be read ({error}).") from None
    if not isinstance(document, dict) or "images" not in document:
        raise InputError("must be a COCO object with the keys images, annotations and categories.")
    return document


def _drop_unused_keys(entry: dict[str, Any]) -> dict[str, Any]:
    """Free the polygons as they are parsed, since they are most of a file's memory."""
    for key in _UNUSED_KEYS:
        entry.pop(key, None)
    return entry


class _CocoReader:
    """Adds the entries of one file to `table`."""

    def __init__(self, table: BoxTable, finder: ImageFinder, split: str | None) -> None:
        self._table = table
        self._finder = finder
        self._split = split
        self._items_by_id: dict[str, int] = {}

    def read_document(self, document: dict[str, Any]) -> None:
        if self._split and not document.get("annotations"):  # a split without labels, such as COCO's test images
            return
        _read_entries(document, "categories", self._read_category)
        _read_entries(document, "images", self._read_image)
        _read_entries(document, "annotations", self._read_annotation)

    def _read_category(self, category: dict[str, Any]) -> None:
        label = parse_box_label(category["id"])
        name = clean_class_name(category.get("name") or label)
        if self._table.names.setdefault(label, name) != name:
            raise InputError(f"the id {label} is {name}, and in an earlier category {self._table.names[label]}.")

    def _read_image(self, image: dict[str, Any]) -> None:
        image_id = _normalize_id(image["id"])
        file_name = str(image["file_name"]).strip()
        item = self._finder.find_image(file_name, self._split)
        if image_id in self._items_by_id:
            raise InputError(f"an earlier image also has the id {image_id:.40}.")
        if item in self._table.item_splits:
            raise InputError(f"an earlier image is also the file {self._finder.images.get_path(item)}.")
        self._items_by_id[image_id] = item
        path_split = find_path_split(self._finder.images.get_relative_path(item))
        self._table.item_splits[item] = self._split or path_split or "train"
        if image.get("height") and image.get("width"):
            height, width = _parse_numbers([image["height"], image["width"]], 2, "height and width must be numbers")
            self._table.image_sizes[item] = round(height), round(width)

    def _read_annotation(self, annotation: dict[str, Any]) -> None:
        item = self._items_by_id.get(_normalize_id(annotation["image_id"]))
        if item is None:
            raise InputError(f"no image has the id {annotation['image_id']!r:.40}.")
        left, top, width, height = _parse_numbers(annotation["bbox"], 4, "bbox must be [x, y, width, height]")
        if width < 0 or height < 0:
            raise InputError(f"bbox must be [x, y, width, height] with no negative side, got {annotation['bbox']}.")
        crowd_flag = annotation.get("iscrowd")
        if crowd_flag not in (None, 0, 1, "0", "1"):
            raise InputError(f"iscrowd must be 0 or 1, got {crowd_flag!r:.40}.")
        self._table.has_crowd_flags |= crowd_flag is not None
        label = parse_box_label(annotation["category_id"])
        self._table.add_box(item, (left, top, left + width, top + height), label, crowd_flag in (1, "1"))


def _read_entries(document: dict[str, Any], key: str, read_entry: Callable[[dict[str, Any]], None]) -> None:
    entries = document.get(key) or []
    if not isinstance(entries, list):
        raise InputError(f"{key} must be a list, got {entries!r:.60}.")
    for index, entry in enumerate(entries):
        try:
            if not isinstance(entry, dict):
                raise InputError(f"must be an object, got {entry!r:.60}.")
            read_entry(entry)
        except KeyError as error:
            raise InputError(f"has no key {error.args[0]}.", location=f"{key}[{index}]") from None
        except InputError as error:
            raise InputError(str(error), location=f"{key}[{index}]") from None


def _normalize_id(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _parse_numbers(values: Any, count: int, rule: str) -> list[float]:
    try:
        numbers = [float(value) for value in values] if isinstance(values, list) else []
    except (TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) != count or not math.isfinite(sum(numbers)):
        raise InputError(f"{rule}, got {values!r:.60}.")
    return numbers
