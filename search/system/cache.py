"""Results that are reused between runs, in the user's private cache directory.

An entry is the directory KIND/KEY. A process that uses it holds a lease: a locked file inside it, which the operating
system unlocks when the process dies. Neither eviction nor clearing removes an entry that has a lease.
"""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_cache_path

_LEASE_PREFIX = ".lease-"
_REMOVED_PREFIX = ".removed-"
_DOWNLOADS = "downloads"  # one entry, without keys
_PERMANENT_KINDS = ("origins", "timing")  # the locations of studies and the timing lock, which cannot be recomputed
_MANUAL_DOWNLOADS = "ILSVRC*"  # torchvision asks the user to put ImageNet's archives there
_LOCK_TIMEOUT_SECONDS = 10  # the holder may be suspended

_leases: dict[Path, BaseFileLock] = {}


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    path: Path
    size_bytes: int
    last_used: float  # Unix time
    in_use: bool


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def get_cache_root() -> Path:
    """Return the cache directory, created if necessary, with access for its owner only."""
    root = user_cache_path("convsearch")
    root.mkdir(0o700, parents=True, exist_ok=True)
    # Runs hard-link files from the cache, so the restriction is on directories and not on files.
    if root.stat().st_mode & 0o077:
        with suppress(PermissionError):  # another user's directory, whose new entries are still private
            root.chmod(0o700)
    return root


def get_cache_directory(kind: str, key: str, max_entry_count: int) -> Path:
    """Create and lease an entry, and evict the least recently used of its kind beyond `max_entry_count`."""
    entry = get_cache_root() / kind / key
    if _acquire_lease(kind, entry):
        other_entries = sorted(set(_list_entry_paths(kind)) - {entry}, key=_get_last_used, reverse=True)
        _remove_unused_entries(kind, other_entries[max_entry_count - 1 :])
    return entry


def lease_download_directory() -> Path:
    """Create and lease the directory for downloaded data sets."""
    directory = get_cache_root() / _DOWNLOADS
    _acquire_lease(_DOWNLOADS, directory)
    return directory


@contextmanager
def scope_leases() -> Iterator[None]:
    """Release the leases that the block acquires. Outside such a block, a lease lasts as long as its process."""
    previous_entries = set(_leases)
    try:
        yield
    finally:
        for entry in set(_leases) - previous_entries:
            _leases.pop(entry).release()


def list_entries() -> list[CacheEntry]:
    """Return the entries that hold images, tables, mirrors and downloads, by kind and most recently used first."""
    entries = []
    for directory in sorted(get_cache_root().iterdir()):
        kind = directory.name
        if not directory.is_dir() or kind in _PERMANENT_KINDS:
            continue
        for path in sorted(_list_entry_paths(kind), key=_get_last_used, reverse=True):
            size_bytes = _measure_size(path)
            last_used = _get_last_used(path)
            with _lock_kind(kind) as is_locked:
                in_use = not is_locked or _is_leased(path)
            entries.append(CacheEntry(kind, path, size_bytes, last_used, in_use))
    return entries


def clear_entries() -> list[CacheEntry]:
    """Remove the entries that are not in use, and return them."""
    removed = []
    for entry in list_entries():
        if not any(entry.path.glob(_MANUAL_DOWNLOADS)) and _remove_unused_entries(entry.kind, [entry.path]):
            removed.append(entry)
    return removed


def remove_entry(kind: str, key: str) -> None:
    """Remove an entry regardless of its leases, for a search that is its only user."""
    shutil.rmtree(get_cache_root() / kind / key, ignore_errors=True)


def _list_entry_paths(kind: str) -> list[Path]:
    directory = get_cache_root() / kind
    paths = [directory] if kind == _DOWNLOADS or kind.startswith(_REMOVED_PREFIX) else directory.iterdir()
    return [path for path in paths if path.is_dir() and not path.is_symlink()]


def _get_last_used(entry: Path) -> float:
    """Return the modification time, or 0 for an entry that is being removed."""
    try:
        return 0 if entry.name.startswith(_REMOVED_PREFIX) else entry.stat().st_mtime
    except FileNotFoundError:
        return 0


def _measure_size(entry: Path) -> int:
    size_bytes = 0
    for directory, _, names in os.walk(entry):
        for name in names:
            with suppress(FileNotFoundError):  # a live search renames files
                size_bytes += Path(directory, name).lstat().st_size
    return size_bytes


@contextmanager
def _lock_kind(kind: str) -> Iterator[bool]:
    """Serialise the leasing and removal of one kind's entries. Yield False if the lock timed out."""
    lock = FileLock(get_cache_root() / f".{kind}.lock", _LOCK_TIMEOUT_SECONDS)
    with ExitStack() as stack:
        with suppress(Timeout):
            stack.enter_context(lock)
        yield lock.is_locked


def _acquire_lease(kind: str, entry: Path) -> bool:
    """Create `entry` and mark it as used now. Return whether this process had no lease on it before."""
    is_new = entry not in _leases or not Path(_leases[entry].lock_file).exists()
    if is_new:
        with _lock_kind(kind):
            entry.mkdir(0o700, parents=True, exist_ok=True)
            _leases[entry] = FileLock(entry / f"{_LEASE_PREFIX}{secrets.token_hex(8)}", thread_local=False)
            _leases[entry].acquire()
            for file in entry.glob(f"{_LEASE_PREFIX}*"):
                if not _is_locked(file):
                    file.unlink(missing_ok=True)
    os.utime(entry)
    return is_new


def _is_leased(entry: Path) -> bool:
    return any(map(_is_locked, entry.glob(f"{_LEASE_PREFIX}*")))


def _is_locked(file: Path) -> bool:
    try:
        with FileLock(file, timeout=0):
            return False
    except Timeout:
        return True


def _remove_unused_entries(kind: str, entries: Iterable[Path]) -> int:
    """Remove those of `entries` that have no lease, and return their count."""
    removed_count = 0
    for entry in entries:
        # Renamed first, so that a removal that is interrupted leaves no partial entry under a valid key.
        renamed = entry.with_name(f"{_REMOVED_PREFIX}{secrets.token_hex(8)}")
        with _lock_kind(kind) as is_locked:
            if not is_locked or not entry.exists() or _is_leased(entry):
                continue
            entry.rename(renamed)
        shutil.rmtree(renamed, ignore_errors=True)
        removed_count += 1
    return removed_count
