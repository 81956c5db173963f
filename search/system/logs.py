"""Sends the records of the three packages' loggers to a run's log file, or to standard error."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from search.system.escaping import escape_controls

_PACKAGES = ("search", "spaces", "layers")
_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, since messages quote the user's names and a terminal may show the log."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


class _StderrHandler(logging.StreamHandler):
    """A subclass, so that `is_logging_to_stderr` can distinguish it from a caller's handlers."""


def log_to_file(path: Path) -> AbstractContextManager[None]:
    """Append records to `path` for the duration of the block. Several processes may do so at once."""
    return _attach_handler(logging.FileHandler(path, encoding="utf-8", delay=True))


def log_to_stderr() -> AbstractContextManager[None]:
    """Print records to standard error for the duration of the block."""
    return _attach_handler(_StderrHandler())


def is_logging_to_stderr() -> bool:
    return any(isinstance(handler, _StderrHandler) for handler in logging.getLogger("search").handlers)


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    handler.setFormatter(_EscapingFormatter(_FORMAT))
    loggers = [logging.getLogger(name) for name in _PACKAGES]
    saved = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        # A caller who has set no level did not ask for these records in their own handlers.
        logger.propagate = logger.propagate and logger.level != logging.NOTSET
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, saved, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
        handler.close()
