"""Fits a dictionary D and sparse lookups P to a dense layer W.

With X the layer's input patches and Y its targets, P minimises |Y - PDX|^2 + damping |W - PD|^2.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.fitting.block_masks import compute_block_norms, compute_density_mask, compute_top_s_mask, expand_blocks
from layers.fitting.calibration import CalibrationData
from layers.fitting.linalg import multiply_matrices, prepare_operand, solve_conjugate_gradient
from layers.fitting.patch_moments import compute_patch_moments

_DAMPING = 0.01
_UNDERSAMPLING_DAMPING = 0.1  # times the ratio of a filter's unknowns to the patches
_ROUNDING_DAMPING = 1e-4  # of the squared mean, whose subtraction from the second moments loses digits
_ADMM_RHO = 0.6  # at half of this the mask oscillates, and at twice this it converges slowly
_PRUNING_FRACTION = 0.5  # of the ADMM steps, over which the density falls


class LookupProblem:
    """The part of a fit that depends on the dictionary's size but not on the sparsity.

    The unknowns are ordered [tap, row], and scaled so that the dictionary's responses have unit variance.
    """

    def __init__(self, calibration: CalibrationData, row_count: int) -> None:
        weight = calibration.conv.weight.flatten(2).mT  # [filter, tap, channel]
        inputs = calibration.inputs
        channel_count = weight.shape[2]
        self._effort = calibration.effort
        self._importance = calibration.importance[:, None, None]
        pixels = calibration.sample_pixels(inputs)
        mean = pixels.mean(0)
        pixels -= mean
        variance = pixels.square().mean()
        min_damping = _DAMPING * variance + _ROUNDING_DAMPING * mean.square().mean() + 1e-12
        self.dictionary = metric = torch.eye(channel_count, device=weight.device)
        self._dense_lookups = projected_weight = weight
        if row_count != channel_count:
            covariance = pixels.T @ pixels / len(pixels) + min_damping * metric
            self.dictionary = _compute_dictionary(weight * self._importance, covariance)[:row_count]
            inputs = F.conv2d(inputs, self.dictionary[:, :, None, None])
            metric = self.dictionary @ self.dictionary.T
            projected_weight = weight @ self.dictionary.T
            self._dense_lookups = projected_weight @ torch.linalg.inv(metric.double()).float()

        moments = compute_patch_moments(calibration.conv, inputs, calibration.targets)
        self._taps = moments.taps
        self._patch_mean = moments.patch_mean
        self._target_mean = moments.target_mean
        gram = moments.covariance
        # Damping keeps PD near W in the directions that the patches do not determine.
        damping = min_damping + _UNDERSAMPLING_DAMPING * variance * len(gram) / moments.patch_count
        gram.view(2 * (len(self._taps), row_count)).diagonal(0, 0, 2).add_(damping * metric[:, :, None])
        cross = moments.cross_covariance + damping * projected_weight[:, self._taps].flatten(1)

        self._inverse_std = gram.diagonal().rsqrt()
        gram.mul_(self._inverse_std).mul_(self._inverse_std[:, None])
        self._cross = cross * self._inverse_std
        gram.diagonal().fill_(1 + _ADMM_RHO)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        gram.diagonal().fill_(1)
        self._ridge_solution = self._cross @ inverse
        self._scaled_inverse = prepare_operand(inverse.mul_(_ADMM_RHO))
        self._gram = prepare_operand(gram)

    def solve(self, sparsity: float, block_size: int, is_top_s: bool = False) -> tuple[Tensor, Tensor]:
        """Return P [filter, row, tap], with that fraction of zeros in blocks of rows, and the bias.

        With `is_top_s`, every filter has the same number of lookups at each tap.
        """
        lookups = torch.zeros_like(self._dense_lookups)
        tap_count = lookups.shape[1]
        density = padding_density = 1 - sparsity
        padding_taps = [tap for tap in range(tap_count) if tap not in self._taps]
        if padding_taps and not is_top_s:
            # Taps that read only padding get the lookups that the others have no room for.
            padding_density = (density * tap_count - len(self._taps)) / len(padding_taps)
            density = min(1, density * tap_count / len(self._taps))
        if padding_taps and padding_density > 0:
            dense = self._dense_lookups[:, padding_taps]
            lookups[:, padding_taps] = dense * self._compute_mask(dense, padding_density, block_size, is_top_s)
        solution = self._solve_sparse(density, block_size, is_top_s) * self._inverse_std
        lookups[:, self._taps] = solution.view(len(lookups), len(self._taps), -1)
        return lookups.mT.contiguous(), self._target_mean - solution @ self._patch_mean

    def _solve_sparse(self, final_density: float, block_size: int, is_top_s: bool) -> Tensor:
        """Choose the non-zeros by ADMM, and refine their values by conjugate gradients."""
        step_count = self._effort.admm_steps
        sparse = self._ridge_solution
        dual = torch.zeros_like(sparse)
        for step in range(1, step_count + 1):
            # The density falls gradually, so that the remaining lookups can compensate for the pruned ones.
            density = final_density ** min(1, step / (_PRUNING_FRACTION * step_count))
            unprojected = multiply_matrices(sparse - dual, self._scaled_inverse).add_(self._ridge_solution).add_(dual)
            mask = self._compute_mask(unprojected, density, block_size, is_top_s)
            sparse = unprojected * mask
            dual = unprojected.sub_(sparse)

        def matvec(direction: Tensor) -> Tensor:
            return multiply_matrices(direction, self._gram) * mask

        residual = (self._cross - multiply_matrices(sparse, self._gram)) * mask
        return sparse + solve_conjugate_gradient(matvec, residual, self._effort.refinement_steps)

    def _compute_mask(self, weight: Tensor, density: float, block_size: int, is_top_s: bool) -> Tensor:
        by_tap = weight.reshape(-1, len(self.dictionary))  # [filter and tap, row]
        if is_top_s:
            return compute_top_s_mask(by_tap, round(density * by_tap.shape[1]), block_size).reshape(weight.shape)
        scores = compute_block_norms(by_tap, block_size).unflatten(0, (len(weight), -1)) * self._importance
        return expand_blocks(compute_density_mask(scores.flatten(0, 1), density), block_size, by_tap).reshape(
            weight.shape
        )


def _compute_dictionary(weight: Tensor, covariance: Tensor) -> Tensor:
    """Return dictionary rows in order of decreasing importance. Their responses are uncorrelated, of unit variance."""
    root = torch.linalg.cholesky(covariance.double())
    vectors = weight.flatten(0, 1)
    directions = torch.linalg.eigh(root.T @ (vectors.T @ vectors).double() @ root).eigenvectors.flip(1)
    return torch.linalg.solve_triangular(root, directions.T, upper=False, left=False).float().contiguous()
