"""Describes the host on which a measurement is made."""

import os
import platform
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

from layers.backends.registry import list_installed_engines
from layers.engine import target as cpu
from search.storage.schemas import HostInfo


@cache
def _get_processor_name() -> str:
    """Return the CPU's model name. LLVM's name covers a whole generation."""
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    match = re.search(r"model name\s*: (.+)", cpu_info)
    return match[1] if match else platform.processor()


def get_host_info(node: str | None = None) -> HostInfo:
    """Return this host's description. `node` is its name in a cluster."""
    host: HostInfo = {
        "cpu": get_host_cpu_name(),
        "processor": _get_processor_name(),
        "cores": os.cpu_count(),
        "kernels": cpu.NAME,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {name: version(name) for name in (*list_installed_engines(), "numba")},
    }
    return {"node": node, **host} if node else host
