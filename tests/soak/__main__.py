"""python -m tests.soak [CHECK ...]: runs the named checks, or all of them."""

import os
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

# Each is a module whose run_check(directory) asserts its conditions and returns a summary.
CHECKS = (
    "kills",
    "signals",
    "disk",
    "memory",
    "neighbours",
    "network",
    "many",
    "manual",
    "engine",
    "arm",
    "native",
    "readers",
)

if unknown := set(sys.argv[1:]) - set(CHECKS):
    sys.exit(f"There is no check named {min(unknown)}. Choose from {', '.join(CHECKS)}.")
for name in sys.argv[1:] or CHECKS:
    with tempfile.TemporaryDirectory(prefix="soak") as directory:
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        start_time = time.monotonic()
        summary = import_module(f"tests.soak.{name}").run_check(Path(directory))
        print(f"{name} passed in {time.monotonic() - start_time:.0f} s: {summary}", flush=True)
