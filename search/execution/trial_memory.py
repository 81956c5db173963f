"""Estimates a worker's peak memory, and how many workers fit on this host."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from layers.modules.outputs import list_outputs
from layers.modules.state import create_probe, eval_mode, forward_hooks
from search.system.gpus import get_free_gpu_bytes
from search.system.memory import get_available_host_bytes
from search.training.context import CALIBRATION_IMAGES, count_fit_images
from search.training.dataloader import get_resident_limit_bytes

_FLOAT_BYTES = 4
_PROCESS_BYTES = 800 * 2**20  # Python with torch, Ray and the compiled kernels
_CUDA_HOST_BYTES = 1536 * 2**20  # the CUDA libraries' share of a process
_CUDA_CONTEXT_BYTES = 1024 * 2**20  # on the GPU, with the libraries' workspaces
_PARAMETER_COPIES = 12  # the original, the student, gradients, moments, masks and a checkpoint
_ACTIVATION_COPIES = 2  # a family's extra layers, simulated rounding and the teacher's pass
_COVARIANCE_COPIES = 8  # a fit factors and inverts its covariance, and keeps the results for later plans


@dataclass(frozen=True)
class TrialMemory:
    tensor_bytes: int  # on the device that trains
    split_bytes: int = 0  # of the training images, which a GPU may hold


def estimate_trial_memory(
    model: nn.Module, shape: tuple[int, ...], batch_size: int, split_bytes: int = 0
) -> TrialMemory:
    """Return the peak of a trial that fits and trains a variant of `model`, on inputs of that shape."""
    weights = list(model.parameters())
    longest_filter = max((math.prod(weight.shape[1:]) for weight in weights if weight.ndim == 4), default=0)
    value_count = (
        _PARAMETER_COPIES * sum(weight.numel() for weight in weights)
        + _ACTIVATION_COPIES * max(batch_size, CALIBRATION_IMAGES) * _count_activations(model, shape)
        + _COVARIANCE_COPIES * longest_filter**2
        + count_fit_images(shape) * math.prod(shape)
    )
    return TrialMemory(_FLOAT_BYTES * value_count, split_bytes)


def count_memory_slots(memory: TrialMemory, gpu_indices: tuple[int, ...]) -> int:
    """Return how many workers fit in the memory that is free now, and at least 1. Without GPUs, they use the CPU.

    The tensors of one more trial are set aside for the search's own process, which fits the tables meanwhile.
    """
    host_bytes = get_available_host_bytes()
    if not gpu_indices:
        return max(1, (host_bytes - memory.tensor_bytes) // (_PROCESS_BYTES + memory.tensor_bytes))
    # Ray spreads the workers evenly, so the fullest GPU limits all.
    slots_per_gpu = min(_count_gpu_slots(memory, torch.device("cuda", index)) for index in gpu_indices)
    return max(1, min(slots_per_gpu * len(gpu_indices), host_bytes // (_PROCESS_BYTES + _CUDA_HOST_BYTES)))


def _count_gpu_slots(memory: TrialMemory, device: torch.device) -> int:
    resident_bytes = memory.split_bytes if memory.split_bytes <= get_resident_limit_bytes(device) else 0
    trial_bytes = memory.tensor_bytes + resident_bytes
    return (get_free_gpu_bytes(device) - trial_bytes) // (_CUDA_CONTEXT_BYTES + trial_bytes)


def _count_activations(model: nn.Module, shape: tuple[int, ...]) -> int:
    """Return the number of values that the model's leaf modules compute for one image."""
    sizes: list[int] = []

    def record_size(module: nn.Module, inputs: object, output: Tensor) -> None:
        sizes.extend(tensor.numel() for tensor in list_outputs(output))

    probe = create_probe(model, shape)
    leaves = [module for module in model.modules() if not any(True for _ in module.children())]
    with eval_mode(model), forward_hooks(leaves, record_size):
        model(probe)
    return sum(sizes) // len(probe)
