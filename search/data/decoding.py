"""Decodes the images and targets of a source, in memory or into .npy files."""

import hashlib
import shutil
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

from layers.errors import InputError
from search.data.parallel import ProgressCallback, map_chunks, scale_report
from search.data.preprocessing import Preprocessing
from search.data.record_files import encode_record, merge_record_files
from search.data.sampling import compute_balanced_order
from search.data.source import DatasetSource, raise_errors
from search.data.splits import RECORD_KINDS, get_array_path, get_kind_path
from search.data.targets import decode_target
from search.system.atomic import write_json

_ERROR_KEY = "data.name"


@dataclass
class DecodedRows:
    pixels: list[NDArray[Any]] = field(default_factory=list)
    targets: list[Any] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # one for each row that could not be read


@dataclass(frozen=True)
class _ArrayFile:
    """A .npy file of fixed size, whose rows several processes write."""

    path: Path
    header_bytes: int
    example_row: NDArray[Any]

    def write_rows(self, first_row: int, rows: list[Any]) -> NDArray[Any]:
        """Write consecutive rows, and return them as they are stored."""
        block = np.ascontiguousarray(np.stack(rows), self.example_row.dtype)
        # A memory map would grow the resident memory, and turn a full disk into a signal instead of an OSError.
        with self.path.open("r+b") as file:
            file.seek(self.header_bytes + first_row * self.example_row.nbytes)
            file.write(block.data)
        return block


@dataclass(frozen=True)
class _WrittenChunk:
    digest: bytes
    errors: list[str]
    record_file: Path | None = None
    record_sizes_bytes: tuple[int, ...] = ()


def decode_rows(source: DatasetSource, split: str, inputs: Preprocessing, rows: Iterable[int]) -> DecodedRows:
    part = source.parts[split]
    kind = source.get_target_kind(split)
    # Scores must equal those of the user's evaluation loop, but training does not need the same pixels. A reduced
    # JPEG has a rounded size, though, which would displace it from its mask or boxes.
    approximate = split == "train" and kind not in ("masks", "boxes")
    decoded = DecodedRows()
    with warnings.catch_warnings(action="ignore"):
        for row in rows:
            try:
                image, target = part.read(part.get_item_index(row))
                decoded.pixels.append(inputs.load_pixels(image, source.is_grey, approximate))
                decoded.targets.append(
                    part.labels[row] if kind == "classes" else decode_target(kind, target, image, inputs)
                )
            except Exception as error:  # each of Pillow's decoders raises different types
                decoded.errors.append(part.describe_read_error(row, error))
    return decoded


def decode_sample(
    source: DatasetSource,
    inputs: Preprocessing,
    count: int,
    balanced: bool = False,
    report: ProgressCallback | None = None,
    split: str = "train",
) -> tuple[NDArray[Any], Any]:
    """Return the pixels and targets of a split's first `count` images, or of a class-`balanced` selection.

    The targets have the form of `Split.read_targets`.
    """
    labels = source.parts[split].labels
    order = compute_balanced_order(labels) if balanced else np.arange(len(labels))

    def decode_chunk(positions: Iterable[int]) -> DecodedRows:
        return decode_rows(source, split, inputs, (int(order[position]) for position in positions))

    sample = DecodedRows()
    for chunk in map_chunks(decode_chunk, min(count, len(order)), report):
        sample.pixels += chunk.pixels
        sample.targets += chunk.targets
        sample.errors += chunk.errors
    raise_errors(sample.errors, _ERROR_KEY)
    has_records = source.get_target_kind(split) in RECORD_KINDS
    return np.stack(sample.pixels), sample.targets if has_records else stack_targets(sample.targets)


def stack_targets(targets: list[Any]) -> NDArray[Any]:
    """Return the targets as one array. Raise InputError if their shapes differ."""
    raise_errors(_list_shape_errors(targets, np.shape(targets[0])), _ERROR_KEY)
    return np.stack(targets)


def write_arrays(source: DatasetSource, inputs: Preprocessing, directory: Path, report: ProgressCallback) -> str:
    """Decode every split into .npy files in `directory`, and return the digest of their contents."""
    pixels, _ = decode_sample(source, inputs, 1)
    example_labels = _decode_example_labels(source, inputs)
    total_count = sum(map(len, source.parts.values()))
    label_bytes = sum(len(part) * example_labels[split].nbytes for split, part in source.parts.items())
    _check_free_space(directory, total_count, total_count * pixels.nbytes + label_bytes)
    digest = hashlib.sha256()
    errors: list[str] = []
    completed_count = 0
    for split, part in source.parts.items():
        pixel_file = _create_array_file(get_array_path(directory, split, "pixels"), len(part), pixels[0])
        label_file = _create_array_file(get_array_path(directory, split, "labels"), len(part), example_labels[split])
        write_chunk = partial(_write_chunk, source, split, inputs, pixel_file, label_file)
        chunks = map_chunks(write_chunk, len(part), scale_report(report, completed_count, len(part), total_count))
        for chunk in chunks:
            digest.update(chunk.digest)
            errors += chunk.errors
        if record_files := [chunk.record_file for chunk in chunks if chunk.record_file]:
            sizes_bytes = [size for chunk in chunks for size in chunk.record_sizes_bytes]
            paths = get_array_path(directory, split, "records"), get_array_path(directory, split, "ranges")
            merge_record_files(record_files, sizes_bytes, *paths)
        write_json(get_kind_path(directory, split), {"target_kind": source.get_target_kind(split)})
        completed_count += len(part)
    raise_errors(errors, _ERROR_KEY)
    return digest.hexdigest()


def _decode_example_labels(source: DatasetSource, inputs: Preprocessing) -> dict[str, NDArray[Any]]:
    """Return a row of each split's label file. All splits that have targets must agree with the first one."""
    examples = dict.fromkeys(source.parts, np.zeros((), np.int64))
    splits = [split for split, part in source.parts.items() if part.has_targets]
    if splits and source.target_kind not in RECORD_KINDS:
        _, targets = decode_sample(source, inputs, 1, split=splits[0])
        examples |= dict.fromkeys(splits, targets[0])
    return examples


def _check_free_space(directory: Path, image_count: int, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"its {image_count:,} decoded images need {required_bytes / 1e9:.1f} GB, and the disk of "
            f"{directory.parents[1]} has {free_bytes / 1e9:.1f} GB free. "
            "Free disk space, or lower data.limit or data.size.",
            key="data",
        )


def _create_array_file(path: Path, row_count: int, example_row: NDArray[Any]) -> _ArrayFile:
    header_bytes = open_memmap(path, "w+", example_row.dtype, (row_count, *example_row.shape)).offset
    return _ArrayFile(path, header_bytes, example_row)


def _write_chunk(
    source: DatasetSource,
    split: str,
    inputs: Preprocessing,
    pixel_file: _ArrayFile,
    label_file: _ArrayFile,
    rows: Iterable[int],
) -> _WrittenChunk:
    """Decode and write consecutive rows, and return their digest or errors. Nothing is written after an error."""
    remaining_rows = iter(rows)  # consumed lazily, since `map_chunks` counts progress by iteration
    first_row = next(remaining_rows)
    decoded = decode_rows(source, split, inputs, chain([first_row], remaining_rows))
    has_records = source.get_target_kind(split) in RECORD_KINDS
    labels = [0] * len(decoded.targets) if has_records else decoded.targets
    if errors := decoded.errors or _list_shape_errors(labels, label_file.example_row.shape):
        return _WrittenChunk(b"", errors)
    digest = hashlib.sha256(pixel_file.write_rows(first_row, decoded.pixels).data)
    digest.update(label_file.write_rows(first_row, labels).data)
    if not has_records:
        return _WrittenChunk(digest.digest(), [])
    # The records' offsets are unknown until all earlier chunks are decoded, so each chunk has a file of its own.
    records = [encode_record(target) for target in decoded.targets]
    content = b"".join(records)
    digest.update(content)
    record_file = label_file.path.with_suffix(f".{first_row}")
    record_file.write_bytes(content)
    return _WrittenChunk(digest.digest(), [], record_file, tuple(map(len, records)))


def _list_shape_errors(targets: list[Any], expected_shape: tuple[int, ...]) -> list[str]:
    other_shapes = {np.shape(target) for target in targets} - {expected_shape}
    return [f"all targets must have one shape, got {expected_shape} and {shape}." for shape in other_shapes]
