"""Converts the exceptions of external engines to GraphError."""

from collections.abc import Iterator
from contextlib import contextmanager

from layers.errors import GraphError

_MAX_MESSAGE_LENGTH = 300


@contextmanager
def translate_engine_errors(engine: str) -> Iterator[None]:
    """Raise any exception of the block as a GraphError, since the engines' exceptions have no common base class."""
    try:
        yield
    except Exception as error:
        message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
        raise GraphError(f"{engine} cannot run this model: {message}") from None
