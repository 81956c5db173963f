"""The batch size at which the Evaluator scores a model."""

import numpy as np
import pytest

from search.benchmarking.evaluation import Evaluator
from search.storage.run_directory import RunDirectory


def compute_per_image(images):
    return images.reshape(len(images), -1)[:, :2]


def compute_with_batch_statistics(images):
    return compute_per_image(images - images.mean())


def compute_single_image(images):
    return compute_per_image(images).reshape(1, 2)


@pytest.mark.parametrize(
    ("run", "expected_batch_size"),
    [(compute_per_image, 16), (compute_with_batch_statistics, 1), (compute_single_image, 1)],
)
def test_larger_batches_are_used_only_where_the_outputs_stay_identical(
    format_2_sample, monkeypatch, run, expected_batch_size
):
    monkeypatch.setattr("search.benchmarking.evaluation._MIN_BATCHED_IMAGE_COUNT", 16)
    directory = RunDirectory(format_2_sample / "run")
    batch_sizes = []

    def record_batch_size(images):
        batch_sizes.append(len(images))
        return np.asarray(run(images))

    Evaluator(directory, directory.read_config(), None, lambda: run).score_runner(record_batch_size, "validation")
    assert batch_sizes[-1] == expected_batch_size
