"""Image directories and torch data sets, in the layouts that users have."""

import os
import struct
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import search
from layers.errors import InputError
from search.config.loader import read_study
from search.data import materialization
from search.data.preprocessing import Preprocessing
from search.data.splits import open_split
from search.pipeline.resolution import resolve_study
from search.training.augmentation import draw_transform
from tests.search.conftest import prepare_run, write_file

STUDY = "model: cifar/resnet8\ndata: {name: images, size: 8}\nteacher: {images: 64}\n"
COLOURS = {"blue": (0, 0, 250), "green": (0, 250, 0), "red": (250, 0, 0)}
UNNORMALIZED = Preprocessing((3, 8, 8), (0,) * 3, (1,) * 3)


def write_images(directory, count=20, names=COLOURS, start=0):
    """Write `count` images of each class, in the colour that names it and in distinct sizes."""
    for name in names:
        (directory / name).mkdir(parents=True)
        for index in range(start, start + count):
            colour = tuple(value + index % 5 for value in COLOURS[name])
            Image.new("RGB", (9 + index, 30 - index % 9), colour).save(directory / name / f"{index}.png")


def assert_colours_match_labels(directory, classes):
    for name in ("train", "validation", "test"):
        split = open_split(directory.data, name)
        for pixels, label in zip(split.read_rows("pixels", slice(None)), split.labels, strict=True):
            assert np.abs(pixels[0, 0] - np.array(COLOURS[classes[label]])).max() < 6


def create_16_bit_image():
    return Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (5, 20), 100), (100, 100, 100)),
        ("deep.png", create_16_bit_image(), (100, 100, 100)),
        ("deep.TIFF", create_16_bit_image(), (100, 100, 100)),
        ("clear.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0)), (255, 255, 255)),
        ("solid.png", Image.new("RGBA", (8, 8), (200, 9, 9, 255)), (200, 9, 9)),
        ("palette.gif", Image.new("RGB", (8, 8), (204, 51, 0)).convert("P"), (204, 51, 0)),
        ("print.JPG", Image.new("CMYK", (64, 64), (0, 255, 255, 0)), (255, 0, 0)),
    ],
)
def test_every_image_mode_is_converted_to_its_displayed_colour(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    assert np.abs(UNNORMALIZED.load_pixels(tmp_path / name) - np.array(expected)).max() <= 2


def test_exif_orientation_is_applied(tmp_path):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 8, 3), "u1"))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90).save(tmp_path / "photo.png", exif=exif)
    assert np.array_equal(UNNORMALIZED.load_pixels(tmp_path / "photo.png"), upright)


@pytest.mark.parametrize("size", [(300, 211), (90, 133)])
def test_center_crop_matches_torchvision(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size, 3), "u1"))
    expected = transforms.CenterCrop(56)(transforms.Resize(64)(image))
    actual = Preprocessing((3, 56, 56), (0,), (1,), crop=0.875).load_pixels(image)
    assert np.abs(actual - np.array(expected, int)).max() <= 1


def test_splits_are_stratified_and_depend_on_the_seed(tmp_path):
    write_images(tmp_path / "images", 40, ["blue"])
    write_images(tmp_path / "images", 10, ["red"])
    study = write_file(tmp_path, STUDY)
    first, repeated, reseeded = (resolve_study(read_study(study, [f"data.seed={seed}"])).source for seed in (0, 0, 1))
    assert [np.bincount(part.labels).tolist() for part in first.parts.values()] == [[24, 6], [8, 2], [8, 2]]
    assert sorted(np.concatenate([part.index for part in first.parts.values()])) == list(range(50))
    assert first.parts["test"].index.tolist() == repeated.parts["test"].index.tolist()
    assert first.parts["test"].index.tolist() != reseeded.parts["test"].index.tolist()


def test_labels_are_correct_when_a_split_lacks_a_class_and_other_files_are_skipped(tmp_path, capsys):
    write_images(tmp_path / "images" / "train")
    write_images(tmp_path / "images" / "Valid", 4, ["green", "red"], start=20)
    write_images(tmp_path / "images" / "test", 4, ["red"], start=24)
    for other_file in ("train/.DS_Store", "train/red/._0.png", "train/red/notes.txt", "train/blue/Thumbs.db"):
        (tmp_path / "images" / other_file).write_text("not an image")
    (tmp_path / "images/train/.ipynb_checkpoints").mkdir()
    (tmp_path / "images/train/red/1.png").rename(tmp_path / "images/train/red/un été.PNG")
    directory, resolved = prepare_run(write_file(tmp_path, STUDY))
    assert [len(part) for part in resolved.source.parts.values()] == [60, 8, 4]
    assert_colours_match_labels(directory, resolved.source.classes)
    assert "notes.txt" in capsys.readouterr().err


def test_stated_class_order_ignores_unicode_normalization(tmp_path):
    write_images(tmp_path / "images")
    (tmp_path / "images/red").rename(tmp_path / "images" / unicodedata.normalize("NFD", "rosé foncé"))
    directory, _ = prepare_run(write_file(tmp_path, STUDY), "data.classes=[rosé foncé, blue, green]")
    assert_colours_match_labels(directory, ["red", "blue", "green"])


def test_every_corrupt_image_is_named_before_training(tmp_path):
    write_images(tmp_path / "images", 250)
    study = write_file(tmp_path, STUDY)
    test_split = resolve_study(read_study(study)).source.parts["test"]
    truncated, empty = (test_split.name(int(index)) for index in test_split.index[-2:])
    os.truncate(truncated, 50)
    os.truncate(empty, 0)
    with pytest.raises(InputError) as raised:
        prepare_run(study)
    assert f"{truncated} cannot be read" in str(raised.value)
    assert f"{empty} cannot be read" in str(raised.value)
    assert len(raised.value.problems) == 2
    assert not (tmp_path / "run" / "trials").exists()


def test_images_are_decoded_once_and_a_change_is_detected(tmp_path, monkeypatch):
    write_images(tmp_path / "images")
    prepare_run(write_file(tmp_path, STUDY))
    with monkeypatch.context() as patch:
        patch.setattr(materialization, "write_arrays", None)
        directory, _ = prepare_run(write_file(tmp_path / "other", STUDY.replace("images,", "../images,")))
        assert directory.original.exists()
    (tmp_path / "images/red/0.png").touch()
    prepare_run(tmp_path / "study.yaml")
    Image.new("RGB", (9, 9)).save(tmp_path / "images/red/0.png")
    with pytest.raises(InputError, match="the images or their labels have changed"):
        prepare_run(tmp_path / "study.yaml")


def test_image_folder_data_sets_with_different_classes_get_common_labels(tmp_path, monkeypatch):
    write_images(tmp_path / "a")
    write_images(tmp_path / "b", 6, ["red"], start=20)
    code = "from torchvision.datasets import ImageFolder as Set\ndef build(other):\n    return Set('a'), Set(other)"
    write_file(tmp_path, code, "my_data.py")
    monkeypatch.chdir(tmp_path)
    directory, resolved = prepare_run(
        write_file(tmp_path, STUDY.replace("images,", "my_data.py:build, arguments: {other: b},"))
    )
    assert resolved.source.classes == tuple(COLOURS)
    assert_colours_match_labels(directory, resolved.source.classes)


def test_torchvision_data_set_is_read_from_its_root(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split, count in (("train", 100), ("t10k", 20)):
        labels = np.arange(count, dtype="u1") % 10
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())
        header = struct.pack(">4i", 2051, count, 28, 28)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + np.repeat(20 * labels, 28 * 28).tobytes())
    data = "torchvision/MNIST, arguments: {root: ., download: false},"
    directory, _ = prepare_run(write_file(tmp_path, STUDY.replace("images,", data)))
    test = open_split(directory.data, "test")
    assert test.read_rows("pixels", slice(None))[:, 0, 0, 0].tolist() == (20 * test.labels).tolist()
    assert len(test) == 20


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (["val/red", "test/red"], "no directory named train"),
        (["train/red", "val/red", "valid/red"], "has both val and valid"),
        (["red"], "needs two classes or more"),
        (["train/.hidden"], "has no images"),
    ],
)
def test_invalid_directory_layout_raises_input_error(tmp_path, layout, message):
    for name in layout:
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / "images" / name / "1.png")
    with pytest.raises(InputError, match=rf"line 2: data\.name: .*{message}"):
        search.check(write_file(tmp_path, STUDY))


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_flips_only_if_enabled_and_shifts_by_at_most_two_pixels(flip):
    ramp = torch.arange(32, dtype=torch.uint8).view(1, 1, 32, 1).expand(64, 32, 32, 3).contiguous()
    rows = draw_transform(ramp, flip, True, torch.Generator().manual_seed(0)).move_pixels(ramp)[:, 0, :, 0].int()
    mirrored = rows[:, 0] > rows[:, -1]
    if flip:
        assert 16 < mirrored.sum() < 48
    else:
        assert not mirrored.any()
    assert set((rows[~mirrored, 16] - 16).tolist()) == {-2, -1, 0, 1, 2}
