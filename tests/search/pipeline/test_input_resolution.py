"""A search over the input resolution of a small depthwise network, from the study file to `predict`."""

import csv
import io
import json
import math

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
from search.algorithms.planner import Planner
from search.algorithms.surrogate import SurrogateModel
from search.benchmarking.contention import ContentionAwareTimer
from search.benchmarking.target import LocalTarget
from search.config.loader import read_study
from search.config.model_factory import build_model
from search.config.objectives import Goal
from search.data.preprocessing import Preprocessing
from search.data.splits import open_split
from search.pipeline.resolution import resolve_study
from search.pipeline.sensitivity_cache import TableJob, get_fits_directory
from search.reporting.csv_output import format_points_csv
from search.storage.records import TrialSpec
from search.training.context import TrialContext
from search.training.trial import TrialRunner
from spaces.definition.plan import Plan
from spaces.transforms.resizing import resize_images
from tests.search.conftest import replace_ray, write_file
from tests.search.in_process_check import patch_check_process

MODEL_CODE = """
from torch import nn


def build_block(inputs, outputs, stride):
    depthwise = nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs, bias=False)
    pointwise = nn.Conv2d(inputs, outputs, 1, bias=False)
    return nn.Sequential(depthwise, nn.BatchNorm2d(inputs), nn.ReLU(), pointwise, nn.BatchNorm2d(outputs), nn.ReLU())


def build(pooled=True):
    stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
    pooling = nn.AdaptiveAvgPool2d(1) if pooled else nn.Identity()
    head = nn.Linear(32 if pooled else 32 * 8 * 8, 3)
    return nn.Sequential(stem, build_block(16, 32, 2), build_block(32, 32, 1), pooling, nn.Flatten(), head)
"""
STUDY = """
model: net.py:build
data: {name: images, size: 32, crop: 0.875, validation: 60, flip: false}
space:
  - {layers: "2.3", dense: {}, lcnn: {dictionary: 100%, sparsity: 0.6}}
teacher: {images: 1280, learning_rate: 0.05}
train: {images: 192, rungs: 1, batch: 32}
target: {precision: fp32, engines: [convsearch, onnxruntime], resolution: [16, 75%, 100%]}
budget: {trials: 5}
"""


@pytest.fixture(scope="module")
def study_path(tmp_path_factory):
    """A study on noisy stripes of three orientations, on which the accuracy depends on every pixel."""
    directory = tmp_path_factory.mktemp("resolution")
    generator = np.random.default_rng(0)
    rows, columns = np.mgrid[:40, :48]
    for split, count in (("train", 80), ("test", 30)):
        for label, coordinate in enumerate((rows, columns, rows + columns)):
            class_directory = directory / "images" / split / f"class{label}"
            class_directory.mkdir(parents=True)
            for index in range(count):
                stripes = generator.uniform(0, 30) * np.sin(coordinate * 0.7 + generator.uniform(0, 6))
                pixels = generator.normal(128 + stripes[..., None], 40, (40, 48, 3)).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(class_directory / f"{index}.png")
    write_file(directory, MODEL_CODE, "net.py")
    return write_file(directory, STUDY)


@pytest.fixture(scope="module")
def in_process():
    with replace_ray(confirming_rounds=3):
        yield


@pytest.fixture(scope="module")
def results(study_path, in_process):
    return search.run(study_path, study_path.parent / "run", quiet=True)


@pytest.fixture(scope="module")
def point(results):
    """The first trial whose only change is a lower resolution."""
    return next(point for point in results.trials if point.resolution and not point.plan["layers"])


@pytest.fixture(scope="module")
def export(results, point, study_path):
    with patch_check_process():
        [(directory, manifest)] = search.export(
            results.directory.path, study_path.parent / "export", point.trial
        ).items()
    return directory, manifest


@pytest.mark.parametrize("size", [(24, 30), (17, 9), (40, 21)])
def test_training_and_preprocessing_resize_alike(size):
    pixels = np.random.default_rng(0).integers(256, size=(2, 40, 50, 3), dtype=np.uint8)
    inputs = Preprocessing((3, 40, 50), (0.4, 0.5, 0.6), (0.2, 0.3, 0.1), channel_order="bgr")
    expected = resize_images(torch.from_numpy(inputs.normalize(pixels)), size)
    np.testing.assert_allclose(inputs.with_input_size(size).normalize(pixels), expected, atol=1e-4)


def test_trial_records_its_resolution_and_counts_its_macs_there(results, point):
    assert not results.failures
    assert point.source == "ladder" and not point.is_dense and point.summary == "24x24 input"
    assert results.study().trials[point.trial].params["resolution"] == "75%"
    head_macs = 32 * 3
    assert point.macs - head_macs == (results.baseline.macs - head_macs) * 0.75**2
    assert all(point.resolution and not point.kinds for point in results.by_family()["resolution"])
    rows = csv.DictReader(io.StringIO(format_points_csv({"run": ([results.baseline, point], results)})))
    assert [row["resolution"] for row in rows] == ["", "24x24"]
    assert "24x24 input" in results.directory.report.read_text("utf-8")


def test_trial_is_timed_at_its_size_against_the_original_at_full_size(results, point, monkeypatch):
    shapes = {}
    time_interleaved = ContentionAwareTimer.time_interleaved

    def record_shapes(timer, runners, batches, *arguments):
        shapes.update({trial: batches[trial, engine][0].shape for trial, engine in runners})
        return time_interleaved(timer, runners, batches, *arguments)

    monkeypatch.setattr(ContentionAwareTimer, "time_interleaved", record_shapes)
    LocalTarget(results.directory, None).measure_trial(point.trial)
    assert shapes == {0: (1, 3, 32, 32), point.trial: (1, 3, 24, 24)}


def test_student_trains_at_its_resolution_between_trials_at_the_full_size(results, study_path):
    runner = TrialRunner(results.directory, read_study(study_path).project)
    hyperparameters = runner.context.config.train.default_hyperparameters
    trained_sizes = []

    def record_size(module, inputs):
        if isinstance(module, nn.Conv2d) and module.in_channels == 3 and module.training and torch.is_grad_enabled():
            trained_sizes.append(inputs[0].shape[2:])

    for resolution in ((16, 16), None, (24, 24)):
        trained_sizes.clear()
        with nn.modules.module.register_module_forward_pre_hook(record_size):
            runner.build_and_train(TrialSpec("sampler", Plan(resolution=resolution).as_dict(), hyperparameters, 64))
        assert set(trained_sizes) == {resolution or (32, 32)}


def test_tables_predict_each_resolution_and_the_planner_proposes_them(results, study_path):
    study = read_study(study_path)
    space = resolve_study(study).space
    context = TrialContext(results.directory, study.project, get_fits_directory(results.directory))
    job = TableJob(space, context, LocalTarget(results.directory, study.project), 1.0, math.inf)
    while not job.is_finished:
        job.measure_step()
    surrogate = SurrogateModel(space, job.get_tables())
    assert [cost.sensitivity > 0 for cost in surrogate.tables.resolutions] == [False, True, True]
    trials = results.study().trials
    for point in results.trials:
        if point.resolution and point.parent is None:
            features = surrogate.encode_plan(trials[point.trial].params, point.sparsity)
            assert surrogate.predict_costs(features, "fp32")["macs"][0] == pytest.approx(point.macs, rel=0.02)
    plans = Planner(surrogate, Goal(objectives=["accuracy", "macs"]), seed=0).rank_plans([], results.baseline)
    assert {16, "100%"} <= {params["resolution"] for params in plans}


def test_predict_has_the_reported_test_accuracy(export, study_path):
    directory, manifest = export
    assert manifest["input"]["shape"] == [3, 24, 24] and manifest["input"]["decoded_size"] == [32, 32]
    predictions = search.predict(directory, study_path.parent / "images/test")
    accuracy = 100 * np.mean([f"/{prediction['label']}/" in prediction["file"] for prediction in predictions])
    assert accuracy == pytest.approx(manifest["measured"]["test_accuracy"], abs=1e-3)


def test_every_exported_file_takes_the_manifests_size(export, results, study_path):
    directory, _ = export
    study = read_study(study_path)
    images = resize_images(open_split(results.directory.data, "test").read_images(slice(8)), (24, 24))
    with torch.no_grad():
        expected = spaces.load(directory, build_model(study.settings, study.project))(images)
    onnx_runner = open_onnx("onnxruntime", (directory / "model.onnx").read_bytes(), 1)
    for runner in (layers.load(directory), onnx_runner):
        np.testing.assert_allclose(runner(images.numpy()), expected, atol=1e-3)
    for image_paths in ((), study_path.parent / "images/test"):
        assert {timing["file"] for timing in search.bench(directory, images=image_paths)["timings"]} == {
            "engine.safetensors",
            "model.onnx",
        }


def test_exported_study_has_only_the_exports_plan(export):
    directory, _ = export
    space = resolve_study(read_study(directory / "study.yaml")).space
    assert space.build_plan(None).as_dict() == json.loads((directory / "plan.json").read_text())


def test_longer_training_keeps_the_resolution(results, point):
    trained = search.train(results.directory.path, point.trial, images=64, quiet=True)
    assert (trained.parent, trained.plan, trained.macs) == (point.trial, point.plan, point.macs)


def test_run_resumes_only_with_the_same_resolution(results, study_path):
    with pytest.raises(InputError, match=r"target\.resolution"):
        search.run(study_path, results.directory.path, settings=["target.resolution=16"], quiet=True)


def test_check_lists_the_input_sizes(study_path):
    report = search.check(study_path, ["target.resolution={min: 50%, max: 100%, step: 25%}"])
    assert report["resolutions"] == [[32, 32], [24, 24], [16, 16]]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("target.resolution=[24, 48]", "at most data.size, which is 32 pixels, got 48"),
        ("model.arguments={pooled: false}", "runs on 32x32 inputs, but not on 24x24"),
    ],
)
def test_unusable_resolution_is_rejected_before_training(study_path, setting, message):
    with pytest.raises(InputError, match=f"target.resolution: .*{message}"):
        search.check(study_path, [setting])


def test_apply_rejects_outputs_whose_shape_depends_on_the_input_size():
    with pytest.raises(InputError, match="resolution: needs outputs whose shape does not depend"):
        spaces.apply(nn.Sequential(nn.Conv2d(3, 4, 3)), {"resolution": 8}, torch.randn(4, 3, 16, 16))


def test_apply_corrects_the_batch_norms_for_the_resolution():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=None), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images = torch.randn(32, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    model(images)
    student = spaces.apply(model.eval(), {"resolution": 16}, images)
    # Resizing averages the noise, so uncorrected norms would give a far lower deviation.
    assert student[:2](resize_images(images, (16, 16))).std().item() == pytest.approx(1, abs=0.05)


def test_non_square_int8_plan_with_lookups_exports_and_is_a_few_shot_source(study_path, in_process, tmp_path):
    space = "space=[{layers: '2.3', lcnn: {dictionary: 100%, sparsity: 0.6}}, {layers: '1.3', width: 50%, dense: {}}]"
    settings = [space, "data.size=[32, 48]", "target.resolution=24", "target.precision=int8", "planner=false"]
    results = search.run(study_path, tmp_path / "run", settings=settings, quiet=True)
    [point] = [point for point in results.trials if not point.is_dense]
    assert point.plan["resolution"] == [24, 36] and set(point.kinds) == {"lcnn", "narrow"}
    with patch_check_process():
        [(directory, manifest)] = search.export(tmp_path / "run", tmp_path / "export", point.trial).items()
    assert manifest["checked"]["engine.safetensors"][point.engine]["accuracy"] == point.accuracy
    few_shot_study = f"model: net.py:build\ndata: images\ntrain: {{start: few-shot, source: {directory}}}"
    few_shot_path = write_file(study_path.parent, few_shot_study, "few-shot.yaml")
    assert search.check(few_shot_path)["input_shape"] == [3, 24, 36]
    with pytest.raises(InputError, match="resolution: must be left out in few-shot learning"):
        search.check(few_shot_path, ["target.resolution=16"])
