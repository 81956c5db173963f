import csv
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import layers
import search
import spaces
from layers.backends.registry import open_onnx
from layers.errors import InputError
from layers.ir.serialization import write_graph
from layers.lowering.simulation import simulate
from search.algorithms.selection import select_point
from search.config.loader import read_study
from search.data.splits import open_split
from search.deployment.study_template import render_study
from search.pipeline.resolution import resolve_study
from spaces.analysis.complexity import count_parameters
from spaces.architectures.registry import build_reference_network
from tests.search.conftest import TINY, run_command, write_file

SERVING_SCRIPT = """
import importlib.util, sys
sys.path.append("site")
import numpy, layers
assert not any(map(importlib.util.find_spec, ("torch", "ray", "optuna", "onnxruntime", "pydantic")))
print(*layers.load(sys.argv[1], engine="convsearch")(numpy.load(sys.argv[2])).argmax(1))
"""


@pytest.fixture(scope="module")
def exports(finished, tmp_path_factory):
    """The export directories of the whole front, by trial."""
    run_path, _ = finished
    output_directory = tmp_path_factory.mktemp("exports") / "front"
    process = run_command("export", run_path, "--to", output_directory, "--all")
    assert process.returncode == 0, process.stderr
    assert "Checked in a new process" in process.stdout
    return {point.trial: output_directory / f"trial-{point.trial}" for point in search.front(run_path).front}


@pytest.fixture(scope="module")
def fastest(finished, exports):
    """The fastest point of the front, its export directory, and the validation split."""
    run_path, _ = finished
    point = search.front(run_path).front[-1]
    return point, exports[point.trial], open_split(run_path / "data", "validation")


def test_export_keeps_its_accuracy_with_only_numpy_numba_and_safetensors_installed(fastest, tmp_path):
    point, directory, split = fastest
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    for name in ("numpy", "numba", "llvmlite", "safetensors", "layers"):
        package = Path(find_spec(name).origin).parent
        for path in package.parent.glob(f"{name}*"):
            (site_directory / path.name).symlink_to(path)
    np.save(tmp_path / "images.npy", split.read_images(slice(None)).numpy())
    command = [sys.executable, "-I", "-S", "-c", SERVING_SCRIPT, directory, "images.npy"]
    predictions = np.array(subprocess.check_output(command, cwd=tmp_path).split(), int)
    assert 100 * np.mean(predictions == split.labels) == pytest.approx(point.accuracy, abs=1)


def test_manifest_records_the_check_of_each_file(fastest):
    point, directory, _ = fastest
    manifest = json.loads((directory / "manifest.json").read_text())
    assert manifest["input"]["shape"] == [3, 16, 16] and manifest["classes"][1] == "Trouser"
    assert manifest["measured"]["speedup"] == point.speedup
    checked = manifest["checked"]
    assert checked["engine.safetensors"][point.engine]["accuracy"] == point.accuracy
    assert checked["model.safetensors"]["torch"]["difference"] < 1e-4
    for check in checked["model.onnx"].values():
        assert check["accuracy"] == pytest.approx(point.accuracy, abs=3) and check["latency_ms"] > 0


def test_every_export_loads_in_torch_and_its_onnx_accepts_any_batch_size(exports, fastest):
    images = fastest[2].read_images(slice(200))
    for directory in exports.values():
        with torch.no_grad():
            labels = spaces.load(directory, build_reference_network("cifar/resnet8", 10))(images).argmax(1).numpy()
        onnx_runner = open_onnx("onnxruntime", (directory / "model.onnx").read_bytes(), 1)
        for runner in (layers.load(directory), onnx_runner):
            outputs = np.concatenate([runner(images[:1].numpy()), runner(images[1:].numpy())])
            assert np.mean(labels == outputs.argmax(1)) > 0.9


def test_export_that_fails_its_check_leaves_no_files(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    shutil.copyfile(run / "trials/0/engine.safetensors", run / "trials/2/engine.safetensors")
    with pytest.raises(InputError, match=r"Trial 2 was not exported.*engine\.safetensors differ"):
        search.export(run, tmp_path / "out", trial=2)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_rendered_study_has_only_the_plan_of_its_point(finished, tmp_path):
    results = search.front(finished[0])
    identity = results.directory.read_record().identity
    for point in results.trials:
        study = write_file(tmp_path, render_study(identity, point, None, tmp_path))
        assert resolve_study(read_study(study)).space.build_plan(suggest=None).as_dict() == point.plan


def test_study_of_an_export_retrains_its_plan(fastest, tmp_path, without_ray):
    point, directory, _ = fastest
    results = search.run(directory / "study.yaml", tmp_path, settings=["data.limit=1000"], quiet=True)
    [retrained] = [trial for trial in results.trials if not trial.is_dense]
    assert (retrained.plan, retrained.train_images) == (point.plan, point.train_images)


def test_predict_preprocesses_files_as_the_study_did(fastest, tmp_path):
    _, directory, split = fastest
    source = resolve_study(read_study(TINY)).source
    source_split = source.parts["validation"]
    images = tmp_path / "=images"
    images.mkdir()
    for row, item_index in enumerate(source_split.index[:40]):
        Image.fromarray(source_split.read(item_index)[0]).save(images / f"{row:02} é.PNG")
    (images / "notes.txt").touch()
    outputs = layers.load(directory)(split.read_images(slice(40)).numpy())
    expected_labels = [source.classes[index] for index in outputs.argmax(1)]
    process = run_command("predict", directory, "=images", "--csv", cwd=tmp_path)
    rows = list(csv.DictReader(process.stdout.splitlines()))
    assert [row["label"] for row in rows] == expected_labels
    assert rows[0]["file"] == "'=images/00 é.PNG"
    with pytest.raises(InputError, match=r"notes\.txt cannot be read"):
        search.predict(directory, images / "notes.txt")


def test_bench_times_an_export_and_a_front_and_changes_neither(finished, fastest, tmp_path):
    Image.new("L", (9, 9)).save(tmp_path / "1.png")
    report = json.loads(run_command("bench", fastest[1], "--batch", 2, "--images", tmp_path, "--json").stdout)
    assert report["batch"] == 2
    assert {timing["file"] for timing in report["timings"]} == {"engine.safetensors", "model.onnx"}
    stored = search.front(finished[0])
    remeasured = search.bench(finished[0])
    assert [point.trial for point in remeasured.trials] == sorted(point.trial for point in stored.reported)
    assert all(point.latency_ms != stored.get_point(point.trial).latency_ms for point in remeasured.trials)
    assert remeasured.front
    assert remeasured.baseline.speedup == 1
    assert search.front(finished[0]) == stored


@pytest.mark.parametrize(
    ("selectors", "expected_index"), [((100, None, None), -1), ((None, 0.01, None), 0), ((None, None, "1s"), 0)]
)
def test_selectors_choose_from_the_front(finished, selectors, expected_index):
    results = search.front(finished[0])
    assert select_point(results, None, *selectors) == results.front[expected_index]


def test_rejected_export_writes_and_overwrites_nothing(finished, tmp_path):
    with pytest.raises(InputError, match=r"No point is 1000x faster\. The nearest is trial"):
        search.export(finished[0], tmp_path / "out", min_speedup=1000)
    (tmp_path / "plan.json").write_text("mine")
    with pytest.raises(InputError, match="overwrites nothing"):
        search.export(finished[0], tmp_path, trial=0)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "layer_config",
    [{"family": "lcnn", "dictionary": "25%", "sparsity": 0.92}, {"family": "lbc", "anchors": "40%", "sparsity": 0.99}],
)
def test_twenty_times_fewer_parameters_take_a_tenth_of_the_bytes(layer_config, tmp_path):
    original = torch.nn.Sequential(*(torch.nn.Conv2d(256, 256, 3, padding=1) for _ in range(2)))
    images = torch.randn(8, 256, 6, 6)
    student = spaces.apply(original, {"layers": {"0": layer_config, "1": layer_config}}, images)

    def measure_graph_bytes(model):
        write_graph(simulate(model, images).build_graph(), tmp_path)
        return (tmp_path / "engine.safetensors").stat().st_size

    assert 19 < count_parameters(original) / count_parameters(student) < 22
    assert measure_graph_bytes(original) > 10 * measure_graph_bytes(student)
