"""ResNets for small images: plain, pre-activation, bottleneck and wide."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


def _build_conv(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)


def _build_shortcut(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    """Return a 1x1 convolution if the channel count changes, and else an empty Sequential."""
    if in_channels == out_channels:
        return nn.Sequential()
    return nn.Sequential(_build_conv(in_channels, out_channels, 1, stride))


def _build_norm_relu(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, kernel: int) -> None:
        super().__init__()
        self.conv1 = _build_conv(in_channels, out_channels, kernel, stride)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = _build_conv(out_channels, out_channels, kernel)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = _build_shortcut(in_channels, out_channels, stride)
        if self.downsample:
            self.downsample.append(nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn1(self.conv1(x)).relu()
        out = self.bn2(self.conv2(out))
        return (out + self.downsample(x)).relu()


class PreActivationBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, kernel: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = _build_conv(in_channels, out_channels, kernel, stride)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.conv2 = _build_conv(out_channels, out_channels, kernel)
        self.downsample = _build_shortcut(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu()
        out = self.conv1(activated)
        out = self.conv2(self.bn2(out).relu())
        shortcut = self.downsample(activated) if self.downsample else x
        return out + shortcut


class PreActivationBottleneck(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, kernel: int) -> None:
        super().__init__()
        inner_channels = out_channels // 4
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = _build_conv(in_channels, inner_channels, 1)
        self.bn2 = nn.BatchNorm2d(inner_channels)
        self.conv2 = _build_conv(inner_channels, inner_channels, kernel, stride)
        self.bn3 = nn.BatchNorm2d(inner_channels)
        self.conv3 = _build_conv(inner_channels, out_channels, 1)
        self.downsample = _build_shortcut(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu()
        out = self.conv1(activated)
        out = self.conv2(self.bn2(out).relu())
        out = self.conv3(self.bn3(out).relu())
        shortcut = self.downsample(activated) if self.downsample else x
        return out + shortcut


class SmallResNet(nn.Module):
    def __init__(
        self, block: type[nn.Module], blocks_per_stage: int, widths: Sequence[int], kernel: int, class_count: int
    ) -> None:
        """`widths` are the stem's and then each stage's."""
        super().__init__()
        is_pre_activation = block is not BasicBlock
        self.conv1 = _build_conv(3, widths[0], kernel)
        self.first = nn.Sequential() if is_pre_activation else _build_norm_relu(widths[0])
        self._stage_names = [f"layer{number}" for number in range(1, len(widths))]
        for name, (in_channels, out_channels) in zip(self._stage_names, pairwise(widths), strict=True):
            # The order of construction decides which weights a seed gives.
            later_blocks = [block(out_channels, out_channels, 1, kernel) for _ in range(blocks_per_stage - 1)]
            first_block = block(in_channels, out_channels, 1 if name == "layer1" else 2, kernel)
            self.add_module(name, nn.Sequential(first_block, *later_blocks))
        self.last = _build_norm_relu(widths[-1]) if is_pre_activation else nn.Sequential()
        self.fc = nn.Linear(widths[-1], class_count)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(self.conv1(x))
        for name in self._stage_names:
            x = self.get_submodule(name)(x)
        return self.fc(self.last(x).mean((2, 3)))
