"""Converts an image to a model's input. Imports no torch, so that an export preprocesses exactly as its study did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from layers.errors import InputError
from search.data.geometry import AxisGeometry, ImageGeometry
from search.data.image_files import open_image, read_16_bit_samples, read_upright_size
from search.storage.schemas import StoredPreprocessing

MAX_16_BIT_VALUE = 65535
MAX_FULL_DECODE_PIXELS = 64_000_000  # a larger JPEG is always decoded at a reduced size
_MAX_RESIZED_PIXELS = 16_000_000  # of the intermediate image, which is unbounded for extreme aspect ratios


@dataclass(frozen=True)
class Preprocessing:
    shape: tuple[int, ...]  # of the model's input: channels, height, width
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float | None = None  # the central fraction that is kept; None stretches the whole image
    interpolation: str = "bilinear"
    ready: bool = False  # the data set returns floats, which are neither resized nor divided by 255
    crop_mode: str = "center"  # as in timm: "squash" stretches before the crop, "border" pads with the mean
    channel_order: str = "rgb"  # of the model's input, `mean` and `std`; pixels are always RGB
    max_value: int = MAX_16_BIT_VALUE  # the sample of a 16-bit image that maps to 255
    exact_resize: bool = True  # False reproduces the pixels of runs of formats 1 and 2, and exports of format 1
    decoded_size: tuple[int, ...] | None = None  # of the pixels, where `normalize` reduces them to `shape`

    @classmethod
    def from_stored(cls, stored: StoredPreprocessing) -> Self:
        return cls(
            shape=tuple(stored.shape),
            mean=tuple(stored.mean),
            std=tuple(stored.std),
            crop=stored.crop,
            interpolation=stored.interpolation,
            ready=stored.ready,
            crop_mode=stored.crop_mode,
            channel_order=stored.channel_order,
            max_value=stored.max_value,
            exact_resize=stored.exact_resize,
            decoded_size=tuple(stored.decoded_size) if stored.decoded_size else None,
        )

    def to_stored(self) -> StoredPreprocessing:
        """Return the validated record for inputs.json and an export's manifest."""
        return StoredPreprocessing.model_validate(
            {
                "shape": list(self.shape),
                "mean": list(self.mean),
                "std": list(self.std),
                "crop": self.crop,
                "interpolation": self.interpolation,
                "ready": self.ready,
                "crop_mode": self.crop_mode,
                "channel_order": self.channel_order,
                "max_value": self.max_value,
                "exact_resize": self.exact_resize,
                "decoded_size": list(self.decoded_size) if self.decoded_size else None,
            }
        )

    def __str__(self) -> str:
        region = f"the central {self.crop:.1%}" if self.crop else "the whole image"
        if self.crop_mode != "center":
            region += f" ({self.crop_mode})"
        details = ["floats as the data set gives them"] if self.ready else [region, self.interpolation]
        if self.max_value != MAX_16_BIT_VALUE:
            details.append(f"values up to {self.max_value}")
        if self.channel_order == "bgr":
            details.append("BGR")
        details.append(f"mean {_format_distinct_values(self.mean)}")
        details.append(f"std {_format_distinct_values(self.std)}")
        return f"{'x'.join(map(str, self.shape))}, {', '.join(details)}"

    def with_input_size(self, size: Sequence[int] | None) -> Self:
        """Return the preprocessing that reduces the same pixels to that height and width, or for None keeps them."""
        input_size = tuple(size or self.pixel_size)
        decoded_size = None if input_size == self.pixel_size else self.pixel_size
        return replace(self, shape=(self.shape[0], *input_size), decoded_size=decoded_size)

    @property
    def pixel_size(self) -> tuple[int, ...]:
        """The height and width that `load_pixels` returns."""
        return self.decoded_size or self.shape[1:]

    @property
    def border_fill(self) -> tuple[int, ...]:
        """The RGB or grey value that pads an image in the border mode."""
        mean = np.broadcast_to(self.mean, self.shape[0])
        fill = tuple(np.rint(255 * mean).clip(0, 255).astype(int).tolist())
        return fill[::-1] if self.channel_order == "bgr" else fill

    @property
    def affine(self) -> NDArray[np.float32]:
        """The scale and the shift that normalize pixels, by channel of the model's input."""
        std = np.array(self.std)
        max_pixel_value = 1 if self.ready else 255
        return np.array([1 / std / max_pixel_value, -np.array(self.mean) / std], np.float32)

    def normalize(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        """Return NHWC pixels as a normalized NCHW batch of the model's input size."""
        scale, shift = self.affine[:, :, None, None]
        if self.channel_order == "bgr":
            pixels = pixels[..., ::-1]
        batch = np.multiply(pixels.transpose(0, 3, 1, 2), scale, order="C")
        batch += shift
        return _resize_batch(batch, self.shape[1:]) if self.decoded_size else batch

    def load_pixels(self, image: Any, is_grey: bool = False, approximate: bool = False) -> NDArray[Any]:
        """Return the HWC pixels of a path, a Pillow image, an array or a tensor.

        With `is_grey`, one channel is returned in place of three equal ones. With `approximate`, a JPEG that is far
        larger than the input is decoded at a reduced size, which is faster.
        """
        if isinstance(image, str | Path):
            return self._load_file(image, is_grey, approximate)
        if not isinstance(image, Image.Image):
            return self._load_array(image, is_grey)
        scaled_image = self._read_scaled_image(image)
        return self._convert_image(image if scaled_image is None else scaled_image, is_grey)

    def compute_geometry(self, image_size: Sequence[int]) -> ImageGeometry:
        """Return how `load_pixels` resizes, crops and pads an upright image of that height and width."""
        sides = tuple(image_size)
        # Sizes and offsets are rounded as in torchvision's Resize and CenterCrop, and timm's ResizeKeepRatio.
        resized = [int(side / (self.crop or 1) + 1e-6) for side in self.pixel_size]
        if self.ready:
            resized = list(self.pixel_size)
        elif self.crop_mode == "border":
            ratio = max(sides[0] / resized[0], sides[1] / resized[1])
            resized = [max(1, round(side / ratio)) for side in sides]
        elif self.crop_mode == "center" and self.crop is not None:
            scale = max(resized[0] / sides[0], resized[1] / sides[1])
            resized = [int(side * scale + 1e-6) for side in sides]
        y, x = (
            AxisGeometry(side, resized_side, _compute_crop_offset(resized_side, output_side), output_side)
            for side, resized_side, output_side in zip(sides, resized, self.pixel_size, strict=True)
        )
        return ImageGeometry(y, x)

    def restore_mask(self, mask: NDArray[Any], image_size: Sequence[int]) -> NDArray[Any]:
        """Return a predicted (h, w) class mask of any resolution at the upright source image's height and width.

        Pixels outside the crop are IGNORED_PIXEL.
        """
        return self.compute_geometry(image_size).restore_mask(mask)

    def _load_file(self, path: str | Path, is_grey: bool, approximate: bool) -> NDArray[Any]:
        with open_image(path) as file:
            if approximate or not self.exact_resize or file.width * file.height > MAX_FULL_DECODE_PIXELS:
                min_side = 2 * max(self.pixel_size)
                file.draft(None, (min_side, min_side))
            if (scaled_image := self._read_scaled_image(file)) is not None:
                return self._convert_image(scaled_image, is_grey)
            ImageOps.exif_transpose(file, in_place=True)
            return self._convert_image(file, is_grey)

    def _load_array(self, image: Any, is_grey: bool) -> NDArray[Any]:
        array = to_channels_last(image)
        if self.ready:
            shape = (self.shape[0], *self.pixel_size)
            if (array.shape[2], *array.shape[:2]) != shape or not np.isfinite(array).all():
                raise InputError(f"must be finite and have the first image's shape {shape}, got {image.shape}")
            return array.astype(np.float32)
        if array.dtype not in (np.uint8, np.uint16):
            raise InputError(f"must be uint8, uint16 or floats, got {array.dtype}")
        return self._convert_image(_convert_to_8_bits(array, self.max_value), is_grey)

    def _read_scaled_image(self, image: Image.Image) -> Image.Image | None:
        """Return a 16-bit colour file scaled to 8 bits, or None where Pillow's decoding loses nothing."""
        if self.max_value == MAX_16_BIT_VALUE or image.mode.startswith("I"):
            return None
        samples = read_16_bit_samples(image)
        return None if samples is None else _convert_to_8_bits(samples, self.max_value)

    def _convert_image(self, image: Image.Image, is_grey: bool) -> NDArray[Any]:
        # A border has the colour of the mean, which one channel cannot hold.
        has_one_channel = self.shape[0] == 1 or (is_grey and self.crop_mode != "border")
        image = _convert_mode(image, "L" if has_one_channel else "RGB", self.max_value)
        return np.atleast_3d(np.asarray(self._resize_image(image)))

    def _resize_image(self, image: Image.Image) -> Image.Image:
        height, width = self.pixel_size
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.crop is None and self.crop_mode != "border":
            return image.resize((width, height), resampling)
        geometry = self.compute_geometry(image.size[::-1])
        resized_width, resized_height = geometry.x.resized_length, geometry.y.resized_length
        left, top = geometry.x.offset, geometry.y.offset
        if self.crop_mode == "border":
            canvas = Image.new(image.mode, (width, height), self.border_fill)
            canvas.paste(image.resize((resized_width, resized_height), resampling), (-left, -top))
            return canvas
        if self.exact_resize and resized_width * resized_height <= _MAX_RESIZED_PIXELS:
            resized = image.resize((resized_width, resized_height), resampling)
            return resized.crop((left, top, left + width, top + height))
        # Pillow rounds the box to float32, so a few values differ from the above by one.
        box = (
            left * image.width / resized_width,
            top * image.height / resized_height,
            (left + width) * image.width / resized_width,
            (top + height) * image.height / resized_height,
        )
        return image.resize((width, height), resampling, box)


def to_channels_last(image: Any) -> NDArray[Any]:
    """Return an image as an HWC array. A tensor has its channels first, and an array on the shorter end axis."""
    array = np.asarray(image)
    if array.ndim not in (2, 3) or array.dtype.kind not in "uif":
        raise InputError(f"must be a Pillow image, a path, or an array with 2 or 3 axes, got {image!r:.60}")
    is_channels_first = array.ndim == 3 and (not isinstance(image, np.ndarray) or array.shape[0] < array.shape[2])
    return array.transpose(1, 2, 0) if is_channels_first else np.atleast_3d(array)


def get_image_size(image: Any) -> tuple[int, ...]:
    """Return the height and width."""
    if isinstance(image, str | Path):
        return read_upright_size(image)
    return image.size[::-1] if isinstance(image, Image.Image) else to_channels_last(image).shape[:2]


def _resize_batch(batch: NDArray[np.float32], size: tuple[int, ...]) -> NDArray[np.float32]:
    """Return an NCHW batch at `size`, as `spaces.transforms.resizing.resize_images` does in training."""
    height, width = size
    resized = np.empty((*batch.shape[:2], height, width), np.float32)
    for index in np.ndindex(batch.shape[:2]):
        plane = Image.fromarray(batch[index]).resize((width, height), Image.Resampling.BILINEAR)
        resized[index] = np.asarray(plane)
    return resized


def _format_distinct_values(values: tuple[float, ...]) -> str:
    return " ".join(dict.fromkeys(f"{value:.3g}" for value in values))


def _compute_crop_offset(side: int, output_side: int) -> int:
    """Return the offset that centres `output_side` pixels on `side`, as timm's CenterCropOrPad rounds it."""
    return -((output_side - side) // 2) if side < output_side else round((side - output_side) / 2)


def _convert_to_8_bits(samples: NDArray[Any], max_value: int) -> Image.Image:
    """Return HWC samples as an 8-bit image. Samples of a wider type are scaled so that `max_value` is 255."""
    if samples.dtype != np.uint8:
        scale = np.full(samples.shape[2], max_value / 255)
        # An alpha channel may use all 16 bits where the colours do not.
        if samples.shape[2] in (2, 4) and samples[..., -1].max() > max_value:
            scale[-1] = MAX_16_BIT_VALUE / 255
        samples = np.rint(samples / scale).clip(0, 255).astype(np.uint8)
    return Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)


def _convert_mode(image: Image.Image, mode: str, max_value: int) -> Image.Image:
    """Return the image in `mode`, as a viewer displays it.

    Pillow's `convert` alone clips 16-bit samples, and exposes the colours of transparent pixels.
    """
    if image.mode == "F":
        raise InputError("it has float samples of unknown range; a data builder can return them as tensors")
    if image.mode.startswith("I"):
        image = _convert_to_8_bits(np.atleast_3d(np.asarray(image)), max_value)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
