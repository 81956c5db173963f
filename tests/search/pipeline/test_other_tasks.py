"""Segmentation, detection and images without labels, from a study to an export's predictions."""

import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from search.studies import segment

import layers
import search
from layers.errors import InputError
from layers.modules.output_adapter import find_output_layout
from search.config.loader import read_study
from search.data.splits import open_split
from search.pipeline.resolution import resolve_study
from search.training.context import run_module
from search.training.predictions import detect_objects
from search.training.task import Task
from tests.manual import find_examples
from tests.search.conftest import invoke_command, write_file
from tests.search.in_process_check import patch_check_process

SHORT_RUN = ["data.arguments.count=240", "train.images=128", "train.rungs=1", "target.engines=[convsearch,onnxruntime]"]
SHORT_RUN += ["planner=false", "target.precision=int8", "teacher.images=3200", "train.batch=16"]
CLASSIFIER_CODE = """
from torch import manual_seed, nn

def build(count=3, channels=None):
    manual_seed(0)
    head = [nn.Conv2d(8, channels, 1)] if channels else [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, count)]
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), *head)

def build_random():
    return nn.Sequential(nn.Conv2d(3, 8, 3))
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path, CLASSIFIER_CODE, "net.py")
    (tmp_path / "photos").mkdir()
    for index in range(20):
        segment.Shapes()[index][0].resize((60, 40)).save(f"photos/{index}.png")


def get_decisions(study, settings=()):
    return {decision["key"]: decision["value"] for decision in search.check(study, settings)["decisions"]}


def test_the_segmentation_example_reports_miou_and_predicts_masks(without_ray, tmp_path):
    results = search.run(search.init("segment"), trials=1, time="1h", settings=SHORT_RUN, quiet=True)

    baseline = results.baseline
    point = next(point for point in results.trials if not point.is_dense)
    assert not results.failures
    validation = open_split(results.directory.data, "validation")
    logits = results.load_module(baseline)(validation.read_images(slice(None)))
    predicted = torch.nn.functional.interpolate(logits, scale_factor=2, mode="bilinear").argmax(1).numpy()
    masks = [(predicted == label, validation.labels == label) for label in range(3)]
    expected = np.mean([(first & second).sum() / (first | second).sum() for first, second in masks])
    assert baseline.metric == pytest.approx(expected, abs=1e-3) and expected > 0.45
    assert point.drop == pytest.approx(100 * (results.reference.metric - point.metric), abs=1e-3)
    assert f"mIoU {point.metric:.3f}, drop" in invoke_command("show", "runs/segment", point.trial)
    table = invoke_command("front", "runs/segment")
    assert "mIoU" in table and f"{baseline.metric:.3f}" in table and "100" not in table
    assert "IoU by class" in results.directory.report.read_text()

    with patch_check_process():
        search.export("runs/segment", "exported", trial=0)
    predictions = search.predict("exported", "photos/3.png")
    mask = np.asarray(Image.open(predictions[0]["mask"]))
    assert predictions[0]["mask"] == "masks/3.png"
    is_object = np.asarray(segment.Shapes()[3][1].resize((60, 40), Image.Resampling.NEAREST)) > 0
    assert np.mean((mask > 0) == is_object) > 0.9
    assert predictions[0]["areas"]["background"] == pytest.approx(np.mean(mask == 0), abs=1e-4)
    with pytest.raises(InputError, match="overwrites nothing"):
        search.predict("exported", "photos")


def test_the_detection_example_keeps_its_named_outputs_and_then_runs_without_loss_or_labels(without_ray):
    settings = [*SHORT_RUN, "task.accuracy=map50"]
    results = search.run(search.init("detect"), trials=1, time="1h", settings=settings, quiet=True)

    assert not results.failures and results.baseline.metric > 0.3
    assert results.baseline.metric_name == "mAP50" and results.trials[-1].drop_margin > 0
    with patch_check_process():
        search.export("runs/detect", "exported", trial=results.trials[-1].trial)
    assert [output.name for output in onnx.load("exported/model.onnx").graph.output] == ["scores", "distances"]
    outputs = layers.load("exported")(np.zeros((2, 3, 64, 64), np.float32))
    assert {key: value.shape for key, value in outputs.items()} == {"scores": (2, 2, 4, 4), "distances": (2, 4, 4, 4)}
    assert json.loads(invoke_command("predict", "exported", "photos/0.png", "--json"))[0]["output"].keys() == {*outputs}

    weights = results.directory.original / "model.safetensors"
    settings += [f"model.weights={weights}", "task.loss=null", "data.size=64", "data.mean=0.45", "data.std=0.225"]
    assert get_decisions("detect.yaml", settings)["model.trained"] is True
    settings += ["data.labels=none", "task.accuracy=top-1"]
    imitation = search.run("detect.yaml", "unlabelled", trials=1, time="1h", settings=settings, quiet=True)
    assert not imitation.failures
    assert (imitation.baseline.accuracy_kind, imitation.baseline.accuracy) == ("agreement", pytest.approx(100, abs=1))
    assert [point.train_images for point in imitation.trials if point.precision == "fp32"] == [0]
    assert imitation.trials[-1].accuracy > 30


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "classification"),
        ({"count": 1}, "regression"),
        ({"channels": 5}, "segmentation"),
        ({"channels": 3}, "regression"),
    ],
)
def test_without_labels_the_task_follows_from_the_outputs(arguments, expected):
    study = {"model": {"name": "net.py:build", "arguments": arguments}, "data": "photos"}
    assert get_decisions(study)["task.type"] == expected


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"model": "net.onnx"}, "is an ONNX file.*PyTorch module"),
        ({"model": {"name": "net.py:build", "weights": "net.onnx"}}, "is an ONNX file"),
        ({"model": "torchvision/retinanet_resnet50_fpn"}, "backbone and heads"),
        ({"model": "net.py:build_random"}, "not trained.*needs labels"),
        ({"model": "net.py:build", "task": {"type": "detection"}}, "task.postprocess: is required"),
        ({"model": "net.py:build", "task": {"type": "segmentation"}}, r"\(classes, height, width\)"),
        ({"model": "net.py:build", "task": {"metric": "net.py:build", "better": "lower"}}, "images with labels"),
        ({"model": print}, "search.optimize takes objects"),
    ],
)
def test_a_study_that_cannot_run_names_what_it_needs(study, message, tmp_path):
    (tmp_path / "net.onnx").touch()
    with pytest.raises(InputError, match=message):
        search.run(study | {"data": "photos"})
    assert not (tmp_path / "runs/study/trials").exists()


def test_a_torchvision_segmenter_gets_a_head_for_the_masks(tmp_path):
    search.init("segment")
    model = {"name": "torchvision/lraspp_mobilenet_v3_large", "pretrained": False}
    data = {"name": "segment.py:Shapes", "arguments": {"count": 20}, "size": 64, "classes": segment.CLASSES}
    resolved = resolve_study(read_study({"model": model, "data": data, "space": [{"layers": "*", "dense": {}}]}))
    assert (resolved.task.type, resolved.baseline.classes) == ("segmentation", list(segment.CLASSES))
    assert resolved.model(torch.zeros(1, 3, 64, 64))["out"].shape == (1, 3, 64, 64)


def test_the_manuals_split_of_a_torchvision_detector_gives_its_detections():
    scope = {}
    exec(find_examples("python")["detection-0"], scope)
    detector = scope["detector"]
    for norm in detector.modules():  # untrained statistics would give every anchor the same score
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1
    images = torch.rand(2, 3, 320, 320)
    raw_model = scope["RawDetector"]()
    with torch.no_grad():
        raw_model.train()(2 * images - 1)
        expected = detector.eval()(list(images))

    task = Task("detection", postprocess=scope["postprocess"], layout=find_output_layout(raw_model, (3, 320, 320)))
    detections = detect_objects(task, run_module(raw_model, (2 * images - 1).numpy()))

    for actual, image in zip(detections, expected, strict=True):
        np.testing.assert_allclose(actual["boxes"][:10], image["boxes"][:10], atol=0.01)
