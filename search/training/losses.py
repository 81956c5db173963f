"""The built-in losses, and the measures of how far a student's outputs are from its teacher's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from search.config.kinds import OutputKind
from search.data.geometry import IGNORED_PIXEL
from search.models.output_kinds import convert_to_logits


def compute_cross_entropy(outputs: Tensor, targets: Tensor, kind: OutputKind) -> Tensor:
    """Return the mean cross-entropy of a classifier's outputs of the given kind."""
    return F.cross_entropy(convert_to_logits(outputs, kind), targets)


def compute_mask_loss(outputs: Tensor, masks: Tensor, kind: OutputKind) -> Tensor:
    """Return the mean cross-entropy of the pixels that are not ignored, which is 0 if there are none."""
    logits = resize_logits(convert_to_logits(outputs, kind), masks.shape[1:])
    total = F.cross_entropy(logits, masks, ignore_index=IGNORED_PIXEL, reduction="sum")
    return total / (masks != IGNORED_PIXEL).sum().clamp(min=1)


def compute_multi_label_loss(outputs: Tensor, targets: Tensor, kind: OutputKind) -> Tensor:
    """Return the binary cross-entropy, summed over the classes so that its scale is a classifier's."""
    return F.binary_cross_entropy_with_logits(split_labels(outputs, kind)[:, 1], targets, reduction="sum") / len(
        targets
    )


def split_labels(outputs: Tensor, kind: OutputKind) -> Tensor:
    """Return multi-label outputs as logits [image, absent or present, class]."""
    return convert_to_logits(outputs.flatten(1)[:, None], kind)


def resize_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Return a segmenter's logits at the masks' size. Many have a stride."""
    return logits if logits.shape[2:] == tuple(size) else F.interpolate(logits, tuple(size), mode="bilinear")


def compute_soft_cross_entropy(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    return F.cross_entropy(logits / temperature, (teacher_logits / temperature).softmax(1)) * temperature**2


def compute_kl_divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the mean over all axes but that of the classes."""
    terms = F.kl_div(logits.log_softmax(1), teacher_logits.log_softmax(1), reduction="none", log_target=True)
    return terms.sum(1).mean()


def compute_relative_error(outputs: Sequence[Tensor], teacher_outputs: Sequence[Tensor]) -> Tensor:
    """Return the mean over the outputs of each one's squared error, relative to its variance between images."""
    errors = []
    for output, expected in zip(outputs, teacher_outputs, strict=True):
        # The floor is for an output that is the same for all images, such as a grid of anchors.
        variance = (expected - expected.mean(0)).square().mean() + 1e-8 * expected.square().mean() + 1e-12
        errors.append(F.mse_loss(output, expected) / variance)
    return torch.stack(errors).mean()
