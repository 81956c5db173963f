"""The data for fitting one dense layer: its inputs, the outputs to reproduce, and the importance of each filter."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.convolutions import get_padding
from layers.fitting.effort import FitEffort
from layers.fitting.mixed_precision import unfold_windows


@dataclass(frozen=True)
class CalibrationData:
    conv: nn.Conv2d
    inputs: Tensor
    targets: Tensor  # the output maps to reproduce. In a sequential fit they differ from `conv(inputs)`.
    importance: Tensor  # by filter: the relative cost of an error in its output
    effort: FitEffort
    collect_norm_inputs: Callable[[], Tensor] | None = None  # of the preceding norm; lazy, since few fits need them
    cache: dict[Any, Any] = field(default_factory=dict)  # results that later fits of this layer reuse

    def sample_pixels(self, maps: Tensor) -> Tensor:
        """Return [pixel, channel, ...] at a fixed random sample of the pixels of [image, channel, y, x, ...]."""
        image_count, _, height, width = maps.shape[:4]
        sample_size = self.effort.count_patches(self.conv.weight[0].numel())
        indices = torch.randperm(image_count * height * width, generator=torch.Generator().manual_seed(0))
        indices = indices[:sample_size].to(maps.device)
        return maps[indices // (height * width), :, indices // width % height, indices % width]

    def sample_patches(self) -> Tensor:
        """Return the layer's windows at the sampled output pixels."""
        conv = self.conv
        padded = F.pad(self.inputs, *get_padding(conv))
        return self.sample_pixels(unfold_windows(padded, conv.kernel_size, conv.stride, conv.dilation)).flatten(1)

    @cached_property
    def outputs(self) -> Tensor:
        """The targets at the sampled pixels."""
        return self.sample_pixels(self.targets)
