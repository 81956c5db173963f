"""Times commonly deployed networks in int8, unchanged and with 85% zeros, against the fastest dense contender.

    python -m benchmarks.contenders [NETWORK ...] [--size N] [--batch N] [--threads N] [--variations] [--layers]

The contenders are ONNX Runtime and OpenVINO in any precision, each with its own quantizer. The sparse networks are
not trained, so this does not measure accuracy.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from torch import Tensor, nn

import layers
from benchmarks.deployed_networks import DEFAULT_NETWORKS, NETWORKS, SPARSITY, build_network, build_sparse_student
from benchmarks.images import FIRST_TIMED_IMAGE, load_images
from benchmarks.rival_cache import DEFAULT_CACHE, CacheEntry, OpenedRivals, create_cache_entry, open_exported_graph
from benchmarks.rivals import list_rivals
from layers.backends.registry import Runner
from layers.engine.model import Model
from layers.ir.graph import Graph
from layers.ir.operators import Conv, OnnxSubgraph
from layers.lowering.simulation import simulate
from search.benchmarking.host_info import get_host_info
from search.benchmarking.profiling import count_node_macs
from search.benchmarking.timer import Batch, LatencySamples, time_interleaved

CALIBRATION_IMAGE_COUNT = 8
_UNCHANGED = "ours, unchanged"
_SPARSE = f"ours, {SPARSITY:.0%} zeros"
_MIN_TIMED_IMAGE_COUNT = 8
_MAX_FINALIST_SLOWDOWN = 2  # a rival that is slower than the fastest by more than this factor is timed only once
_SLOWEST_STEP_COUNT = 12


@dataclass(frozen=True)
class Case:
    image_size: int
    batch_size: int
    thread_count: int

    def __str__(self) -> str:
        return f"{self.image_size} px, batch {self.batch_size}, {self.thread_count} thread(s)"

    def list_variations(self) -> list["Case"]:
        return [replace(self, image_size=128), replace(self, batch_size=16), replace(self, thread_count=2)]


@dataclass(frozen=True)
class Options:
    image_directory: Path | None
    cache: Path
    round_count: int
    times_onnx: bool
    prints_layers: bool


class NetworkBenchmark:
    """Times one network in several cases. Later cases are also compared with the first."""

    def __init__(self, name: str, image_size: int, options: Options) -> None:
        self._name = name
        self._options = options
        self._network = build_network(name, self._load_calibration_images(image_size))
        self._first_speedups: dict[str, float] = {}
        self._get_graphs = functools.cache(self._build_graphs)

    def fill_cache(self, case: Case) -> None:
        self._print_title(case)
        entry = self._create_cache_entry(case)
        for rival in list_rivals():
            failure = entry.prepare_rival(rival)
            print(f"  {rival.name:32}{f'FAILED: {failure}' if failure else 'cached'}", flush=True)

    def run_case(self, case: Case) -> None:
        self._print_title(case)
        image_count = max(1, _MIN_TIMED_IMAGE_COUNT // case.batch_size) * case.batch_size
        images = load_images(case.image_size, image_count, FIRST_TIMED_IMAGE, self._options.image_directory)
        batches = [batch.numpy() for batch in images.split(case.batch_size)]
        compiled = {name: Model(graph, case.thread_count) for name, graph in self._get_graphs(case.image_size).items()}
        rivals = self._create_cache_entry(case).open_rivals(case.thread_count)
        exports = OpenedRivals()
        if self._options.times_onnx:
            exports = open_exported_graph(compiled[_UNCHANGED].graph, images[: case.batch_size], case.thread_count)
        for name, failure in (rivals.failures | exports.failures).items():
            print(f"  {name:32}FAILED: {failure}")
        if not rivals.runners:
            return

        finalists = _screen_rivals(rivals.runners, batches)
        runners: dict[str, Any] = finalists | exports.runners | compiled
        samples = time_interleaved(runners, batches, self._options.round_count, seconds=0.04)
        baseline_name = min(finalists, key=lambda name: samples[name].latency_ms)
        for name, rounds in samples.items():
            line = _format_latency(name, rounds, samples[baseline_name])
            if name == baseline_name:
                line += "  the fastest dense contender"
            elif name in compiled:
                line += f"  {_describe_graph(compiled[name].graph)}"
                speedup, _ = rounds.compute_speedup(samples[baseline_name])
                if name in self._first_speedups:
                    line += f", {speedup / self._first_speedups[name]:.0%} of the first case's ratio"
                self._first_speedups.setdefault(name, speedup)
            print(line, flush=True)
        if self._options.prints_layers:
            for name, model in compiled.items():
                print_kernel_profile(name, model, batches[0])

    def _print_title(self, case: Case) -> None:
        weights = "pretrained" if self._network.is_pretrained else "random"
        print(f"\n{self._name} at {case}, {weights} weights", flush=True)

    def _load_calibration_images(self, image_size: int) -> Tensor:
        return load_images(image_size, CALIBRATION_IMAGE_COUNT, directory=self._options.image_directory)

    def _create_cache_entry(self, case: Case) -> CacheEntry:
        images = self._load_calibration_images(case.image_size)
        return create_cache_entry(self._options.cache, self._name, self._network.model, images, case.batch_size)

    def _build_graphs(self, image_size: int) -> dict[str, Graph]:
        graphs = build_int8_graphs(self._network.model, self._load_calibration_images(image_size))
        return dict(zip((_UNCHANGED, _SPARSE), graphs, strict=True))


def build_int8_graphs(model: nn.Module, images: Tensor) -> tuple[Graph, Graph]:
    """Return the graphs of the unchanged model and of its sparse student."""
    # The untrained student's outputs are noise, so their error says nothing of where it needs more precision.
    sparse = simulate(build_sparse_student(model, images), images, "int8", max_error=None)
    return layers.compile(model, images, precision="int8").graph, sparse.build_graph()


def _screen_rivals(runners: dict[str, Runner], batches: list[Batch]) -> dict[str, Runner]:
    """Time one round, and return the rivals that may be the fastest. Print the latency of the others."""
    samples = time_interleaved(runners, batches, rounds=1, seconds=0.04)
    limit_ms = _MAX_FINALIST_SLOWDOWN * min(rounds.latency_ms for rounds in samples.values())
    finalists = {}
    for name, rounds in samples.items():
        if rounds.latency_ms <= limit_ms:
            finalists[name] = runners[name]
        else:
            print(f"  {name:32}{rounds.latency_ms:9.3f} ms  (one round)")
    return finalists


def _format_latency(name: str, rounds: LatencySamples, baseline: LatencySamples) -> str:
    speedup, spread = rounds.compute_speedup(baseline)
    return f"  {name:32}{rounds.latency_ms:9.3f} ms {speedup:6.2f}x +- {spread:.2f}"


def _describe_graph(graph: Graph) -> str:
    subgraph_count = sum(isinstance(node, OnnxSubgraph) for node in graph.nodes)
    macs = count_node_macs(graph)
    fp32_names = {node.name for node in graph.nodes if isinstance(node, Conv) and not graph.values[node.source].int8}
    fp32_fraction = sum(macs[name] for name in fp32_names) / max(1, sum(macs.values()))
    return f"{subgraph_count} ONNX subgraphs, {fp32_fraction:.1%} of convolution MACs in fp32"


def print_kernel_profile(title: str, model: Model, batch: Batch) -> None:
    """Print the time of each kernel, and the slowest steps."""
    profile = model.profile(batch, repeats=9)
    times_by_kernel: dict[str, list[float]] = defaultdict(list)
    for step, step_ms in profile:
        times_by_kernel[step.kernel].append(step_ms)
    total_ms = sum(step_ms for _, step_ms in profile)
    print(f"\n  {title}: {total_ms:.3f} ms per image in {len(profile)} native steps")
    for kernel, times_ms in sorted(times_by_kernel.items(), key=lambda item: -sum(item[1])):
        print(f"    {kernel:20}{len(times_ms):4} steps {sum(times_ms):8.3f} ms {sum(times_ms) / total_ms:4.0%}")
    print("  The slowest steps:")
    for step, step_ms in sorted(profile, key=lambda item: -item[1])[:_SLOWEST_STEP_COUNT]:
        rate = f" {step.macs / step_ms / 1e6:7.1f} GMAC/s" if step.macs else ""
        print(f"    {step.node.name:48}{step.kernel:20}{step_ms:8.3f} ms{rate}")


def main(
    networks: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(NETWORKS)}.")] = None,
    size: Annotated[int | None, typer.Option(min=32, help="The image size. By default, each network's own.")] = None,
    batch: Annotated[int, typer.Option(min=1)] = 1,
    threads: Annotated[int, typer.Option(min=1)] = 1,
    variations: Annotated[bool, typer.Option("--variations", help="Add 128 px, batch 16 and two threads.")] = False,
    prints_layers: Annotated[bool, typer.Option("--layers", help="Print the engine's profile.")] = False,
    times_onnx: Annotated[bool, typer.Option("--onnx", help="Also time our ONNX export on each engine.")] = False,
    images: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help="Photographs to use.")] = None,
    cache: Annotated[Path, typer.Option(help="The directory for the rivals' model files.")] = DEFAULT_CACHE,
    fills_cache: Annotated[bool, typer.Option("--fill-cache", help="Prepare the rivals, and time nothing.")] = False,
    rounds: Annotated[int, typer.Option(min=1)] = 7,
) -> None:
    if unknown := set(networks or ()) - set(NETWORKS):
        raise typer.BadParameter(f"expected any of {', '.join(NETWORKS)}, got {unknown.pop()}")
    options = Options(images, cache, rounds, times_onnx, prints_layers)
    print(get_host_info())
    for name in networks or DEFAULT_NETWORKS:
        first_case = Case(size or NETWORKS[name].image_size, batch, threads)
        benchmark = NetworkBenchmark(name, first_case.image_size, options)
        for case in [first_case, *first_case.list_variations()] if variations else [first_case]:
            if fills_cache:
                benchmark.fill_cache(case)
            else:
                benchmark.run_case(case)


if __name__ == "__main__":
    typer.run(main)
