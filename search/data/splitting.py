"""Splits a source into training, validation and test images."""

from dataclasses import replace

import numpy as np

from layers.errors import InputError
from search.data.duplicates import find_copy_groups
from search.data.parallel import ProgressCallback
from search.data.sampling import compute_stratified_order, rank_within_class
from search.data.source import SPLITS, DatasetSource, SourceSplit
from search.data.split_overlap import separate_splits

_MIN_TRAIN_SIZE = 10  # for other splits to be taken from it
_MIN_SPLIT_SIZE = 2
_DEFAULT_HELD_OUT_SIZE = 2000
_DEFAULT_MAX_VALIDATION_SIZE = 5000  # every trial is scored on all validation images


def split_dataset(
    source: DatasetSource,
    validation: int | None,
    limit: int | None,
    seed: int,
    *,
    trained: bool = False,
    deduplicate: bool = False,
    report: ProgressCallback | None = None,
) -> DatasetSource:
    """Return a source with all three splits, each shuffled so that every prefix has the classes in proportion.

    `validation` and `limit` are the study's `data.validation` and `data.limit`. With `trained`, the model may have seen
    the training images, so validation and test images come from the other splits if there are any. With `deduplicate`,
    all copies of an image are in one split. Where only the held-out images have targets, they supply both splits.
    """
    parts = {split: part[compute_stratified_order(part.stratum_labels, seed)] for split, part in source.parts.items()}
    train_size = len(parts["train"])
    if train_size < _MIN_TRAIN_SIZE and "validation" not in parts:
        raise InputError(
            f"needs {_MIN_TRAIN_SIZE} training images or more, or a validation split, got {train_size}.",
            key="data.name",
        )
    notes = list(source.notes)
    seen_splits: set[str] = set()
    if deduplicate:
        if limit:  # skips the images that no split can use, with a margin for copies
            max_size = 2 * limit + 5 * (validation or _DEFAULT_HELD_OUT_SIZE)
            parts = {split: part[:max_size] for split, part in parts.items()}
        groups = find_copy_groups(replace(source, parts=parts), report)
        parts = {split: replace(part, groups=groups[split]) for split, part in parts.items()}
        separation = separate_splits(parts, trained)
        parts = separation.parts
        notes += separation.notes
        seen_splits.update(separation.overlapping_splits)

    max_validation_size = validation or _DEFAULT_MAX_VALIDATION_SIZE
    if halved_split := _select_split_to_halve(parts, trained):
        parts |= _halve_split(parts[halved_split], max_validation_size, seed)
        notes.append(_describe_halving(halved_split, parts))
        if seen_splits:
            seen_splits = {"validation", "test"}
    missing_splits = [split for split in SPLITS if split not in parts]
    if missing_splits:
        parts |= _hold_out_from_train(parts["train"], missing_splits, validation, seed)
        seen_splits.update(missing_splits)

    for split in SPLITS:
        if len(parts[split]) < _MIN_SPLIT_SIZE:
            raise InputError(
                f"has too few images for the {split} split, which needs {_MIN_SPLIT_SIZE} or more.", key="data.name"
            )
    if source.withholds_train_targets:
        parts["train"] = parts["train"].drop_targets()
    max_sizes = {"train": limit, "validation": max_validation_size, "test": limit}
    return replace(
        source,
        parts={split: parts[split][: max_sizes[split]] for split in SPLITS},
        notes=tuple(notes),
        validation_seen=trained and "validation" in seen_splits,
        test_seen="test" in seen_splits and (trained or "test" not in missing_splits),
    )


def limit_shots(source: DatasetSource, shots: int | None) -> DatasetSource:
    """Return `source` with only the first `shots` training images of each class. None keeps them all."""
    if not shots:
        return source
    if not source.classes:
        raise InputError("needs data whose targets are classes.", key="data.shots")
    if not source.has_train_targets:
        raise InputError("needs the labels of the training images.", key="data.shots")
    train = source.parts["train"]
    return replace(source, parts=source.parts | {"train": train[rank_within_class(train.labels) < shots]})


def _select_split_to_halve(parts: dict[str, SourceSplit], trained: bool) -> str | None:
    """Return the name of the only held-out split, if it must supply both the validation and the test images."""
    held_out_splits = [split for split in parts if split != "train"]
    if held_out_splits == ["validation"]:
        return "validation"
    if held_out_splits == ["test"] and parts["test"].has_targets and not parts["train"].has_targets:
        return "test"
    if trained and held_out_splits == ["test"] and parts["test"].distinct_count >= 2 * _MIN_SPLIT_SIZE:
        return "test"
    return None


def _halve_split(part: SourceSplit, max_validation_size: int, seed: int) -> dict[str, SourceSplit]:
    distinct = _drop_copies(part, seed)
    validation_size = min(max_validation_size, len(distinct) // 2)
    return {"validation": distinct[:validation_size], "test": distinct[validation_size:]}


def _describe_halving(halved_split: str, parts: dict[str, SourceSplit]) -> str:
    if halved_split == "test":
        image_count = len(parts["validation"])
        has_only_test_targets = parts["test"].has_targets and not parts["train"].has_targets
        reason = (
            "training images have no labels" if has_only_test_targets else "model may have seen the training images"
        )
        return f"The {reason}, so {image_count:,} test images are used for validation"
    return f"With no test split, {len(parts['test']):,} of the validation images are kept back for it"


def _hold_out_from_train(train: SourceSplit, splits: list[str], size: int | None, seed: int) -> dict[str, SourceSplit]:
    """Return `splits`, with `size` distinct images each, and a training split without their copies."""
    if size and 2 * size * len(splits) > len(train):
        max_fraction = "half" if len(splits) == 1 else "a quarter"
        raise InputError(
            f"must be at most {max_fraction} of the {len(train)} training images, got {size}.", key="data.validation"
        )
    if train.distinct_count < _MIN_TRAIN_SIZE:  # too few to fill the splits
        train = replace(train, groups=None)
    distinct = _drop_copies(train, seed)
    size = min(size, len(distinct) // (2 * len(splits))) if size else min(_DEFAULT_HELD_OUT_SIZE, len(distinct) // 5)
    parts = {split: distinct[index * size : (index + 1) * size] for index, split in enumerate(splits)}
    held_out_count = size * len(splits)
    if train.groups is None or distinct.groups is None:
        return parts | {"train": train[held_out_count:]}
    return parts | {"train": train[~np.isin(train.groups, distinct.groups[:held_out_count])]}


def _drop_copies(part: SourceSplit, seed: int) -> SourceSplit:
    """Return one image of each group, in an order whose prefixes have the classes in proportion."""
    if part.groups is None or part.distinct_count == len(part):
        return part
    _, first_rows = np.unique(part.groups, return_index=True)
    distinct = part[np.sort(first_rows)]
    return distinct[compute_stratified_order(distinct.stratum_labels, seed)]
