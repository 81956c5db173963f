"""Splits a study's data set, and numbers its classes as the study or the model does."""

from dataclasses import replace

from layers.errors import InputError
from search.baseline.class_order import apply_class_order, find_numbered_order
from search.baseline.records import StatusCallback
from search.config.study import DataSection
from search.data.image_directory import normalize_class_name
from search.data.source import DatasetSource, reorder_classes
from search.data.splitting import split_dataset

_MAX_LISTED_CLASSES = 8


def split_source(
    source: DatasetSource, data: DataSection, report: StatusCallback, *, is_trained: bool, deduplicate: bool = True
) -> DatasetSource:
    return split_dataset(
        source,
        data.validation,
        data.limit,
        data.seed,
        trained=is_trained,
        deduplicate=deduplicate,
        report=lambda fraction: report(f"Finding copies: {fraction:.0%}"),
    )


def order_classes(
    source: DatasetSource, stated_classes: tuple[str, ...] | None, model_classes: tuple[str, ...]
) -> DatasetSource:
    """Return `source` in the order of `stated_classes`, or else of `model_classes` if they include all its classes."""
    names = tuple(map(normalize_class_name, stated_classes or model_classes))
    if not source.classes or not names or names == source.classes:
        return source
    if stated_classes and len(set(names)) < len(names):
        raise InputError("names a class twice.", key="data.classes")
    missing_names = sorted(set(source.classes) - set(names))
    if not missing_names:
        return reorder_classes(source, names)
    if numbered_order := find_numbered_order(source.classes, len(names)):  # the data's classes are indices into `names`
        return replace(apply_class_order(source, numbered_order, len(names)), classes=names)
    if stated_classes:
        listed_names = ", ".join(missing_names[:_MAX_LISTED_CLASSES])
        raise InputError(f"must hold every class of the data, and lacks {listed_names}.", key="data.classes")
    return source
