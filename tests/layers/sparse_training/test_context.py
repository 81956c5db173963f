import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from layers.convolutions import Anchors, SparseConv2d, apply_training_override, set_padding
from layers.fitting.block_masks import expand_blocks
from layers.fitting.mixed_precision import run_mixed_precision
from layers.sparse_training.context import SparseTraining


@torch.no_grad()
def prune_randomly(layer, density, block_size=4):
    filter_count, channel_count, *kernel = layer.weight.shape
    is_kept = torch.rand(filter_count, -(-channel_count // block_size), *kernel) < density
    layer.weight.mul_(expand_blocks(is_kept, block_size, layer.weight))
    return layer


def uses_kernels(output):
    return "SparseConvolution" in output.grad_fn.name()


def assert_matches_dense(layer, x):
    """Compare the output and all gradients with those of torch's convolution in float64."""
    reference = copy.deepcopy(layer).double()
    reference_input = x.double().requires_grad_()
    expected = reference(reference_input)
    output_gradient = torch.randn(expected.shape)
    expected_gradients = list(
        torch.autograd.grad(expected, [reference_input, *reference.parameters()], output_gradient.double())
    )
    expected_gradients[1] = expected_gradients[1] * (layer.weight != 0)
    with SparseTraining([layer], force=True):
        actual = layer(x.requires_grad_())
    gradients = torch.autograd.grad(actual, [x, *layer.parameters()], output_gradient)
    for tensor, expected_tensor in zip([actual, *gradients], [expected, *expected_gradients], strict=True):
        tolerance = 1e-5 * max(1, float(expected_tensor.detach().abs().max()))
        torch.testing.assert_close(tensor.double(), expected_tensor, rtol=0, atol=tolerance)
    assert not gradients[1][layer.weight == 0].any()
    assert gradients[1].stride() == layer.weight.stride()


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.parametrize("block_size", [1, 4])
@given(
    channel_counts=pairs(1, 37),
    kernel=pairs(1, 5),
    stride=pairs(1, 3),
    dilation=pairs(1, 3),
    padding=st.tuples(*[st.integers(0, 4)] * 4),
    extra_size=pairs(0, 9),
    image_count=st.integers(1, 70),
    density=st.sampled_from([0.3, 0.05, 0, 1]),
    has_bias=st.booleans(),
    formats=st.tuples(*[st.sampled_from([torch.channels_last, torch.contiguous_format])] * 2),
)
def test_output_and_gradients_match_the_dense_convolution(
    block_size, channel_counts, kernel, stride, dilation, padding, extra_size, image_count, density, has_bias, formats
):
    torch.manual_seed(0)
    layer = SparseConv2d(*channel_counts, kernel, stride, dilation=dilation, bias=has_bias)
    set_padding(layer, padding)
    prune_randomly(layer, density, block_size).to(memory_format=formats[0])
    height = max(1, dilation[0] * (kernel[0] - 1) + 1 - sum(padding[2:])) + extra_size[0]
    width = max(1, dilation[1] * (kernel[1] - 1) + 1 - sum(padding[:2])) + extra_size[1]
    assert_matches_dense(layer, torch.randn(image_count, channel_counts[0], height, width).to(memory_format=formats[1]))


@pytest.mark.parametrize("block_size", [1, 4])
@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("channel_count", "size", "stride"), [(24, 27, 1), (136, 7, 2), (264, 2, 1)])
def test_maps_of_several_tiles_and_slabs_match_on_any_number_of_threads(
    block_size, thread_count, channel_count, size, stride, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    layer = prune_randomly(SparseConv2d(channel_count, channel_count, 3, stride, 1), 0.1, block_size)
    assert_matches_dense(layer, torch.randn(70, channel_count, size, size))


def test_a_zero_inside_a_block_gets_no_gradient():
    layer = prune_randomly(SparseConv2d(16, 8, 3), 0.5)
    layer.weight.data[:, 5] = 0
    assert_matches_dense(layer, torch.randn(4, 16, 5, 5))


def test_refresh_removes_newly_pruned_weights_from_the_gradient():
    layer = prune_randomly(SparseConv2d(16, 8, 3), 0.5)
    x = torch.randn(4, 16, 5, 5)
    initial_mask = layer.weight != 0
    with SparseTraining([layer], force=True) as sparse:
        prune_randomly(layer, 0.5)
        [before] = torch.autograd.grad(layer(x).sum(), layer.weight)
        sparse.refresh()
        [after] = torch.autograd.grad(layer(x).sum(), layer.weight)
    assert torch.equal(before != 0, initial_mask)
    assert torch.equal(after != 0, layer.weight != 0)


def test_anchors_pass_the_gradient_to_their_input_only():
    anchors = prune_randomly(Anchors(8, 8, 3, bias=False), 0.2, 1)
    x = torch.randn(4, 8, 5, 5).to(memory_format=torch.channels_last).requires_grad_()
    [expected] = torch.autograd.grad(anchors(x).square().sum(), x)
    with SparseTraining([anchors], force=True):
        output = anchors(x)
    output.square().sum().backward()
    assert uses_kernels(output)
    assert anchors.weight.grad is None
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize(("density", "image_count", "expected"), [(0.05, 64, True), (0.95, 32, False), (0.2, 1, False)])
def test_kernels_are_used_only_for_sparse_layers_and_full_vectors(density, image_count, expected):
    layer = prune_randomly(SparseConv2d(128, 128, 3, padding=1), density)
    x = torch.randn(image_count, 128, 4, 4).to(memory_format=torch.channels_last)
    with SparseTraining([layer]):
        assert uses_kernels(layer(x)) == expected


def test_copies_traces_and_later_calls_use_the_dense_convolution():
    model = nn.Sequential(prune_randomly(SparseConv2d(8, 8, 3), 0.2))
    x = torch.randn(2, 8, 5, 5).to(memory_format=torch.channels_last)
    with SparseTraining(model.modules(), force=True):
        assert uses_kernels(model(x))
        assert not uses_kernels(copy.deepcopy(model)(x))
        assert torch.conv2d in [node.target for node in torch.fx.symbolic_trace(model).graph.nodes]
    assert not uses_kernels(model(x))


@pytest.mark.parametrize("options", [{"groups": 2}, {"padding_mode": "reflect"}, {"dtype": torch.float64}])
def test_unsupported_layers_use_the_dense_convolution(options):
    layer = prune_randomly(SparseConv2d(8, 8, 3, padding=1, **options), 0.2)
    x = torch.randn(2, 8, 5, 5, dtype=layer.weight.dtype)
    expected = layer(x)
    with SparseTraining([layer], force=True):
        assert torch.equal(layer(x), expected)


def test_a_layer_on_another_device_is_not_read():
    layer = SparseConv2d(8, 8, 3, device="meta")
    with SparseTraining([layer], force=True):
        assert layer(torch.empty(2, 8, 5, 5, device="meta")).shape == (2, 8, 3, 3)


@pytest.mark.parametrize(("shape", "message"), [((2, 7, 5, 5), "channels"), ((2, 8, 2, 5), "Kernel size")])
def test_an_input_of_the_wrong_shape_raises_the_error_of_torch(shape, message):
    layer = prune_randomly(SparseConv2d(8, 8, 3), 0.2)
    with SparseTraining([layer], force=True), pytest.raises(RuntimeError, match=message):
        layer(torch.randn(shape))


def test_tap_offsets_beyond_int32_use_the_dense_convolution():
    layer = prune_randomly(SparseConv2d(8, 8, (3, 1), padding=(2**20, 0), dilation=(2**20, 1)), 0.5)
    x = torch.randn(1, 8, 2, 4).to(memory_format=torch.channels_last)
    with SparseTraining([layer], force=True):
        assert apply_training_override(layer, x, layer.weight, layer.bias) is None


def test_a_change_of_input_size_needs_no_refresh():
    layer = prune_randomly(SparseConv2d(8, 8, 3), 0.3)
    batches = [torch.randn(3, 8, size, size) for size in (5, 8, 5)]
    with SparseTraining([layer], force=True):
        outputs = [layer(x) for x in batches]
    torch.testing.assert_close(outputs, [layer(x) for x in batches])


def test_a_contiguous_model_keeps_contiguous_outputs():
    layer = prune_randomly(SparseConv2d(8, 8, 3), 0.2)
    with SparseTraining([layer], force=True):
        assert layer(torch.randn(2, 8, 5, 5)).is_contiguous()


def test_gradients_stay_close_between_bfloat16_layers(monkeypatch):
    monkeypatch.setattr("layers.fitting.mixed_precision.HAS_BFLOAT16", True)
    layer = prune_randomly(SparseConv2d(8, 12, 3), 0.3)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), layer, nn.Conv2d(12, 6, 1), nn.Conv2d(6, 2, 1))
    x = torch.randn(4, 3, 6, 6)
    [expected] = torch.autograd.grad(model(x).square().sum(), layer.weight)
    with SparseTraining([layer], force=True):
        [actual] = torch.autograd.grad(run_mixed_precision(model, x).square().sum(), layer.weight)
    torch.testing.assert_close(actual, expected * (layer.weight != 0), rtol=0, atol=0.03 * float(expected.abs().max()))
