"""Infers the kind of the targets of a data set from code, and adapts its masks, boxes and multi-label targets."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from layers.errors import InputError
from search.config.kinds import TargetKind
from search.config.study import DataSection
from search.data.boxes import parse_box_label
from search.data.image_files import IMAGE_SUFFIXES
from search.data.masks import MaskEncoding, list_distinct_values, read_mask_values, summarize_masks
from search.data.parallel import ProgressCallback, map_items, scale_report
from search.data.preprocessing import get_image_size
from search.data.sampling import compute_rarest_class_strata
from search.data.source import DatasetSource, SourceSplit
from search.data.targets import Boxes, convert_array, convert_box_format, convert_indicators, is_numeric

Result = TypeVar("Result")


def is_class_label(target: Any) -> bool:
    return is_numeric(target) and np.asarray(target).dtype.kind in "biu" and np.size(np.asarray(target)) == 1


def infer_target_kind(items: Sequence[tuple[Any, Any]], data: DataSection, has_custom_loss: bool) -> TargetKind:
    """Return the kind of the targets of a sample of items. A custom loss keeps targets of one shape as they are."""
    image, first_target = items[0]
    if isinstance(first_target, Mapping):
        if "boxes" in first_target and "labels" in first_target:
            return "boxes"
        if any(map(is_numeric, first_target.values())):
            return "records"
    if isinstance(first_target, str | os.PathLike) and os.fspath(first_target).lower().endswith(tuple(IMAGE_SUFFIXES)):
        return "masks"
    for _, target in items:
        if not is_numeric(target):
            rule = (
                "a target must be a number, an array of numbers, a mask, or a dict of arrays such as boxes and labels"
            )
            raise InputError(f"{rule}, got {target!r:.60}.")
    targets = [np.asarray(target) for _, target in items]
    has_one_shape = len({target.shape for target in targets}) == 1
    if is_class_label(first_target) and (has_one_shape or all(target.size == 1 for target in targets)):
        return "classes"
    has_mask_keys = bool(data.mask_values or data.ignore_index)
    if has_one_shape and has_custom_loss and not has_mask_keys:
        return "arrays"
    if (has_mask_keys and targets[0].ndim >= 2) or _is_mask(first_target, image):
        return "masks"
    if not has_one_shape:
        return "records"
    return "multi-label" if _are_indicators(np.stack(targets)) else "arrays"


def create_mask_source(
    parts: dict[str, SourceSplit], data: DataSection, report: ProgressCallback | None
) -> DatasetSource:
    encoding = MaskEncoding.from_config(data)
    values = _scan_targets(
        parts, lambda mask: list_distinct_values(read_mask_values(mask, encoding.reads_colors)[0]), report
    )
    summary = summarize_masks(encoding, values, partial(_describe_position, parts))
    parts = _adapt_parts(parts, lambda mask: partial(summary.encoding.read_mask, mask), summary.strata)
    return DatasetSource(
        parts,
        (),
        notes=(summary.note,),
        target_kind="masks",
        target_names=encoding.names,
        target_class_count=summary.class_count,
    )


def create_box_source(
    parts: dict[str, SourceSplit], data: DataSection, report: ProgressCallback | None
) -> DatasetSource:
    label_lists = _scan_targets(parts, lambda target: np.unique(_convert_boxes(target).labels).tolist(), report)
    label_count = 1 + max((label for labels in label_lists for label in labels), default=-1)
    names = data.classes or ()
    if names and label_count > len(names):
        raise InputError(f"has boxes with the label {label_count - 1}, and data.classes has only {len(names)} names.")
    parts = _adapt_parts(parts, _convert_boxes, compute_rarest_class_strata(label_lists))
    return DatasetSource(
        parts, (), target_kind="boxes", target_names=names, target_class_count=len(names) or label_count
    )


def create_multi_label_source(
    parts: dict[str, SourceSplit], class_count: int, names: Sequence[str] | None, report: ProgressCallback | None
) -> DatasetSource:
    if names and len(names) != class_count:
        raise InputError(f"has targets for {class_count} classes, and data.classes has {len(names)} names.")
    label_lists = _scan_targets(parts, lambda target: np.flatnonzero(convert_indicators(target)).tolist(), report)
    parts = _adapt_parts(parts, lambda target: target, compute_rarest_class_strata(label_lists))
    return DatasetSource(
        parts, (), target_kind="multi-label", target_names=tuple(names or ()), target_class_count=class_count
    )


def _is_mask(target: Any, image: Any) -> bool:
    array = np.asarray(target)
    if isinstance(target, Image.Image) and target.mode != "F":
        shape = array.shape[:2]
    elif array.dtype.kind in "biu" and array.ndim in (2, 3):
        shape = array.shape[1:] if len(array) == 1 and array.ndim == 3 else array.shape
        shape = shape[:2] if shape[2:] == (1,) else shape
    else:
        return False
    return shape in (size := get_image_size(image), size[::-1])  # the image's file may be rotated by its EXIF tag


def _are_indicators(targets: NDArray[Any]) -> bool:
    """Return whether the rows are vectors of 0 and 1, other than one-hot ones."""
    is_binary = targets.ndim == 2 and targets.shape[1] > 1 and bool(np.isin(targets, (0, 1)).all())
    return is_binary and bool((targets.sum(1) != 1).any())


def _convert_boxes(target: Any) -> Boxes:
    if not isinstance(target, Mapping) or not {"boxes", "labels"} <= target.keys():
        raise InputError(f"its target must be a dict with boxes and labels, got {target!r:.60}")
    corners = convert_array(convert_box_format(target["boxes"]))
    labels = np.array([parse_box_label(label) for label in convert_array(target["labels"]).ravel()], np.int64)
    if corners.size != 4 * len(labels) or (corners.size and corners.shape[-1] != 4):
        raise InputError(f"its boxes must have the shape ({len(labels)}, 4) for its labels, got {corners.shape}")
    corners = corners.reshape(-1, 4)
    if (is_reversed := (corners[:, 2:] < corners[:, :2]).any(1)).any():
        raise InputError(f"its boxes must be [left, top, right, bottom], got {corners[is_reversed][0].tolist()}")
    is_crowd = convert_array(target["iscrowd"]).ravel() if "iscrowd" in target else None
    if is_crowd is not None and len(is_crowd) != len(labels):
        raise InputError(f"its iscrowd must have a value for each of {len(labels)} boxes, got {len(is_crowd)}")
    return Boxes(corners, labels, is_crowd)


def _list_labelled_parts(parts: dict[str, SourceSplit]) -> dict[str, SourceSplit]:
    return {split: part for split, part in parts.items() if part.has_targets}


def _scan_targets(
    parts: dict[str, SourceSplit], summarize: Callable[[Any], Result], report: ProgressCallback | None
) -> list[Result]:
    """Return the summary of each target of the splits that have targets, in order."""
    labelled_parts = _list_labelled_parts(parts).values()
    results: list[Result] = []
    for part in labelled_parts:
        part_report = scale_report(report, len(results), len(part), sum(map(len, labelled_parts)))
        results += map_items(partial(_summarize_target, part, summarize), part.name, len(part), part_report)
    return results


def _summarize_target(part: SourceSplit, summarize: Callable[[Any], Result], index: int) -> Result:
    return summarize(part.read(index)[1])


def _describe_position(parts: dict[str, SourceSplit], position: int) -> str:
    """Return the name of the item at an index of `_scan_targets`' result."""
    for part in _list_labelled_parts(parts).values():
        if position < len(part):
            break
        position -= len(part)
    return part.name(position)


def _adapt_parts(
    parts: dict[str, SourceSplit], convert: Callable[[Any], Any], strata: NDArray[np.int64]
) -> dict[str, SourceSplit]:
    """Return `parts` with converted targets, and with `strata`, which are in the order of `_scan_targets`."""
    adapted = dict(parts)
    for split, part in _list_labelled_parts(parts).items():
        part_strata, strata = np.split(strata, [len(part)])
        adapted[split] = replace(part, read=partial(_read_converted_item, part, convert), strata=part_strata)
    return adapted


def _read_converted_item(part: SourceSplit, convert: Callable[[Any], Any], index: int) -> tuple[Any, Any]:
    image, target = part.read(index)
    return image, convert(target)
