"""Chooses the reader for a directory of images, by the study's keys or else by its layout."""

from pathlib import Path

from layers.errors import InputError
from search.config.study import DataSection
from search.config.user_code import UserProject
from search.data.coco import CocoFile, find_coco_files, find_file_name_split, read_coco
from search.data.file_listing import FileListing, list_subdirectories
from search.data.image_directory import read_image_directory, read_unlabelled_directory
from search.data.image_files import IMAGE_SUFFIXES
from search.data.label_table import read_label_table
from search.data.layout import (
    ANNOTATION_DIRECTORY_NAMES,
    IMAGE_DIRECTORY_NAMES,
    find_named_directories,
    list_split_directories,
    parse_numbered_split,
)
from search.data.mask_directory import read_mask_directory
from search.data.parallel import ProgressCallback
from search.data.source import DatasetSource
from search.data.yolo import LABEL_SUFFIXES, read_yolo


def read_directory(
    root: Path, data: DataSection, project: UserProject, report: ProgressCallback | None
) -> DatasetSource:
    if data.labels == "none":
        return read_unlabelled_directory(root)
    if isinstance(data.labels, str):
        return read_label_table(root, _resolve_file(data.labels, "labels", root, project), data)
    if data.masks:
        directory = _resolve_path(data.masks, "masks", root, project)
        if not directory.is_dir():
            raise InputError(f"data.masks must be a directory, got the file {directory}.")
        return read_mask_directory(root, directory, [directory], data, report)
    if isinstance(data.boxes, dict):
        files = [CocoFile(_resolve_file(name, "boxes", root, project), split) for split, name in data.boxes.items()]
        return read_coco(root, files, data.classes)
    if data.boxes:
        return _read_stated_boxes(root, _resolve_path(data.boxes, "boxes", root, project), data)
    return _read_conventional_layout(root, data, report) or read_image_directory(root, data.labels is not False)


def _resolve_path(name: str, key: str, root: Path, project: UserProject) -> Path:
    path = project.resolve_path(name)
    if not path.exists():
        hint = f" Paths are relative to the study, so write {root / name}." if (root / name).exists() else ""
        raise InputError(f"there is no {path}, which data.{key} names.{hint}")
    return path


def _resolve_file(name: str, key: str, root: Path, project: UserProject) -> Path:
    path = _resolve_path(name, key, root, project)
    if not path.is_file():
        raise InputError(f"data.{key} must name a file, got {path}. A directory of YOLO files is data.boxes.")
    return path


def _read_stated_boxes(root: Path, path: Path, data: DataSection) -> DatasetSource:
    if path.is_file():
        return read_coco(root, [CocoFile(path, find_file_name_split(path))], data.classes)
    coco_files = find_coco_files(path, any_name=False)
    if not coco_files and _has_files([path], LABEL_SUFFIXES):
        return read_yolo(root, path, [path], data.classes)
    if coco_files := coco_files or find_coco_files(path, any_name=True):
        return read_coco(root, coco_files, data.classes)
    raise InputError(f"data.boxes must name COCO .json files or YOLO .txt files, and {path} has neither.")


def _read_conventional_layout(root: Path, data: DataSection, report: ProgressCallback | None) -> DatasetSource | None:
    """Return the source if `root` has masks or boxes under their conventional names."""
    has_image_directories = bool(find_named_directories(root, IMAGE_DIRECTORY_NAMES))
    if not has_image_directories and _has_other_directories(root):  # they are classes, one of which may be masks
        return None
    for name in ANNOTATION_DIRECTORY_NAMES:
        directories = find_named_directories(root, [name])
        is_coco_directory = name == "annotations" and len(directories) == 1
        if is_coco_directory and (coco_files := find_coco_files(directories[0], any_name=True)):
            return read_coco(root, coco_files, data.classes)
        if has_image_directories and _has_files(directories, IMAGE_SUFFIXES):
            return read_mask_directory(root, root, directories, data, report)
        if name == "labels" and _has_files(directories, LABEL_SUFFIXES):
            return read_yolo(root, root, directories, data.classes)
    coco_files = find_coco_files(root, any_name=False)
    return read_coco(root, coco_files, data.classes) if coco_files else None


def _has_other_directories(root: Path) -> bool:
    """Return whether `root` or a split has a directory that is named neither for a split nor for annotations."""
    return any(
        not parse_numbered_split(directory.name) and directory.name.lower() not in ANNOTATION_DIRECTORY_NAMES
        for parent in (root, *list_split_directories(root))
        for directory in list_subdirectories(parent)
    )


def _has_files(directories: list[Path], suffixes: frozenset[str]) -> bool:
    return any(any(FileListing(directory, suffixes).iterate_files(directory)) for directory in directories)
