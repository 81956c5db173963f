"""A U-Net and a YOLOv8-style detector. They depend only on torch, and tests build them with small widths."""

from typing import Literal

import torch
from torch import Tensor, nn

Upsampling = Literal["transposed", "bilinear"]


def _build_conv_unit(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, activation: type[nn.Module] = nn.SiLU
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), activation())


def _build_double_conv(in_channels: int, out_channels: int, activation: type[nn.Module] = nn.SiLU) -> nn.Sequential:
    return nn.Sequential(
        _build_conv_unit(in_channels, out_channels, 3, activation=activation),
        _build_conv_unit(out_channels, out_channels, 3, activation=activation),
    )


class _DecoderLevel(nn.Module):
    """Upsamples a map of 2 * `channels` channels, and merges it with a skip connection of `channels`."""

    def __init__(self, channels: int, upsampling: Upsampling) -> None:
        super().__init__()
        self.upsample: nn.Module
        if upsampling == "transposed":
            self.upsample = nn.ConvTranspose2d(2 * channels, channels, 2, stride=2)
            upsampled_channels = channels
        else:
            self.upsample = nn.Upsample(scale_factor=2, mode="bilinear")
            upsampled_channels = 2 * channels
        self.convs = _build_double_conv(channels + upsampled_channels, channels, nn.ReLU)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.convs(torch.cat([skip, self.upsample(x)], 1))


class UNet(nn.Module):
    """Returns class logits for each pixel. The input's height and width must be multiples of 2 ** `level_count`."""

    def __init__(
        self, width: int = 32, level_count: int = 4, class_count: int = 3, upsampling: Upsampling = "transposed"
    ) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(level_count)]
        self.stem = _build_double_conv(3, width, nn.ReLU)
        self.encoder = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2), _build_double_conv(channels, 2 * channels, nn.ReLU)) for channels in widths
        )
        self.decoder = nn.ModuleList(_DecoderLevel(channels, upsampling) for channels in reversed(widths))
        self.head = nn.Conv2d(width, class_count, 1)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        skips = []
        for level in self.encoder:
            skips.append(x)
            x = level(x)
        for level in self.decoder:
            x = level(x, skips.pop())
        return self.head(x)


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, has_shortcut: bool) -> None:
        super().__init__()
        self.convs = _build_double_conv(channels, channels)
        self.has_shortcut = has_shortcut

    def forward(self, x: Tensor) -> Tensor:
        return x + self.convs(x) if self.has_shortcut else self.convs(x)


class _C2f(nn.Module):
    """Splits its channels, passes one half through a chain of bottlenecks, and merges every intermediate map."""

    def __init__(self, in_channels: int, out_channels: int, depth: int = 1, has_shortcuts: bool = False) -> None:
        super().__init__()
        half_channels = out_channels // 2
        self.project = _build_conv_unit(in_channels, out_channels, 1)
        self.bottlenecks = nn.ModuleList(_Bottleneck(half_channels, has_shortcuts) for _ in range(depth))
        self.merge = _build_conv_unit((2 + depth) * half_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = list(self.project(x).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            maps.append(bottleneck(maps[-1]))
        return self.merge(torch.cat(maps, 1))


class _Sppf(nn.Module):
    """Spatial pyramid pooling, by repeating one max pool."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.project = _build_conv_unit(channels, channels // 2, 1)
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)
        self.merge = _build_conv_unit(2 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.project(x)]
        for _ in range(3):
            maps.append(self.pool(maps[-1]))
        return self.merge(torch.cat(maps, 1))


class _DecoupledHead(nn.Module):
    def __init__(self, in_channels: int, box_channels: int, class_channels: int, class_count: int) -> None:
        super().__init__()
        self.boxes = nn.Sequential(
            _build_double_conv(in_channels, box_channels), nn.Conv2d(box_channels, box_channels, 1)
        )
        self.classes = nn.Sequential(
            _build_double_conv(in_channels, class_channels), nn.Conv2d(class_channels, class_count, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.boxes(x), self.classes(x)], 1)


def _build_backbone_stage(in_channels: int, depth: int) -> nn.Sequential:
    channels = 2 * in_channels
    return nn.Sequential(
        _build_conv_unit(in_channels, channels, 3, stride=2), _C2f(channels, channels, depth, has_shortcuts=True)
    )


class Detector(nn.Module):
    """Returns raw maps of 4 * `bin_count` + `class_count` channels, at strides 8, 16 and 32.

    A `width` of 16 has the proportions of YOLOv8n, and 32 those of YOLOv8s. The input's height and width must be
    multiples of 32.
    """

    def __init__(self, width: int = 32, class_count: int = 80, bin_count: int = 16) -> None:
        super().__init__()
        # Here and in `forward`, the suffix of a name is the stride of its map.
        channels8, channels16, channels32 = 4 * width, 8 * width, 16 * width
        self.backbone8 = nn.Sequential(
            _build_conv_unit(3, width, 3, stride=2),
            _build_backbone_stage(width, depth=1),
            _build_backbone_stage(2 * width, depth=2),
        )
        self.backbone16 = _build_backbone_stage(channels8, depth=2)
        self.backbone32 = nn.Sequential(_build_backbone_stage(channels16, depth=1), _Sppf(channels32))
        self.upsample = nn.Upsample(scale_factor=2, mode="nearest")
        self.top_down16 = _C2f(channels32 + channels16, channels16)
        self.top_down8 = _C2f(channels16 + channels8, channels8)
        self.downsample16 = _build_conv_unit(channels8, channels8, 3, stride=2)
        self.bottom_up16 = _C2f(channels8 + channels16, channels16)
        self.downsample32 = _build_conv_unit(channels16, channels16, 3, stride=2)
        self.bottom_up32 = _C2f(channels16 + channels32, channels32)
        self.heads = nn.ModuleList(
            _DecoupledHead(channels, 4 * bin_count, max(channels8, class_count), class_count)
            for channels in (channels8, channels16, channels32)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        x8 = self.backbone8(images)
        x16 = self.backbone16(x8)
        x32 = self.backbone32(x16)
        x16 = self.top_down16(torch.cat([self.upsample(x32), x16], 1))
        x8 = self.top_down8(torch.cat([self.upsample(x16), x8], 1))
        x16 = self.bottom_up16(torch.cat([self.downsample16(x8), x16], 1))
        x32 = self.bottom_up32(torch.cat([self.downsample32(x16), x32], 1))
        return [head(x) for head, x in zip(self.heads, (x8, x16, x32), strict=True)]
