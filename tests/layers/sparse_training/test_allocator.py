import platform
import subprocess
import sys
from pathlib import Path

import pytest

# A new process has no free memory from other tests, which would satisfy the allocation in either mode.
SCRIPT = """
import psutil

from layers.sparse_training.allocator import retain_freed_memory

process = psutil.Process()
initial_bytes = process.memory_info().rss


def allocate_and_free():
    buffer = b"x" * 2**27
    del buffer
    print((process.memory_info().rss - initial_bytes) // 2**20)


with retain_freed_memory():
    allocate_and_free()
allocate_and_free()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallopt is specific to glibc")
def test_freed_memory_stays_resident_only_inside_the_context():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[3], text=True)
    inside_mib, after_mib = map(int, output.split())
    assert inside_mib > 100
    assert after_mib < 20
