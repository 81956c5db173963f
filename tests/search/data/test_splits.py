"""Splits have no image in common, and held-out splits exclude the images that trained weights have seen."""

import numpy as np
import pytest
from PIL import Image

from search.data import duplicates
from search.data.image_directory import read_image_directory
from search.data.npz import read_npz
from search.data.source import DatasetSource, SourceSplit
from search.data.splitting import split_dataset


def create_image(seed):
    """Return a 48-pixel image with detail at several scales, like a photograph."""
    random = np.random.default_rng(seed)
    layers = [Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)) for side in (3, 6, 16)]
    return np.mean([layer.resize((48, 48)) for layer in layers], axis=0).astype(np.uint8)


def create_source(**seeds_by_split):
    """Return a source whose items are named by their seed, and whose class is the seed's parity."""

    def create_part(seeds):
        seeds = np.array(seeds)
        return SourceSplit(lambda index: (create_image(seeds[index]), 0), lambda index: f"{seeds[index]}", seeds % 2)

    return DatasetSource({name: create_part(seeds) for name, seeds in seeds_by_split.items()}, ("even", "odd"))


def list_seeds(source):
    return [[int(part.name(index)) for index in part.index] for part in source.parts.values()]


def assert_disjoint(splits):
    assert sum(len(set(split)) for split in splits) == len(set().union(*splits))


def test_trained_weights_are_validated_on_half_of_the_test_split():
    source = create_source(train=range(100), test=range(100, 140))
    trained = split_dataset(source, None, None, 0, trained=True)
    train, validation, test = list_seeds(trained)
    assert (sorted(train), sorted(validation + test)) == (list(range(100)), list(range(100, 140)))
    assert np.bincount(trained.parts["validation"].labels).tolist() == [10, 10]
    assert not trained.validation_seen and not trained.test_seen
    assert max(list_seeds(split_dataset(source, None, None, 0))[1]) < 100


@pytest.mark.parametrize(
    ("held_out", "trained", "expected"),
    [
        ({}, True, (True, True)),
        ({}, False, (False, False)),
        ({"validation": range(50, 70)}, True, (False, False)),
        ({"test": range(50, 53)}, True, (True, False)),
        ({"test": range(20)}, True, (True, True)),
        ({"validation": range(20), "test": range(50, 70)}, True, (True, False)),
    ],
)
def test_splits_that_trained_weights_may_have_seen_are_flagged(held_out, trained, expected):
    source = split_dataset(create_source(train=range(50), **held_out), None, None, 0, trained=trained, deduplicate=True)
    assert (source.validation_seen, source.test_seen) == expected


def test_byte_copies_and_reencoded_copies_stay_in_one_split_and_groups_are_cached(tmp_path, monkeypatch):
    for seed in range(40):
        directory = tmp_path / str(seed % 2)
        directory.mkdir(exist_ok=True)
        image = Image.fromarray(create_image(seed))
        image.save(directory / f"{seed}.a.jpg", quality=95)
        image.save(directory / f"{seed}.b.jpg", quality=95)
        image.save(directory / f"{seed}.c.jpg", quality=70)
        image.resize((150, 150)).save(directory / f"{seed}.d.jpg")
        image.resize((36, 36)).save(directory / f"{seed}.e.png")
    source = split_dataset(read_image_directory(tmp_path), None, None, 0, deduplicate=True)
    names = [[part.name(index) for index in part.index] for part in source.parts.values()]
    splits = [[name.rpartition("/")[2].partition(".")[0] for name in split] for split in names]
    assert_disjoint(splits)
    assert [len(split) for split in splits] == [24 * 5, 8, 8]
    monkeypatch.setattr(duplicates, "_compute_signatures", None)
    cached = split_dataset(read_image_directory(tmp_path), None, None, 0, deduplicate=True)
    assert np.array_equal(cached.parts["test"].index, source.parts["test"].index)


def test_copies_in_an_npz_file_leave_the_training_split(tmp_path):
    seeds = {"train": np.repeat(np.arange(40), 5), "test": np.arange(30, 50)}
    arrays = {f"{name}_images": [create_image(seed) for seed in values] for name, values in seeds.items()}
    np.savez(tmp_path / "images.npz", **arrays, train_labels=seeds["train"] % 2, test_labels=seeds["test"] % 2)
    source = split_dataset(read_npz(tmp_path / "images.npz"), None, None, 0, deduplicate=True)
    splits = [[part.read(index)[0].tobytes() for index in part.index] for part in source.parts.values()]
    assert_disjoint(splits)
    assert [len(split) for split in splits] == [24 * 5, 6, 20]


def test_trained_weights_are_not_scored_on_copies_of_training_images():
    source = create_source(train=range(60), validation=range(50, 90), test=range(80, 120))
    splits = list_seeds(split_dataset(source, None, None, 0, trained=True, deduplicate=True))
    assert [sorted(split) for split in splits] == [list(range(60)), list(range(60, 80)), list(range(80, 120))]


def test_identical_splits_are_divided_by_class():
    source = split_dataset(create_source(train=range(60), test=range(60)), None, None, 0, deduplicate=True)
    assert_disjoint(list_seeds(source))
    assert [np.bincount(part.labels).tolist() for part in source.parts.values()] == [[12, 12], [3, 3], [15, 15]]


def test_limit_bounds_the_images_that_are_read_to_find_copies():
    read_indices = []

    def read_image(index):
        read_indices.append(index)
        return create_image(index // 2), 0

    source = DatasetSource(
        {"train": SourceSplit(read_image, lambda index: f"{index // 2}", np.arange(2000) // 2 % 2)}, ("a", "b")
    )
    splits = list_seeds(split_dataset(source, 10, 30, 0, deduplicate=True))
    assert_disjoint(splits)
    assert [len(split) for split in splits] == [30, 10, 10] and len(read_indices) < 200


def draw_square(index, random):
    image = random.normal(60, 3, (32, 32, 3))
    image[4:12, 4 + 16 * (index % 2) :][:, :8] += 150
    return image


def draw_stripes(index, random):
    stripes = 128 + 100 * np.sin(np.arange(32) / (2 + index % 2))
    return stripes[:, None, None] + random.normal(0, 2, (32, 32, 3))


@pytest.mark.parametrize(
    "draw",
    [
        draw_square,
        draw_stripes,
        lambda index, _: np.full((8, 8, 3), index),
        lambda index, _: np.full((8, 8, 3), 200 * (index % 2)),
        lambda index, _: create_image(index),
    ],
)
def test_images_that_are_only_similar_are_split_as_without_deduplication(draw):
    random = np.random.default_rng(0)
    images = [draw(index, random).astype(np.uint8) for index in range(140)]
    part = SourceSplit(lambda index: (images[index], 0), str, np.arange(140) % 2)
    source = DatasetSource({"train": part[:100], "test": part[100:]}, ("a", "b"))
    expected = list_seeds(split_dataset(source, None, None, 0))
    assert list_seeds(split_dataset(source, None, None, 0, deduplicate=True)) == expected


def test_test_split_that_repeats_the_validation_split_is_flagged_and_both_are_unchanged():
    source = create_source(train=range(50), validation=range(50, 90), test=range(50, 90))
    split = split_dataset(source, None, None, 0, deduplicate=True)
    assert [sorted(seeds) for seeds in list_seeds(split)[1:]] == [list(range(50, 90))] * 2
    assert split.test_seen and not split.validation_seen
