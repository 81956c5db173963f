"""Each model of the collection, from its checkpoint to the engine, compared with plain PyTorch."""

import functools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layers
import search
import spaces
from layers.ir.operators import Conv
from layers.ir.output_structure import map_leaves
from search.pipeline.resolution import load_baseline_model, resolve_study
from spaces.definition.plan import read_plan
from spaces.transforms.serialization import load_student, save_student
from tests.model_zoo import checkpoints, models
from tests.networks import compute_relative_error

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.fx cannot follow:UserWarning"),  # `is_traceable` is asserted
    pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning"),
    pytest.mark.filterwarnings("ignore:Using padding='same':UserWarning"),
]

SHAPE = (3, 16, 16)
LOSSLESS_FIT = {"family": "lcnn", "dictionary": "100%", "sparsity": 0}


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    save: Callable[[nn.Module, Path], Path] = checkpoints.save_state_dict
    layer: str = "features.1.0"  # the one that a family replaces
    output_kind: str = "logits"
    get_output: Callable = lambda output: output
    is_traceable: bool = True

    @property
    def class_count(self):
        return 2 if self.output_kind.startswith("binary") else 3


CASES = [
    Case(models.TutorialNet, layer="conv2", output_kind="log-probabilities"),
    Case(models.BatchView, checkpoints.save_data_parallel),
    Case(models.LengthView),
    Case(models.AttributeView, checkpoints.save_compiled),
    Case(models.BareSqueeze),
    Case(models.SqueezeBeforeNorm, output_kind="log-probabilities"),
    Case(models.AliasedFlatten, is_traceable=False),
    Case(models.build_softmax_end, checkpoints.save_lightning, output_kind="probabilities"),
    Case(models.OneLogit, output_kind="binary-logit"),
    Case(models.build_sigmoid_end, output_kind="binary-probability"),
    Case(models.build_convolutional_head, checkpoints.save_half_precision),
    Case(models.AuxiliaryHead, get_output=lambda output: getattr(output, "logits", output)),
    Case(models.DictOutput, get_output=itemgetter("logits")),
    Case(models.FeaturesFirst, get_output=itemgetter(1)),
    Case(models.OptionalFeatures),
    Case(models.build_reflect_padding, checkpoints.save_averaged_model),
    Case(models.build_circular_padding),
    Case(models.build_even_same_padding),
    Case(models.build_static_same_padding),
    Case(models.build_timm_layers, checkpoints.save_safetensors),
    Case(models.build_standardized_weights),
    Case(models.build_torchvision_blocks, checkpoints.save_training_state),
    Case(models.build_cosine_head),
    Case(models.build_lazy_layers),
    Case(models.build_data_parallel, layer="module.features.1.0"),
    Case(models.build_weight_norm),
    Case(models.build_spectral_norm),
    Case(models.build_parametrized),
    Case(models.build_pruned),
    Case(models.build_equalized_learning_rate),
    Case(models.InPlaceResidual, checkpoints.save_with_thop_counters, layer="conv2"),
    Case(models.SqueezeExcite),
    Case(models.ConcatShuffle),
    Case(models.build_depthwise_separable, layer="features.3.0"),
]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.build.__name__.removeprefix("build_"))


@functools.cache
def create_data(class_count):
    """Return NHWC pixels, normalised images and labels. A class is a dominant colour channel."""
    labels = np.arange(96) % class_count
    pixels = np.random.default_rng(0).integers(0, 160, (96, 16, 16, 3), np.uint8)
    pixels[np.arange(96), :, :, labels] += 90
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    return pixels, images, torch.from_numpy(labels)


def compute_loss(case, output, labels):
    if case.output_kind == "binary-logit":
        return F.binary_cross_entropy_with_logits(output.flatten(), labels.float())
    if case.output_kind == "binary-probability":
        return F.binary_cross_entropy(output.flatten(), labels.float())
    return F.cross_entropy(output.log() if case.output_kind == "probabilities" else output, labels)


@functools.cache
def train_in_pytorch(case):
    torch.manual_seed(0)
    _, images, labels = create_data(case.class_count)
    model = case.build()
    model(images)  # initialises lazy layers
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.arange(96).repeat(5).split(16):
        optimizer.zero_grad()
        compute_loss(case, case.get_output(model(images[batch])), labels[batch]).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def compute_outputs(model, images):
    return model.eval()(images.clone())


@parametrize_cases
def test_check_accepts_the_checkpoint_and_the_baseline_equals_pytorch(case, tmp_path, monkeypatch):
    pixels, images, labels = create_data(case.class_count)
    model = train_in_pytorch(case)
    weights = case.save(model, tmp_path)
    shutil.copy(models.__file__, tmp_path / "zoo.py")
    arrays = {"train_images": pixels[:48], "train_labels": labels[:48], "test_images": pixels[48:]}
    np.savez(tmp_path / "data.npz", **arrays, test_labels=labels[48:])
    study = {
        "model": {"name": f"zoo.py:{case.build.__name__}", "weights": weights.name},
        "data": {"name": "data.npz", "mean": 0.5, "std": 0.5},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))

    resolved_studies = []

    def record_resolution(*arguments, **options):
        resolved_studies.append(resolve_study(*arguments, **options))
        return resolved_studies[-1]

    monkeypatch.setattr("search.pipeline.dry_run.resolve_study", record_resolution)

    search.check(tmp_path / "study.yaml")

    [resolved] = resolved_studies
    assert resolved.is_trained
    assert resolved.inputs.shape == SHAPE
    assert resolved.baseline.output_kind == case.output_kind
    layer_name = case.layer.removeprefix("module.")  # a study takes the model out of its DataParallel
    assert any(layer_name == info.name for group in resolved.space.groups for info in group.layer_infos)
    assert any(rule.width for rule in resolved.study.rules)
    torch.testing.assert_close(compute_outputs(load_baseline_model(resolved), images), compute_outputs(model, images))


@parametrize_cases
def test_a_student_fits_trains_reloads_and_compiles(case, tmp_path):
    _, images, labels = create_data(case.class_count)
    model = train_in_pytorch(case)
    expected = case.get_output(compute_outputs(model, images))
    plan = {"layers": {case.layer: LOSSLESS_FIT}}

    student = spaces.apply(model, plan, images)
    assert compute_relative_error(case.get_output(compute_outputs(student, images)).numpy(), expected) < 0.02
    assert torch.equal(case.get_output(compute_outputs(model, images)), expected)

    # On permuted labels, the loss can fall only if the student trains.
    permuted = (labels + 1) % case.class_count
    search.learn(student, images, permuted, count=640, batch=16, learning_rate=0.2, augment=False)
    outputs = compute_outputs(student, images)
    trained = case.get_output(outputs)
    assert compute_loss(case, trained, permuted) < 0.5 * compute_loss(case, expected, permuted)

    save_student(tmp_path, read_plan(plan), student, SHAPE)
    torch.testing.assert_close(compute_outputs(load_student(tmp_path, case.build()), images), outputs)

    compiled = layers.compile(student, images[:8])
    assert compute_relative_error(case.get_output(compiled(images[:5].numpy())), trained[:5]) < 1e-4
    assert compute_relative_error(case.get_output(compiled(images[:1].numpy())), trained[:1]) < 1e-4
    assert any(isinstance(node, Conv) for node in compiled.graph.nodes) == case.is_traceable


@parametrize_cases
def test_the_raw_module_trains_in_place_and_compiles(case):
    _, images, labels = create_data(case.class_count)
    model = case.build()
    module_names = [name for name, _ in model.named_modules()]

    search.learn(model, images, labels, count=640, batch=16, learning_rate=0.1, augment=False)

    output = case.get_output(compute_outputs(model, images))
    assert compute_loss(case, output, labels) < 0.7 * np.log(case.class_count)
    assert [name for name, _ in model.named_modules()] == module_names
    compiled_output = map_leaves(torch.from_numpy, layers.compile(model, images[:8])(images[:1].numpy()))
    assert compute_relative_error(case.get_output(compiled_output).numpy(), output[:1]) < 1e-4
