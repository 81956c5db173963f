"""Measures what one block of non-zero weights costs on the target, in each layer whose sparsity is learned."""

import statistics
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from layers.families import BLOCK_SIZES
from layers.fitting.block_masks import compute_block_norms, expand_blocks
from layers.ir.graph import Graph
from layers.lowering.simulation import simulate
from spaces.analysis.complexity import sum_by_layer
from spaces.definition.plan import Plan
from spaces.transforms.replacement import build_student, find_family_layers
from spaces.transforms.resizing import resize_images

# Both are low enough for the engine to choose its sparse kernel, whose time is linear in the blocks.
_DENSITIES = (0.25, 0.04)
_MIN_SLOPE_FRACTION = 0.3  # of a layer's mean time per block, which bounds the effect of timing noise


class BlockCost(NamedTuple):
    time_per_block: float
    block_count: int  # of the layer without zeros


@torch.no_grad()
def measure_block_costs(
    model: nn.Module, plan: Plan, names: Collection[str], images: Tensor, profile: Callable[[Graph], dict[str, float]]
) -> dict[str, BlockCost]:
    """Return the time that removing one block saves in each named layer, in the unit of `profile`.

    The weights are random, since the time depends only on the shapes and on the number of blocks.
    """
    student = build_student(model, plan, tuple(images.shape[1:]))
    layers = find_family_layers(student)
    block_size = BLOCK_SIZES[plan.precision]
    weights = {name: layer.weight for name in names if (layer := layers[name].get_sparse_layer())}
    generator = torch.Generator().manual_seed(0)
    draws = {
        name: torch.rand(compute_block_norms(weight, block_size).shape, generator=generator).to(weight.device)
        for name, weight in weights.items()
    }
    times = []
    for density in _DENSITIES:
        for name, weight in weights.items():
            weight.mul_(expand_blocks(draws[name] < density, block_size, weight))
        graph = simulate(student, resize_images(images, plan.resolution), plan.precision, max_error=None).build_graph()
        times.append(sum_by_layer(profile(graph), names))
    dense_density, sparse_density = _DENSITIES
    costs = {}
    for name in weights:
        slope = (times[0][name] - times[1][name]) / (dense_density - sparse_density)
        costs[name] = max(slope, _MIN_SLOPE_FRACTION * times[0][name] / dense_density) / draws[name].numel()
    # A layer that runs outside the engine has no time of its own, and gains nothing from zeros.
    min_cost = 1e-6 * statistics.fmean(costs.values()) + 1e-30
    return {name: BlockCost(max(cost, min_cost), draws[name].numel()) for name, cost in costs.items()}
