"""Flips and shifts a batch of images, and its masks or boxes with it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from search.config.kinds import TargetKind


@dataclass(frozen=True)
class BatchTransform:
    """Each image is shifted, with its edge repeated, and may then be mirrored. The tensors have the shape (N, 1)."""

    size: tuple[int, int]
    shift_y: Tensor  # from an output pixel to its source
    shift_x: Tensor
    is_flipped: Tensor

    def move_pixels(self, pixels: Tensor) -> Tensor:
        """Transform NHWC images."""
        count, height, width, channels = pixels.shape
        device = pixels.device
        rows = (torch.arange(height, device=device) + self.shift_y).clamp_(0, height - 1)
        rows += torch.arange(count, device=device)[:, None] * height
        columns = (torch.arange(width, device=device) + self.shift_x).clamp_(0, width - 1)
        columns = torch.where(self.is_flipped, columns.flip(1), columns)
        offsets = (columns[:, :, None] * channels + torch.arange(channels, device=device)).view(count, 1, -1)
        shifted_rows = pixels.view(count * height, -1).index_select(0, rows.flatten()).view(count, height, -1)
        return shifted_rows.gather(2, offsets.expand_as(shifted_rows)).view(pixels.shape)

    def move_targets(self, targets: Any, kind: TargetKind) -> Any:
        """Transform masks and boxes. Other targets stay as they are."""
        if kind == "masks":
            return self.move_pixels(targets[..., None])[..., 0]
        if kind == "boxes":
            return [self._move_boxes(target, index) for index, target in enumerate(targets)]
        return targets

    def _move_boxes(self, target: dict[str, Tensor], index: int) -> dict[str, Tensor]:
        height, width = self.size
        x = (target["boxes"][:, 0::2] - self.shift_x[index]).clamp(0, width)
        y = (target["boxes"][:, 1::2] - self.shift_y[index]).clamp(0, height)
        x = torch.where(self.is_flipped[index], width - x.flip(1), x)
        is_visible = (x[:, 1] > x[:, 0]) & (y[:, 1] > y[:, 0])
        moved = target | {"boxes": torch.stack([x, y], 2).flatten(1)}
        return {key: values[is_visible] for key, values in moved.items()}


def draw_transform(pixels: Tensor, flip: bool, shift: bool, generator: torch.Generator) -> BatchTransform:
    """Return a transform that mirrors half of the NHWC images, and shifts each by up to a sixteenth of its width."""
    count, height, width, _ = pixels.shape
    device = pixels.device
    max_shift = max(1, width // 16) if shift else 0
    shift_y, shift_x = torch.randint(-max_shift, max_shift + 1, (2, count, 1), generator=generator, device=device)
    is_flipped = torch.zeros(count, 1, dtype=torch.bool, device=device)
    if flip:
        is_flipped = torch.rand(count, 1, generator=generator, device=device) < 0.5
    return BatchTransform((height, width), shift_y, shift_x, is_flipped)
