"""Data sets, DataLoaders and iterables from code, with each kind of target."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from torchvision.tv_tensors import BoundingBoxes

from layers.errors import InputError
from search.data import loaders
from search.data.decoding import decode_sample
from search.data.materialization import read_images_digest
from tests.search.data.sources import INPUTS, count_images, create_noise, decode_splits, open_in_memory, split_source

IMAGES = [create_noise(seed, 16, 16) for seed in range(6)]
TENSORS = torch.from_numpy(np.stack(IMAGES)).permute(0, 3, 1, 2)
LABELS = torch.arange(6) % 2
MASK = np.kron(np.arange(64, dtype=np.uint8).reshape(8, 8), np.ones((2, 2), np.uint8))


class ShuffledStream(IterableDataset):
    def __iter__(self):
        for index in np.random.default_rng().permutation(6):
            yield Image.fromarray(IMAGES[index]), int(LABELS[index])


def pair_with(create_target):
    return [(image, create_target(index)) for index, image in enumerate(IMAGES)]


def list_decoded_items(source):
    """Return the index in IMAGES and the label of each training image."""
    pixels, labels = decode_sample(source, INPUTS, 100)
    indices = {INPUTS.load_pixels(image).tobytes(): index for index, image in enumerate(IMAGES)}
    return [(indices[image.tobytes()], label) for image, label in zip(pixels, labels.tolist(), strict=True)]


@pytest.mark.parametrize(
    "data", [IMAGES, TENSORS, np.stack(IMAGES), TensorDataset(TENSORS), DataLoader(TENSORS, 4), TENSORS.split(4)[::-1]]
)
def test_images_alone_have_no_targets(data):
    source = open_in_memory(train=data)
    assert source.target_kind == "none"
    assert sorted(list_decoded_items(source)) == [(index, 0) for index in range(6)]


@pytest.mark.parametrize(
    ("create_target", "has_custom_loss", "expected"),
    [
        (lambda _: MASK, False, "masks"),
        (lambda _: MASK, True, "arrays"),
        (lambda _: MASK / 64, False, "arrays"),
        (lambda index: [index % 2, 1], False, "multi-label"),
        (lambda index: [index % 2, 1], True, "arrays"),
        (lambda index: np.eye(2)[index % 2], False, "arrays"),
        (lambda index: [1] * (index + 1), True, "records"),
        (lambda _: {"boxes": [], "labels": []}, True, "boxes"),
    ],
)
def test_target_kind_follows_the_targets_and_the_loss(create_target, has_custom_loss, expected):
    assert open_in_memory(has_custom_loss, train=pair_with(create_target)).target_kind == expected


@pytest.mark.parametrize("mask", [Image.fromarray(MASK), torch.from_numpy(MASK).long()[None]])
def test_masks_from_code_are_resized_beside_unlabelled_training_images(tmp_path, mask):
    extra_images = [create_noise(seed) for seed in range(10, 14)]
    source = open_in_memory(keys={"ignore_index": 63}, train=extra_images, val=pair_with(lambda _: mask))
    splits = decode_splits(split_source(source), tmp_path)
    assert not splits["train"].has_targets
    assert splits["test"].read_targets([2]).ravel().tolist() == [*range(63), 255]


def test_box_dicts_are_converted_and_moved():
    boxes = BoundingBoxes([[2, 4, 6, 8]], format="XYWH", canvas_size=(16, 16))
    source = open_in_memory(train=pair_with(lambda _: {"boxes": boxes, "labels": torch.tensor([7]), "path": "a"}))
    _, [target] = decode_sample(source, INPUTS, 1)
    assert {key: array.tolist() for key, array in target.items()} == {"boxes": [[1, 2, 4, 6]], "labels": [7]}


def test_records_keep_their_arrays_across_chunks_and_are_read_by_row(tmp_path):
    items = [(IMAGES[0], {"points": np.full((index, 40), 0.5), "id": index, "path": "a"}) for index in range(300)]
    source = open_in_memory(train=items)
    assert source.notes == ("Not kept, as it is not numeric: path of each target",)
    train = decode_splits(source, tmp_path)["train"]
    tracemalloc.start()
    records = train.read_targets(np.array([299, 0, 128]))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [(record["id"].item(), record["points"].shape) for record in records] == [
        (index, (index, 40)) for index in (299, 0, 128)
    ]
    assert peak_bytes < 500_000  # of 7 MB


def test_bare_arrays_of_varying_length_stay_arrays(tmp_path):
    train = decode_splits(open_in_memory(train=pair_with(np.arange)), tmp_path)["train"]
    assert [array.tolist() for array in train.read_targets(slice(3))] == [[], [0], [0, 1]]


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [
        ({"shuffle": True, "drop_last": True}, range(6)),
        ({"sampler": SubsetRandomSampler([5, 0, 3])}, [0, 3, 5]),
        ({"sampler": WeightedRandomSampler([1, 1, 0, 0, 1, 0], 1)}, [0, 1, 4]),
        ({"batch_sampler": [[4, 1], [2]], "batch_size": 1}, [1, 2, 4]),
        ({"collate_fn": lambda items: tuple(zip(*items, strict=True))}, range(6)),
        ({"collate_fn": list}, range(6)),
    ],
)
def test_loader_gives_the_items_of_its_sampler_in_a_fixed_order(options, expected_indices):
    loader = DataLoader(TensorDataset(TENSORS, LABELS), **{"batch_size": 4} | options)
    assert list_decoded_items(open_in_memory(train=loader)) == [(index, index % 2) for index in expected_indices]


def test_collate_function_is_applied():
    def collate(indices):
        return {"pixel_values": TENSORS[indices], "labels": 1 - LABELS[indices]}

    source = open_in_memory(train=DataLoader(range(6), 4, collate_fn=collate))
    assert list_decoded_items(source) == [(index, 1 - index % 2) for index in range(6)]


def test_shuffled_iterable_gives_the_same_digest_each_time(tmp_path):
    sources = [open_in_memory(train=data) for data in (ShuffledStream(), DataLoader(ShuffledStream(), 4))]
    assert sorted(list_decoded_items(sources[0])) == [(index, index % 2) for index in range(6)]
    first, second = (read_images_digest(decode_splits(source, tmp_path)["train"].directory) for source in sources)
    assert first == second


def test_held_out_data_without_targets_is_not_used():
    source = open_in_memory(train=(TENSORS, LABELS), test=IMAGES)
    assert (count_images(source), source.notes) == ({"train": 6}, ("Not used, as it has no targets: the test data",))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (itertools.repeat(IMAGES[0]), "the train data: an iterable may yield 20 items"),
        ((1 / 0 for _ in range(1)), "the train data: ZeroDivisionError"),
        (iter([]), "the train data: has no items"),
        ("photos", "must be a data set, a DataLoader"),
        ([(IMAGES[0], MASK, MASK)] * 4, "an item must be an image, or a pair"),
        (pair_with(lambda _: "cat"), "a target must be a number"),
        (pair_with(lambda _: {"boxes": [[4, 4, 2, 2]], "labels": [1]}), r"item 0 .* \[left, top, right, bottom\]"),
    ],
)
def test_invalid_data_raises_input_error(monkeypatch, data, message):
    monkeypatch.setattr(loaders, "MAX_ITERABLE_ITEMS", 20)
    with pytest.raises(InputError, match=message):
        open_in_memory(train=data)
