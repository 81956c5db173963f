"""Compares compiled libraries with the Python engine, and times the compilation and the start of an export.

    python -m benchmarks.native [NETWORK ...] [--export DIR] [--graphs DIR] [--threads N] [--qemu]

The networks are those of benchmarks.contenders, unchanged and with 85% zeros. Each library has only this CPU's
kernels, unless --all-kernels is given. With --qemu, aarch64 libraries are checked in place of any timing.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import typer

from benchmarks.contenders import CALIBRATION_IMAGE_COUNT, build_int8_graphs
from benchmarks.deployed_networks import DEFAULT_NETWORKS, NETWORKS, build_network
from benchmarks.images import FIRST_TIMED_IMAGE, load_images
from layers.backends.registry import Runner
from layers.engine import target
from layers.engine.model import Model
from layers.ir.graph import INPUT, Graph
from layers.ir.output_structure import flatten_outputs
from layers.ir.serialization import GRAPH_FILE, read_graph, write_graph
from layers.native.example import write_example
from layers.native.library import build_library
from layers.native.loader import LibraryModel
from layers.native.specification import ModelSpec, select_targets
from layers.native.toolchain import find_toolchain
from search.benchmarking.host_info import get_host_info
from search.benchmarking.timer import time_interleaved

_VARIANTS = ("dense", "sparse")
_IMAGE_COUNT = 4
_FIRST_PREDICTION_SCRIPT = """
import sys, numpy, layers
model = layers.load(sys.argv[1], engine=sys.argv[2])
model(numpy.zeros((1, *model.input_shape), "float32"))
"""


def iterate_graphs(names: Sequence[str], graph_directory: Path) -> Iterator[tuple[str, Graph]]:
    """Yield each network's graphs with their labels. Those that `graph_directory` lacks are built and stored there."""
    for name in names:
        directories = [graph_directory / f"{name}-{variant}" for variant in _VARIANTS]
        if not all((directory / GRAPH_FILE).exists() for directory in directories):
            images = load_images(NETWORKS[name].image_size, CALIBRATION_IMAGE_COUNT)
            graphs = build_int8_graphs(build_network(name, images).model, images)
            for graph, directory in zip(graphs, directories, strict=True):
                directory.mkdir(parents=True, exist_ok=True)
                write_graph(graph, directory)
        for directory in directories:
            yield directory.name, read_graph(directory)


def compare_with_engine(graph: Graph, library_directory: Path, thread_count: int, round_count: int) -> str:
    """Return the latencies of the engine and the library, their ratio, and whether their outputs are identical."""
    channel_count, image_size, _ = graph.values[INPUT].shape
    images = load_images(image_size, _IMAGE_COUNT, FIRST_TIMED_IMAGE).numpy()[:, :channel_count]
    runners: dict[str, Runner] = {
        "engine": Model(graph, thread_count),
        "library": LibraryModel(library_directory, thread_count, target.NAME),
    }
    outputs = [flatten_outputs(runner(images))[0] for runner in runners.values()]
    is_identical = all(np.array_equal(*pair) for pair in zip(*outputs, strict=True))
    samples = time_interleaved(runners, list(images[:, None]), round_count, seconds=0.03)
    speedup, spread = samples["library"].compute_speedup(samples["engine"])
    return (
        f"engine {samples['engine'].latency_ms:7.3f} ms, library {samples['library'].latency_ms:7.3f} ms, "
        f"{speedup:.3f}x +- {spread:.3f}, outputs {'identical' if is_identical else 'DIFFER'}"
    )


def report_network(label: str, graph: Graph, kernel_names: Sequence[str], thread_count: int, round_count: int) -> None:
    with TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        build_library(ModelSpec(graph, thread_count=thread_count), select_targets(None, kernel_names), Path(directory))
        seconds = time.perf_counter() - start_time
        size_bytes = Path(directory, "libnet.so").stat().st_size
        comparison = compare_with_engine(graph, Path(directory), thread_count, round_count)
    print(f"{label:20}{comparison}; {size_bytes / 1e6:5.1f} MB, built in {seconds:4.1f} s", flush=True)


def report_emulated_network(label: str, graph: Graph) -> None:
    """Print how the outputs of each set of aarch64 kernels compare with those of this machine's engine."""
    targets = select_targets(target.AARCH64)
    with TemporaryDirectory() as directory:
        build_library(ModelSpec(graph), targets, Path(directory))
        write_example(ModelSpec(graph), Path(directory))
        program = link_example(Path(directory), target.AARCH64)
        for kernels in targets:
            command = ["qemu-aarch64", str(program), directory, kernels.name]
            process = subprocess.run(command, capture_output=True, text=True)
            verdicts = [line.partition(": ")[2] for line in process.stdout.splitlines()[1:]]
            print(f"{label:20}{kernels.name:14}{'; '.join(verdicts) or f'FAILED: {process.stderr}'}", flush=True)


def link_example(directory: Path, architecture: str | None = None) -> Path:
    arguments = ["-std=c99", "-O2", "-static", "example.c", "libnet.a", "-pthread", "-o", "example"]
    find_toolchain(select_targets(architecture)[0]).run_compiler(arguments, directory)
    return directory / "example"


def measure_median_seconds(command: Sequence[str | Path], repeat_count: int) -> float:
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def report_export(export: Path, round_count: int) -> None:
    """Print the time to compile `export` with a warm cache, the size of its example, and the times to start."""
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "compiled")
        command: list[str | Path] = [sys.executable, "-c", "from search.cli import main; main()", "compile", export]
        measure_median_seconds([*command, "--to", Path(temporary_directory, "first")], 1)
        print(f"{export}\n  search compile: {measure_median_seconds([*command, '--to', directory], 1):.1f} s")
        program = link_example(directory)
        print(f"  libnet.so: {(directory / 'libnet.so').stat().st_size / 1e6:.2f} MB")
        print(f"  static example: {program.stat().st_size / 1e6:.2f} MB")
        example_ms = 1e3 * measure_median_seconds([program, directory], 21)
        print(f"  static example, from start to exit: {example_ms:.1f} ms")
        for path, engine in ((directory, "library"), (export, "convsearch")):
            seconds = measure_median_seconds([sys.executable, "-c", _FIRST_PREDICTION_SCRIPT, path, engine], 5)
            print(f"  Python with engine={engine!r}, from start to exit: {seconds:.2f} s")
        print(f"  {compare_with_engine(read_graph(export), directory, 1, round_count)}", flush=True)


def main(
    networks: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(NETWORKS)}, or none.")] = None,
    export: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help="An export to time.")] = None,
    graphs: Annotated[Path, typer.Option(help="The directory for the networks' graphs.")] = Path("runs/graphs"),
    threads: Annotated[int, typer.Option(min=1)] = 1,
    has_all_kernels: Annotated[bool, typer.Option("--all-kernels", help="Build for every instruction set.")] = False,
    is_emulated: Annotated[bool, typer.Option("--qemu", help="Check aarch64's outputs.")] = False,
    rounds: Annotated[int, typer.Option(min=1)] = 15,
) -> None:
    if unknown := set(networks or ()) - {"none", *NETWORKS}:
        raise typer.BadParameter(f"expected none or any of {', '.join(NETWORKS)}, got {unknown.pop()}")
    print(get_host_info())
    if export:
        report_export(export, rounds)
    for label, graph in iterate_graphs([name for name in networks or DEFAULT_NETWORKS if name != "none"], graphs):
        if is_emulated:
            report_emulated_network(label, graph)
        else:
            report_network(label, graph, () if has_all_kernels else [target.NAME], threads, rounds)


if __name__ == "__main__":
    typer.run(main)
