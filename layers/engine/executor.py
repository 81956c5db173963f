"""Runs a table of kernel descriptors on one or more threads.

The table is [step, thread]. The calling (main) thread publishes each step in the sync buffer, runs partition 0, and
then runs each partition that no worker has claimed. So it never waits for a worker that is asleep or preempted.

Memory layout: the sync buffer has a slot of two int64 values for the main thread, an unused slot, and a slot for each
worker's partition:

    slot 0:              the current step id, and whether a call is active
    slot 1 + partition:  the last step id that was claimed, and the last that was completed

A step id is a sequence number times MAX_STEP_COUNT plus the step's index, so that it only increases.
"""

import logging
import threading
import weakref
from array import array
from collections.abc import Sequence
from queue import SimpleQueue

import numba as nb
import numpy as np
from numpy.typing import NDArray

from layers.engine.codegen.caching import compile_nogil
from layers.engine.codegen.descriptor import DESCRIPTOR_BYTES, PORT_BYTES, read_descriptor
from layers.engine.codegen.intrinsics import atomic_max, call_kernel, load_acquire, pause, read_int, store_release
from layers.engine.codegen.jit import set_cache_name

logger = logging.getLogger(__name__)

SLOT_BYTES = 128  # a pair of cache lines, which prevents false sharing
CALL_ACTIVE_OFFSET = 8  # in slot 0
COMPLETED_OFFSET = 8  # in a partition's slot
MAX_STEP_COUNT = 1 << 20
MAX_SPIN_COUNT = 20_000  # idle iterations before a worker sleeps: enough for the gap between two calls in a loop


def compute_sync_buffer_bytes(thread_count: int) -> int:
    return (thread_count + 1) * SLOT_BYTES


@nb.njit(inline="always")
def _run_descriptor(descriptor: int, workspace: int) -> None:
    op = read_descriptor(descriptor)
    if op.guard_offset == 0 or read_int(workspace + op.guard_offset) == op.guard_value:
        call_kernel(op.kernel, descriptor, workspace, workspace + op.scratch)


@nb.njit(inline="always")
def _run_if_unclaimed(
    table: int, thread_count: int, workspace: int, sync_buffer: int, step_id: int, partition: int
) -> None:
    slot = sync_buffer + (partition + 1) * SLOT_BYTES
    if load_acquire(slot) < step_id and atomic_max(slot, step_id) < step_id:
        _run_descriptor(table + (step_id % MAX_STEP_COUNT * thread_count + partition) * DESCRIPTOR_BYTES, workspace)
        store_release(slot + COMPLETED_OFFSET, step_id)


@compile_nogil(nb.void(*[nb.int64] * 9))
@set_cache_name
def run_main_thread(
    table: int,
    thread_count: int,
    workspace: int,
    sync_buffer: int,
    step_start: int,
    step_stop: int,
    image_count: int,
    batches: int,
    batch_count: int,
) -> None:
    store_release(sync_buffer + CALL_ACTIVE_OFFSET, 1)
    for image in range(image_count):
        for port in range(batch_count):
            batch = batches + 2 * port * PORT_BYTES  # its address, and then the bytes of one image
            store_release(workspace + port * PORT_BYTES, load_acquire(batch) + image * load_acquire(batch + PORT_BYTES))
        for step in range(step_start, step_stop):
            step_id = (load_acquire(sync_buffer) // MAX_STEP_COUNT + 1) * MAX_STEP_COUNT + step
            store_release(sync_buffer, step_id)
            _run_descriptor(table + step * thread_count * DESCRIPTOR_BYTES, workspace)
            for partition in range(1, thread_count):
                _run_if_unclaimed(table, thread_count, workspace, sync_buffer, step_id, partition)
            for partition in range(1, thread_count):
                while load_acquire(sync_buffer + (partition + 1) * SLOT_BYTES + COMPLETED_OFFSET) != step_id:
                    pause()
    store_release(sync_buffer + CALL_ACTIVE_OFFSET, 0)


@compile_nogil(nb.void(*[nb.int64] * 5))
@set_cache_name
def run_worker_thread(table: int, thread_count: int, workspace: int, sync_buffer: int, partition: int) -> None:
    previous_step_id = 0
    spin_count = 0
    while spin_count < MAX_SPIN_COUNT:
        step_id = load_acquire(sync_buffer)
        if step_id == previous_step_id:
            # Workers are woken only at the beginning of run(), so spin_count is reset while a call is active.
            spin_count = 0 if load_acquire(sync_buffer + CALL_ACTIVE_OFFSET) else spin_count + 1
            pause()
        else:
            _run_if_unclaimed(table, thread_count, workspace, sync_buffer, step_id, partition)
            previous_step_id = step_id
            spin_count = 0


class _Worker:
    """A daemon thread. ThreadPoolExecutor is unsuitable, since it rejects work once Python's main thread has ended."""

    def __init__(self, arguments: tuple[int, ...], buffers: object) -> None:
        self._arguments = arguments
        self._buffers = buffers  # `arguments` points into them
        self._requests: SimpleQueue[bool] = SimpleQueue()
        self._is_awake = False
        try:
            threading.Thread(target=self._serve_requests, name="convsearch", daemon=True).start()
        except RuntimeError as error:
            logger.info("Cannot start a worker thread, so the calling thread runs its partitions: %s", error)

    def wake(self) -> None:
        if not self._is_awake:
            self._is_awake = True
            self._requests.put(True)

    def stop(self) -> None:
        self._requests.put(False)

    def _serve_requests(self) -> None:
        while self._requests.get():
            run_worker_thread(*self._arguments)
            self._is_awake = False


class ParallelExecutor:
    """Runs a table in one workspace, with a thread for each of its columns. Calls must not overlap."""

    def __init__(self, table: NDArray[np.void], workspace: NDArray[np.uint8]) -> None:
        thread_count = table.shape[1]
        sync_buffer = np.zeros(compute_sync_buffer_bytes(thread_count), np.uint8)
        self._buffers = table, workspace, sync_buffer
        self._arguments = table.ctypes.data, thread_count, workspace.ctypes.data, sync_buffer.ctypes.data
        self._workers = [_Worker((*self._arguments, partition), self._buffers) for partition in range(1, thread_count)]
        for worker in self._workers:
            weakref.finalize(self, worker.stop).atexit = False

    def run(self, step_start: int, step_stop: int, batches: Sequence[NDArray[np.float32]]) -> None:
        """Run the steps in [step_start, step_stop) for each image. `batches` holds the input, and then the outputs."""
        for worker in self._workers:
            worker.wake()
        image_count = len(batches[0])
        ports = array("q", [number for batch in batches for number in (batch.ctypes.data, batch.nbytes // image_count)])
        run_main_thread(*self._arguments, step_start, step_stop, image_count, ports.buffer_info()[0], len(batches))
