"""Runs a compiled shared library through ctypes. Needs only NumPy."""

import ctypes
import json
import logging
import os
import struct
import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from layers.errors import InputError
from layers.ir.call_validation import check_batch, check_thread_count
from layers.ir.output_structure import decode_structure, nest_outputs
from layers.native.interface import METADATA_FORMAT, METADATA_SYMBOL, WORKSPACE_ALIGNMENT, Status
from layers.process_local import ProcessLocal

logger = logging.getLogger(__name__)

# The magic number, and the offset, entry size and entry count of the section headers, which end the file.
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")

_loaded_versions: dict[Path, list[tuple[int, int]]] = defaultdict(list)  # the inode and modification time of each


class _Library:
    """The functions and the metadata of one shared library."""

    def __init__(self, path: Path) -> None:
        self.path = path
        handle = _open_shared_object(path)
        try:
            self.metadata = json.loads(
                ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(handle, METADATA_SYMBOL)))
            )
        except ValueError:
            raise InputError(f"{path} was not written by `search compile`.") from None
        if self.metadata["format"] != METADATA_FORMAT:
            raise InputError(
                f"{path} has format {self.metadata['format']}, and this ConvSearch reads {METADATA_FORMAT}. Upgrade it."
            )

        def bind_function(suffix: str, return_type: Any, *parameter_types: Any) -> Any:
            return ctypes.CFUNCTYPE(return_type, *parameter_types)((f"{self.metadata['name']}_{suffix}", handle))

        pointer = ctypes.c_void_p
        self.init_kernels = bind_function("init_kernels", ctypes.c_int, pointer, ctypes.c_char_p)
        self.run = bind_function("run", ctypes.c_int, pointer, pointer, pointer)
        self.run_worker = bind_function("run_worker", ctypes.c_int, pointer, ctypes.c_int)
        self.stop_workers = bind_function("stop_workers", ctypes.c_int, pointer)
        self.get_kernels = bind_function("get_kernels", ctypes.c_char_p, pointer)


class _Workspace:
    """The memory and the worker threads of one call in progress."""

    def __init__(self, library: _Library, thread_count: int, kernels: str | None) -> None:
        memory = np.empty(library.metadata["workspace_bytes"] + WORKSPACE_ALIGNMENT, np.uint8)
        address = self.address = memory.ctypes.data + -memory.ctypes.data % WORKSPACE_ALIGNMENT
        if library.init_kernels(address, kernels and kernels.encode()) != Status.SUCCESS:
            raise InputError(
                f"{library.path} has no {kernels or 'usable'} kernels for this CPU. "
                f"It has {', '.join(library.metadata['kernels'])}."
            )

        # Each of these functions holds a reference to `memory`, which must outlive its call.
        def run_worker(index: int, _memory: object = memory) -> None:
            library.run_worker(address, index)

        def stop_workers(_memory: object = memory) -> None:
            library.stop_workers(address)

        weakref.finalize(self, stop_workers).atexit = False
        try:
            for index in range(1, thread_count):
                threading.Thread(target=run_worker, args=(index,), name="convsearch", daemon=True).start()
        except RuntimeError as error:
            logger.info("Cannot start a worker thread, so the calling thread runs its partitions: %s", error)


class LibraryModel:
    """Maps a normalised float32 NCHW batch to NumPy arrays, as `layers.engine.model.Model` does.

    It is thread-safe, fork-safe and picklable. `kernels` names a target other than the fastest that the CPU supports.
    """

    def __init__(self, path: Path, threads: int = 1, kernels: str | None = None) -> None:
        self.threads = check_thread_count(threads)
        library = self._library = _Library(_find_library(path))
        metadata = library.metadata
        if threads > metadata["thread_count"]:
            raise InputError(
                f"{library.path} was compiled for at most {metadata['thread_count']} threads, got threads={threads}. "
                f"Compile it with --threads {threads}."
            )
        self._output_shapes = [tuple(shape) for shape in metadata["output_shapes"]]
        self._output_structure = decode_structure(metadata["output_structure"])
        self._requested_kernels = kernels
        self._idle_workspaces = ProcessLocal(lambda: deque([_Workspace(library, threads, kernels)]))
        self.input_shape = tuple(metadata["input_shape"])
        self.output_shape = self._output_shapes[0]
        self.workspace_bytes: int = metadata["workspace_bytes"]
        self.kernels: str = library.get_kernels(self._idle_workspaces.get()[0].address).decode()

    def __reduce__(self) -> tuple[Any, ...]:
        return LibraryModel, (self._library.path, self.threads, self._requested_kernels)

    def __call__(self, batch: Any) -> Any:
        images = check_batch(batch, self.input_shape)
        outputs = [np.empty((len(images), *shape), np.float32) for shape in self._output_shapes]
        idle_workspaces = self._idle_workspaces.get()
        try:
            workspace = idle_workspaces.pop()
        except IndexError:
            workspace = _Workspace(self._library, self.threads, self._requested_kernels)
        ports = [(array.ctypes.data, array.nbytes) for array in (images, *outputs)]
        for index in range(len(images)):
            source, *targets = (address + index * (size_bytes // len(images)) for address, size_bytes in ports)
            output = targets[0] if len(targets) == 1 else (ctypes.c_void_p * len(targets))(*targets)
            if status := self._library.run(source, output, workspace.address):
                raise RuntimeError(f"{self._library.path} returned {Status(status).name}")
        idle_workspaces.append(workspace)
        return nest_outputs(outputs, self._output_structure)


def _find_library(path: Path) -> Path:
    """Return the absolute path of the file `path`, or of the only shared library in the directory `path`."""
    candidates = sorted(path.glob("lib*.so")) if path.is_dir() else [path]
    if len(candidates) > 1:
        raise InputError(f"{path} holds {len(candidates)} shared libraries. Pass the path of one.")
    if not candidates or not candidates[0].is_file():
        raise InputError(f"There is no compiled library at {path}. `search compile EXPORT --to DIR` writes one.")
    return candidates[0].resolve()


def _open_shared_object(path: Path) -> ctypes.CDLL:
    try:
        with path.open("rb") as file:
            header = file.read(_ELF_HEADER.size)
            status = os.fstat(file.fileno())
        # The dynamic loader maps a truncated file, and the process then dies of SIGBUS.
        is_complete = False
        with suppress(struct.error):
            magic, table_offset, entry_bytes, entry_count = _ELF_HEADER.unpack(header)
            is_complete = magic == b"\x7fELF" and table_offset + entry_bytes * entry_count <= status.st_size
        if not is_complete:
            raise InputError(f"{path} is not a complete shared library. Copy or compile it again.")
        # dlopen returns the library that it has loaded under a name before, so a replaced file needs another name.
        versions = _loaded_versions[path]
        if (version := (status.st_ino, status.st_mtime_ns)) not in versions:
            versions.append(version)
        return ctypes.CDLL(f"{path.parent}/{'./' * versions.index(version)}{path.name}")
    except OSError as error:
        raise InputError(f"{path} cannot be loaded, so it may be for another architecture: {error}") from None
