"""The int8 arithmetic in PyTorch. Activations are unsigned with one scale, and weights signed with one per filter."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.ir.constraints import MAX_NARROW_WEIGHT, MAX_WEIGHT_SUM
from layers.lowering.calibration import ChannelStatistics

SIGNED_ZERO_POINT = 128
# The engine reuses a buffer only for maps with the same zero point, so few distinct ones keep more in the cache.
ZERO_POINTS = (0, 4, 8, 16, 32, 64, 96, SIGNED_ZERO_POINT, 160, 192)
_RANGE_FRACTIONS = (1.0, 0.92, 0.85, 0.77, 0.7, 0.62, 0.55, 0.47, 0.4)  # of the whole range; the scales to try
_HISTOGRAM_BINS = 512
# Larger layers are deep in a network, where neighbouring pixels differ, and would slow each training step.
_MAX_BALANCED_WEIGHTS = 150_000


def fake_quantize(tensor: Tensor, scale: float, zero_point: int) -> Tensor:
    """Quantize to uint8 and dequantize. Gradients pass straight through, except where a value is clipped."""
    return torch.fake_quantize_per_tensor_affine(tensor, scale, zero_point, 0, 255)


def quantize_weights(weight: Tensor, limits: Tensor | None, is_narrow: bool) -> tuple[Tensor, Tensor]:
    """Return integers in [-127, 127], held as floats, and each filter's scale. `limits` clips each filter first.

    Narrow weights have about seven bits, so that x86 without VNNI can multiply them at full speed with no overflow.
    """
    if limits is not None:
        weight = weight.clamp(-limits.view(-1, 1, 1, 1), limits.view(-1, 1, 1, 1))
    scale = weight.detach().flatten(1).abs().amax(1) / (MAX_NARROW_WEIGHT if is_narrow else 127)
    is_balanced = weight[0, 0].numel() > 1 and weight.numel() <= _MAX_BALANCED_WEIGHTS
    if is_narrow:
        # Rounding adds at most 2 to a sum of four weights, and balancing less than 4.
        max_sum = MAX_WEIGHT_SUM - (3.1 if is_balanced else 1.1)
        scale = torch.maximum(scale, _compute_max_weight_sums(weight.detach()) / max_sum)
    scale = torch.where(scale > 1e-32, scale, 1)
    scaled = weight / scale.view(-1, 1, 1, 1)
    rounded = _round_with_balanced_taps(scaled.detach()) if is_balanced else scaled.detach().round()
    if not scaled.requires_grad:
        return rounded, scale
    return rounded + (scaled - scaled.detach()), scale  # the straight-through estimator


def _round_with_balanced_taps(weight: Tensor) -> Tensor:
    """Round so that the errors of each channel's taps cancel, since they multiply similar pixels.

    The fewest weights are rounded the other way, and those nearest to a tie, as in SQuant (Guo et al., 2022).
    """
    rounded = weight.round()
    errors = (weight - rounded).flatten(2)
    excess = errors.sum(2, keepdim=True).round()
    ranks = (errors * excess.sign()).argsort(dim=2, descending=True).argsort(2)
    return rounded + (excess.sign() * (ranks < excess.abs())).view(weight.shape)


def _compute_max_weight_sums(weight: Tensor) -> Tensor:
    """Return each filter's largest sum of the weights of one sign whose products the engine adds in 16 bits.

    Those are two adjacent channels in each of two words, which `packing.pair_dense_words` pairs.
    """
    words = F.pad(weight.permute(0, 2, 3, 1), (0, -weight.shape[1] % 4)).flatten(1)
    pairs = F.pad(words, (0, -words.shape[1] % 8)).view(len(words), -1, 8)
    lanes = torch.eye(2, device=weight.device).repeat_interleave(2, 0).repeat(2, 1)
    return (pairs.abs() @ lanes).add_((pairs @ lanes).abs_()).flatten(1).amax(1) / 2


@torch.no_grad()
def compute_mean_error(weight: Tensor, quantized: Tensor, scale: Tensor, tap_means: Tensor) -> Tensor:
    """Return the mean amount that each filter's sum loses when `weight` is replaced by `quantized * scale`."""
    errors = torch.addcmul(weight, quantized, scale.view(-1, 1, 1, 1), value=-1)
    return (errors.reshape(len(tap_means), -1, tap_means.shape[1]) @ tap_means[:, :, None]).flatten()


def calibrate_range(maps: list[ChannelStatistics], zero_points: tuple[int, ...] = ZERO_POINTS) -> tuple[float, int]:
    """Return the scale and zero point with the least squared error on feature maps. They may clip outliers."""
    low = min(0, *(float(statistics.minimum.min()) for statistics in maps))
    high = max(1e-6, *(float(statistics.maximum.max()) for statistics in maps))
    sample = torch.cat([statistics.sample.flatten() for statistics in maps]).cpu()
    counts = sample[sample != 0].histc(_HISTOGRAM_BINS, low, high).double()  # a zero is exact
    edges = torch.linspace(low, high, _HISTOGRAM_BINS + 1, dtype=torch.float64)
    centers = (edges[:-1] + edges[1:]) / 2

    candidates = [
        (max(high / (255 - zero_point), -low / max(zero_point, 1)) * fraction, zero_point)
        for zero_point in zero_points
        for fraction in _RANGE_FRACTIONS
        if zero_point or not low
    ]
    scales, zeros = torch.tensor(candidates, dtype=torch.float64).T[:, :, None]
    clipping_errors = centers - centers.clamp(-zeros * scales, (255 - zeros) * scales)
    return candidates[int(((clipping_errors.square() + scales.square() / 12) @ counts).argmin())]
