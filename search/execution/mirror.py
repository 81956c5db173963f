"""A search's state on each node of a cluster: a copy of the run's files, and the list of its workers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from search.execution.file_sync import FileSyncClient, RunPaths
from search.execution.nodes import get_local_node_id
from search.system.cache import get_cache_directory

MIRROR_CACHE_KIND = "mirrors"
_MAX_MIRRORS = 16  # on a node, including those that killed searches have left


def get_mirror_key(search_id: str, node_id: str) -> str:
    return f"{search_id}-{node_id[:8]}"


@dataclass(frozen=True)
class SyncContext:
    """What a process on any node needs to find the search's files and workers."""

    paths: RunPaths  # on the driver's node
    driver_node_id: str
    search_id: str  # also the name of the FileServer actor

    def create_client(self) -> FileSyncClient | None:
        """Return a client for this node's mirror, or None on the node that has the run itself."""
        if get_local_node_id() == self.driver_node_id:
            return None
        return FileSyncClient(self._get_root(), self.paths, _RemoteFileServer(ray.get_actor(self.search_id)))

    def register_worker(self) -> None:
        """Record this process as a worker. Other users' workers may share the node, and must not be suspended."""
        (self._get_root() / f"{os.getpid()}.worker").write_text(str(psutil.Process().create_time()))

    def iterate_workers(self) -> Iterator[psutil.Process]:
        """Yield this node's registered workers that are still running."""
        for path in self._get_root().glob("*.worker"):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(path.stem))
                if str(process.create_time()) == path.read_text():  # the ID may have been reused
                    yield process

    def _get_root(self) -> Path:
        return get_cache_directory(MIRROR_CACHE_KIND, get_mirror_key(self.search_id, get_local_node_id()), _MAX_MIRRORS)


class _RemoteFileServer:
    """A FileService that calls a FileServer actor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def list_files(self, patterns: Sequence[str]) -> dict[str, int]:
        return ray.get(self._actor.list_files.remote(patterns))

    def read_chunk(self, name: str, offset: int) -> bytes:
        return ray.get(self._actor.read_chunk.remote(name, offset))

    def write_trial(self, number: int, files: dict[str, bytes]) -> None:
        ray.get(self._actor.write_trial.remote(number, files))
