"""The fit of a pretrained model's head, and the change of batch-norm statistics that keeps it valid in training."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from search.pipeline import preparation
from search.training.batch_norms import align_batch_norms
from search.training.head_fit import fit_head_on_features
from search.training.losses import compute_cross_entropy
from search.training.standalone import create_in_memory_split
from search.training.task import Task
from tests.search.conftest import prepare_run, write_file

IMAGE_COUNT = 400


def create_images(class_count):
    """Return images whose class is their brightest channel, far from a fresh batch norm's statistics."""
    labels = torch.arange(IMAGE_COUNT) % class_count
    return 2 + torch.randn(IMAGE_COUNT, 3, 8, 8) + F.one_hot(labels, 3)[:, :, None, None], labels


def build_model(*head_layers):
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), *head_layers).eval()


def build_linear_model(output_count, *last_layers, bias=True):
    return build_model(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, output_count, bias), *last_layers)


def create_task(kind):
    return Task(loss=partial(compute_cross_entropy, kind=kind), output_kind=kind)


def measure_accuracy(model, task, images, labels):
    return np.mean(task.predict_classes(model(images).detach().numpy()) == labels.numpy())


@pytest.mark.parametrize(
    ("build", "head", "kind", "class_count"),
    [
        (lambda: build_linear_model(3), "5", "logits", 3),
        (lambda: build_linear_model(3, bias=False), "5", "logits", 3),
        (lambda: build_linear_model(3, nn.Softmax(1)), "5", "probabilities", 3),
        (lambda: build_linear_model(3, nn.LogSoftmax(1)), "5", "log-probabilities", 3),
        (lambda: build_linear_model(1, nn.Flatten(0)), "5", "binary-logit", 2),
        (lambda: build_linear_model(1, nn.Sigmoid()), "5", "binary-probability", 2),
        (lambda: build_model(nn.Conv2d(16, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()), "3", "logits", 3),
    ],
)
def test_the_fitted_head_classifies_new_images_and_the_body_is_unchanged(build, head, kind, class_count):
    model, task = build(), create_task(kind)
    body = copy.deepcopy(model[:3].state_dict())
    split = create_in_memory_split(*create_images(class_count))
    assert fit_head_on_features(model, head, split, task, 300) == 300
    assert measure_accuracy(model, task, *create_images(class_count)) > 0.95
    torch.testing.assert_close(model[:3].state_dict(), body, rtol=0, atol=0)


@pytest.mark.parametrize("unit", [0.01, 1, 300])
def test_a_regression_is_fitted_in_any_unit(unit):
    model = build_linear_model(3)
    images, labels = create_images(3)
    targets = unit * (2 + F.one_hot(labels, 3).float())
    split = create_in_memory_split(images, labels)
    split.arrays["labels"] = targets.numpy()
    assert fit_head_on_features(model, "5", split, Task("regression", loss=F.mse_loss), 10**6) == IMAGE_COUNT
    assert F.mse_loss(model(images), targets) < 0.2 * targets.var(0).mean()


class ScaledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (lambda: build_model(nn.AdaptiveAvgPool2d(1), nn.Flatten(), ScaledLinear(16, 3)), F.cross_entropy),
        (lambda: build_linear_model(3, nn.ReLU()), F.cross_entropy),
        (lambda: build_linear_model(3).requires_grad_(False), F.cross_entropy),
        (lambda: build_linear_model(3), lambda outputs, targets: F.cross_entropy(outputs, targets) * torch.nan),
    ],
)
def test_a_model_that_cannot_be_fitted_is_unchanged(build, loss):
    model = build()
    state = copy.deepcopy(model.state_dict())
    assert fit_head_on_features(model, "5", create_in_memory_split(*create_images(3)), Task(loss=loss), 300) == 0
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_without_time_the_fit_uses_one_batch():
    split = create_in_memory_split(*create_images(3))
    assert fit_head_on_features(build_linear_model(3), "5", split, Task(), 256, timeout=0) == 128


def test_aligned_batch_norms_give_the_same_outputs_in_both_modes():
    model = build_model(nn.Conv2d(16, 8, 3), nn.BatchNorm2d(8))
    images, _ = create_images(3)
    with torch.no_grad():
        expected = model(images)
        assert (copy.deepcopy(model).train()(images) - expected).abs().max() > 1
        align_batch_norms(model, images)
        torch.testing.assert_close(model(images), expected, rtol=0, atol=1e-4)
        torch.testing.assert_close(model.train()(images), expected, rtol=0, atol=0.05)


MODEL_CODE = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
                         nn.Linear(16, 7))
"""
STUDY = """
model: {name: "net.py:build", trained: false}
data: {name: fashion-sample, size: 8, limit: 200, validation: 40}
teacher: {images: 192}
"""


@pytest.mark.parametrize(("overrides", "expected_counts"), [((), []), (("model.weights=net.safetensors",), [192])])
def test_only_a_pretrained_original_gets_the_fit(tmp_path, monkeypatch, overrides, expected_counts):
    write_file(tmp_path, MODEL_CODE, "net.py")
    save_file(build_linear_model(7).state_dict(), tmp_path / "net.safetensors")
    image_counts = []

    def record_fit(*arguments):
        image_counts.append(fit_head_on_features(*arguments))
        return image_counts[-1]

    monkeypatch.setattr(preparation, "fit_head_on_features", record_fit)
    prepare_run(write_file(tmp_path, STUDY), *overrides)
    assert image_counts == expected_counts
