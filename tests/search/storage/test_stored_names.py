"""The keys that a run stores. Earlier runs have them on disk, so renaming a Python field must not change them."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing

import pytest

_TRAINING_KEYS = [
    *("train_images", "train_seconds", "trained_with_rounding", "trained_on", "stitched_divergence", "sparsity"),
    *("macs", "parameters", "size_bytes"),
]
FORMAT_2_KEYS = {
    "job": [
        *("source", "plan", "recipe", "images", "parent", "earlier_images", "choices", "predicted_speedup"),
        *("damage", "most_divergence", "expendable", "number"),
    ],
    "measured": [
        *_TRAINING_KEYS,
        *("engine", "engines_ms", "latency_ms", "speedup", "speedup_spread", "machine", "disturbed"),
        *("accuracy", "accuracy_margin", "metric", "ended_seconds"),
    ],
    "details": ["macs", "gates", "time", "by_class"],
    "trained.json": [*_TRAINING_KEYS, "details"],
    "inputs.json": ["shape", "mean", "std", "crop", "interpolation", "ready", "classes", "classifies"],
    "run.json": ["format", "study"],
    "run.json study": [
        *("model", "data", "task", "space", "teacher", "train", "target", "goal", "seed"),
        *("files", "classes", "source"),
    ],
}
KEYS_ADDED_IN_FORMAT_3 = {
    "job": ["parent_accuracy", "pruning"],
    "measured": ["validation_sample", "was_restored"],
    "trained.json": ["was_restored"],
    "inputs.json": [
        *("crop_mode", "channel_order", "max_value", "exact_resize", "output_kind", "flip", "shift"),
        *("trained", "deduplicated", "validation_seen", "test_seen"),
        *("task_type", "main_output", "output_structure", "is_imitation", "scores_agreement"),
    ],
    "run.json": ["stated_keys", "budget", "report"],
}
_ATTRIBUTE_QUERY = """
SELECT key, value_json FROM trial_user_attributes JOIN trials USING (trial_id) JOIN studies USING (study_id)
WHERE study_name = 'search' AND key IN ('job', 'measured', 'details')
"""


def read_stored_keys(run_path):
    """Return the keys of each kind of record, over all trials. It uses none of the product's readers."""
    keys = defaultdict(set)
    with closing(sqlite3.connect(run_path / "study.db")) as database:
        for name, text in database.execute(_ATTRIBUTE_QUERY):
            keys[name].update(json.loads(text))
    for path in (*run_path.glob("trials/*/trained.json"), run_path / "data/inputs.json", run_path / "run.json"):
        keys[path.name].update(json.loads(path.read_bytes()))
    keys["run.json study"].update(json.loads((run_path / "run.json").read_bytes())["study"])
    return keys


def test_the_format_2_keys_are_those_of_the_released_sample(format_2_sample):
    assert read_stored_keys(format_2_sample / "run") == {name: set(keys) for name, keys in FORMAT_2_KEYS.items()}


@pytest.mark.parametrize("name", FORMAT_2_KEYS)
def test_a_new_run_stores_exactly_the_pinned_keys(finished, name):
    expected = {*FORMAT_2_KEYS[name], *KEYS_ADDED_IN_FORMAT_3.get(name, ())}
    assert read_stored_keys(finished[0])[name] == expected


def test_a_new_run_stores_its_budget_under_the_studys_keys(finished):
    record = json.loads((finished[0] / "run.json").read_bytes())
    assert set(record["budget"]) == {"trials", "time", "workers", "cpus", "gpus", "patience", "keep"}
