import itertools

import pytest

from search.config.loader import read_study
from tests.search.conftest import write_file

STUDIES = [
    "model: cifar/resnet8\ndata: fashion-sample",
    "model: {name: cifar/resnet8}\ndata: {name: fashion-sample, size: 20}",
    "seed: 0",
]


@pytest.mark.parametrize("text", STUDIES)
def test_short_forms_equal_the_name_keys_in_any_order(tmp_path, text):
    expected = read_study(write_file(tmp_path, "model: net.py:build\ndata: {name: my/images, size: 96}", "full.yaml"))
    for overrides in itertools.permutations(["data=my/images", "data.size=96", "model=net.py:build"]):
        assert read_study(write_file(tmp_path, text), overrides).settings == expected.settings


@pytest.mark.parametrize("name", ["2024", "[old] photos", "photos #2", "été", "true"])
def test_a_directory_name_is_not_parsed_as_yaml(tmp_path, name):
    data = read_study(write_file(tmp_path, STUDIES[1]), [f"data={name}"]).settings.data
    assert (data.name, data.size) == (name, (20, 20))


def test_a_mapping_replaces_the_whole_section(tmp_path):
    data = read_study(write_file(tmp_path, STUDIES[1]), ["data={name: photos}"]).settings.data
    assert (data.name, data.size) == ("photos", None)
