"""Times ResNet-18's training step with the sparse kernels against the dense step, on one thread, in interleaved rounds.

    python -m benchmarks.sparse_training [--size 64] [--batch 64] [--rounds 5]

A step is the forward pass, the backward pass and AdamW. All convolutions but the stem have random zeros.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torchvision
import typer
from torch import Tensor, nn

from layers.convolutions import SparseConv2d, build_like
from layers.fitting.block_masks import compute_block_norms, compute_density_mask, expand_blocks
from layers.fitting.mixed_precision import run_mixed_precision
from layers.modules.memory_format import set_memory_format
from layers.sparse_training.allocator import retain_freed_memory
from layers.sparse_training.context import SparseTraining

DENSITIES = (0.3, 0.15, 0.05)
BLOCK_SIZES = (4, 1)
_WARMUP_STEPS = 2


@torch.no_grad()
def build_model(density: float, block_size: int) -> nn.Module:
    model: nn.Module = torchvision.models.resnet18(num_classes=10)
    for name, conv in list(model.named_modules()):
        if isinstance(conv, nn.Conv2d) and name != "conv1" and density < 1:
            layer = build_like(conv, SparseConv2d, conv.in_channels, conv.out_channels)
            mask = compute_density_mask(compute_block_norms(layer.weight, block_size), density)
            layer.weight.mul_(expand_blocks(mask, block_size, layer.weight))
            model.set_submodule(name, layer)
    set_memory_format(model, torch.channels_last)
    return model


def create_step_timer(model: nn.Module, images: Tensor) -> Callable[[], float]:
    """Return a function that runs one step, and returns its CPU seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    labels = torch.arange(len(images)) % 10

    def time_step() -> float:
        start_time = time.thread_time()
        nn.functional.cross_entropy(run_mixed_precision(model, images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.thread_time() - start_time

    for _ in range(_WARMUP_STEPS):
        time_step()
    return time_step


def main(size: int = 64, batch: int = 64, rounds: int = 5) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images = torch.randn(batch, 3, size, size).to(memory_format=torch.channels_last)
    time_dense_step = create_step_timer(build_model(1, 1), images)
    default_seconds = statistics.median(time_dense_step() for _ in range(rounds))
    timers = {}
    with retain_freed_memory(), ExitStack() as contexts:
        for block_size in BLOCK_SIZES:
            for density in DENSITIES:
                model = build_model(density, block_size)
                contexts.enter_context(SparseTraining(model.modules()))
                timers[f"blocks of {block_size}, {density:.0%} density"] = create_step_timer(model, images)
        samples = [(time_dense_step(), {name: timer() for name, timer in timers.items()}) for _ in range(rounds)]
    dense_seconds = statistics.median(dense for dense, _ in samples)
    print(f"dense: {batch / dense_seconds:.0f} images a second, {batch / default_seconds:.0f} with default malloc")
    for name in timers:
        print(f"{name}: {statistics.median(dense / sparse[name] for dense, sparse in samples):.2f}x")


if __name__ == "__main__":
    typer.run(main)
