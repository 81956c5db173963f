"""The images that a fit sees, which are augmented when they are few, and the buffer for a layer's maps of them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.fitting.effort import FitEffort
from spaces.analysis.layer_info import LayerInfo, get_channel_axis

_MIN_CROP = 0.7  # of each side


class CalibrationImages:
    """A fixed sequence: the given images, and then rounds of random crops of them. Odd rounds are mirrored."""

    def __init__(self, images: Tensor, effort: FitEffort) -> None:
        self.effort = effort
        self.originals = images
        self._count = len(images) * (effort.max_views if images.ndim == 4 else 1)
        self._crops = _draw_crops(self._count, len(images))

    def count_for_layer(self, info: LayerInfo) -> int:
        """Return how many images of the sequence the layer's fit uses."""
        return min(self._count, self.effort.count_images(info.layer.weight[0].numel(), math.prod(info.size)))

    def read(self, start: int, stop: int) -> Tensor:
        """Return a copy of that range of the sequence."""
        originals = self.originals
        batch = originals[torch.arange(start, stop, device=originals.device) % len(originals)]
        first_crop = max(start, len(originals))
        if first_crop < stop:
            sources = batch[first_crop - start :]
            grid = F.affine_grid(self._crops[first_crop:stop].to(sources), list(sources.shape), align_corners=False)
            # Bilinear interpolation would blur, and so change the statistics of the first layers.
            sources.copy_(F.grid_sample(sources, grid, "bicubic", "border", align_corners=False))
        return batch


class MapBuffer:
    """Collects a module's inputs or outputs on up to `capacity` images. A vector becomes a map of one pixel."""

    def __init__(self, capacity: int, module: nn.Module) -> None:
        self._capacity = capacity
        self._channel_axis = get_channel_axis(module)
        self._pixels = torch.empty(0)  # [image, y, x, channel]
        self._count = 0

    @property
    def maps(self) -> Tensor:
        return self._pixels[: self._count].permute(0, 3, 1, 2)

    def append(self, batch: Tensor) -> None:
        batch = batch[: self._capacity - self._count]
        pixels = batch.movedim(self._channel_axis, -1) if batch.ndim == 4 else batch[:, None, None]
        if not self._count:
            self._pixels = pixels.new_empty(self._capacity, *pixels.shape[1:], dtype=torch.float32)
        self._pixels[self._count : self._count + len(pixels)] = pixels
        self._count += len(pixels)


def _draw_crops(count: int, image_count: int) -> Tensor:
    """Return the affine matrices of `count` crops, as `F.affine_grid` takes them."""
    uniform = torch.rand(count, 2, 2, generator=torch.Generator().manual_seed(0))
    scales = _MIN_CROP + (1 - _MIN_CROP) * uniform[:, 0]
    centers = (1 - scales) * (2 * uniform[:, 1] - 1)
    scales[:, 0] *= 1 - 2 * (torch.arange(count) // image_count % 2)
    return torch.cat([torch.diag_embed(scales), centers[:, :, None]], 2)
