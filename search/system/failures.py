"""Distinguishes a trial's errors from infrastructure failures, which must not count against the trial."""

import re
from collections.abc import Iterator

from layers.errors import ConvSearchError

# The messages of Python, safetensors and SQLite. The last two have no error type or errno for a full disk.
_DISK_FULL_PATTERN = re.compile("No space left on device|Disk quota exceeded|disk is full")
_MAX_CAUSE_LENGTH = 500


def describe_error(error: BaseException) -> str:
    """Return one line for `error`, with its type unless it is a ConvSearchError."""
    text = str(error) if isinstance(error, ConvSearchError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split()).rstrip(":")[:_MAX_CAUSE_LENGTH]


def is_disk_full_error(error: BaseException) -> bool:
    return any(_DISK_FULL_PATTERN.search(str(cause)) for cause in _iterate_error_chain(error))


def is_trial_error(error: BaseException) -> bool:
    """Return False if Ctrl-C or a full disk caused `error`. Libraries wrap both in other exceptions."""
    is_interrupt = any(isinstance(cause, KeyboardInterrupt) for cause in _iterate_error_chain(error))
    return not is_interrupt and not is_disk_full_error(error)


def are_causes_similar(causes: list[str]) -> bool:
    """Return whether the causes differ only in their numbers."""
    return len({re.sub(r"\d+", "", cause) for cause in causes}) == 1


def _iterate_error_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
