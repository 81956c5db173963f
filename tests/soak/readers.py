"""Mutates a study, a plan, an export and a run. Each must then be read, or rejected with a ConvSearchError."""

import faulthandler
import io
import tarfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from random import Random

import torch
from PIL import Image

import search
import spaces
from layers.errors import ConvSearchError
from search.cli import deployment_output, output
from search.config.loader import read_study
from search.reporting.csv_output import format_points_csv
from tests.soak.mutation import mutate_file

SAMPLE = Path(__file__).parents[1] / "samples/format-1.tar.xz"
_EXAMPLE_STUDIES = sorted((Path(__file__).parents[2] / "studies").glob("*.yaml"))


def unpack_sample(directory):
    with tarfile.open(SAMPLE) as archive:
        archive.extractall(directory, filter="data")
    return directory


def create_readers(directory):
    """Return, by name, the files to mutate and the function that reads them. A repeated file is mutated more often."""
    unpack_sample(directory)
    export = directory / "export"
    run = directory / "run"
    model = spaces.network("cifar/resnet8", 2, width=4)
    images = torch.randn(4, 3, 32, 32)
    Image.new("L", (8, 8)).save(directory / "image.png")
    example_copies = [directory / f"example-{path.name}" for path in _EXAMPLE_STUDIES]
    for path, copy in zip(_EXAMPLE_STUDIES, example_copies, strict=True):
        copy.write_bytes(path.read_bytes())

    def inspect_run(_path):
        results = search.front(run)
        output.print_front(results, everything=True)
        output.print_family_fronts(results)
        output.print_trial(search.show(run, 3))
        format_points_csv({"run": (results.trials, results)})
        search.report(run)

    return {
        "study": (example_copies, read_study),
        "checked study": ([directory / "study.yaml"], search.check),
        "plan": ([export / "plan.json"], lambda path: spaces.apply(model, path, images)),
        "student": ([export / "plan.json", export / "model.safetensors"], lambda _: spaces.load(export, model)),
        "export": (
            [export / "manifest.json", export / "engine.safetensors", export / "engine.safetensors"],
            lambda _: search.predict(export, directory / "image.png"),
        ),
        "timed export": (
            [export / name for name in ("manifest.json", "engine.safetensors", "model.onnx")],
            lambda _: deployment_output.print_export_timings(search.bench(export)),
        ),
        "run": ([run / "run.json", run / "study.db", run / "study.db", run / "data/inputs.json"], inspect_run),
    }


def is_mutation_accepted(paths, read, seed):
    """Mutate one of `paths`, return whether `read` accepts it, and restore the file."""
    random = Random(seed)
    path = random.choice(paths)
    original_content = path.read_bytes()
    try:
        mutate_file(path, random)
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            read(path)
        return True
    except (ConvSearchError, OSError):  # the errors that the command line prints without a traceback
        return False
    finally:
        path.write_bytes(original_content)


def _locate_error(error):
    """Return the error's type, and the innermost line outside third-party code that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
    return f"{frames[-1].filename}:{frames[-1].lineno} {type(error).__name__}"


def run_check(directory, seconds=600):
    readers = create_readers(directory)
    counts = Counter()
    crash_counts = Counter()
    for name, (paths, read) in readers.items():
        deadline = time.monotonic() + seconds / len(readers)
        seed = 0
        while time.monotonic() <= deadline:
            faulthandler.dump_traceback_later(30, exit=True)
            try:
                counts["read" if is_mutation_accepted(paths, read, seed) else "rejected"] += 1
            except Exception as error:
                location = _locate_error(error)
                crash_counts[location] += 1
                if crash_counts[location] == 1:
                    print(f"  {name}, seed {seed}: {location} {error!s:.150}", flush=True)
            counts[name] += 1
            seed += 1
    faulthandler.cancel_dump_traceback_later()
    assert not crash_counts, crash_counts
    return dict(counts)
