"""Formats the experiments' results as Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any


def format_mean(values: Sequence[float]) -> str:
    """Return the mean, with its standard error if there are several values."""
    mean = statistics.fmean(values)
    if len(values) == 1:
        return f"{mean:.1f}"
    return f"{mean:.1f} ± {statistics.stdev(values) / len(values) ** 0.5:.1f}"


def format_table(title: str, header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    separator = "|---" * len(header) + "|"
    return "\n".join([f"## {title}\n", _format_row(header), separator, *map(_format_row, rows), ""])


def _format_row(cells: Sequence[Any]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
