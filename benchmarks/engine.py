"""Times the engine against ONNX Runtime and OpenVINO, in fp32 and int8, in interleaved rounds.

    python -m benchmarks.engine [CASE ...] [--layers]

With no CASE it runs them all. Every ratio is against the fastest external engine on the dense network, in the same
precision. The networks are fitted but not trained, so this does not measure accuracy.
"""

import logging
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
import typer
from torch import nn

import layers
from benchmarks.images import FIRST_TIMED_IMAGE, load_images
from benchmarks.networks import GATE_VARIANTS, VARIANTS, build_student, get_default_image_size, get_fitter
from benchmarks.peak import measure_peak_gmacs
from benchmarks.quantizers import quantize_with_onnxruntime
from benchmarks.startup import report_startup
from layers.backends.registry import Runner, list_installed_engines, open_onnx
from layers.engine.model import Model
from layers.ir.onnx_export import to_onnx
from layers.lowering.onnx_fallback import export_onnx
from layers.lowering.simulation import PRECISIONS
from search.benchmarking.host_info import get_host_info
from search.benchmarking.timer import Batch, LatencySamples, time_interleaved
from spaces.analysis.complexity import count_macs
from spaces.transforms.replacement import find_family_layers

RunnerKey = tuple[str, str]  # precision, and the name of a variant or of an external engine


@dataclass(frozen=True)
class Case:
    model_name: str = "resnet18"
    image_size: int | None = None
    batch_size: int = 1
    thread_count: int = 1


CASES = {
    "resnet18": Case(),
    "64px": Case(image_size=64),
    "160px": Case(image_size=160),
    "batch16": Case(batch_size=16),
    "threads2": Case(thread_count=2),
    **{name: Case(name) for name in ("resnet50", "alexnet", "vgg11", "resnet20")},
}


def open_external_runners(case: Case, dense_int8: Model, batches: list[Batch]) -> dict[RunnerKey, Runner]:
    """Return the dense network on each external engine: in fp32, in our int8 and in ONNX Runtime's int8."""
    original = export_onnx(get_fitter(case.model_name).model, torch.from_numpy(batches[0]))
    fp32_bytes = original.SerializeToString()
    quantize_static_bytes = quantize_with_onnxruntime(fp32_bytes, batches[:2], "QDQ")
    runners: dict[RunnerKey, Runner] = {}
    for engine in list_installed_engines()[1:]:
        int8_bytes = to_onnx(dense_int8.graph, engine).SerializeToString()
        runners["fp32", engine] = open_onnx(engine, fp32_bytes, case.thread_count)
        runners["int8", engine] = open_onnx(engine, int8_bytes, case.thread_count)
        runners["int8", f"{engine}, quantize_static"] = open_onnx(engine, quantize_static_bytes, case.thread_count)
    return runners


def run_case(name: str, case: Case, print_all_layers: bool, peak_gmacs: dict[str, float]) -> None:
    image_size = case.image_size or get_default_image_size(case.model_name)
    calibration_images = load_images(image_size, 8)
    timed_images = load_images(image_size, 8 * case.batch_size, FIRST_TIMED_IMAGE)
    batches = [batch.numpy() for batch in timed_images.split(case.batch_size)]
    variants = (*VARIANTS, *GATE_VARIANTS) if name == "resnet18" else VARIANTS
    students: dict[RunnerKey, nn.Module] = {}
    for precision in PRECISIONS:
        for variant in variants:
            students[precision, variant] = build_student(case.model_name, variant, precision)
    compiled = {
        (precision, variant): layers.compile(student, calibration_images, case.thread_count, precision)
        for (precision, variant), student in students.items()
    }
    external_runners = open_external_runners(case, compiled["int8", "unchanged"], batches)
    samples = time_interleaved(external_runners | compiled, batches, rounds=7, seconds=0.05)

    print(f"\n{name}: {case.model_name} at {image_size} px, batch {case.batch_size}, {case.thread_count} thread(s)")
    baselines: dict[str, LatencySamples] = {}
    for precision in PRECISIONS:
        by_engine = {key[1]: samples[key] for key in external_runners if key[0] == precision}
        baselines[precision] = min(by_engine.values(), key=lambda rounds: rounds.latency_ms)
        latencies = "; ".join(f"{engine} {rounds.latency_ms:.3g} ms" for engine, rounds in by_engine.items())
        print(f"  dense {precision}: {latencies}")
    dense_macs = count_macs(get_fitter(case.model_name).model, calibration_images).total
    for (precision, variant), student in students.items():
        model = compiled[precision, variant]
        rounds = samples[precision, variant]
        mac_ratio = dense_macs / count_macs(student, timed_images[:8]).total
        speedup, spread = rounds.compute_speedup(baselines[precision])
        line = (
            f"  {precision:5}{variant:16}{mac_ratio:5.1f}x fewer MACs {rounds.latency_ms:8.3f} ms "
            f"{speedup:6.2f}x +- {spread:.2f}  {model.workspace_bytes / 1e6:5.1f} MB"
        )
        if variant in GATE_VARIANTS:
            gated_layers = find_family_layers(student)
            closed_fraction = statistics.fmean(layer.get_sparsity() for layer in gated_layers.values())
            speedup_over_ungated, _ = rounds.compute_speedup(samples[precision, "unchanged"])
            layer_speedups = measure_layer_speedups(model, compiled[precision, "unchanged"], gated_layers, batches)
            low, median, high = np.percentile(layer_speedups, [0, 50, 100])
            line += f"  {closed_fraction:.0%} closed, {speedup_over_ungated:.2f}x our ungated network"
            line += f"; by layer {low:.2f}x to {high:.2f}x, median {median:.2f}x"
        print(line, flush=True)
    for (precision, variant), model in compiled.items():
        if print_all_layers or (name == "resnet18" and variant == "lcnn-20x"):
            print_layer_profile(f"{precision} {variant}", model, batches[0], peak_gmacs[precision] * case.thread_count)


def measure_layer_speedups(gated: Model, ungated: Model, names: Iterable[str], batches: list[Batch]) -> list[float]:
    """Return the speedup that each named layer gets from its gate, including the cost of the gate."""
    ungated_ms: dict[str, float] = defaultdict(float)
    gated_ms: dict[str, float] = defaultdict(float)
    for batch in batches:
        for totals_ms, model in ((ungated_ms, ungated), (gated_ms, gated)):
            for step, step_ms in model.profile(batch, repeats=3):
                layer_name = step.node.name.removesuffix(".cheap").removesuffix(".conv")
                totals_ms[layer_name] += step_ms
    return [ungated_ms[name] / gated_ms[name] for name in names]


def print_layer_profile(title: str, model: Model, batch: Batch, peak_gmacs: float) -> None:
    print(f"\n  {title}, by layer; the peak is {peak_gmacs:.0f} GMAC/s")
    for step, step_ms in model.profile(batch):
        rate = ""
        if step.macs:
            gmacs = step.macs / step_ms / 1e6
            rate = f"{gmacs:7.1f} GMAC/s {gmacs / peak_gmacs:4.0%}"
        print(f"    {step.node.name:36}{step.kernel:14}{step_ms:7.3f} ms {rate}")


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Any of startup, {', '.join(CASES)}.")] = None,
    print_all_layers: Annotated[bool, typer.Option("--layers", help="Print each layer of every network.")] = False,
) -> None:
    if unknown := set(cases or ()) - {"startup", *CASES}:
        raise typer.BadParameter(f"{unknown.pop()} is not a case")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    peak_gmacs = {precision: measure_peak_gmacs(precision == "int8") for precision in PRECISIONS}
    print(get_host_info())
    print("Peak of one core:", ", ".join(f"{rate:.0f} GMAC/s in {name}" for name, rate in peak_gmacs.items()))
    for name in cases or ("startup", *CASES):
        if name == "startup":
            report_startup()
        else:
            run_case(name, CASES[name], print_all_layers, peak_gmacs)


if __name__ == "__main__":
    typer.run(main)
