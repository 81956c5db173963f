"""Reads a directory of images, and one of their segmentation masks."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from layers.errors import InputError
from search.config.study import DataSection
from search.data.file_listing import FileListing
from search.data.file_matching import has_mask_affix, pair_files
from search.data.image_files import open_image
from search.data.layout import create_annotated_splits, find_unannotated_items, list_images
from search.data.masks import MaskEncoding, list_distinct_values, read_mask_values, summarize_masks
from search.data.parallel import ProgressCallback, map_items
from search.data.source import DatasetSource, raise_errors
from search.data.targets import MaskReader, check_annotation_size
from search.system.atomic import write_json
from search.system.cache import compute_digest, get_cache_directory

_CACHE_ENTRY_COUNT = 16


def read_mask_directory(
    root: Path, mask_root: Path, mask_directories: list[Path], data: DataSection, report: ProgressCallback | None = None
) -> DatasetSource:
    """Return the images under `root` with the masks in `mask_directories`, which are in `mask_root`."""
    images, masks = _list_files(root, mask_root, mask_directories)
    pairs = pair_files(images, masks)
    raise_errors(
        [
            f"{images.get_path(index)} has no mask, although other images of the {split} split have one."
            for index, split in find_unannotated_items(images, pairs.item_splits).items()
        ]
    )
    items = sorted(pairs.annotations)
    encoding = MaskEncoding.from_config(data)

    def get_mask_path(position: int) -> str:
        return masks.get_path(pairs.annotations[items[position]])

    def read_values(position: int) -> list[int]:
        values, _ = read_mask_values(get_mask_path(position), encoding.reads_colors)
        _check_size(values.shape, images.get_path(items[position]))
        return list_distinct_values(values)

    files_digest = compute_digest(images.fingerprint, masks.fingerprint, encoding.reads_colors)
    mask_values = _load_or_scan(files_digest, partial(map_items, read_values, get_mask_path, len(items), report))
    summary = summarize_masks(encoding, mask_values, get_mask_path)
    strata = np.zeros(len(images), np.int64)
    strata[items] = summary.strata

    def create_reader(index: int) -> MaskReader:
        path = masks.get_path(pairs.annotations[index])
        return partial(summary.encoding.read_mask, path, f"its mask {path}")

    parts, notes = create_annotated_splits(images, pairs.item_splits, create_reader, strata=strata)
    return DatasetSource(
        parts,
        (),
        compute_digest(files_digest, data.classes, data.mask_values, data.ignore_index),
        notes=(summary.note, *pairs.notes, *notes),
        target_kind="masks",
        target_names=encoding.names,
        target_class_count=summary.class_count,
    )


def _list_files(root: Path, mask_root: Path, mask_directories: list[Path]) -> tuple[FileListing, FileListing]:
    """Return the images and the masks. Where they share a directory, the masks are those named like 1_mask.png."""
    shares_directory = any(directory.resolve() == root.resolve() for directory in mask_directories)
    masks = FileListing(mask_root)
    for directory in mask_directories:
        for entry in masks.iterate_files(directory):
            if not shares_directory or has_mask_affix(entry.name):
                masks.add_file(entry)
    return list_images(root, mask_directories, has_mask_affix if shares_directory else None), masks


def _check_size(mask_size: tuple[int, ...], image_path: str) -> None:
    """Compare the sides in either order, since only decoding reads the image's EXIF orientation."""
    try:
        with open_image(image_path) as file:
            image_size = file.height, file.width
    except InputError as error:
        raise InputError(f"its image {image_path} is unreadable, as {error}") from None
    if mask_size[::-1] != image_size:
        check_annotation_size("it", mask_size, image_size)


def _load_or_scan(cache_key: str, scan: Callable[[], list[list[int]]]) -> list[list[int]]:
    cache_file = get_cache_directory("masks", cache_key, _CACHE_ENTRY_COUNT) / "values.json"
    if not cache_file.exists():
        write_json(cache_file, scan())
    return list(json.loads(cache_file.read_bytes()))
