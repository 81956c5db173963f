"""Exports at another input size than the run's."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import layers
import search
import spaces
from layers.backends.registry import open_onnx
from layers.errors import InputError
from layers.ir.onnx_export import to_onnx
from layers.lowering.simulation import simulate
from search.cli.commands import app
from search.cli.deployment_output import print_export
from search.data.splits import open_split
from search.deployment.rebuilding import _check_input_size
from spaces.architectures.registry import build_reference_network
from spaces.transforms.resizing import resize_images
from tests.search.in_process_check import patch_check_process

SIZE = (20, 24)


def export_through_graph(model, images):
    return to_onnx(simulate(model, images).build_graph())


@pytest.fixture(scope="module")
def export(finished, tmp_path_factory):
    """The run's fastest int8 point, and its export's directory and manifest."""
    results = search.front(finished[0])
    points = [point for point in results.trials if point.precision == "int8" and point.has_weights]
    point = max(points, key=lambda point: point.speedup)
    directory = tmp_path_factory.mktemp("resized") / "export"
    # Torch's own exporter takes longer for this original than all the rest.
    with patch_check_process(), patch("search.deployment.rebuilding.export_onnx", export_through_graph):
        return point, directory, search.export(finished[0], directory, trial=point.trial, size="20x24")[directory]


def read_resized_split(run_path, name):
    split = open_split(run_path / "data", name)
    return resize_images(split.read_images(slice(None)), SIZE), split.labels


def test_every_file_takes_the_new_size(finished, export):
    _, directory, manifest = export
    assert manifest["input"]["shape"] == [3, *SIZE] and "decoded_size" not in manifest["input"]
    images, _ = read_resized_split(finished[0], "validation")
    with torch.no_grad():
        expected = spaces.load(directory, build_reference_network("cifar/resnet8", 10))(images).argmax(1).numpy()
    for runner in (layers.load(directory), open_onnx("onnxruntime", (directory / "model.onnx").read_bytes(), 1)):
        assert np.mean(runner(images.numpy()).argmax(1) == expected) > 0.9


def test_manifest_has_the_figures_of_the_new_size(finished, export, capsys):
    point, directory, manifest = export
    measured = manifest["measured"]
    for split_name, key in (("validation", "accuracy"), ("test", "test_accuracy")):
        images, labels = read_resized_split(finished[0], split_name)
        accuracy = 100 * np.mean(layers.load(directory)(images.numpy()).argmax(1) == labels)
        assert measured[key] == pytest.approx(accuracy, abs=0.7)
    assert measured["macs"] > 1.5 * point.macs
    assert measured["latency_ms"] != point.latency_ms == manifest["resized_from"]["measured"]["latency_ms"]
    print_export(directory, manifest)
    output = capsys.readouterr().out
    assert f"At 20x24: {measured['accuracy']:.1f}%" in output
    assert f"In its run, at 16x16, it had {point.accuracy:.1f}%" in output


def test_predict_and_bench_use_the_new_size(export, tmp_path):
    _, directory, manifest = export
    Image.new("L", (40, 30), 90).save(tmp_path / "image.png")
    [prediction] = search.predict(directory, tmp_path)
    assert prediction["label"] in manifest["classes"]
    report = search.bench(directory, images=tmp_path)
    assert report["resized"] and report["measured"]["latency_ms"] == manifest["measured"]["latency_ms"]


def test_invalid_size_is_rejected_on_the_command_line(finished, tmp_path):
    with pytest.raises(InputError, match="size: must be a side from 8 to 1024 pixels"):
        app(["export", str(finished[0]), "--to", str(tmp_path / "out"), "--size", "4x9"])


def test_code_of_an_untrusted_run_is_not_imported(format_2_sample, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(format_2_sample / "empty-cache"))
    monkeypatch.chdir(format_2_sample)
    (format_2_sample / "net.py").write_text("open('imported', 'w')")
    with pytest.raises(InputError, match="has not been run on this machine"):
        search.export("run", "exports/resized", trial=1, size=40)
    assert not (format_2_sample / "imported").exists() and not (format_2_sample / "exports").exists()


class FixedView(nn.Module):
    def forward(self, images):
        return images.view(-1, 3 * 8 * 8)


@pytest.mark.parametrize(
    ("model", "classifies", "expected_message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), True, "shapes cannot be multiplied"),
        (FixedView(), False, r"shape \(8, 192\), expected \(2, 192\)"),
        (nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten()), True, r"shape \(2, 162\), expected \(2, 2\)"),
    ],
)
def test_model_with_a_fixed_size_is_rejected(model, classifies, expected_message):
    with pytest.raises(InputError, match=f"size: the model takes 8x8 inputs, but not 16x16.*{expected_message}"):
        _check_input_size(model, (3, 8, 8), (16, 16), classifies)
