"""Prints the human-readable output of the commands on studies and runs."""

from typing import Any

from search.algorithms.selection import format_points, parse_selectors
from search.cli.console import create_console, print_lines, print_paragraphs, print_renderable
from search.config.objectives import DROP_LIMIT
from search.reporting import advice, trial_details
from search.reporting.tables import (
    build_layers_table,
    build_points_table,
    build_table,
)
from search.reporting.terminal_plot import RUN_LETTERS, draw_front_plot
from search.storage.results import Point, Results

_CONTENTION_NOTE = "~ marks a speed that is uncertain, because the machine was busy for as long as it was timed."
_COMPARED_DROPS = (1, 3, 10)
_COMPARED_SECTIONS = ("model", "data", "task", "target")


def print_front(results: Results, everything: bool = False) -> None:
    """Print a run's plot, table, notes and advice. `everything` lists all trials, including failed ones."""
    if not results.trials:
        print_lines("No point has been measured yet.")
        return
    points = _select_listed_points(results, everything)
    _print_plot(results)
    print_renderable(build_points_table(points, results))
    print_lines(
        "",
        *_list_table_notes(points, results),
        *_describe_nearest_misses(results),
        *_describe_unmeasured_trials(results, everything),
        "",
    )
    print_paragraphs([*advice.list_caveats(results), *advice.describe_default_selections(results)])
    if paragraphs := advice.list_advice(results):
        print()
        print_paragraphs(paragraphs)


def _select_listed_points(results: Results, everything: bool) -> list[Point]:
    return sorted(results.trials, key=lambda point: point.speedup) if everything else results.reported


def _list_table_notes(points: list[Point], results: Results) -> list[str]:
    baseline = results.trials[0]
    notes = [
        "* is on the front. Speedup is measured, against the original in fp32 on its fastest engine.",
        f"Drop is from the best dense model, trial {baseline.reference_trial}.",
    ]
    if any(point.lost_classes for point in points):
        notes.append("! marks a point that loses a class. No selector chooses it.")
    if any(point.disturbed for point in points):
        notes.append(f"{_CONTENTION_NOTE} `search run` times it again once the machine is idle.")
    other_host_trials = [str(point.trial) for point in points if not point.was_timed_on(baseline.machine)]
    if other_host_trials:
        notes.append(f"Timed on another machine, before the run moved: {', '.join(other_host_trials)}.")
    notes += trial_details.describe_score_scale(baseline)
    return notes


def _describe_nearest_misses(results: Results) -> list[str]:
    lines = []
    for point in results.nearest_misses:
        violations = results.goal.compute_violations(point)
        excesses = {name: f"{excess:.0%}" for name, excess in violations.items() if excess > 0}
        if DROP_LIMIT in excesses:
            excesses[DROP_LIMIT] = format_points(round(point.drop - results.goal.limits[DROP_LIMIT], 2))
        summary = ", ".join(f"{name} by {excess}" for name, excess in excesses.items())
        lines.append(f"No point meets the constraints. Trial {point.trial} misses {summary}.")
    return lines


def _describe_unmeasured_trials(results: Results, everything: bool) -> list[str]:
    lines = []
    if everything:
        if results.stopped:
            lines.append(f"Stopped before training, for their stitched scores: {', '.join(map(str, results.stopped))}.")
        lines.extend(f"Trial {trial} failed: {cause}" for trial, cause in results.failures.items())
    elif results.failures:
        lines.append(f"Failed trials: {len(results.failures)}. `search front --all` gives the causes.")
    return lines


def print_run_summary(results: Results) -> None:
    print_front(results)
    if results.trials:
        print_lines(
            "",
            f"Open {results.directory.report} to inspect it. A larger --trials and --time extend this run.",
            f"Next: {advice.describe_next_command(results)}",
        )


def print_selection(results: Results, max_drop: str | None, is_resized: bool = False) -> None:
    """Print which point `export` selected within `max_drop` or by default, and any faster one that noise excluded."""
    limit, _ = parse_selectors(max_drop, None)
    if is_resized:
        print_lines("The point is selected by the run's figures, at the run's input size:")
    print_paragraphs(advice.describe_selection(results, limit))


def print_family_fronts(results: Results) -> None:
    fronts = results.by_family()
    if not fronts:
        print_lines("No such plan has ended yet.")
        return
    for name, points in fronts.items():
        print_lines("", f"{name} alone")
        print_renderable(build_points_table(points, results, equal_training=True))
    print_lines(
        "", "All had the same training, and drop is from the dense model with no more. * is on the run's own front."
    )
    print_paragraphs(trial_details.describe_seen_images(results.trials[0]))


def print_comparison(runs: dict[str, Results], everything: bool) -> None:
    """Print the fronts of several runs, a summary of each, and the settings in which they differ."""
    measured_runs = {name: results for name, results in runs.items() if results.trials}
    if measured_runs:
        print(draw_front_plot(list(measured_runs.values()), create_console().width, lettered=True))
    rows = []
    for letter, (name, results) in zip(RUN_LETTERS, measured_runs.items(), strict=False):
        label = f"{letter}: {name}"
        print_lines("", label)
        print_renderable(build_points_table(_select_listed_points(results, everything), results))
        print_paragraphs(trial_details.describe_seen_images(results.trials[0]))
        rows.append([label, *_format_comparison_cells(results)])
    print()
    headers = ["run", "original %", "points", *(f"within {max_drop}" for max_drop in _COMPARED_DROPS)]
    print_renderable(build_table(headers, rows, text_column_count=1))
    for name in runs:
        if name not in measured_runs:
            print_lines(f"{name} has no measured point yet.")
    if differences := ", ".join(_list_differences(list(measured_runs.values()))):
        print_lines("", f"These runs differ in {differences}. Each speedup is against that run's own original.")


def _format_comparison_cells(results: Results) -> list[str]:
    cells = [results.trials[0].format_score().removesuffix("%"), str(len(results.trials))]
    for max_drop in _COMPARED_DROPS:
        point = results.find_fastest_within(max_drop)
        cells.append(f"{point.speedup:.2f}x, {point.latency_ms:.3g} ms" if point else "")
    return cells


def _list_differences(runs: list[Results]) -> list[str]:
    """Return the sections of the study, and "CPU", in which some of the runs differ."""
    settings = [_read_comparable_settings(results) for results in runs]
    return [key for key in (*_COMPARED_SECTIONS, "CPU") if any(other[key] != settings[0][key] for other in settings)]


def _read_comparable_settings(results: Results) -> dict[str, Any]:
    """Return the run's settings without unset keys, so that keys which an earlier format lacks are no difference."""
    record = results.directory.read_record()
    settings: dict[str, Any] = {"CPU": results.trials[0].machine["cpu"]}
    for section in _COMPARED_SECTIONS:
        settings[section] = {key: value for key, value in record.identity[section].items() if value is not None}
    settings["task"]["accuracy"] = record.study.task.accuracy  # has a default for earlier formats
    return settings


def print_trial(description: dict[str, Any]) -> None:
    """Print the result of `search.show`."""
    point = Point(**{key: description[key] for key in Point.__annotations__})
    print_lines(*trial_details.summarize_point(point), "")
    headers = [column.replace(" before", "\nbefore") for column in trial_details.LAYER_COLUMNS]
    rows = map(trial_details.format_layer_cells, description["layers"])
    print_renderable(build_table(headers, rows, text_column_count=3))
    print_renderable(f"\n{trial_details.LAYER_TABLE_NOTE}\n")
    action = "export it" if point.has_weights else "train it again"
    print_lines(f"To {action}: {description['export']}")


def print_check(report: dict[str, Any]) -> None:
    """Print the result of `search.check`."""
    print_lines("{model}: {macs:,} MACs, {parameters:,} parameters".format(**report), "")
    if report["notes"]:
        print_paragraphs(report["notes"], bullet="- ")
        print()
    print_renderable(build_layers_table(report["layers"]))
    if report["arguments"]:
        print_lines("", "model", *(f"  {key} {values}" for key, values in report["arguments"].items()))
    for group, families in report["groups"].items():
        print_lines("", group)
        for family, distributions in families.items():
            options = ", ".join(f"{key} {values}" for key, values in distributions.items())
            print_lines(f"  {family:6}{options}".rstrip())
    status = "`search run` will stop: see the last note above." if report.get("run_error") else "The study is valid."
    print_lines("", f"Precision: {', '.join(report['precision'])}. Engines: {', '.join(report['engines'])}. {status}")


def print_retimed_front(retimed: Results, stored: Results) -> None:
    """Print the result of `search.bench` for a run, with the front that the run itself holds."""
    _print_remeasured_front(retimed, stored, f"this machine ({retimed.trials[0].machine['cpu']})")


def print_device_front(retimed: Results, stored: Results) -> None:
    """Print the result of `search.bench` for a device's timings, with the front that the run itself holds."""
    machine = retimed.trials[0].machine
    device = f"the device ({machine['cpu']}, {machine['kernels']}, {machine['threads']} of {machine['cores']} cores)"
    _print_remeasured_front(retimed, stored, device)
    print_lines("On the device, speedup is against the original in fp32 on our engine. Accuracy is the run's.")
    timed_trials = {point.trial for point in retimed.trials}
    if untimed_trials := [str(point.trial) for point in stored.reported if point.trial not in timed_trials]:
        print_lines(f"Not in the program, so not compared: {', '.join(untimed_trials)}.")


def _print_remeasured_front(retimed: Results, stored: Results, machine: str) -> None:
    _print_plot(retimed)
    print_renderable(build_points_table(_select_listed_points(retimed, everything=True), retimed))
    print_lines("", f"* is on the front on {machine}. The run is unchanged.", *_describe_nearest_misses(retimed))
    if any(point.disturbed for point in retimed.trials):
        print_lines(_CONTENTION_NOTE)
    print_paragraphs(trial_details.describe_seen_images(retimed.trials[0]))
    stored_front = ", ".join(f"{point.trial} at {point.speedup:.2f}x" for point in stored.front)
    print_lines(f"Its own front, on {stored.trials[0].machine['cpu']}: {stored_front}.")


def _print_plot(results: Results) -> None:
    print(draw_front_plot([results], create_console().width), end="\n\n")
