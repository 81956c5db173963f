import pytest
import torch
from torch import nn

import spaces
from layers.fitting.mixed_precision import mixed_precision, run_inference, run_mixed_precision
from layers.modules.memory_format import select_memory_format
from tests.networks import compute_relative_error


def test_a_wide_layer_on_a_tiny_map_has_the_outputs_and_gradients_of_onednn():
    conv = nn.Conv2d(200, 160, 3, 2, 1)
    x = torch.randn(8, 200, 4, 3)
    exact = conv(x)
    with mixed_precision(x.device):
        approximate = conv(x).float()
    gradients = [torch.autograd.grad(result.square().sum(), conv.weight)[0] for result in (approximate, exact)]
    assert compute_relative_error(approximate.detach().numpy(), exact) < 0.02
    assert compute_relative_error(gradients[0].numpy(), gradients[1]) < 0.02


def test_a_fit_that_is_large_enough_for_half_precision_stays_close():
    model = nn.Sequential(nn.Conv2d(96, 16, 3, padding=1))
    x = torch.randn(32, 96, 8, 8).relu()
    student = spaces.apply(model, {"layers": {"0": {"family": "lcnn", "dictionary": "100%", "sparsity": 0}}}, x)
    assert compute_relative_error(student(x).detach().numpy(), model(x)) < 0.03


class StridedRead(nn.Module):
    """Reads its map in memory order in training mode, and optionally in eval mode."""

    def __init__(self, is_strided_in_eval):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.fc = nn.Linear(64, 2)
        self.is_strided_in_eval = is_strided_in_eval

    def forward(self, x):
        x = self.conv(x)
        if self.training or self.is_strided_in_eval:
            return self.fc(x.as_strided((len(x), 64), (64, 1)))
        return self.fc(x.flatten(1))


def test_outputs_equal_pytorch_where_channels_last_would_change_them_silently():
    model = StridedRead(is_strided_in_eval=True)
    images = torch.randn(5, 3, 6, 6)
    assert compute_relative_error(run_inference(model, images).numpy(), model(images)) < 1e-5


def test_channels_last_is_selected_only_where_both_modes_keep_their_results():
    dropout = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout())
    assert select_memory_format(dropout, (3, 6, 6)) == torch.channels_last
    assert dropout[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert dropout[1].num_batches_tracked == 0
    model = StridedRead(is_strided_in_eval=False)
    nn.init.zeros_(model.fc.weight)
    assert select_memory_format(model, (3, 6, 6)) == torch.contiguous_format
    assert model.conv.weight.is_contiguous()


def test_a_wide_layer_on_a_tiny_map_keeps_a_contiguous_batch_contiguous():
    with mixed_precision(torch.device("cpu")):
        assert nn.Conv2d(200, 160, 3, padding=1)(torch.randn(2, 200, 2, 2)).is_contiguous()


@pytest.mark.parametrize(
    "build_head", [lambda: nn.Conv2d(8, 1, 1), lambda: nn.Sequential(nn.Flatten(), nn.Linear(128, 1))]
)
def test_a_regression_near_300_is_not_rounded_to_bfloat16(build_head, monkeypatch):
    monkeypatch.setattr("layers.fitting.mixed_precision.HAS_BFLOAT16", True)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), build_head())
    nn.init.constant_([*model.parameters()][-1], 301)
    images = torch.randn(16, 3, 6, 6)
    expected = model(images)
    for output in (run_inference(model, images), run_mixed_precision(model, images)):
        assert output.dtype == torch.float32
        assert 0 < (output - expected).abs().max() < 0.02


@pytest.mark.parametrize("padding", [0, 1])
def test_a_strided_pointwise_convolution_trains_at_stride_one_with_the_same_gradients(padding):
    model = nn.Conv2d(4, 8, 1, 2, padding)
    images = torch.randn(8, 4, 15, 16)
    expected = torch.autograd.grad(model(images).square().sum(), model.weight)[0]
    layout = select_memory_format(model, (4, 15, 16))
    output = run_mixed_precision(model, images.to(memory_format=layout))
    assert output.grad_fn._saved_stride == (1, 1)  # on AVX2, the strided backward pass corrupts the heap
    assert compute_relative_error(torch.autograd.grad(output.square().sum(), model.weight)[0].numpy(), expected) < 1e-4
