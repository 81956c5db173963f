"""Provides a run with its decoded images, through a cache that all runs share."""

import json
import logging
import os
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from layers.errors import InputError
from search.data.decoding import decode_rows, decode_sample, write_arrays
from search.data.parallel import REPORT_INTERVAL_SECONDS, ProgressCallback, count_workers
from search.data.preprocessing import MAX_16_BIT_VALUE, Preprocessing
from search.data.source import DatasetSource
from search.data.splits import get_kind_path
from search.storage.run_directory import BASELINE_FILE
from search.system.atomic import atomic_write, remove_partial_files, write_json
from search.system.cache import compute_digest, get_cache_directory, get_cache_root
from search.system.seeding import seed_generators

logger = logging.getLogger(__name__)

IMAGES_FILE = "images.json"  # has the keys "stamp", which is the cache key, and "digest"
_DECODED_DIRECTORY = "decoded"
_CACHE_ENTRY_COUNT = 4
_TIMED_IMAGE_COUNT = 32
_MAX_TIMED_SECONDS = 0.3  # per split
_WRITE_BYTES_PER_SECOND = 200e6
_COPY_BLOCK_BYTES = 2**24


def materialize_dataset(
    source: DatasetSource, inputs: Preprocessing, directory: Path, fixed: bool, report: ProgressCallback
) -> None:
    """Write the source's decoded splits to `directory`. With `fixed`, only verify that it holds the same images.

    `report` is called at least once a second. If it raises, `directory` is left unchanged.
    """
    if fixed:
        _verify_images(source, inputs, directory, report)
    elif _check_existing_directory(directory):
        _replace_images(source, inputs, directory, report)
    else:
        with atomic_write(directory) as staging_directory:
            _create_images(source, inputs, staging_directory, report)


def read_images_digest(directory: Path) -> str:
    return str(_read_images_record(directory)["digest"])


def estimate_decoding_seconds(source: DatasetSource, inputs: Preprocessing) -> float:
    """Return the duration of `materialize_dataset`, extrapolated from a few images. It is 0 if they are cached."""
    cache_key = _compute_cache_key(source, inputs)
    if cache_key and (get_cache_root() / "images" / cache_key / _DECODED_DIRECTORY).exists():
        return 0.0
    pixels, _ = decode_sample(source, inputs, 1)  # also loads Pillow's plugins before the timing
    total_seconds = 0.0
    for split, part in source.parts.items():
        image_seconds = _measure_image_seconds(source, split, inputs) / count_workers(len(part))
        total_seconds += len(part) * (image_seconds + pixels.nbytes / _WRITE_BYTES_PER_SECOND)
    return total_seconds


def _measure_image_seconds(source: DatasetSource, split: str, inputs: Preprocessing) -> float:
    """Return the mean time to decode an image: the lesser of wall and CPU time, so that other load does not count."""
    durations: list[float] = []
    with seed_generators(0):
        for row in range(min(_TIMED_IMAGE_COUNT, len(source.parts[split]))):
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            decode_rows(source, split, inputs, [row])
            durations.append(min(time.perf_counter() - wall_start, time.process_time() - cpu_start))
            if sum(durations) > _MAX_TIMED_SECONDS:
                break
    return float(np.mean(durations))


def _compute_cache_key(source: DatasetSource, inputs: Preprocessing) -> str | None:
    """Return the cache key of the decoded images, or None if the source has no fingerprint."""
    if not source.fingerprint:
        return None
    selection_digests = [part.compute_selection_digest() for part in source.parts.values()]
    options: list[Any] = [inputs.shape, inputs.crop, inputs.interpolation]
    # Runs of formats 1 and 2 have these values, and keys without them.
    if (inputs.exact_resize, inputs.crop_mode, inputs.max_value) != (False, "center", MAX_16_BIT_VALUE):
        options += [inputs.exact_resize, inputs.crop_mode, inputs.max_value]
    if inputs.crop_mode == "border":
        options.append(inputs.border_fill)
    if source.target_kind != "classes" or not source.has_train_targets:
        options.append([source.get_target_kind(split) for split in source.parts])
    return compute_digest(source.fingerprint, selection_digests, *options)


def _read_images_record(directory: Path) -> Any:
    return json.loads((directory / IMAGES_FILE).read_bytes())


def _verify_images(source: DatasetSource, inputs: Preprocessing, directory: Path, report: ProgressCallback) -> None:
    """Raise if the source's images differ from those in `directory`, and update the stored cache key otherwise."""
    stored = _read_images_record(directory)
    cache_key = _compute_cache_key(source, inputs)
    if cache_key and stored.get("stamp") == cache_key:
        return
    with atomic_write(directory / IMAGES_FILE) as staging_file:
        new_directory = staging_file.with_name(_DECODED_DIRECTORY)
        _create_images(source, inputs, new_directory, report)
        if read_images_digest(new_directory) != stored["digest"]:
            raise InputError(
                f"the images or their labels have changed since {directory.parent} was started, so its "
                "trials cannot be compared with new ones. Undo the change, or start a new run with --out.",
                key="data.name",
            )
        shutil.copyfile(new_directory / IMAGES_FILE, staging_file)


def _check_existing_directory(directory: Path) -> bool:
    """Return whether `directory` holds decoded images. Raise if it holds only files that ConvSearch did not write."""
    is_empty = not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))
    if is_empty and not directory.is_symlink():
        return False
    try:
        record = _read_images_record(directory)
    except (OSError, ValueError):
        record = None
    if not isinstance(record, dict) or record.keys() != {"stamp", "digest"}:
        raise InputError(f"{directory} exists, and was not written by ConvSearch. Choose another directory with --out.")
    return True


def _replace_images(source: DatasetSource, inputs: Preprocessing, directory: Path, report: ProgressCallback) -> None:
    """Replace the arrays of an unfinished preparation, and keep all unrelated files in `directory`."""
    with atomic_write(directory / IMAGES_FILE) as staging_file:
        new_directory = staging_file.with_name(_DECODED_DIRECTORY)
        _create_images(source, inputs, new_directory, report)
        shutil.copyfile(new_directory / IMAGES_FILE, staging_file)
        (directory / BASELINE_FILE).unlink(missing_ok=True)
        for split in source.parts:
            get_kind_path(directory, split).unlink(missing_ok=True)  # a cache entry of an earlier version has none
            for split_file in new_directory.glob(f"{split}-*"):
                with atomic_write(directory / split_file.name) as destination:
                    split_file.replace(destination)


def _create_images(source: DatasetSource, inputs: Preprocessing, directory: Path, report: ProgressCallback) -> None:
    """Create `directory` with the decoded images, through the cache if the source has a fingerprint."""
    cache_key = _compute_cache_key(source, inputs)
    if not cache_key:
        _decode_to_directory(source, inputs, None, directory, report)
        return
    cache_entry = get_cache_directory("images", cache_key, _CACHE_ENTRY_COUNT)
    cached_directory = cache_entry / _DECODED_DIRECTORY
    lock = _acquire_lock(cache_entry / ".lock", report)
    try:
        if not cached_directory.exists():
            remove_partial_files(cache_entry)
            with atomic_write(cached_directory) as staging_directory:
                _decode_to_directory(source, inputs, cache_key, staging_directory, report)
        shutil.copytree(cached_directory, directory, copy_function=partial(_link_or_copy_file, report=report))
    finally:
        lock.release()


def _acquire_lock(path: Path, report: ProgressCallback) -> FileLock:
    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(REPORT_INTERVAL_SECONDS)
        except Timeout:  # another search is decoding the same images
            report(0.0)
    return lock


def _link_or_copy_file(source_path: str, destination_path: str, report: ProgressCallback) -> None:
    try:
        os.link(source_path, destination_path)
    except OSError as error:  # another file system
        logger.info("Copying %s, since it cannot be linked: %s", source_path, error)
        with Path(source_path).open("rb") as reader, Path(destination_path).open("wb") as writer:
            while block := reader.read(_COPY_BLOCK_BYTES):
                writer.write(block)
                report(1.0)


def _decode_to_directory(
    source: DatasetSource, inputs: Preprocessing, cache_key: str | None, directory: Path, report: ProgressCallback
) -> None:
    directory.mkdir()
    digest = write_arrays(source, inputs, directory, report)
    write_json(directory / IMAGES_FILE, {"stamp": cache_key, "digest": digest})
