"""Builds the report's plots as Plotly JSON. page.js adds the colors of the light or dark theme."""

import html
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from search.reporting.html.importance import compute_importances
from search.reporting.trial_details import get_accuracy_label
from search.storage.reader import Records
from search.storage.results import Point, Results
from search.storage.run_directory import BASELINE_TRIAL

Figure = dict[str, Any]
Trace = dict[str, Any]
Coordinate = Callable[[Point], float]

BLUE = "#2f7ed8"
ORANGE = "#e8790c"
GREEN = "#1a9e77"
GREY = "#8b949e"
RED = "#d1495b"
_MAX_PARAMETER_COUNT = 12
_MIN_LOG_VALUE = 1e-9  # a log axis cannot show zero


class CostAxis(NamedTuple):
    title: str
    field: str  # the attribute of a point
    divisor: float
    is_timed: bool

    def get_value(self, point: Point) -> float:
        return float(max(getattr(point, self.field), _MIN_LOG_VALUE) / self.divisor)


AXES = {
    "speedup": CostAxis("measured speedup", "speedup", 1, is_timed=True),
    "latency": CostAxis("latency (ms)", "latency_ms", 1, is_timed=True),
    "MACs": CostAxis("MACs (millions)", "macs", 1e6, is_timed=False),
    "size": CostAxis("size (MB)", "size_bytes", 1e6, is_timed=False),
}


def build_front_figure(results: Results, axis_name: str) -> Figure:
    """Return accuracy against the axis that `axis_name` selects from `AXES`."""
    axis = AXES[axis_name]
    traces = _build_point_traces(results, axis.get_value, attrgetter("score"))
    points_by_trial = {point.trial: point for point in results.trials}
    for trace in traces[2:]:  # the dense models and the front
        points = [points_by_trial[number] for number in trace["customdata"]]
        trace["error_y"] = _build_error_bars([point.score_margin for point in points])
        if axis.is_timed:
            spreads = [axis.get_value(point) * point.speedup_spread / point.speedup for point in points]
            trace["error_x"] = _build_error_bars(spreads)
    if axis.is_timed and len(results.goal.objectives) == 2:
        traces[-1] |= {"mode": "lines+markers", "line": {"color": BLUE, "width": 1.5}}
    x_axis = _build_log_axis(axis.title, [axis.get_value(point) for point in results.trials])
    return {"data": traces, "layout": {"xaxis": x_axis, "yaxis": _build_accuracy_axis(results)}}


def build_macs_figure(results: Results) -> Figure:
    """Return the measured speedup against the reduction in MACs."""
    mac_ratios = [max(point.fewer_macs, _MIN_LOG_VALUE) for point in results.trials]
    speedups = [max(point.speedup, _MIN_LOG_VALUE) for point in results.trials]
    endpoints = [1, min(max(mac_ratios), 1.5 * max(speedups))]
    diagonal = {
        "name": "speedup = saving",
        "mode": "lines",
        "x": endpoints,
        "y": endpoints,
        "line": {"color": GREY, "dash": "dot"},
        "hoverinfo": "skip",
    }
    traces = [diagonal, *_build_point_traces(results, attrgetter("fewer_macs"), attrgetter("speedup"))]
    layout = {
        "xaxis": _build_log_axis("times fewer MACs", mac_ratios),
        "yaxis": _build_log_axis("measured speedup", speedups),
    }
    return {"data": traces, "layout": layout}


def build_progress_figure(results: Results) -> Figure:
    """Return each trial's speedup against its end time, with the best speedup so far within a limit on the drop."""
    points = sorted(results.trials, key=attrgetter("ended_seconds"))
    scatter = _build_scatter_trace(
        "trials", points, lambda point: point.ended_seconds / 60, attrgetter("speedup"), color=GREY, opacity=0.55
    )
    traces = [scatter]
    goal_drop = results.goal.max_drop
    for max_drop, color in ((3, ORANGE), (1, BLUE)) if goal_drop is None else ((goal_drop, BLUE),):
        traces.append(
            {
                "name": f"fastest within {max_drop:g}",
                "mode": "lines",
                "line": {"color": color, "shape": "hv"},
                "x": scatter["x"],
                "y": _compute_running_best_speedups(points, max_drop),
                "hoverinfo": "skip",
            }
        )
    y_axis = _build_log_axis("measured speedup", [point.speedup for point in points])
    return {"data": traces, "layout": {"xaxis": {"title": {"text": "minutes"}}, "yaxis": y_axis}}


def build_importance_figure(results: Results, records: Records) -> Figure | None:
    """Return the most important parameters among first-rung trials, or None if no parameter has any importance."""
    trials = [
        (records[point.trial].spec.params, point)
        for point in results.trials
        if point.parent is None and point.trial != BASELINE_TRIAL and point.source != "promoted"
    ]
    importances = compute_importances(trials)
    names = [name for name, importance in importances.items() if any(importance)][:_MAX_PARAMETER_COUNT]
    if not names:
        return None
    labels = [html.escape(name) for name in names]
    traces = [
        _build_bar_trace("accuracy", labels, [importances[name].accuracy for name in names], BLUE),
        _build_bar_trace("speed", labels, [importances[name].speedup for name in names], ORANGE),
    ]
    layout = {
        "xaxis": {"title": {"text": "fraction of the variance"}, "tickformat": ".0%"},
        "yaxis": {"autorange": "reversed", "type": "category"},
    }
    return {"data": traces, "layout": layout}


def _compute_running_best_speedups(points: list[Point], max_drop: float) -> list[float]:
    best_speedup = 1.0
    best_speedups = []
    for point in points:
        if point.min_drop_limit <= max_drop and not point.lost_classes:
            best_speedup = max(best_speedup, point.speedup)
        best_speedups.append(best_speedup)
    return best_speedups


def _build_point_traces(results: Results, get_x: Coordinate, get_y: Coordinate) -> list[Trace]:
    """Return five traces: dominated points, those that lose a class, dense fp32, dense int8 and the front."""

    def build_trace(name: str, points: list[Point], **marker: Any) -> Trace:
        return _build_scatter_trace(name, points, get_x, get_y, **marker)

    best_points = results.front or results.nearest_misses
    best_trials = {point.trial for point in best_points}
    other_points = [point for point in results.trials if point.trial not in best_trials and not point.is_dense]
    dominated = [point for point in other_points if not point.lost_classes]
    collapsed = [point for point in other_points if point.lost_classes]
    dense_fp32 = [point for point in results.trials if point.is_dense and point.precision == "fp32"]
    dense_int8 = [point for point in results.trials if point.is_dense and point.precision == "int8"]
    return [
        build_trace("dominated", dominated, color=GREY, size=7, opacity=0.55),
        build_trace("loses a class", collapsed, color=RED, size=8, symbol="x"),
        build_trace("dense fp32", dense_fp32, color=GREEN, size=12, symbol="square"),
        build_trace("dense int8", dense_int8, color=ORANGE, size=13, symbol="diamond"),
        build_trace("front" if results.front else "nearest misses", sorted(best_points, key=get_x), color=BLUE, size=9),
    ]


def _build_scatter_trace(name: str, points: list[Point], get_x: Coordinate, get_y: Coordinate, **marker: Any) -> Trace:
    return {
        "name": name,
        "mode": "markers",
        "x": [get_x(point) for point in points],
        "y": [get_y(point) for point in points],
        "customdata": [point.trial for point in points],
        "text": [_format_tooltip(point) for point in points],
        "hoverinfo": "text",
        "marker": marker,
    }


def _format_tooltip(point: Point) -> str:
    text = f"{point.trial}: {point.format_score()} at {point.speedup:.2f}x, {point.precision} {point.summary}"
    return html.escape(text)  # Plotly renders some tags, including links


def _build_bar_trace(name: str, labels: list[str], values: list[float], color: str) -> Trace:
    return {"type": "bar", "orientation": "h", "name": name, "y": labels, "x": values, "marker": {"color": color}}


def _build_error_bars(lengths: list[float]) -> dict[str, Any]:
    return {"thickness": 1, "width": 0, "color": GREY, "array": lengths}


def _build_accuracy_axis(results: Results) -> dict[str, Any]:
    # Trials far below the front are out of range, since they would compress it into one line.
    min_accuracy = min(point.accuracy for point in results.reported)
    max_accuracy = max(point.accuracy for point in results.trials)
    padding = 1 + max(point.accuracy_margin or 2 for point in results.reported)
    title = get_accuracy_label(results.trials[0])
    limits = map(results.trials[0].convert_accuracy, (min_accuracy - padding, max_accuracy + padding))
    return {"title": {"text": html.escape(title, quote=False)}, "range": list(limits)}


def _build_log_axis(title: str, values: list[float]) -> dict[str, Any]:
    mantissas = (1, 1.5, 2, 3, 5, 7) if max(values) < 30 * min(values) else (1, 2, 5)
    exponents = range(math.floor(math.log10(min(values))) - 1, math.ceil(math.log10(max(values))) + 1)
    ticks = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
    return {"title": {"text": title}, "type": "log", "tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}
