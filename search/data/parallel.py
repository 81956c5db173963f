"""Processes chunks of items in forked workers, with a fixed seed for each chunk."""

import math
import multiprocessing
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from layers.errors import InputError
from search.data.source import describe_read_error, raise_errors
from search.system.processes import count_cores, die_with_parent
from search.system.seeding import seed_generators

Result = TypeVar("Result")
ProgressCallback = Callable[[float], None]  # receives the completed fraction, and may raise to cancel the work
REPORT_INTERVAL_SECONDS = 0.5
_CHUNK_SIZE = 128  # stored runs depend on it, through each chunk's seed and digest
_MIN_PARALLEL_CHUNKS = 4


def count_workers(item_count: int) -> int:
    """Return the number of processes that `map_chunks` uses for `item_count` items."""
    chunk_count = math.ceil(item_count / _CHUNK_SIZE)
    if sys.platform != "linux" or chunk_count < _MIN_PARALLEL_CHUNKS:
        return 1
    return min(count_cores(), chunk_count)


def scale_report(
    report: ProgressCallback | None, completed_count: int, stage_count: int, total_count: int
) -> ProgressCallback:
    """Return the callback for a stage of `stage_count` items, which follows `completed_count` of `total_count`."""

    def report_stage(fraction: float) -> None:
        if report:
            report((completed_count + fraction * stage_count) / total_count)

    return report_stage


def map_chunks(
    function: Callable[[Iterable[int]], Result], item_count: int, report: ProgressCallback | None = None
) -> list[Result]:
    """Return the results of `function` on consecutive chunks of `range(item_count)`, in order.

    `report` is called in this process, also within a chunk. If it raises, all workers have exited on return.
    """
    report = report or (lambda _: None)
    chunks = [range(start, min(item_count, start + _CHUNK_SIZE)) for start in range(0, item_count, _CHUNK_SIZE)]
    worker_count = count_workers(item_count)
    if worker_count > 1:
        results = _run_in_forks(function, chunks, worker_count, report)
    else:
        results = _run_serially(function, chunks, report)
    report(1.0)
    return results


def map_items(
    read_item: Callable[[int], Result], name: Callable[[int], str], item_count: int, report: ProgressCallback | None
) -> list[Result]:
    """Return the result of `read_item` for each index. Raise an InputError that names the items for which it raises."""

    def read_chunk(indices: Iterable[int]) -> tuple[list[Result], list[str]]:
        results = []
        errors = []
        with warnings.catch_warnings(action="ignore"):
            for index in indices:
                try:
                    results.append(read_item(index))
                except Exception as error:  # each of Pillow's decoders raises different types
                    errors.append(describe_read_error(name(index), error))
        return results, errors

    chunks = map_chunks(read_chunk, item_count, report)
    raise_errors([error for _, errors in chunks for error in errors])
    return [result for results, _ in chunks for result in results]


def _run_serially(
    function: Callable[[Iterable[int]], Result], chunks: list[range], report: ProgressCallback
) -> list[Result]:
    next_report_time = 0.0

    def track_items(chunk: range) -> Iterator[int]:
        nonlocal next_report_time
        for item in chunk:
            if time.monotonic() >= next_report_time:
                report(item / chunks[-1].stop)
                next_report_time = time.monotonic() + REPORT_INTERVAL_SECONDS
            yield item

    results = []
    for chunk in chunks:
        with seed_generators(chunk.start):
            results.append(function(track_items(chunk)))
    return results


def _run_in_forks(
    function: Callable[[Iterable[int]], Result], chunks: list[range], worker_count: int, report: ProgressCallback
) -> list[Result]:
    """Run the chunks in forks, since a user's data set need not survive pickling."""
    context = multiprocessing.get_context("fork")
    item_counts = context.RawArray("q", worker_count)

    def track_items(chunk: range, worker_index: int) -> Iterator[int]:
        for item in chunk:
            yield item
            item_counts[worker_index] += 1

    def run_worker(worker_index: int, sender: Connection) -> None:
        die_with_parent()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent kills its workers
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        try:
            for chunk in chunks[worker_index::worker_count]:
                with seed_generators(chunk.start):
                    sender.send((chunk.start, function(track_items(chunk, worker_index))))
        except Exception as error:  # raised again in the parent
            sender.send(error)

    workers: dict[Any, Any] = {}
    results: dict[int, Result] = {}
    with ExitStack() as cleanup:
        for worker_index in range(worker_count):
            receiver, sender = context.Pipe(duplex=False)
            cleanup.enter_context(receiver)
            with sender:
                process = context.Process(target=run_worker, args=(worker_index, sender), daemon=True)
                process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            workers[receiver] = process
        while len(results) < len(chunks):
            report(sum(item_counts) / chunks[-1].stop)
            _receive_results(workers, results)
    return [results[chunk.start] for chunk in chunks]


def _receive_results(workers: dict[Any, Any], results: dict[int, Any]) -> None:
    """Wait briefly for messages. Add them to `results`, and remove the processes that have exited from `workers`."""
    ready: list[Any] = wait(list(workers), REPORT_INTERVAL_SECONDS)
    for receiver in ready:
        try:
            message = receiver.recv()
        except EOFError:
            process = workers.pop(receiver)
            process.join()
            if process.exitcode:
                raise InputError(
                    f"a process that was reading the images exited with code {process.exitcode}. "
                    "The data set's code may have crashed, or the machine may be out of memory."
                ) from None
            continue
        if isinstance(message, Exception):
            raise message
        start, result = message
        results[start] = result
