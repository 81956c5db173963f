"""Builds a run's benchmark program, runs it as a device would, and reads its timings."""

import json
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import search
from layers.errors import InputError
from layers.ir.serialization import write_graph
from layers.lowering.simulation import simulate
from search.cli import app
from search.deployment import device_benchmark
from search.deployment.device_timings import compute_point_fingerprint
from tests.layers.engine import test_neon
from tests.layers.engine.test_convolution import GatedBlock
from tests.search.synthetic_runs import (
    STUDY,
    build_run_results,
    create_record,
    create_run_directory,
    predict_with_errors,
)

LABELS = np.arange(200) % 2
ORIGINAL, DENSE_INT8, TRAINED_DENSE, ACCURATE_PLAN, GATED_PLAN = range(5)


def build_graph(model):
    return simulate(model, torch.randn(2, 3, 8, 8), "fp32").build_graph()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return the results of a run of two threads and batches of two."""
    directory = create_run_directory(tmp_path / "run", LABELS, {"target": STUDY["target"] | {"threads": 2, "batch": 2}})
    np.save(directory.data / "validation-pixels.npy", np.arange(200, dtype=np.uint8).repeat(192).reshape(200, 8, 8, 3))
    trials = [("fp32", 4, 1), ("int8", 6, 2), ("fp32", 2, 1), ("plan", 8, 4), ("plan", 20, 8)]
    records = [
        create_record(LABELS, predict_with_errors(LABELS, np.arange(error_count)), speedup, kind)
        for kind, error_count, speedup in trials
    ]
    results = build_run_results(directory, records)
    monkeypatch.setattr("search.storage.reader.read_results", lambda _: results)
    return results


@pytest.fixture
def run_with_graphs(run):
    """Give the run's trials their graphs. Only the original has much to compute."""
    directory = run.directory
    trivial_graph = build_graph(nn.ReLU())
    graphs = {
        ORIGINAL: test_neon.build_graph(),  # whose kernels are in the cache
        DENSE_INT8: trivial_graph,
        ACCURATE_PLAN: trivial_graph,
        GATED_PLAN: build_graph(GatedBlock(3, 8, 1, {"kernel_size": 1})),
    }
    for trial, graph in graphs.items():
        directory.get_trial_path(trial).mkdir(parents=True)
        write_graph(graph, directory.get_trial_path(trial))


def invoke_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def create_timings(run, latencies_ms):
    points = [
        {"trial": trial, "fingerprint": compute_point_fingerprint(run.get_point(trial)), "rounds_ms": [latency_ms] * 3}
        for trial, latency_ms in latencies_ms.items()
    ]
    return {"format": 1, "architecture": "aarch64", "threads": 2, "kernels": "neon", "cores": 4, "points": points}


@pytest.mark.usefixtures("run_with_graphs")
def test_program_times_the_front_on_an_emulated_device(run, tmp_path):
    options = "--to", tmp_path / "device", "--target", "aarch64", "--kernels", "neon-dotprod"
    output = invoke_command("compile", run.directory.path, *options)
    assert "times trials 0, 1, 3," in output and "Trial 4 is left out. It has gates" in output

    def run_program(cpu, *arguments):
        command = ["qemu-aarch64", "-cpu", cpu, tmp_path / "device/benchmark", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    (tmp_path / "timings.json").write_text(run_program("cortex-a76", "5").stdout)
    assert len(json.loads((tmp_path / "timings.json").read_text())["points"][2]["rounds_ms"]) == 5
    retimed = search.bench(run.directory.path, timings=tmp_path / "timings.json")
    assert retimed.get_point(ACCURATE_PLAN).speedup > 2
    assert {"kernels": "neon-dotprod", "threads": 2}.items() <= retimed.baseline.machine.items()

    for arguments in (["0"], ["1001"], ["3x"], ["--help"], ["1", "2"]):
        process = run_program("cortex-a76", *arguments)
        assert (process.returncode, process.stdout) == (1, "") and process.stderr.startswith("Usage")
    process = run_program("cortex-a53")
    assert process.returncode == 1 and "This CPU cannot run" in process.stderr


@pytest.mark.usefixtures("run_with_graphs")
def test_only_gated_points_get_validation_images_and_only_on_request(run, tmp_path, monkeypatch):
    inputs = {}

    def record_inputs(models, _targets, path, _labels):
        inputs.update({model.labels["trial"]: model.inputs for model in models})
        path.touch()

    monkeypatch.setattr(device_benchmark, "build_benchmark_program", record_inputs)
    assert search.compile(run.directory.path, tmp_path / "without")["sample_images"] == 0
    assert list(inputs) == [ORIGINAL, DENSE_INT8, ACCURATE_PLAN]
    assert search.compile(run.directory.path, tmp_path / "with", sample_images=3)["sample_images"] == 3
    np.testing.assert_allclose(inputs.pop(GATED_PLAN).mean((1, 2, 3)) * 255, [0, 99, 199], atol=1e-3)
    assert all(len(images) == 1 and images.min() < -1 for images in inputs.values())  # pixels are not negative


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_images": -1}, "from 0 to 64"),
        ({"threads": 0}, "threads"),
        ({"target": "arm"}, "x86-64 or aarch64"),
        ({"name": "other"}, "--name is for an export"),
    ],
)
def test_invalid_compile_options_are_refused_and_write_nothing(run, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        search.compile(run.directory.path, tmp_path / "device", **options)
    assert not (tmp_path / "device").exists()


def test_a_run_whose_original_has_an_op_without_a_kernel_is_refused(format_2_sample):
    with pytest.raises(InputError, match=r"original model .* no kernel: .*Abs"):
        search.compile(format_2_sample / "run", format_2_sample / "device")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_front_follows_the_timings_of_the_device(run, tmp_path, encoding):
    path = tmp_path / "timings.json"
    timings = create_timings(run, {ORIGINAL: 60, DENSE_INT8: 20, ACCURATE_PLAN: 10, GATED_PLAN: 15})
    path.write_text(json.dumps(timings), encoding)
    retimed = search.bench(run.directory.path, timings=path)
    assert GATED_PLAN in [point.trial for point in run.front]
    # The latencies are for the study's batch of two.
    assert [(point.trial, point.latency_ms, point.speedup, point.speedup_over_int8) for point in retimed.front] == [
        (TRAINED_DENSE, 120, 1, None),
        (DENSE_INT8, 40, 3, 1),
        (ACCURATE_PLAN, 20, 6, 2),
    ]


def test_bench_names_the_device_and_the_points_that_it_did_not_time(run, tmp_path):
    path = tmp_path / "timings.json"
    path.write_text(json.dumps(create_timings(run, {ORIGINAL: 60, ACCURATE_PLAN: 10})))
    output = invoke_command("bench", run.directory.path, "--timings", path)
    assert "the device (aarch64, neon, 2 of 4 cores)" in output and "not compared: 1, 4." in output
    assert search.bench(run.directory.path, timings=path).get_point(ACCURATE_PLAN).speedup_over_int8 is None
    with pytest.raises(InputError, match="takes no --threads"):
        search.bench(run.directory.path, threads=1, timings=path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "$ ./benchmark\n{", "expected JSON"),
        ('"format": 1, ', "", "expected the output of"),
        ('"format": 1', '"format": 2', "format: expected 1, got 2"),
        ('"neon"', '"\\u001b[2J"', "kernels"),
        ("[60, ", "[0, ", "points.0.rounds_ms.0"),
        ("[60, ", "[NaN, ", "points.0.rounds_ms.0"),
        ("[60, ", "[", "equally many rounds"),
        ('"trial": 0', '"trial": 2', "expected trial 0"),
        ('"trial": 3', '"trial": 0', "each once"),
        ('"trial": 3', '"trial": 1', "trial 1 is not that of"),
        ('"trial": 3', '"trial": 9', "trial 9 is not that of"),
    ],
)
def test_invalid_timings_are_refused(run, tmp_path, old, new, message):
    path = tmp_path / "timings.json"
    path.write_text(json.dumps(create_timings(run, {ORIGINAL: 60, ACCURATE_PLAN: 10})).replace(old, new, 1))
    with pytest.raises(InputError, match=f"timings.json: .*{message}"):
        search.bench(run.directory.path, timings=path)
