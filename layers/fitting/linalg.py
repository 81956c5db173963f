"""Linear algebra for fits, in reduced precision where the CPU supports it."""

from collections.abc import Callable

import torch
from torch import Tensor

from layers.cpu_features import FEATURES

# Without the instructions, bfloat16 is emulated and slower than float32.
HAS_BFLOAT16 = "avx512bf16" in FEATURES
LARGE_MATRIX_SIZE = 512 * 512


def prepare_operand(matrix: Tensor) -> Tensor:
    """Convert a large matrix that `multiply_matrices` will use many times to the fastest dtype."""
    if HAS_BFLOAT16 and matrix.is_cpu and matrix.numel() > LARGE_MATRIX_SIZE:
        return matrix.bfloat16()
    return matrix


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return the product as float32, computed in the dtype of `right`."""
    return (left.to(right.dtype) @ right).float()


def solve_conjugate_gradient(matvec: Callable[[Tensor], Tensor], residual: Tensor, step_count: int) -> Tensor:
    """Approximate the x with `matvec(x) = residual`, for all rows at once."""
    solution = torch.zeros_like(residual)
    direction = residual
    for _ in range(step_count):
        product = matvec(direction)
        squared_norm = residual.square().sum(1, keepdim=True)
        curvature = (direction * product).sum(1, keepdim=True)
        step_size = torch.where(curvature > 0, squared_norm / curvature, 0)
        solution = solution + step_size * direction
        residual = residual - step_size * product
        direction = residual + residual.square().sum(1, keepdim=True) / (squared_norm + 1e-30) * direction
    return solution


def solve_ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights [target, feature] and the biases of a ridge regression with a small penalty."""
    feature_mean = features.mean(0)
    target_mean = targets.mean(0)
    centered = features - feature_mean
    gram = (centered.T @ centered).double()
    gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-12)
    weights = torch.linalg.solve(gram, (centered.T @ (targets - target_mean)).double()).T.float()
    return weights, target_mean - weights @ feature_mean


def approximate_ridge(features: Tensor, targets: Tensor) -> Tensor:
    """Return the weights [target, feature] under a strong penalty, without forming the features' Gram matrix."""
    centered = features - features.mean(0)
    penalty = 0.1 * float(torch.linalg.norm(centered)) ** 2 / centered.shape[1] + 1e-12
    residual = (targets - targets.mean(0)).T @ centered

    def matvec(weights: Tensor) -> Tensor:
        return weights @ centered.T @ centered + penalty * weights

    return solve_conjugate_gradient(matvec, residual, step_count=12)
