"""Reads images from one .npz file: the sample that ships with the package, or a user's file."""

import hashlib
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.errors import InputError
from search.data.source import MAX_CLASSES, DatasetSource, SourceSplit, resolve_class_names

SAMPLE_NAME = "fashion-sample"
SAMPLE_FILE = Path(__file__).parents[1] / "fashion" / "sample.npz"
_MAX_UNPACKED_BYTES = 8 * 2**30
_SAMPLE_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def read_npz(path: Path) -> DatasetSource:
    arrays = _load_arrays(path)
    if "train_images" not in arrays and "images" in arrays:
        arrays = {f"train_{key}" if key in ("images", "labels") else key: array for key, array in arrays.items()}
    splits = ("train", "test") if arrays.keys() & {"test_images", "test_labels"} else ("train",)
    parts = {split: _create_split(path.name, split, arrays) for split in splits}
    is_grey = all(arrays[f"{split}_images"].shape[3:] != (3,) for split in parts)
    with path.open("rb") as file:
        fingerprint = hashlib.file_digest(file, "sha256").hexdigest()
    if not any(part.has_targets for part in parts.values()):
        other_keys = sorted(arrays.keys() - {"train_images", "test_images"})
        notes = (f"Not read, as they are not named train_labels: {', '.join(other_keys)}",) if other_keys else ()
        return DatasetSource(parts, (), fingerprint, is_grey, notes, target_kind="none")
    names: Any = None
    if path == SAMPLE_FILE:
        names = _SAMPLE_CLASSES
    elif "classes" in arrays:
        names = np.ravel(arrays["classes"])
    return DatasetSource(parts, resolve_class_names(names, parts), fingerprint, is_grey)


def _load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            size_bytes = sum(member.file_size for member in archive.infolist())
        if size_bytes <= _MAX_UNPACKED_BYTES:
            with np.load(path) as file:
                return dict(file)
        cause = f"it unpacks to {size_bytes:,} bytes, and the limit is {_MAX_UNPACKED_BYTES:,}"
    except (zipfile.BadZipFile, ValueError, EOFError, MemoryError) as error:
        cause = str(error)
    raise InputError(f"{path.name} cannot be read ({cause}).")


def _create_split(file_name: str, split: str, arrays: dict[str, NDArray[Any]]) -> SourceSplit:
    images_key = f"{split}_images"
    labels_key = f"{split}_labels"
    has_labels = labels_key in arrays or "train_labels" in arrays
    for key in (images_key, labels_key) if has_labels else (images_key,):
        if key not in arrays:
            raise InputError(f"{file_name} has no array named {key}. It has {', '.join(arrays) or 'none'}.")
    images = np.asarray(arrays[images_key])
    has_image_shape = images.ndim >= 3 and images.shape[3:] in ((), (1,), (3,)) and images.size > 0
    if images.dtype != np.uint8 or not has_image_shape:
        rule = "must be uint8, with shape (N, H, W) or (N, H, W, 3)"
        raise InputError(f"{images_key} in {file_name} {rule}, got {images.dtype} {images.shape}.")
    labels = np.ravel(arrays[labels_key]) if has_labels else np.zeros(len(images), np.int64)
    has_integer_per_image = labels.dtype.kind in "iu" and labels.size == len(images)
    if not has_integer_per_image or labels.min() < 0 or labels.max() >= MAX_CLASSES:
        rule = f"must be an integer from 0 to {MAX_CLASSES - 1:,} for each of the {len(images)} images"
        raise InputError(f"{labels_key} in {file_name} {rule}, got {labels.dtype} {labels.shape}.")
    return SourceSplit(
        read=lambda index: (images[index], labels[index]),
        name=lambda index: f"{images_key}[{index}]",
        labels=labels.astype(np.int64),
        has_targets=has_labels,
    )
