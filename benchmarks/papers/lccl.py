"""LCCL: the four connections, the gate's norm and penalty, and whether fewer MACs give a lower latency."""

from itertools import chain
from typing import Any

import numpy as np
from torch import nn

import layers
import spaces
from benchmarks.papers.experiment import Experiment, Result, read_values, repeat_over_seeds
from benchmarks.papers.markdown import format_mean, format_table
from benchmarks.papers.workspace import Workspace
from layers.lowering.simulation import PRECISIONS
from search.benchmarking.timer import time_interleaved
from spaces.analysis.complexity import count_macs
from spaces.transforms.replacement import find_family_layers

NETWORK = "cifar/preact-resnet20"
SHORT_SEED_COUNT = 2
LONG_SEED_COUNT = 1
SHORT_IMAGES = 40_000
BASE_IMAGES = 250_000
LONG_IMAGES = 200_000
# The fraction of closed gates in each stage.
PLACEMENTS = {"dense": (0, 0, 0), "every stage": (0.5, 0.3, 0.25), "stages 2 and 3": (0, 0.53, 0.53)}


def evaluate_student(workspace: Workspace, student: nn.Module) -> Result:
    images = workspace.open_split("test").read_images(slice(500))
    saved_fraction = 1 - count_macs(student, images).total / count_macs(spaces.network(NETWORK), images).total
    closed_fractions = [layer.get_sparsity() for layer in find_family_layers(student).values()] or [0]
    return {
        "accuracy": workspace.measure_accuracy(student),
        "saved": 100 * saved_fraction,
        "closed": 100 * float(np.mean(closed_fractions)),
    }


def train_gated_network(workspace: Workspace, seed: int, reads: str = "", **options: Any) -> Result:
    """Train from scratch, with gates on every layer but the first, or with none if `reads` is empty.

    `reads` holds the option for a block's first and second convolutions, such as "after-before".
    """
    model = spaces.network(NETWORK)
    images = workspace.read_train_images(1)
    plan: Any = {"layers": {}}
    if reads:
        plan = spaces.preset("lccl-resnet", model, images, **options)
        first_reads, second_reads = reads.split("-")
        for name, layer_config in plan["layers"].items():
            layer_config["reads"] = second_reads if name.endswith("conv2") else first_reads
    student = spaces.apply(model, plan, images, seed, "scratch")
    workspace.train_model(student, SHORT_IMAGES, seed)
    return evaluate_student(workspace, student)


def train_base_network(workspace: Workspace, seed: int) -> Result:
    model = spaces.network(NETWORK)
    workspace.train_model(model, BASE_IMAGES, seed)
    workspace.save_model(f"base-{seed}", {}, model)
    return evaluate_student(workspace, model)


def train_first_half(workspace: Workspace, placement: str, seed: int) -> Result:
    """Continue training the base network, with steered gates in the stages that `placement` selects."""
    model = workspace.load_model(f"base-{seed}", spaces.network(NETWORK))
    layer_configs = {}
    for name, layer_config in spaces.preset("lccl-resnet", model, workspace.read_train_images(1))["layers"].items():
        stage_index = int(name.removeprefix("layer")[0]) - 1
        if sparsity := PLACEMENTS[placement][stage_index]:
            layer_configs[name] = layer_config | {"sparsity": sparsity}
    plan = {"layers": layer_configs}
    student = spaces.apply(model, plan, workspace.read_train_images(256), seed)
    workspace.train_model(student, LONG_IMAGES, seed + 100)
    workspace.save_model(f"{placement}-{seed}", plan, student)
    return evaluate_student(workspace, student)


def train_second_half(workspace: Workspace, placement: str, seed: int) -> Result:
    """Train for as many images again, with the gates at their final sparsity from the first step."""
    name = f"{placement}-{seed}"
    student = workspace.load_model(name, spaces.network(NETWORK))
    workspace.train_model(student, LONG_IMAGES, seed + 200, anneal_sparsity=False)
    workspace.save_model(f"{name}-last", workspace.directory / name / "plan.json", student)
    return evaluate_student(workspace, student)


def measure_time_saved(workspace: Workspace, seed: int) -> Result:
    """Return the percentage of the dense network's latency that each placement saves."""
    batches = [image.numpy() for image in workspace.open_split("test").read_images(slice(500)).split(1)]
    models = {name: workspace.load_model(f"{name}-{seed}-last", spaces.network(NETWORK)) for name in PLACEMENTS}
    calibration_images = workspace.read_train_images()
    saved_percentages = {}
    for precision in PRECISIONS:
        runners = {
            name: layers.compile(model, calibration_images, precision=precision) for name, model in models.items()
        }
        samples = time_interleaved(runners, batches, rounds=100, seconds=0.03)
        for name in models:
            speedup, _ = samples[name].compute_speedup(samples["dense"])
            saved_percentages[f"{name} {precision}"] = 100 - 100 / speedup
    return saved_percentages


_DEFAULT_OPTIONS: dict[str, Any] = {"norm": "learned", "reads": "after-after"}
_CONNECTIONS = ("after-after", "after-before", "before-before", "before-after")
GATE_OPTIONS: dict[str, dict[str, Any]] = {
    "dense": {},
    **{reads: _DEFAULT_OPTIONS | {"reads": reads} for reads in _CONNECTIONS},
    "pointwise": _DEFAULT_OPTIONS | {"gate": "pointwise"},
    "no norm": _DEFAULT_OPTIONS | {"norm": "none"},
    "penalty": _DEFAULT_OPTIONS | {"l1": 1e-4, "l2": 1e-4},
    "no cap": _DEFAULT_OPTIONS | {"activation": "relu"},
}
GATES = {
    name: repeat_over_seeds("gates", train_gated_network, SHORT_SEED_COUNT, **options)
    for name, options in GATE_OPTIONS.items()
}
FIRST_HALF = {
    name: repeat_over_seeds("longer", train_first_half, LONG_SEED_COUNT, placement=name) for name in PLACEMENTS
}
SECOND_HALF = {
    name: repeat_over_seeds("longest", train_second_half, LONG_SEED_COUNT, placement=name) for name in PLACEMENTS
}
FIRST_STAGE = [*repeat_over_seeds("base", train_base_network, LONG_SEED_COUNT), *chain(*GATES.values())]
SECOND_STAGE = list(chain(*FIRST_HALF.values()))
THIRD_STAGE = list(chain(*SECOND_HALF.values()))
TIMING_STAGE = repeat_over_seeds("timing", measure_time_saved, LONG_SEED_COUNT)


def format_tables(workspace: Workspace) -> list[str]:
    def format_row(name: str, experiments: list[Experiment]) -> list[str]:
        cells = [format_mean(read_values(workspace, experiments, key)) for key in ("accuracy", "closed", "saved")]
        return [name, *cells]

    def format_time_saved(placement: str, precision: str) -> str:
        macs_saved = sum(read_values(workspace, SECOND_HALF[placement], "saved"))
        if not macs_saved:
            return ""
        time_saved = read_values(workspace, TIMING_STAGE, f"{placement} {precision}")
        return f"{format_mean(time_saved)}, {sum(time_saved) / macs_saved:.0%} of it"

    header = ["Network", "Accuracy", "Closed %", "MACs saved %"]
    time_headers = [f"Time saved %, {precision}" for precision in PRECISIONS]
    final_rows = []
    for name, experiments in SECOND_HALF.items():
        time_cells = [format_time_saved(name, precision) for precision in PRECISIONS]
        final_rows.append(format_row(name, experiments) + time_cells)
    return [
        format_table("LCCL gates", header, [format_row(name, experiments) for name, experiments in GATES.items()]),
        format_table(
            "LCCL halfway", header, [format_row(name, experiments) for name, experiments in FIRST_HALF.items()]
        ),
        format_table("LCCL at length", header + time_headers, final_rows),
    ]
