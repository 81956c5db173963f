import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import layers  # noqa: F401  (switches off the engines' telemetry before any test imports them)
import search  # noqa: F401  (keeps Ray on loopback)

TESTS = Path(__file__).parent
# Long files run early and short ones last, so that both processes finish at about the same time. The main study follows
# the other searches, whose compiled kernels it shares.
RUN_ORDER = ("search", "test_main_study.py", "test_manual.py", "model_zoo", "layers")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# Two test processes share the cores, so an idle thread must not spin.
torch.set_num_threads(1)
gc.set_threshold(100_000)  # each full collection traverses all the libraries' objects
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["CONVSEARCH_WAIT_SECONDS"] = "0"  # the other test process keeps the CPU contended


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file in one process, for its fixtures, and all files that use `finished` in the same process."""
    finished_paths = {item.path for item in items if "finished" in item.fixturenames}
    for item in items:
        group = "finished" if item.path in finished_paths else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: (item.path not in finished_paths, get_run_position(item.path)))


def get_run_position(path):
    name = path.relative_to(TESTS).parts[0]
    return RUN_ORDER.index(name) if name in RUN_ORDER else len(RUN_ORDER)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
