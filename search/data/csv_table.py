"""Parses a CSV file as spreadsheets save it, and finds its header and its column of images."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from layers.errors import InputError
from search.data.file_matching import ImageFinder
from search.data.image_files import IMAGE_SUFFIXES

MAX_TABLE_BYTES = 2**27
MAX_TABLE_ROWS = 2_000_000
_DELIMITERS = ",;\t| "
_SAMPLE_ROW_COUNT = 100
_IMAGE_HEADER = re.compile(r"(image|img|file|photo|picture)s?[ _-]?(name|path|id|file)?|(file)?path|id")


class Row(NamedTuple):
    line_number: int
    cells: list[str]  # stripped, without the empty ones at the end

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def create_error(self, message: str) -> InputError:
        return InputError(message, location=f"line {self.line_number}")


@dataclass(frozen=True)
class Table:
    header: Row | None
    rows: list[Row]
    image_column: int

    def get_column_name(self, column: int) -> str:
        """Return the column's header, or its number from 1."""
        return (self.header and self.header.get_cell(column)) or str(column + 1)


def parse_table(text: str, finder: ImageFinder) -> Table:
    """Return the rows of `text`. The delimiter, header and image column are those with which images are found."""
    samples = {delimiter: _read_sample(text, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(samples, key=lambda delimiter: _score_sample(samples[delimiter], finder))
    rows = list(islice(_iterate_rows(text, delimiter), MAX_TABLE_ROWS + 1))
    if len(rows) > MAX_TABLE_ROWS:
        raise InputError(f"has more than the limit of {MAX_TABLE_ROWS:,} rows.")
    if not rows:
        raise InputError("is empty.")
    image_column = _find_image_column(rows[:_SAMPLE_ROW_COUNT], finder)
    start = next(index for index, row in enumerate(rows) if _is_image_name(row.get_cell(image_column), finder))
    header = _find_header(rows[:start], image_column)
    # The header repeats where several files were concatenated.
    data_rows = rows[rows.index(header) + 1 if header else start :]
    return Table(header, [row for row in data_rows if not header or row.cells != header.cells], image_column)


def _iterate_rows(text: str, delimiter: str) -> Iterator[Row]:
    # An unclosed quote takes the rest of the file, which shows in that the added blank line is not a row of its own.
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=delimiter, skipinitialspace=True)
    last_line_number = text.count("\n") + 2
    line_number = 1
    try:
        for raw_cells in reader:
            if raw_cells and reader.line_num == last_line_number:
                raise csv.Error("the file ends within a cell")
            cells = [cell.strip() for cell in raw_cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"is not valid CSV ({error}). Is a quote unclosed?", location=f"line {line_number}") from None


def _read_sample(text: str, delimiter: str) -> list[Row]:
    rows = []
    with suppress(InputError):  # a wrong delimiter can pair the quotes wrongly
        for row in islice(_iterate_rows(text, delimiter), _SAMPLE_ROW_COUNT):
            rows.append(row)
    return rows


def _score_sample(rows: list[Row], finder: ImageFinder) -> tuple[int, int]:
    """Return the number of rows of several cells that name an image file, and of those that name one in any way."""
    rows = [row for row in rows if len(row.cells) > 1]
    matches = [[cell for cell in row.cells if finder.list_matches(cell)] for row in rows]
    return sum(any(map(_has_image_suffix, cells)) for cells in matches), sum(map(bool, matches))


def _has_image_suffix(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in IMAGE_SUFFIXES


def _is_image_name(cell: str, finder: ImageFinder) -> bool:
    return _has_image_suffix(cell) or bool(finder.list_matches(cell))


def _find_image_column(rows: list[Row], finder: ImageFinder) -> int:
    """Return the column that names images. Row numbers and class numbers do so too, if files are named like 1.jpg."""
    scores = {}
    for column in range(max(len(row.cells) for row in rows)):
        cells = [row.get_cell(column) for row in rows]
        if names := set(filter(finder.list_matches, cells)):
            has_header = any(_IMAGE_HEADER.fullmatch(cell.lower()) for cell in cells)
            is_full = all(row.get_cell(column) for row in rows if len(row.cells) > 1)  # pandas's index has no header
            scores[column] = any(map(_has_image_suffix, names)), has_header, is_full, len(names)
    if not scores:
        row = rows[min(1, len(rows) - 1)]
        raise row.create_error(
            f"must name an image in {finder.images.root}, such as {finder.images.get_relative_path(0)}, "
            f"got {row.cells!s:.120}."
        )
    return max(scores, key=scores.__getitem__)


def _find_header(leading_rows: list[Row], image_column: int) -> Row | None:
    """Return the first of the widest rows above the first image. The others are titles, or name a missing image."""
    candidates = [row for row in leading_rows if len(row.cells) > 1 and row.get_cell(image_column)]
    named = [row for row in candidates if _IMAGE_HEADER.fullmatch(row.get_cell(image_column).lower())]
    return max(named or candidates, key=lambda row: len(row.cells), default=None)
