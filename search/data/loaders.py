"""Gives DataLoaders, iterables and arrays a length, and items at fixed indices."""

import hashlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data as torch_data

from layers.errors import InputError
from search.config.user_code import UserProject
from search.data.dataset_items import is_batch, parse_item, split_batch
from search.data.record_files import decode_record, encode_record
from search.data.targets import convert_box_format, convert_to_array, is_numeric
from search.system.cache import get_cache_root
from search.system.seeding import seed_generators

MAX_ITERABLE_ITEMS = 2_000_000
MAX_ITERABLE_BYTES = 8 * 2**30
_MAX_SAMPLER_EPOCHS = 20  # ends an infinite sampler, by when a uniform one has drawn all but 2e-9 of the items
_ARRAY_MODES = ("L", "RGB", "RGBA", "I;16")  # the Pillow modes that an array reproduces
_FIELD_PREFIX = "field."
_END = object()


@dataclass(frozen=True)
class CollatedDataset:
    """The items of `dataset` as a loader's collate function changes them."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return split_batch(self.collate([self.dataset[index]]))[0]


@dataclass(frozen=True)
class _PairedArrays:
    images: Any
    targets: Any

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.images[index], self.targets[index]


class _SpooledDataset:
    """The items of an iterable in a temporary file, sorted by content so that its shuffling has no effect."""

    def __init__(self, items: Iterable[tuple[Any, Any]]) -> None:
        self._entries: list[tuple[bytes, int, int]] = []  # each item's digest, and its start and end offsets
        get_cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=get_cache_root()) as file:  # the system's temporary directory may be in memory
            for image, target in items:
                content = encode_record(_encode_image(image) | _encode_target(target))
                start = file.tell()
                self._entries.append((hashlib.sha256(content).digest(), start, start + file.write(content)))
                if len(self._entries) > MAX_ITERABLE_ITEMS or file.tell() > MAX_ITERABLE_BYTES:
                    raise InputError(
                        f"an iterable may yield {MAX_ITERABLE_ITEMS:,} items and {MAX_ITERABLE_BYTES // 2**30} GiB, "
                        "and this one yields more. Shorten it with itertools.islice, or give a data set with indices."
                    )
            file.flush()
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self._entries else b""
        self._entries.sort()

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        _, start, end = self._entries[index]
        record = decode_record(self._content[start:end])
        fields = {key.removeprefix(_FIELD_PREFIX): record[key] for key in record if key.startswith(_FIELD_PREFIX)}
        return _decode_image(record), fields or record.get("target")


def is_array_pair(value: Any) -> bool:
    """Return whether `value` is an array of images and an array of their targets."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    images, targets = value
    has_rows = isinstance(targets, list) or getattr(targets, "ndim", 0) > 0
    return getattr(images, "ndim", 0) in (3, 4) and has_rows and len(images) == len(targets)


def create_indexed_dataset(data: Any, project: UserProject) -> Any:
    """Return a data set with a length and indices, whose order does not depend on any shuffling by `data`."""
    if is_array_pair(data):
        return _PairedArrays(*data)
    if isinstance(data, torch_data.DataLoader):
        return _index_loader(data, project)
    if _has_indices(data):
        return data
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise InputError(f"must be a data set, a DataLoader, an iterable or an array of images, got {data!r:.60}.")
    return _spool_items(data, project)


def _has_indices(data: Any) -> bool:
    if isinstance(data, torch_data.IterableDataset | str | bytes | Mapping):
        return False
    if isinstance(data, tuple | list) and data and is_batch(data[0]):
        return False
    return hasattr(data, "__getitem__") and hasattr(data, "__len__")


def _index_loader(loader: Any, project: UserProject) -> Any:
    if loader.batch_sampler is None:  # the data set or the sampler makes the batches
        return _spool_items(loader, project)
    has_collate = loader.collate_fn not in (torch_data.default_collate, torch_data.default_convert)
    if not _has_indices(loader.dataset):
        # The items are read one by one, since drop_last would lose different ones in each epoch.
        items = (loader.collate_fn([item]) for item in loader.dataset) if has_collate else loader.dataset
        return _spool_items(items, project, split_batch if has_collate else _split_if_batch)
    dataset: Any = CollatedDataset(loader.dataset, loader.collate_fn) if has_collate else loader.dataset
    with seed_generators(0):
        indices = project.call(_list_sampled_indices, loader)
    return dataset if indices is None else torch_data.Subset(dataset, indices)


def _list_sampled_indices(loader: Any) -> list[int] | None:
    """Return the sorted indices that the loader may draw in any epoch, or None if those are all of its data set's."""
    if type(loader.batch_sampler) is not torch_data.BatchSampler:
        indices: Iterable[Any] = chain.from_iterable(loader.batch_sampler)
    elif isinstance(sampler := loader.batch_sampler.sampler, torch_data.DistributedSampler):
        return None
    elif isinstance(sampler, torch_data.RandomSampler):
        indices = range(len(sampler.data_source))
    elif isinstance(sampler, torch_data.WeightedRandomSampler):
        indices = np.flatnonzero(sampler.weights)
    else:
        indices = sampler
    distinct_indices = sorted(set(map(int, islice(indices, _MAX_SAMPLER_EPOCHS * len(loader.dataset)))))
    return None if distinct_indices == list(range(len(loader.dataset))) else distinct_indices


def _split_if_batch(item: Any) -> Sequence[tuple[Any, Any]]:
    return split_batch(item) if is_batch(item) else [parse_item(item)]


def _spool_items(
    iterable: Iterable[Any], project: UserProject, split: Callable[[Any], Sequence[tuple[Any, Any]]] = _split_if_batch
) -> _SpooledDataset:
    def iterate_items() -> Iterator[tuple[Any, Any]]:
        iterator = project.call(iter, iterable)
        while True:
            with project.enter_user_context():
                item = next(iterator, _END)
            if item is _END:
                return
            yield from split(item)

    with seed_generators(0):
        try:
            return _SpooledDataset(iterate_items())
        except OSError as error:
            raise InputError(f"its items cannot be written to {get_cache_root()} ({error.strerror}).") from None


def _encode_image(image: Any) -> dict[str, Any]:
    if isinstance(image, str | os.PathLike):
        return {"path": np.frombuffer(os.fsencode(image), np.uint8)}
    if isinstance(image, Image.Image):
        mode = "RGBA" if image.has_transparency_data else image.mode if image.mode in _ARRAY_MODES else "RGB"
        return {"pillow": np.asarray(image.convert(mode))}
    if not is_numeric(image):
        raise InputError(f"an image must be an array of numbers, got {image!r:.60}.")
    return {"tensor" if isinstance(image, torch.Tensor) else "array": np.asarray(image)}


def _decode_image(record: dict[str, Any]) -> Any:
    """Return the image in its original type, which determines the order of its axes."""
    if "path" in record:
        return os.fsdecode(record["path"].tobytes())
    if "pillow" in record:
        return Image.fromarray(record["pillow"])
    return torch.tensor(record["tensor"]) if "tensor" in record else record["array"]


def _encode_target(target: Any) -> dict[str, Any]:
    if target is None:
        return {}
    if isinstance(target, Mapping):
        fields = {key: convert_box_format(value) for key, value in target.items()}
        return {f"{_FIELD_PREFIX}{key}": np.asarray(value) for key, value in fields.items() if is_numeric(value)}
    if not is_numeric(target):
        raise InputError(f"a target must be a number, an array of numbers or a dict of them, got {target!r:.60}.")
    return {"target": convert_to_array(target)}
