"""Infers how many bits a data set's 16-bit images use."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from search.data.image_files import open_image, read_16_bit_samples
from search.data.parallel import ProgressCallback
from search.data.preprocessing import MAX_16_BIT_VALUE, to_channels_last
from search.data.source import DatasetSource
from search.system.seeding import seed_generators

_MAX_VALUES = (255, 1023, 4095, 16383, MAX_16_BIT_VALUE)  # 8, 10, 12, 14 and 16 bits
_PROBED_IMAGE_COUNT = 32  # if none of them has 16 bits, the data set is assumed to have none
_MAX_IMAGE_COUNT = 5000
_MAX_SAMPLE_COUNT = 200_000_000


def infer_max_value(source: DatasetSource, report: ProgressCallback | None = None) -> int:
    """Return the maximum of the smallest standard bit depth that holds all 16-bit images, or 65535 without any.

    Images of all splits are read in a seeded random order, up to _MAX_IMAGE_COUNT images or _MAX_SAMPLE_COUNT samples.
    """
    parts = list(source.parts.values())
    part_indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    item_indices = np.concatenate([part.item_indices for part in parts])
    order = np.random.default_rng(0).permutation(len(item_indices))[:_MAX_IMAGE_COUNT]
    largest_value = 0
    sample_count = 0
    with seed_generators(0), warnings.catch_warnings(action="ignore"):
        for image_count, position in enumerate(order, 1):
            try:
                image, _ = parts[part_indices[position]].read(int(item_indices[position]))
                samples = _read_samples(image)
            except Exception:  # each of Pillow's decoders raises different types; decoding reports them
                samples = None
            if samples is not None:
                colors = samples[..., :3] if samples.shape[-1] != 2 else samples[..., :1]  # without alpha
                largest_value = max(largest_value, int(colors.max()))
                sample_count += samples.size
                if report:
                    report(min(1, max(image_count / len(order), sample_count / _MAX_SAMPLE_COUNT)))
            if sample_count == 0 and image_count == _PROBED_IMAGE_COUNT:
                break
            if sample_count > _MAX_SAMPLE_COUNT or largest_value > _MAX_VALUES[-2]:
                break
    if sample_count == 0:
        return MAX_16_BIT_VALUE
    return next((value for value in _MAX_VALUES if value >= largest_value), MAX_16_BIT_VALUE)


def _read_samples(image: Any) -> NDArray[Any] | None:
    """Return the HWC samples of a 16-bit image, or None for any other image."""
    if isinstance(image, str | Path):
        with open_image(image) as file:
            return read_16_bit_samples(file)
    if isinstance(image, Image.Image):
        return read_16_bit_samples(image)
    array = to_channels_last(image)
    return array if array.dtype == np.uint16 else None
