"""Builds and installs the serving distribution, and starts the `search` command of a partial install."""

import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from layers.backends.onnxruntime import create_onnxruntime_session
from layers.errors import InputError

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SERVING = tomllib.loads((ROOT / "layers/serving/pyproject.toml").read_text())["project"]


def run_without_site_packages(directory, *arguments):
    """Run Python with only the standard library and the packages in `directory`."""
    return subprocess.run([sys.executable, "-E", "-S", *arguments], cwd=directory, capture_output=True, text=True)


def test_serving_has_the_version_and_the_bounds_of_the_full_install():
    assert (SERVING["version"], SERVING["requires-python"]) == (PROJECT["version"], PROJECT["requires-python"])
    extras = [text for texts in SERVING["optional-dependencies"].values() for text in texts]
    requirements = {text for text in SERVING["dependencies"] + extras if not text.startswith(SERVING["name"])}
    assert requirements <= {*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["openvino"]}


def test_serving_install_has_no_command_and_needs_only_its_requirements(tmp_path):
    for package in ("layers", "search"):
        shutil.copytree(
            ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
        )
    site = tmp_path / "site"
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, tmp_path / "layers/serving"], check=True)
    assert {path.name for path in site.iterdir()} == {"layers", f"convsearch_serving-{PROJECT['version']}.dist-info"}

    for text in SERVING["dependencies"]:
        distribution = metadata.distribution(Requirement(text).name)
        for name in {file.parts[0] for file in distribution.files} - {".."}:
            (site / name).symlink_to(distribution.locate_file(name))
    process = run_without_site_packages(site, "-c", "import layers.loader, layers.engine.compiler.compilation")
    assert process.returncode == 0, process.stderr


def test_search_command_names_its_missing_requirements(tmp_path):
    (tmp_path / "search").symlink_to(ROOT / "search")
    requirements_by_name = {"convsearch": ["numpy>=2", "ray[tune]>=2", "typer", 'ruff; extra == "dev"'], "numpy": []}
    for name, requirements in requirements_by_name.items():
        (tmp_path / f"{name}-2.dist-info").mkdir()
        lines = [f"Name: {name}", "Version: 2", *(f"Requires-Dist: {text}" for text in requirements)]
        (tmp_path / f"{name}-2.dist-info/METADATA").write_text("\n".join(lines))
    process = run_without_site_packages(tmp_path, "-m", "search", "front", "run")
    assert process.returncode == 1
    assert process.stderr.startswith("The search command needs packages that are not installed: ray, typer. ")


def test_missing_onnxruntime_is_reported_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match="pip install onnxruntime"):
        create_onnxruntime_session(b"", thread_count=1)
