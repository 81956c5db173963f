"""Runs every example in the README and docs/. `python -m tests.soak manual` also runs each study to its end."""

import re
import shlex
import shutil
from importlib.util import find_spec

import pytest
import torch
import torchvision
from typer.testing import CliRunner

import search
from search.cli import app
from tests.manual import PAGES, ROOT, find_examples, populate_directory, write_study
from tests.search.in_process_check import patch_check_process

# Python examples that test_optimize.py and test_other_tasks.py run, with the objects that they need.
EXAMPLES_RUN_ELSEWHERE = {"python": ("python-0", "detection-0")}


def parametrize_examples(language):
    examples = find_examples(language)
    for name in EXAMPLES_RUN_ELSEWHERE.get(language, ()):
        del examples[name]
    return pytest.mark.parametrize("example", examples.values(), ids=examples)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    return populate_directory(tmp_path)


@parametrize_examples("yaml")
def test_yaml_example_is_a_valid_study(working_directory, example):
    assert search.check(write_study(example, working_directory))["layers"]


@parametrize_examples("python")
def test_python_example_runs(working_directory, example):
    images = torch.randn(16, 3, 32, 32)
    scope = {
        "images": images,
        "labels": torch.arange(16) % 10,
        "batch": images.numpy(),
        "model": torchvision.models.resnet18(),
    }
    exec(example, scope)
    if "logits" in scope:
        logits = scope["logits"]
    else:
        model = scope.get("fast", scope.get("adapted"))
        logits = model(images)
    assert len(logits) == 16


@parametrize_examples("sh")
def test_shell_example_runs(working_directory, example):
    if "--to exported" in example:
        shutil.rmtree(working_directory / "exported")
    for line in example.splitlines():
        arguments = shlex.split(line, comments=True)
        if "--address" in arguments:  # only parsed: test_cluster.py runs these flags on a local cluster
            assert CliRunner().invoke(app, [*arguments[1:], "--help"]).exit_code == 0
        elif arguments[0] == "search":
            with patch_check_process():
                assert CliRunner().invoke(app, arguments[1:], catch_exceptions=False).exit_code == 0
        elif arguments[:2] == ["python", "-m"]:  # a benchmark or the soak test, which takes minutes
            assert find_spec(arguments[2])
        else:
            assert "pip install" in line and (not line.endswith("pytest") or line in (ROOT / ".ci/run").read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_names_the_precision_of_the_original_in_its_speedups():
    comparisons = re.findall(r"than\s+the\s+original[^.|]*", (ROOT / "README.md").read_text("utf-8"))
    assert comparisons and all("fp32" in comparison for comparison in comparisons)
