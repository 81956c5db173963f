"""Per-channel statistics of activations, and the int8 ranges of weights that follow from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from layers.ir.operators import Conv

SAMPLE_SIZE = 50_000
ROUNDING_VARIANCE = 1 / (12 * 127**2)  # of a rounded weight, in units of its filter's squared limit
MIN_CLIPPING_FACTOR = 3  # a filter is clipped only if that makes its rounding step this much smaller


@dataclass(frozen=True)
class ChannelStatistics:
    """Describes a feature map on the calibration images. The last axis of each tensor is the channel."""

    minimum: Tensor
    maximum: Tensor
    mean: Tensor
    variance: Tensor
    sample: Tensor  # [pixel, channel]

    @property
    def magnitude(self) -> Tensor:
        return torch.maximum(-self.minimum, self.maximum)

    def apply_gains(self, gains: Tensor | None) -> "ChannelStatistics":
        """Return the statistics after each channel is multiplied by its gain."""
        if gains is None:
            return self
        return ChannelStatistics(
            self.minimum * gains, self.maximum * gains, self.mean * gains, self.variance * gains**2, self.sample * gains
        )


def measure_channels(activations: Tensor) -> ChannelStatistics:
    """Return the statistics of an NCHW tensor."""
    pixels = activations.permute(0, 2, 3, 1).reshape(-1, activations.shape[1])
    # The stride is odd, so that the sample does not repeat the same column of each image.
    sample_stride = (pixels.numel() // SAMPLE_SIZE) | 1
    sample = pixels[::sample_stride].clone()
    mean, variance = torch.batch_norm_update_stats(pixels, None, None, 0.0)
    return ChannelStatistics(pixels.amin(0), pixels.amax(0), mean, variance, sample)


def compute_tap_moments(node: Conv, source: ChannelStatistics, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of what each weight multiplies, as [group, weight in a filter].

    `size` is the source's height and width. Padding is included: it makes even a constant channel vary.
    """
    inside_fractions = []
    for axis, output_length in enumerate(node.compute_output_size(size)):
        starts = torch.arange(output_length) * node.stride[axis] - node.padding[axis]
        positions = starts + torch.arange(node.kernel[axis])[:, None] * node.dilation[axis]
        inside_fractions.append(((positions >= 0) & (positions < size[axis])).float().mean(1))
    inside = torch.outer(*inside_fractions).flatten().to(source.mean.device)
    mean = torch.outer(source.mean, inside)
    variance = torch.outer(source.variance, inside) + torch.outer(source.mean.square(), inside * (1 - inside))
    return mean.view(node.groups, -1), variance.view(node.groups, -1)


def compute_weight_limits(weight: Tensor, tap_variance: Tensor) -> Tensor | None:
    """Return the magnitude at which to clip each filter (infinity for none), or None if no filter is clipped.

    A large weight on an input that hardly varies would take the whole range of its filter. Clipping a weight w to
    a limit L adds the variance (w - L)² v, where v is its input's. Rounding adds ROUNDING_VARIANCE L² V, where V is
    the sum over the filter's inputs. The total is least at L = w v / (v + ROUNDING_VARIANCE V).
    """
    variance = tap_variance[:, None, :]
    if (variance * MIN_CLIPPING_FACTOR > ROUNDING_VARIANCE * variance.sum(2, keepdim=True)).all():
        return None
    magnitudes = weight.abs().reshape(len(variance), -1, variance.shape[2])
    rounding_variance = ROUNDING_VARIANCE * (magnitudes.sign() @ variance.mT)
    limits = (magnitudes * variance / (variance + rounding_variance)).amax(2).flatten()
    # A filter with no varying input has a limit of NaN or 0, and is left as it is.
    is_clipped = (limits > 0) & (limits * MIN_CLIPPING_FACTOR < magnitudes.amax(2).flatten())
    return torch.where(is_clipped, limits, torch.inf) if is_clipped.any() else None
