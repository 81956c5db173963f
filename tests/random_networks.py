"""Generates networks from a seed, and runs them on the engine in buffers between guard pages."""

import ctypes
import mmap
from random import Random
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from layers.engine.compiler import program
from layers.engine.compiler.layout import round_up
from layers.engine.model import Model, _ExecutionContext
from layers.engine.target import CACHE_LINE_BYTES
from layers.errors import InputError
from layers.families import FAMILIES
from layers.ir.graph import INPUT, OUTPUT, Graph
from layers.ir.node import Value
from layers.ir.operators import Conv, OnnxSubgraph, Unpack
from layers.lowering.simulation import measure_rounding_noise, simulate
from tests.networks import VARIANTS, build_fitted_student, compute_relative_error, randomize_norms
from tests.random_blocks import generate_block

_MAX_FEATURE_COUNT = 100_000
_CANARY = 0xA5
_PROT_NONE = 0


class RandomCase(NamedTuple):
    student: nn.Module
    images: torch.Tensor
    precision: str
    thread_count: int
    max_error: float | None  # a small one mixes precisions


def _may_crash_torch(module, input_width):
    """Return whether a window covers only the padding of a one-column input, which can crash PyTorch."""
    return input_width == 1 and isinstance(module, nn.Conv2d) and module.padding[1] >= module.kernel_size[1]


def _generate_head(rng, features):
    feature_count = features[0].numel()
    if feature_count > 2000 or rng.random() < 0.7:
        return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features.shape[1], rng.randint(1, 20))]
    return [nn.Flatten(), nn.Linear(feature_count, rng.randint(1, 20))]


def _generate_model(rng, images):
    remaining_block_count = rng.randint(1, 4)
    modules = []
    features = images
    while remaining_block_count:
        block = generate_block(rng, features.shape[1])
        if _may_crash_torch(block[0], features.shape[3]):
            continue
        try:
            result = nn.Sequential(*block).eval()(features)
        except RuntimeError:  # the window is larger than the map
            continue
        if not 0 < result[0].numel() <= _MAX_FEATURE_COUNT:
            continue
        features = result
        modules += block
        remaining_block_count -= 1
    if rng.random() < 0.5:
        modules += _generate_head(rng, features)
    return randomize_norms(nn.Sequential(*modules))


def _generate_student(rng, model, images, precision):
    assert {config["family"] for config in VARIANTS.values()} == set(FAMILIES)
    layer_configs = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d) and module.groups == 1 and rng.random() < 0.6:
            layer_configs[name] = rng.choice(list(VARIANTS.values()))
    while True:
        try:
            return build_fitted_student(model, layer_configs, images, precision)
        except InputError as error:  # the layer does not support its variant
            [name] = [name for name in layer_configs if f"{error.key}.".startswith(f"layers.{name}.")]
            del layer_configs[name]


def generate_case(seed):
    rng = Random(seed)
    torch.manual_seed(seed)
    batch_size = rng.randint(2, 4)
    channel_count = rng.choice([1, 3, rng.randint(1, 40)])
    height = rng.randint(1, 36)
    width = rng.randint(1, 36)
    images = torch.randn(batch_size, channel_count, height, width)
    model = _generate_model(rng, images)
    precision = rng.choice(["fp32", "int8"])
    student = _generate_student(rng, model, images, precision)
    return RandomCase(
        student, images, precision, thread_count=rng.randint(1, 3), max_error=rng.choice([None, None, 0.02])
    )


class GuardedAllocator:
    """Allocates buffers that adjoin a guard page at one end, and have canary bytes up to a guard page at the other."""

    def __init__(self, align_to_end):
        self._align_to_end = align_to_end
        self._canaries = []

    def allocate_zeros(self, size_bytes, alignment=CACHE_LINE_BYTES):
        accessible_bytes = round_up(size_bytes + 1, mmap.PAGESIZE)
        mapping = np.frombuffer(mmap.mmap(-1, accessible_bytes + 2 * mmap.PAGESIZE), np.uint8)
        for guard_offset in (0, accessible_bytes + mmap.PAGESIZE):
            guard_address = ctypes.c_void_p(mapping.ctypes.data + guard_offset)
            assert ctypes.CDLL(None).mprotect(guard_address, mmap.PAGESIZE, _PROT_NONE) == 0

        accessible = mapping[mmap.PAGESIZE : -mmap.PAGESIZE]
        start = (accessible_bytes - size_bytes) // alignment * alignment if self._align_to_end else 0
        stop = start + size_bytes
        for canary in (accessible[:start], accessible[stop:]):
            canary[:] = _CANARY
            self._canaries.append(canary)
        return accessible[start:stop]

    def copy_array(self, array):
        copy = self.allocate_zeros(array.nbytes, alignment=array.itemsize).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def assert_canaries_intact(self):
        assert all((canary == _CANARY).all() for canary in self._canaries)


def _truncate_graph(graph, node_index):
    """Return a graph whose output is the feature map that the node at `node_index` computes."""
    target_index = graph.nodes[node_index].target
    values = list(graph.values)
    values[OUTPUT] = Value(values[target_index].shape, is_packed=False)
    nodes = (*graph.nodes[: node_index + 1], Unpack("", (target_index,), (OUTPUT,)))
    return Graph(tuple(values), nodes, graph.arrays)


@torch.no_grad()
def assert_nodes_match_simulation(case):
    """Compare each node on the engine's values of its inputs, so that rounding differences do not accumulate."""
    simulation = simulate(case.student, case.images, case.precision, max_error=case.max_error)
    graph = simulation.build_graph()
    tensors = {INPUT: case.images}
    for node_index, node in enumerate(graph.nodes):
        tensors.update(zip(node.targets, simulation.interpreter.run_node(node, tensors), strict=True))
        target = graph.values[node.target]
        if not target.is_packed and node.target != OUTPUT:
            continue
        compiled = Model(_truncate_graph(graph, node_index) if target.is_packed else graph, case.thread_count)
        actual = torch.from_numpy(compiled(case.images.numpy()))
        expected = tensors[node.target]
        tensors[node.target] = actual

        if target.int8:
            expected = expected.clamp(-target.zero * target.scale, (255 - target.zero) * target.scale)
        rounding_tolerance = (target.scale or 0) / 2  # a value halfway between two bytes may round either way
        # A steep gate is a small difference of large floats, so its error grows with the bias and the shift.
        max_offset = np.abs(graph.get_array(node, "affine")[1:]).max() if isinstance(node, Conv) else 0
        tolerance = rounding_tolerance + 1e-4 * expected.abs().max() + 1e-6 * (1 + max_offset)
        if target.int8 and getattr(node, "activation", None) in ("silu", "gelu", "gelu_tanh"):
            tolerance += 1.5e-4 * graph.get_gains(node).max()  # the error of their fast forms
        assert (actual - expected).abs().max() <= tolerance, node
    return compiled


@torch.no_grad()
def assert_output_matches_torch(case):
    compiled = Model(simulate(case.student, case.images, case.precision).build_graph(), case.thread_count)
    expected = case.student(case.images.clone())
    relative_noise = measure_rounding_noise(case.student, case.images) / max(float(expected.abs().max()), 1e-12)
    assert compute_relative_error(compiled(case.images.numpy()), expected) < 1e-4 + 10 * relative_noise
    return compiled


def check_case(seed):
    """Check one random network, and return the names of its kernels. Odd seeds align buffers to the upper guard."""
    case = generate_case(seed)
    allocator = GuardedAllocator(align_to_end=seed % 2 == 1)
    with patch.object(program, "aligned_zeros", allocator.allocate_zeros):
        assert_matches = assert_output_matches_torch if case.precision == "fp32" else assert_nodes_match_simulation
        compiled = assert_matches(case)
        # Run once more with the input and the output between guard pages too.
        image = case.images[:1].numpy()
        expected = compiled(image)
        output = allocator.copy_array(np.zeros_like(expected))
        compiled._run_image(_ExecutionContext(compiled._program), [allocator.copy_array(image), output])
    np.testing.assert_array_equal(output, expected)
    allocator.assert_canaries_intact()
    steps = compiled._program.steps
    has_softplus = any(getattr(module, "combine", None) is F.softplus for module in case.student.modules())
    assert has_softplus or not any(isinstance(node, OnnxSubgraph) for node in compiled.graph.nodes)
    assert steps, "the model was not traced, so no kernel ran"
    return {f"{case.precision} {step.kernel.split()[0]}" for step in steps}
