"""The export check, on a stored run."""

import json
import logging
import shutil

import numpy as np
import onnx
import pytest

import layers
import search
from layers.backends.registry import open_onnx
from layers.errors import InputError
from layers.ir import onnx_conv
from search.benchmarking.contention import ContentionAwareTimer
from search.benchmarking.target import LocalTarget
from search.benchmarking.timer import LatencySamples
from search.data.splits import open_split
from search.deployment import exporter, verification
from search.deployment.check_report import CheckCrashed, CheckFailed
from search.deployment.verification import ExportVerifier
from search.training.artifacts import get_reference_path

INT8_TRIAL = 1

# Replaces the check: trial 3 crashes the process, and trial 4 fails.
FAULTY_CHECK_SCRIPT = """
import json, os, sys
from search.deployment.check_report import CheckFailed, CheckPassed, CheckReport, format_report
host = {"cpu": "", "kernels": "", "versions": {}}
for trial in map(int, json.load(sys.stdin)):
    if trial == 3:
        print("first line of the crash", "last line of the crash", sep="\\n", file=sys.stderr, flush=True)
        os._exit(139)
    result = CheckFailed("wrong") if trial == 4 else CheckPassed(host, {}, {}, None, None)
    print(format_report(CheckReport(trial, result)), flush=True)
"""


@pytest.fixture
def results(format_2_sample):
    return search.front(format_2_sample / "run")


@pytest.fixture(autouse=True)
def fake_timer(monkeypatch):
    def time_interleaved(_timer, runners, *_):
        return dict.fromkeys(runners, LatencySamples(np.ones(3))), False

    monkeypatch.setattr(ContentionAwareTimer, "time_interleaved", time_interleaved)


def verify_trial(results, directory, can_score=True):
    """Copy the int8 trial to `directory` and check it. Return the manifest's keys from the check."""
    shutil.copytree(results.directory.get_trial_path(INT8_TRIAL), directory)
    target = LocalTarget(results.directory, None)
    target.evaluator.can_score = can_score
    return ExportVerifier(target, results.get_point(INT8_TRIAL), directory).verify_files().to_manifest_keys()


def compute_accuracy(runner, results):
    split = open_split(results.directory.data, "validation")
    return 100 * np.mean(runner(split.read_images(slice(None)).numpy()).argmax(1) == split.labels)


def test_seven_bit_weights_are_kept_if_they_keep_the_score(results, tmp_path):
    assert verify_trial(results, tmp_path / "export")["onnx_weights"] == "int7"


@pytest.mark.parametrize("can_score", [True, False])
def test_unsigned_weights_replace_seven_bit_weights_that_lose_score(results, tmp_path, monkeypatch, can_score):
    monkeypatch.setattr(onnx_conv, "_halve_weights", np.zeros_like)
    assert verify_trial(results, tmp_path / "export", can_score)["onnx_weights"] == "uint8"
    model = onnx.load(tmp_path / "export/model.onnx")
    assert {tensor.data_type for tensor in model.graph.initializer if len(tensor.dims) == 4} == {onnx.TensorProto.UINT8}
    runner = open_onnx("onnxruntime", model.SerializeToString(), 1)
    assert compute_accuracy(runner, results) == results.get_point(INT8_TRIAL).accuracy


@pytest.mark.parametrize("can_score", [True, False])
def test_onnx_file_that_is_wrong_in_every_form_is_rejected(results, tmp_path, monkeypatch, can_score):
    add_conv = onnx_conv.ConvWriter.add_conv

    def add_negated_conv(writer, *arguments):
        return writer._add_op("Neg", add_conv(writer, *arguments))

    monkeypatch.setattr(onnx_conv.ConvWriter, "add_conv", add_negated_conv)
    with pytest.raises(InputError, match=r"its model\.onnx"):
        verify_trial(results, tmp_path / "export", can_score)


def test_int8_point_is_judged_by_its_score_and_not_by_its_outputs(results, tmp_path):
    reference_path = get_reference_path(results.directory.get_trial_path(INT8_TRIAL), 0)
    np.save(reference_path, np.load(reference_path) / 3)
    checked = verify_trial(results, tmp_path / "export")["checked"]
    assert checked["engine.safetensors"]["convsearch"]["difference"] > 1
    other_graph = results.directory.get_trial_path(5) / "engine.safetensors"  # scores 92.5%
    shutil.copyfile(other_graph, results.directory.get_trial_path(INT8_TRIAL) / other_graph.name)
    with pytest.raises(InputError, match=r"engine\.safetensors differs from the run's: expected 100"):
        verify_trial(results, tmp_path / "swapped")


@pytest.mark.parametrize(
    ("error", "expected_type"), [(InputError("wrong outputs"), CheckFailed), (KeyError("typo"), CheckCrashed)]
)
def test_unexpected_exception_is_not_reported_as_a_failed_check(results, tmp_path, monkeypatch, error, expected_type):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(verification, "ExportVerifier", raise_error)
    result = verification.check_export(LocalTarget(results.directory, None), results, None, INT8_TRIAL, tmp_path)
    assert isinstance(result, expected_type)
    if expected_type is CheckCrashed:
        assert "KeyError: 'typo'" in result.cause
        assert "in raise_error" in result.traceback


def test_failed_points_do_not_lose_the_other_exports(results, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, exporter.__name__)
    monkeypatch.setattr(exporter, "_CHECK_SCRIPT", FAULTY_CHECK_SCRIPT)
    (results.directory.get_trial_path(5) / "model.safetensors").unlink()
    points = [results.get_point(trial) for trial in (1, 3, 4, 5, 6)]
    with pytest.raises(InputError, match=r"(?s)Trial 5 .*missing.*Trial 3 .*139.*Trial 4 .*wrong.*trial-1, trial-6"):
        exporter.export_points(results, points, tmp_path / "front", use_subdirectories=True)
    assert "first line of the crash" in caplog.text
    assert sorted(path.name for path in (tmp_path / "front").iterdir()) == ["trial-1", "trial-6"]
    manifest = json.loads((tmp_path / "front/trial-6/manifest.json").read_text())
    assert (manifest["format"], manifest["output_kind"], manifest["validation_seen"]) == (2, "logits", False)
    assert {"channel_order", "crop_mode", "max_value"} <= manifest["input"].keys()
    assert compute_accuracy(layers.load(tmp_path / "front/trial-6"), results) == results.get_point(6).accuracy
