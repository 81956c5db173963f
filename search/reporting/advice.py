"""Explains a run's results and suggests the next step, for both the terminal and the report."""

import math
import shlex

from search.algorithms.selection import (
    ADVISED_DROP,
    DEFAULT_DROP,
    describe_limits,
    describe_noise_exclusion,
    find_default_point,
    format_points,
    get_advised_drop,
    get_default_drop,
    is_faster,
)
from search.config.objectives import METRICS
from search.reporting.trial_details import describe_lost_classes, describe_seen_images
from search.storage.results import Point, Results

_MIN_GAIN = 1.05  # in any of the goal's costs, for a plan to count as better than a dense model
_MIN_PLAN_COUNT = 8  # with fewer, the planner has had too few observations
_MAX_LISTED_TRIALS = 3
_MAX_CLASS_SIZE_RATIO = 3  # of a data set that counts as balanced
_OVERHEAD_BOUND_MS = 0.2  # a model this fast spends most of its time outside its multiplications


def describe_selection(results: Results, max_drop: float | None = None) -> list[str]:
    """Return the point that `export` selects within `max_drop` or by default, and a faster one that noise excludes."""
    if max_drop is None:
        max_drop = get_default_drop(results.goal)
    if max_drop is None:
        outcome = _describe_outcome(point := find_default_point(results))
        drop = f", a drop of {point.drop:.1f}" if point else ""
        return [f"Most accurate at {results.goal.min_speedup:g}x or faster: {outcome}{drop}."]
    outcome = _describe_outcome(results.find_fastest_within(max_drop))
    lines = [f"Fastest within {format_points(max_drop)} of the best dense model: {outcome}."]
    if exclusion := describe_noise_exclusion(results, max_drop):
        lines.append(exclusion)
    return lines


def _describe_outcome(point: Point | None) -> str:
    return f"trial {point.trial} ({point.precision} {point.summary}), {point.speedup:.2f}x" if point else "no point"


def describe_default_selections(results: Results) -> list[str]:
    """Return the selection for the goal's limits, or without any those for the default and the advised drop."""
    if limits := describe_limits(results.goal):
        note = f"The front is limited to {limits}. `search front --all` lists the other trials too."
        return [note, *describe_selection(results)]
    lines = [line for limit in (DEFAULT_DROP, ADVISED_DROP) for line in describe_selection(results, limit)]
    return list(dict.fromkeys(lines))


def list_caveats(results: Results) -> list[str]:
    """Return warnings about images that the model has seen, and about points that lose a class."""
    lines = describe_seen_images(results.trials[0])
    collapsed = [point for point in results.trials if point.lost_classes and _would_be_on_front(point, results)]
    collapsed.sort(key=lambda point: -point.accuracy)
    for point in collapsed[:_MAX_LISTED_TRIALS]:
        lines.append(
            f"Trial {point.trial} ({point.format_score()}, {point.speedup:.2f}x) is left off the front. "
            + describe_lost_classes(point)
        )
    class_sizes = results.validation.class_sizes
    is_imbalanced = len(class_sizes) > 0 and class_sizes.max() > _MAX_CLASS_SIZE_RATIO * class_sizes.min()
    if collapsed and is_imbalanced and results.validation.accuracy_kind == "top-1":
        lines.append("The classes differ in size. With `task.accuracy: balanced`, a search weighs them equally.")
    return lines


def _would_be_on_front(point: Point, results: Results) -> bool:
    if results.goal.sum_violations(point):
        return False
    return not any(other.accuracy >= point.accuracy and other.speedup >= point.speedup for other in results.front)


def list_advice(results: Results) -> list[str]:
    """Return the reason and what to change if no plan is better than the dense models, and otherwise []."""
    plans = [point for point in results.trials if not point.is_dense]
    if not plans:
        return ["No plan but the dense ones has been trained.", _advise_without_plans(results)]
    if not results.front:
        return _advise_on_misses(results)
    max_drop = get_advised_drop(results.goal)
    alternatives = [point for point in results.reported if _is_dense_alternative(point, results)]
    front_plans = [point for point in results.front if not point.is_dense]
    if not alternatives or any(_is_better(point, alternatives, results) for point in front_plans):
        return []
    alternative = max(alternatives, key=lambda point: (point.drop <= max_drop, point.speedup))
    name = f"dense {alternative.precision} (trial {alternative.trial}, {alternative.speedup:.2f}x)"
    lines = [f"This run found nothing better than {name} within {format_points(max_drop)}."]
    dense_int8 = results.dense_int8
    if dense_int8 and is_faster(alternative, dense_int8) and alternative.precision == "fp32":
        lines[0] += f" Dense int8 is slower here, at {dense_int8.speedup:.2f}x."
    cheaper_plans = [point for point in plans if _is_cheaper(point, alternative, results)]
    if cheaper_plans:
        lines.append(_advise_on_accuracy(min(cheaper_plans, key=lambda point: point.drop), results))
    else:
        lines.append(_advise_on_speed(max(plans, key=lambda point: point.speedup), alternative, plans, results))
    if len(plans) < _MIN_PLAN_COUNT:
        lines.append(f"Plans trained: only {len(plans)}. A larger --trials and --time extend this run.")
    return lines


def _advise_on_misses(results: Results) -> list[str]:
    """Return how to train a point that misses only the limit on the drop. The nearest misses show other violations."""
    unlimited = results.admit_drop(math.inf)
    if not unlimited.front:
        return []
    return [_advise_on_accuracy(min(unlimited.front, key=lambda point: point.drop), results)]


def _is_dense_alternative(point: Point, results: Results) -> bool:
    """Return whether the point is a dense model that a user could choose in place of a plan."""
    if not point.is_dense or point.lost_classes:
        return False
    return point in results.front or point in results.fallbacks or not results.goal.sum_violations(point)


def _is_better(point: Point, alternatives: list[Point], results: Results) -> bool:
    """Return whether the point has an acceptable drop, and is cheaper than each dense model of similar accuracy."""
    if point.drop > get_advised_drop(results.goal):
        return False
    max_drop = max(point.drop, 0) + DEFAULT_DROP
    return all(_is_cheaper(point, dense, results) for dense in alternatives if dense.drop <= max_drop)


def _is_cheaper(point: Point, alternative: Point, results: Results) -> bool:
    """Return whether the point is better by `_MIN_GAIN` in any of the goal's costs."""
    for name in results.goal.costs:
        metric = METRICS[name]
        value = getattr(point, metric.field)
        alternative_value = getattr(alternative, metric.field)
        if metric.sign > 0 and value > _MIN_GAIN * alternative_value:
            return True
        if metric.sign < 0 and _MIN_GAIN * value < alternative_value:
            return True
    return False


def _advise_without_plans(results: Results) -> str:
    if results.failures:
        return f"Trials failed. The first cause: {next(iter(results.failures.values()))}"
    if results.stopped:
        return "Each plan was stopped for its stitched score. Give `space` lower sparsities and larger widths."
    return "If the time ran out, a larger --time continues the run."


def _advise_on_accuracy(point: Point, results: Results) -> str:
    problem = "loses a class" if point.lost_classes else f"drops {point.drop:.1f} points"
    advice = (
        f"Trial {point.trial} ({point.summary}) reaches {point.speedup:.2f}x, but {problem} after "
        f"{point.train_images:,} images of training. `search train {_quote_run_path(results)} --trial {point.trial}` "
        "trains it longer, and a larger train.images does so for every plan."
    )
    if limit := results.directory.read_record().study.data.limit:
        advice += f" Without data.limit ({limit}), plans have more images to recover from."
    return advice


def _advise_on_speed(fastest: Point, alternative: Point, plans: list[Point], results: Results) -> str:
    advice = (
        f"The fastest plan, trial {fastest.trial}, has {fastest.fewer_macs:.1f}x fewer MACs and reaches only "
        f"{fastest.speedup:.2f}x. "
    )
    if alternative.latency_ms < _OVERHEAD_BOUND_MS:
        return advice + (
            f"At {alternative.latency_ms:.2g} ms, most of the model's time is fixed overhead. If you serve batches, "
            "set target.batch to their size."
        )
    if not any("narrow" in point.kinds for point in plans):
        advice += "No plan has narrower layers, which every engine runs faster: add `width` to `space`. "
    else:
        advice += "Allow smaller widths and higher sparsities in `space`, or lower data.size. "
    return advice + f"`search show {_quote_run_path(results)} {fastest.trial}` shows the layers that take the time."


def describe_next_command(results: Results) -> str:
    """Return an export command that succeeds on this run."""
    command = f"search export {_quote_run_path(results)} --to exported"
    if describe_limits(results.goal):
        if find_default_point(results):
            return command
    elif results.find_fastest_within(ADVISED_DROP):
        return f"{command} --max-drop {ADVISED_DROP:g}"
    return results.format_command(max(results.front or results.nearest_misses[:1], key=lambda point: point.accuracy))


def _quote_run_path(results: Results) -> str:
    return shlex.quote(str(results.directory.path))
