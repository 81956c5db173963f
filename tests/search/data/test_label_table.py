"""Labels in a CSV file."""

import shutil

import numpy as np
import pytest

from layers.errors import InputError
from search.data import csv_table
from tests.search.data.sources import count_images, decode_splits, list_file_names, open_directory, save_noise


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    save_noise(directory / "data", ["01.png", "02.png", "more/03.png", "more/twin.png", "other/twin.png"])
    return directory


def open_table(directory, text, **keys):
    (directory / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_directory(directory, labels="labels.csv", **keys)


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n01.png,cat\n02.png,dog\nmore/03.png,cat\n",
        "01.png,cat\n02.png,dog\n03.png,cat",
        '\ufeffsep=;\r\nPets;\r\n;\r\nPhoto;Art\r\n"01.png"; cat \r\n\r\n02.PNG;"dog"\r\nmore\\03.png;cat;;\r\n',
        "cat\tC:\\pets\\01.png\ndog\tC:\\pets\\02.png\ncat\tC:\\pets\\more\\03.png\n",
        ",id,age,class\n1,3,9,cat\n2,1,9,cat\n3,2.0,4,dog\n",
        "image,cat,dog\n01,1,0\n02,,1.0\nimage,cat,dog\n03,TRUE,0.00E+00\n",
        "01.png cat\n02.png dog\n03.png cat\n",
        "01.png,cat\n02.png,dog\n03.png,cat\n01.png,cat\nmore/twin.png,\n",
    ],
)
def test_spreadsheet_forms_give_the_same_labels(directory, text):
    source = open_table(directory, text)
    assert source.classes == ("cat", "dog")
    assert list_file_names(source.parts["train"]) == ["01.png", "02.png", "03.png"]
    assert source.parts["train"].labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("01.png,10\n02.png,2.0\n03.png,2", ("2", "10")),
        ("01.png;10,0\n02.png;2,0", ("2", "10")),
        ('01.png,"tench, Tinca tinca"\n02.png,hot dog\n03.png,dog', ("dog", "hot dog", "tench, Tinca tinca")),
    ],
)
def test_class_numbers_and_names_of_several_words_are_single_labels(directory, text, expected):
    assert open_table(directory, text).classes == expected


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("01.png,cat\n02.png,dog\n03.png,\n02.png,cat", {}),
        ("file,tags\n01.png,cat\n02.png,dog; cat\n03.png,", {}),
        ("01.png,['cat']\n02.png,\"['dog', 'cat']\"\n03.png,[]", {}),
        ("file,dog,cat\n01.png,0,1\n02.png,1,1\n03.png,0,0", {"classes": ["cat", "dog"]}),
        ("01.png,0\n02.png,1 0\n03.png,", {"classes": ["cat", "dog"]}),
        ("01.png,cat\n02.png,dog cat\n03.png,", {"label_separator": " "}),
        ("file,first,second\n01.png,cat\n02.png,dog,cat\n03.png", {"label_columns": ["first", 3]}),
    ],
)
def test_several_labels_become_indicators(directory, tmp_path, text, keys):
    source = open_table(directory, text, **keys)
    assert (source.target_kind, source.target_names, source.classes) == ("multi-label", ("cat", "dog"), ())
    targets = decode_splits(source, tmp_path)["train"].read_targets(slice(None))
    assert targets.dtype == np.float32 and targets.tolist() == [[1, 0], [1, 1], [0, 0]]


def test_split_column_assigns_images_and_leaves_the_others_for_unlabelled_training(directory):
    source = open_table(directory, "01.png,cat,Train\n02.png,dog,val\n03.png,cat,test")
    assert count_images(source) == {"train": 1, "validation": 1, "test": 1}
    assert "Not used, as they have no labels: more/twin.png and 1 more" in source.notes
    source = open_table(directory, "01.png,cat,val\n02.png,dog,val\n03.png,,train")
    assert (count_images(source), source.has_train_targets) == ({"train": 3, "validation": 2}, False)


def test_table_may_be_the_source_so_that_its_labels_can_be_withheld(directory, tmp_path):
    shutil.copytree(directory / "data", tmp_path / "data")
    (tmp_path / "data/labels.csv").write_text("01.png,cat\n02.png,dog")
    source = open_directory(tmp_path, "data/labels.csv", labels=False)
    assert (source.classes, source.has_train_targets) == (("cat", "dog"), False)
    (tmp_path / "data/labels.csv").write_text("01.png,dog\n02.png,cat")
    assert open_directory(tmp_path, "data/labels.csv").fingerprint != source.fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("09.png,cat\n01.png,cat\n02.png,dog", r"line 1: there is no image 09\.png"),
        ("09,cat\n01,cat\n02,dog", "line 1: there is no image 09"),
        ("01.png,cat\n\nother/03.png,dog", r"line 3: there is no image other/03\.png"),
        ("01.png,cat\ntwin.png,dog", r"line 2: twin\.png may be more/twin\.png or other/twin\.png"),
        ("a/01.png,cat\nb/01.png,dog", r"line 2: b/01\.png and a/01\.png of line 1 both match"),
        ("file,kind,size\n01.png,cat,big", "line 1: the labels may be in any of the columns kind, size"),
        ("file,a,b\n01.png,0,1\n02.png,-1,1", "line 1: .*must hold 0 or 1, and line 3 has -1"),
        ("file,label\n01.png,cat\n02.png,cat,dog", "line 3: has 3 cells, and the header has 2"),
        ("01.png,cat\n02.png,dog\n03.png,cat dog", r"line 3: \"cat dog\" may be one class or several"),
        ("01.png,cat\n02.png,Cat", "line 2: has the class Cat, and line 1 has cat"),
        ("01.png,1\n02.png,0.5", r"line 2: a class must be a name or an integer, got 0\.5"),
        ("01.png,cat\n02.png,#N/A", "line 2: #N/A marks a missing value"),
        ('01.png,cat\n02.png,"dog\n03.png,cat', "line 2: .*Is a quote unclosed"),
        ("file,label,split\n01.png,cat,fold1", "line 2: the split must be train, validation or test"),
        ("01.png,cat,train\n01.png,dog,test", "line 2: has an image for the test split that line 1"),
        ("01.png,cat\n02.png,rosé".encode("cp1252"), "line 2: is not UTF-8 text"),
        ("01.png,cat\n02.png,cat\0", "line 2: .* has a control character"),
        ("file,label\n01.png,\n02.png,", "line 2: has an image and no label"),
        ("\n,,\n", "is empty"),
    ],
)
def test_ambiguous_or_invalid_table_names_the_line_and_the_cause(directory, text, message):
    with pytest.raises(InputError, match=rf"labels\.csv: {message}"):
        open_table(directory, text)


def test_class_of_one_image_is_noted_as_a_possible_typing_error(directory):
    assert "Classes with one image: cta (line 3)" in open_table(directory, "01.png,cat\n02.png,cat\n03.png,cta").notes


def test_table_above_the_row_limit_is_rejected(directory, monkeypatch):
    monkeypatch.setattr(csv_table, "MAX_TABLE_ROWS", 2)
    with pytest.raises(InputError, match="more than the limit of 2 rows"):
        open_table(directory, "01.png,cat\n02.png,dog\n03.png,cat")
