"""The README's main study, shortened, from empty caches. It downloads weights, so `pytest` alone skips it."""

import os
from pathlib import Path

import pytest

import search
from tests.search.conftest import run_command

OVERRIDES = ("data.limit=400", "data.validation=100", "teacher.images=640", "train.images=128", "train.rungs=1")


@pytest.mark.download
def test_the_main_study_downloads_its_model_and_trains_a_plan(tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.endswith("HUB_CACHE")}
    environment |= {"HF_HOME": str(tmp_path / "hub"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    options = [f"--set={override}" for override in OVERRIDES]
    study = Path(__file__).parents[1] / "studies/resnet18.yaml"
    process = run_command("run", study, "--trials", 1, *options, cwd=tmp_path, env=environment)
    assert process.returncode == 0, process.stderr
    assert list((tmp_path / "hub").rglob("*.safetensors"))
    results = search.front(tmp_path / "runs/resnet18")
    assert not results.failures and any("lcnn" in point.kinds for point in results.trials)
    assert results.baseline.accuracy > 30  # chance is 10
