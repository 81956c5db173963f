"""Times `layers.compile`, and the first prediction of a new process, with a warm kernel cache."""

import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import layers
from benchmarks.images import load_images
from benchmarks.networks import build_student
from layers.ir.serialization import write_graph
from layers.lowering.simulation import PRECISIONS

_FIRST_PREDICTION_SCRIPT = """
import sys, numpy, layers
layers.load(sys.argv[1], engine="convsearch")(numpy.zeros((1, 3, 224, 224), "float32"))
"""


def _measure_median_seconds(function: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(function, number=1, repeat=3))


def report_startup() -> None:
    print("\nstartup: resnet18 at 224 px, compiled on 8 images; medians of three")
    for precision in PRECISIONS:
        for variant in ("unchanged", "lcnn-20x", "lcnn-5x"):
            student = build_student("resnet18", variant, precision)
            compile_student = partial(layers.compile, student, load_images(224, 8), 1, precision)
            with tempfile.TemporaryDirectory() as directory:
                write_graph(compile_student().graph, Path(directory))
                command = [sys.executable, "-c", _FIRST_PREDICTION_SCRIPT, directory]
                compile_seconds = _measure_median_seconds(compile_student)
                start_seconds = _measure_median_seconds(partial(subprocess.run, command, check=True))
            print(f"  {precision:5}{variant:16}compile {compile_seconds:.2f} s, first prediction {start_seconds:.2f} s")
