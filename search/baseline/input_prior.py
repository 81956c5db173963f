"""Lists a model's candidate preprocessing options, with a penalty for each departure from convention."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from layers.errors import InputError
from search.config.model_factory import get_pretrained_config
from search.config.study import DataSection
from search.data.preprocessing import Preprocessing, get_image_size, to_channels_last
from search.data.source import DatasetSource
from search.system.seeding import seed_generators

Size = tuple[int, ...]  # height and width
Normalization = tuple[tuple[float, ...], tuple[float, ...], str]  # mean, std and the channel order of both
Crop = tuple[float | None, str]  # Preprocessing.crop and Preprocessing.crop_mode

STRETCH: Crop = None, "center"
CONVENTIONAL_CROP: Crop = 0.875, "center"

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CAFFE_MEAN = 123.68 / 255, 116.779 / 255, 103.939 / 255
_CIFAR10_MEAN = 0.4914, 0.4822, 0.4465
_BYTE_STD = (1 / 255,)
# Penalties are in units of the score in input_search.py: 0.1 requires about 10% less error.
_COMMON_NORMALIZATIONS = {
    ((0.5,), (0.5,)): 0.1,
    ((0,), (1,)): 0.1,
    ((0,), _BYTE_STD): 0.1,
    ((0.5,), (1,)): 0.2,
}
_NORMALIZATIONS_BY_CHANNEL_COUNT: dict[int, dict[Any, float]] = {
    3: {
        _IMAGENET: 0.05,
        (_CAFFE_MEAN, _BYTE_STD): 0.1,
        (_CIFAR10_MEAN, (0.2023, 0.1994, 0.2010)): 0.2,
        (_CIFAR10_MEAN, (0.2470, 0.2435, 0.2616)): 0.2,
        ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)): 0.3,  # CIFAR-100
    },
    1: {((0.1307,), (0.3081,)): 0.1, ((0.2860,), (0.3530,)): 0.15},  # MNIST and Fashion-MNIST
}
_DATA_STATISTICS_PENALTY = 0.35  # they are fitted to the same sample that scores them
_BGR_PENALTY = 0.15
_INTERPOLATION_PENALTY = 0.3
_COARSE_SIDES = 32, 64, 96, 128, 160, 224
_CONVENTIONAL_SIDES = *_COARSE_SIDES, 28, 192, 256, 288, 320, 384, 448, 512
_RARE_SIDES = 16, 24, 40, 48, 56, 80, 100, 112, 144, 150, 176, 180, 200, 240, 299
_DEFAULT_SIDE = 224
_MIN_NATIVE_SIDE = 8  # images of one size in this range are not resized by default
_MAX_NATIVE_SIDE = 512
_INSPECTED_IMAGE_COUNT = 16


@dataclass(frozen=True)
class InputPrior:
    """What the study, the model and the images say about the inputs before the model is run."""

    data: DataSection
    defaults: tuple[Preprocessing, ...]  # one for each likely size, the likeliest first
    configured: Preprocessing | None = None  # from the model's `pretrained_cfg`
    image_size: Size | None = None  # if all images have one size

    @classmethod
    def from_config(cls, data: DataSection, source: DatasetSource, model: nn.Module, max_value: int) -> Self:
        images = _read_first_images(source)
        if not isinstance(images[0], str | Image.Image):
            first_array = to_channels_last(images[0])
            if first_array.dtype.kind == "f":
                return cls(data, (_create_float_inputs(data, first_array),))
        config = get_pretrained_config(model)
        stretched = _create_stretched_inputs(data, config, _count_input_channels(model), max_value)
        configured = _apply_config(stretched, config) if "input_size" in config else None
        image_sizes = {get_image_size(image) for image in images}
        image_size = image_sizes.pop() if len(image_sizes) == 1 else None
        defaults = [configured] if configured else []
        if image_size and _MIN_NATIVE_SIDE <= min(image_size) <= max(image_size) <= _MAX_NATIVE_SIDE:
            defaults.append(replace_size(stretched, image_size))
        defaults.append(stretched)
        if data.size:  # the configured crop applies only at the configured size
            defaults = [configured if configured and configured.shape[1:] == data.size else stretched]
        by_shape: dict[tuple[int, ...], Preprocessing] = {}
        for inputs in defaults:
            by_shape.setdefault(inputs.shape, _apply_study(inputs, data))
        return cls(data, tuple(by_shape.values()), configured, image_size)

    def constrain(self, inputs: Preprocessing) -> Preprocessing:
        """Return `inputs` with the values that the study states."""
        return _apply_study(inputs, self.data)

    def list_sizes(self) -> dict[Size, float]:
        """Return each candidate size with its penalty."""
        if self.data.size or self.defaults[0].ready:
            return {self.defaults[0].shape[1:]: 0}
        penalties: dict[Size, float] = {(side, side): 0.05 for side in _CONVENTIONAL_SIDES}
        penalties |= {(side, side): 0.3 for side in _RARE_SIDES}
        penalties |= {inputs.shape[1:]: 0 for inputs in self.defaults}
        if self.image_size in penalties:
            penalties[self.image_size] = -0.1
        return penalties

    def list_coarse_sizes(self) -> list[Size]:
        """Return the default sizes and a few that cover the common range."""
        sizes = [inputs.shape[1:] for inputs in self.defaults] + [(side, side) for side in _COARSE_SIDES]
        return [size for size in dict.fromkeys(sizes) if size in self.list_sizes()]

    def list_crops(self, size: Size) -> dict[Crop, float]:
        """Return each candidate crop at `size` with its penalty."""
        penalties: dict[Crop, float] = {CONVENTIONAL_CROP: 0, STRETCH: 0.15, (0.8, "center"): 0.35}
        if not self.image_size or self.image_size[0] != self.image_size[1]:  # else they equal the above
            penalties |= {(1, "center"): 0.25, (0.875, "squash"): 0.35}
        if self.image_size:
            penalties[STRETCH] = 0
            penalties[CONVENTIONAL_CROP] = 0.3 if size == self.image_size else 0.1
        if self.configured and size == self.configured.shape[1:]:
            penalties[get_crop(self.configured)] = -0.05
        elif self.configured:
            penalties.setdefault(get_crop(self.configured), 0.25)
        return penalties

    def list_normalizations(self, pixels: NDArray[Any]) -> dict[Normalization, float]:
        """Return each candidate normalization with its penalty. `pixels` are RGB or grey."""
        default = self.defaults[0]
        channel_count = default.shape[0]
        is_grey = bool((pixels == pixels[..., :1]).all())
        constants: dict[Any, float] = {}
        if not self.data.mean:
            constants |= _NORMALIZATIONS_BY_CHANNEL_COUNT[channel_count]
            constants |= _COMMON_NORMALIZATIONS
            if is_grey:
                constants |= _NORMALIZATIONS_BY_CHANNEL_COUNT[1]
            constants[_measure_statistics(pixels)] = _DATA_STATISTICS_PENALTY
        constants[default.mean, default.std] = 0
        penalties: dict[Normalization, float] = {}
        for (raw_mean, raw_std), penalty in sorted(constants.items(), key=lambda item: item[1]):
            mean = _broadcast_to_channels(raw_mean, channel_count, "data.mean")
            std = _broadcast_to_channels(raw_std, channel_count, "data.std")
            if self.data.channel_order != "bgr":
                penalties.setdefault((mean, std, "rgb"), penalty)
            if self.data.channel_order == "bgr" or (self.data.channel_order is None and not is_grey):
                # Code that reads BGR has either reversed the constants or copied them unchanged.
                penalties.setdefault((mean, std, "bgr"), penalty + _BGR_PENALTY)
                if not self.data.mean:
                    penalties.setdefault((mean[::-1], std[::-1], "bgr"), penalty + _BGR_PENALTY)
        return penalties

    def list_interpolations(self, size: Size) -> dict[str, float]:
        """Return each candidate interpolation at `size` with its penalty, the likeliest first."""
        likeliest = (
            self.configured.interpolation if self.configured and size == self.configured.shape[1:] else "bilinear"
        )
        others = (name for name in ("bilinear", "bicubic") if name != likeliest)
        return {likeliest: 0} | dict.fromkeys(others, _INTERPOLATION_PENALTY)


def get_crop(inputs: Preprocessing) -> Crop:
    """Return the crop fraction and mode."""
    return inputs.crop, inputs.crop_mode


def get_normalization(inputs: Preprocessing) -> Normalization:
    return inputs.mean, inputs.std, inputs.channel_order


def replace_size(inputs: Preprocessing, size: Size) -> Preprocessing:
    """Return `inputs` with another height and width."""
    return replace(inputs, shape=(inputs.shape[0], *size))


def _apply_config(inputs: Preprocessing, config: dict[str, Any]) -> Preprocessing:
    crop = config.get("crop_pct")
    return replace(
        replace_size(inputs, tuple(config["input_size"][-2:])),
        crop=crop and min(crop, 1),
        crop_mode=config["crop_mode"] if crop and config.get("crop_mode") in ("squash", "border") else "center",
        interpolation=config.get("interpolation") or "bilinear",
    )


def _apply_study(inputs: Preprocessing, data: DataSection) -> Preprocessing:
    if data.size:
        inputs = replace_size(inputs, data.size)
    if data.crop_mode and inputs.crop is None:
        inputs = replace(inputs, crop=1)
    stated = data.model_dump(include={"crop", "crop_mode", "interpolation", "channel_order"}, exclude_none=True)
    return replace(inputs, **stated)


def _create_float_inputs(data: DataSection, image: NDArray[Any]) -> Preprocessing:
    if data.size not in (None, image.shape[:2]) or data.crop:
        raise InputError(
            f"the data set gives floats of size {image.shape[:2]}, which are not resized.", key="data.size"
        )
    shape = image.shape[2], *image.shape[:2]
    mean = _broadcast_to_channels(data.mean or (0,), shape[0], "data.mean")
    std = _broadcast_to_channels(data.std or (1,), shape[0], "data.std")
    return Preprocessing(shape, mean, std, ready=True, channel_order=data.channel_order or "rgb")


def _count_input_channels(model: nn.Module) -> int:
    first_conv = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    return 1 if first_conv is not None and first_conv.in_channels == 1 else 3


def _create_stretched_inputs(
    data: DataSection, config: dict[str, Any], channel_count: int, max_value: int
) -> Preprocessing:
    """Return uncropped inputs of the default size, normalized as the study, else the model, else ImageNet states."""
    default_mean, default_std = (config["mean"], config["std"]) if "mean" in config and "std" in config else _IMAGENET
    if len(default_mean) != channel_count:
        default_mean = (float(np.mean(default_mean)),)
        default_std = (float(np.mean(default_std)),)
    mean = _broadcast_to_channels(data.mean or default_mean, channel_count, "data.mean")
    std = _broadcast_to_channels(data.std or default_std, channel_count, "data.std")
    return Preprocessing((channel_count, _DEFAULT_SIDE, _DEFAULT_SIDE), mean, std, max_value=max_value)


def _read_first_images(source: DatasetSource) -> list[Any]:
    """Return the first training images as the source gives them, except that paths become strings."""
    part = source.parts["train"]
    images = []
    for row in range(min(_INSPECTED_IMAGE_COUNT, len(part))):
        try:
            with seed_generators(0):
                image, _ = part.read(part.get_item_index(row))
            get_image_size(image)  # raises if the file is unreadable
        except Exception as error:  # each of Pillow's decoders raises different types
            raise InputError(part.describe_read_error(row, error), key="data.name") from None
        images.append(str(image) if isinstance(image, os.PathLike) else image)
    return images


def _measure_statistics(pixels: NDArray[Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and std by channel of a subsample of the NHWC pixels, on a scale of 0 to 1."""
    values = pixels.reshape(-1, pixels.shape[-1])[::7] / 255
    mean = values.mean(0).round(4)
    std = np.maximum(values.std(0), 0.01).round(4)
    return tuple(mean.tolist()), tuple(std.tolist())


def _broadcast_to_channels(values: Sequence[float], channel_count: int, key: str) -> tuple[float, ...]:
    if len(values) not in (1, channel_count):
        raise InputError(f"must be one number, or one for each of {channel_count} channels, got {values}.", key=key)
    return tuple(map(float, values)) * (channel_count // len(values))
