"""Times a long search's proposals, its report and the commands that read it, after 1,000 synthetic trials.

    python -m benchmarks.long_run STUDY RUN

RUN is a finished run of STUDY, which provides the sensitivity tables. It is not changed.
"""

import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from typing import Any

import typer

import search  # noqa: F401  (keeps Ray on loopback)
from search.algorithms.proposer import Proposer
from search.benchmarking.target import LocalTarget
from search.config.loader import read_study
from search.pipeline.resolution import ResolvedStudy, resolve_study
from search.pipeline.sensitivity_cache import TableJob, get_fits_directory
from search.storage.reader import read_run
from search.storage.records import Measurement, TrialSpec, dump_record
from search.storage.run_directory import BASELINE_TRIAL, RunDirectory
from search.storage.trial_store import TrialStore
from search.training.context import TrialContext
from spaces.sensitivity import SensitivityTables

_PROPOSAL_COUNT = 9


def measure_tables(resolved: ResolvedStudy, directory: RunDirectory, baseline_ms: float) -> SensitivityTables:
    project = resolved.study.project
    context = TrialContext(directory, project, get_fits_directory(directory))
    job = TableJob(resolved.space, context, LocalTarget(directory, project), baseline_ms, math.inf)
    while not job.is_finished:
        job.measure_step()
    tables = job.get_tables()
    assert tables
    return tables


def complete_synthetic_trial(store: TrialStore, spec: TrialSpec, baseline: dict[str, Any], random: Random) -> None:
    """Complete a trial with the baseline's stored measurement, but a random accuracy and speedup."""
    log_speedup = random.uniform(0, 5)
    changes = {
        "accuracy": baseline["accuracy"] - log_speedup - random.uniform(0, 10),
        "speedup": 2**log_speedup,
        "train_images": spec.total_image_count,
    }
    store.complete_trial(spec, Measurement.from_stored(baseline | changes))


def time_commands(run_path: Path) -> None:
    for name, *arguments in (["report"], ["front"], ["front", "--json"], ["show", "1"]):
        command = [str(Path(sys.executable).with_name("search")), name, str(run_path), *arguments]
        start_time = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        print(f"search {name} {' '.join(arguments)}: {time.perf_counter() - start_time:.2f} s")


def main(study: Path, run: Path, trials: int = 1000) -> None:
    resolved = resolve_study(read_study(study))
    source_directory = RunDirectory(run)
    results, records = read_run(source_directory)
    tables = measure_tables(resolved, source_directory, results.trials[0].latency_ms)
    baseline_record = records[BASELINE_TRIAL]
    assert baseline_record.measured
    baseline = baseline_record.measured | {"details": dump_record(baseline_record.details)}
    random = Random(0)
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = RunDirectory(Path(temporary_name))
        shutil.copy(source_directory.record_file, directory.record_file)
        shutil.copytree(source_directory.data, directory.data, ignore=shutil.ignore_patterns("*.npy"))
        store = TrialStore(directory)
        store.complete_trial(store.start_trial(baseline_record.spec), Measurement.from_stored(baseline))
        proposer = Proposer(resolved.space, resolved.study.settings, store)
        for _ in range(trials):
            random_spec, distributions = proposer.build_spec("ladder", resolved.space.sample_params(random))
            complete_synthetic_trial(store, store.start_trial(random_spec, distributions), baseline, random)

        proposer = Proposer(resolved.space, resolved.study.settings, store)  # as a resumed run creates it
        proposer.use_tables(tables)
        for index in range(_PROPOSAL_COUNT):
            start_time = time.perf_counter()
            spec = proposer.propose_trial()
            seconds = time.perf_counter() - start_time
            assert spec, "the space is too small"
            note = ", including the replay of a resumed run's trials" if index == 0 else ""
            print(f"{spec.source:8} {seconds:.2f} s{note}")
            complete_synthetic_trial(store, spec, baseline, random)
        time_commands(directory.path)


if __name__ == "__main__":
    typer.run(main)
