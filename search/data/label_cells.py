"""Interprets the cells of a table's label columns as class names."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from search.data.class_numbering import clean_class_name
from search.data.csv_table import Row

_INDICATORS = {"true": True, "yes": True, "x": True, "false": False, "no": False, "": False}
_MISSING_VALUE = re.compile(r"#[A-Z/0]+[!?]|#?N/A|n/a|NaN|nan|-?inf|NULL|null|<NA>")
_INTEGER = re.compile(r"(-?\d{1,18})(\.0+)?")
_DECIMAL_COMMA_INTEGER = re.compile(r"(\d+),0+")
_NUMBER = re.compile(r"\d+([.,]\d+)?([eE][-+]?\d+)?")
_FRACTION = re.compile(r"-?\d*\.\d+([eE][-+]?\d+)?")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")


def parse_indicator(cell: str) -> bool | None:
    """Return whether a cell of a 0/1 column is set, or None if it is not such a cell."""
    if not _NUMBER.fullmatch(cell):
        return _INDICATORS.get(cell.lower())
    number = float(cell.replace(",", "."))
    return number == 1 if number in (0, 1) else None


def parse_label_cells(first_rows: dict[str, Row], stated_separator: str | None) -> dict[str, list[str]]:
    """Return the class names in each distinct cell. `first_rows` has the first row in which each cell occurs."""
    if stated_separator is None and all(map(_DECIMAL_COMMA_INTEGER.fullmatch, first_rows)):
        return {cell: [str(int(cell.partition(",")[0]))] for cell in first_rows}
    separator = stated_separator or _infer_separator(first_rows)
    names_by_cell = {}
    first_spellings: dict[str, tuple[str, Row]] = {}
    for cell, row in first_rows.items():
        names_by_cell[cell] = [_parse_name(piece, row) for piece in _split_cell(cell, separator)]
        for name in names_by_cell[cell]:
            spelling, first_row = first_spellings.setdefault(name.casefold(), (name, row))
            if spelling != name and len(name) > 1:  # single letters are the classes of character recognition
                raise row.create_error(
                    f"has the class {name}, and line {first_row.line_number} has {spelling}. "
                    "Write one class in one way, and different classes with different names."
                )
    return names_by_cell


def sort_class_names(names: Collection[str]) -> list[str]:
    """Return numbers in numeric order, and other names in the order of class directories."""
    return sorted(names, key=int) if all(map(_INTEGER.fullmatch, names)) else sorted(names)


def _is_bracketed(cell: str) -> bool:
    return cell.startswith("[") and cell.endswith("]")  # a list as pandas writes it


def _split_cell(cell: str, separator: str) -> list[str]:
    if separator == "none":
        return [cell]
    if _is_bracketed(cell):
        pieces = [piece.strip().strip("'\"") for piece in cell[1:-1].split(separator)]
    else:
        pieces = [piece.strip() for piece in cell.split(separator)]
    return list(filter(None, pieces))


def _infer_separator(first_rows: dict[str, Row]) -> str:
    """Return the separator of the names in a cell, or "none". Commas and spaces may also be part of one name."""
    for separator in ";|":
        if any(separator in cell for cell in first_rows):
            return separator
    if all(map(_is_bracketed, first_rows)):
        return "," if any("," in cell for cell in first_rows) else " "
    for separator in ", ":
        pieces_by_cell = {cell: _split_cell(cell, separator) for cell in first_rows}
        list_cells = [cell for cell, pieces in pieces_by_cell.items() if len(pieces) > 1]
        if not list_cells:
            continue
        cell_counts = Counter(piece for pieces in pieces_by_cell.values() for piece in set(pieces))
        if all(map(_INTEGER.fullmatch, cell_counts)):
            return separator
        # The names of a list recur in other combinations, and the words of a name rarely do.
        recurring_cells = [cell for cell in list_cells if all(cell_counts[piece] > 1 for piece in pieces_by_cell[cell])]
        if separator == "," and 2 * len(recurring_cells) > len(list_cells):
            return separator
        if suspect_cells := _list_ambiguous_cells(separator, list_cells, pieces_by_cell, cell_counts):
            raise first_rows[suspect_cells[0]].create_error(
                f'"{suspect_cells[0]:.80}" may be one class or several. '
                f'Set data.label_separator to "{separator}" for several, or to none for one.'
            )
    return "none"


def _list_ambiguous_cells(
    separator: str, list_cells: Sequence[str], pieces_by_cell: dict[str, list[str]], cell_counts: Counter[str]
) -> Sequence[str]:
    if len(pieces_by_cell) > len(cell_counts):  # more combinations than words
        return list_cells
    # "hot dog" beside "dog" is usual for names, and "cat,dog" beside "dog" is not.
    quantifier = any if separator == "," else all
    return [cell for cell in list_cells if quantifier(piece in pieces_by_cell for piece in pieces_by_cell[cell])]


def _parse_name(text: str, row: Row) -> str:
    if match := _INTEGER.fullmatch(text):
        return str(int(match[1]))
    if _FRACTION.fullmatch(text):
        if float(text).is_integer():
            return str(int(float(text)))
        raise row.create_error(
            f"a class must be a name or an integer, got {text}. A data set from code can hold numbers."
        )
    if _MISSING_VALUE.fullmatch(text):
        raise row.create_error(f"{text} marks a missing value. Give the class, or leave the cell empty.")
    if "\n" in text:
        raise row.create_error(f"the class {text!r:.60} has a line break. Close its quote, or use ; in a list.")
    if _CONTROL_CHARACTER.search(text):
        raise row.create_error(f"the class {text!r:.60} has a control character.")
    return clean_class_name(text)
