"""The records that describe a data set before its images are decoded."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from layers.errors import InputError, Problem
from search.config.kinds import TargetKind

SPLITS = ("train", "validation", "test")
MAX_CLASSES = 100_000
_MAX_LISTED_ERRORS = 10
_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


@dataclass(frozen=True)
class SourceSplit:
    """A selection of a data set's items. `read` and `name` take an item index, which `index` gives for each row."""

    read: Callable[[int], tuple[Any, Any]]  # returns an image, and its class or other target
    name: Callable[[int], str]  # for error messages
    labels: NDArray[np.int64]  # all zero where the targets are not classes
    index: NDArray[np.int64] | None = None  # None if the rows are all items, in order
    groups: NDArray[np.int64] | None = None  # equal for copies of one image, in all parts of a source
    has_targets: bool = True
    strata: NDArray[np.int64] | None = None  # replace `labels` in stratified sampling, for other targets than classes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> Self:
        groups = None if self.groups is None else self.groups[rows]
        strata = None if self.strata is None else self.strata[rows]
        return replace(self, labels=self.labels[rows], index=self.item_indices[rows], groups=groups, strata=strata)

    @property
    def stratum_labels(self) -> NDArray[np.int64]:
        return self.labels if self.strata is None else self.strata

    @property
    def item_indices(self) -> NDArray[np.int64]:
        return np.arange(len(self)) if self.index is None else self.index

    @property
    def distinct_count(self) -> int:
        """The number of images, with all copies of one image counted once."""
        return len(self) if self.groups is None else len(np.unique(self.groups))

    def drop_targets(self) -> Self:
        def read_image(index: int) -> tuple[Any, None]:
            return self.read(index)[0], None

        return replace(self, read=read_image, labels=np.zeros_like(self.labels), has_targets=False, strata=None)

    def get_item_index(self, row: int) -> int:
        return row if self.index is None else int(self.index[row])

    def compute_selection_digest(self) -> str:
        """Return a digest of the item indices and the labels."""
        return hashlib.sha256(np.array([self.item_indices, self.labels]).data).hexdigest()

    def describe_read_error(self, row: int, error: Exception) -> str:
        return describe_read_error(self.name(self.get_item_index(row)), error)


@dataclass(frozen=True)
class DatasetSource:
    parts: dict[str, SourceSplit]  # by split name
    classes: tuple[str, ...]  # empty where the targets are not classes
    fingerprint: str | None = None  # changes whenever the images may have; None if that is unknown without reading them
    is_grey: bool = False
    notes: tuple[str, ...] = ()
    validation_seen: bool = False  # trained weights may have seen these images
    test_seen: bool = False
    target_kind: TargetKind = "classes"  # "none" only if no split has targets
    target_names: tuple[str, ...] = ()  # of the classes of multi-label targets, masks and boxes, if they are known
    target_class_count: int = 0  # of those three kinds: the number of names, or else the largest label plus 1
    withholds_train_targets: bool = False  # `split_dataset` drops them once the splits are made
    # The results of `find_copy_groups` by cache key, since a source may be split more than once.
    group_cache: dict[str, NDArray[np.int64]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def has_train_targets(self) -> bool:
        """Whether training may use targets. If not, the other splits have them unless `target_kind` is "none"."""
        return self.parts["train"].has_targets and not self.withholds_train_targets

    def get_target_kind(self, split: str) -> TargetKind:
        """Return the form of one split's targets, which is "none" if it has none."""
        return self.target_kind if self.parts[split].has_targets else "none"


def describe_source(source: DatasetSource) -> list[str]:
    """Return a line with the image and class counts, followed by the source's notes."""
    summary = "Images: " + ", ".join(f"{len(part):,} {split}" for split, part in source.parts.items())
    if source.classes:
        summary += f", in {len(source.classes):,} classes"
    elif source.target_class_count:
        targets = "several labels" if source.target_kind == "multi-label" else source.target_kind
        summary += f", with {targets} of {source.target_class_count:,} classes"
    if source.target_kind == "none":
        summary += ", without labels"
    elif not source.has_train_targets:
        summary += ". Training uses no labels"
    return [summary, *source.notes]


def describe_read_error(name: str, error: Exception) -> str:
    return f"{name} cannot be read: {str(error).rstrip('.')}."


def raise_errors(errors: list[str], key: str = "") -> None:
    """Raise an InputError that lists the first of `errors`, if there are any."""
    if not errors:
        return
    messages = errors[:_MAX_LISTED_ERRORS]
    if len(errors) > _MAX_LISTED_ERRORS:
        messages.append(f"... and {len(errors) - _MAX_LISTED_ERRORS:,} more.")
    raise InputError.from_problems(Problem(message, key) for message in messages)


def drop_all_targets(source: DatasetSource) -> DatasetSource:
    parts = {split: part.drop_targets() for split, part in source.parts.items()}
    return DatasetSource(parts, (), source.fingerprint, source.is_grey, source.notes, target_kind="none")


def parse_split_name(name: str) -> str | None:
    """Return the member of SPLITS for which `name` is an alias, if there is one."""
    return next((split for split, aliases in _SPLIT_ALIASES.items() if name.lower() in aliases), None)


def resolve_class_names(names: Sequence[Any] | None, parts: dict[str, SourceSplit]) -> tuple[str, ...]:
    """Validate the labels, and return `names` as strings. Without `names`, the classes are named by their labels."""
    labels = np.concatenate([part.labels for part in parts.values()])
    if labels.min() < 0 or labels.max() >= MAX_CLASSES:
        raise InputError(f"a class must be an integer from 0 to {MAX_CLASSES - 1:,}, got {labels.min()} or more.")
    class_count = 1 + int(labels.max())
    classes = tuple(map(str, range(class_count) if names is None else names))
    if not 2 <= class_count <= len(classes):
        raise InputError(f"needs two classes or more and a name for each, got {class_count} and {len(classes)} names.")
    return classes


def reorder_classes(source: DatasetSource, classes: tuple[str, ...]) -> DatasetSource:
    """Return `source` with labels that are indices into `classes`, which must contain all of `source.classes`."""
    indices_by_name = {name: index for index, name in enumerate(classes)}
    new_labels = np.array([indices_by_name[name] for name in source.classes])
    parts = {split: replace(part, labels=new_labels[part.labels]) for split, part in source.parts.items()}
    return replace(source, parts=parts, classes=classes)
