import json
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

import search
from search.cli import app
from search.system.cache import get_cache_directory, lease_download_directory, scope_leases

LEASE_SCRIPT = """
from search.system.cache import get_cache_directory

print(get_cache_directory("images", "held", 4), flush=True)
input()
"""


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "convsearch"


def create_entry(kind, key, size_bytes=0):
    with scope_leases():
        (get_cache_directory(kind, key, 2) / "content").write_bytes(bytes(size_bytes))


def list_keys(directory):
    return sorted(path.name for path in directory.iterdir())


@contextmanager
def lease_entry_in_another_process():
    command = [sys.executable, "-c", LEASE_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def test_eviction_keeps_an_entry_until_the_process_that_uses_it_is_killed(cache_root):
    with lease_entry_in_another_process():
        for key in "abcde":
            create_entry("images", key)
        assert {"held", "e"} < set(list_keys(cache_root / "images"))
        assert len(list_keys(cache_root / "images")) == 3
    create_entry("images", "f")
    assert "held" not in list_keys(cache_root / "images")


def test_eviction_keeps_the_entries_of_this_process(cache_root):
    with scope_leases():
        for key in "abcde":
            get_cache_directory("images", key, 2)
        assert list_keys(cache_root / "images") == list("abcde")


def test_a_cache_that_was_world_readable_becomes_private(cache_root):
    (cache_root / "images" / "old").mkdir(parents=True)
    cache_root.chmod(0o755)
    create_entry("tables", "new")
    assert stat.S_IMODE(cache_root.stat().st_mode) == 0o700
    assert stat.S_IMODE((cache_root / "tables" / "new").stat().st_mode) == 0o700


def test_the_command_lists_entries_and_clears_those_not_in_use(cache_root):
    create_entry("images", "unused", 3_000_000)
    create_entry("tables", "fits", 500)
    create_entry("origins", "study")
    with lease_entry_in_another_process():
        assert "3.0 MB" in CliRunner().invoke(app, ["cache"]).output
        assert {entry.path.name: entry.in_use for entry in search.list_cache()} == {
            "held": True,
            "unused": False,
            "fits": False,
        }
        report = json.loads(CliRunner().invoke(app, ["cache", "--clear", "--json"]).output)
    assert [entry["size_bytes"] for entry in report["removed"]] == [3_000_000, 500]
    assert [entry["path"] for entry in report["entries"]] == [str(cache_root / "images" / "held")]
    assert [list_keys(cache_root / kind) for kind in ("images", "tables", "origins")] == [["held"], [], ["study"]]


@pytest.mark.parametrize(("name", "is_kept"), [("cifar-10-python.tar.gz", False), ("ILSVRC2012_img_val.tar", True)])
def test_clearing_removes_downloads_unless_the_user_put_them_there(cache_root, name, is_kept):
    with scope_leases():
        (lease_download_directory() / name).touch()
        assert search.clear_cache() == []
    search.clear_cache()
    assert (cache_root / "downloads" / name).exists() == is_kept
