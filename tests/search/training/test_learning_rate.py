import pytest

from search.config.study import StudyConfig, TrainSection
from search.training.learning_rate import compute_rate_factor


def test_the_rate_follows_the_largest_need_up_to_the_full_rate():
    assert compute_rate_factor(40, divergence=0.1, pruned_fraction=0) == pytest.approx(0.2)
    assert compute_rate_factor(40, divergence=0.75, pruned_fraction=0.1) == pytest.approx(0.5)
    assert compute_rate_factor(40, divergence=0.1, pruned_fraction=0.36) == pytest.approx(0.8)
    assert compute_rate_factor(10**6, divergence=0, pruned_fraction=0) == 1


def test_a_stated_rate_and_that_of_an_earlier_run_are_used_as_they_are():
    assert TrainSection().adaptive_rate
    assert not TrainSection(learning_rate=0.01).adaptive_rate and not TrainSection(start="scratch").adaptive_rate
    identity = {"model": {"name": "a"}, "data": {"name": "b"}, "train": {"learning_rate": [0.01]}}
    train = StudyConfig.from_identity(identity).train
    assert (train.adaptive_rate, train.features) == (False, 0)
