import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from layers.convolutions import set_padding
from layers.fitting.patch_moments import compute_patch_moments


def draw_pair(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def assert_moments_match_unfolded_patches(conv, inputs, padded):
    inputs, padded = inputs.double(), padded.double()
    targets = torch.randn(conv(inputs.float()).shape).double() + 1
    moments = compute_patch_moments(conv, inputs, targets)
    by_tap = F.unfold(padded, conv.kernel_size, conv.dilation, 0, conv.stride).mT.flatten(0, 1)
    by_tap = by_tap.unflatten(1, (conv.in_channels, -1)).mT
    assert by_tap[:, moments.taps].count_nonzero() == by_tap.count_nonzero()
    patches = by_tap[:, moments.taps].flatten(1)
    pixels = targets.permute(0, 2, 3, 1).flatten(0, 2)
    expected = torch.cov(torch.cat([patches, pixels], 1).T, correction=0)
    length = patches.shape[1]
    torch.testing.assert_close(moments.patch_mean, patches.mean(0))
    torch.testing.assert_close(moments.target_mean, pixels.mean(0))
    torch.testing.assert_close(moments.covariance, expected[:length, :length])
    torch.testing.assert_close(moments.cross_covariance, expected[length:, :length])


@given(
    kernel=draw_pair(1, 4),
    stride=draw_pair(1, 3),
    dilation=draw_pair(1, 3),
    size=draw_pair(1, 9),
    padding=st.tuples(*4 * [st.integers(0, 4)]),
    channel_count=st.sampled_from([3, 16, 16]),
)
def test_moments_match_those_of_the_unfolded_patches(kernel, stride, dilation, size, padding, channel_count):
    inputs = torch.randn(3, channel_count, *size) + 1
    padded = F.pad(inputs, padding)
    assume(all(padded.shape[2 + axis] > dilation[axis] * (kernel[axis] - 1) for axis in (0, 1)))
    conv = nn.Conv2d(channel_count, 2, kernel, stride, dilation=dilation)
    set_padding(conv, padding)
    assert_moments_match_unfolded_patches(conv, inputs, padded)


@pytest.mark.parametrize("mode", ["reflect", "circular", "replicate"])
def test_moments_include_padding_that_is_not_zero(mode):
    inputs = torch.randn(3, 16, 5, 6)
    conv = nn.Conv2d(16, 2, 3, padding=1, padding_mode=mode)
    assert_moments_match_unfolded_patches(conv, inputs, F.pad(inputs, (1, 1, 1, 1), mode))


def test_taps_that_read_only_padding_are_left_out():
    conv = nn.Conv2d(16, 2, 3, stride=2, padding=1)
    inputs = torch.randn(4, 16, 2, 2)
    assert compute_patch_moments(conv, inputs, conv(inputs).detach()).taps == [4, 5, 7, 8]
