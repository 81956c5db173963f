"""Images without labels, and labels that are withheld."""

import numpy as np
import pytest

from layers.errors import InputError
from search.config.study import DataSection
from search.data.source import describe_source
from search.data.splits import get_kind_path
from search.data.splitting import limit_shots
from tests.search.data.sources import (
    count_images,
    create_noise,
    decode_splits,
    list_file_names,
    open_directory,
    save_noise,
    split_source,
)

NAMES = [f"{index}.png" for index in range(20)]
CLASS_NAMES = [f"{'ab'[index % 2]}/{index}.png" for index in range(20)]


def test_flat_directory_gives_three_splits_of_zeros(tmp_path):
    save_noise(tmp_path / "data", NAMES)
    source = split_source(open_directory(tmp_path))
    assert (source.target_kind, source.classes, source.has_train_targets) == ("none", (), False)
    assert describe_source(source) == ["Images: 12 train, 4 validation, 4 test, without labels"]
    test = decode_splits(source, tmp_path)["test"]
    assert not test.has_targets
    assert test.read_targets(slice(3)).tolist() == [0, 0, 0]


def test_split_directories_of_loose_images_are_kept(tmp_path):
    save_noise(tmp_path / "data", ["train/1.png", "train/2.png", "val/1.png", "test/1.png"])
    assert count_images(open_directory(tmp_path)) == {"train": 2, "validation": 1, "test": 1}


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_labelled_images_supply_both_held_out_splits_and_lose_their_copies_in_train(tmp_path, held_out):
    save_noise(tmp_path / "data" / "train", NAMES, first_seed=19)
    save_noise(tmp_path / "data" / held_out, CLASS_NAMES)
    source = split_source(open_directory(tmp_path))
    assert count_images(source) == {"train": 19, "validation": 10, "test": 10}
    splits = decode_splits(source, tmp_path)
    assert [split.target_kind for split in splits.values()] == ["none", "classes", "classes"]
    expected_labels = [int(name.removesuffix(".png")) % 2 for name in list_file_names(source.parts["test"])]
    assert splits["test"].read_targets(slice(None)).tolist() == expected_labels


def test_withheld_labels_leave_the_splits_unchanged(tmp_path):
    save_noise(tmp_path / "data", CLASS_NAMES)
    labelled, withheld = (split_source(open_directory(tmp_path, labels=labels)) for labels in (True, False))
    for split, part in labelled.parts.items():
        assert list_file_names(withheld.parts[split]) == list_file_names(part)
    labelled_splits, withheld_splits = (decode_splits(source, tmp_path) for source in (labelled, withheld))
    assert labelled_splits["train"].labels.any() and not withheld_splits["train"].labels.any()
    assert np.array_equal(labelled_splits["test"].labels, withheld_splits["test"].labels)
    assert (withheld.target_kind, withheld.has_train_targets) == ("classes", False)
    with pytest.raises(InputError, match=r"data\.shots: needs the labels"):
        limit_shots(withheld, 1)


def test_nested_directories_are_not_classes_with_labels_none(tmp_path):
    save_noise(tmp_path / "data", ["2023/may/1.png", "2024/1.png", "1.png"])
    source = open_directory(tmp_path, labels="none")
    assert (source.target_kind, count_images(source)) == ("none", {"train": 3})


def test_one_subdirectory_is_ambiguous_unless_labels_are_off(tmp_path):
    save_noise(tmp_path / "data", ["thumbnails/1.png", "1.png"])
    with pytest.raises(InputError, match=r"only a directory for thumbnails.*data\.labels: none"):
        open_directory(tmp_path)
    assert count_images(open_directory(tmp_path, labels=False)) == {"train": 2}


def test_npz_may_lack_all_labels_or_those_of_the_training_images(tmp_path):
    images = np.stack([create_noise(seed) for seed in range(8)])
    np.savez(tmp_path / "bare.npz", images=images)
    np.savez(tmp_path / "mixed.npz", train_images=images, test_images=images[:4], test_labels=np.arange(4) % 2)
    assert open_directory(tmp_path, "bare.npz").target_kind == "none"
    mixed = open_directory(tmp_path, "mixed.npz")
    assert (mixed.classes, mixed.has_train_targets) == (("0", "1"), False)


def test_split_of_an_earlier_run_infers_its_kind(tmp_path):
    save_noise(tmp_path / "data", CLASS_NAMES)
    train = decode_splits(open_directory(tmp_path), tmp_path)["train"]
    get_kind_path(train.directory, "train").unlink()
    assert train.target_kind == "classes"


def test_target_keys_are_absent_from_the_identity_unless_they_are_set():
    new_keys = {"labels", "label_columns", "label_separator", "boxes", "masks", "mask_values", "ignore_index"}
    assert not DataSection(name="a").model_dump().keys() & new_keys
    section = DataSection(name="a", classes={2: "pet", "#FF0000": "pet", 1: "wall"}, ignore_index=3, labels=False)
    assert section.classes == ("pet", "wall")
    assert DataSection.model_validate(section.model_dump(mode="json")) == section
