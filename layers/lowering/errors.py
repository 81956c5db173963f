"""The only error on which lowering falls back to ONNX Runtime for the whole model. All others propagate."""

from collections.abc import Iterator
from contextlib import contextmanager


class UnsupportedModelError(Exception):
    """The model has no equivalent graph, for the reason in the message. It is valid, so users never see this raised."""


@contextmanager
def translate_model_errors() -> Iterator[None]:
    """Raise any exception as UnsupportedModelError. Use it only around calls that run the user's model.

    A forward function may raise anything on proxies, or on another batch size or dtype.
    """
    try:
        yield
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise UnsupportedModelError(first_line or type(error).__name__) from error
