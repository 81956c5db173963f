"""Infers the baseline of trained weights. Expected values come from the transform that each was trained with."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

import search
from layers.errors import InputError
from search.baseline.class_order import find_permutation, list_class_orders
from search.config.loader import read_study
from search.deployment import prediction
from search.pipeline.resolution import load_baseline_model, resolve_study
from search.storage.schemas import BaselineConfig, StoredClasses
from search.training.losses import compute_cross_entropy
from search.training.task import Task
from tests.search.conftest import write_file

NET = """
import torch
from torch import nn

def create_unit(in_channels, out_channels, norm=True, **options):
    conv = nn.Conv2d(in_channels, out_channels, 3, 2, 1, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels) if norm else nn.Identity(), nn.ReLU())

def build(outputs=4, end="Identity", weights=None, config=None, **options):
    units = create_unit(3, 8, **options), create_unit(8, 16, **options), create_unit(16, 32, **options)
    last = getattr(nn, end)(*[1] * end.endswith("Softmax"))
    model = nn.Sequential(*units, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, outputs), last)
    model.pretrained_cfg = config
    if weights:
        model.load_state_dict(torch.load(weights))
    return model

def build_without_tensor():
    model = build()
    model.register_forward_hook(lambda *_: 'cat')
    return model

def build_fixed():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.Flatten(), nn.Linear(8 * 7 * 7, 4))

def compute_loss(probabilities, targets):
    assert probabilities.min() >= 0 and torch.allclose(probabilities.sum(1), torch.ones(1))
    return nn.functional.nll_loss(probabilities.log(), targets)
"""
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF = (0.5,) * 3, (0.5,) * 3
CAFFE = (103.939 / 255, 116.779 / 255, 123.68 / 255), (1 / 255,) * 3
NAMES = ("ant", "bee", "cat", "dog")


def draw_image(label, height, width, random):
    """Return a noisy image whose colour and stripe direction depend on the label."""
    colour = np.random.default_rng(label).uniform(50, 200, 3) * (1.15, 1, 0.8)
    rows, columns = np.mgrid[:height, :width]
    stripes = 30 * np.sin((rows if label % 2 else columns) * 12 / min(height, width) + random.uniform(0, 6))
    vignette = 1 - 1.5 * ((rows / height - 0.5) ** 2 + (columns / width - 0.5) ** 2)
    pixels = (colour + stripes[..., None]) * vignette[..., None] + random.normal(0, 12, (height, width, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


class Example:
    """A directory with images, a model file and a study."""

    def __init__(self, directory, names=NAMES, counts=24, sizes=((16, 16),)):
        self.directory = directory
        self.build = runpy.run_path(str(write_file(directory, NET, "net.py")))["build"]
        random = np.random.default_rng(0)
        self.images = []
        labels = []
        for label, (name, count) in enumerate(zip(names, np.broadcast_to(counts, len(names)), strict=True)):
            for index in range(count):
                image = draw_image(label, *sizes[index % len(sizes)], random)
                (directory / "images" / name).mkdir(parents=True, exist_ok=True)
                image.save(directory / "images" / name / f"{index}.png")
                self.images.append(image)
                labels.append(label)
        self.labels = torch.tensor(labels)
        self.names = tuple(names)

    def train_model(self, normalization=HALF, steps=(), bgr=False, loss=F.cross_entropy, seed=0, **arguments):
        transform = transforms.Compose([*steps, transforms.ToTensor()])
        images = torch.stack([transform(image) for image in self.images])
        self.batch = transforms.Normalize(*normalization)(images.flip(1) if bgr else images)
        torch.manual_seed(seed)
        self.model = self.build(**arguments)
        optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        for step in range(90):
            rows = torch.randperm(len(images))[:64]
            optimizer.zero_grad()
            loss(self.model(self.batch[rows]), self.labels[rows]).backward()
            if step < 60:  # the rest lets the running statistics settle
                optimizer.step()
        self.save_model(self.model.eval())
        self.arguments = arguments

    def save_model(self, model):
        torch.save(model.state_dict(), self.directory / "best.pt")
        self.arguments = {}

    def write_study(self):
        model = {"name": "net.py:build", "arguments": self.arguments, "weights": "best.pt"}
        return write_file(
            self.directory, json.dumps({"model": model, "data": {"name": "images", "flip": False, "shift": False}})
        )

    def resolve_study(self, *overrides, stored=None):
        return resolve_study(read_study(self.write_study(), overrides), stored)

    def assert_baseline_equals_model(self, resolved):
        pixels = np.stack([resolved.inputs.load_pixels(image) for image in self.images])
        with torch.no_grad():
            actual = load_baseline_model(resolved)(torch.from_numpy(resolved.inputs.normalize(pixels)))
            torch.testing.assert_close(actual, self.model(self.batch), atol=1e-3, rtol=1e-3)
        assert resolved.is_trained
        train = resolved.source.parts["train"]
        directories = [train.name(index).split("/")[-2] for index in train.index]
        assert train.labels.tolist() == [self.names.index(name) for name in directories]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    trained = Example(tmp_path_factory.mktemp("example"))
    trained.train_model()
    return trained


@pytest.mark.parametrize(
    "options",
    [
        {"normalization": IMAGENET, "bgr": True},
        {"normalization": CAFFE, "bgr": True},
        {"normalization": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))},
        {"normalization": ((0,) * 3, (1,) * 3), "bgr": True, "norm": False},
    ],
)
def test_normalization_and_channel_order_are_found(tmp_path, options):
    example = Example(tmp_path)
    example.train_model(**options)
    example.assert_baseline_equals_model(example.resolve_study())


@pytest.mark.parametrize(
    "steps",
    [(transforms.Resize(73), transforms.CenterCrop(64)), (transforms.Resize((32, 32)),)],
    ids=["crop", "stretch"],
)
def test_size_and_crop_of_fine_tuning_replace_those_of_the_configuration(tmp_path, steps):
    example = Example(tmp_path, counts=12, sizes=((80, 110), (120, 80)))
    config = {"input_size": [3, 96, 96], "crop_pct": 0.95, "interpolation": "bicubic"}
    example.train_model(IMAGENET, steps, config=config)
    example.assert_baseline_equals_model(example.resolve_study())


@pytest.mark.parametrize("mode", ["squash", "border"])
def test_crop_mode_of_the_configuration_is_kept(example, mode):
    config = json.dumps({"input_size": [3, 24, 24], "crop_pct": 0.9, "crop_mode": mode})
    inputs = example.resolve_study("model.weights=null", f"model.arguments.config={config}").inputs
    assert (inputs.shape, inputs.crop, inputs.crop_mode) == ((3, 24, 24), 0.9, mode)


def test_model_with_a_fixed_head_gets_the_size_that_it_takes(example):
    assert example.resolve_study("model={name: 'net.py:build_fixed'}").inputs.shape == (3, 28, 28)


def test_model_that_returns_no_tensor_is_an_error_of_model_name(example):
    with pytest.raises(InputError, match=r"model\.name: .* must return one tensor.* got a str"):
        example.resolve_study("model={name: 'net.py:build_without_tensor'}")


@pytest.mark.parametrize(
    "names",
    [[str(index) for index in range(40)], ["apple", "Banana", "cherry", "Date"], ["cat", "ant", "dog", "bee"]],
    ids=["numeric", "case-insensitive", "arbitrary"],
)
def test_class_order_is_found_used_and_restored(tmp_path, names):
    example = Example(tmp_path, names, counts=24 if len(names) < 10 else 6)
    example.train_model(outputs=len(names))
    resolved = example.resolve_study()
    example.assert_baseline_equals_model(resolved)
    stored = BaselineConfig.model_validate_json(resolved.baseline.model_dump_json())
    restored = example.resolve_study(stored=stored)
    example.assert_baseline_equals_model(restored)
    assert restored.identity == resolved.identity and not restored.decisions
    assert restored.source.parts["test"].index.tolist() == resolved.source.parts["test"].index.tolist()


def test_model_for_other_classes_gets_no_permutation():
    random = np.random.default_rng(0)
    labels = np.arange(320) % 10
    order = list_class_orders(tuple("abcdefghij"), 10)[0]
    for strength, expected in ((0.5, None), (3, tuple(np.roll(range(10), -1)))):
        logits = torch.tensor(random.normal(size=(320, 10)) + strength * np.eye(10)[(labels + 1) % 10])
        found = find_permutation(logits.log_softmax(1).numpy(), labels, order)
        assert (found and found.output_indices) == expected


@pytest.mark.parametrize("is_loaded_by_code", [False, True])
def test_head_with_more_outputs_than_classes_is_kept(tmp_path, is_loaded_by_code):
    example = Example(tmp_path, ("0", "1", "3", "4"))
    example.labels += example.labels > 1
    example.names = tuple("012345")
    example.train_model(outputs=6)
    overrides = ["model.weights=null", f"model.arguments.weights={tmp_path / 'best.pt'}"] if is_loaded_by_code else []
    resolved = example.resolve_study(*overrides)
    example.assert_baseline_equals_model(resolved)
    assert resolved.source.classes == example.names


def test_weights_trained_on_skewed_classes_are_used_as_they_are(tmp_path):
    example = Example(tmp_path, NAMES[:2], counts=(495, 5))
    for seed in range(2):
        example.train_model(outputs=2, seed=seed)
        example.assert_baseline_equals_model(example.resolve_study(f"data.seed={seed}"))


@pytest.mark.parametrize("outputs", [3, 4, 100])
def test_weights_at_chance_stop_a_run_unless_fine_tuning_is_allowed(tmp_path, outputs):
    example = Example(tmp_path, counts=12)
    torch.manual_seed(0)
    model = example.build(outputs)
    example.save_model(model)
    with pytest.raises(InputError, match=r"model\.trained: .*`model\.trained: false`"):
        load_baseline_model(example.resolve_study())
    if outputs == 4:
        report = search.check(example.write_study())
        assert report["run_error"].startswith("model.trained") and "will stop" in report["notes"][-1]
    resolved = example.resolve_study("model.trained=false")
    loaded = load_baseline_model(resolved)
    assert not resolved.is_trained and loaded[5].out_features == 4
    assert torch.equal(loaded[0][0].weight, model[0][0].weight)


def test_code_that_builds_random_weights_is_trained(example):
    resolved = example.resolve_study("model.weights=null", "model.arguments.outputs=7")
    assert not resolved.is_trained and load_baseline_model(resolved)[5].out_features == 4
    assert any("trained on this data first" in note for note in resolved.notes)


def test_check_gives_each_decision_and_the_study_overrides_it(example):
    overrides = ["data.size=24", "data.channel_order=bgr", "data.classes=[bee, cat, dog, ant]", "data.flip=null"]
    report = json.loads(json.dumps(search.check(example.write_study(), overrides)))
    decisions = {decision["key"]: decision for decision in report["decisions"]}
    assert decisions["data.size"] == {"key": "data.size", "value": [24, 24], "evidence": "stated in the study"}
    assert decisions["data.channel_order"]["value"] == "bgr" and report["classes"][0] == "bee"
    assert decisions["data.flip"]["value"] is True
    for key, decision in decisions.items():
        assert any(key in note and decision["evidence"] in note for note in report["notes"])


def test_model_with_only_reflect_padding_has_a_space(example):
    resolved = example.resolve_study("model.weights=null", "model.arguments.padding_mode=reflect")
    assert any(group.width for group in resolved.space.groups) and "int8" in resolved.space.precisions


KINDS = {
    "logits": ("Identity", 2, F.cross_entropy),
    "probabilities": ("Softmax", 2, lambda outputs, labels: F.nll_loss(outputs.log(), labels)),
    "log-probabilities": ("LogSoftmax", 2, F.nll_loss),
    "binary-logit": (
        "Identity",
        1,
        lambda outputs, labels: F.binary_cross_entropy_with_logits(outputs[:, 0], labels.float()),
    ),
    "binary-probability": ("Sigmoid", 1, lambda outputs, labels: F.binary_cross_entropy(outputs[:, 0], labels.float())),
}


def convert_logits(logits, kind):
    """Return the outputs of that kind that are equivalent to two-class logits."""
    margin = logits[:, 1:] - logits[:, :1]
    by_kind = {"probabilities": logits.softmax(1), "log-probabilities": logits.log_softmax(1), "logits": logits}
    return (by_kind | {"binary-logit": margin, "binary-probability": margin.sigmoid()})[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_output_kind_is_found_with_and_without_training(tmp_path, kind):
    end, outputs, loss = KINDS[kind]
    example = Example(tmp_path, NAMES[:2])
    example.train_model(end=end, outputs=outputs, loss=loss)
    resolved = example.resolve_study()
    example.assert_baseline_equals_model(resolved)
    untrained = example.resolve_study("model.weights=null")
    assert resolved.task.output_kind == untrained.task.output_kind == kind and not untrained.is_trained
    predictions = example.model(example.batch)
    assert resolved.task.loss(predictions, example.labels).item() == pytest.approx(
        loss(predictions, example.labels).item(), abs=1e-5
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_output_kind_trains_distills_and_predicts_as_its_logits_do(kind):
    torch.manual_seed(0)
    logits = (2 * torch.randn(16, 2)).requires_grad_()
    teacher_logits = 2 * torch.randn(16, 2)
    labels = torch.arange(16) % 2
    outputs = convert_logits(logits, kind)
    teacher = convert_logits(teacher_logits, kind)
    task = replace(Task(), output_kind=kind)
    actual = compute_cross_entropy(outputs, labels, kind) + task.compute_distillation_loss(outputs, teacher, 2)
    expected = F.cross_entropy(logits, labels) + 4 * F.cross_entropy(logits / 2, (teacher_logits / 2).softmax(1))
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (actual, expected)))
    outputs = outputs.detach()
    probabilities = logits.detach().softmax(1)
    divergence = F.kl_div(probabilities.log(), teacher_logits.softmax(1), reduction="batchmean")
    assert task.compute_divergence(teacher, outputs) == pytest.approx(divergence.item(), rel=1e-3)
    assert task.predict_classes(outputs.numpy()).tolist() == logits.argmax(1).tolist()
    actual_probabilities = prediction.compute_probabilities(outputs[0].numpy(), kind)
    assert actual_probabilities == pytest.approx(probabilities[0].numpy(), abs=1e-6)


def test_custom_loss_gets_the_raw_outputs(example):
    resolved = example.resolve_study("model.arguments.end=Softmax", "task.loss=net.py:compute_loss")
    assert resolved.is_trained and resolved.task.output_kind == "probabilities"
    loss = resolved.task.loss(torch.tensor([[0.1, 0.2, 0.3, 0.4]]), torch.tensor([1]))
    assert loss.item() == pytest.approx(-np.log(0.2))


def test_predict_lists_both_classes_of_one_name(example, monkeypatch):
    manifest = StoredClasses(classes=["crane", "dog", "crane"], classifies=True, output_kind="probabilities")
    inputs = example.resolve_study("model.weights=null").inputs
    monkeypatch.setattr(prediction, "read_manifest", lambda _: (manifest, inputs))
    monkeypatch.setattr(prediction, "open_checked_export", lambda _: lambda batch: np.array([[0.3, 0.1, 0.6]]))
    [result] = search.predict(example.directory, example.directory / "images/ant/0.png", top=3)
    assert result["label"] == "crane"
    assert result["probabilities"] == {"crane": 0.6, "crane (class 0)": 0.3, "dog": 0.1}
