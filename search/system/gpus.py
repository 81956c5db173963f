"""Finds the GPUs that this build of torch can use, and their free memory."""

import logging
import warnings
from functools import cache

import torch

logger = logging.getLogger(__name__)


@cache
def find_usable_gpus() -> tuple[int, ...]:
    """Return the indices of the GPUs on which this torch can run a convolution.

    `device_count` asks NVML, which also counts a card whose driver is too old or for which torch has no kernels.
    """
    with warnings.catch_warnings(action="ignore"):
        return tuple(index for index in range(torch.cuda.device_count()) if _probe_gpu(index))


def get_free_gpu_bytes(device: torch.device) -> int:
    """Return the memory of `device` that no process has reserved."""
    return torch.cuda.mem_get_info(device)[0]


def _probe_gpu(index: int) -> bool:
    try:
        ones = torch.ones(1, 1, 2, 2, device=f"cuda:{index}")
        return torch.nn.functional.conv2d(ones, ones).item() == 4
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        logger.info("Ignoring GPU %d, because a convolution on it failed: %s", index, error)
        return False
