"""Objects that own threads, which a forked process does not inherit."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")


class ProcessLocal(Generic[T]):
    """Holds the result of `create`, and calls `create` again on the first use after a fork."""

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._value: T | None = create()
        _INSTANCES.add(self)

    def get(self) -> T:
        if self._value is None:
            self._value = self._create()
        return self._value

    def abandon_value(self) -> None:
        """Drop the value without finalizing it: its destructor would join threads that only the parent has."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._value))
        self._value = None


_INSTANCES: WeakSet[ProcessLocal[Any]] = WeakSet()


def _abandon_inherited_values() -> None:
    for instance in _INSTANCES:
        instance.abandon_value()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited_values)
