"""Builds the terminal's tables of points and layers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rich import box
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from layers.backends.registry import NATIVE_ENGINE
from search.config.objectives import METRICS
from search.storage.results import Point, Results
from search.system.escaping import escape_controls

_COUNT_HEADERS = {"macs": "M\nMACs", "parameters": "M\nparam.", "size": "MB"}


def build_points_table(points: list[Point], results: Results, equal_training: bool = False) -> Table:
    """Return a row for each point. With `equal_training`, drops are from the dense model that had no more training."""
    columns = _build_point_columns(points, results, equal_training)
    table = _create_table([("trial", "right"), *((header, "right") for header in columns), ("plan", "left")])
    front_trials = {point.trial for point in results.front}
    for point in points:
        is_on_front = point.trial in front_trials
        trial = f"*{point.trial}" if is_on_front else str(point.trial)
        cells = [trial, *(format_cell(point) for format_cell in columns.values()), _format_plan(point)]
        _add_row(table, cells, style=None if is_on_front else "dim")
    return table


def build_table(headers: list[str], rows: Iterable[Iterable[str]], text_column_count: int) -> Table:
    """Return a table whose first `text_column_count` columns are text, and the others numbers.

    Only the last text column wraps.
    """
    table = _create_table([])
    for index, header in enumerate(headers):
        justify: JustifyMethod = "left" if index < text_column_count else "right"
        table.add_column(header, justify=justify, no_wrap=index != text_column_count - 1, overflow="fold")
    for row in rows:
        _add_row(table, row)
    return table


def build_layers_table(layers: list[dict[str, Any]]) -> Table:
    """Return a row for each layer of a `search.check` report."""
    table = _create_table(
        [("layer", "left"), ("shape", "left"), ("M\nMACs", "right"), ("time", "right"), ("group", "left")]
    )
    for layer in layers:
        shape = "{}>{} {}x{}".format(layer["in_channels"], layer["out_channels"], *layer["kernel"])
        group = layer["group"] or f"dense: {layer['why_dense']}"
        _add_row(table, [layer["name"], shape, f"{layer['macs'] / 1e6:.2f}", f"{layer['time_share']:.1%}", group])
    return table


def _create_table(columns: list[tuple[str, JustifyMethod]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1), collapse_padding=True)
    for header, justify in columns:
        table.add_column(header, justify=justify, no_wrap=justify == "right", overflow="fold")
    return table


def _add_row(table: Table, cells: Iterable[str], style: str | None = None) -> None:
    table.add_row(*(Text(escape_controls(cell)) for cell in cells), style=style)


def _build_point_columns(
    points: list[Point], results: Results, equal_training: bool
) -> dict[str, Callable[[Point], str]]:
    """Return the formatter of each numeric column, by its header."""
    validation_mark = "\n(seen)" if results.validation.validation_seen else ""
    test_mark = "\n(seen)" if results.validation.test_seen else ""
    test_header = "test\n%" if results.trials[0].metric is None else "on\ntest"
    columns: dict[str, Callable[[Point], str]] = {
        get_score_header(results.trials[0]) + validation_mark: lambda point: format_score_cell(point, point.accuracy),
        "drop" + validation_mark: lambda point: f"{point.equal_training_drop if equal_training else point.drop:.1f}",
    }
    if any(point.worst_class_accuracy is not None for point in points):
        columns["worst\nclass" + validation_mark] = _format_worst_class
    columns |= {
        test_header + test_mark: lambda point: format_score_cell(point, point.test_accuracy),
        "ms": lambda point: f"{point.latency_ms:#.3g}".rstrip("."),
        "speed-\nup": _format_speedup,
        "over\nint8": lambda point: _format_ratio(point.speedup_over_int8),
        "fewer\nMACs": lambda point: _format_ratio(point.fewer_macs),
        "trained\nimages": lambda point: f"{point.train_images:,}",
    }
    for name in results.goal.costs:
        if name in _COUNT_HEADERS:
            columns[_COUNT_HEADERS[name]] = partial(_format_millions, METRICS[name].field)
    return columns


def get_score_header(point: Point) -> str:
    if point.metric is not None:
        return point.score_name
    return {"balanced": "bal.\nacc. %", "agreement": "agree-\nment %"}.get(point.accuracy_kind, "acc.\n%")


def format_score_cell(point: Point, accuracy: float | None) -> str:
    return "" if accuracy is None else point.format_score(accuracy, is_named=False).removesuffix("%")


def _format_optional(value: float | None, specification: str) -> str:
    return "" if value is None else format(value, specification)


def _format_ratio(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"


def _format_speedup(point: Point) -> str:
    text = _format_ratio(point.speedup)
    return f"~{text}" if point.disturbed else text


def _format_millions(field: str, point: Point) -> str:
    return f"{getattr(point, field) / 1e6:.3g}"


def _format_worst_class(point: Point) -> str:
    text = _format_optional(point.worst_class_accuracy, ".0f")
    return f"!{text}" if point.lost_classes else text


def _format_plan(point: Point) -> str:
    text = f"{point.precision} {point.summary}"
    return text if point.engine == NATIVE_ENGINE else f"{text}, on {point.engine}"
