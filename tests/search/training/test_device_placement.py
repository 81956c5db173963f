"""Training on a fake CUDA device: no operator mixes devices, and no step makes the host wait."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn

import spaces
from layers.fitting.lookup_pruning import create_fade_hook
from layers.lowering.simulation import simulate
from search.data.preprocessing import Preprocessing
from search.data.splits import Split, get_array_path
from search.storage.records import LayerPruning, PruningSpec
from search.training.dataloader import iterate_batches
from search.training.task import Task
from search.training.teacher_cache import TeacherCache
from search.training.trainer import Trainer, TrainingConfig
from tests.fake_cuda import CPU, CUDA, use_fake_gpu
from tests.networks import VARIANTS

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the fake device would share state with a real one")

BATCH_SIZE = 8
LAYER_CONFIGS = VARIANTS | {
    "dense": {"family": "dense"},
    "lcnn-fade": {"family": "lcnn", "dictionary": "50%", "sparsity": 0.5, "lambda": 0.2},
    "lccl-penalty": {"family": "lccl", "norm": "learned", "l1": 0.01, "l2": 0.01},
}


@pytest.fixture
def gpu():
    with use_fake_gpu() as fake_gpu:
        yield fake_gpu


@pytest.fixture
def split(tmp_path):
    generator = np.random.default_rng(0)
    np.save(get_array_path(tmp_path, "train", "pixels"), generator.integers(256, size=(50, 8, 8, 3), dtype=np.uint8))
    np.save(get_array_path(tmp_path, "train", "labels"), generator.integers(4, size=50))
    return Split(tmp_path, "train", Preprocessing((3, 8, 8), (0.5,) * 3, (0.25,) * 3))


def build_student(layer_config, images):
    """Return a small network on the device of `images`, with one layer fitted there."""
    stem = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]
    body = [nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]
    model = nn.Sequential(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    return spaces.apply(model.eval().to(images.device), {"precision": "int8", "layers": {"3": layer_config}}, images)


def record_synchronizations(gpu, steps, step_count):
    """Return the synchronizations of `step_count` steps after the first, which may set things up."""
    next(steps)
    gpu.synchronizations.clear()
    assert len(list(islice(steps, step_count))) == step_count
    return list(gpu.synchronizations)


@pytest.mark.parametrize("name", LAYER_CONFIGS)
def test_float_and_int8_steps_neither_mix_devices_nor_synchronize(gpu, split, name):
    images = split.read_images(slice(32)).to(CUDA)
    student = build_student(LAYER_CONFIGS[name], images)
    initial_head = student[-1].weight.detach().cpu()
    trainer = Trainer(student, split, Task(), TrainingConfig(200 * BATCH_SIZE, 0.01, BATCH_SIZE), seed=0, block_size=4)
    assert record_synchronizations(gpu, trainer.run_steps(), 3) == []
    simulation = simulate(student, images, "int8")
    assert not simulation.lowered.tracing_error
    assert record_synchronizations(gpu, trainer.run_steps(qat_model=simulation), 2) == []
    assert {tensor.device for tensor in (*student.parameters(), *student.buffers())} == {CUDA}
    assert not torch.equal(student[-1].weight.detach().cpu(), initial_head)


def test_distillation_of_features_with_muon_and_learned_pruning_does_not_synchronize(gpu, split, tmp_path):
    images = split.read_images(slice(32)).to(CUDA)
    teacher = TeacherCache(build_student(LAYER_CONFIGS["dense"], images), split, tmp_path)
    student = build_student(LAYER_CONFIGS["lcnn-identity"], images)
    config = TrainingConfig(12 * BATCH_SIZE, 0.01, BATCH_SIZE, distillation=0.5, optimizer="muon", feature_weight=1)
    bounds = LayerPruning(parameter="sparsity", min_sparsity=0.9, max_sparsity=0.99, block_count=576, block_cost=1)
    pruning = PruningSpec(saved_cost=20, layers={"3": bounds})
    trainer = Trainer(student, split, Task(), config, seed=0, teacher=teacher, block_size=4, pruning=pruning)
    initial_sparsity = student[3].get_sparsity()
    assert record_synchronizations(gpu, trainer.run_steps(), 2) == []
    assert student[3].get_sparsity() > initial_sparsity


def test_gradual_pruning_reaches_its_sparsity_without_synchronizing(gpu):
    weight = torch.randn(8, 16, 3, 3).to(CUDA)
    prune = create_fade_hook(weight, block_size=4, sparsity=0.75, strength=0)
    gpu.synchronizations.clear()
    prune(1, 0)
    assert gpu.synchronizations == []
    assert int(weight.count_nonzero()) == weight.numel() // 4


def test_resident_split_gives_the_cpu_batches_and_is_uploaded_once(gpu, split):
    for seed in (0, 1):
        gpu.uploaded_bytes = 0
        batches = [islice(iterate_batches(split, BATCH_SIZE, Task(), seed, device), 8) for device in (CUDA, CPU)]
        for (indices, *tensors), (expected_indices, *expected_tensors) in zip(*batches, strict=True):
            assert np.array_equal(indices, expected_indices)
            assert all(tensor.is_cuda for tensor in tensors)
            torch.testing.assert_close([tensor.cpu() for tensor in tensors], expected_tensors)
        assert (gpu.uploaded_bytes > 50 * 8 * 8 * 3) == (seed == 0)


def test_split_above_the_limit_is_streamed_without_synchronizing(gpu, split, monkeypatch):
    monkeypatch.setattr("search.training.dataloader.get_free_gpu_bytes", lambda device: 2 * split.size_bytes)
    batches = iterate_batches(split, BATCH_SIZE, Task(flip=False, shift=False), 0, CUDA)
    assert record_synchronizations(gpu, batches, 2) == []
    indices, images, targets = next(batches)
    torch.testing.assert_close(images.cpu(), split.read_images(indices))
    assert targets.tolist() == split.labels[indices].tolist()
    assert gpu.uploaded_bytes < split.size_bytes


def test_fake_device_rejects_mixed_devices(gpu):
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(3, device=CUDA) * torch.ones(3)


@pytest.mark.parametrize(
    "operation",
    [
        lambda tensor: float(tensor.sum()),
        lambda tensor: tensor.cpu(),
        lambda tensor: tensor.nonzero(),
        lambda tensor: tensor[tensor > 0],
        lambda tensor: tensor[torch.tensor([0, 1])],
        lambda tensor: torch.ones(3).to(tensor.device),
    ],
)
def test_fake_device_records_synchronizations(gpu, operation):
    operation(torch.ones(3, device=CUDA))
    assert len(gpu.synchronizations) == 1
