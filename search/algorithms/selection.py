"""Selects the point of a run that meets a user's limit."""

import math
from collections.abc import Callable
from typing import Any

from layers.error_context import error_key
from layers.errors import InputError
from layers.options import is_percent, parse_number
from search.config.objectives import Goal
from search.config.units import parse_drop, parse_ratio, parse_seconds
from search.storage.results import Point, Results

DEFAULT_DROP = 1.0
ADVISED_DROP = 3.0

_MIN_SPEED_GAIN = 1.05  # below this ratio, two speedups differ by timing noise


def select_point(
    results: Results, trial: int | None, max_drop: str | float | None, min_speedup: str | float | None, max_latency: Any
) -> Point:
    """Return the fastest point within a drop, or the most accurate within a speedup or a latency.

    A selector overrides the goal's limit of the same name. Without any, the goal's limits select the point.
    """
    drop, speedup = parse_selectors(max_drop, min_speedup)
    if not results.trials:
        raise InputError(f"{results.directory.path} has no measured point yet. `search run` continues it.")
    if trial is not None:
        return results.get_exportable_point(trial)
    if max_latency is not None:
        with error_key("max-latency"):
            limit_ms = 1e3 * parse_seconds(max_latency)
        return _select_most_accurate(results, f"runs within {limit_ms:g} ms", lambda point: point.latency_ms - limit_ms)
    if drop is None and speedup is None:
        drop = get_default_drop(results.goal)
        speedup = results.goal.min_speedup if drop is None else None
    if speedup is not None:
        requirement = f"is {speedup:g}x faster"
        return _select_most_accurate(results.admit_speedup(speedup), requirement, lambda point: speedup - point.speedup)
    assert drop is not None
    if selected := results.find_fastest_within(drop):
        return selected
    requirement = f"is within {format_points(drop)} of the best dense model"
    message = _describe_nearest(results.admit_drop(drop), requirement, lambda point: point.drop - drop)
    raise InputError(f"{message} {describe_noise_exclusion(results, drop)}".rstrip())


def parse_selectors(max_drop: str | float | None, min_speedup: str | float | None) -> tuple[float | None, float | None]:
    """Return both limits as numbers. Unlike a constraint, a selector may be any number, such as a negative drop."""

    def parse_limit(key: str, value: str | float | None, parse_with_unit: Callable[[Any], float]) -> float | None:
        if value is None:
            return None
        number = parse_number(value)
        with error_key(key):
            return parse_with_unit(value) if math.isnan(number) or is_percent(value) else number

    return parse_limit("max-drop", max_drop, parse_drop), parse_limit("min-speedup", min_speedup, parse_ratio)


def get_default_drop(goal: Goal) -> float | None:
    """Return the limit of `export` without a selector, or None if it selects by the goal's minimum speedup."""
    if goal.max_drop is not None:
        return goal.max_drop
    return DEFAULT_DROP if goal.min_speedup is None else None


def get_advised_drop(goal: Goal) -> float:
    """Return the largest drop that the advice counts as acceptable."""
    return ADVISED_DROP if goal.max_drop is None else goal.max_drop


def find_default_point(results: Results) -> Point | None:
    """Return the point that `export` selects without a selector."""
    drop = get_default_drop(results.goal)
    if drop is None:
        return max(results.front, key=lambda point: point.accuracy, default=None)
    return results.find_fastest_within(drop)


def describe_limits(goal: Goal) -> str:
    """Return the goal's limits on the drop and the speedup, or "" if it has neither."""
    limits = []
    if goal.max_drop is not None:
        limits.append(f"a drop of at most {format_points(goal.max_drop)}")
    if goal.min_speedup is not None:
        limits.append(f"a speedup of at least {goal.min_speedup:g}x")
    return " and ".join(limits)


def is_faster(point: Point, other: Point) -> bool:
    """Return whether `point` is faster by more than timing noise."""
    return point.speedup > _MIN_SPEED_GAIN * other.speedup


def format_points(drop: float) -> str:
    return "1 point" if drop == 1 else f"{drop:g} points"


def describe_noise_exclusion(results: Results, max_drop: float) -> str:
    """Return why a faster point whose measured drop meets `max_drop` is not selected, or "" if there is none."""
    selected = results.find_fastest_within(max_drop)
    measured_within = [point for point in results.admit_drop(max_drop).front if point.drop <= max_drop]
    point = max(measured_within, key=lambda candidate: candidate.speedup, default=None)
    if point is None or (selected and not is_faster(point, selected)):
        return ""
    limit = math.ceil(10 * point.min_drop_limit) / 10
    return (
        f"Trial {point.trial} ({point.speedup:.2f}x) has a measured drop of {point.drop:.1f}, but on "
        f"{results.validation.image_count:,} validation images its true drop may be {point.drop_upper_bound:.1f}. "
        f"--trial {point.trial} exports it, and --max-drop {limit:g} admits it. A new run with a larger "
        "data.validation narrows the bound."
    )


def _select_most_accurate(results: Results, requirement: str, get_excess: Callable[[Point], float]) -> Point:
    if feasible := [point for point in results.front if get_excess(point) <= 0]:
        return max(feasible, key=lambda point: point.accuracy)
    raise InputError(_describe_nearest(results, requirement, get_excess))


def _describe_nearest(results: Results, requirement: str, get_excess: Callable[[Point], float]) -> str:
    nearest = min(results.front or results.nearest_misses, key=get_excess)
    if not results.front:
        requirement += " and meets the study's constraints"
    message = (
        f"No point {requirement}. The nearest is trial {nearest.trial}: {nearest.speedup:.2f}x, "
        f"{nearest.latency_ms:.3g} ms, a drop of {nearest.drop:.1f}."
    )
    if limits := describe_limits(results.goal):
        message += f" The run is limited to {limits}, and --trial exports a point outside of that."
    collapsed = [str(point.trial) for point in results.trials if point.lost_classes and get_excess(point) <= 0]
    if collapsed:
        message += f" These trials are excluded, because each loses a class: {', '.join(collapsed)}."
    return message
