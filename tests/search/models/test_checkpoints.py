"""Loads a user's checkpoint, and decides whether its weights are used unchanged."""

import argparse
import os

import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file

from layers.errors import InputError
from search.config.loader import read_study
from search.models.checkpoints import load_weights, read_checkpoint
from search.pipeline.resolution import resolve_study
from spaces.architectures.registry import build_reference_network
from tests.search.conftest import prepare_run, write_file

STUDY = """
model: {name: cifar/resnet8, weights: best.pt}
data: {name: fashion-sample, size: 16, validation: 300, limit: 1000}
teacher: {images: 128}
"""


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def add_prefix(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture
def trained_state(finished):
    return load_file(finished[0] / "trials/0/model.safetensors")


@pytest.mark.parametrize(
    "wrap_state",
    [
        lambda state: state,
        lambda state: {"state_dict": add_prefix(state, "module."), "epoch": 3, "args": argparse.Namespace(lr=1)},
        lambda state: {"model": add_prefix(state, "_orig_mod."), "optimizer": {"state": {}}},
        lambda state: {"state_dict": add_prefix(state, "model._orig_mod.module.")},
    ],
)
def test_checkpoint_loads_with_any_wrapper_and_key_prefix(tmp_path, wrap_state):
    state = build_reference_network("cifar/resnet8", 10).state_dict()
    model = build_reference_network("cifar/resnet8", 10)
    torch.save(wrap_state(state), tmp_path / "best.pt")
    load_weights(model, read_checkpoint(tmp_path / "best.pt").state, None)
    assert all(torch.equal(tensor, state[key]) for key, tensor in model.state_dict().items())


def test_code_in_a_checkpoint_is_never_run(tmp_path):
    contents = {"model": DirectoryCreator(tmp_path / "created")}
    for is_zip in (True, False):
        torch.save(contents, tmp_path / "best.pt", _use_new_zipfile_serialization=is_zip)
        with pytest.raises(InputError, match="Save the weights alone"):
            read_checkpoint(tmp_path / "best.pt")
    assert not (tmp_path / "created").exists()


def test_missing_and_extra_keys_are_named(tmp_path):
    state = build_reference_network("cifar/resnet8", 10).state_dict()
    state["surplus"] = state.pop("layer1.0.conv1.weight")
    save_file(state, tmp_path / "best.safetensors")
    expected = r"model\.weights: .*Missing \(1\) layer1.0.conv1.weight.\n.*model\.weights: .*Extra \(1\) surplus"
    with pytest.raises(InputError, match=expected):
        resolve_study(read_study(write_file(tmp_path, STUDY.replace(".pt", ".safetensors"))))


def test_model_that_is_trained_for_the_data_is_used_unchanged(tmp_path, trained_state):
    torch.save(trained_state, tmp_path / "best.pt")
    directory, _ = prepare_run(write_file(tmp_path, STUDY))
    stored = load_file(directory.original / "model.safetensors")
    assert all(torch.equal(stored[key], trained_state[key]) for key in trained_state)
    torch.save(trained_state | {"fc.bias": trained_state["fc.bias"] + 1}, tmp_path / "best.pt")
    with pytest.raises(InputError, match=r"best\.pt has changed"):
        prepare_run(tmp_path / "study.yaml")


def test_normalization_of_the_weights_is_inferred(tmp_path):
    directory, _ = prepare_run(
        write_file(tmp_path / "first", STUDY.replace(", weights: best.pt", "")),
        "teacher={images: 3200, learning_rate: 0.1}",
        "data.mean=0",
        "data.std=1",
    )
    torch.save(load_file(directory.original / "model.safetensors"), tmp_path / "best.pt")
    directory, _ = prepare_run(write_file(tmp_path, STUDY))
    assert directory.read_baseline_config().std == [1, 1, 1]


def test_model_with_permuted_classes_is_recognized_as_trained(tmp_path, trained_state):
    torch.save(
        trained_state | {key: trained_state[key].roll(1, 0) for key in ("fc.weight", "fc.bias")}, tmp_path / "best.pt"
    )
    directory, resolved = prepare_run(write_file(tmp_path, STUDY))
    assert resolved.source.classes[:2] == ("Ankle boot", "T-shirt/top")
    assert torch.equal(
        load_file(directory.original / "model.safetensors")["fc.bias"], trained_state["fc.bias"].roll(1, 0)
    )


def test_model_for_other_classes_gets_a_new_head_and_is_fine_tuned(tmp_path):
    state = build_reference_network("cifar/resnet8", 100).state_dict()
    torch.save(state, tmp_path / "best.pt")
    with pytest.raises(InputError, match=r"model\.trained: "):
        prepare_run(write_file(tmp_path / "unstated", STUDY.replace("best.pt", "../best.pt")))
    directory, _ = prepare_run(write_file(tmp_path, STUDY), "model.trained=false")
    stored = load_file(directory.original / "model.safetensors")
    relative_change = (stored["conv1.weight"] - state["conv1.weight"]).norm() / state["conv1.weight"].norm()
    assert len(stored["fc.weight"]) == 10 and 0 < relative_change < 0.2


def test_torchvision_model_uses_its_published_size_crop_and_normalization(tmp_path):
    study = write_file(tmp_path, "model: torchvision/squeezenet1_1\ndata: fashion-sample")
    inputs = resolve_study(read_study(study)).inputs
    published = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert (inputs.shape, inputs.crop, list(inputs.mean)) == ((3, 224, 224), 224 / 256, published.mean)
