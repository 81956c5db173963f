"""Renders a run's report, and keeps it up to date while a search runs."""

import time
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment

from search.algorithms.selection import find_default_point
from search.reporting.advice import describe_default_selections, list_advice, list_caveats
from search.reporting.html import figures
from search.reporting.html.gates import encode_gate_maps
from search.reporting.trial_details import (
    LAYER_COLUMNS,
    LAYER_TABLE_NOTE,
    describe_score_scale,
    format_layer_cells,
    format_score_title,
    get_trial_details,
    list_layer_details,
    summarize_point,
)
from search.storage.reader import Records, read_run
from search.storage.results import Point, Results
from search.storage.run_directory import GATE_MAPS_FILE, RunDirectory
from search.system.atomic import atomic_write

_MAX_GATE_FIGURES = 3
_CLASS_SCORE_TITLES = {"balanced": "Accuracy", "metric": "Accuracy", "miou": "IoU", "map": "AP", "map50": "AP50"}
_MIN_REFRESH_INTERVAL_SECONDS = 10
_REFRESH_INTERVAL_FACTOR = 50  # times the duration of the last write


class _GateFigure(NamedTuple):
    point: Point
    layers: list[str]
    png_base64: str


def write_report(directory: RunDirectory) -> None:
    results, records = read_run(directory)
    run_record = directory.read_record()
    include_images = run_record.report.images
    template = Environment(autoescape=True).from_string(_read_asset("page.html"))
    plotly_script = (files("plotly") / "package_data/plotly.min.js").read_text("utf-8")
    text = template.render(
        name=directory.path.resolve().name,
        study=run_record.study,
        results=results,
        **_describe_score(results),
        layer_columns=LAYER_COLUMNS,
        layer_table_note=LAYER_TABLE_NOTE,
        gate_figures=_build_gate_figures(results, records, include_images),
        include_images=include_images,
        warnings=[*list_caveats(results), *list_advice(results)] if results.trials else [],
        selections=describe_default_selections(results) if results.trials else [],
        data=_build_script_data(results, records) if results.trials else None,
        style=_read_asset("page.css"),
        scripts=[plotly_script, _read_asset("page.js")],
    )
    with atomic_write(directory.report) as temporary_path:
        temporary_path.write_text(text, "utf-8", errors="replace")


class ReportWriter:
    """Rewrites a stale report, at a rate that takes a negligible fraction of the search's time."""

    def __init__(self, directory: RunDirectory) -> None:
        self.is_stale = False
        self._directory = directory
        self._next_write_time = 0.0

    def refresh(self) -> None:
        start_time = time.monotonic()
        if not self.is_stale or start_time < self._next_write_time:
            return
        write_report(self._directory)
        self.is_stale = False
        write_seconds = time.monotonic() - start_time
        interval_seconds = max(_MIN_REFRESH_INTERVAL_SECONDS, _REFRESH_INTERVAL_FACTOR * write_seconds)
        self._next_write_time = start_time + interval_seconds


def _describe_score(results: Results) -> dict[str, Any]:
    """Return the template's texts on what a point is judged by."""
    if not results.baseline:
        return {}
    title = format_score_title(results.baseline)
    return {
        "score_title": title,
        "class_score_title": _CLASS_SCORE_TITLES.get(results.baseline.accuracy_kind, title),
        "score_notes": describe_score_scale(results.baseline),
    }


def _read_asset(name: str) -> str:
    return (files("search.reporting.html") / name).read_text("utf-8")


def _build_script_data(results: Results, records: Records) -> dict[str, Any]:
    """Return the JSON that page.js reads."""
    trials = {
        point.trial: {
            "summary_lines": summarize_point(point),
            "command": results.format_command(point),
            "layer_rows": [format_layer_cells(layer) for layer in list_layer_details(point, records)],
            "class_accuracies": get_trial_details(records, point.trial).class_accuracies,
        }
        for point in results.trials
    }
    initial_point = find_default_point(results) or (results.front or results.nearest_misses)[0]
    return {
        # Pairs, because the template sorts the keys of a mapping.
        "fronts": [[axis_name, figures.build_front_figure(results, axis_name)] for axis_name in figures.AXES],
        "figures": {
            "macs": figures.build_macs_figure(results),
            "progress": figures.build_progress_figure(results),
            "importance": figures.build_importance_figure(results, records),
        },
        "trials": trials,
        "initial_trial": initial_point.trial,
        "classes": results.directory.read_baseline_config().classes,
        "colors": {"original": figures.GREY, "selected": figures.BLUE},
    }


def _build_gate_figures(results: Results, records: Records, include_images: bool) -> list[_GateFigure]:
    """Return the gate maps of the most accurate trials that have gates, those on the front first."""
    layers_by_trial = {point.trial: get_trial_details(records, point.trial).gates or [] for point in results.trials}
    gated_points = [point for point in results.trials if layers_by_trial[point.trial]]
    gated_points.sort(key=lambda point: (point not in results.front, -point.accuracy))
    gate_figures = []
    for point in gated_points[:_MAX_GATE_FIGURES]:
        path = results.directory.get_trial_path(point.trial) / GATE_MAPS_FILE
        if png_base64 := encode_gate_maps(path, include_images):
            gate_figures.append(_GateFigure(point, layers_by_trial[point.trial], png_base64))
    return gate_figures
