"""LBC: how well anchors approximate a dense layer, and how much the network overfits on little data."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

import spaces
from benchmarks.papers import lcnn
from benchmarks.papers.experiment import Experiment, Result, read_values, repeat_over_seeds
from benchmarks.papers.markdown import format_mean, format_table
from benchmarks.papers.workspace import Workspace
from layers.modules.state import eval_mode, forward_hooks
from spaces.definition.plan import read_plan
from spaces.transforms.fitting import LayerFitter

LAYER_NAME = "layer2.0.conv2"
ANCHOR_COUNTS = (64, 128, 512)
SPARSITIES = (0.1, 0.5, 0.9, 0.99)
IMAGES_PER_CLASS = 50
TRAIN_IMAGES = 40_000


def measure_approximation(workspace: Workspace) -> Result:
    """Return the squared error on test images, in percent of the dense output's variance, for three anchor seeds."""
    model = workspace.load_model("teacher-0-10", lcnn.build_resnet())
    captured: list[Tensor] = []

    def capture(_module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        captured.extend([inputs[0], output])

    with eval_mode(model), forward_hooks([model.get_submodule(LAYER_NAME)], capture):
        model(workspace.open_split("test").read_images(slice(256)))
    layer_input, dense_output = captured
    dense_variance = dense_output.var((0, 2, 3)).mean()
    fitter = LayerFitter(model, workspace.read_train_images(256))
    errors = {}
    for anchor_count in ANCHOR_COUNTS:
        for sparsity in SPARSITIES:
            plan = read_plan({"layers": {LAYER_NAME: {"family": "lbc", "anchors": anchor_count, "sparsity": sparsity}}})
            with torch.no_grad():
                outputs = [fitter.fit_layers(plan, seed).get_submodule(LAYER_NAME)(layer_input) for seed in range(3)]
            fractions = [(output - dense_output).square().mean() / dense_variance for output in outputs]
            errors[f"{anchor_count} {sparsity}"] = [100 * float(fraction) for fraction in fractions]
    return {"errors": errors}


def measure_overfitting(workspace: Workspace, learned: bool, seed: int) -> Result:
    model = spaces.network("cifar/lbcnn", depth=3, width=16, anchors=32, sparsity=0.5, hidden=128, learned=learned)
    small_split = workspace.open_split("train", range(10), IMAGES_PER_CLASS, seed)
    workspace.train_model(model, TRAIN_IMAGES, seed, small_split, augment=False)
    convolutions = [module for module in model.get_submodule("blocks").modules() if isinstance(module, nn.Conv2d)]
    correlations = [_compute_filter_correlation(conv) for conv in convolutions[::2]]  # skips each block's 1x1 layer
    train_accuracy = workspace.measure_accuracy(model, small_split)
    test_accuracy = workspace.measure_accuracy(model)
    return {
        "train": train_accuracy,
        "test": test_accuracy,
        "gap": train_accuracy - test_accuracy,
        "correlation": 100 * float(np.mean(correlations)),
    }


def _compute_filter_correlation(conv: nn.Conv2d) -> float:
    """Return the mean absolute correlation over all pairs of filters."""
    filters = conv.weight.detach().flatten(1)
    return float(np.abs(np.corrcoef(filters))[np.triu_indices(len(filters), 1)].mean())


APPROXIMATION = Experiment("approximation", measure_approximation)
OVERFITTING = {
    "learned filters": repeat_over_seeds("overfitting", measure_overfitting, 3, learned=True),
    "anchors": repeat_over_seeds("overfitting", measure_overfitting, 3, learned=False),
}
FIRST_STAGE = list(chain(*OVERFITTING.values()))
SECOND_STAGE = [APPROXIMATION]


def format_tables(workspace: Workspace) -> list[str]:
    errors = APPROXIMATION.read_result(workspace)["errors"]
    approximation_rows = []
    for anchor_count in ANCHOR_COUNTS:
        cells = [format_mean(errors[f"{anchor_count} {sparsity}"]) for sparsity in SPARSITIES]
        approximation_rows.append([anchor_count, *cells])
    overfitting_rows = []
    for name, experiments in OVERFITTING.items():
        cells = [
            format_mean(read_values(workspace, experiments, key)) for key in ("train", "test", "gap", "correlation")
        ]
        overfitting_rows.append([name, *cells])
    sparsity_headers = [f"{sparsity:.0%} zeros" for sparsity in SPARSITIES]
    return [
        format_table("LBC approximation", ["Anchors", *sparsity_headers], approximation_rows),
        format_table("LBC overfitting", ["Network", "Training", "Test", "Gap", "Correlation %"], overfitting_rows),
    ]
