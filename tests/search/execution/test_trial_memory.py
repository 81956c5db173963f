"""The default number of workers fits the memory of the host and of its GPUs."""

from types import SimpleNamespace

import pytest
from torch import nn

from search.config.study import BudgetSection
from search.execution.resources import NodeResources, allocate_resources
from search.execution.trial_memory import TrialMemory, count_memory_slots, estimate_trial_memory
from search.system.memory import get_available_host_bytes

GIB = 2**30


def test_estimate_covers_the_activations_of_a_larger_batch():
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
    small, large = (estimate_trial_memory(model, (3, 32, 32), batch_size).tensor_bytes for batch_size in (128, 256))
    activation_bytes = 128 * 2 * 16 * 32 * 32 * 4
    assert activation_bytes <= large - small <= 4 * activation_bytes


@pytest.mark.parametrize(
    ("host_gib", "gpu_gib", "split_gib", "expected_slots"),
    [
        (8, [], 0, 2),
        (1, [], 0, 1),
        (128, [12], 0, 3),
        (128, [12], 1, 2),  # the split is resident
        (128, [12], 5, 3),  # it is streamed
        (128, [80, 6], 0, 2),
        (5, [80], 0, 2),
    ],
)
def test_slots_fit_the_free_memory(host_gib, gpu_gib, split_gib, expected_slots, monkeypatch):
    monkeypatch.setattr("search.execution.trial_memory.get_available_host_bytes", lambda: host_gib * GIB)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (gpu_gib[device.index] * GIB, 80 * GIB))
    assert count_memory_slots(TrialMemory(2 * GIB, split_gib * GIB), tuple(range(len(gpu_gib)))) == expected_slots


@pytest.mark.parametrize("gpu_count", [0, 1])
@pytest.mark.parametrize(("budget", "slots", "expected_count"), [({}, 2, 2), ({}, 9, 4), ({"workers": 8}, 2, 8)])
def test_memory_limits_only_the_default_worker_count(budget, slots, expected_count, gpu_count):
    allocation = allocate_resources(BudgetSection(**budget), [NodeResources(16, gpu_count, slots)], "it")
    assert (allocation.worker_count, allocation.cpus) == (expected_count, 16 // expected_count)


@pytest.mark.parametrize(
    ("membership", "files", "expected_bytes"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "300", "memory.stat": ""}, 5000),
        (
            "0::/job/step",
            {"job/memory.max": "1000", "job/memory.current": "300", "job/memory.stat": "anon 250\ninactive_file 50"},
            750,
        ),
        (
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
            {
                "memory/memory.limit_in_bytes": "2000",
                "memory/memory.usage_in_bytes": "500",
                "memory/memory.stat": "total_active_file 100",
            },
            1600,
        ),
    ],
)
def test_available_memory_is_within_the_cgroup_limit(membership, files, expected_bytes, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content + "\n" if content else "")
    monkeypatch.setattr("search.system.memory._CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("search.system.memory._CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    assert get_available_host_bytes() == expected_bytes
