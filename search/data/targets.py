"""Converts a source's target to the form that a run stores, and moves masks and boxes with their image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from layers.errors import InputError
from search.config.kinds import TargetKind
from search.data.geometry import orient_boxes, orient_mask, orient_size
from search.data.image_files import get_orientation, open_image
from search.data.preprocessing import Preprocessing, get_image_size


@dataclass(frozen=True)
class Mask:
    labels: NDArray[np.uint8]  # (H, W), with IGNORED_PIXEL
    name: str = "its mask"  # for error messages
    is_upright: bool = False  # its file has an EXIF orientation of its own, which has been applied


MaskReader = Callable[[], Mask]  # a source's target of kind "masks", so that reading an image does not read its mask


@dataclass(frozen=True)
class Boxes:
    """A source's target of kind "boxes"."""

    corners: NDArray[Any]  # (K, 4), xyxy
    labels: NDArray[np.int64]
    is_crowd: NDArray[Any] | None = None
    image_size: tuple[int, ...] | None = None  # the height and width that the annotation states
    is_relative: bool = False  # `corners` are fractions of the upright image's sides


def decode_target(kind: TargetKind, target: Any, image: Any, inputs: Preprocessing) -> Any:
    """Return one row of `Split.read_targets`, for a target and an image as `SourceSplit.read` returns them."""
    match kind:
        case "none":
            return np.int64(0)
        case "classes" | "arrays":
            return convert_array(target)
        case "multi-label":
            return convert_indicators(target)
        case "masks":
            return _decode_mask(target(), image, inputs)
        case "boxes":
            return _decode_boxes(target, image, inputs)
        case "records":
            return _convert_record(target)
        case _:
            assert_never(kind)


def is_numeric(value: Any) -> bool:
    """Return whether `value` is a number, or converts to an array of numbers."""
    try:
        return np.asarray(value).dtype.kind in "biuf"
    except (ValueError, TypeError):  # a ragged sequence, or a tensor that NumPy cannot represent
        return False


def convert_to_array(value: Any) -> NDArray[Any]:
    """Return `value` as an array. A 1-bit Pillow image gives 0 and 1, where NumPy's view of it has the byte 255."""
    array = np.asarray(value)
    return array.view(np.uint8).clip(0, 1) if isinstance(value, Image.Image) and value.mode == "1" else array


def convert_array(value: Any) -> NDArray[Any]:
    """Return a numeric target as float32 or int64."""
    if not is_numeric(value):
        raise InputError(f"its target must be a number or an array of numbers, got {value!r:.60}")
    target = np.asarray(value)
    if not np.isfinite(target).all():
        raise InputError("its target is not finite")
    return target.astype(np.float32 if target.dtype.kind == "f" else np.int64)


def convert_box_format(value: Any) -> Any:
    """Return torchvision's BoundingBoxes as xyxy, and any other value unchanged."""
    if not hasattr(value, "canvas_size"):
        return value
    from torchvision.transforms.v2.functional import convert_bounding_box_format

    return convert_bounding_box_format(value, new_format="XYXY")


def convert_indicators(value: Any) -> NDArray[np.float32]:
    indicators = convert_array(value).astype(np.float32)
    if not ((indicators == 0) | (indicators == 1)).all():
        raise InputError(f"its target must hold only 0 and 1, as the other targets do, got {value!r:.60}")
    return indicators


def _convert_record(target: Any) -> Any:
    if not isinstance(target, Mapping):
        return convert_array(target)
    return {str(key): _convert_field(value) for key, value in target.items() if is_numeric(value)}


def _convert_field(value: Any) -> NDArray[Any]:
    """Return a value of a record. Instance masks keep their one byte per pixel."""
    array = np.asarray(value)
    return array if array.dtype in (np.bool_, np.uint8) and array.ndim >= 2 else convert_array(array)


def _decode_mask(mask: Mask, image: Any, inputs: Preprocessing) -> NDArray[np.uint8]:
    image_size = get_image_size(image)
    orientation = 1 if mask.is_upright else _find_pending_orientation(image, image_size, mask.labels.shape)
    labels = orient_mask(mask.labels, orientation)
    check_annotation_size(mask.name, labels.shape, image_size)
    return inputs.compute_geometry(image_size).transform_mask(labels)


def _decode_boxes(boxes: Boxes, image: Any, inputs: Preprocessing) -> dict[str, NDArray[Any]]:
    image_size = get_image_size(image)
    if boxes.is_relative:
        corners = boxes.corners * np.tile(image_size[::-1], 2)
    else:
        orientation = _find_pending_orientation(image, image_size, boxes.image_size)
        if boxes.image_size:
            check_annotation_size("its annotation", orient_size(boxes.image_size, orientation), image_size)
        corners = orient_boxes(boxes.corners, orientation, image_size)
    corners = inputs.compute_geometry(image_size).transform_boxes(corners)
    is_visible = (corners[:, 2:] > corners[:, :2]).all(1)
    record: dict[str, NDArray[Any]] = {"boxes": corners[is_visible], "labels": boxes.labels[is_visible]}
    if boxes.is_crowd is not None:
        record["iscrowd"] = boxes.is_crowd[is_visible].astype(np.int64)
    return record


def _find_pending_orientation(image: Any, image_size: tuple[int, ...], annotated_size: tuple[int, ...] | None) -> int:
    """Return the image's EXIF orientation, or 1 if `annotated_size` shows that the annotation is upright already."""
    if not isinstance(image, str | Path):  # only files are rotated by their EXIF tag
        return 1
    with open_image(image) as file:
        orientation = get_orientation(file)
    is_upright = annotated_size == image_size != orient_size(image_size, orientation)
    return 1 if is_upright else orientation


def check_annotation_size(name: str, size: tuple[int, ...], image_size: tuple[int, ...]) -> None:
    if size != image_size:
        raise InputError(f"{name} is {size[1]}x{size[0]} pixels, and the image is {image_size[1]}x{image_size[0]}")
