"""Decorators that compile each variant of a kernel once per machine."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from layers.engine.codegen.caching import compile_callback
from layers.engine.codegen.descriptor import compute_kernel_fingerprint
from layers.engine.target import IS_AHEAD_OF_TIME

Kernel = Callable[..., None]


class UnlinkedKernel(int):
    """Stands for the address of `function` when compiling ahead of time. The linker supplies the value."""

    function: Kernel

    def __new__(cls, function: Kernel) -> "UnlinkedKernel":
        address = super().__new__(cls)
        address.function = function
        return address


def set_cache_name(function: Any, *variant: int) -> Any:
    """Append `variant` and the kernel fingerprint to the name from which Numba derives the cache files.

    Each variant needs separate files, because concurrent processes race on a shared cache index.
    """
    variant_parts = [str(int(parameter)).replace("-", "m") for parameter in variant]
    function.__qualname__ = "_".join([function.__name__, *variant_parts, compute_kernel_fingerprint()])
    return function


def kernel_factory(define_kernel: Callable[..., Kernel]) -> Callable[..., int]:
    """Wrap a function that defines a kernel variant, so that it returns the address of the variant's machine code."""
    callbacks: dict[tuple[int, ...], Any] = {}

    @functools.wraps(define_kernel)
    def get_address(*variant: int) -> int:
        if IS_AHEAD_OF_TIME:
            return UnlinkedKernel(set_cache_name(define_kernel(*variant), *variant))
        if variant not in callbacks:
            function = set_cache_name(define_kernel(*variant), *variant)
            argument_count = len(inspect.signature(function).parameters)
            # `callbacks` keeps the machine code alive, so a second thread's copy must not replace the first.
            callbacks.setdefault(variant, compile_callback(function, argument_count))
        return int(callbacks[variant].address)

    return get_address
