from itertools import count, islice

from search.training.echoing import echo_batches


def test_two_earlier_batches_follow_each_new_one():
    batches = list(islice(echo_batches(count(), 3, lambda _: 1, seed=0), 304))[4:]
    assert batches[::3] == list(range(4, 104))
    for new, first, second in zip(batches[::3], batches[1::3], batches[2::3], strict=True):
        assert first != second and new - 24 <= min(first, second) and max(first, second) < new


def test_batches_too_large_to_buffer_are_not_repeated():
    assert list(islice(echo_batches(count(), 3, lambda _: 2**28, seed=0), 20)) == list(range(20))
