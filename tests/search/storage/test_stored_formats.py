"""Runs, plans and exports from an earlier release, from a later release, or from an untrusted source."""

import csv
import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import layers
import search
import spaces
from layers.backends.registry import EXTERNAL_ENGINES, open_onnx
from layers.errors import GraphError, InputError, StorageError
from layers.ir.graph import INPUT, OUTPUT, Graph
from layers.ir.node import Value
from layers.ir.operators import OnnxSubgraph
from layers.ir.serialization import write_graph
from search.cli import deployment_output, output
from search.reporting.csv_output import format_points_csv
from search.storage.run_directory import RunDirectory
from search.storage.trial_store import TrialStore
from search.storage.trusted_projects import find_trusted_project
from tests.search.synthetic_runs import read_measurement
from tests.soak.readers import create_readers, is_mutation_accepted, unpack_sample

BATCH = np.linspace(-2, 2, 2 * 3 * 32 * 32, dtype=np.float32).reshape(2, 3, 32, 32)


@pytest.fixture
def sample(tmp_path):
    return unpack_sample(tmp_path)


def edit_json(path, mutate):
    content = json.loads(path.read_text())
    mutate(content)
    path.write_text(json.dumps(content))


def test_a_run_of_format_1_opens_with_all_its_values_and_resumes(sample):
    stored = json.loads((sample / "front.json").read_text())
    current = search.front(sample / "run").as_dict(everything=True)
    for name in ("front", "trials"):
        assert all(old.items() <= new.items() for old, new in zip(stored[name], current[name], strict=True))
    assert search.show(sample / "run", 3)["layers"] and search.report(sample / "run").exists()
    results = search.run(sample / "study.yaml", sample / "run", settings=["budget.keep=0"], quiet=True)
    expected = [(point["plan"], True) for point in stored["trials"]]
    assert [(point.plan, point.has_weights) for point in results.trials] == expected


def test_an_export_and_a_plan_of_format_1_reproduce_their_stored_outputs(sample):
    expected = np.load(sample / "outputs.npy")
    model = spaces.network("cifar/resnet8", 2, width=4)
    np.testing.assert_allclose(layers.load(sample / "export")(BATCH), expected, atol=0.05)
    np.testing.assert_allclose(spaces.load(sample / "export", model)(torch.tensor(BATCH)).detach(), expected, atol=0.3)
    assert "Lookup" in repr(spaces.apply(model, sample / "export/plan.json", torch.tensor(BATCH)))


@pytest.mark.parametrize(
    ("name", "error_type", "read"),
    [
        ("run/run.json", StorageError, lambda sample: search.front(sample / "run")),
        ("run/run.json", StorageError, lambda sample: search.run(sample / "study.yaml", sample / "run")),
        ("export/manifest.json", GraphError, lambda sample: layers.load(sample / "export")),
        ("export/manifest.json", GraphError, lambda sample: search.predict(sample / "export", sample)),
        (
            "export/plan.json",
            InputError,
            lambda sample: spaces.apply(torch.nn.ReLU(), sample / "export/plan.json", BATCH),
        ),
    ],
)
def test_a_newer_format_is_rejected_and_named(sample, name, error_type, read):
    edit_json(sample / name, lambda content: content.update(format=99))
    with pytest.raises(error_type, match=r"format.* 99"):
        read(sample)


@pytest.mark.parametrize(
    ("name", "error_type"),
    [("run/trials/3/plan.json", StorageError), ("run/data", StorageError), ("export/engine.safetensors", GraphError)],
)
def test_a_link_out_of_the_directory_is_not_followed(sample, name, error_type):
    link_target = (sample / name).rename(sample / "private")
    (sample / name).symlink_to(link_target)
    with pytest.raises(error_type, match="leads out of its"):
        if name.startswith("run"):
            search.export(sample / "run", sample / "out", trial=3)
        else:
            layers.load(sample / "export")


def test_an_onnx_model_may_not_reference_external_data(sample):
    model = onnx.load(sample / "export/model.onnx")
    onnx.save(model, sample / "outside.onnx", save_as_external_data=True, location="private", size_threshold=0)
    content = (sample / "outside.onnx").read_bytes()
    for engine in EXTERNAL_ENGINES:
        with pytest.raises(GraphError, match="must hold its own weights"):
            open_onnx(engine, content, 1)
    node = OnnxSubgraph("", (INPUT,), (OUTPUT,))
    value = Value((2,), is_packed=False)
    write_graph(Graph((value, value), (node,), {"1.onnx": np.frombuffer(content, np.uint8)}), sample / "export")
    with pytest.raises(GraphError, match="must hold its own weights"):
        layers.load(sample / "export")


def test_a_weight_may_be_named_like_the_external_data_key():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[N, 1] x) => (float[N, 1] y) <float[1] location = {2}> '
        "{ y = Mul(x, location) }"
    )
    for engine in EXTERNAL_ENGINES:
        assert open_onnx(engine, model.SerializeToString(), 1)(np.ones((1, 1), np.float32)) == 2


@pytest.mark.parametrize(
    "model",
    [{"name": "run/untrusted.py:build"}, {"name": "timm/resnet18", "arguments": {"checkpoint_path": "private"}}],
)
def test_the_code_and_files_that_an_untrusted_run_names_are_not_used(sample, model, monkeypatch):
    monkeypatch.chdir(sample)
    (sample / "run/untrusted.py").write_text(f"open({str(sample / 'ran')!r}, 'w')")
    edit_json(sample / "run/run.json", lambda content: content["study"]["model"].update(model))
    assert not find_trusted_project(RunDirectory(sample / "run"))
    with pytest.raises(InputError, match="has not been run on this machine"):
        search.train("run", 3)
    if "arguments" not in model:
        [manifest] = search.export("run", "out", trial=3).values()
        assert manifest["checked"]["model.safetensors"] is None and not (sample / "ran").exists()


def test_a_database_may_not_hold_a_non_terminating_view(sample):
    with closing(sqlite3.connect(sample / "run/study.db")) as database:
        database.execute("DROP TABLE studies")
        query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT i study_id, '' study_name FROM n"
        database.execute(f"CREATE VIEW studies AS {query}")
    with pytest.raises(StorageError, match="has views"):
        search.front(sample / "run")


def test_names_are_escaped_in_the_terminal_and_in_csv(sample, capsys):
    name = "=[red]\x1b[2J"
    store = TrialStore(RunDirectory(sample / "run"))
    plan = {"precision": "fp32", "layers": {name: {"family": name}}}
    measurement = read_measurement(store.directory, 3)
    details = replace(measurement.training.details, macs={name: 1})
    spec = store.start_trial(replace(store.specs[3], plan=plan, params={}))
    store.complete_trial(spec, replace(measurement, training=replace(measurement.training, details=details)))
    results = search.front(sample / "run")
    output.print_front(results, everything=True)
    output.print_trial(search.show(sample / "run", spec.number))
    deployment_output.print_predictions([{"file": name, "probabilities": {name: 1}}])
    table = format_points_csv({name: (results.trials, results)})
    printed = capsys.readouterr().out
    assert "\x1b" not in printed + table and printed.count(r"=[red]\x1b[2J") >= 5
    assert {row["run"] for row in csv.DictReader(table.splitlines())} == {r"'=[red]\x1b[2J"}


def test_mutated_files_are_read_or_rejected(tmp_path):
    outcomes = []
    for paths, read in create_readers(tmp_path).values():
        outcomes += [is_mutation_accepted(paths, read, seed) for seed in range(12)]
    assert any(outcomes) and not all(outcomes)
