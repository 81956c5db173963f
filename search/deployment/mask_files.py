"""Writes a segmenter's predictions as PNG files. Imports no torch."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from layers.errors import InputError
from search.data.geometry import IGNORED_PIXEL
from search.data.preprocessing import Preprocessing, get_image_size
from search.storage.schemas import ExportManifest
from search.system.atomic import atomic_write

_GOLDEN_ANGLE = 137.5  # degrees of hue, so that close indices get distant colours
_COLORS = [
    "black",
    *(f"hsv({index * _GOLDEN_ANGLE % 360:.0f},75%,95%)" for index in range(IGNORED_PIXEL - 1)),
    "white",
]


def list_mask_paths(files: list[str], output_directory: Path) -> list[Path]:
    """Return a new path for each image's mask, below `output_directory` as the image is below the images' root."""
    if not files:
        return []
    root = os.path.commonpath([Path(file).absolute().parent for file in files])
    images = [output_directory / os.path.relpath(file, root) for file in files]
    counts = Counter(image.with_suffix("") for image in set(images))
    # cat.jpg and cat.png would otherwise share a mask.
    paths = [
        image.with_suffix(".png" if counts[image.with_suffix("")] == 1 else f"{image.suffix}.png") for image in images
    ]
    if existing := next((path for path in paths if path.exists()), None):
        raise InputError(f"{existing} already exists, and predict overwrites nothing. Choose a directory with --to.")
    return paths


def write_mask(
    scores: NDArray[np.float32], file: str, path: Path, manifest: ExportManifest, preprocessing: Preprocessing
) -> dict[str, Any]:
    """Write one image's mask at the image's own size, and return its path and each class's fraction of the pixels."""
    scores = scores.reshape(-1, *scores.shape[-2:])
    if scores.shape[1:] != preprocessing.pixel_size:
        size = preprocessing.pixel_size[1], preprocessing.pixel_size[0]
        planes = (Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in scores)
        scores = np.stack([np.asarray(plane) for plane in planes])
    threshold = 0.5 if manifest.output_kind == "binary-probability" else 0
    classes = scores[0] > threshold if len(scores) == 1 else scores.argmax(0)
    mask = preprocessing.restore_mask(classes.astype(np.uint8), get_image_size(file))
    image = Image.fromarray(mask)
    image.putpalette([channel for color in _COLORS for channel in ImageColor.getrgb(color)])
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as partial_path:
        image.save(partial_path, "PNG")
    fractions = np.bincount(mask.ravel()) / mask.size
    areas = {name: round(float(part), 4) for name, part in zip(manifest.classes, fractions, strict=False) if part}
    return {"mask": str(path), "areas": areas}
