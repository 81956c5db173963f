"""Training batches: shuffled, augmented as a whole, and on the model's device. No batch synchronizes a GPU."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layers.ir.output_structure import map_leaves
from search.data.splits import RECORD_KINDS, Split
from search.system.gpus import get_free_gpu_bytes
from search.training.augmentation import draw_transform
from search.training.task import Task, convert_to_tensors

Batch = tuple[NDArray[np.int64], Tensor, Any]  # the images' indices, their pixels or inputs, and their targets

_RESIDENT_MEMORY_FRACTION = 0.1  # of a GPU's free memory. Each worker holds its own copy of the split.
_UPLOAD_CHUNK_BYTES = 64 * 2**20
# A worker keeps its split from one trial to the next, and so uploads it once.
_resident_splits: WeakKeyDictionary[Split, dict[torch.device, tuple[Tensor, Tensor]]] = WeakKeyDictionary()


def iterate_batches(split: Split, batch_size: int, task: Task, seed: int, device: torch.device) -> Iterator[Batch]:
    """Yield normalized NCHW batches, without end. The indices are on the host; `upload_array` copies them."""
    raw_batches = _load_batches(split, _iterate_indices(len(split), batch_size, seed), device)
    generator = torch.Generator(device).manual_seed(seed)
    channels, _, width = split.inputs.shape
    # Whole rows, since broadcasting over three channels would not be vectorized.
    scale, shift = (values.repeat(width, 1) for values in upload_array(split.inputs.affine, device))
    for indices, pixels, targets in raw_batches:
        if task.flip or task.shift:
            transform = draw_transform(pixels, task.flip, task.shift, generator)
            pixels = transform.move_pixels(pixels)
            targets = transform.move_targets(targets, split.target_kind)
        if split.inputs.channel_order == "bgr":
            pixels = pixels.flip(3)
        images = pixels.expand(-1, -1, -1, channels).float().contiguous().mul_(scale).add_(shift)
        yield indices, images.permute(0, 3, 1, 2), targets


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` on `device`, without waiting for the kernels that are queued there."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def get_resident_limit_bytes(device: torch.device) -> int:
    """Return the size of the largest split that is kept on the GPU `device`. A larger one is streamed."""
    return int(_RESIDENT_MEMORY_FRACTION * get_free_gpu_bytes(device))


def _iterate_indices(image_count: int, batch_size: int, seed: int) -> Iterator[NDArray[np.int64]]:
    generator = np.random.default_rng(seed)
    order = np.empty(0, np.int64)
    while True:
        while len(order) < batch_size:
            order = np.concatenate([order, generator.permutation(image_count)])
        indices, order = np.split(order, [batch_size])
        yield indices


def _load_batches(split: Split, index_batches: Iterator[NDArray[np.int64]], device: torch.device) -> Iterator[Batch]:
    """Return the stored pixels and the targets of each batch of indices, on `device`."""
    if device.type == "cpu":
        return _read_batches(split, index_batches)
    copies = _resident_splits.setdefault(split, {})
    if device not in copies:
        if split.size_bytes > get_resident_limit_bytes(device) or split.target_kind in RECORD_KINDS:
            return _stream_batches(_read_batches(split, index_batches), device)
        copies[device] = _upload_pixels(split, device), torch.from_numpy(split.labels).to(device)
    return _gather_batches(*copies[device], index_batches)


def _read_batches(split: Split, index_batches: Iterator[NDArray[np.int64]]) -> Iterator[Batch]:
    for indices in index_batches:
        yield (
            indices,
            torch.from_numpy(split.read_rows("pixels", indices)),
            convert_to_tensors(split.read_targets(indices)),
        )


def _gather_batches(pixels: Tensor, targets: Tensor, index_batches: Iterator[NDArray[np.int64]]) -> Iterator[Batch]:
    for indices in index_batches:
        rows = upload_array(indices, pixels.device)
        yield indices, pixels.index_select(0, rows), targets.index_select(0, rows)


def _upload_pixels(split: Split, device: torch.device) -> Tensor:
    """Copy all pixels to `device` in chunks, since the host may have less memory than the GPU."""
    first_row = torch.from_numpy(split.read_rows("pixels", 0))
    pixels = torch.empty((len(split), *first_row.shape), dtype=first_row.dtype, device=device)
    row_count = max(1, _UPLOAD_CHUNK_BYTES // first_row.nbytes)
    for start in range(0, len(split), row_count):
        rows = slice(start, start + row_count)
        pixels[rows] = torch.from_numpy(split.read_rows("pixels", rows))
    return pixels


def _stream_batches(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Read the next batch into pinned memory in a thread, while the GPU works on this one."""

    def read_batch() -> Batch:
        indices, pixels, targets = next(batches)
        return indices, pixels.pin_memory(), map_leaves(lambda target: target.pin_memory(), targets)

    with ThreadPoolExecutor(1) as reader:
        future = reader.submit(read_batch)
        while True:
            indices, pixels, targets = future.result()
            future = reader.submit(read_batch)
            pixels, targets = map_leaves(lambda tensor: tensor.to(device, non_blocking=True), (pixels, targets))
            yield indices, pixels, targets
