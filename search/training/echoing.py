"""Data echoing (Choi et al., 2019): trains on each batch several times, where a batch costs as much as its step."""

from collections import deque
from collections.abc import Callable, Iterator
from random import Random
from typing import TypeVar

BatchT = TypeVar("BatchT")

_MAX_BUFFERED_BATCHES = 24
_MAX_BUFFER_BYTES = 2**29
_MIN_BUFFERED_BATCHES = 4  # repeating a batch at once would teach little


def echo_batches(
    batches: Iterator[BatchT], factor: int, get_size_bytes: Callable[[BatchT], int], seed: int
) -> Iterator[BatchT]:
    """Yield each batch, and after it `factor` - 1 of those before it, if enough of them fit in memory."""
    random = Random(seed)
    buffer: deque[BatchT] = deque()
    for batch in batches:
        yield batch
        if len(buffer) >= _MIN_BUFFERED_BATCHES:
            yield from random.sample(buffer, min(factor - 1, len(buffer)))
        capacity = min(_MAX_BUFFERED_BATCHES, _MAX_BUFFER_BYTES // get_size_bytes(batch))
        if capacity >= _MIN_BUFFERED_BATCHES and factor > 1:
            buffer.append(batch)
        if len(buffer) > capacity:
            buffer.popleft()
