"""LCNN: the plans' MACs, dictionary size and lambda, few-shot learning and transferred dictionaries."""

from itertools import chain, product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torchvision import models

import spaces
from benchmarks.papers.experiment import Experiment, Result, read_values, repeat_over_seeds
from benchmarks.papers.markdown import format_mean, format_table
from benchmarks.papers.workspace import Workspace
from spaces.analysis.complexity import count_macs
from spaces.analysis.layer_info import inspect_layers
from spaces.transforms.replacement import find_family_layers

TRAIN_IMAGES = 50_000
TEACHER_IMAGES = 100_000
BASE_CLASSES = (0, 2, 4, 6, 8)
NOVEL_CLASSES = (1, 3, 5, 7, 9)
SHOT_COUNTS = (1, 2, 4)
RESAMPLING_COUNT = 20
OLD_RATES = (0.1, 0.01)
CURVE_FRACTIONS = (0.1, 0.2, 0.4, 0.7, 1)  # of the schedule, at which the transfer experiment measures accuracy
# Each plan's model, and the factor by which the paper says that its MACs fall.
PAPER_PLANS = {
    "resnet18-fast": (models.resnet18, 29.2),
    "resnet18-accurate": (models.resnet18, 5),
    "alexnet-fast": (models.alexnet, 37.6),
    "alexnet-accurate": (models.alexnet, 3.2),
}
_PAPER_OPTIONS: dict[str, Any] = {"epsilon": 0.01, "lambda": 0.1}


def build_resnet(depth: int = 10, class_count: int = 10) -> nn.Module:
    return spaces.network(f"cifar/resnet{depth}", class_count, width=16)


def build_lookup_student(
    workspace: Workspace, model: nn.Module, seed: int, dictionary: int = 50, **options: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """Return a newly initialized student with lookups in every layer, and its plan.

    `dictionary` is a percentage of the input channels, and 0 keeps the layers dense. Without `options`, the lookups
    are pruned by the paper's threshold rule.
    """
    images = workspace.read_train_images(1)
    layer_config = {"family": "lcnn", "dictionary": f"{dictionary}%"} | (options or _PAPER_OPTIONS)
    layer_configs = dict.fromkeys(inspect_layers(model, images), layer_config)
    layer_configs["conv1"] = layer_config | {"dictionary": 3}
    plan = {"layers": layer_configs if dictionary else {}}
    return spaces.apply(model, plan, images, seed, "scratch"), plan


def count_plan_macs(workspace: Workspace, name: str) -> Result:
    build_model, _ = PAPER_PLANS[name]
    model = build_model()
    images = torch.zeros(1, 3, 224, 224)
    plan = spaces.preset(f"lcnn-{name}", model, images, pruning="top-s", s=1)
    student = spaces.apply(model, plan, images, start="scratch")
    macs = count_macs(student, images)
    dictionary_macs = sum(macs.by_module[f"{layer}.dictionary"] for layer in find_family_layers(student))
    return {"dense": count_macs(model, images).total, "dictionaries": dictionary_macs, "one": macs.total}


def train_lookup_network(workspace: Workspace, seed: int, **options: Any) -> Result:
    model = build_resnet()
    student, _ = build_lookup_student(workspace, model, seed, **options)
    workspace.train_model(student, TRAIN_IMAGES, seed)
    images = workspace.read_train_images(1)
    mac_ratio = count_macs(model, images).total / count_macs(student, images).total
    zero_percentages = [100 * layer.get_sparsity() for layer in find_family_layers(student).values()] or [0]
    return {
        "accuracy": workspace.measure_accuracy(student),
        "fewer": mac_ratio,
        "zeros": float(np.mean(zero_percentages)),
    }


def train_teacher(workspace: Workspace, dictionary: int, classes: int) -> Result:
    """Train and save a network from which the few-shot, transfer and approximation experiments start."""
    student, plan = build_lookup_student(workspace, build_resnet(10, classes), 0, dictionary)
    selected_classes = BASE_CLASSES if classes == len(BASE_CLASSES) else ()
    workspace.train_model(student, TEACHER_IMAGES, 0, workspace.open_split("train", selected_classes))
    workspace.save_model(f"teacher-{dictionary}-{classes}", plan, student)
    return {"accuracy": workspace.measure_accuracy(student, workspace.open_split("test", selected_classes))}


def train_few_shot(workspace: Workspace, dictionary: int, shots: int, old_rate: float) -> Result:
    teacher = workspace.load_model(f"teacher-{dictionary}-5", build_resnet(10, 5))
    test_split = workspace.open_split("test", NOVEL_CLASSES)
    resampling_count = max(2, round(RESAMPLING_COUNT * min(1, workspace.scale)))
    accuracies = []
    for seed in range(resampling_count):
        student = spaces.few_shot(teacher, len(NOVEL_CLASSES), workspace.read_train_images(1), seed)
        train_split = workspace.open_split("train", NOVEL_CLASSES, shots, seed)
        workspace.train_model(student, 800, seed, train_split, batch_size=20, learning_rate=0.2, old_rate=old_rate)
        accuracies.append(workspace.measure_accuracy(student, test_split))
    return {"accuracies": accuracies}


def measure_transfer_curve(workspace: Workspace, copied: bool, seed: int) -> Result:
    student, _ = build_lookup_student(workspace, build_resnet(18), seed)
    if copied:
        spaces.transfer(student, workspace.load_model("teacher-50-10", build_resnet()))
    curve: list[float] = []
    for completed_fraction in workspace.iterate_training(student, TRAIN_IMAGES, seed):
        while len(curve) < len(CURVE_FRACTIONS) and completed_fraction >= CURVE_FRACTIONS[len(curve)]:
            curve.append(workspace.measure_accuracy(student))
    return {"curve": curve}


PLAN_MACS = {name: Experiment("plan_macs", count_plan_macs, {"name": name}) for name in PAPER_PLANS}
LOOKUP_OPTIONS: dict[str, dict[str, Any]] = {
    "dense": {"dictionary": 0},
    **{f"dictionary {size}%, lambda 0.1": {"dictionary": size} | _PAPER_OPTIONS for size in (12, 25, 50, 100, 200)},
    "dictionary 50%, lambda 0": {"dictionary": 50} | _PAPER_OPTIONS | {"lambda": 0},
    "dictionary 50%, lambda 0.3": {"dictionary": 50} | _PAPER_OPTIONS | {"lambda": 0.3},
    "dictionary 50%, top-2": {"dictionary": 50, "s": 2},
    "dictionary 50%, our fade to 90% zeros": {"dictionary": 50, "sparsity": 0.9},
}
LOOKUPS = {
    name: repeat_over_seeds("lookups", train_lookup_network, 2, **options) for name, options in LOOKUP_OPTIONS.items()
}
TEACHERS = [
    Experiment("teacher", train_teacher, {"dictionary": size, "classes": class_count})
    for size, class_count in product((50, 0), (10, 5))
]
FEW_SHOT = {
    (size, old_rate): [
        Experiment("few_shot", train_few_shot, {"dictionary": size, "shots": shots, "old_rate": old_rate})
        for shots in SHOT_COUNTS
    ]
    for old_rate, size in product(OLD_RATES, (0, 50))
}
TRANSFER = {copied: repeat_over_seeds("transfer", measure_transfer_curve, 3, copied=copied) for copied in (False, True)}
FIRST_STAGE = [*TEACHERS, *PLAN_MACS.values(), *chain(*LOOKUPS.values())]
SECOND_STAGE = list(chain(*TRANSFER.values(), *FEW_SHOT.values()))


def read_transfer_curves(workspace: Workspace) -> dict[bool, NDArray[np.float64]]:
    """Return accuracies of shape (seeds, curve points), by whether the dictionaries were copied."""
    return {copied: np.array(read_values(workspace, experiments, "curve")) for copied, experiments in TRANSFER.items()}


def format_tables(workspace: Workspace) -> list[str]:
    teacher_rows = [[experiment.name, experiment.read_result(workspace)["accuracy"]] for experiment in TEACHERS]
    return [
        _format_plan_table(workspace),
        _format_lookup_table(workspace),
        format_table("Teachers", ["Run", "Accuracy"], teacher_rows),
        _format_few_shot_table(workspace),
        _format_transfer_table(workspace),
    ]


def _format_plan_table(workspace: Workspace) -> str:
    rows = []
    for name, experiment in PLAN_MACS.items():
        result = experiment.read_result(workspace)
        _, claimed_factor = PAPER_PLANS[name]
        mac_counts = (result["dense"] / claimed_factor, result["dictionaries"], result["one"])
        rows.append([name, *(f"{macs / 1e6:.1f} M, {result['dense'] / macs:.1f}x" for macs in mac_counts)])
    return format_table("LCNN plans", ["Plan", "The paper", "Dictionaries alone", "With one lookup each"], rows)


def _format_lookup_table(workspace: Workspace) -> str:
    rows = []
    for name, experiments in LOOKUPS.items():
        cells = [format_mean(read_values(workspace, experiments, key)) for key in ("accuracy", "zeros", "fewer")]
        rows.append([name, *cells])
    return format_table("LCNN sizes", ["Setting", "Accuracy", "Zeros %", "Fewer MACs"], rows)


def _format_few_shot_table(workspace: Workspace) -> str:
    rows = []
    for old_rate in OLD_RATES:
        dense = np.array(read_values(workspace, FEW_SHOT[0, old_rate], "accuracies"))
        lookup = np.array(read_values(workspace, FEW_SHOT[50, old_rate], "accuracies"))
        for name, accuracies in (("dense", dense), ("LCNN", lookup), ("paired gain", lookup - dense)):
            rows.append([name, old_rate, *map(format_mean, accuracies.tolist())])
    return format_table("Few-shot", ["Network", "Old layers' rate", *SHOT_COUNTS], rows)


def _format_transfer_table(workspace: Workspace) -> str:
    rows = []
    for copied, curves in read_transfer_curves(workspace).items():
        rows.append(["copied" if copied else "own", *map(format_mean, curves.T.tolist())])
    image_counts = [f"{round(fraction * TRAIN_IMAGES * workspace.scale):,}" for fraction in CURVE_FRACTIONS]
    return format_table("Transfer", ["Dictionaries", *image_counts], rows)
