"""Checkpoints as popular libraries save them, with other objects and keys beside the weights."""

import argparse
import collections
import enum
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

from layers.errors import InputError
from search.models.checkpoints import describe_checkpoint, load_weights, read_checkpoint

FORMATS = [
    pytest.param({}, id="zip"),
    pytest.param({"pickle_protocol": 5}, id="protocol 5"),
    pytest.param({"_use_new_zipfile_serialization": False}, id="legacy"),
]


class EasyDict(dict):
    pass


class History(list):
    pass


class Mode(enum.Enum):
    TRAIN = 1


class DirectoryCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.features = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8))
            self.fc1 = nn.Linear(8, 2)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        self.to(memory_format=torch.channels_last)


def get_state(seed, prefix=""):
    return Network(seed).state_dict(prefix=prefix)


def load_and_compare(path, seed, key=None):
    """Check that the file yields the weights of Network(seed). Return the checkpoint and the ignored keys."""
    model = Network(99)
    checkpoint = read_checkpoint(path, key)
    ignored_keys = load_weights(model, checkpoint.state, "fc1")
    torch.testing.assert_close(model.state_dict(), get_state(seed), rtol=0, atol=0)
    return checkpoint, ignored_keys


@pytest.mark.parametrize("options", FORMATS)
def test_objects_beside_the_weights_are_skipped_and_never_run(tmp_path, options):
    others = {
        "history": collections.defaultdict(list, loss=[1.0]),
        "config": EasyDict(model=EasyDict(depth=2), modes={Mode.TRAIN: {1}}),
        "args": argparse.Namespace(path=Path("data"), device=torch.device("cpu"), dtype=torch.float16),
        "losses": [History([1, 2]), collections.deque([1]), np.arange(3.0), np.random.default_rng(0)],
        "best": (np.float64(0.9), np.int64(3), np.str_(""), torch.tensor(0.5), torch.empty(0)),
        "criterion": nn.CrossEntropyLoss(torch.ones(2)),
        "hook": DirectoryCreator(tmp_path / "created"),
    }
    torch.save({"weights": get_state(0), **others}, tmp_path / "best.pt", **options)
    assert load_and_compare(tmp_path / "best.pt", 0)[0].key == "weights"
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize(
    "classes",
    [
        {"classes": list(np.array(["dog", "café"]))},
        {"classes": np.array(["dog", "café"])},
        {"class_names": np.array(["dog", "café"], object)},
        {"class_to_idx": collections.OrderedDict([(np.str_("café"), np.int64(1)), ("dog", np.int64(0))])},
        {"idx_to_class": {1: "café", 0: "dog"}},
    ],
)
def test_numpy_class_names_are_read(tmp_path, classes, options):
    torch.save({"model": get_state(0), **classes}, tmp_path / "best.pt", **options)
    assert read_checkpoint(tmp_path / "best.pt").classes == ("dog", "café")


@pytest.mark.parametrize(
    ("prefix", "extra_keys"),
    [
        ("model.", ["criterion.weight"]),
        ("", ["criterion.weight", "aux_head.fc.weight"]),
        ("", ["total_ops", "features.total_ops", "features.0.total_params"]),
        ("module.", ["n_averaged"]),
    ],
)
def test_unused_extra_keys_are_ignored_and_named(tmp_path, prefix, extra_keys):
    torch.save({"state_dict": get_state(0, prefix) | dict.fromkeys(extra_keys, torch.ones(2))}, tmp_path / "best.pt")
    checkpoint, ignored_keys = load_and_compare(tmp_path / "best.pt", 0)
    assert list(ignored_keys) == extra_keys
    assert ", ".join(extra_keys) in describe_checkpoint(checkpoint, ignored_keys)[0]


@pytest.mark.parametrize("key", ["features.0.bias", "features.2.weight", "features.0.se.fc.weight", "fc2.weight"])
def test_extra_layers_are_refused(key):
    with pytest.raises(InputError, match=rf"Extra \(1\) {key}.*different architecture"):
        load_weights(Network(0), get_state(0) | {key: torch.ones(8)}, "fc1")


def test_weights_of_a_deeper_resnet_are_refused():
    with pytest.raises(InputError, match=r"Extra .* layer1\.1\.conv1\.weight.*deeper"):
        load_weights(ResNet(BasicBlock, [1, 1, 1, 1]), ResNet(BasicBlock, [2, 1, 1, 1]).state_dict(), "fc")


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize(
    ("create_contents", "expected_key", "other_key"),
    [
        (lambda: {"state_dict": get_state(1), "state_dict_ema": get_state(0)}, "state_dict_ema", "state_dict"),
        (lambda: {"model": Network(1), "ema": Network(0)}, "ema", "model"),
        (lambda: {"model": get_state(1), "ema": {"module": get_state(0)}}, "ema.module", "model"),
        (lambda: {"ema_state_dict": get_state(1), "state_dict": get_state(0)}, "state_dict", "ema_state_dict"),
    ],
    ids=["timm", "ultralytics", "nested", "mmengine"],
)
def test_default_state_dict_is_the_one_that_the_saving_library_loads(
    tmp_path, create_contents, expected_key, other_key, options
):
    torch.save(create_contents(), tmp_path / "best.pt", **options)
    checkpoint, ignored_keys = load_and_compare(tmp_path / "best.pt", 0)
    assert checkpoint.key == expected_key and not ignored_keys
    assert f"{expected_key} is used. The checkpoint also has {other_key}" in describe_checkpoint(checkpoint, ())[0]
    load_and_compare(tmp_path / "best.pt", 1, other_key)


@pytest.mark.parametrize(
    ("create_contents", "key"),
    [
        (lambda: {"teacher": get_state(1), "student": get_state(0)}, "student"),
        (lambda: {"state_dict": get_state(1, "teacher.") | get_state(0, "student.")}, "state_dict.student"),
    ],
)
def test_ambiguous_checkpoint_needs_weights_key(tmp_path, create_contents, key):
    torch.save(create_contents(), tmp_path / "best.pt")
    with pytest.raises(InputError, match=r"teacher, student.*model\.weights_key"):
        load_and_compare(tmp_path / "best.pt", 0)
    with pytest.raises(InputError, match=r"no state dict at model\.weights_key 'typo'"):
        read_checkpoint(tmp_path / "best.pt", "typo")
    load_and_compare(tmp_path / "best.pt", 0, key)


@pytest.mark.parametrize("value", [torch.inf, torch.nan, 1e300])
@pytest.mark.parametrize("key", ["features.0.weight", "features.1.running_var"])
def test_non_finite_weight_is_named(key, value):
    state = get_state(0)
    state[key] = torch.full_like(state[key], value, dtype=torch.float64)
    with pytest.raises(InputError, match=rf"Not finite \(1\) {key}"):
        load_weights(Network(0), state, None)


@pytest.mark.parametrize("options", FORMATS)
def test_half_precision_views_load_and_truncated_file_is_refused(tmp_path, options):
    values = torch.arange(24.0).view(4, 6)
    state = {"view": values[1:, 2:].t(), "half": values.half(), "bfloat": nn.Parameter(values.bfloat16())}
    torch.save(state, tmp_path / "best.pt", **options)
    torch.testing.assert_close(read_checkpoint(tmp_path / "best.pt").state, state)
    os.truncate(tmp_path / "best.pt", (tmp_path / "best.pt").stat().st_size - 20)
    with pytest.raises(InputError, match="damaged"):
        read_checkpoint(tmp_path / "best.pt")
