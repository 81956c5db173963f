"""Compiles functions through Numba's disk cache, which may be read-only or absent.

Numba's own `cache=True` raises unless it finds a writable directory, even when a filled cache is readable.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba as nb
from numba.core import caching, config
from numba.core.ccallback import CFunc

from layers.engine.target import IS_AHEAD_OF_TIME

logger = logging.getLogger(__name__)


class _ReadOnlyLocator:
    """Selects a cache directory that holds an index of the function, whether or not it is writable."""

    @staticmethod
    def from_function(function: Any, source_path: str) -> Any:
        locator_classes: list[Any] = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        if config.CACHE_DIR:  # type: ignore[attr-defined]
            locator_classes.insert(0, caching.UserProvidedCacheLocator)
        locators = [locator_class(function, source_path) for locator_class in locator_classes]
        for locator in locators:
            with suppress(OSError):
                if any(Path(locator.get_cache_path()).glob(f"*.{function.__qualname__}-*.nbi")):
                    return locator
        return locators[0]


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CompileResultCacheImpl._locator_classes, _ReadOnlyLocator]  # type: ignore[list-item]  # noqa: RUF012


class _OptionalCache(caching.FunctionCache):
    """Treats a file system error as a cache miss."""

    _impl_class = _CacheImpl

    @contextmanager
    def _guard_against_spurious_io_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            logger.info("Compiling without the kernel cache: %s", error)


def find_cache_directory(function: Callable[..., None]) -> Path:
    """Return the directory in which Numba would cache `function`. It may be read-only or absent."""
    return Path(_CacheImpl(function).locator.get_cache_path())


def compile_callback(function: Callable[..., None], argument_count: int) -> Any:
    """Compile a function of int64 arguments with the C calling convention."""
    callback = CFunc(function, ((nb.int64,) * argument_count, nb.void), locals={}, options={"error_model": "numpy"})
    callback._cache = _OptionalCache(function)  # type: ignore[attr-defined]
    callback.compile()
    return callback


def compile_nogil(signature: Any) -> Callable[[Any], Any]:
    """Return a decorator that compiles a function which Python calls, and which releases the GIL.

    When compiling ahead of time, the decorator only records `signature` in the function.
    """

    def compile_function(function: Any) -> Any:
        if IS_AHEAD_OF_TIME:
            function.numba_signature = signature
            return function
        dispatcher: Any = nb.njit(nogil=True)(function)
        dispatcher._cache = _OptionalCache(function)
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    return compile_function
