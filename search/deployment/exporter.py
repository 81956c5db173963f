"""Writes points of a run as exports, and has each checked in a new process."""

import json
import logging
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, assert_never

from layers.error_context import error_key
from layers.errors import InputError
from layers.ir.export_directory import EXPORT_FORMAT, MANIFEST_FILE
from layers.ir.output_structure import decode_structure, list_output_names
from layers.ir.serialization import GRAPH_FILE
from search.data.preprocessing import Preprocessing
from search.deployment.check_report import (
    CheckCrashed,
    CheckFailed,
    CheckPassed,
    CheckReport,
    describe_export_file,
    parse_reports,
)
from search.deployment.resized_run import ResizedRun
from search.deployment.study_template import render_study
from search.storage.records import HoldoutResult, dump_record
from search.storage.results import Point, Results
from search.storage.run_directory import RunDirectory
from search.storage.trusted_projects import find_project
from search.system.atomic import atomic_write, check_directory_is_new, remove_partial_files, write_json
from search.system.disk import translate_disk_errors
from spaces.definition.resolution import ImageSize, parse_image_size

logger = logging.getLogger(__name__)

Manifest = dict[str, Any]
"""The contents of manifest.json, which `search.export` returns."""

# The garbage collector is configured before the imports, which it would otherwise slow down.
_CHECK_SCRIPT = """
import sys
from search.system.memory import reduce_gc_frequency
reduce_gc_frequency()
from search.deployment.verification import main
main(*sys.argv[1:])
"""
_COPIED_FILES = ("plan.json", "model.safetensors", GRAPH_FILE)
_SIZE_INDEPENDENT_KEYS = (
    *("trial", "precision", "parameters", "train_images", "reference_trial", "accuracy_kind"),
    *("metric_name", "metric_step"),
    *("validation_seen", "test_seen", "threads", "batch", "data"),
)


def parse_export_size(size: int | str | Sequence[int] | None) -> ImageSize | None:
    if size is None:
        return None
    with error_key("size"):
        height, width = parse_image_size(size)
    return height, width


def export_points(
    results: Results,
    points: list[Point],
    output_directory: Path,
    use_subdirectories: bool,
    size: ImageSize | None = None,
) -> dict[Path, Manifest]:
    """Export into `output_directory` itself or, if `use_subdirectories`, into a subdirectory for each point.

    Return the manifests by directory. If some points fail, the others are kept, and InputError names the failures.
    With `size`, the points are rebuilt for inputs of that height and width.
    """
    check_directory_is_new(output_directory, "an export")
    with _open_run_at_size(results.directory, points, size) as run:
        return _write_exports(run, points, output_directory, use_subdirectories)


@contextmanager
def _open_run_at_size(run: RunDirectory, points: list[Point], size: ImageSize | None) -> Iterator[RunDirectory]:
    """Yield the run itself if the points already take `size`, and otherwise the run with their rebuilt files."""
    run_size = run.read_baseline_config().shape[1:]
    if size is None or all(tuple(point.plan.get("resolution", run_size)) == size for point in points):
        yield run
        return
    from search.deployment.rebuilding import rebuild_trials  # imports torch

    with TemporaryDirectory(prefix="convsearch-") as trials_directory:
        resized_run = ResizedRun(run.path, Path(trials_directory))
        with translate_disk_errors(resized_run.trials_directory):
            rebuild_trials(run, points, size, resized_run)
        yield resized_run


def _write_exports(
    run: RunDirectory, points: list[Point], output_directory: Path, use_subdirectories: bool
) -> dict[Path, Manifest]:
    names = {point.trial: f"trial-{point.trial}" if use_subdirectories else "" for point in points}
    resolved_directory = output_directory.resolve()
    remove_partial_files(resolved_directory.parent, resolved_directory.name)
    with translate_disk_errors(output_directory), atomic_write(resolved_directory) as partial_directory:
        directories = {trial: partial_directory / name for trial, name in names.items()}
        failures: dict[int, str] = {}
        for point in points:
            try:
                _write_files(run, point, directories[point.trial], output_directory / names[point.trial])
            except FileNotFoundError as error:
                failures[point.trial] = f"{error.filename} is missing"
        written_directories = {trial: directory for trial, directory in directories.items() if trial not in failures}
        checks, check_failures = _check_exports(run, written_directories)
        failures |= check_failures
        if not checks:
            raise InputError(_describe_failures(failures))
        manifests = {}
        for point in points:
            if point.trial in failures:
                shutil.rmtree(directories[point.trial])
            else:
                manifests[point.trial] = _build_manifest(run, point, checks[point.trial])
                write_json(directories[point.trial] / MANIFEST_FILE, manifests[point.trial])
    if failures:
        exported = ", ".join(names[trial] for trial in manifests)
        raise InputError(
            f"{_describe_failures(failures)}\nThe other points are checked and in {output_directory}: {exported}."
        )
    return {output_directory / names[trial]: manifest for trial, manifest in manifests.items()}


def _describe_failures(failures: dict[int, str]) -> str:
    return "\n".join(f"Trial {trial} was not exported, because {cause}" for trial, cause in failures.items())


def _write_files(run: RunDirectory, point: Point, directory: Path, final_directory: Path) -> None:
    """Write all files but the manifest and model.onnx, which depend on the check."""
    directory.mkdir(parents=True)
    for name in _COPIED_FILES:
        shutil.copyfile(run.get_trial_path(point.trial) / name, directory / name)
    identity = run.read_record().identity
    study_text = render_study(identity, point, find_project(identity), final_directory)
    (directory / "study.yaml").write_text(study_text, "utf-8")


def _build_manifest(run: RunDirectory, point: Point, check: CheckPassed) -> Manifest:
    study = run.read_record().study
    baseline = run.read_baseline_config()
    preprocessing = Preprocessing.from_stored(baseline).with_input_size(point.plan.get("resolution"))
    measured = {key: value for key, value in asdict(point).items() if key not in ("plan", "sparsity")}
    measured |= {"threads": study.target.threads, "batch": study.target.batch, "data": study.data.name}
    resizing_keys = {}
    if isinstance(run, ResizedRun) and check.resized:
        origin = {
            "shape": list(preprocessing.shape),
            "image_size": list(preprocessing.pixel_size),
            "measured": measured,
        }
        resizing_keys = {"resized_from": origin}
        preprocessing = replace(preprocessing, shape=run.input_shape, decoded_size=None)
        measured = {key: measured[key] for key in _SIZE_INDEPENDENT_KEYS} | check.resized.to_manifest_keys()
        measured |= dump_record(HoldoutResult())
    if check.holdout:
        measured |= dump_record(check.holdout)
    graph_name = describe_export_file(GRAPH_FILE, point.trial)
    if any((failure.model, failure.engine) == (graph_name, measured["engine"]) for failure in check.engine_failures):
        measured |= _describe_checked_engine(check)  # `layers.load` must not default to an engine that crashes
    return {
        "format": EXPORT_FORMAT,
        "model": study.model.name,
        "input": preprocessing.to_stored().model_dump(),
        "classes": baseline.classes,
        "classifies": baseline.classifies,
        "output_kind": baseline.output_kind,
        "task_type": baseline.task,
        "outputs": list_output_names(decode_structure(baseline.output_structure)),
        "main_output": baseline.main_output,
        "validation_seen": baseline.validation_seen,
        "test_seen": baseline.test_seen,
        "measured": measured,
        **resizing_keys,
        **check.to_manifest_keys(),
    }


def _describe_checked_engine(check: CheckPassed) -> dict[str, Any]:
    """Return the keys of `measured` that depend on the engine, for the one on which the graph was checked."""
    [(engine, graph_check)] = check.graph_checks.items()
    return {
        "engine": engine,
        "engines_ms": {engine: graph_check.latency_ms},
        "latency_ms": graph_check.latency_ms,
        "speedup": graph_check.speedup,
        "speedup_over_int8": None,
        "disturbed": graph_check.disturbed,
        "machine": check.host,
    }


def _check_exports(run: RunDirectory, directories: dict[int, Path]) -> tuple[dict[int, CheckPassed], dict[int, str]]:
    """Return the checks that passed, and why each of the others did not, both by trial."""
    checks = {}
    failures = {}
    for report in _iterate_reports(run, directories):
        match report.result:
            case CheckPassed():
                checks[report.trial] = report.result
            case CheckFailed(reason):
                failures[report.trial] = f"it failed its check: {reason}"
            case CheckCrashed(cause, traceback):
                logger.info("The check of trial %d %s\n%s", report.trial, cause, traceback)
                failures[report.trial] = f"its check {cause}"
            case _:
                assert_never(report.result)
    return checks, failures


def _iterate_reports(run: RunDirectory, directories: dict[int, Path]) -> Iterator[CheckReport]:
    """Yield each trial's report from a subprocess. A crash fails one trial, and a new process checks the rest."""
    pending = {trial: str(directory) for trial, directory in directories.items()}
    # With -P, a user's layers.py in the working directory does not shadow ours.
    command = [sys.executable, "-P", "-c", _CHECK_SCRIPT, str(run.path)]
    if isinstance(run, ResizedRun):
        command.append(str(run.trials_directory))
    while pending:
        process = subprocess.run(command, input=json.dumps(pending), capture_output=True, text=True, check=False)
        for report in parse_reports(process.stdout):
            del pending[report.trial]
            yield report
        if pending:
            trial = next(iter(pending))
            del pending[trial]
            last_line = process.stderr.strip().rpartition("\n")[2]
            cause = f"ended with status {process.returncode}. {last_line}".strip()
            yield CheckReport(trial, CheckCrashed(cause, process.stderr))
