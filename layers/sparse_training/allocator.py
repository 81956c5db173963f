"""Keeps the memory of one training step's tensors for the next step."""

import ctypes
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# The parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_MIB = 2**20
# A thread's arena unmaps each empty heap, unless the padding is as large as a heap.
_RETAINING_SETTINGS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_TOP_PAD: 64 * _MIB}
# Any mallopt call stops glibc from adapting the two thresholds, so they get the values at which it would end.
_DEFAULT_SETTINGS = {
    _M_MMAP_MAX: 65536,
    _M_TRIM_THRESHOLD: 64 * _MIB,
    _M_TOP_PAD: _MIB // 8,
    _M_MMAP_THRESHOLD: 32 * _MIB,
}


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from returning freed memory to the system until the context ends. It affects the whole process.

    Otherwise each large activation is mapped anew in every step, with a page fault for each 4 KiB.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    _apply_settings(libc, _RETAINING_SETTINGS)
    try:
        yield
    finally:
        _apply_settings(libc, _DEFAULT_SETTINGS)
        libc.malloc_trim(ctypes.c_size_t(0))


def _apply_settings(libc: ctypes.CDLL, settings: Mapping[int, int]) -> None:
    for parameter, value in settings.items():
        libc.mallopt(parameter, value)
