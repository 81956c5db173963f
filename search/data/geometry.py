"""Moves masks and boxes between a source image and its decoded pixels. Imports no torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

IGNORED_PIXEL = 255

# For each EXIF orientation: whether the stored axes are exchanged, and then whether x and y are reversed.
_ORIENTATION_STEPS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True)
class AxisGeometry:
    """One axis of an image, which is resized from `source_length` to `resized_length` and then cropped or padded."""

    source_length: int
    resized_length: int
    offset: int  # of the first output pixel in the resized image; negative where it is padded
    output_length: int

    def compute_source_indices(self) -> NDArray[np.int64]:
        """Return the nearest source pixel of each output pixel, or -1 for padding."""
        # Pillow resizes the indices, so that ties are resolved as in torchvision's Resize of a Pillow mask.
        indices = Image.fromarray(np.arange(self.source_length, dtype=np.int32)[None])
        resized = np.asarray(indices.resize((self.resized_length, 1), Image.Resampling.NEAREST))[0]
        positions = np.arange(self.output_length) + self.offset
        is_inside = (positions >= 0) & (positions < self.resized_length)
        return np.where(is_inside, resized.take(positions, mode="clip"), -1)

    def compute_prediction_indices(self, prediction_length: int) -> NDArray[np.int64]:
        """Return each source pixel's index in a prediction that spans the output, or -1 outside the crop."""
        centers = self.transform_coordinates(np.arange(self.source_length) + 0.5)
        indices = np.floor(centers * prediction_length / self.output_length).astype(np.int64)
        return np.where((indices >= 0) & (indices < prediction_length), indices, -1)

    def transform_coordinates(self, coordinates: NDArray[Any]) -> NDArray[np.float64]:
        return coordinates.astype(np.float64) * self.resized_length / self.source_length - self.offset


@dataclass(frozen=True)
class ImageGeometry:
    """The resize, crop and padding that turn an upright source image into its decoded pixels."""

    y: AxisGeometry
    x: AxisGeometry

    def transform_mask(self, mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return _gather_pixels(mask, self.y.compute_source_indices(), self.x.compute_source_indices())

    def restore_mask(self, mask: NDArray[Any]) -> NDArray[Any]:
        height, width = mask.shape
        return _gather_pixels(mask, self.y.compute_prediction_indices(height), self.x.compute_prediction_indices(width))

    def transform_boxes(self, boxes: NDArray[Any]) -> NDArray[np.float32]:
        """Return xyxy boxes in the decoded pixels, clipped to the part of the image that is visible there."""
        transformed = np.empty(boxes.shape, np.float32)
        for start, axis in enumerate((self.x, self.y)):
            coordinates = axis.transform_coordinates(boxes[:, start::2].clip(0, axis.source_length))
            transformed[:, start::2] = coordinates.clip(0, axis.output_length)
        return transformed


def orient_size(size: tuple[int, ...], orientation: int) -> tuple[int, ...]:
    """Return the height and width of a stored image after its EXIF `orientation` is applied."""
    is_transposed, _, _ = _get_orientation_steps(orientation)
    return size[::-1] if is_transposed else size


def orient_mask(mask: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return the mask of a stored image after the image's EXIF `orientation` is applied."""
    is_transposed, reverses_x, reverses_y = _get_orientation_steps(orientation)
    if is_transposed:
        mask = mask.T
    return mask[:: -1 if reverses_y else 1, :: -1 if reverses_x else 1]


def orient_boxes(boxes: NDArray[Any], orientation: int, upright_size: tuple[int, ...]) -> NDArray[Any]:
    """Return the xyxy boxes of a stored image after the image's EXIF `orientation` is applied."""
    is_transposed, reverses_x, reverses_y = _get_orientation_steps(orientation)
    height, width = upright_size
    left, top, right, bottom = boxes[:, [1, 0, 3, 2]].T if is_transposed else boxes.T
    if reverses_x:
        left, right = width - right, width - left
    if reverses_y:
        top, bottom = height - bottom, height - top
    return np.stack([left, top, right, bottom], axis=1)


def _get_orientation_steps(orientation: int) -> tuple[bool, bool, bool]:
    return _ORIENTATION_STEPS.get(orientation, (False, False, False))


def _gather_pixels(mask: NDArray[Any], rows: NDArray[np.int64], columns: NDArray[np.int64]) -> NDArray[Any]:
    """Return `mask` at these rows and columns, with IGNORED_PIXEL where either index is -1."""
    pixels = mask.take(rows, axis=0).take(columns, axis=1).astype(np.result_type(mask, np.uint8), copy=False)
    pixels[rows < 0] = IGNORED_PIXEL
    pixels[:, columns < 0] = IGNORED_PIXEL
    return pixels
