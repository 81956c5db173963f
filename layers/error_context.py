"""Context managers that add a key or a location to the InputError of a block. All other exceptions pass unchanged."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from layers.errors import InputError, Problem


def error_key(key: str) -> AbstractContextManager[None]:
    """Prefix each problem's key with `key`."""
    return map_problems(lambda problem: _prefix_key(key, problem))


def error_location(location: str) -> AbstractContextManager[None]:
    """Prefix each problem's location with `location`."""

    def add_location(problem: Problem) -> Problem:
        return replace(problem, location=f"{location}: {problem.location}" if problem.location else location)

    return map_problems(add_location)


def convert_validation_errors() -> AbstractContextManager[None]:
    """Raise pydantic's ValidationError as an InputError."""
    return map_problems(lambda problem: problem)


@contextmanager
def map_problems(transform: Callable[[Problem], Problem]) -> Iterator[None]:
    """Apply `transform` to each problem of an InputError or of pydantic's ValidationError."""
    try:
        yield
    except ValidationError as error:
        problems = [problem for details in error.errors() for problem in _list_problems(details)]
        raise InputError.from_problems(map(transform, problems)) from None
    except InputError as error:
        raise type(error).from_problems(map(transform, error.problems)) from error.__cause__


def _prefix_key(key: str, problem: Problem) -> Problem:
    if not key:
        return problem
    if problem.location:  # its own key belongs to another file
        return Problem(str(problem), key)
    return Problem(problem.message, f"{key}.{problem.key}" if problem.key else key)


def _list_problems(details: ErrorDetails) -> list[Problem]:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"])
    key = "".join(parts).lstrip(".")
    if details["type"] == "value_error":
        cause = details["ctx"]["error"]
        problems = cause.problems if isinstance(cause, InputError) else [Problem(str(cause))]
        return [_prefix_key(key, problem) for problem in problems]
    if details["type"] == "missing":
        return [Problem("is required.", key)]
    rule = details["msg"].replace("Input should", "must")
    if details["type"] in ("model_type", "dict_type"):
        rule = "must be a mapping of keys"
    return [Problem(f"{rule}, got {details['input']!r:.80}.", key)]
