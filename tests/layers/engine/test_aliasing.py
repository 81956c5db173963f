"""Concatenations and splits share buffers where their channels fill whole words."""

import pytest
import torch
import torchvision
from torch import nn

from benchmarks.dense_prediction import Detector, UNet
from layers.engine.model import Model
from layers.lowering.simulation import simulate
from tests.networks import assert_engine_agrees, randomize_norms
from tests.random_blocks import Branches

pytestmark = pytest.mark.parametrize("precision", ["fp32", "int8"])


def count_copies(compiled):
    return sum(step.kernel == "copy" for step in compiled._program.steps)


@pytest.mark.parametrize(
    "build_model",
    [lambda: torchvision.models.DenseNet(8, (3, 2), 16), lambda: UNet(width=4), lambda: Detector(width=8)],
    ids=["densenet", "unet", "detector"],
)
def test_common_concatenations_copy_nothing_and_need_no_subgraph(build_model, precision):
    simulation = simulate(build_model().eval(), torch.randn(2, 3, 32, 32), precision, max_error=None)
    assert not simulation.lowered.subgraph_modules
    assert count_copies(Model(simulation.build_graph())) == 0


@pytest.mark.parametrize(
    ("combine", "copy_count"),
    [
        (lambda a, b: torch.cat([a[:, 4:], b], 1), 0),
        (lambda a, b: torch.cat([a[:, :4], b], 1), 1),  # the rest of `a` is where `b` would go
        (lambda a, b: torch.cat([a, b], 1) + torch.cat([b, a], 1), 1),
        (lambda a, b: torch.cat([a, a], 1), 1),
        (lambda a, b: torch.cat([a[:, 1:], b], 1), 1),
        (lambda a, b: nn.functional.channel_shuffle(torch.cat([a, b], 1), 2)[:, 3:], 1),
        (lambda a, b: torch.cat([a + b, a], 1) + torch.cat([a + b, b], 1).relu(), 0),
    ],
)
def test_overlapping_selections_match_torch(combine, copy_count, precision):
    torch.manual_seed(0)
    images = torch.randn(4, 3, 7, 6)
    branches = Branches(combine, nn.Conv2d(3, 8, 1), nn.Conv2d(3, 8, 3, padding=1))
    model = randomize_norms(nn.Sequential(branches, nn.Conv2d(branches(images).shape[1], 5, 3, padding=1)))
    assert count_copies(assert_engine_agrees(model, images, precision, threads=2)) == copy_count
