"""Runs a study through the command line on an otherwise idle machine, and reports its CPU and memory usage.

python -m benchmarks.usage STUDY [OPTIONS OF search run]
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def main(arguments: list[str]) -> int:
    initial_free_bytes = psutil.virtual_memory().available
    cpu_times_before = psutil.cpu_times()
    start_time = time.monotonic()
    peak_bytes = 0
    cpu_seconds_by_pid: dict[int, float] = {}
    worker_pids: set[int] = set()
    main_thread_seconds: list[float] = []  # cumulative CPU time, sampled while Ray runs
    with subprocess.Popen([Path(sys.executable).with_name("search"), "run", *arguments]) as process:
        driver = psutil.Process(process.pid)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, initial_free_bytes - psutil.virtual_memory().available)
            with suppress(psutil.NoSuchProcess):
                children = driver.children(recursive=True)
                for child in children:
                    cpu_times = child.cpu_times()
                    cpu_seconds_by_pid[child.pid] = cpu_times.user + cpu_times.system
                    if "".join(child.cmdline()).startswith("ray::"):
                        worker_pids.add(child.pid)
                if any(child.name() == "raylet" for child in children):
                    main_thread = driver.threads()[0]
                    main_thread_seconds.append(main_thread.user_time + main_thread.system_time)
            time.sleep(1)
    wall_seconds = time.monotonic() - start_time
    cpu_times_after = psutil.cpu_times()
    seconds_by_category = {
        "idle": cpu_times_after.idle + cpu_times_after.iowait - cpu_times_before.idle - cpu_times_before.iowait,
        "Ray's own processes": sum(seconds for pid, seconds in cpu_seconds_by_pid.items() if pid not in worker_pids),
        "scheduling, storage and timing": main_thread_seconds[-1] - main_thread_seconds[0]
        if main_thread_seconds
        else 0,
    }
    core_seconds = wall_seconds * (psutil.cpu_count() or 1)
    fractions = "; ".join(f"{name} {seconds / core_seconds:.1%}" for name, seconds in seconds_by_category.items())
    print(f"{wall_seconds:.0f} s, peak memory {peak_bytes / 1e9:.1f} GB. Of the cores' time: {fractions}")
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
