"""Small networks, and the comparisons that many tests make on them."""

import numpy as np
import torch
from torch import nn

import spaces
from layers.convolutions import Anchors, Sparse
from layers.engine.model import Model
from layers.lowering.simulation import simulate
from spaces.transforms.replacement import close_gates

VARIANTS = {
    "lcnn": {"family": "lcnn", "dictionary": "50%", "sparsity": 0.8},
    "lcnn-identity": {"family": "lcnn", "dictionary": "100%", "sparsity": 0.9},
    "lcnn-top-s": {"family": "lcnn", "dictionary": "100%", "sparsity": 0.6, "pruning": "top-s"},
    "lcnn-threshold": {"family": "lcnn", "dictionary": "50%", "sparsity": 0.8, "epsilon": 1e-5, "lambda": 0.3},
    "lbc-sigmoid": {"family": "lbc", "anchors": "200%", "sparsity": 0.9, "activation": "sigmoid", "shared": True},
    "lbc": {"family": "lbc", "anchors": "200%", "sparsity": 0.9},
    "lccl-shared": {"family": "lccl", "gate": "shared", "sparsity": 0.5},
    "lccl-relu": {"family": "lccl", "gate": "shared", "sparsity": 0.5, "activation": "relu"},
    "lccl-pointwise": {"family": "lccl", "gate": "pointwise", "sparsity": 0.9},
}


def randomize_norms(model):
    """Randomize the batch norms. A new one is the identity, which would hide an error in folding it."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d | nn.BatchNorm1d):
            nn.init.uniform_(norm.running_mean, -0.2, 0.2)
            nn.init.uniform_(norm.running_var, 0.3, 1)
            nn.init.uniform_(norm.weight, -0.5, 1.5)
            nn.init.uniform_(norm.bias, -0.2, 0.4)
    return model.eval()


def build_fitted_student(model, layer_configs, images, precision="fp32"):
    """Return the fitted student, with its gates closed as far as training would close them."""
    student = spaces.apply(model, {"precision": precision, "layers": layer_configs}, images)
    close_gates(student, images)
    return student


def count_learned_filter_weights(model):
    """Return the number of trainable convolution weights, which is what the LBC paper counts."""
    count = 0
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and not isinstance(module, Anchors):
            count += int(module.weight.count_nonzero()) if isinstance(module, Sparse) else module.weight.numel()
    return count


def compute_relative_error(result, expected):
    """Return the largest error, as a fraction of the largest output."""
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert result.shape == expected.shape
    return float(np.abs(result - expected).max() / max(np.abs(expected).max(), 1e-12))


def assert_engine_agrees(model, images, precision, threads=1):
    """Compare fp32 with the module, and int8 with PyTorch's simulation of it. Return the compiled model."""
    simulation = simulate(model, images, precision, max_error=None)
    compiled = Model(simulation.build_graph(), threads)
    with torch.no_grad():
        expected = (model if precision == "fp32" else simulation)(images.clone())
    result = compiled(images.numpy())
    if precision == "fp32":
        assert compute_relative_error(result, expected) < 1e-4
    else:
        # A value on the boundary between two bytes may round either way, which moves a few outputs by a step.
        assert compute_relative_error(result, expected) < 0.03
        # A deep network amplifies such steps, so the bound is the simulation's own change on a perturbed input.
        with torch.no_grad():
            perturbed = [simulation(images * (1 + offset)) for offset in (1e-4, -1e-4)]
        noise = max(float((output - expected).abs().mean()) for output in perturbed)
        assert np.abs(result - expected.numpy()).mean() <= max(noise, 2e-3 * float(expected.abs().max()))
    return compiled
