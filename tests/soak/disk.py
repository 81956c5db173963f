"""A run on a disk that fills up repeatedly. The disk is a small tmpfs in a private mount namespace."""

import subprocess
import sys
from pathlib import Path

from tests.search.conftest import TINY, run_command
from tests.soak.running import assert_run_complete, read_completed_trials

REPOSITORY_ROOT = Path(__file__).parents[2]
_DISK_SIZES_MB = [0.1, 1.2, 2, 5, 8.5, 10, 13, 100]  # all but the last must be too small
_PLAN_COUNT = 12


def _run_on_growing_disk(mount_point):
    subprocess.run(["mount", "-t", "tmpfs", "none", mount_point], check=True)
    run_path = mount_point / "run"
    previous_trials = {}
    for size_mb in _DISK_SIZES_MB:
        subprocess.run(["mount", "-o", f"remount,size={int(size_mb * 1024)}k", mount_point], check=True)
        process = run_command("run", TINY, "--out", run_path, "--trials", _PLAN_COUNT)
        assert "Traceback" not in process.stderr, process.stderr
        trials = read_completed_trials(run_path)
        assert previous_trials.items() <= trials.items(), process.stderr
        previous_trials = trials
        if size_mb != _DISK_SIZES_MB[-1]:
            assert process.returncode == 1 and f"The disk is full: {run_path}" in process.stderr, process.stderr
            print(f"  {size_mb:g} MB, {len(trials)} trials: {process.stderr.splitlines()[-1]}", flush=True)
    assert process.returncode == 0, process.stderr
    assert_run_complete(run_path, _PLAN_COUNT)


def run_check(directory):
    mount_point = directory / "disk"
    mount_point.mkdir()
    command = ["unshare", "-rm", sys.executable, "-m", "tests.soak.disk", mount_point]
    subprocess.run(command, check=True, cwd=REPOSITORY_ROOT)
    return "each full disk was reported, and the run ended complete"


if __name__ == "__main__":
    _run_on_growing_disk(Path(sys.argv[1]))
