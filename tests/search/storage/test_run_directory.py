"""A search removes or replaces only the files that it wrote."""

import pytest

from layers.errors import InputError, StorageError
from search.config.loader import read_study
from search.pipeline.resolution import resolve_study
from search.storage.run_directory import RunDirectory
from search.system.atomic import remove_partial_files
from tests.search.conftest import TINY


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("files", "error_type"),
    [
        ({".lock": "", "data/photo.jpg": "mine"}, InputError),
        ({".lock": "pid 12"}, InputError),
        ({".lock": "", "report.html": "mine"}, InputError),
        ({".lock": "pid 12", "run.json": '{"name": "another tool"}', "data/photo.jpg": "mine"}, StorageError),
        ({".partial-results/table.csv": "mine"}, InputError),
    ],
)
def test_a_directory_with_other_files_is_rejected_and_unchanged(tmp_path, files, error_type):
    write_files(tmp_path, files)
    with pytest.raises(error_type), RunDirectory(tmp_path).acquire_lock({}):
        pass
    assert read_files(tmp_path) == files


def test_a_run_that_was_killed_before_its_record_was_written_resumes(tmp_path):
    write_files(tmp_path, {".lock": "", ".partial-run.json.k3_x9abc/run.json": '{"form'})
    identity = resolve_study(read_study(TINY)).identity
    with RunDirectory(tmp_path).acquire_lock(identity):
        assert set(read_files(tmp_path)) == {".lock", "run.json"}


def test_only_partial_directories_with_our_name_pattern_are_removed(tmp_path):
    user_files = {".partial-results/table.csv": "mine", ".partial-notes.20240101": "mine"}
    write_files(tmp_path, user_files | {".partial-data.k3_x9abc/data/images.json": "{}"})
    remove_partial_files(tmp_path)
    assert read_files(tmp_path) == user_files
