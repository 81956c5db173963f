"""The networks of the LBC paper: LBCNN, and the original AlexNet that it converts."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from layers.lbc import BinaryOptions, LocalBinaryConv2d


class BinaryBlock(nn.Module):
    """A residual block with no ReLU before the anchors, which would then see few differences."""

    def __init__(self, width: int, kernel: int, options: BinaryOptions, is_learned: bool) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(width)
        template = nn.Conv2d(width, width, kernel, padding=kernel // 2, device="meta")
        lbc = LocalBinaryConv2d(template, options)
        self.conv: nn.Module = lbc
        if is_learned:
            filters = nn.Conv2d(width, lbc.mix.in_channels, kernel, padding=kernel // 2)
            self.conv = nn.Sequential(filters, lbc.activation, lbc.mix)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.norm(x)) + x


def build_lbcnn(
    depth: int, width: int, kernel: int, hidden: int, options: BinaryOptions, is_learned: bool, class_count: int
) -> nn.Module:
    """Return LBCNN. With `is_learned`, ordinary filters replace the anchors, which gives the paper's baseline."""
    blocks = nn.Sequential(*(BinaryBlock(width, kernel, options, is_learned) for _ in range(depth)))
    LocalBinaryConv2d.tie_weights(blocks)
    for layer in blocks.modules():
        if isinstance(layer, LocalBinaryConv2d):
            layer.randomize(None, block_size=1, seed=int(torch.randint(2**31, ())))
            layer.mix.weight.data /= depth**0.5  # so that the variance of the blocks' sum does not depend on the depth
    stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
    pool = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    head = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, class_count))
    return nn.Sequential(OrderedDict(stem=stem, blocks=blocks, pool=pool, head=head))


def build_original_alexnet(class_count: int) -> nn.Module:
    """Return AlexNet with its two groups, for 227 pixels, without local response normalisation (it has no weights)."""
    features = nn.Sequential(
        nn.Conv2d(3, 96, 11, stride=4),
        nn.ReLU(),
        nn.MaxPool2d(3, 2),
        nn.Conv2d(96, 256, 5, padding=2, groups=2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2),
        nn.Conv2d(256, 384, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(384, 384, 3, padding=1, groups=2),
        nn.ReLU(),
        nn.Conv2d(384, 256, 3, padding=1, groups=2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2),
    )
    classifier = nn.Sequential(
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(256 * 6 * 6, 4096),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(4096, 4096),
        nn.ReLU(),
        nn.Linear(4096, class_count),
    )
    return nn.Sequential(OrderedDict(features=features, classifier=classifier))
