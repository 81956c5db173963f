"""Detects a full disk, and reports which one it is."""

import errno
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from layers.errors import ConvSearchError, StorageError
from search.system.failures import is_disk_full_error

_MIN_FREE_BYTES = 2**20


class _Disk(NamedTuple):
    path: Path
    free_bytes: int


def check_disk_space(directory: Path) -> None:
    """Raise OSError if a disk that the run writes to is full. A worker that dies of a full disk cannot report it."""
    if _find_fullest_disk(directory).free_bytes < _MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, "No space left on device")


@contextmanager
def translate_disk_errors(directory: Path) -> Iterator[None]:
    """Raise StorageError for an error that reports a full disk, or that is unexplained while a disk is full."""
    try:
        yield
    except Exception as error:
        disk = _find_fullest_disk(directory)
        is_unexplained = disk.free_bytes < _MIN_FREE_BYTES and not isinstance(error, ConvSearchError)
        if is_unexplained or is_disk_full_error(error):
            raise StorageError(
                f"The disk is full: {disk.path} has {disk.free_bytes / 1e6:,.0f} MB free. "
                "Nothing that was finished is lost. Free some disk space, and run the same command again."
            ) from None
        raise


def _find_fullest_disk(directory: Path) -> _Disk:
    """Return the disk with the least free space among those of `directory`, the cache and temporary files."""
    disks = []
    for path in (directory.absolute(), user_cache_path(), Path(tempfile.gettempdir())):
        existing_path = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
        disks.append(_Disk(existing_path, shutil.disk_usage(existing_path).free))
    return min(disks, key=lambda disk: disk.free_bytes)
