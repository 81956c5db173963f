"""Formats points and predictions as CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any

from search.storage.results import Point, Results
from search.system.escaping import escape_controls

_LEADING_COLUMNS = (
    "trial",
    "accuracy",
    "drop",
    "test_accuracy",
    "test_drop",
    "test_drop_margin",
    "latency_ms",
    "speedup",
    "speedup_spread",
    "speedup_over_int8",
    "macs",
    "fewer_macs",
    "parameters",
    "size_bytes",
    "train_images",
    "engine",
    "precision",
    "summary",
    "metric",
    "test_metric",
)
# These follow `on_front` and `run`, so that the columns of earlier releases keep their indices.
_TRAILING_COLUMNS = (
    "disturbed",
    "reference_trial",
    "drop_margin",
    "drop_upper_bound",
    "equal_training_drop",
    "accuracy_kind",
    "worst_class",
    "worst_class_accuracy",
    "test_reference_trial",
    "test_agreement",
    "validation_seen",
    "test_seen",
    "metric_name",
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in rows:
        writer.writerow(_escape_cell(cell) if isinstance(cell, str) else cell for cell in row)
    return buffer.getvalue()


def format_points_csv(runs: dict[str, tuple[list[Point], Results]]) -> str:
    """Return a row for each point. `runs` holds, by the run's name, the points to list and the run's results."""
    rows: list[list[Any]] = [[*_LEADING_COLUMNS, "on_front", "run", *_TRAILING_COLUMNS, "lost_classes", "resolution"]]
    for name, (points, results) in runs.items():
        for point in points:
            leading_cells = [getattr(point, column) for column in _LEADING_COLUMNS]
            trailing_cells = [getattr(point, column) for column in _TRAILING_COLUMNS]
            trailing_cells += ["; ".join(point.lost_classes), point.resolution]
            rows.append([*leading_cells, point in results.front, name, *trailing_cells])
    return format_csv(rows)


def format_predictions_csv(predictions: list[dict[str, Any]]) -> str:
    if "output" in predictions[0]:
        rows = [[prediction["file"], json.dumps(prediction["output"])] for prediction in predictions]
        return format_csv([["file", "output"], *rows])
    if "mask" in predictions[0]:
        return format_csv([["file", "mask"], *([prediction["file"], prediction["mask"]] for prediction in predictions)])
    rows = [["file", "label", "probability"]]
    for prediction in predictions:
        for label, probability in prediction["probabilities"].items():
            rows.append([prediction["file"], label, probability])
    return format_csv(rows)


def _escape_cell(text: str) -> str:
    """Escape untrusted text: a spreadsheet evaluates a formula, and a terminal acts on control characters."""
    text = _CONTROL_CHARACTER.sub(lambda match: escape_controls(match[0]), text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
