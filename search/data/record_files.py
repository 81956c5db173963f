"""Stores targets of varying length: one safetensors buffer for each image, in a byte array with a table of offsets."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray

Record = dict[str, NDArray[Any]] | NDArray[Any]
_BARE_ARRAY_KEY = "__array__"


def encode_record(record: Record) -> bytes:
    arrays = record if isinstance(record, dict) else {_BARE_ARRAY_KEY: record}
    return safetensors.numpy.save({key: np.asarray(array, order="C") for key, array in arrays.items()})


def decode_record(content: bytes) -> Any:
    arrays = safetensors.numpy.load(content)
    return arrays.get(_BARE_ARRAY_KEY, dict(sorted(arrays.items())))


def read_records(content: NDArray[np.uint8], ranges: Iterable[Sequence[int]]) -> list[Any]:
    """Return the records whose bytes have these start and end offsets in `content`."""
    return [decode_record(content[start:end].tobytes()) for start, end in ranges]


def merge_record_files(chunk_files: list[Path], sizes_bytes: list[int], content_file: Path, ranges_file: Path) -> None:
    """Move the encoded records of `chunk_files` into one .npy file, and write each one's start and end offsets."""
    ends = np.cumsum(sizes_bytes, dtype=np.int64)
    np.save(ranges_file, np.column_stack([ends - sizes_bytes, ends]))
    with content_file.open("wb") as writer:
        write_array_header_1_0(writer, {"descr": "|u1", "fortran_order": False, "shape": (int(ends[-1]),)})
        for chunk_file in chunk_files:
            with chunk_file.open("rb") as reader:
                shutil.copyfileobj(reader, writer)
            chunk_file.unlink()
