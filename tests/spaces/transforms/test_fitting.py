import json

import pytest
import torch
import torchvision
from torch import nn

import spaces
from layers.errors import InputError
from spaces.analysis.complexity import count_macs
from spaces.architectures.registry import build_reference_network
from spaces.definition.plan import read_plan
from tests.networks import randomize_norms

PLAN = {"layers": {"layer2.0.conv1": {"family": "lcnn", "dictionary": 8}, "layer3.0.conv1": {"family": "dense"}}}


@pytest.fixture
def model():
    return randomize_norms(build_reference_network("cifar/resnet8", 10))


def test_resnet18_has_its_published_macs():
    assert count_macs(torchvision.models.resnet18(), torch.zeros(1, 3, 224, 224)).total == 1_814_073_344


def test_apply_changes_the_named_layers_of_a_copy(model):
    x = torch.randn(8, 3, 16, 16)
    original_outputs = model(x)
    student = spaces.apply(model, PLAN, x)
    assert student.layer2[0].conv1.dictionary.out_channels == 8
    assert type(student.layer3[0].conv1) is type(model.layer2[0].conv1) is nn.Conv2d
    assert torch.equal(model(x), original_outputs)


def test_a_plan_file_with_a_byte_order_mark_is_the_same_plan(model, tmp_path):
    x = torch.randn(8, 3, 16, 16)
    (tmp_path / "plan.json").write_text(json.dumps(PLAN), "utf-8-sig")
    assert torch.equal(spaces.apply(model, tmp_path / "plan.json", x)(x), spaces.apply(model, PLAN, x)(x))


@pytest.mark.parametrize("contents", [b"{", b"\xff{}", b"[" * 100_000], ids=["truncated", "not-utf-8", "too-deep"])
def test_a_plan_file_that_is_not_json_is_rejected_with_its_path(contents, tmp_path):
    path = tmp_path / "plan.json"
    path.write_bytes(contents)
    with pytest.raises(InputError) as raised:
        read_plan(path)
    assert raised.value.problems[0].location == str(path)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (
            {"layers": {"layer2.0.cnv1": {"family": "lbc"}}},
            r"no such layer, or never calls it\. Did you mean layer2\.0\.conv1",
        ),
        ({"layers": {"conv1": {"family": "lcn"}}}, r"layers\.conv1\.family: 'lcn' is not a family"),
        ({"layers": {"conv1": {"family": "lbc", "anchor": 3}}}, "Did you mean anchors"),
        ({"format": 2}, "reads plans of format 1, got 2"),
        ({"precision": "int4"}, "precision: must be 'fp32' or 'int8', got 'int4'"),
    ],
)
def test_an_invalid_plan_is_rejected(model, plan, message):
    with pytest.raises(InputError, match=message):
        spaces.apply(model, plan, torch.randn(2, 3, 16, 16))
