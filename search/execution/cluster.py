"""Runs a search on an existing Ray cluster without a shared file system. All nodes train, and one measures."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import ray
from ray.exceptions import AuthenticationError, RayError

from layers.backends.registry import list_installed_engines
from layers.errors import ExecutionError, InputError
from layers.options import suggest_match
from search.benchmarking.target import MeasurementTarget
from search.config.study import StudyConfig
from search.execution import ray_tune
from search.execution.executor import TrialDriver, check_target_threads
from search.execution.file_sync import TRAINING_FILES, FileServer, RunPaths
from search.execution.local import connect_ray
from search.execution.mirror import MIRROR_CACHE_KIND, SyncContext, get_mirror_key
from search.execution.nodes import get_local_node_id, list_live_nodes, pin_to_node, summarize_remote_error
from search.execution.remote_target import RemoteTarget
from search.execution.resources import NodeResources, ResourceAllocation, allocate_resources, grow_allocation
from search.storage.records import TrialFailed, TrialOutcome, TrialSpec
from search.system.cache import remove_entry
from search.system.processes import count_cores
from search.training.trial import run_trial

_CONNECT_TIMEOUT_SECONDS = 5
_CLEANUP_TIMEOUT_SECONDS = 3


@contextmanager
def join_cluster(address: str, config: StudyConfig, time_on: str | None) -> Iterator["ClusterExecutor"]:
    """Connect to the cluster at `address`. `time_on` names the node that measures, by default this one."""
    if address != "auto":
        _check_address(address)
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise InputError("This machine must be a node of the cluster. `ray start --address HOST:PORT` makes it one.")
    try:
        with TemporaryDirectory(prefix="cs") as empty_directory, connect_ray(empty_directory, address=address):
            executor = ClusterExecutor(config, time_on)
            try:
                yield executor
            finally:
                executor.remove_mirrors()
    except AuthenticationError:
        raise InputError(
            f"The cluster at {address} requires its token, in RAY_AUTH_TOKEN or ~/.ray/auth_token."
        ) from None
    except (ConnectionError, RayError) as error:
        raise ExecutionError(f"The cluster at {address} failed: {summarize_remote_error(error)}") from None


def _check_address(address: str) -> None:
    """Raise InputError unless `address` accepts connections. Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not port.isdigit() or "/" in host:
        raise InputError(f"--address must be auto, or the head node's HOST:PORT, got {address}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"No Ray cluster answers at {address} ({error}).") from None


class ClusterExecutor:
    def __init__(self, config: StudyConfig, time_on: str | None) -> None:
        self._nodes = list_live_nodes()
        self._budget = config.budget
        self._allocation = allocate_resources(config.budget, _list_node_resources(), "the cluster")
        self._search_id = secrets.token_hex(8)
        self._driver_node_id = get_local_node_id()
        self._timing_node_id = self._find_node_id(time_on) if time_on else self._driver_node_id
        self._file_server: Any = None  # the actor lives for as long as this handle
        self._check_installations(config)

    def create_target(self, paths: RunPaths) -> MeasurementTarget:
        return RemoteTarget(self._serve_files(paths), self._timing_node_id, self._nodes[self._timing_node_id].name)

    def run_trials(self, paths: RunPaths, driver: TrialDriver) -> None:
        train = partial(_run_trial_on_node, self._serve_files(paths), version("convsearch"))
        ray_tune.run_trials(train, driver, self._allocation, self._grow_allocation)

    def remove_mirrors(self) -> None:
        # A function of this module would make a new worker import torch, which outlasts the timeout.
        tasks = [
            pin_to_node(node_id, remove_entry).remote(MIRROR_CACHE_KIND, get_mirror_key(self._search_id, node_id))
            for node_id in list_live_nodes()
        ]
        ray.wait(tasks, num_returns=len(tasks), timeout=_CLEANUP_TIMEOUT_SECONDS)

    def _find_node_id(self, name: str) -> str:
        matches = [node_id for node_id, node in self._nodes.items() if name in node.aliases]
        if len(matches) != 1:
            other_names = sorted({alias for node in self._nodes.values() for alias in node.aliases} - {name})
            raise InputError(
                f"--time-on must name one machine of the cluster, got {name}. {suggest_match(name, other_names)}"
            )
        return matches[0]

    def _check_installations(self, config: StudyConfig) -> None:
        """Raise InputError unless all nodes have this version, and the timing node supports the study's target."""
        local_version = version("convsearch")
        tasks = {node_id: pin_to_node(node_id, _inspect_installation).remote() for node_id in self._nodes}
        for node_id, task in tasks.items():
            name = self._nodes[node_id].name
            try:
                installation = ray.get(task)
            except RayError as error:
                reason = summarize_remote_error(error)
                raise InputError(f"ConvSearch must be installed on {name} too: {reason}") from None
            if installation.version != local_version:
                raise InputError(f"{name} has ConvSearch {installation.version}, and this machine has {local_version}.")
            if node_id == self._timing_node_id:
                _check_timing_node(config, installation, name)

    def _serve_files(self, paths: RunPaths) -> SyncContext:
        """Start the file server on first use, and return the context in which other nodes find it."""
        if self._file_server is None:
            self._file_server = pin_to_node(self._driver_node_id, FileServer, name=self._search_id).remote(paths)
        return SyncContext(paths, self._driver_node_id, self._search_id)

    def _grow_allocation(self, allocation: ResourceAllocation) -> ResourceAllocation:
        return grow_allocation(allocation, self._budget, _list_node_resources())


def _list_node_resources() -> list[NodeResources]:
    return [NodeResources(node.cpus, node.gpus) for node in list_live_nodes().values()]


@dataclass(frozen=True)
class _Installation:
    version: str
    engines: list[str]
    cpu_count: int


def _inspect_installation() -> _Installation:
    return _Installation(version("convsearch"), list_installed_engines(), count_cores())


def _check_timing_node(config: StudyConfig, installation: _Installation, name: str) -> None:
    check_target_threads(config, installation.cpu_count, name)
    for engine in config.target.engines:
        if engine not in installation.engines:
            raise InputError(f"{engine} is not installed on {name}, which measures latency.", key="target.engines")


def _run_trial_on_node(context: SyncContext, driver_version: str, spec: TrialSpec, device: str) -> TrialOutcome:
    name = list_live_nodes()[get_local_node_id()].name
    if version("convsearch") != driver_version:  # a node that joined late was not checked at the start
        return TrialFailed(f"{name} has ConvSearch {version('convsearch')}, and the search has {driver_version}")
    context.register_worker()
    client = context.create_client()
    if client:
        client.download_files(TRAINING_FILES, [] if spec.parent is None else [spec.parent])
    paths = client.paths if client else context.paths
    outcome = run_trial(paths.directory, paths.project, paths.fits, spec, device, name)
    if client and paths.directory.get_trial_path(spec.number).exists():
        client.upload_trial(spec.number)
    return outcome
