"""Reads the values that a mask stores, and converts them to class labels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from layers.errors import InputError
from search.config.study import DataSection
from search.data.geometry import IGNORED_PIXEL
from search.data.image_files import get_orientation, open_image
from search.data.preprocessing import to_channels_last
from search.data.sampling import compute_rarest_class_strata
from search.data.targets import Mask, convert_to_array

MAX_MASK_CLASSES = IGNORED_PIXEL
_COLOR_FLAG = 1 << 24  # is added to 0xRRGGBB, except that a grey colour has the value of its level
_BINARY_LABELS = {0: 0, 255: 1}
_MAX_LISTED_VALUES = 12


@dataclass(frozen=True)
class MaskEncoding:
    """How the values of a data set's masks map to labels."""

    names: tuple[str, ...]
    labels_by_value: dict[int, int]  # empty if each value is its own label
    ignored_values: frozenset[int]
    reads_colors: bool  # a palette mask's values are its colours, and not its indices

    @classmethod
    def from_config(cls, data: DataSection) -> Self:
        names = data.classes or ()
        if len(names) > MAX_MASK_CLASSES:
            raise InputError(f"masks may have {MAX_MASK_CLASSES} classes, and data.classes has {len(names)}.")
        stated_values = (data.mask_values or {}).items()
        labels_by_value = {_parse_value(value): names.index(name) for value, name in stated_values}
        ignored_values = frozenset(map(_parse_value, data.ignore_index or ()))
        reads_colors = any(value >= _COLOR_FLAG for value in labels_by_value)
        return cls(names, labels_by_value, ignored_values, reads_colors)

    def with_defaults(self, values: set[int]) -> Self:
        """Return the encoding for masks that hold `values`, in which 255 may be the foreground or be ignored."""
        if not self.labels_by_value and values - self.ignored_values - {0} == {255}:
            return replace(self, labels_by_value=_BINARY_LABELS)
        if not self.ignored_values and 255 not in self.labels_by_value:
            return replace(self, ignored_values=frozenset([255]))
        return self

    def get_label(self, value: int) -> int:
        if value in self.ignored_values or value < 0:
            return IGNORED_PIXEL
        if value in self.labels_by_value:
            return self.labels_by_value[value]
        if self.labels_by_value:
            raise InputError(f"it has the value {_format_value(value)}. Add it to data.classes or to data.ignore_index")
        if value >= _COLOR_FLAG:
            raise InputError(
                f"it has the colour {_format_value(value)}. Name the class of each colour, as in "
                f'`data.classes: {{"#000000": background, "{_format_value(value)}": object}}`'
            )
        class_count = len(self.names) or MAX_MASK_CLASSES
        if value >= class_count:
            raise InputError(
                f"it has the value {value}, and the classes are 0 to {class_count - 1}. Add it to data.ignore_index, "
                f"or name the class of each value, as in `data.classes: {{0: background, {value}: object}}`"
            )
        return value

    def read_mask(self, mask: Any, name: str = "its mask") -> Mask:
        """Return the labels of a path, a Pillow image, an array or a tensor."""
        values, is_upright = read_mask_values(mask, self.reads_colors)
        distinct_values = list_distinct_values(values)
        labels = np.array([self.get_label(value) for value in distinct_values], np.uint8)
        if values.dtype != np.uint8:
            return Mask(labels[np.searchsorted(distinct_values, values)], name, is_upright)
        table = np.zeros(256, np.uint8)
        table[distinct_values] = labels
        return Mask(table[values], name, is_upright)


@dataclass(frozen=True)
class MaskSummary:
    encoding: MaskEncoding
    strata: NDArray[np.int64]  # for each mask
    class_count: int
    note: str


def read_mask_values(mask: Any, reads_colors: bool) -> tuple[NDArray[Any], bool]:
    """Return the (H, W) integers that a mask stores, and whether its file has an EXIF orientation, which is applied."""
    if isinstance(mask, str | Path):
        with open_image(mask) as file:
            if file.format in ("JPEG", "MPO"):
                raise InputError("it is a JPEG file, whose compression changes the values. Save masks as PNG")
            is_upright = get_orientation(file) != 1
            ImageOps.exif_transpose(file, in_place=True)
            return read_mask_values(file, reads_colors)[0], is_upright
    if isinstance(mask, Image.Image):
        samples = np.atleast_3d(convert_to_array(mask.convert("RGBA") if mask.mode == "P" and reads_colors else mask))
    else:
        samples = np.asarray(mask)[..., None] if np.ndim(mask) == 2 else _get_mask_channels(mask)
    if samples.dtype.kind == "f" and not (samples == np.rint(samples)).all():
        raise InputError("its values must be integers, got fractions")
    values = _pack_colors(samples) if samples.shape[2] >= 3 else samples[..., 0]
    fits_in_byte = values.dtype == np.uint8 or (values.min() >= 0 and values.max() <= 255)
    return values.astype(np.uint8 if fits_in_byte else np.int64, copy=False), False


def list_distinct_values(values: NDArray[Any]) -> list[int]:
    distinct = np.flatnonzero(np.bincount(values.ravel())) if values.dtype == np.uint8 else np.unique(values)
    if len(distinct) > 256:
        raise InputError(f"it has {len(distinct):,} different values, and a mask has one for each class")
    return list(distinct.tolist())


def summarize_masks(
    encoding: MaskEncoding, mask_values: Sequence[list[int]], name: Callable[[int], str]
) -> MaskSummary:
    """Complete `encoding` for the distinct values of each mask, and check that it covers every value."""
    first_masks: dict[int, int] = {}
    for index, values in enumerate(mask_values):
        for value in values:
            first_masks.setdefault(value, index)
    encoding = encoding.with_defaults(set(first_masks))
    labels = {}
    for value, index in sorted(first_masks.items()):
        try:
            labels[value] = encoding.get_label(value)
        except InputError as error:
            raise InputError(f"{name(index)} cannot be read: {error}.") from None
    class_values = [value for value, label in labels.items() if label != IGNORED_PIXEL]
    if not class_values:
        raise InputError(f"every pixel of the masks is ignored. Their values are {_format_values(labels)}.")
    note = f"Mask values: {_format_values(class_values)}"
    if any(labels[value] != value for value in class_values):
        note += f", read as the classes {_format_values(labels[value] for value in class_values)}"
    if ignored_values := sorted(labels.keys() - class_values):
        note += f". Ignored: {_format_values(ignored_values)}"
    label_sets = [{labels[value] for value in values} - {IGNORED_PIXEL} for values in mask_values]
    class_count = len(encoding.names) or 1 + max(labels[value] for value in class_values)
    return MaskSummary(encoding, compute_rarest_class_strata(label_sets), class_count, note)


def _get_mask_channels(mask: Any) -> NDArray[Any]:
    array = np.asarray(mask)
    samples = array.transpose(1, 2, 0) if array.ndim == 3 and len(array) == 1 else to_channels_last(mask)
    if samples.shape[2] not in (1, 3):
        raise InputError(f"a mask must have the shape (H, W) or (1, H, W), got {array.shape}")
    return samples


def _pack_colors(samples: NDArray[Any]) -> NDArray[Any]:
    red, green, blue = samples.transpose(2, 0, 1)[:3].astype(np.int32)
    return np.where((red == green) & (green == blue), red, _COLOR_FLAG | red << 16 | green << 8 | blue)


def _parse_value(value: int | str) -> int:
    """Return the value for an integer or a colour such as #ff0000."""
    if not str(value).startswith("#"):
        return int(value)
    color = np.frombuffer(bytes.fromhex(str(value)[1:]), np.uint8)
    return int(_pack_colors(color[None, None])[0, 0])


def _format_value(value: int) -> str:
    return f"#{value - _COLOR_FLAG:06x}" if value >= _COLOR_FLAG else str(value)


def _format_values(values: Iterable[int]) -> str:
    texts = [_format_value(value) for value in values]
    if len(texts) > _MAX_LISTED_VALUES:
        texts[_MAX_LISTED_VALUES - 2 : -1] = ["..."]
    return ", ".join(texts)
