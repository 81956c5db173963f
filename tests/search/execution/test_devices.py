"""Fitting and training on each available device, and the allocation of CPUs and GPUs. No test starts Ray."""

import subprocess
import sys

import pytest
import torch

from layers.engine.model import Model
from layers.errors import InputError
from layers.ir.serialization import read_graph
from search.config.study import BudgetSection
from search.execution.resources import (
    NodeResources,
    ResourceAllocation,
    allocate_resources,
    get_local_resources,
    grow_allocation,
    select_device,
)
from search.storage.records import TrialSpec
from search.system.gpus import find_usable_gpus
from search.training.scoring import compute_score
from search.training.trial import TrialRunner
from spaces.definition.plan import Plan
from spaces.sensitivity import ProfilingContext, measure_tables
from tests.search.conftest import TINY, prepare_run, write_file

DEVICES = ["cpu", "cuda"] if find_usable_gpus() else ["cpu"]
LAYER_CONFIGS = [
    {"family": "lcnn", "dictionary": "50%", "sparsity": 0.7, "lambda": 0.1},
    {"family": "lbc", "sparsity": 0.95},
    {"family": "lccl", "gate": "shared"},
    {"family": "lccl", "gate": "pointwise"},
    {"family": "lcnn", "sparsity": 0.5, "width": "50%"},
]


@pytest.fixture(scope="module", params=DEVICES)
def runner_and_space(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("device")
    gpu_count = 1 if request.param == "cuda" else 0
    run, resolved = prepare_run(write_file(directory, TINY.read_text()), f"budget.gpus={gpu_count}")
    return TrialRunner(run, resolved.study.project, directory, request.param), resolved.space


@pytest.mark.parametrize(("precision", "first_number"), [("fp32", 1), ("int8", 11)])
def test_model_trained_on_a_device_runs_on_the_cpu_and_resumes(runner_and_space, precision, first_number, monkeypatch):
    runner, _ = runner_and_space
    context = runner.context
    monkeypatch.setattr("search.training.quantization.MAX_CALIBRATION_DROP", -100)
    plans = [{"precision": precision, "layers": {"layer3.0.conv1": config}} for config in LAYER_CONFIGS]
    trials = [(plan, None) for plan in plans] + [(plans[0], first_number)]
    for number, (plan, parent) in enumerate(trials, first_number):
        runner.run(TrialSpec("sampler", plan, context.config.train.default_hyperparameters, 640, parent, number=number))
        model = Model(read_graph(context.directory.get_trial_path(number)))
        assert compute_score(context.task, model, context.validation, 64, 1).accuracy > 55


def test_sensitivity_tables_are_measured_on_a_device(runner_and_space):
    runner, space = runner_and_space
    context = runner.context
    images = context.calibration_images[:16]
    profiling = ProfilingContext(
        images, context.task.compute_divergence, lambda graph: {node.name: 1.0 for node in graph.nodes}
    )
    tables = measure_tables(space, context.fitter, profiling, 0, lambda _: None)
    assert all(values[0] == 0 < max(values) for values in tables.sensitivity.values() if len(values) > 1)
    assert next(context.fitter.apply(Plan()).parameters()).device == images.device


def test_training_imports_neither_ray_nor_optuna():
    code = (
        "import sys, search.pipeline.preparation, search.training.trial, search.execution.in_process; "
        "assert not {'ray', 'optuna'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("budget", "node_sizes", "expected"),
    [
        ({}, [(2, 0)], ResourceAllocation(2, 1, 0, 2)),
        ({}, [(16, 0)], ResourceAllocation(4, 4, 0, 4)),
        ({}, [(16, 1)], ResourceAllocation(4, 4, 0.25, 4)),
        ({"gpus": 0, "cpus": 4, "workers": 2}, [(16, 1)], ResourceAllocation(2, 2, 0, 8)),
        ({"workers": 3}, [(8, 1), (32, 0)], ResourceAllocation(3, 2, 0.3333, 3)),
        ({}, [(0, 0), (2, 0), (8, 0)], ResourceAllocation(6, 1, 0, 10)),
    ],
)
def test_cpus_and_gpus_are_divided_among_trials(budget, node_sizes, expected):
    nodes = [NodeResources(cpus, gpus) for cpus, gpus in node_sizes]
    assert allocate_resources(BudgetSection(**budget), nodes, "it") == expected


@pytest.mark.parametrize("key", ["cpus", "gpus", "workers"])
def test_budget_above_the_available_resources_is_rejected(key):
    with pytest.raises(InputError, match=rf"budget\.{key}: must be at most the \d .* got 5"):
        allocate_resources(BudgetSection(**{key: 5}), [NodeResources(4, 1)], "it")


@pytest.fixture
def usable_gpus(monkeypatch):
    """Make torch report three GPUs, of which those in the returned set can run an operation."""
    usable_devices = set()
    create_ones = torch.ones

    def create_ones_on_gpu(*shape, device):
        if device not in usable_devices:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return create_ones(*shape)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", create_ones_on_gpu)
    find_usable_gpus.cache_clear()
    yield usable_devices
    find_usable_gpus.cache_clear()


def test_gpus_that_fail_the_probe_are_used_by_neither_driver_nor_workers(usable_gpus):
    assert select_device(BudgetSection()).type == "cpu"
    assert allocate_resources(BudgetSection(), [get_local_resources()], "it").gpus == 0
    with pytest.raises(InputError, match="at most the 0 usable GPUs"):
        allocate_resources(BudgetSection(gpus=1), [get_local_resources()], "it")


def test_only_the_gpus_that_pass_the_probe_are_visible_to_ray(usable_gpus, monkeypatch):
    from search.execution.local import _get_gpu_environment

    usable_gpus.update({"cuda:1", "cuda:2"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,4,5")
    assert get_local_resources().gpus == 2
    assert select_device(BudgetSection()) == torch.device("cuda:1")
    assert _get_gpu_environment() == {"CUDA_VISIBLE_DEVICES": "4,5"}


@pytest.mark.parametrize(("budget", "expected_worker_count"), [({}, 6), ({"workers": 2}, 2), ({"cpus": 2}, 2)])
def test_new_node_adds_workers_within_the_budget(budget, expected_worker_count):
    budget = BudgetSection(**budget)
    initial = allocate_resources(budget, [NodeResources(2, 0)], "it")
    grown = grow_allocation(initial, budget, [NodeResources(2, 0), NodeResources(8, 0)])
    assert grown == ResourceAllocation(expected_worker_count, 1, 0, 10)
    assert grow_allocation(grown, budget, [NodeResources(1, 0)]) == grown
