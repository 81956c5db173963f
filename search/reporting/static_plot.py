"""Draws fronts with Matplotlib, as a figure for a paper."""

from operator import attrgetter
from pathlib import Path

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure

from layers.errors import InputError
from search.reporting.trial_details import get_accuracy_label
from search.storage.results import Point, Results
from search.system.atomic import atomic_write

_SUFFIXES = (".png", ".svg", ".pdf")
_ACCURACY_PADDING = 3  # in points, around the reported accuracies


def save_plot(runs: dict[str, Results], path: Path) -> None:
    """Draw the front of each run, labelled with its key, in the format of `path`'s suffix."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"A plot's name must end in {', '.join(_SUFFIXES)}, got {path}.")
    measured_runs = {name: results for name, results in runs.items() if results.trials}
    if not measured_runs:
        raise InputError("No point has been measured yet, so there is nothing to plot.")
    # A run's name must not be parsed as TeX, and journals reject Type 3 fonts.
    with rc_context({"text.parse_math": False, "pdf.fonttype": 42}), atomic_write(path) as temporary_path:
        _build_figure(measured_runs).savefig(temporary_path, dpi=200)


def _build_figure(runs: dict[str, Results]) -> Figure:
    figure = Figure((5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    legend_handles: dict[str, Artist | ErrorbarContainer] = {}
    for index, (name, results) in enumerate(runs.items()):
        color = f"C{index}"
        axes.plot(*_get_coordinates(results.trials), ".", color=color, alpha=0.25)
        legend_handles[name] = _draw_front(axes, results.front or results.nearest_misses, color)
        for label, point, marker in (("dense fp32", results.baseline, "s"), ("dense int8", results.dense_int8, "D")):
            if point:
                [line] = axes.plot(*_get_coordinates([point]), marker, color=color, markerfacecolor="white", zorder=3)
                legend_handles.setdefault(label, line)
    reported = sorted((point for results in runs.values() for point in results.reported), key=attrgetter("accuracy"))
    accuracy_labels = dict.fromkeys(get_accuracy_label(results.trials[0]) for results in runs.values())
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.set_xlabel("measured speedup")
    axes.set_ylabel(" / ".join(accuracy_labels))
    axes.set_ylim(
        reported[0].convert_accuracy(reported[0].accuracy - _ACCURACY_PADDING),
        reported[-1].convert_accuracy(reported[-1].accuracy + _ACCURACY_PADDING),
    )
    axes.grid(alpha=0.25)
    axes.legend(legend_handles.values(), legend_handles.keys(), frameon=False, fontsize="small")
    return figure


def _draw_front(axes: Axes, points: list[Point], color: str) -> ErrorbarContainer:
    speedups, accuracies = _get_coordinates(points)
    return axes.errorbar(
        speedups,
        accuracies,
        yerr=[point.score_margin for point in points],
        xerr=[point.speedup_spread for point in points],
        fmt="o-",
        color=color,
        markersize=4,
        elinewidth=0.6,
    )


def _get_coordinates(points: list[Point]) -> tuple[list[float], list[float]]:
    return [point.speedup for point in points], [point.score for point in points]
