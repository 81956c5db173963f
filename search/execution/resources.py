"""Divides the available CPUs and GPUs among trials. Does not import Ray."""

import math
from dataclasses import dataclass, replace

import torch

from layers.errors import InputError
from search.config.study import BudgetSection
from search.execution.trial_memory import TrialMemory, count_memory_slots
from search.system.gpus import find_usable_gpus
from search.system.processes import count_cores

_DEFAULT_WORKER_COUNT = 4  # for each node or GPU; each worker keeps its own copy of the calibration data


@dataclass(frozen=True)
class NodeResources:
    cpus: int
    gpus: int
    memory_slots: int | None = None  # the number of workers that its memory holds, if known


@dataclass(frozen=True)
class ResourceAllocation:
    worker_count: int
    cpus: int  # for each trial
    gpus: float  # for each trial
    capacity: int  # the number of such trials that fit on the nodes
    stall_timeout: float = BudgetSection().stall_timeout  # seconds


def get_local_resources(use_gpus: bool = True) -> NodeResources:
    return NodeResources(count_cores(), len(find_usable_gpus()) if use_gpus else 0)


def count_local_slots(budget: BudgetSection, memory: TrialMemory) -> int:
    """Return how many workers this host's memory holds, with the GPUs that `budget` allows."""
    return count_memory_slots(memory, () if budget.gpus == 0 else find_usable_gpus()[: budget.gpus])


def select_device(budget: BudgetSection) -> torch.device:
    if budget.gpus != 0 and find_usable_gpus():
        return torch.device("cuda", find_usable_gpus()[0])
    return torch.device("cpu")


def allocate_resources(budget: BudgetSection, nodes: list[NodeResources], host_name: str) -> ResourceAllocation:
    """Return the number of workers and the size of a trial. `host_name` names `nodes` in error messages."""
    gpus = _resolve_count("gpus", budget.gpus, sum(node.gpus for node in nodes), f"usable GPUs that {host_name} has")
    usable_nodes = [node for node in nodes if node.cpus and (node.gpus or not gpus)]
    available_cpus = sum(node.cpus for node in usable_nodes)
    cpus = _resolve_count("cpus", budget.cpus, available_cpus, f"CPUs that {host_name} has for trials")
    if not cpus:
        raise InputError(f"{host_name} has no CPUs for trials.", key="budget")
    requested_count = budget.workers or min(_get_default_worker_count(usable_nodes, gpus), cpus)
    worker_count = _resolve_count("workers", requested_count, cpus, "CPUs, since each worker needs one")
    # Ray counts resources in units of 1e-4. Rounding down keeps the sum of a GPU's fractions within 1.
    trial_gpus = math.floor(1e4 / math.ceil(worker_count / gpus)) / 1e4 if gpus else 0
    trial_cpus = cpus // worker_count
    while trial_cpus > 1 and _count_trial_slots(usable_nodes, trial_cpus, trial_gpus) < worker_count:
        trial_cpus -= 1
    capacity = _count_trial_slots(usable_nodes, trial_cpus, trial_gpus)
    return ResourceAllocation(min(worker_count, capacity), trial_cpus, trial_gpus, capacity, budget.stall_timeout)


def grow_allocation(
    allocation: ResourceAllocation, budget: BudgetSection, nodes: list[NodeResources]
) -> ResourceAllocation:
    """Return `allocation` with the workers that now fit on `nodes` within `budget`. A trial keeps its size."""
    capacity = _count_trial_slots(nodes, allocation.cpus, allocation.gpus)
    if capacity <= allocation.capacity:
        return allocation
    gpus = sum(node.gpus for node in nodes) if allocation.gpus else 0
    limits = [capacity, budget.workers or _get_default_worker_count(nodes, gpus)]
    if budget.cpus:
        limits.append(budget.cpus // allocation.cpus)
    if budget.gpus:
        limits.append(budget.gpus * int(1 / allocation.gpus))
    return replace(allocation, worker_count=max(allocation.worker_count, min(limits)), capacity=capacity)


def _get_default_worker_count(nodes: list[NodeResources], gpus: int) -> int:
    """Return a few workers for each node, or for each of the `gpus` in use, as far as memory holds them."""
    counts = []
    for node in nodes:
        count = _DEFAULT_WORKER_COUNT * node.gpus if gpus else min(_DEFAULT_WORKER_COUNT, node.cpus)
        counts.append(min(count, node.memory_slots or count))
    return min(sum(counts), _DEFAULT_WORKER_COUNT * gpus) if gpus else sum(counts)


def _count_trial_slots(nodes: list[NodeResources], trial_cpus: int, trial_gpus: float) -> int:
    if trial_gpus:
        return sum(min(node.cpus // trial_cpus, node.gpus * int(1 / trial_gpus)) for node in nodes)
    return sum(node.cpus // trial_cpus for node in nodes)


def _resolve_count(key: str, requested: int | None, available: int, description: str) -> int:
    """Return `requested`, which defaults to `available` and must not exceed it."""
    if requested is None:
        return available
    if requested > available:
        raise InputError(f"must be at most the {available} {description}, got {requested}.", key=f"budget.{key}")
    return requested
