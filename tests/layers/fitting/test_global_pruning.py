import pytest
import torch
from torch import nn

from layers.fitting.block_masks import compute_block_norms
from layers.fitting.global_pruning import MIN_KEPT_FRACTION, GlobalPruner, PrunableWeight


def create_weight(seed, channel_count=16, memory_format=torch.contiguous_format):
    values = torch.randn(8, channel_count, 3, 3, generator=torch.Generator().manual_seed(seed))
    weight = nn.Parameter(values.to(memory_format=memory_format))
    weight.grad = torch.ones_like(weight)
    return weight


def prune(weights, block_size, saved_cost, progress=1):
    pruner = GlobalPruner(weights, block_size, saved_cost)
    pruner.record_gradients()
    pruner.prune(progress)
    return pruner


def count_blocks(weight, block_size):
    return int(compute_block_norms(weight.detach(), block_size).count_nonzero())


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("block_size", "channel_count"), [(1, 16), (4, 16), (4, 6)])
def test_the_smallest_whole_blocks_go_when_gradients_are_equal(block_size, channel_count, memory_format):
    weight = create_weight(0, channel_count, memory_format)
    original = weight.detach().clone()
    norms = compute_block_norms(original, block_size)
    prune([PrunableWeight(weight, 1, 0.99)], block_size, saved_cost=50)
    expected_norms = norms * (norms > norms.flatten().sort().values[49])
    torch.testing.assert_close(compute_block_norms(weight.detach(), block_size), expected_norms)
    assert torch.equal(weight[weight != 0], original[weight != 0])


def test_a_large_gradient_protects_a_small_weight():
    weight = create_weight(0)
    with torch.no_grad():
        weight[0] *= 0.01
    weight.grad[0] = 1e6
    prune([PrunableWeight(weight, 1, 0.99)], 4, saved_cost=100)
    assert weight[0].all()


def test_a_slower_layer_loses_more_and_the_requested_time_is_saved():
    fast, slow = create_weight(0), create_weight(1)
    prune([PrunableWeight(fast, 1, 0.99), PrunableWeight(slow, 3, 0.99)], 4, saved_cost=400)
    removed_fast, removed_slow = (288 - count_blocks(weight, 4) for weight in (fast, slow))
    assert removed_slow > 3 * removed_fast
    assert 397 < removed_fast + 3 * removed_slow <= 400


def test_a_layer_at_its_maximum_sparsity_passes_its_share_to_the_others():
    bounded, free = create_weight(0), create_weight(1)
    prune([PrunableWeight(bounded, 2, 0.125), PrunableWeight(free, 1, 0.99)], 4, saved_cost=172)
    assert (count_blocks(bounded, 4), count_blocks(free, 4)) == (288 - 36, 288 - 100)


def test_one_training_removes_a_bounded_fraction_on_a_cubic_schedule():
    weight = create_weight(0)
    pruner = prune([PrunableWeight(weight, 1, 0.99)], 4, saved_cost=1e9, progress=0.5)
    assert 288 - count_blocks(weight, 4) == int(288 * (1 - MIN_KEPT_FRACTION) * 0.875)
    pruner.prune(1)
    with torch.no_grad():
        weight += 1  # as an optimizer's momentum would
    pruner.apply_masks()
    assert count_blocks(weight, 4) == pytest.approx(288 * MIN_KEPT_FRACTION, abs=1)
