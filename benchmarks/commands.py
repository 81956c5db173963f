"""Times every command that does not train, in a new process and as a call in a warm process, on an idle machine.

    python -m benchmarks.commands STUDY RUN IMAGES

RUN is a finished run of STUDY, and IMAGES is a directory of image files. None of them is changed.
"""

import shutil
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import typer

import search
from search.deployment.prediction import collect_image_files


def main(study: Path, run: Path, images: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        files = collect_image_files([images])
        trial = search.front(run).front[-1].trial
        run = shutil.copytree(run, directory / "run")
        export = directory / "export"
        plot = directory / "front.png"
        # Each command's arguments, and the equivalent Python call.
        commands: dict[str, tuple[list[Any], Any]] = {
            "check": ([study], partial(search.check, study)),
            "front": ([run], partial(search.front, run)),
            "front --plot": ([plot, run], partial(search.plot, run, plot)),
            "show": ([run, trial], partial(search.show, run, trial)),
            "report": ([run], partial(search.report, run)),
            "export": ([run, "--to", export, "--trial", trial], partial(search.export, run, directory / "api", trial)),
            "predict": ([export, files[0]], partial(search.predict, export, files[0])),
            "predict --csv": ([export, images], partial(search.predict, export, images)),
            "bench": ([export, "--images", files[0]], partial(search.bench, export, images=files[0])),
            "bench --json": ([run], partial(search.bench, run)),
        }
        notes = {"predict --csv": f"{len(files):,} images", "bench": "the export", "bench --json": "the run"}
        search.check(study)  # keeps the lazy imports out of the warm timings
        for name, (arguments, call_api) in commands.items():
            command = [Path(sys.executable).with_name("search"), *name.split(), *map(str, arguments)]
            cold_seconds = timeit.timeit(partial(subprocess.run, command, capture_output=True, check=True), number=1)
            warm_seconds = timeit.timeit(call_api, number=1)
            print(f"{name:14}{cold_seconds:6.1f} s, from Python {warm_seconds:5.2f} s  {notes.get(name, '')}")


if __name__ == "__main__":
    typer.run(main)
