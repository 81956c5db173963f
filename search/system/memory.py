"""Measures the available memory, tunes the garbage collector, and returns freed memory to the operating system."""

import atexit
import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_GC_THRESHOLD = 200_000  # allocations between collections
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
# By controller, which is empty in cgroup v2: the limit's file, the usage's file, and the page cache's keys.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def get_available_host_bytes() -> int:
    """Return the memory that this process and its children can still allocate, within their cgroups' limits."""
    amounts = [int(psutil.virtual_memory().available)]
    for controller, directory in _list_cgroups():
        with suppress(OSError, ValueError):  # no limit: the file is absent, or holds "max"
            amounts.append(_read_cgroup_headroom(directory, *_CGROUP_FILES[controller]))
    return max(0, min(amounts))


def _list_cgroups() -> Iterator[tuple[str, Path]]:
    """Yield the controller and directory of this process's memory cgroup and of its ancestors, whose limits apply too.

    A container may mount its own cgroup as the root, and the directories below it then do not exist.
    """
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller in _CGROUP_FILES:
            path = Path(name.lstrip("/"))
            for ancestor in (path, *path.parents):
                yield controller, _CGROUP_ROOT / controller / ancestor


def _read_cgroup_headroom(directory: Path, limit_file: str, usage_file: str, cache_keys: tuple[str, ...]) -> int:
    """Return the cgroup's limit less its usage. The page cache counts as free, since the kernel reclaims it."""
    limit_bytes, usage_bytes = (int((directory / name).read_text()) for name in (limit_file, usage_file))
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    return limit_bytes - usage_bytes + sum(int(statistics.get(key, 0)) for key in cache_keys)


def reduce_gc_frequency() -> None:
    """Collect less often, in a process that we started. Torch and Ray import a million long-lived objects."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # otherwise the interpreter traverses them all again at exit


@contextmanager
def reduced_gc_frequency() -> Iterator[None]:
    """Collect less often for the duration of the block, in a caller's process."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
        _freeze_objects_once.cache_clear()


def release_memory() -> None:
    """Collect garbage and trim the heap. Fits and training leave a gigabyte or more of freed blocks with glibc."""
    gc.collect()  # traced modules hold reference cycles
    is_gc_frequency_reduced = gc.get_threshold()[0] == _GC_THRESHOLD
    if is_gc_frequency_reduced:
        _freeze_objects_once()
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # other workers share the GPU


@cache
def _freeze_objects_once() -> None:
    gc.freeze()  # traversing the libraries' objects again would take up to a second for each trial
