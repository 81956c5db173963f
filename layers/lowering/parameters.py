"""The torch parameters of a graph's nodes. They are read on each use, so that gradients reach the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.convolutions import Anchors
from layers.lowering.arguments import Constant

AffineTransform = Callable[[], tuple[Tensor, Tensor]]
"""Returns a scale and a shift, each a scalar or one for each channel."""


@dataclass(frozen=True)
class Phases:
    """A transposed convolution as a convolution with filters for each phase of its output, which DepthToSpace reads."""

    taps: tuple[Tensor, Tensor]  # for each axis [phase, tap]: the layer's tap, or its kernel size for a zero weight
    channels: Tensor  # of each filter in a phase

    def expand_weight(self, weight: Tensor) -> Tensor:
        rows, columns = self.taps
        padded = F.pad(weight.transpose(0, 1), (0, 1, 0, 1))[self.channels]
        return padded[:, :, rows[:, None, :, None], columns[None, :, None, :]].permute(2, 3, 0, 1, 4, 5).flatten(0, 2)

    def expand_channels(self, values: Tensor) -> Tensor:
        return values[..., self.channels.repeat(len(self.taps[0]) ** 2)]


@dataclass
class ConvParameters:
    shape: tuple[int, ...]  # of the weights
    # None for an average pool, or a standalone batch norm, sum or activation: depthwise filters with weights of one.
    layer: nn.Conv2d | nn.ConvTranspose2d | nn.Linear | None = None
    transforms: list[AffineTransform] = field(default_factory=list)  # batch norms and the like, in order
    slopes: Constant | None = None
    pixel_factors: Tensor | None = None
    phases: Phases | None = None
    # Set by int8 calibration.
    source_gains: Tensor | None = None  # by input channel
    affine_gains: Tensor | None = None  # by filter
    activation_gains: Tensor | None = None  # by filter
    sum_ranges: Tensor | None = None
    weight_limits: Tensor | None = None  # by filter
    tap_means: Tensor | None = None  # [group, weight in a filter]
    has_narrow_weights: bool = False

    def compute_weight(self, device: torch.device) -> Tensor:
        """Return the float weights, divided by the gains of their input channels."""
        weight = torch.ones(self.shape, device=device) if self.layer is None else self.layer.weight
        weight = self.phases.expand_weight(weight) if self.phases else weight.reshape(self.shape)
        if self.source_gains is not None:
            gains = self.source_gains.view(-1, 1, self.shape[1], 1, 1)
            weight = (weight.unflatten(0, (len(gains), -1)) / gains).flatten(0, 1)
        return weight.detach() if isinstance(self.layer, Anchors) else weight

    def compute_affine(self, device: torch.device) -> Tensor:
        """Return [scale, bias, shift] by filter. A gate acts between the layer's bias and the transforms' shift."""
        scale, shift = compose_transforms(self.transforms, self._channel_count, device)
        bias = 0 if self.layer is None or self.layer.bias is None else self.layer.bias
        affine = self._expand_channels(torch.stack([scale, bias * scale, shift]))
        return affine if self.affine_gains is None else affine * self.affine_gains

    def compute_slopes(self, device: torch.device) -> Tensor:
        assert self.slopes is not None
        return self._expand_channels(self.slopes().to(device, torch.float32).expand(self._channel_count))

    @property
    def _channel_count(self) -> int:
        return self.layer.out_channels if isinstance(self.layer, nn.ConvTranspose2d) else self.shape[0]

    def _expand_channels(self, values: Tensor) -> Tensor:
        return self.phases.expand_channels(values) if self.phases else values


def compose_transforms(
    transforms: list[AffineTransform], channel_count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the scale and the shift of each channel after all `transforms`."""
    scale = torch.ones(channel_count, device=device)
    shift = torch.zeros(channel_count, device=device)
    for transform in transforms:
        factor, offset = (tensor.squeeze() for tensor in transform())
        scale = scale * factor
        shift = shift * factor + offset
    return scale, shift


def fold_norm(norm: nn.BatchNorm2d | nn.BatchNorm1d) -> tuple[Tensor, Tensor]:
    """Return the scale and the shift that a batch norm applies in eval mode."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = (norm.bias if norm.affine else 0) - norm.running_mean * scale
    return scale, shift
