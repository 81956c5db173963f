"""A class-balanced sample of the training images, which can be read under any preprocessing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from layers.errors import InputError
from search.data.decoding import stack_targets
from search.data.preprocessing import Preprocessing, get_image_size
from search.data.sampling import compute_balanced_order
from search.data.source import DatasetSource
from search.data.splits import RECORD_KINDS
from search.data.targets import decode_target
from search.system.seeding import seed_generators

_CACHED_IMAGE_COUNT = 256
_MAX_CACHED_AREA = 640 * 480


@dataclass(frozen=True)
class RandomCrop:
    """A random transform that a model may have been trained with, which affects its batch-norm statistics."""

    min_area: float | None = None  # of RandomResizedCrop
    padding: float = 0  # of RandomCrop, as a fraction of the side


class TrainingSample:
    """The training images in an order whose every prefix is as class-balanced as the data allows."""

    def __init__(self, source: DatasetSource, default_inputs: Preprocessing) -> None:
        train = source.parts["train"]
        self._part = train[compute_balanced_order(train.labels)]
        self._source = source
        self.has_targets = train.has_targets
        self._default_inputs = default_inputs
        self._images: dict[int, Any] = {}
        self.class_frequencies = np.bincount(train.labels) / len(train)
        present = self.class_frequencies[self.class_frequencies > 0]
        self.label_entropy = float(-present @ np.log(present))

    def __len__(self) -> int:
        return len(self._part)

    def get_labels(self, count: int) -> NDArray[np.int64]:
        """Return the first `count` labels, which are all 0 where the targets are not classes."""
        return self._part.labels[:count]

    def read_targets(self, inputs: Preprocessing, indices: range) -> Any:
        """Return the targets as `Split.read_targets` does. Masks and boxes depend on `inputs`."""
        kind = self._source.target_kind
        if kind == "classes":
            return self._part.labels[indices]
        targets = []
        for index in indices:
            with self._read_source_item(index) as (image, target):
                targets.append(decode_target(kind, target, image, inputs))
        return targets if kind in RECORD_KINDS else stack_targets(targets)

    def compute_weights(self, count: int) -> NDArray[np.float32]:
        """Return weights with sum 1 that restore the training set's class frequencies in the first `count` images."""
        labels = self.get_labels(count)
        weights = self.class_frequencies[labels] / np.bincount(labels)[labels]
        return np.asarray(weights / weights.sum(), np.float32)

    def read_pixels(
        self, inputs: Preprocessing, indices: range, augmentation: RandomCrop | None = None
    ) -> NDArray[Any]:
        """Return NHWC pixels."""
        images = []
        for index in indices:
            image = self._read_image(index)
            if augmentation:
                images.append(_augment_image(image, inputs, augmentation, np.random.default_rng(index)))
            else:
                images.append(inputs.load_pixels(image, self._source.is_grey))
        return np.stack(images)

    def read_first_area(self) -> int:
        """Return the number of pixels in the first image, as it is stored."""
        self._read_image(0)  # raises an InputError if the image is unreadable
        with self._read_source_item(0) as (image, _):
            return math.prod(get_image_size(image))

    @contextmanager
    def _read_source_item(self, index: int) -> Iterator[tuple[Any, Any]]:
        """Yield an image and its target, and name the image in any error of the block."""
        try:
            with seed_generators(index):
                item = self._part.read(self._part.get_item_index(index))
            yield item
        except Exception as error:  # each of Pillow's decoders raises different types
            raise InputError(self._part.describe_read_error(index, error), key="data.name") from None

    def _read_image(self, index: int) -> Any:
        if index in self._images:
            return self._images[index]
        with self._read_source_item(index) as (image, _):
            decoded = self._decode_image(image)
        if index < _CACHED_IMAGE_COUNT:
            self._images[index] = decoded
        return decoded

    def _decode_image(self, image: Any) -> Any:
        """Return the whole image at a bounded size, so that no candidate decodes its file again."""
        default = self._default_inputs
        if default.ready:
            default.load_pixels(image)  # checks the shape and the values
            return image
        height, width = get_image_size(image)
        max_area = max(_MAX_CACHED_AREA, 4 * math.prod(default.shape[1:]))
        scale = min(1, math.sqrt(max_area / (height * width)))
        shape = default.shape[0], math.ceil(height * scale), math.ceil(width * scale)
        uncropped = replace(default, shape=shape, crop=None, crop_mode="center", interpolation="bicubic")
        pixels = uncropped.load_pixels(image, self._source.is_grey, approximate=True)
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _augment_image(
    image: Any, inputs: Preprocessing, augmentation: RandomCrop, random: np.random.Generator
) -> NDArray[Any]:
    is_grey = image.mode == "L"
    if augmentation.min_area:
        box = _draw_crop_box(image.width, image.height, augmentation.min_area, random)
        return replace(inputs, crop=None, crop_mode="center").load_pixels(image.crop(box), is_grey)
    height, width = inputs.shape[1:]
    margin = round(augmentation.padding * width)
    padded = np.pad(inputs.load_pixels(image, is_grey), ((margin, margin), (margin, margin), (0, 0)))
    top, left = random.integers(2 * margin + 1, size=2)
    return padded[top : top + height, left : left + width]


def _draw_crop_box(width: int, height: int, min_area: float, random: np.random.Generator) -> tuple[int, int, int, int]:
    """Draw a box from the distribution of torchvision's RandomResizedCrop."""
    for _ in range(10):
        area = width * height * random.uniform(min_area, 1)
        aspect_ratio = (4 / 3) ** random.uniform(-1, 1)
        box_width = round(math.sqrt(area * aspect_ratio))
        box_height = round(math.sqrt(area / aspect_ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            left = int(random.integers(width - box_width + 1))
            top = int(random.integers(height - box_height + 1))
            return left, top, left + box_width, top + box_height
    side = min(width, height)
    return (width - side) // 2, (height - side) // 2, (width + side) // 2, (height + side) // 2
