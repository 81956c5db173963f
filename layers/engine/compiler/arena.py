"""Allocates and reuses the workspace's buffers."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from layers.engine.compiler.layout import round_up
from layers.engine.target import CACHE_LINE_BYTES


@dataclass(frozen=True)
class Buffer:
    offset: int  # of the first plane, in bytes from the start of the workspace
    plane_count: int
    reuse_key: Hashable


class Arena:
    """Assigns workspace offsets. A buffer is reused only for maps with the same border, which is thus filled once."""

    def __init__(self, reserved_bytes: int) -> None:
        self.size_bytes = round_up(reserved_bytes, CACHE_LINE_BYTES)
        self.fill_ranges: list[tuple[int, int, int]] = []  # start offset, stop offset, fill word
        self._free_buffers: dict[Hashable, list[Buffer]] = defaultdict(list)

    def reserve(self, size_bytes: int) -> int:
        """Return the offset of new memory that is never reused."""
        offset = self.size_bytes
        self.size_bytes += round_up(size_bytes, CACHE_LINE_BYTES)
        return offset

    def allocate(self, plane_count: int, plane_bytes: int, fill_word: int, write_pattern: Hashable) -> Buffer:
        """Return a buffer of at least `plane_count` planes. `write_pattern` identifies which words get overwritten."""
        reuse_key = plane_bytes, fill_word, write_pattern
        free_buffers = self._free_buffers[reuse_key]
        candidates = [buffer for buffer in reversed(free_buffers) if buffer.plane_count >= plane_count]
        if candidates:
            smallest = min(candidates, key=lambda buffer: buffer.plane_count)
            free_buffers.remove(smallest)
            return smallest

        # An extra leading plane is the first plane's top border.
        offset = self.reserve((plane_count + 1) * plane_bytes)
        self.fill_ranges.append((offset, self.size_bytes, fill_word))
        return Buffer(offset + plane_bytes, plane_count, reuse_key)

    def release(self, buffer: Buffer) -> None:
        self._free_buffers[buffer.reuse_key].append(buffer)
