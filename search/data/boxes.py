"""Collects the boxes of a directory's images in flat arrays, and creates their source."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.errors import InputError
from search.data.class_numbering import find_stated_labels
from search.data.file_listing import FileListing
from search.data.layout import create_annotated_splits
from search.data.sampling import compute_rarest_class_strata
from search.data.source import MAX_CLASSES, DatasetSource
from search.data.targets import Boxes
from search.system.cache import compute_digest

MAX_BOXES = 20_000_000


@dataclass
class BoxTable:
    """A row for each box, since a million dicts would use more memory than the model."""

    is_relative: bool  # as in `Boxes`
    has_crowd_flags: bool = False
    names: dict[int, str] = field(default_factory=dict)  # by label; empty if they are unknown
    item_splits: dict[int, str] = field(default_factory=dict)  # of the annotated images, with or without boxes
    image_sizes: dict[int, tuple[int, int]] = field(default_factory=dict)
    _items: "array[int]" = field(default_factory=lambda: array("q"))
    _corners: "array[float]" = field(default_factory=lambda: array("d"))
    _labels: "array[int]" = field(default_factory=lambda: array("q"))
    _crowd_flags: "array[int]" = field(default_factory=lambda: array("B"))

    def add_box(self, item: int, corners: Sequence[float], label: int, is_crowd: bool = False) -> None:
        if self.names and label not in self.names:
            raise InputError(
                f"the class {label} has no name. The names are for {min(self.names)} to {max(self.names)}."
            )
        if len(self._items) == MAX_BOXES:
            raise InputError(f"a data set may have {MAX_BOXES:,} boxes, and this one has more.")
        self._items.append(item)
        self._corners.extend(corners)
        self._labels.append(label)
        self._crowd_flags.append(is_crowd)

    def create_source(
        self, images: FileListing, annotations_digest: str, stated_classes: Sequence[str] | None, notes: list[str]
    ) -> DatasetSource:
        if not self._items:
            raise InputError("the annotations have no boxes. For images without targets, set `data.labels: none`.")
        order = np.argsort(self._items, kind="stable")
        offsets = np.searchsorted(np.asarray(self._items)[order], np.arange(len(images) + 1))
        corners = np.reshape(self._corners, (-1, 4))[order]
        if not self.is_relative and corners.max() <= 1:
            raise InputError("the boxes must be in pixels, and none of their coordinates is above 1.")
        crowd_flags = np.asarray(self._crowd_flags)[order] if self.has_crowd_flags else None
        labels, names = number_box_classes(np.asarray(self._labels)[order], self.names, stated_classes)
        image_sizes, is_relative = self.image_sizes, self.is_relative

        def read_boxes(index: int) -> Boxes:
            rows = slice(offsets[index], offsets[index + 1])
            is_crowd = None if crowd_flags is None else crowd_flags[rows]
            return Boxes(corners[rows], labels[rows], is_crowd, image_sizes.get(index), is_relative)

        strata = compute_rarest_class_strata([labels[start:end].tolist() for start, end in pairwise(offsets)])
        parts, split_notes = create_annotated_splits(images, self.item_splits, read_boxes, strata=strata)
        return DatasetSource(
            parts,
            (),
            compute_digest(images.fingerprint, annotations_digest, names),
            notes=(f"Boxes: {len(labels):,}", *notes, *split_notes),
            target_kind="boxes",
            target_names=names,
            target_class_count=len(names) or 1 + int(labels.max()),
        )


def parse_box_label(value: Any) -> int:
    """Return a class number, which may be written as 3, 3.0 or "3"."""
    try:
        label = float(value)
    except (TypeError, ValueError, OverflowError):
        label = -1
    if not (0 <= label < MAX_CLASSES and label == int(label)):
        raise InputError(f"a class must be an integer from 0 to {MAX_CLASSES - 1:,}, got {value!s:.40}.")
    return int(label)


def number_box_classes(
    labels: NDArray[np.int64], names: Mapping[int, str], stated_classes: Sequence[str] | None
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Return the labels and the names that they index. Only `stated_classes` changes a label."""
    if not stated_classes:
        return labels, tuple(names.get(label, str(label)) for label in range(max(names, default=-1) + 1))
    used_labels, positions = np.unique(labels, return_inverse=True)
    used_names = {label: names.get(label, str(label)) for label in used_labels.tolist()}
    new_labels = np.array(list(find_stated_labels(used_names, stated_classes).values()), np.int64)
    return new_labels[positions], tuple(stated_classes)
