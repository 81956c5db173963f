"""Finds copies of an image: exact ones by a hash, and re-encoded or resized ones by a thumbnail.

Stored runs are split by these groups when they resume, so a change to the grouping needs a new run format.
"""

import hashlib
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from search.data.image_files import open_image, read_16_bit_samples
from search.data.parallel import ProgressCallback, map_chunks, scale_report
from search.data.preprocessing import to_channels_last
from search.data.source import DatasetSource, SourceSplit
from search.system.atomic import atomic_write
from search.system.cache import compute_digest, get_cache_directory

_THUMBNAIL_SIDE = 12
_SIGNATURE_DTYPE = np.dtype([("hash", "S16"), ("thumbnail", np.float16, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))])
_MIN_DECODED_SIDE = 48
_CACHE_ENTRY_COUNT = 16
_BLOCK_SIZE = 8192
_NEIGHBOR_COUNT = 6
_MAX_COARSE_DISTANCE = 0.35  # between 3x3 means of thumbnails with unit variance
_MAX_THUMBNAIL_ERROR = 0.065  # root mean square
_MAX_GRADIENT_ERROR = 0.2  # the median error, as a fraction of the median gradient
_MIN_GRADIENT = 0.02  # the median; an image that is mostly flat has no detail to identify it
_MAX_VARIANT_COUNT = 16  # a larger cluster is a pattern that many images share
_MIN_DISTINCT_PER_CLASS = 5
_MIN_REPEATS_OF_CONSTANT_CLASS = 10


def find_copy_groups(source: DatasetSource, report: ProgressCallback | None = None) -> dict[str, NDArray[np.int64]]:
    """Return a group number for each image of each split. Copies have the same number, within and across splits."""
    parts = source.parts
    selection_digests = [part.compute_selection_digest() for part in parts.values()]
    key = compute_digest(source.fingerprint, list(parts), selection_digests)
    if key not in source.group_cache:
        disk_cache_key = key if source.fingerprint else None
        source.group_cache[key] = _load_or_compute_groups(list(parts.values()), disk_cache_key, report)
    boundaries = np.cumsum([len(part) for part in parts.values()])[:-1]
    return dict(zip(parts, np.split(source.group_cache[key], boundaries), strict=True))


def _load_or_compute_groups(
    parts: list[SourceSplit], cache_key: str | None, report: ProgressCallback | None
) -> NDArray[np.int64]:
    cache_file = get_cache_directory("copies", cache_key, _CACHE_ENTRY_COUNT) / "groups.npy" if cache_key else None
    if cache_file and cache_file.exists():
        return np.array(np.load(cache_file), np.int64)
    labels = np.concatenate([part.labels for part in parts])
    if not all(part.has_targets for part in parts):  # an image without a label may be a copy from any class
        labels[:] = 0
    chunks: list[NDArray[Any]] = []
    for part in parts:
        part_report = scale_report(report, sum(map(len, chunks)), len(part), len(labels))
        chunks += map_chunks(partial(_compute_signatures, part), len(part), part_report)
    groups = _group_signatures(np.concatenate(chunks), labels, report)
    if cache_file:
        with atomic_write(cache_file) as temporary_file:
            np.save(temporary_file, groups)
    return groups


def _compute_signatures(part: SourceSplit, rows: Iterable[int]) -> NDArray[Any]:
    """Return the hash and the standardized thumbnail of each row."""
    signatures = []
    with warnings.catch_warnings(action="ignore"):
        for row in rows:
            index = part.get_item_index(row)
            try:
                content, thumbnail = _read_content(part.read(index)[0])
            except Exception:  # each of Pillow's decoders raises different types; decoding reports them
                content = ascii(part.name(index)).encode()
                thumbnail = np.zeros((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
            signatures.append((hashlib.sha256(content).digest()[:16], thumbnail))
        hashes, thumbnails = zip(*signatures, strict=True)
        values = np.array(thumbnails, np.float32)
        values -= values.mean((1, 2), keepdims=True)
        values /= values.std((1, 2), keepdims=True)
    result = np.empty(len(hashes), _SIGNATURE_DTYPE)
    result["hash"] = hashes
    result["thumbnail"] = np.nan_to_num(values, posinf=0, neginf=0)  # a flat image has no variance
    return result


def _read_content(image: Any) -> tuple[bytes, NDArray[Any]]:
    """Return bytes that identify the image, and its grey thumbnail."""
    if isinstance(image, str | Path):
        with open_image(image) as file:
            if isinstance(file, JpegImageFile):
                draft = file.draft("L", (_MIN_DECODED_SIDE, _MIN_DECODED_SIDE))
                return Path(image).read_bytes(), _create_thumbnail(file, draft[1] if draft else None)
            return _read_content(file)
    samples = read_16_bit_samples(image) if isinstance(image, Image.Image) else to_channels_last(image)
    if samples is None:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return f"{image.size}".encode() + image.tobytes(), _create_thumbnail(image, None)
    weights = (0.299, 0.587, 0.114) if samples.shape[2] >= 3 else (1,)
    grey = Image.fromarray(samples[..., : len(weights)].astype(np.float32) @ np.array(weights, np.float32))
    return f"{samples.shape}".encode() + samples.tobytes(), _create_thumbnail(grey, None)


def _create_thumbnail(image: Image.Image, box: tuple[float, float, float, float] | None) -> NDArray[Any]:
    grey = image if image.mode in ("L", "F") else image.convert("L")
    thumbnail = grey.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR, box)
    return np.asarray(ImageOps.exif_transpose(thumbnail) if "exif" in thumbnail.info else thumbnail)


def _group_signatures(
    signatures: NDArray[Any], labels: NDArray[np.int64], report: ProgressCallback | None
) -> NDArray[Any]:
    """Return a group number for each signature."""
    _, first_indices, exact_groups = np.unique(signatures["hash"], return_index=True, return_inverse=True)
    clusters = _cluster_thumbnails(signatures["thumbnail"][first_indices], labels[first_indices], report)
    groups = clusters[exact_groups]
    # A class of a few images that repeat many times, such as plain colours, must still reach every split.
    group_labels = np.unique(labels * len(labels) + groups) // len(labels)
    distinct_counts = np.bincount(group_labels)
    is_constant = distinct_counts < _MIN_DISTINCT_PER_CLASS
    is_constant &= np.bincount(labels) >= _MIN_REPEATS_OF_CONSTANT_CLASS * distinct_counts
    return np.where(is_constant[labels], len(labels) + np.arange(len(labels)), groups)


def _cluster_thumbnails(
    thumbnails: NDArray[Any], labels: NDArray[np.int64], report: ProgressCallback | None
) -> NDArray[Any]:
    """Return for each thumbnail the index of the first one that shows the same picture and has the same label."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    count = len(thumbnails)
    cell_side = _THUMBNAIL_SIDE // 3
    coarse = thumbnails.reshape(count, 3, cell_side, 3, cell_side).mean((2, 4), np.float32).reshape(count, -1)
    candidates = np.flatnonzero(thumbnails.any((1, 2)))  # equal points make a k-d tree quadratic
    points = np.column_stack([coarse, labels])[candidates]  # different labels are beyond _MAX_COARSE_DISTANCE
    tree = KDTree(points)
    matches = [np.empty((2, 0), np.int64)]
    for start in range(0, len(points), _BLOCK_SIZE):
        if report:
            report(1.0)
        block = points[start : start + _BLOCK_SIZE]
        _, neighbors = tree.query(block, _NEIGHBOR_COUNT, eps=1, distance_upper_bound=_MAX_COARSE_DISTANCE)
        rows, columns = np.nonzero(neighbors < len(points))
        pairs = candidates[np.array([start + rows, neighbors[rows, columns]])]
        pairs = pairs[:, pairs[0] != pairs[1]]
        matches.append(pairs[:, _match_thumbnails(*thumbnails[pairs].astype(np.float32))])
    edges = np.concatenate(matches, axis=1)
    _, components = connected_components(coo_array((np.ones(edges.shape[1]), edges), (count, count)), directed=False)
    _, first_indices, sizes = np.unique(components, return_index=True, return_counts=True)
    return np.where(sizes[components] <= _MAX_VARIANT_COUNT, first_indices[components], np.arange(count))


def _match_thumbnails(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which pairs of thumbnails are copies.

    Copies agree in their faint detail too. Drawings of one shape share only the edges, and differ in their noise.
    """
    difference = first - second
    gradient = _compute_median_gradient((first + second) / 2)
    is_close = np.square(difference).mean((1, 2)) < _MAX_THUMBNAIL_ERROR**2
    has_same_detail = _compute_median_gradient(difference) < _MAX_GRADIENT_ERROR * gradient
    return np.asarray(is_close & has_same_detail & (gradient > _MIN_GRADIENT))


def _compute_median_gradient(thumbnails: NDArray[Any]) -> NDArray[Any]:
    magnitudes = np.abs(np.diff(thumbnails, axis=1)[:, :, 1:]) + np.abs(np.diff(thumbnails, axis=2)[:, 1:])
    return np.asarray(np.median(magnitudes.reshape(-1, (_THUMBNAIL_SIDE - 1) ** 2), axis=1))
