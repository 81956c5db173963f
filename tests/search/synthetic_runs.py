"""Builds the results of runs from predictions and measurements that the test specifies."""

import json

import numpy as np

from search.storage.reader import assemble_results, read_run
from search.storage.records import Measurement, TrialRecord, dump_record, parse_record
from search.storage.run_directory import RunDirectory
from search.storage.validation_data import SAMPLE_KEY
from search.training.scoring import score_predictions

STUDY = {
    "model": {"name": "model.py:build", "arguments": {}, "weights": None, "files": []},
    "data": {"name": "images"},
    "task": {},
    "target": {"threads": 1, "batch": 1, "precision": ["fp32", "int8"], "engines": ["convsearch"]},
    "goal": {},
    "files": {},
}
PREPROCESSING = {"shape": [3, 8, 8], "mean": [0], "std": [1], "crop": None, "interpolation": "bilinear", "ready": False}
LOOKUP_LAYERS = {"conv": {"family": "lcnn"}}


def create_run_directory(path, labels, study=None, **baseline_fields):
    (path / "data").mkdir(parents=True)
    np.save(path / "data/validation-labels.npy", labels)
    classes = {"classes": [f"class-{label}" for label in range(labels.max() + 1)], "classifies": True}
    (path / "data/inputs.json").write_text(json.dumps(PREPROCESSING | classes | baseline_fields))
    (path / "run.json").write_text(json.dumps({"format": 3, "study": STUDY | (study or {})}))
    return RunDirectory(path)


def predict_with_errors(labels, error_indices):
    predictions = labels.copy()
    predictions[error_indices] = (labels[error_indices] + 1) % (labels.max() + 1)
    return predictions


def create_record(labels, predictions, speedup, kind="plan", train_images=0, is_paired=True, is_balanced=False):
    """Return a trial's stored attributes.

    `kind` is "fp32" or "int8" for a dense model. Without `is_paired`, the record is one of format 2.
    """
    score = score_predictions(predictions, labels, is_balanced)
    plan = {"precision": "fp32" if kind == "fp32" else "int8", "layers": LOOKUP_LAYERS if kind == "plan" else {}}
    measured = {
        "accuracy": score.accuracy,
        "accuracy_margin": score.margin,
        "speedup": speedup,
        "speedup_spread": 0,
        "latency_ms": 10 / speedup,
        "engine": "convsearch",
        "engines_ms": {},
        "macs": 1000,
        "parameters": 100,
        "size_bytes": 400,
        "train_images": train_images,
        "machine": {"cpu": "test", "kernels": "portable", "versions": {}},
    }
    if is_paired:
        measured[SAMPLE_KEY] = score.encode_sample()
    spec = {"plan": plan, "source": "sampler", "recipe": {}, "parent": None, "predicted_speedup": None}
    return {"job": spec, "measured": measured, "details": {"macs": {}, "by_class": score.by_class}}


def read_measurement(run_directory, number, **changes):
    """Return a stored trial's first measurement, with `changes` to its stored keys."""
    _, records = read_run(run_directory)
    record = records[number]
    return Measurement.from_stored(record.measured | {"details": dump_record(record.details)} | changes)


def build_run_results(run_directory, records):
    parsed = {number: parse_record(TrialRecord, record) for number, record in enumerate(records)}
    return assemble_results(run_directory, run_directory.read_record().study, parsed, {})
