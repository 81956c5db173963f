"""Compiles and runs the inference and training kernels for each narrower instruction set, in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from layers.cpu_features import FEATURES
from layers.engine import target

# The LLVM CPU name and features of each kernel target.
TARGETS = {
    "avx512": ("skylake-avx512", {"avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"}),
    "avx2-vnni": ("haswell", {"avx2", "fma", "avxvnni"}),
    "avx2": ("haswell", {"avx2", "fma"}),
    "portable": ("generic", set()),
}
# Code for instructions that this CPU lacks could be compiled, but not run.
RUNNABLE_TARGETS = [name for name, (_, features) in TARGETS.items() if features <= FEATURES and name != target.NAME]

SCRIPT = """
import torch
from torch import nn

from layers.engine import target
from layers.engine.compiler.cost_model import ConvAlgorithm
from tests.layers.engine import test_convolution
from tests.networks import VARIANTS, assert_engine_agrees, build_fitted_student, randomize_norms

torch.manual_seed(0)
images = torch.randn(4, 3, 45, 38)
body = []
for _ in range(4):
    body += [nn.Conv2d(66, 66, 3, padding=1), nn.BatchNorm2d(66), nn.ReLU()]
head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(66, 5)
model = randomize_norms(nn.Sequential(nn.Conv2d(3, 66, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *body, *head))
variant_names = "lcnn", "lbc-sigmoid", "lccl-shared", "lccl-pointwise"
layer_configs = {str(3 + 3 * index): VARIANTS[name] for index, name in enumerate(variant_names)}
for precision in ("fp32", "int8"):
    with test_convolution.force_algorithm(ConvAlgorithm.VALUE, lambda node: node.name == "12.conv"):
        assert_engine_agrees(build_fitted_student(model, layer_configs, images, precision), images, precision, 2)
upsampling = nn.Upsample(scale_factor=2, mode="bilinear")
model = nn.Sequential(nn.Conv2d(3, 3, 3, groups=3), nn.SiLU(), upsampling, nn.Conv2d(3, 3, 3, groups=3), nn.SiLU())
assert_engine_agrees(model, images, "int8")
for algorithm in test_convolution.UNGATED_ALGORITHMS:
    for sign in (1, -1):
        test_convolution.test_int8_sums_of_extreme_values_do_not_saturate(algorithm, sign)
print(target.NAME)
"""
# One for each narrower vector width.
TRAINING_TARGETS = ("avx2", "portable")
TRAINING_SCRIPT = """
from layers.convolutions import SparseConv2d
from tests.layers.sparse_training.test_context import assert_matches_dense, prune_randomly

torch.manual_seed(0)
for block_size in (1, 4):
    assert_matches_dense(prune_randomly(SparseConv2d(22, 19, 3, 2, 1), 0.2, block_size), torch.randn(37, 22, 9, 8))
"""


@pytest.mark.parametrize("target_name", RUNNABLE_TARGETS)
def test_every_family_and_the_sparse_gradients_match_torch_on_a_narrower_instruction_set(target_name):
    cpu_name, features = TARGETS[target_name]
    feature_list = ",".join(f"+{feature}" for feature in sorted(features))
    script = SCRIPT + TRAINING_SCRIPT if target_name in TRAINING_TARGETS else SCRIPT
    process = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": feature_list},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout.strip()) == (0, target_name), process.stderr
