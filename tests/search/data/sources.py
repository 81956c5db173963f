"""Opens, splits and decodes data sets without a model."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from search.config.study import DataSection
from search.config.user_code import UserProject
from search.data.materialization import materialize_dataset
from search.data.preprocessing import Preprocessing
from search.data.registry import open_datasets, open_source
from search.data.splits import Split
from search.data.splitting import split_dataset

INPUTS = Preprocessing((3, 8, 8), (0,), (1,), interpolation="nearest")
GEOMETRIES = [{}, {"crop": 0.7}, {"crop": 0.7, "crop_mode": "squash"}, {"crop_mode": "border"}]


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def create_noise(seed, height=8, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


def save_noise(directory, names, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        save_image(directory / name, create_noise(seed))


def open_directory(study_directory, name="data", **keys):
    return open_source(DataSection(name=name, **keys), UserProject(study_directory))


def open_in_memory(has_custom_loss=False, keys=None, **datasets):
    data = DataSection(name="unused", **keys or {})
    return open_datasets(datasets, data, UserProject(), has_custom_loss=has_custom_loss)


def split_source(source):
    return split_dataset(source, None, None, 0, deduplicate=True)


def decode_splits(source, parent, inputs=INPUTS):
    """Return each part of `source` as a run reads it, from a new directory in `parent`."""
    directory = Path(tempfile.mkdtemp(dir=parent)) / "data"
    materialize_dataset(source, inputs, directory, False, lambda _: None)
    return {name: Split(directory, name, inputs) for name in source.parts}


def list_file_names(part):
    return [Path(part.name(index)).name for index in part.item_indices]


def count_images(source):
    return {split: len(part) for split, part in source.parts.items()}
