"""A stored run resumes with its stored settings, even if a later release adds keys or changes defaults."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch

import layers
import search
import spaces
from layers.errors import InputError
from search.config.loader import read_study
from search.config.user_code import UserProject
from search.execution.in_process import InProcessExecutor
from search.storage.run_directory import RunDirectory
from search.storage.run_identity import find_change, inherit_defaults
from search.storage.trial_store import TrialStore
from tests.search.in_process_check import patch_check_process

BATCH = np.linspace(-2, 2, 2 * 3 * 16 * 16, dtype=np.float32).reshape(2, 3, 16, 16)
FAMILIES = ("lcnn", "lbc", "lccl")


@pytest.fixture
def sample(format_2_sample):
    return format_2_sample


def test_a_run_of_format_2_opens_with_all_its_values(sample):
    stored = json.loads((sample / "front.json").read_text())
    current = search.front(sample / "run").as_dict(everything=True)
    for name in ("front", "trials"):
        assert all(old.items() <= new.items() for old, new in zip(stored[name], current[name], strict=True))
    assert search.show(sample / "run", 5)["layers"] and search.report(sample / "run").exists()


def test_a_run_of_format_2_resumes_its_unfinished_trial_and_exports(sample, without_ray):
    baseline_bytes = (sample / "run/data/inputs.json").read_bytes()
    assert TrialStore(RunDirectory(sample / "run")).unfinished == {12}
    results = search.run(sample / "study.yaml", sample / "run", trials=5, quiet=True)
    assert results.get_point(12).train_images == 128 and not results.failures
    assert (sample / "run/data/inputs.json").read_bytes() == baseline_bytes
    with patch_check_process():
        [manifest] = search.export(sample / "run", sample / "out", trial=5).values()
    assert manifest["checked"]["model.safetensors"]
    np.testing.assert_allclose(layers.load(sample / "out")(BATCH), np.load(sample / "outputs.npz")["lccl"], atol=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_of_release_0_2_reproduces_its_stored_outputs(sample, family):
    expected = np.load(sample / "outputs.npz")[family]
    export = sample / f"export-{family}"
    np.testing.assert_allclose(layers.load(export)(BATCH), expected, atol=0.05)
    student = spaces.load(export, UserProject(sample).load("net.py:build")())
    np.testing.assert_allclose(student(torch.tensor(BATCH)).detach(), expected, atol=0.5)


def test_a_key_that_a_run_lacks_has_its_default(sample):
    stored = RunDirectory(sample / "run").read_record().identity
    assert "accuracy" not in stored["task"]
    assert not find_change(stored, stored | {"task": {"accuracy": "top-1"}})
    assert "task.accuracy" in find_change(stored, stored | {"task": {"accuracy": "balanced"}})


@pytest.mark.parametrize("stated_keys", [None, ["train.images", "train.rungs"]])
def test_a_changed_default_applies_only_to_new_runs_and_a_removed_key_is_a_change(sample, stated_keys):
    record = RunDirectory(sample / "run").read_record().model_copy(update={"stated_keys": stated_keys})
    study_path = sample / "study.yaml"
    study_path.write_text(study_path.read_text().replace("images: 128, ", ""))
    study = read_study(study_path)
    study.settings.train.__dict__["batch"] = 32  # as if a later release had that default
    train = inherit_defaults(study, record).settings.train
    assert (train.batch, train.rungs, train.images) == (64, 2, 3200)
    with pytest.raises(InputError, match=r"train\.images was 128 and is now 3200"):
        search.run(study_path, sample / "run", quiet=True)


def test_train_keeps_the_resources_of_the_studys_budget(sample, without_ray):
    overrides = ["budget.cpus=1", "budget.gpus=0", "budget.patience=42s"]
    search.run(sample / "study.yaml", sample / "run", settings=overrides, quiet=True)
    with patch("search.pipeline.runner.LocalExecutor", wraps=InProcessExecutor) as executor:
        search.train(sample / "run", 3, images=64, quiet=True)
    budget = executor.call_args.args[0].budget
    assert (budget.workers, budget.cpus, budget.gpus, budget.stall_timeout) == (1, 1, 0, 42)
