"""The normalized input images of the benchmarks."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from layers.errors import InputError
from search.data.image_files import IMAGE_SUFFIXES
from search.data.npz import SAMPLE_FILE, read_npz
from search.data.preprocessing import Preprocessing

FIRST_TIMED_IMAGE = 100  # earlier images are used for fitting and calibration
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def load_images(size: int, count: int, start: int = 0, directory: Path | None = None) -> Tensor:
    """Return images from a fixed shuffle of the files under `directory`, or for None from the packaged sample."""
    shape = (3, size, size)
    if directory:
        preprocessing = Preprocessing(shape, _IMAGENET_MEAN, _IMAGENET_STD, crop=0.875, interpolation="bicubic")
        sources = _select_files(directory, start + count)[start:]
    else:
        preprocessing = Preprocessing(shape, _IMAGENET_MEAN, _IMAGENET_STD)
        split = read_npz(SAMPLE_FILE).parts["train"]
        sources = [split.read(index)[0] for index in range(start, start + count)]
    pixels = [preprocessing.load_pixels(source) for source in sources]
    return torch.from_numpy(preprocessing.normalize(np.stack(pixels)))


def _select_files(directory: Path, count: int) -> list[Path]:
    files = sorted(path for path in directory.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if len(files) < count:
        raise InputError(f"{directory}: expected at least {count} image files, found {len(files)}")
    random.Random(0).shuffle(files)
    return files[:count]
