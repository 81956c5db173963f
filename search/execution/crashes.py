"""Records the signal that ends a Ray worker. Ray itself reports only that the connection closed."""

import faulthandler
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import ray
from ray.exceptions import RayError

from search.execution.nodes import get_local_node_id, list_live_nodes, pin_to_node
from search.execution.ray_compat import get_log_directory

_FETCH_TIMEOUT_SECONDS = 10
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",  # its spelling depends on Python's version
}


def _get_log_path(name: str) -> Path:
    return get_log_directory() / f"convsearch-{name}.crash"


@contextmanager
def record_crash(name: str) -> Iterator[TextIO]:
    """Write a fatal signal and its stack to this node's log `name`, which remains only if the process dies."""
    path = _get_log_path(name)
    with path.open("w") as log:
        faulthandler.disable()  # so that this handler is installed above Ray's own
        faulthandler.enable(log, all_threads=False)
        try:
            yield log
        finally:
            faulthandler.disable()
            path.unlink(missing_ok=True)


def _read_local_log(name: str) -> str | None:
    with suppress(FileNotFoundError):
        return _get_log_path(name).read_text(errors="replace")
    return None


def fetch_crash_log(name: str) -> str:
    """Return the log `name` from whichever node has it, or an empty string."""
    local_log = _read_local_log(name)
    if local_log is not None:
        return local_log
    remote_node_ids = [node_id for node_id in list_live_nodes() if node_id != get_local_node_id()]
    tasks = [pin_to_node(node_id, _read_local_log).remote(name) for node_id in remote_node_ids]
    finished, _ = ray.wait(tasks, num_returns=len(tasks), timeout=_FETCH_TIMEOUT_SECONDS)
    for task in finished:
        with suppress(RayError):
            if log := ray.get(task):
                return log
    return ""


def describe_crash(log: str) -> str:
    """Return the cause of a worker's death, from what `faulthandler` wrote."""
    frame = re.search(r'File "(.*)", line (\d+)', log)
    location = f", at {Path(frame[1]).name}, line {frame[2]}" if frame else ""
    for description, signal_name in _SIGNALS.items():
        if f"Fatal Python error: {description}" in log:
            return f"its worker crashed with {signal_name} in native code{location}"
    if log.startswith("Timeout"):
        return "it made no progress in a call that holds the GIL (budget.patience)"
    return (
        "its worker crashed or was killed without a fault signal: by SIGKILL, which the kernel sends when memory "
        "runs out, or by a call to exit"
    )
