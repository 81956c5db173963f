"""Flips and shifts are used only where they preserve the labels."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from search.baseline.label_invariance import infer_augmentation
from search.data.decoding import decode_sample
from search.data.npz import SAMPLE_FILE, read_npz
from search.data.preprocessing import Preprocessing
from search.data.splitting import split_dataset


def draw_arrow(quarter_turns, random):
    image = Image.new("L", (32, 32))
    x, y = 16 + random.integers(-5, 6, 2)
    ImageDraw.Draw(image).line([x - 8, y, x + 8, y], 200, 2)
    ImageDraw.Draw(image).polygon([x + 8, y, x + 3, y - 4, x + 3, y + 4], 200)
    return image.rotate(90 * quarter_turns)


def draw_character(character, random):
    image = Image.new("L", (32, 32))
    font = ImageFont.load_default(int(random.integers(20, 26)))
    ImageDraw.Draw(image).text(tuple(16 + random.integers(-3, 4, 2)), character, 200, font, anchor="mm")
    return image


def draw_dot(row, random):
    image = Image.new("L", (32, 32))
    ImageDraw.Draw(image).circle((random.integers(4, 28), row), 2, 200)
    return image


def draw_dot_or_character(value, random):
    return (draw_character if isinstance(value, str) else draw_dot)(value, random)


def create_sample(draw, values, count=240):
    random = np.random.default_rng(0)
    labels = np.arange(count) % len(values)
    images = np.array([draw(values[label], random) for label in labels], np.uint8)[..., None]
    return images + random.integers(0, 40, images.shape, np.uint8), labels


@pytest.mark.parametrize(
    ("draw", "values", "count", "expected"),
    [
        pytest.param(draw_arrow, range(4), 120, (False, True), id="four arrows"),
        pytest.param(draw_arrow, (1, 3), 120, (True, True), id="up and down"),
        pytest.param(draw_character, "0123456789", 300, (False, True), id="digits"),
        pytest.param(draw_character, "AHMOTVbd", 240, (False, True), id="one mirrored pair"),
        pytest.param(draw_dot, (10, 13, 16, 19), 160, (True, False), id="rows"),
        pytest.param(draw_dot_or_character, (15, 16, *"AHMOTVWX"), 500, (True, False), id="one pair of rows"),
    ],
)
def test_augmentations_that_change_labels_are_disabled_without_a_model(draw, values, count, expected):
    decision = infer_augmentation(*create_sample(draw, values, count))
    assert (decision.flip, decision.shift) == expected


def test_fashion_keeps_both_augmentations():
    source = split_dataset(read_npz(SAMPLE_FILE), None, None, 0)
    decision = infer_augmentation(*decode_sample(source, Preprocessing((1, 28, 28), (0,), (1,)), 512, balanced=True))
    assert decision.flip and decision.shift


def test_trained_model_reveals_what_the_classifier_cannot_learn():
    def predict(pixels):
        return (pixels[:, 8, 3, 0] & 1).astype(int) - (pixels[:, 8, 12, 0] & 1) > 0

    labels = np.arange(200) % 2
    pixels = 2 * np.random.default_rng(0).integers(0, 128, (200, 16, 16, 1), np.uint8)
    pixels[np.arange(200), 8, np.where(labels, 3, 12)] += 1
    assert infer_augmentation(pixels, labels).flip
    decision = infer_augmentation(pixels, labels, lambda pixels: predict(pixels).astype(int), ("low", "high"))
    assert not decision.flip and "low and high" in decision.evidence


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(("TurnLeft", "TurnRight"), False), (("left eye", "right_eye"), False), (("left", "up"), True)],
)
def test_mirrored_class_names_disable_flips(classes, expected):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)
    assert infer_augmentation(pixels, np.arange(20) % 2, classes=classes).flip == expected
