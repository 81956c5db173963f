"""Draws fronts in the terminal."""

import math

from search.storage.results import Results
from search.system.escaping import escape_controls

RUN_LETTERS = "ABCDEFGH"  # label the runs of a comparison
_MAX_WIDTH = 80
_HEIGHT = 16
_ACCURACY_PADDING = 5  # in points, below the fronts


def draw_front_plot(runs: list[Results], width: int, lettered: bool = False) -> str:
    """Return a plot of accuracy against log speedup. With `lettered`, each front is marked with its run's letter."""
    import plotext

    figure = plotext.figure
    figure.clear()
    figure.plot_size(min(width, _MAX_WIDTH), _HEIGHT)
    # Trials far below the front would compress it into one row.
    front_accuracies = [point.accuracy for results in runs for point in results.front or results.reported]
    min_accuracy = min(front_accuracies) - _ACCURACY_PADDING
    visible_points = [point for results in runs for point in results.trials if point.accuracy > min_accuracy]
    series = [(visible_points, "·")]
    for results, marker in zip(runs, RUN_LETTERS if lettered else "*", strict=False):
        series.append((results.front, marker))
    for points, marker in series:
        if points:
            x = [math.log2(point.speedup) for point in points]
            y = [point.score for point in points]
            figure.draw(figure.signal(x, y, marker=marker))
    log_speedups = [math.log2(point.speedup) for point in visible_points]
    ticks = list(range(math.floor(min(log_speedups) + 0.2), math.ceil(max(log_speedups) + 1e-9) + 1))
    labels = [f"{2.0**tick:g}x" for tick in ticks]
    figure.ruler("x").lim(min(*log_speedups, ticks[0]), ticks[-1]).ticks(ticks, labels)
    unit = " (%)" if visible_points[0].metric is None else ""
    figure.title(escape_controls(f"{visible_points[0].score_name}{unit} against speedup"))
    return str(plotext.uncolorize(figure.build().string())).rstrip()
