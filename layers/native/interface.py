"""The constants that a library, its header and its Python loader share. Imports neither Numba nor llvmlite."""

from enum import IntEnum

LIBRARY_ENGINE = "library"
"""The value of `engine` with which `layers.load` opens a compiled library."""

WORKSPACE_ALIGNMENT = 64

METADATA_SYMBOL = "convsearch_metadata"
"""A JSON string that describes the model. Only the shared library has it, since its name has no prefix."""

METADATA_FORMAT = 1

ELF_MACHINES = {"x86-64": 62, "aarch64": 183}
"""The supported architectures, each with its `e_machine` in an ELF header."""


class Status(IntEnum):
    """The return values of a library's functions."""

    SUCCESS = 0
    ERROR_ARGUMENT = 1
    ERROR_ALIGNMENT = 2
    ERROR_UNINITIALIZED = 3
    ERROR_UNSUPPORTED = 4
