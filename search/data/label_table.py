"""Reads a directory of images whose labels, one or several to an image, are in a CSV file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from layers.error_context import error_location
from layers.errors import InputError
from layers.options import suggest_match
from search.config.study import DataSection
from search.data.class_numbering import clean_class_name, find_stated_labels
from search.data.csv_table import MAX_TABLE_BYTES, Row, Table, parse_table
from search.data.file_listing import FileListing, describe_first, read_text_file
from search.data.file_matching import ImageFinder
from search.data.label_cells import parse_indicator, parse_label_cells, sort_class_names
from search.data.layout import create_annotated_splits, find_path_split, list_images
from search.data.sampling import compute_rarest_class_strata
from search.data.source import MAX_CLASSES, DatasetSource, parse_split_name
from search.system.cache import compute_digest, compute_file_digest

_LABEL_HEADER = re.compile(r"(label|tag|target)s?|class(es)?|categor(y|ies)|(class|label|category)[ _-]?(name|id)s?")
_SPLIT_HEADER = re.compile(r"(data[ _-]?)?(split|set|subset|partition)")


@dataclass
class _ImageLabels:
    names: dict[int, set[str]] = field(default_factory=dict)  # by item index
    splits: dict[int, str] = field(default_factory=dict)
    first_rows: dict[int, Row] = field(default_factory=dict)
    column_classes: list[str] = field(default_factory=list)  # the headers of 0/1 columns


def read_label_table(root: Path, path: Path, data: DataSection) -> DatasetSource:
    text = read_text_file(path, MAX_TABLE_BYTES)
    finder = ImageFinder(list_images(root))
    with error_location(str(path)):
        table = parse_table(text, finder)
        split_column = _find_split_column(table)
        columns = _find_label_columns(table, split_column, data.label_columns)
        labels = _collect_labels(table, finder, split_column, columns, data.label_separator)
        column_names = ", ".join(map(table.get_column_name, columns))
        note = (
            f"{path.name}: images in column {table.get_column_name(table.image_column)}, labels in {column_names:.80}"
        )
        digest = compute_digest(compute_file_digest(path), data.label_columns, data.label_separator, data.classes)
        return _create_source(finder.images, labels, data.classes, digest, [note, *_describe_rare_classes(labels)])


def _find_split_column(table: Table) -> int | None:
    for column in range(max(len(row.cells) for row in table.rows)):
        values = {row.get_cell(column) for row in table.rows} - {""}
        name = table.get_column_name(column).lower()
        has_split_values = bool(values) and all(map(parse_split_name, values))
        if column != table.image_column and (_SPLIT_HEADER.fullmatch(name) or has_split_values):
            return column
    return None


def _find_label_columns(table: Table, split_column: int | None, stated_names: Sequence[str] | None) -> list[int]:
    widest_row = max(table.rows, key=lambda row: len(row.cells))
    if table.header and len(widest_row.cells) > len(table.header.cells) and not stated_names:
        raise widest_row.create_error(
            f"has {len(widest_row.cells)} cells, and the header has {len(table.header.cells)}. Put several labels in "
            "one cell in quotes, or name the columns by their numbers in data.label_columns."
        )
    column_count = max(len(widest_row.cells), len(table.header.cells) if table.header else 0)
    columns = [column for column in range(column_count) if column not in (table.image_column, split_column)]
    if stated_names:
        return [_find_stated_column(table, columns, name) for name in stated_names]
    if table.header:
        columns = [column for column in columns if table.header.get_cell(column)]  # pandas's index has no header
    if _has_indicators(table, columns):
        return columns
    columns = [column for column in columns if any(row.get_cell(column) for row in table.rows)]
    named_columns = [column for column in columns if _LABEL_HEADER.fullmatch(table.get_column_name(column).lower())]
    if len(named_columns or columns) == 1:
        return named_columns or columns
    if not columns:
        raise table.rows[0].create_error("has an image and no label. Separate them by a comma, a semicolon or a tab.")
    raise (table.header or widest_row).create_error(
        f"the labels may be in any of the columns {', '.join(map(table.get_column_name, columns)):.200}. "
        f"Name one or several as data.label_columns.{_describe_invalid_indicator(table, columns)}"
    )


def _find_stated_column(table: Table, columns: list[int], name: str) -> int:
    columns_by_name = {str(column + 1): column for column in columns}
    columns_by_name |= {table.get_column_name(column): column for column in columns}
    if name not in columns_by_name:
        suggestion = suggest_match(name, list(map(table.get_column_name, columns)))
        raise InputError(f"has no label column {name}, which data.label_columns names. {suggestion}")
    return columns_by_name[name]


def _list_distinct_cells(table: Table, columns: list[int]) -> dict[str, Row]:
    """Return the first row of each distinct cell of `columns`, other than the empty one."""
    first_rows: dict[str, Row] = {}
    for row in table.rows:
        for column in columns:
            first_rows.setdefault(row.get_cell(column), row)
    first_rows.pop("", None)
    return first_rows


def _has_indicators(table: Table, columns: list[int]) -> bool:
    """Return whether there is one 0/1 column for each class."""
    return len(columns) > 1 and None not in map(parse_indicator, _list_distinct_cells(table, columns))


def _describe_invalid_indicator(table: Table, columns: list[int]) -> str:
    """Return a sentence on the first cell that is not 0 or 1, if most cells of the first row are."""
    first_indicators = [parse_indicator(table.rows[0].get_cell(column)) for column in columns]
    if 2 * first_indicators.count(None) >= len(columns) and not any(first_indicators):
        return ""
    cell, row = next(item for item in _list_distinct_cells(table, columns).items() if parse_indicator(item[0]) is None)
    return f" A column for each class must hold 0 or 1, and line {row.line_number} has {cell:.40}."


def _collect_labels(
    table: Table, finder: ImageFinder, split_column: int | None, columns: list[int], separator: str | None
) -> _ImageLabels:
    labels = _ImageLabels()
    first_rows = _list_distinct_cells(table, columns)
    if _has_indicators(table, columns):
        labels.column_classes = _list_column_classes(table, columns)
        set_cells = set(filter(parse_indicator, first_rows))
        named_columns = list(zip(labels.column_classes, columns, strict=True))
        row_names = (
            [name for name, column in named_columns if row.get_cell(column) in set_cells] for row in table.rows
        )
    else:
        names_by_cell: dict[str, list[str]] = parse_label_cells(first_rows, separator) | {"": []}
        row_names = ([name for column in columns for name in names_by_cell[row.get_cell(column)]] for row in table.rows)
    for row, names in zip(table.rows, row_names, strict=True):
        item, split = _find_row_image(row, table.image_column, split_column, finder)
        first_row = labels.first_rows.setdefault(item, row)
        if labels.splits.setdefault(item, split) != split:
            raise row.create_error(
                f"has an image for the {split} split that line {first_row.line_number} has for another."
            )
        if first_row is not row:
            _check_same_image(first_row, row, table.image_column, finder.images.get_relative_path(item))
        labels.names.setdefault(item, set()).update(names)
    if table.header and not labels.column_classes:
        _check_header(table, table.header, columns, finder, first_rows)
    return labels


def _list_column_classes(table: Table, columns: list[int]) -> list[str]:
    if not table.header:
        return [str(index) for index in range(len(columns))]
    names = [clean_class_name(table.get_column_name(column)) for column in columns]
    if len(set(names)) < len(names):
        raise table.header.create_error("names a class twice.")
    return names


def _find_row_image(row: Row, image_column: int, split_column: int | None, finder: ImageFinder) -> tuple[int, str]:
    """Return the item index and the split of a row's image."""
    split_name = "" if split_column is None else row.get_cell(split_column)
    split = parse_split_name(split_name)
    if split_name and not split:
        raise row.create_error(f"the split must be train, validation or test, got {split_name:.40}.")
    if not row.get_cell(image_column):
        raise row.create_error(f"has no image in column {image_column + 1}.")
    try:
        item = finder.find_image(row.get_cell(image_column), split)
    except InputError as error:
        raise row.create_error(str(error)) from None
    return item, split or find_path_split(finder.images.get_relative_path(item)) or "train"


def _check_same_image(first_row: Row, row: Row, image_column: int, relative_path: str) -> None:
    """Raise if two rows that resolve to one file, such as a/1.jpg and b/1.jpg to 1.jpg, mean different images."""
    names = [each_row.get_cell(image_column) for each_row in (first_row, row)]
    first_directories, directories = (re.split(r"[/\\]", name)[-2:-1] for name in names)
    if first_directories and directories and first_directories != directories:
        raise row.create_error(f"{names[1]} and {names[0]} of line {first_row.line_number} both match {relative_path}.")


def _check_header(table: Table, header: Row, columns: list[int], finder: ImageFinder, cells: dict[str, Row]) -> None:
    """Raise if the supposed header has a label of other rows, and so is the row of a missing image."""
    label = header.get_cell(columns[0])
    if label in cells and not _LABEL_HEADER.fullmatch(label.lower()):
        _find_row_image(header, table.image_column, None, finder)


def _describe_rare_classes(labels: _ImageLabels) -> list[str]:
    """Return a note on the classes of a single image, which are often typing errors."""
    image_counts = Counter(name for names in labels.names.values() for name in names)
    rare_classes = [
        f"{name:.40} (line {labels.first_rows[item].line_number})"
        for item, names in labels.names.items()
        for name in sorted(names)
        if image_counts[name] == 1
    ]
    return [f"Classes with one image: {describe_first(rare_classes[0], len(rare_classes))}"] if rare_classes else []


def _create_source(
    images: FileListing, labels: _ImageLabels, stated_classes: Sequence[str] | None, digest: str, table_notes: list[str]
) -> DatasetSource:
    classes = labels.column_classes or sort_class_names(set().union(*labels.names.values()))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(f"needs from 2 to {MAX_CLASSES:,} classes, got {len(classes):,}.")
    labelled_splits = {labels.splits[item] for item, names in labels.names.items() if names}
    item_splits = {item: split for item, split in labels.splits.items() if split in labelled_splits}
    label_counts = {len(labels.names[item]) for item in item_splits}
    fingerprint = compute_digest(images.fingerprint, digest)
    labels_by_name = {name: label for label, name in enumerate(classes)}

    # A row of zeros states that no class applies, whereas an empty cell among single labels is a missing label.
    if max(label_counts) == 1 and not (labels.column_classes and 0 in label_counts):
        item_splits = {item: split for item, split in item_splits.items() if labels.names[item]}
        class_labels = np.zeros(len(images), np.int64)
        class_labels[list(item_splits)] = [labels_by_name[min(labels.names[item])] for item in item_splits]
        parts, notes = create_annotated_splits(images, item_splits, lambda _: None, labels=class_labels)
        return DatasetSource(parts, tuple(classes), fingerprint, notes=(*table_notes, *notes))

    if stated_classes:
        stated_labels = find_stated_labels(dict(enumerate(classes)), stated_classes)
        labels_by_name = {name: stated_labels[label] for name, label in labels_by_name.items()}
    target_names = tuple(stated_classes or classes)
    label_lists = [[labels_by_name[name] for name in labels.names.get(item, ())] for item in range(len(images))]

    def read_indicators(item: int) -> NDArray[np.float32]:
        indicators = np.zeros(len(target_names), np.float32)
        indicators[label_lists[item]] = 1
        return indicators

    strata = compute_rarest_class_strata(label_lists)
    parts, notes = create_annotated_splits(images, item_splits, read_indicators, strata=strata)
    if line_numbers := [labels.first_rows[item].line_number for item in item_splits if len(label_lists[item]) > 1]:
        notes.insert(0, f"Images with several labels: {len(line_numbers):,}, the first in line {line_numbers[0]}")
    return DatasetSource(
        parts,
        (),
        fingerprint,
        notes=(*table_notes, *notes),
        target_kind="multi-label",
        target_names=target_names,
        target_class_count=len(target_names),
    )
