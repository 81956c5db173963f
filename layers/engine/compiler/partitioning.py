"""Splits a step's work among threads. A partition is the range fields of one thread's kernel descriptor."""

from itertools import pairwise

from layers.engine.codegen.descriptor import KernelDescriptor
from layers.engine.compiler.layout import Layout, ceil_div
from layers.engine.target import LANES

_MIN_PIXELS_PER_THREAD = 96


def _split_range(count: int, thread_count: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Return a (start, stop) pair for each thread. No range is longer than the first."""
    unit_count = ceil_div(count, multiple)
    bounds = [min(count, ceil_div(unit_count * index, thread_count) * multiple) for index in range(thread_count + 1)]
    return list(pairwise(bounds))


def partition_rows(row_count: int, thread_count: int, multiple: int = 1) -> list[KernelDescriptor]:
    ranges = _split_range(row_count, thread_count, multiple)
    return [KernelDescriptor(row_start=start, row_stop=stop) for start, stop in ranges]


def partition_vectors(vector_count: int, thread_count: int) -> list[KernelDescriptor]:
    ranges = _split_range(vector_count, thread_count)
    return [KernelDescriptor(vector_start=start, vector_stop=stop) for start, stop in ranges]


def _should_partition_pixels(layout: Layout, thread_count: int) -> bool:
    # Partitioning by pixels is preferred, because each region then stays in one core's cache from layer to layer.
    return layout.vector_count * LANES >= _MIN_PIXELS_PER_THREAD * thread_count


def partition_planes(layout: Layout, plane_count: int, height: int, thread_count: int) -> list[KernelDescriptor]:
    """Partition a copy or a pool by pixel rows if the map is large, and otherwise by planes."""
    if _should_partition_pixels(layout, thread_count):
        ranges = _split_range(height, thread_count)
        return [KernelDescriptor(row_stop=plane_count, y_start=start, y_stop=stop) for start, stop in ranges]
    return [partition | KernelDescriptor(y_stop=height) for partition in partition_rows(plane_count, thread_count)]


def partition_convolution(
    layout: Layout, row_count: int, row_multiple: int, thread_count: int
) -> list[KernelDescriptor]:
    """Partition a convolution by vectors if the map is large or the rows are few, and otherwise by rows."""
    if _should_partition_pixels(layout, thread_count) or row_count < row_multiple * thread_count:
        partitions = partition_vectors(layout.vector_count, thread_count)
    else:
        partitions = partition_rows(row_count, thread_count, row_multiple)
    full_range = KernelDescriptor(row_stop=row_count, vector_stop=layout.vector_count)
    return [full_range | partition for partition in partitions]
