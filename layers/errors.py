"""The errors that a user can resolve. The command line prints them without a traceback, and no others."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Problem:
    message: str  # the rule, the value and the remedy
    key: str = ""  # a path in a study or plan, such as space[0].lcnn.sparsity
    location: str = ""  # a file, with its line if that is known

    def __str__(self) -> str:
        return ": ".join(part for part in (self.location, self.key, self.message) if part)


class ConvSearchError(ValueError):
    """Holds one or more problems, each of which is printed on its own line."""

    def __init__(self, message: str, *, key: str = "", location: str = "") -> None:
        super().__init__(message)
        self.problems: tuple[Problem, ...] = (Problem(message, key, location),)

    @classmethod
    def from_problems(cls, problems: Iterable[Problem]) -> Self:
        error = cls("")
        error.problems = tuple(problems)
        return error

    @property
    def key(self) -> str:
        """The key of the first problem."""
        return self.problems[0].key

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_problems, (self.problems,)


class InputError(ConvSearchError):
    """A study, plan, model, data set or argument is invalid."""


class GraphError(InputError):
    """A graph cannot be built, read or run."""


class StorageError(ConvSearchError):
    """A run or an export's manifest is missing, damaged, locked or of a later format, or its disk is full."""


class ExecutionError(ConvSearchError):
    """A valid study cannot continue, because Ray or the trials failed or the time ran out."""
