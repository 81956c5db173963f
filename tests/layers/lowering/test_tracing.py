"""Models that plain torch.fx cannot trace give a graph that holds for any batch size, or else are rejected."""

import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.lowering.errors import UnsupportedModelError
from layers.lowering.tracing import trace_model
from tests.networks import assert_engine_agrees

SHAPE = (3, 9, 7)


class Idiom(nn.Module):
    """Applies `function` to itself and to a map of 4x9x7."""

    def __init__(self, function):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 1)
        self.halves = nn.ModuleList(nn.Conv2d(2, 2, 3, padding=1) for _ in range(2))
        self.conv = nn.Conv2d(4, 4, 1)
        self.relu = nn.ReLU(inplace=True)
        self.identity = nn.Identity()
        self.register_buffer("offset", torch.randn(1, 4, 1, 1))
        self.function = function

    def forward(self, x):
        return self.function(self, self.stem(x))


def extend_chunks(model, x):
    parts = list(x.chunk(2, 1))
    parts.extend(conv(parts[-1]) for conv in model.halves)
    return torch.cat(parts, 1)


def check_metadata(model, x):
    assert x.ndim == x.dim() == len(x.shape) == 4 and x.shape[1] == model.conv.weight.shape[1]
    assert x.dtype == torch.float32 and x.device.type == "cpu" and not x.is_cuda and torch.is_floating_point(x)
    assert x.shape == model.conv(x).shape and x.numel() > 0 and not hasattr(x, "tensors")
    return model.conv(x.to(x.device).float())


def resize_to_skip(model, x):
    small = F.max_pool2d(x, 2)
    if small.shape[2:] != x.shape[2:]:
        small = F.interpolate(small, x.shape[2:])
    return small + x


def pad_same(model, x):
    height, width = (max((math.ceil(size / 2) - 1) * 2 + 4 - size, 0) for size in x.shape[-2:])
    if min(height, width) > 0:
        x = F.pad(x, [width // 2, width - width // 2, height // 2, height - height // 2])
    return F.avg_pool2d(x, 4, 2)


def check_types(model, x):
    return model.conv(x) if isinstance(x, Tensor) and torch.is_tensor(x) and not isinstance(x, list) else -x


def add_to_alias(model, x):
    out = model.conv(x)
    alias = model.identity(out)
    out += x
    return alias * out


def change_without_assignment(model, x):
    before = model.conv(x)
    x.mul_(2).clamp_(min=-1)
    F.leaky_relu(x, 0.1, inplace=True)
    torch.sigmoid_(x)
    return x + before


def change_one_chunk(model, x):
    left, right = x.chunk(2, 1)
    left.relu_()
    return left + right


def assign_slice(model, x):
    x[:, :2] = x[:, 2:].sigmoid()
    return model.conv(x)


def add_grid(model, x):
    model.grid = torch.arange(x.shape[3], device=x.device, dtype=x.dtype)
    model.last_map = x
    return x + model.grid


def scale_batch_size(model, x):
    batch_size = count = x.size(0)
    count *= 4
    return x.view(count, -1).view(batch_size, -1)


WITHOUT_SIZE_NODES = {
    "extend_chunks": extend_chunks,
    "check_metadata": check_metadata,
    "resize_to_skip": resize_to_skip,
    "pad_same": pad_same,
    "check_types": check_types,
    "range_of_size": lambda model, x: sum(x[:, index] for index in range(x.size(1))),
    "int_of_size": lambda model, x: x.view(-1, int(x.shape[1]) * np.prod(x.shape[2:])),
    "pool_size": lambda model, x: F.max_pool2d(x, x.size(3)),
    "named_results": lambda model, x: x.max(1, keepdim=True).values,
    "iterate_channels": lambda model, x: torch.stack([2 * channel for channel in x.transpose(0, 1)], 1),
    "add_to_alias": add_to_alias,
    "read_after_relu": lambda model, x: model.relu(x) + x,
    "change_without_assignment": change_without_assignment,
    "change_one_chunk": change_one_chunk,
    "assign_slice": assign_slice,
    "add_grid": add_grid,
}
WITH_SIZE_NODES = {
    "view": lambda model, x: x.view(*x.shape[:2], -1).view(x.shape),
    "length": lambda model, x: x.reshape(len(x), x.numel() // len(x)),
    "zeros_of_shape": lambda model, x: x + torch.ones(x.shape) + torch.ones(x.size(0), 4, 1, 1) + x.new_ones(x.shape),
    "expand_buffer": lambda model, x: x + model.offset.expand(x.shape) + model.offset.repeat(x.size(0), 1, 1, 1),
    "scale_batch_size": scale_batch_size,
}
IDIOMS = WITHOUT_SIZE_NODES | WITH_SIZE_NODES


def change_through_view(model, x):
    x[:, :2].mul_(2)
    return x


def change_buffer(model, x):
    model.offset.add_(x.mean())
    return x + model.offset


REJECTED = {
    "value": (lambda model, x: x if x.sum() > 0 else -x, "control flow"),
    "item": (lambda model, x: x if x.max().item() < 100 else -x, "control flow"),
    "parameter": (lambda model, x: x if model.conv.weight.sum() > 0 else -x, "control flow"),
    # These are equal on both probe batches.
    "batch_size": (lambda model, x: x if x.size(0) < 8 else -x, "control flow"),
    "whole_shape": (lambda model, x: -x if x.shape == (1, 4, 9, 7) else x, "control flow"),
    "masked_size": (lambda model, x: x if x[x > 100].numel() == 0 else -x, "control flow"),
    "nonzero_count": (lambda model, x: x if len((x > 100).nonzero()) == 0 else -x, "control flow"),
    "micro_batches": (lambda model, x: torch.cat([model.conv(part) for part in x.split(8)]), "batch axis"),
    "range_of_batch": (lambda model, x: torch.stack([x[index] for index in range(len(x))]), "integer"),
    "change_through_view": (change_through_view, "through another view"),
    "change_buffer": (change_buffer, "changes a constant"),
}


def trace_idiom(function):
    model = Idiom(function).eval()
    return model, trace_model(model, torch.randn(1, *SHAPE))


@pytest.mark.parametrize("name", IDIOMS)
@torch.no_grad()
def test_trace_equals_the_model_at_other_batch_sizes(name):
    model, traced = trace_idiom(IDIOMS[name])
    for batch_size in (1, 5):
        images = torch.randn(batch_size, *SHAPE)
        expected = model(images)
        torch.testing.assert_close(traced(images)[0], expected)
    assert traced.graph.output_node().all_input_nodes[0].meta["shape"] == expected.shape[1:]
    has_size_nodes = any(node.target in ("size", getattr) for node in traced.graph.nodes)
    assert has_size_nodes == (name in WITH_SIZE_NODES)


@pytest.mark.parametrize(("function", "reason"), REJECTED.values(), ids=REJECTED)
def test_model_without_one_graph_for_all_batches_is_rejected(function, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        trace_idiom(function)


@pytest.mark.parametrize("name", ["extend_chunks", "resize_to_skip", "read_after_relu", "assign_slice", "add_grid"])
def test_engine_runs_the_convolutions_of_a_traced_idiom(name):
    compiled = assert_engine_agrees(Idiom(IDIOMS[name]).eval(), torch.randn(5, *SHAPE), "fp32")
    assert "stem" in [node.name for node in compiled.graph.nodes]


def test_in_place_functions_become_out_of_place():
    _, traced = trace_idiom(change_without_assignment)
    nodes = [node for node in traced.graph.nodes if node.op in ("call_method", "call_function")]
    assert [node.target for node in nodes] == ["mul", "clamp", F.leaky_relu, torch.sigmoid, operator.add]
    assert not nodes[2].kwargs["inplace"]


def test_in_place_ops_are_found_in_inference_mode():
    model = Idiom(add_to_alias).eval()
    images = torch.randn(2, *SHAPE)
    with torch.inference_mode():
        torch.testing.assert_close(trace_model(model, images)(images)[0], model(images))


def test_tracing_leaves_no_attribute_on_the_model():
    model, _ = trace_idiom(add_grid)
    assert vars(model).keys() == vars(Idiom(add_grid)).keys()
