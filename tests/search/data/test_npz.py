"""Data sets in .npz files."""

import numpy as np
import pytest

import search
from layers.errors import InputError
from tests.search.in_process_check import patch_check_process

STUDY = """
model: {name: cifar/resnet8}
data: {name: images.npz, size: 12, validation: 60}
teacher: {images: 1920, learning_rate: 0.1}
train: {images: 128, rungs: 2}
goal: {constraints: {size: {max: 1kB}}}
budget: {trials: 4, workers: 1}
planner: false
"""


def write_study(directory, **changes):
    """Write a study and its images: three classes, each brighter in one channel. `changes` replace arrays."""
    labels = np.arange(300) % 3
    noise = np.random.default_rng(0).integers(0, 100, (300, 9, 9, 3))
    images = (noise + 150 * np.eye(3)[labels, None, None]).astype(np.uint8)
    arrays = {"train_images": images, "train_labels": labels, "test_images": images[:30], "test_labels": labels[:30]}
    arrays |= {"classes": ["red", "green", "blue"]} | changes
    np.savez(directory / "images.npz", **{name: array for name, array in arrays.items() if array is not None})
    (directory / "study.yaml").write_text(STUDY)
    return directory / "study.yaml"


def test_npz_study_derives_its_space_promotes_on_one_worker_and_reports_nearest_misses(
    tmp_path, monkeypatch, without_ray
):
    monkeypatch.setattr("search.algorithms.scheduler.has_converged", lambda *_: False)  # every plan here reaches 100%
    results = search.run(write_study(tmp_path), tmp_path / "run", quiet=True)
    assert results.baseline.accuracy == 100 and not results.failures
    assert any(point.source == "promoted" and point.train_images == 3 * 128 for point in results.trials)
    assert not results.front
    assert results.nearest_misses[0].size_bytes == min(point.size_bytes for point in results.trials)
    with patch_check_process():
        [manifest] = search.export(tmp_path / "run", tmp_path / "out", trial=0).values()
    assert manifest["classes"] == ["red", "green", "blue"]
    with pytest.raises(InputError, match="images or their labels have changed"):
        search.run(write_study(tmp_path, test_labels=np.zeros(30, int)), tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_labels": None}, "has no array named test_labels"),
        ({"train_images": np.zeros((300, 3, 9, 9), "u1")}, r"got uint8 \(300, 3, 9, 9\)"),
        ({"train_images": np.zeros((300, 9, 9))}, "must be uint8"),
        ({"test_labels": np.full(30, -1)}, "must be an integer from 0"),
        ({"classes": ["red"]}, "a name for each"),
        ({"classes": np.array([{}], object)}, "cannot be read"),
    ],
)
def test_invalid_arrays_raise_input_errors(tmp_path, changes, message):
    with pytest.raises(InputError, match=rf"data\.name: .*{message}"):
        search.check(write_study(tmp_path, **changes))
