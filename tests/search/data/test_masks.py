"""Segmentation masks: their layouts, their values, and their alignment with the decoded image."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

from layers.errors import InputError
from search.data.decoding import decode_sample
from search.data.geometry import IGNORED_PIXEL
from tests.search.data.sources import (
    GEOMETRIES,
    INPUTS,
    count_images,
    create_exif,
    create_noise,
    decode_splits,
    open_directory,
    save_image,
    save_noise,
    split_source,
)

STRIPES = np.tile(np.arange(8, dtype=np.uint8) % 2, (8, 1))


def decode_first_mask(tmp_path, inputs=INPUTS, **keys):
    pixels, masks = decode_sample(open_directory(tmp_path, **keys), inputs, 1)
    return pixels[0], masks[0]


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_mask_equals_an_image_of_its_values_under_every_geometry(tmp_path, geometry, orientation):
    values = np.random.default_rng(0).integers(1, 200, (23, 37), np.uint8)
    save_image(tmp_path / "data/images/1.png", values, exif=create_exif(orientation))
    save_image(tmp_path / "data/masks/1.png", values)
    pixels, mask = decode_first_mask(tmp_path, replace(INPUTS, shape=(1, 12, 16), **geometry))
    assert np.array_equal(mask, np.where(pixels[..., 0] == 0, IGNORED_PIXEL, pixels[..., 0]))  # the padding is 0


@pytest.mark.parametrize("has_own_tag", [False, True])
def test_upright_mask_is_not_rotated_again(tmp_path, has_own_tag):
    values = np.random.default_rng(0).integers(1, 200, (8, 12), np.uint8)
    save_image(tmp_path / "data/images/1.png", values, exif=create_exif(6))
    with Image.open(tmp_path / "data/images/1.png") as image:
        mask = image if has_own_tag else ImageOps.exif_transpose(image)
        save_image(tmp_path / "data/masks/1.png", mask, exif=mask.getexif())
    pixels, mask = decode_first_mask(tmp_path)
    assert np.array_equal(mask, pixels[..., 0])


def test_restored_mask_returns_to_the_source_pixels():
    prediction = np.array([[1, 2], [3, 4]])
    blocks = np.kron(prediction, np.ones((8, 8), int))
    cropped = replace(INPUTS, crop=1.0).restore_mask(prediction, (16, 24))
    assert np.array_equal(cropped, np.pad(blocks, ((0, 0), (4, 4)), constant_values=IGNORED_PIXEL))
    padded = replace(INPUTS, crop_mode="border").restore_mask(prediction, (8, 16))
    assert np.array_equal(padded, blocks[4:12])


def create_palette_mask():
    mask = Image.fromarray(STRIPES)
    mask.putpalette([0, 0, 0, 200, 10, 10])
    return mask


@pytest.mark.parametrize(
    ("mask", "keys", "expected"),
    [
        (create_palette_mask(), {}, STRIPES),
        (Image.fromarray(STRIPES > 0), {}, STRIPES),
        (255 * STRIPES, {}, STRIPES),
        (np.dstack([255 * STRIPES] * 3), {}, STRIPES),
        (1 + 254 * STRIPES, {}, 1 + 254 * STRIPES),
        (255 * STRIPES, {"ignore_index": 255}, 255 * STRIPES),
        (1000 * STRIPES.astype(np.uint16), {"classes": {1000: "a", 0: "b"}}, 1 - STRIPES),
        (1 + 2 * STRIPES, {"classes": {1: "animal", 2: "background"}, "ignore_index": [3, 4]}, 255 * STRIPES),
        (create_palette_mask(), {"classes": {"#c80a0a": "a", "#000000": "b"}}, 1 - STRIPES),
        (create_palette_mask().convert("RGB"), {"classes": {"#000000": "a", "#C80A0A": "b"}}, STRIPES),
    ],
)
def test_stored_values_become_labels(tmp_path, mask, keys, expected):
    save_noise(tmp_path / "data", ["images/1.png"])
    save_image(tmp_path / "data/masks/1.png", mask)
    _, actual = decode_first_mask(tmp_path, **keys)
    assert actual.dtype == np.uint8 and np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern", "keys"),
    [
        ("images/{split}/breed/{name}.jpg", "masks/{split}/{name}.png", {}),
        ("{split}/images/{name}.jpg", "{split}/masks/{name}_mask.png", {}),
        ("images/{split}/{name}/frame.jpg", "annotations/{split}/{name}/frame.png", {}),
        ("images/{split}_{name}.jpg", "masks/{split}/{split}_{name}.jpg.png", {}),
        ("{split}/{name}_sat.jpg", "../truth/{split}/{name}_mask.png", {"masks": "truth"}),
        ("{split}/{name}.png", "{split}/{name}-mask.png", {"masks": "data"}),
    ],
)
def test_each_image_gets_its_own_mask(tmp_path, image_pattern, mask_pattern, keys):
    for level, (split, name) in enumerate([("train", "a"), ("train", "b"), ("val", "a")]):
        plain = np.full((8, 8), level, np.uint8)
        save_image(tmp_path / "data" / image_pattern.format(split=split, name=name), 100 * plain)
        save_image(tmp_path / "data" / mask_pattern.format(split=split, name=name), plain)
    source = open_directory(tmp_path, **keys)
    assert (count_images(source), source.target_class_count) == ({"train": 2, "validation": 1}, 3)
    for split in decode_splits(source, tmp_path).values():
        assert np.array_equal(split.read_targets(slice(None)), split.read_rows("pixels", slice(None))[..., 0] / 100)


@pytest.mark.parametrize(
    ("name", "mask", "keys", "message"),
    [
        ("other.png", STRIPES, {}, r"2\.png has no mask"),
        ("2.png", STRIPES[:5], {}, r"masks/2\.png cannot be read: it is 8x5 pixels, and the image is 8x8"),
        ("2.png", create_noise(0), {}, r"has the colour #\w{6}\. Name the class of each colour"),
        ("2.jpg", STRIPES, {}, "Save masks as PNG"),
        ("2.png", 3 * STRIPES, {"classes": ["a", "b"]}, r"2\.png .* the value 3, and the classes are 0 to 1"),
        ("2.png", 3 * STRIPES, {"classes": {0: "a", 1: "b"}}, r"the value 3\. Add it to data\.classes"),
    ],
)
def test_invalid_mask_is_named_when_the_source_is_opened(tmp_path, name, mask, keys, message):
    save_noise(tmp_path / "data/images", ["1.png", "2.png"])
    save_image(tmp_path / "data/masks/1.png", STRIPES)
    save_image(tmp_path / "data/masks" / name, mask)
    with pytest.raises(InputError, match=message):
        open_directory(tmp_path, **keys)


def test_rare_class_reaches_every_split_and_a_changed_mask_is_decoded_again(tmp_path):
    save_noise(tmp_path / "data/images", [f"{index}.png" for index in range(25)])
    for index in range(25):
        save_image(tmp_path / f"data/masks/{index}.png", STRIPES * (2 if index < 5 else 1))

    def count_rare_masks():
        splits = decode_splits(split_source(open_directory(tmp_path)), tmp_path).values()
        return [int((split.read_targets(slice(None)) == 2).any((1, 2)).sum()) for split in splits]

    assert count_rare_masks() == [3, 1, 1]
    save_image(tmp_path / "data/masks/0.png", STRIPES)
    assert sum(count_rare_masks()) == 4


def test_training_images_may_lack_masks(tmp_path):
    save_noise(tmp_path / "data/images", [f"{split}/{index}.png" for split in ("train", "val") for index in range(4)])
    for index in range(4):
        save_image(tmp_path / f"data/masks/val/{index}.png", STRIPES)
    splits = decode_splits(split_source(open_directory(tmp_path)), tmp_path)
    assert [split.read_targets(slice(None)).shape for split in splits.values()] == [(4,), (2, 8, 8), (2, 8, 8)]
