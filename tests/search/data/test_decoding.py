"""Compares decoded pixels with other libraries, and checks the files and processes that remain after decoding."""

import io
import itertools
import multiprocessing
import os
import struct
import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torchvision import transforms

from layers.errors import InputError
from search.data import parallel
from search.data.bit_depth import infer_max_value
from search.data.decoding import decode_sample
from search.data.image_directory import read_image_directory
from search.data.materialization import estimate_decoding_seconds, materialize_dataset
from search.data.preprocessing import Preprocessing, get_image_size
from search.data.source import DatasetSource, SourceSplit
from search.data.splits import Split
from search.data.splitting import split_dataset
from search.storage.schemas import StoredPreprocessing
from search.training.dataloader import iterate_batches

UNNORMALIZED = Preprocessing((3, 8, 8), (0,) * 3, (1,) * 3)
MEAN = 0.2, 0.5, 0.7
STD = 0.3, 0.2, 0.1


def create_noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def create_source(count=40, fingerprint=None, labels=None):
    labels = np.arange(count) % 2 if labels is None else labels
    part = SourceSplit(lambda index: (create_noise(8, 8, index), 0), str, labels)
    return split_dataset(DatasetSource({"train": part}, ("a", "b"), fingerprint), None, None, 0)


def ignore_progress(_):
    pass


def write_png(path, width, height, color_type, rows):
    """Write 16-bit samples, which Pillow cannot do for colour images."""

    def encode_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = encode_chunk(b"IHDR", struct.pack(">2I5B", width, height, 16, color_type, 0, 0, 0))
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in rows))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", data) + encode_chunk(b"IEND", b""))


def write_rgb_tiff(path, samples, compressed):
    height, width, _ = samples.shape
    data = samples.astype("<u2").tobytes()
    data = zlib.compress(data) if compressed else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 110, 277: 3, 279: len(data)}
    entries = b"".join(struct.pack("<2H2I", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data)


@pytest.mark.parametrize("size", [(375, 500), (333, 211), (30, 45)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_jpeg_pixels_equal_torchvision_resize_and_center_crop(tmp_path, size, interpolation):
    Image.fromarray(create_noise(*size)).save(tmp_path / "photo.jpg")
    resize = transforms.Resize(46, transforms.InterpolationMode(interpolation))
    expected = transforms.CenterCrop(40)(resize(Image.open(tmp_path / "photo.jpg")))
    inputs = Preprocessing((3, 40, 40), (0,), (1,), 40 / 46, interpolation)
    assert np.array_equal(inputs.load_pixels(tmp_path / "photo.jpg"), expected)


@pytest.mark.parametrize("size", [(90, 133), (301, 60), (50, 50)])
@pytest.mark.parametrize("crop", [0.875, 1.0])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_crop_modes_equal_timm(size, crop, crop_mode):
    image = Image.fromarray(create_noise(*size))
    transform = create_transform(32, interpolation="bicubic", mean=MEAN, std=STD, crop_pct=crop, crop_mode=crop_mode)
    inputs = Preprocessing((3, 32, 32), MEAN, STD, crop, "bicubic", crop_mode=crop_mode)
    np.testing.assert_allclose(inputs.normalize(inputs.load_pixels(image)[None])[0], transform(image), atol=1e-5)


def test_stored_inputs_without_new_keys_keep_reduced_jpeg_decoding(tmp_path):
    Image.fromarray(create_noise(128, 128)).save(tmp_path / "photo.jpg")
    old_keys = {"shape", "mean", "std", "crop", "interpolation", "ready"}
    stored = StoredPreprocessing.model_validate(UNNORMALIZED.to_stored().model_dump(include=old_keys))
    expected = Image.open(tmp_path / "photo.jpg")
    expected.draft(None, (16, 16))
    pixels = Preprocessing.from_stored(stored).load_pixels(tmp_path / "photo.jpg")
    assert np.array_equal(pixels, expected.resize((8, 8), Image.Resampling.BILINEAR))
    reloaded = StoredPreprocessing.model_validate_json(UNNORMALIZED.to_stored().model_dump_json())
    assert Preprocessing.from_stored(reloaded) == UNNORMALIZED


def test_bgr_batches_equal_reversed_channels_in_training_and_evaluation(tmp_path):
    inputs = Preprocessing((3, 8, 8), MEAN, STD, channel_order="bgr")
    materialize_dataset(create_source(), inputs, tmp_path / "data", False, ignore_progress)
    split = Split(tmp_path / "data", "train", inputs)
    task = SimpleNamespace(flip=False, shift=False)
    index, images, _ = next(iterate_batches(split, 4, task, 0, torch.device("cpu")))
    expected = ((split.read_rows("pixels", index)[..., ::-1] / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(images, expected, atol=1e-5)
    np.testing.assert_allclose(split.read_images(index), expected, atol=1e-5)


WRITERS = {
    "grey.png": lambda path, values: Image.fromarray(values).save(path),
    "grey.tiff": lambda path, values: Image.fromarray(values).save(path),
    "rgb.png": lambda path, values: write_png(path, 8, 8, 2, np.dstack([values] * 3)),
    "rgba.png": lambda path, values: write_png(path, 8, 8, 6, np.dstack([values] * 3 + [values | 65535])),
    "grey-alpha.png": lambda path, values: write_png(path, 8, 8, 4, np.dstack([values, values | 65535])),
    "rgb.tiff": lambda path, values: write_rgb_tiff(path, np.dstack([values] * 3), False),
    "deflate.tiff": lambda path, values: write_rgb_tiff(path, np.dstack([values] * 3), True),
}


@pytest.mark.parametrize("max_value", [1023, 4095, 65535])
@pytest.mark.parametrize("name", WRITERS)
def test_16_bit_files_are_scaled_by_the_range_of_the_data_set(tmp_path, name, max_value):
    values = np.linspace(0, 0.9 * max_value, 64).reshape(8, 8).astype(np.uint16)
    for class_name, divisor in (("dark", 8), ("light", 1)):
        (tmp_path / class_name).mkdir()
        WRITERS[name](tmp_path / class_name / name, values // divisor)
    assert infer_max_value(read_image_directory(tmp_path)) == max_value
    pixels = replace(UNNORMALIZED, max_value=max_value).load_pixels(tmp_path / "light" / name)
    assert np.abs(pixels - 255 * (values[..., None] / max_value)).max() < 1


def test_uint16_arrays_are_scaled_and_8_bit_images_are_not():
    image = np.full((8, 8, 3), (1000, 2000, 4000), np.uint16)
    part = SourceSplit(lambda _: (image, 0), str, np.zeros(3, int))
    assert infer_max_value(DatasetSource({"train": part}, ())) == 4095
    assert infer_max_value(create_source()) == 65535
    inputs = replace(UNNORMALIZED, max_value=4095)
    assert inputs.load_pixels(image)[0, 0].tolist() == [62, 125, 249]
    assert np.array_equal(inputs.load_pixels(create_noise(8, 8)), create_noise(8, 8))


def test_200_megapixel_jpeg_is_decoded_at_reduced_size(tmp_path):
    buffer = io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (32, 8), 128).save(buffer, "JPEG", exif=exif)
    # Four mid-grey blocks take three bytes, so a large file is those bytes repeated under another size.
    header, blocks = buffer.getvalue()[:-5], buffer.getvalue()[-5:-2]
    header = header.replace(struct.pack(">B2H", 8, 8, 32), struct.pack(">B2H", 8, 12800, 16000))
    (tmp_path / "large.jpg").write_bytes(header + blocks * (1600 * 500) + b"\xff\xd9")
    assert get_image_size(tmp_path / "large.jpg") == (16000, 12800)
    assert (UNNORMALIZED.load_pixels(tmp_path / "large.jpg") == 128).all()


def test_200_megapixel_png_is_refused_from_its_header(tmp_path):
    write_png(tmp_path / "large.png", 16000, 12800, 0, [])
    with pytest.raises(ValueError, match="more than 178,956,970 pixels"):
        UNNORMALIZED.load_pixels(tmp_path / "large.png")


def test_balanced_sample_takes_every_image_of_a_rare_class():
    source = create_source(labels=(np.arange(1000) % 100 == 0).astype(int))
    assert np.bincount(decode_sample(source, UNNORMALIZED, 20, balanced=True)[1]).tolist() == [14, 6]


def test_decoding_estimate_is_zero_only_for_cached_pixels(tmp_path):
    source = create_source(fingerprint=str(tmp_path))
    assert estimate_decoding_seconds(source, UNNORMALIZED) > 0
    materialize_dataset(source, UNNORMALIZED, tmp_path / "data", False, ignore_progress)
    assert estimate_decoding_seconds(source, replace(UNNORMALIZED, channel_order="bgr", mean=MEAN)) == 0
    for change in ({"max_value": 4095}, {"crop_mode": "border"}, {"exact_resize": False}):
        assert estimate_decoding_seconds(source, replace(UNNORMALIZED, **change)) > 0


@pytest.mark.parametrize("name", ["photo.jpg", "images.json", "train-pixels.npy"])
def test_decoding_refuses_a_directory_that_it_did_not_write(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="was not written by ConvSearch"):
        materialize_dataset(create_source(), UNNORMALIZED, tmp_path, False, ignore_progress)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "{}")]


def test_decoding_again_keeps_unrelated_files(tmp_path):
    materialize_dataset(create_source(40), UNNORMALIZED, tmp_path / "data", False, ignore_progress)
    (tmp_path / "data/notes.txt").write_text("unrelated")
    materialize_dataset(create_source(50), UNNORMALIZED, tmp_path / "data", False, ignore_progress)
    materialize_dataset(create_source(50), UNNORMALIZED, tmp_path / "data", True, ignore_progress)
    assert len(Split(tmp_path / "data", "train", UNNORMALIZED)) == 30
    assert (tmp_path / "data/notes.txt").read_text() == "unrelated"


@pytest.mark.parametrize("worker_count", [1, 2])
def test_progress_within_a_chunk_cancels_decoding_and_leaves_nothing(tmp_path, monkeypatch, worker_count):
    monkeypatch.setattr(parallel, "count_cores", lambda: worker_count)
    monkeypatch.setattr(parallel, "REPORT_INTERVAL_SECONDS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = create_source(1000, "fingerprint")
    read_counts = itertools.count()

    def read_image(index):
        if next(read_counts) > 5:  # no chunk is ever completed
            multiprocessing.Event().wait(60)
        return create_noise(8, 8, index), 0

    def cancel(fraction):
        if fraction > 0:
            raise TimeoutError

    source.parts["train"] = replace(source.parts["train"], read=read_image)
    with pytest.raises(TimeoutError):
        materialize_dataset(source, UNNORMALIZED, tmp_path / "run/data", False, cancel)
    assert not multiprocessing.active_children()
    assert not list((tmp_path / "run").iterdir())
    assert not list(tmp_path.rglob("*.npy"))


def test_forked_chunks_are_ordered_and_report_errors_and_exits(monkeypatch):
    monkeypatch.setattr(parallel, "count_cores", lambda: 2)
    assert list(itertools.chain(*parallel.map_chunks(list, 700))) == list(range(700))
    with pytest.raises(ZeroDivisionError):
        parallel.map_chunks(lambda items: [1 / (item - 300) for item in items], 700)
    with pytest.raises(InputError, match="exited with code 3"):
        parallel.map_chunks(lambda _: os._exit(3), 700)
