"""Boxes from COCO JSON and YOLO text files."""

import json
from dataclasses import replace

import numpy as np
import pytest

from layers.errors import InputError
from search.data import coco
from search.data.decoding import decode_sample
from tests.search.data.sources import (
    GEOMETRIES,
    INPUTS,
    count_images,
    create_exif,
    decode_splits,
    open_directory,
    save_image,
    save_noise,
)

CATEGORIES = [{"id": 1, "name": "cat"}, {"id": 3, "name": "dog"}]


def write_coco(path, file_names, boxes, size=(8, 8), **changes):
    """Write a COCO file. Each of `boxes` is an image's position, a category and a bbox."""
    images = [
        {"id": 10 + position, "file_name": name, "height": size[0], "width": size[1]}
        for position, name in enumerate(file_names)
    ]
    annotations = [{"image_id": 10 + position, "category_id": label, "bbox": bbox} for position, label, bbox in boxes]
    annotations[-1] |= changes
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": CATEGORIES}))


def read_all_boxes(source, tmp_path, split="train"):
    records = decode_splits(source, tmp_path)[split].read_targets(slice(None))
    return [{key: array.tolist() for key, array in record.items()} for record in records]


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_box_outlines_its_object_under_every_geometry(tmp_path, geometry, orientation):
    image = np.zeros((60, 90), np.uint8)
    image[20:45, 5:40] = 255
    save_image(tmp_path / "data/1.png", image, exif=create_exif(orientation))
    write_coco(tmp_path / "data/annotations.json", ["1.png"], [(0, 1, [5, 20, 35, 25])], image.shape)
    [pixels], [target] = decode_sample(open_directory(tmp_path), replace(INPUTS, shape=(1, 48, 64), **geometry), 1)
    rows, columns, _ = np.nonzero(pixels)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert target["boxes"].dtype == np.float32
    assert target["boxes"][0].tolist() == pytest.approx(expected, abs=0.51)


def test_coco_labels_are_category_ids_unless_classes_are_stated(tmp_path):
    save_noise(tmp_path / "data/images", ["a.png", "b.png"])
    boxes = [(0, 3, [1, 2, 3, 4]), (0, 1, [9, 9, 2, 2]), (0, 1, [6, 6, 5, 5])]
    write_coco(tmp_path / "boxes.json", ["a.png", r"C:\pets\b.png"], boxes, iscrowd=1)
    source = open_directory(tmp_path, boxes="boxes.json")
    assert source.target_names == ("0", "cat", "2", "dog")
    assert read_all_boxes(source, tmp_path) == [
        {"boxes": [[1, 2, 4, 6], [6, 6, 8, 8]], "labels": [3, 1], "iscrowd": [0, 1]},
        {"boxes": [], "labels": [], "iscrowd": []},
    ]
    renumbered = open_directory(tmp_path, boxes="boxes.json", classes=["dog", "cat"])
    assert read_all_boxes(renumbered, tmp_path)[0]["labels"] == [0, 1]


@pytest.mark.parametrize(
    ("directories", "files", "keys"),
    [
        (("train2017", "val2017"), ("annotations/instances_train2017.json", "annotations/instances_val2017.json"), {}),
        (("train", "valid"), ("train/_annotations.coco.json", "valid/_annotations.coco.json"), {}),
        (("train", "val"), ("../a.json", "../b.json"), {"boxes": {"train": "a.json", "val": "b.json"}}),
    ],
)
def test_each_split_may_have_a_coco_file(tmp_path, directories, files, keys):
    for label, directory, file in zip((1, 3), directories, files, strict=True):
        save_noise(tmp_path / "data" / directory, ["1.png"], label)
        write_coco(tmp_path / "data" / file, ["1.png"], [(0, label, [1, 1, 2, 2])])
    assert read_all_boxes(open_directory(tmp_path, **keys), tmp_path, "validation")[0]["labels"] == [3]


def test_images_outside_a_validation_file_are_unlabelled_training_images(tmp_path):
    save_noise(tmp_path / "data", ["1.png", "2.png", "3.png"])
    write_coco(tmp_path / "val.json", ["2.png"], [(0, 1, [1, 1, 2, 2])])
    source = open_directory(tmp_path, boxes="val.json")
    assert (count_images(source), source.has_train_targets) == ({"train": 2, "validation": 1}, False)


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("2.png", {}, r"boxes\.json: images\[0\]: there is no image 2\.png"),
        ("1.png", {"image_id": 4}, r"annotations\[0\]: no image has the id 4"),
        ("1.png", {"bbox": [1, 2, 3]}, r"bbox must be \[x, y, width, height\]"),
        ("1.png", {"bbox": [4, 4, -1, 1]}, "no negative side"),
        ("1.png", {"bbox": [0.1, 0.1, 0.5, 0.5]}, "must be in pixels"),
        ("1.png", {"category_id": 2}, "the class 2 has no name"),
        ("1.png", {"size": (16, 16)}, "its annotation is 16x16 pixels, and the image is 8x8"),
    ],
)
def test_invalid_coco_entry_is_named(tmp_path, file_name, changes, message):
    save_noise(tmp_path / "data", ["1.png"])
    write_coco(tmp_path / "boxes.json", [file_name], [(0, 1, [1, 1, 2, 2])], **changes)
    with pytest.raises(InputError, match=message):
        decode_sample(open_directory(tmp_path, boxes="boxes.json"), INPUTS, 1)


def test_oversized_coco_file_is_rejected_unread(tmp_path):
    save_noise(tmp_path / "data", ["1.png"])
    with (tmp_path / "boxes.json").open("wb") as file:
        file.truncate(coco.MAX_COCO_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 1,073,741,824"):
        open_directory(tmp_path, boxes="boxes.json")


def write_yolo(tmp_path, text, names_file="data.yaml", names="names: [cat, dog]"):
    save_noise(tmp_path / "data/images/train", ["a.png", "b.png"])
    (tmp_path / "data/labels/train").mkdir(parents=True, exist_ok=True)
    (tmp_path / "data/labels/train/a.txt").write_bytes(text.encode())
    (tmp_path / "data" / names_file).write_text(names)


@pytest.mark.parametrize(
    "names", [(), ("data.yaml", "names: {0: cat, 1: dog}"), ("labels/train/classes.txt", "cat\r\ndog\r\n\r\n")]
)
def test_yolo_files_give_boxes_and_an_image_without_one_has_none(tmp_path, names):
    write_yolo(tmp_path, "\ufeff1.0\t0.5 0.25  0.5 0.25\r\n\r\n0 1 1 1 1", *names)
    source = open_directory(tmp_path)
    assert source.target_names == ("cat", "dog")
    assert read_all_boxes(source, tmp_path) == [
        {"boxes": [[2, 1, 6, 3], [4, 4, 8, 8]], "labels": [1, 0]},
        {"boxes": [], "labels": []},
    ]
    (tmp_path / "data/labels/train/a.txt").write_text("0 0.5 0.5 1 1")
    assert read_all_boxes(open_directory(tmp_path), tmp_path)[0]["labels"] == [0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0,5 0,5 0,5 0,5", "must be five numbers"),
        ("0 4 4 2 2", "the coordinates must be fractions"),
        ("cat 0.5 0.5 0.5 0.5", "a class must be an integer"),
        ("2 0.5 0.5 0.5 0.5", "the class 2 has no name"),
    ],
)
def test_invalid_yolo_line_is_named(tmp_path, line, message):
    write_yolo(tmp_path, f"0 0.5 0.5 1 1\n{line}")
    with pytest.raises(InputError, match=rf"a\.txt: line 2: {message}"):
        open_directory(tmp_path)
