"""Compares 10,000 random networks with PyTorch. An access to a guard page kills the worker and fails the check."""

import faulthandler
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

from search.system.processes import count_cores
from tests.random_networks import check_case

CASE_COUNT = 10_000


def _run_case(seed):
    """Return the names of the kernels that the case used, or {"failed"}."""
    torch.set_num_threads(1)
    faulthandler.enable()
    if seed % 1000 == 0:
        print(f"  case {seed:,}", flush=True)
    try:
        return check_case(seed)
    except Exception as error:
        print(f"  seed {seed}: {error!r:.200}", flush=True)
        return {"failed"}


def run_check(_directory):
    counts = Counter()
    with ProcessPoolExecutor(count_cores(), multiprocessing.get_context("spawn")) as pool:
        for kernel_names in pool.map(_run_case, range(CASE_COUNT), chunksize=50):
            counts.update(kernel_names)
    assert not counts["failed"], counts
    return f"{CASE_COUNT:,} cases, by kernel {dict(counts.most_common())}"
