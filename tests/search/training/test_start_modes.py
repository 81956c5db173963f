"""The papers' methods from a study file: single trials in each start mode, and a search over architectures."""

import json
from random import Random

import pytest
import torch

import layers
import search
import spaces
from layers.backends.registry import open_onnx
from layers.engine.model import Model
from layers.errors import InputError
from layers.ir.onnx_export import to_onnx
from layers.ir.serialization import read_graph
from search.algorithms.surrogate import SurrogateModel
from search.benchmarking.host_info import get_host_info
from search.config.loader import read_study
from search.data.splits import open_split
from search.storage.records import TrialSpec
from search.storage.run_directory import BASELINE_FILE
from search.training.artifacts import read_training_result
from search.training.context import TrialContext
from search.training.scoring import compute_score
from search.training.trainer import TrainingConfig
from search.training.trial import TrialRunner
from spaces.definition.plan import Plan, read_plan
from spaces.sensitivity import ProfilingContext, measure_tables
from spaces.transforms.replacement import find_family_layers
from spaces.transforms.serialization import load_student, save_student
from tests.networks import compute_relative_error
from tests.search.conftest import prepare_run, write_file
from tests.search.in_process_check import patch_check_process

DATA = "data: {name: fashion-sample, size: 12, validation: 200, limit: 600}\n"
LOOKUP_STUDY = f"""{DATA}model: {{name: cifar/resnet10, arguments: {{width: 8}}}}
space: [{{layers: "*", lcnn: {{dictionary: 12, s: 4}}}}]
train: {{start: scratch, images: 3200}}
target: {{precision: fp32}}
"""


def train_only_plan(study_path, *overrides):
    """Train the space's only plan as trial 1. Return the runner, the spec and the validation accuracy."""
    directory, resolved = prepare_run(study_path, *overrides)
    runner = TrialRunner(directory, resolved.study.project)
    train = resolved.study.settings.train
    plan = resolved.space.build_plan(lambda _, distribution: distribution.get_quantile(0))
    spec = TrialSpec("sampler", plan.as_dict(), train.default_hyperparameters, train.images, number=1)
    runner.run(spec)
    compiled = Model(read_graph(directory.get_trial_path(1)))
    return runner, spec, compute_score(runner.context.task, compiled, runner.context.validation, 64, 1).accuracy


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A run whose trial 1 is a lookup network trained from scratch, with a manifest that makes it an export."""
    runner, _, accuracy = train_only_plan(write_file(tmp_path_factory.mktemp("source"), LOOKUP_STUDY))
    directory = runner.context.directory
    assert accuracy > 50
    assert read_training_result(directory.original).train_images == 3200
    baseline = json.loads((directory.data / BASELINE_FILE).read_bytes())
    measured = {"engine": "convsearch", "threads": 1, "batch": 1, "latency_ms": 1, "machine": get_host_info()}
    manifest = {"format": 1, "input": baseline, "measured": measured} | baseline
    (directory.get_trial_path(1) / "manifest.json").write_text(json.dumps(manifest))
    return directory


def concatenate_dictionaries(student):
    return torch.cat([student.get_submodule(name).dictionary.weight.flatten() for name in ("layer3.0.conv2", "fc")])


@pytest.mark.parametrize("start", ["scratch", "few-shot"])
def test_the_dictionaries_from_a_source_stay_frozen_through_every_rung(source, start, tmp_path):
    overrides = [f"train.source={source.get_trial_path(1)}", "train.images=1920", f"train.start={start}"]
    if start == "scratch":
        overrides.append("model.name=cifar/resnet18")
    else:
        overrides += ["space=null", "data.shots=4", f"model.weights={source.original / 'model.safetensors'}"]
    runner, spec, accuracy = train_only_plan(write_file(tmp_path, LOOKUP_STUDY), *overrides)
    assert accuracy > 20 and len(runner.context.train) == (600 if start == "scratch" else 40)
    promotion = TrialSpec("promoted", spec.plan, spec.hyperparameters, 128, parent=1, parent_image_count=1920)
    promoted_student, _, _ = runner.build_and_train(promotion)
    source_student = load_student(source.get_trial_path(1), spaces.network("cifar/resnet10", width=8))
    assert torch.equal(concatenate_dictionaries(promoted_student), concatenate_dictionaries(source_student))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.start=fitted"], "needs `train.start: scratch`"),
        (["train.source=nowhere"], "train.source: .*nowhere is not an export"),
        (["train.start=few-shot"], "train.source: is required"),
        (["model.arguments.depth=[8, 9]"], "model.arguments.depth: must be 2 more than a multiple of 6"),
        (["model.arguments.kernel=[2, 3]"], "model.arguments.kernel: 2 does not work"),
        (["model.arguments.width=[4, 8]", "train.start=fitted"], "train.start: must be scratch"),
        (["model.arguments.width={min: 8, max: 4}"], "model.arguments.width: min must not be above max"),
        (["model.arguments.width={min: 8, max: wide}"], "min and max must be numbers"),
        (["space=[{preset: lccl-resnet43}]"], "Did you mean lccl-resnet34"),
    ],
)
def test_an_invalid_study_is_rejected_before_any_training(overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        search.check(write_file(tmp_path, LOOKUP_STUDY), overrides)


def test_architectures_are_searched_promoted_and_exported(tmp_path, without_ray):
    study = f"""{DATA}model:
  name: cifar/lbcnn
  arguments: {{depth: [1, 2], width: {{min: 4, max: 12, step: 8}}, anchors: 16, hidden: 16, shared: true}}
train: {{images: 640, rungs: 2}}
target: {{precision: fp32}}
sampler: grid
"""
    results = search.run(write_file(tmp_path, study), tmp_path / "run", quiet=True)
    assert not results.failures and results.baseline.train_images == 640
    first_rung = [point for point in results.trials if point.source == "sampler"]
    assert sorted(point.summary for point in first_rung) == ["depth 1", "depth 1, width 4", "width 4"]
    assert all(point.macs < results.baseline.macs for point in first_rung)
    dense = [point for point in results.trials if point.is_dense and point.precision == "fp32"]
    assert [point.train_images for point in dense] == [640, 1920]
    point = next(point for point in results.trials if point.source == "promoted")
    assert search.show(tmp_path / "run", point.trial)["layers"][-1]["layer"] == "(the rest)"
    with patch_check_process():
        [manifest] = search.export(tmp_path / "run", tmp_path / "out", point.trial).values()
    assert manifest["checked"]["model.safetensors"]["torch"]["difference"] < 1e-4
    exported = read_study(tmp_path / "out" / "study.yaml").settings
    assert not exported.model.distributions and exported.model.arguments.items() >= point.plan["arguments"].items()


def test_an_lbcnn_of_hundreds_of_layers_trains_lowers_and_exports(tmp_path):
    arguments = {"depth": 200, "width": 4, "anchors": 4, "sparsity": 0.5, "hidden": 8, "shared": True}
    model = spaces.network("cifar/lbcnn", **arguments)
    images = torch.randn(4, 3, 8, 8)
    anchors = model.blocks[199].conv.anchors.weight.clone()
    mix = model.blocks[0].conv.mix.weight.clone()
    search.learn(model, images, torch.arange(4), 8, batch=4)
    assert not torch.equal(model.blocks[0].conv.mix.weight, mix)
    save_student(tmp_path, Plan(), model, images.shape[1:])
    loaded = spaces.load(tmp_path, spaces.network("cifar/lbcnn", **arguments))
    assert torch.equal(loaded.blocks[199].conv.anchors.weight, anchors)
    compiled = layers.compile(loaded, images)
    assert compute_relative_error(compiled(images.numpy()), model(images)) < 1e-4
    run_onnx = open_onnx("onnxruntime", to_onnx(compiled.graph).SerializeToString(), 1)
    assert compute_relative_error(run_onnx(images.numpy()), model(images)) < 1e-4


def test_gates_train_on_every_layer_at_once(source):
    train = open_split(source.data, "train")
    validation = open_split(source.data, "validation")
    images = train.read_images(slice(None))
    labels = train.labels
    model = search.learn(spaces.network("cifar/preact-resnet20", width=8), images, labels, 3200)
    student = spaces.apply(model, spaces.preset("lccl-resnet", model, images, sparsity=0.4), images)
    search.learn(student, images, labels, 3200, learning_rate=0.03)
    outputs = layers.compile(student, images[:32])(validation.read_images(slice(None)).numpy())
    assert (outputs.argmax(1) == validation.labels).mean() > 0.55
    student(images)
    closed_fractions = [layer.get_sparsity() for layer in find_family_layers(student).values()]
    assert len(closed_fractions) == 18 and 0.3 < sum(closed_fractions) / 18 < 0.5


def test_the_step_schedule_is_the_lccl_papers():
    config = TrainingConfig(1000, 0.1, schedule="steps")
    rates = [config.get_learning_rate(progress) for progress in (0.02, 0.04, 0.5, 0.8, 0.95)]
    assert rates == pytest.approx([0.01, 0.1, 0.01, 1e-3, 1e-4])


def test_the_planners_tables_cover_linear_layers_and_the_papers_options(tmp_path):
    study = f"""{DATA}model: cifar/preact-resnet8
teacher: {{images: 128}}
space:
  - {{preset: lccl-resnet, per: all, width: [50%, 100%], lccl: {{reads: before}}, lbc: {{shared: true}}}}
  - {{layers: fc, dense: {{}}, lcnn: {{pruning: [fade, top-s], s: 2}}}}
target: {{precision: fp32}}
"""
    directory, resolved = prepare_run(write_file(tmp_path, study))
    context = TrialContext(directory, resolved.study.project, tmp_path)
    images = context.calibration_images
    profiling = ProfilingContext(
        images[:8], context.task.compute_divergence, lambda graph: {node.name: 1.0 for node in graph.nodes}
    )
    tables = measure_tables(resolved.space, context.fitter, profiling, 0, lambda _: None)
    assert [cost.macs for cost in tables.costs["fc"]] == [640, 64 * 32 + 32, 64 * 32 + 20]
    surrogate = SurrogateModel(resolved.space, tables)
    random = Random(0)
    for _ in range(6):
        params = resolved.space.sample_params(random)
        plan = resolved.space.build_plan(lambda name, _, params=params: params[name])
        assert read_plan(plan.as_dict()) == plan
        assert surrogate.predict_costs(surrogate.encode_plan(params), "fp32")["macs"] > 0
        assert context.fitter.apply(plan)(images).isfinite().all()
