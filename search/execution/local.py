"""Trains and measures on this host, with a Ray instance that is started and stopped here."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory, gettempdir
from typing import Any
from unittest.mock import patch

import ray
import torch

from layers.errors import InputError
from search.benchmarking.target import LocalTarget, MeasurementTarget
from search.config.model_factory import build_model
from search.config.study import StudyConfig
from search.data.splits import open_split
from search.execution import ray_compat, ray_tune
from search.execution.executor import TrialDriver, check_target_threads
from search.execution.file_sync import RunPaths
from search.execution.resources import ResourceAllocation, allocate_resources, count_local_slots, get_local_resources
from search.execution.trial_memory import estimate_trial_memory
from search.system.gpus import find_usable_gpus
from search.system.processes import count_cores, suspend_workers
from search.training.trial import run_trial
from spaces.transforms.serialization import load_student

logger = logging.getLogger(__name__)

_AUTH_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process; without it Ray writes one to the home directory
# A socket's path has at most 103 bytes on macOS. Our subdirectory takes 11 of them, and Ray's session and socket 64.
_MAX_SOCKET_ROOT_LENGTH = 28
_OBJECT_STORE_BYTES = 100 * 2**20


class LocalExecutor:
    def __init__(self, config: StudyConfig) -> None:
        self._config = config
        self._resources = get_local_resources(use_gpus=config.budget.gpus != 0)
        self._gpu_count = self._resources.gpus if config.budget.gpus is None else config.budget.gpus
        # These fail now, and not after the preparation.
        allocate_resources(config.budget, [self._resources], "this machine")
        find_socket_root()
        check_target_threads(config, count_cores(), "this machine")

    def create_target(self, paths: RunPaths) -> MeasurementTarget:
        return LocalTarget(paths.directory, paths.project, suspend_workers)

    def run_trials(self, paths: RunPaths, driver: TrialDriver) -> None:
        allocation = self._allocate_workers(paths)
        with (
            patch.dict(os.environ, _get_gpu_environment() if self._gpu_count else {}),
            start_local_ray(num_cpus=allocation.worker_count * allocation.cpus, num_gpus=self._gpu_count),
        ):
            ray_tune.run_trials(partial(run_trial, paths.directory, paths.project, paths.fits), driver, allocation)

    def _allocate_workers(self, paths: RunPaths) -> ResourceAllocation:
        """Return the allocation for the memory that is free now. A stated budget.workers is not limited by it."""
        budget = self._config.budget
        resources = self._resources
        if budget.workers is None:
            train = open_split(paths.directory.data, "train")
            original = load_student(paths.directory.original, build_model(self._config, paths.project))
            memory = estimate_trial_memory(original, train.inputs.shape, self._config.train.batch, train.size_bytes)
            resources = replace(resources, memory_slots=count_local_slots(budget, memory))
            logger.info("Memory holds %s workers with %d bytes of tensors", resources.memory_slots, memory.tensor_bytes)
        allocation = allocate_resources(budget, [resources], "this machine")
        # Ray gets only the CPUs of these workers, so no further trial fits.
        return replace(allocation, capacity=allocation.worker_count)


def _get_gpu_environment() -> dict[str, str]:
    """Return the environment in which Ray assigns only the GPUs that passed the probe."""
    all_gpus = ",".join(map(str, range(torch.cuda.device_count())))
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible_gpus[index] for index in find_usable_gpus())}


def find_socket_root() -> str:
    """Return a temporary directory whose path is short and plain enough for Ray's sockets and command lines."""
    for directory in (gettempdir(), "/tmp", "/var/tmp", os.environ.get("XDG_RUNTIME_DIR", ""), "/dev/shm"):
        is_plain = re.fullmatch(rf"/[\w./-]{{0,{_MAX_SOCKET_ROOT_LENGTH - 1}}}", directory, re.ASCII)
        if is_plain and os.access(directory, os.W_OK | os.X_OK):
            return directory
    if os.name != "posix":  # Ray uses TCP there
        return gettempdir()
    raise InputError(
        f"Ray's sockets need a writable directory with a path of at most {_MAX_SOCKET_ROOT_LENGTH} "
        f"characters, got {gettempdir()}, and /tmp is not writable. Set TMPDIR to a shorter path.",
        location="TMPDIR",
    )


@contextmanager
def connect_ray(empty_directory: str, **options: Any) -> Iterator[None]:
    """Call `ray.init` with `options`, and shut Ray down after the block."""
    if ray.is_initialized() or not ray_compat.is_loopback_only():
        raise InputError("A search initializes Ray itself. Import search before ray, and do not call ray.init.")
    with ray_compat.disable_error_printing():
        try:
            # Workers import from the directory that Ray is started in, where a user's layers.py would shadow ours.
            with chdir(empty_directory), ray_compat.preserve_sigterm_handler():
                ray.init(log_to_driver=False, logging_level=logging.CRITICAL, **options)
            yield
        finally:
            ray.shutdown()


@contextmanager
def start_local_ray(**resources: int) -> Iterator[str]:
    """Run Ray on this host for the block, and yield its temporary directory."""
    with (
        TemporaryDirectory(prefix="cs", dir=find_socket_root(), ignore_cleanup_errors=True) as temporary_directory,
        patch.dict(os.environ, RAY_AUTH_TOKEN=_AUTH_TOKEN),
        ray_compat.disable_dashboard(),
        ray_compat.disable_monitors(),
        connect_ray(
            temporary_directory,
            address="local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            **ray_compat.get_temp_directory_options(temporary_directory),
            **resources,
        ),
    ):
        yield temporary_directory
