"""Prints the human-readable output of the commands on exports and libraries."""

import shlex
from pathlib import Path
from typing import Any

from search.cli.console import describe_timing_setup, print_lines, print_paragraphs, print_renderable
from search.reporting import trial_details
from search.reporting.tables import (
    build_table,
    format_score_cell,
    get_score_header,
)
from search.storage.records import EngineFailure
from search.storage.results import Point
from search.system.escaping import escape_controls

_EXPORT_CHECK_FORMATS = {"difference": "{:.1e}", "accuracy": "{}", "latency_ms": "{:.3g}", "speedup": "{:.2f}x"}


def print_export(directory: Path | str, manifest: dict[str, Any]) -> None:
    """Print an export's measurements, and the results of its verification."""
    if "resized_from" in manifest:
        print_paragraphs(_describe_resized_export(directory, manifest))
    else:
        _print_run_figures(directory, manifest)
    _print_verification(manifest)


def print_library(directory: Path, summary: dict[str, Any]) -> None:
    """Print what `search compile` wrote."""
    name = summary["name"]
    size_bytes = summary["file_bytes"][f"lib{name}.so"]
    print_lines(
        f"{directory}: {name}.h, lib{name}.a and lib{name}.so ({size_bytes / 1e6:,.1f} MB), "
        f"for {summary['target']} with the kernels {', '.join(summary['kernels'])}.",
        f"A workspace takes {summary['workspace_bytes'] / 1e6:,.1f} MB. example.c checks the library on a test vector.",
    )


def print_benchmark_program(run: Path, directory: Path, summary: dict[str, Any]) -> None:
    """Print what `search compile` wrote for a run."""
    [(name, size_bytes)] = summary["file_bytes"].items()
    lines = [
        f"{directory / name} ({size_bytes / 1e6:,.1f} MB) times trials {', '.join(map(str, summary['trials']))}, "
        f"on {summary['target']} with the kernels {', '.join(summary['kernels'])}.",
        *(f"Trial {omission['trial']} is left out. {omission['cause']}" for omission in summary["omitted"]),
    ]
    if summary["sample_images"]:
        lines.append(f"It holds {summary['sample_images']} of the run's validation images.")
    if not summary["static"]:
        lines.append("The C compiler cannot link statically, so the device needs a compatible glibc.")
    command = shlex.join(["search", "bench", str(run), "--timings", "timings.json"])
    print_lines(*lines, f"On the device: ./{name} > timings.json", f"Then here: {command}")


def _describe_resized_export(directory: Path | str, manifest: dict[str, Any]) -> list[str]:
    measured = manifest["measured"]
    origin = manifest["resized_from"]
    size, run_size, image_size = (
        "{}x{}".format(*shape[-2:]) for shape in (manifest["input"]["shape"], origin["shape"], origin["image_size"])
    )
    lines = [
        f"{directory}: trial {measured['trial']}, rebuilt for {size} inputs: {measured['latency_ms']:.3g} ms on "
        f"{measured['engine']}, {measured['speedup']:.2f}x faster than the original at that size."
    ]
    run_point = _parse_point(origin["measured"])
    if measured["accuracy"] is None:
        lines.append(
            f"Its accuracy at {size} is not measured, because its outputs there do not fit the run's labels, "
            "or the study's metric is not known on this machine."
        )
    else:
        drop = trial_details.format_interval(measured["drop"], measured["drop_margin"])
        score = run_point.format_score(measured["accuracy"])
        text = f"At {size}: {score}, drop {drop} from trial {measured['reference_trial']} there."
        if measured["test_accuracy"] is not None:
            test_drop = trial_details.format_interval(measured["test_drop"], measured["test_drop_margin"])
            text += f" On test: {run_point.format_score(measured['test_accuracy'])}, drop {test_drop}."
        lines.append(f"{text} These are the run's {image_size} images, resampled; your own may score differently.")
        lines += trial_details.describe_seen_images(run_point)
    lines.append(
        f"In its run, at {run_size}, it had {run_point.format_score()} and took "
        f"{origin['measured']['latency_ms']:.3g} ms."
    )
    return lines


def _parse_point(measured: dict[str, Any]) -> Point:
    point_fields = {key: value for key, value in measured.items() if key in Point.__annotations__}
    return Point(plan={"precision": measured["precision"], "layers": {}}, **point_fields)  # a manifest has no plan


def _print_run_figures(directory: Path | str, manifest: dict[str, Any]) -> None:
    point = _parse_point(manifest["measured"])
    print_lines(
        f"{directory}: trial {point.trial}, {point.format_score()} (drop {point.drop:.1f}), "
        f"{point.latency_ms:.3g} ms, {point.speedup:.2f}x faster on {point.engine}."
    )
    print_paragraphs(trial_details.describe_accuracy(point))
    if decoded_size := manifest["input"].get("decoded_size"):
        print_lines("It takes {}x{} inputs, reduced from {}x{}.".format(*manifest["input"]["shape"][1:], *decoded_size))
    if point.test_accuracy is None:
        print_lines("It has not been scored on the test images.")


def _print_verification(manifest: dict[str, Any]) -> None:
    checks_by_file = {file: checks or {} for file, checks in manifest["checked"].items() if file != "machine"}
    point = _parse_point(manifest.get("resized_from", manifest)["measured"])
    rows = []
    is_contended = False
    for file, checks in checks_by_file.items():
        for engine, check in checks.items():
            rows.append([file, engine, *_format_verification_cells(check, point)])
            if check.get("disturbed"):
                is_contended = True
    print_lines("Checked in a new process:")
    headers = [
        "file",
        "engine",
        "difference",
        get_score_header(point).replace("-\n", "").replace("\n", " "),
        "ms",
        "speedup",
    ]
    print_renderable(build_table(headers, rows, text_column_count=2))
    print_paragraphs([str(EngineFailure(**failure)) for failure in manifest.get("engine_failures", ())])
    if manifest.get("onnx_weights") == "uint8":
        print_lines(
            "model.onnx has unsigned 8-bit weights, which are exact on every CPU but slower than seven-bit ones."
        )
    if is_contended:
        print_lines("The machine was busy, so these speeds are uncertain. `search bench` times the export again.")
    for file, checks in checks_by_file.items():
        if not checks:
            print_lines(f"{file} is not checked, because the study's own code is not known on this machine.")


def _format_verification_cells(check: dict[str, Any], point: Point) -> list[str]:
    cells = []
    for key, template in _EXPORT_CHECK_FORMATS.items():
        value = check.get(key)
        if key == "accuracy" and value is not None:
            value = format_score_cell(point, value)
        cells.append("" if value is None else template.format(value))
    return cells


def print_predictions(predictions: list[dict[str, Any]]) -> None:
    """Print one line for each image."""
    for prediction in predictions:
        probabilities = prediction.get("probabilities") or prediction.get("areas", {})
        labels = ", ".join(f"{name} {probability:.1%}" for name, probability in probabilities.items())
        if "mask" in prediction:
            labels = f"{prediction['mask']} ({labels})"
        line = f"{prediction['file']}: {labels or prediction['output']}"
        print(escape_controls(line).replace("\n", "\\n"))


def print_export_timings(report: dict[str, Any]) -> None:
    """Print the result of `search.bench` for an export."""
    rows = [
        [timing["file"], timing["engine"], f"{timing['latency_ms']:.3g}", f"{timing['median_ms']:.3g}"]
        for timing in report["timings"]
    ]
    print_renderable(build_table(["file", "engine", "ms", "median ms"], rows, text_column_count=2))
    summary = f"Timed on {describe_timing_setup(report)}."
    if report["disturbed"]:
        summary += " The machine was busy, so these are uncertain."
    measured = report["measured"]
    occasion = "At its export" if report["resized"] else "In its study"
    print_lines(
        "",
        summary,
        f"{occasion}: {measured['latency_ms']:.3g} ms on {measured['engine']}, on {describe_timing_setup(measured)}.",
    )
