"""Reads a run's results with plain SQL, because Optuna takes a second to import and more to load 1,000 trials."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import Any

from layers.errors import InputError
from search.storage.comparison import add_relative_metrics
from search.storage.records import TrialDetails, TrialRecord, parse_record
from search.storage.results import Point, Results
from search.storage.run_directory import BASELINE_TRIAL, RunDirectory
from search.storage.schemas import StoredStudy, translate_read_errors
from search.storage.validation_data import SAMPLE_KEY, ValidationData, read_validation_data

SEARCH_STUDY = "search"
"""The name of the Optuna study that holds every trial."""

UPDATES_KEY = "final"
"""The study attribute that holds later measurements, by trial."""

DETAILS_PREFIX = "details "
"""Followed by a trial's number, the study attribute that holds its later details."""

Records = dict[int, TrialRecord]
Updates = dict[str, dict[str, Any]]

# A trial without per-image results has its accuracy by class only in its details.
_TRIAL_QUERY = f"""
SELECT number, key, value_json FROM trial_user_attributes JOIN trials USING (trial_id) JOIN studies USING (study_id)
WHERE study_name = ? AND state != 'RUNNING' AND (key != 'details' OR ? OR trial_id IN (
    SELECT trial_id FROM trial_user_attributes WHERE key = 'measured' AND NOT instr(value_json, '"{SAMPLE_KEY}"')
)) ORDER BY number
"""
_STUDY_QUERY = f"""
SELECT key, value_json FROM study_user_attributes JOIN studies USING (study_id)
WHERE study_name = ? AND (key = '{UPDATES_KEY}' OR (key LIKE '{DETAILS_PREFIX}%' AND ?))
"""


def read_results(directory: RunDirectory) -> Results:
    return read_run(directory, with_details=False)[0]


def read_measured_results(directory: RunDirectory) -> Results:
    """Like `read_results`, but raise InputError if the run has no point."""
    results = read_results(directory)
    if not results.trials:
        raise InputError(f"{directory.path} has no measured point yet. `search run` continues it.")
    return results


def read_run(directory: RunDirectory, with_details: bool = True) -> tuple[Results, Records]:
    """Return the run's results, and the record of each trial that has ended."""
    study = directory.read_record().study
    if not directory.database.exists():
        return Results(directory), {}
    with translate_read_errors(directory.database):
        records, updates = _query_database(directory, with_details)
        for number, record in records.items():
            if with_details and record.measured is not None and record.details is None:
                raise ValueError(f"trial {number} has no details")
        return assemble_results(directory, study, records, updates), records


def _query_database(directory: RunDirectory, with_details: bool) -> tuple[Records, Updates]:
    with closing(sqlite3.connect(directory.database, timeout=30)) as database:
        database.execute("BEGIN")
        if database.execute("SELECT 1 FROM sqlite_master WHERE type NOT IN ('table', 'index')").fetchone():
            raise ValueError("it has views or triggers, which could run without end")
        trial_rows = database.execute(_TRIAL_QUERY, (SEARCH_STUDY, with_details)).fetchall()
        study_rows = database.execute(_STUDY_QUERY, (SEARCH_STUDY, with_details)).fetchall()
    attributes: dict[int, dict[str, Any]] = defaultdict(dict)
    for number, key, text in trial_rows:
        attributes[number][key] = json.loads(text)
    records = {number: parse_record(TrialRecord, content) for number, content in attributes.items()}
    updates = {}
    for key, text in study_rows:
        if key == UPDATES_KEY:
            updates = dict(json.loads(text))
        else:
            number = int(key.removeprefix(DETAILS_PREFIX))
            records[number] = replace(records[number], details=parse_record(TrialDetails, json.loads(text)))
    return records, updates


def assemble_results(directory: RunDirectory, study: StoredStudy, records: Records, updates: Updates) -> Results:
    """Return the results of the trials that have ended, with `updates` laid over their first measurements."""
    validation = read_validation_data(directory, study)
    points = []
    failures = {}
    pruned_numbers = []
    for number, record in records.items():
        if record.cause:
            failures[number] = record.cause
        elif record.measured is None:
            pruned_numbers.append(number)
        else:
            measured = record.measured | updates.get(str(number), {})
            points.append(_parse_point(number, record, measured))
            if SAMPLE_KEY in measured:
                validation.samples[number] = validation.decode_sample(measured[SAMPLE_KEY])
            elif record.details:
                validation.samples[number] = validation.decode_class_accuracies(record.details.class_accuracies)
    results = build_results(directory, study, add_relative_metrics(points, validation), validation)
    return replace(results, failures=failures, stopped=pruned_numbers)


def _parse_point(number: int, record: TrialRecord, measured: dict[str, Any]) -> Point:
    spec = record.spec
    spec_fields = {
        "trial": number,
        "plan": spec.plan,
        "precision": spec.plan["precision"],
        "source": spec.source,
        "recipe": spec.hyperparameters,
        "parent": spec.parent,
        "predicted_speedup": spec.predicted_speedup,
    }
    return parse_record(Point, measured | spec_fields)


def build_results(
    directory: RunDirectory, study: StoredStudy, points: list[Point], validation: ValidationData
) -> Results:
    """Return the results of `points`, which `add_relative_metrics` has completed, with their front."""
    candidates = _filter_by_precision(points, study)
    return Results(directory, trials=points, validation=validation, candidates=candidates).apply_goal(study.goal)


def _filter_by_precision(points: list[Point], study: StoredStudy) -> list[Point]:
    """Return the selectable points. Dense int8 is measured in every study, even where int8 is ruled out."""
    return [
        point
        for point in points
        if point.precision in study.target.precision or point.trial in (BASELINE_TRIAL, point.reference_trial)
    ]
