"""Generates the blocks of random networks from a seeded `Random`. Together they have every operator."""

import torch
import torch.nn.functional as F
from torch import nn


class Branches(nn.Module):
    """Applies `combine` to the results of its branches."""

    def __init__(self, combine, *branches):
        super().__init__()
        self.combine = combine
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return self.combine(*(branch(x) for branch in self.branches))


class ChannelsLast(nn.Module):
    """A ConvNeXt block without its depthwise convolution."""

    def __init__(self, channel_count, hidden_count):
        super().__init__()
        self.norm = nn.LayerNorm(channel_count, eps=1e-2)
        self.mlp = nn.Sequential(
            nn.Linear(channel_count, hidden_count), nn.GELU(), nn.Linear(hidden_count, channel_count)
        )
        self.gamma = nn.Parameter(torch.randn(channel_count))

    def forward(self, x):
        return x + (self.gamma * self.mlp(self.norm(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)


def _generate_conv(rng, in_channels, out_channels, same_padding=False, stride=1):
    kernel_sizes = [(1, 1), (3, 3), (3, 3), (5, 5), (1, 3)]
    if not same_padding:
        kernel_sizes += [(2, 2), (7, 7), (4, 1)]
    kernel_size = rng.choice(kernel_sizes)
    dilation = rng.choice([1, 1, 1, 2])
    padding = tuple(
        dilation * (size // 2) if same_padding or rng.random() < 0.6 else rng.randint(0, 2) for size in kernel_size
    )
    group_counts = [count for count in (2, 4, in_channels) if in_channels % count == out_channels % count == 0]
    groups = rng.choice([1] * 4 + group_counts)
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=rng.random() < 0.5)


def _generate_norm_and_activation(rng, channel_count):
    norm = [nn.BatchNorm2d(channel_count)] if rng.random() < 0.7 else []
    prelu = nn.PReLU(channel_count)
    nn.init.uniform_(prelu.weight, -0.5, 1.5)
    common = [nn.Identity(), nn.ReLU(), nn.ReLU(), nn.ReLU6(), nn.Sigmoid()]
    others = [nn.SiLU(), nn.Hardswish(), nn.Hardsigmoid(), nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(0.1), prelu]
    return [*norm, rng.choice(common if rng.random() < 0.6 else others)]


def _generate_layer(rng, in_channels, out_channels, **options):
    conv = _generate_conv(rng, in_channels, out_channels, **options)
    return nn.Sequential(conv, *_generate_norm_and_activation(rng, out_channels))


def _select_channel_count(rng, in_channels):
    return rng.choice([in_channels, 16, 32, rng.randint(1, 48)])


def _generate_plain(rng, in_channels):
    return [
        *_generate_layer(rng, in_channels, _select_channel_count(rng, in_channels), stride=rng.choice([1, 1, 2, 3]))
    ]


def _generate_depthwise(rng, in_channels):
    kernel_size = rng.choice([3, 3, 5, 7, 2])
    conv = nn.Conv2d(in_channels, in_channels, kernel_size, rng.randint(1, 2), kernel_size // 2, groups=in_channels)
    return [conv, *_generate_norm_and_activation(rng, in_channels)]


def _generate_residual(rng, in_channels):
    out_channels = _select_channel_count(rng, in_channels)
    hidden_channels = rng.randint(1, 40)
    stride = rng.choice([1, 1, 2, 3])
    body = nn.Sequential(
        *_generate_layer(rng, in_channels, hidden_channels, same_padding=True, stride=stride),
        _generate_conv(rng, hidden_channels, out_channels, same_padding=True),
        nn.BatchNorm2d(out_channels),
        rng.choice([nn.Identity(), nn.Identity(), nn.SiLU()]),
    )
    preserves_shape = out_channels == in_channels and stride == 1
    shortcut = nn.Identity() if preserves_shape else nn.Conv2d(in_channels, out_channels, 1, stride)
    return [Branches(torch.add, body, shortcut), rng.choice([nn.ReLU(), nn.ReLU(), nn.Identity(), nn.Hardswish()])]


def _generate_pool(rng, in_channels):
    max_pools = [
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d((2, 3), (1, 2)),
        nn.MaxPool2d(3, 2, ceil_mode=True),
    ]
    average = nn.AvgPool2d(
        rng.randint(2, 3), rng.randint(1, 3), rng.randint(0, 1), rng.random() < 0.5, rng.random() < 0.5
    )
    return [rng.choice([nn.ReLU(), nn.Identity()]), rng.choice([*max_pools, average, average])]


def _generate_selection(rng, in_channels):
    """Return concatenations, splits and shuffles, with channel counts that do and do not fill whole words."""
    counts = [rng.choice([4, 8, 16, rng.randint(2, 12)]) for _ in range(2)]
    first, second = (_generate_layer(rng, in_channels, count, same_padding=True) for count in counts)
    start = rng.randrange(counts[0])

    def shuffle(a, b, x):
        x = torch.cat([a, b, b, a], 1)
        batch_size, channel_count, height, width = x.shape
        return (
            x.view(batch_size, 2, channel_count // 2, height, width)
            .transpose(1, 2)
            .reshape(batch_size, -1, height, width)
        )

    def concatenate_twice(a, b, x):
        return torch.cat([torch.cat([a, x], 1).relu(), torch.cat([a, b], 1).relu(), b], 1)

    combinations = [
        lambda a, b, x: torch.cat([x, a, b], 1),
        lambda a, b, x: torch.cat([a[:, start:], b, a.chunk(2, 1)[0]], 1),
        lambda a, b, x: torch.cat([a[:, start:].relu(), b.split(1, 1)[-1], a], 1),
        shuffle,
        concatenate_twice,
    ]
    return [Branches(rng.choice(combinations), first, second, nn.Identity())]


def _generate_product(rng, in_channels):
    activation = rng.choice([nn.Sigmoid(), nn.Hardsigmoid(), nn.Identity()])
    hidden_count = rng.randint(1, 8)
    squeeze = (
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(in_channels, hidden_count, 1),
        nn.ReLU(),
        nn.Conv2d(hidden_count, in_channels, 1),
    )
    layers = rng.choice([squeeze, squeeze, [nn.Conv2d(in_channels, rng.choice([1, in_channels]), 1)]])
    return [Branches(torch.mul, nn.Identity(), nn.Sequential(*layers, activation))]


def _generate_resampling(rng, in_channels):
    size = rng.randint(1, 40), rng.randint(1, 40)
    kernel_size, stride = rng.randint(1, 5), rng.randint(1, 3)
    out_channels = rng.randint(1, 12)
    transposed = nn.ConvTranspose2d(
        in_channels, out_channels, kernel_size, stride, rng.randrange(kernel_size), rng.randrange(stride)
    )
    padding = tuple(rng.randint(-1, 3) for _ in range(4))
    blocks = [
        [nn.Upsample(scale_factor=2)],
        [nn.Upsample(size)],
        [nn.Upsample(scale_factor=2, mode="bilinear")],
        [nn.Upsample(size, mode="bilinear", align_corners=rng.random() < 0.5)],
        [transposed, *_generate_norm_and_activation(rng, out_channels)],
        [transposed],
        [nn.Conv2d(in_channels, 4 * out_channels, 1), nn.PixelShuffle(2)],
        [rng.choice([nn.ZeroPad2d, nn.ReflectionPad2d, nn.ReplicationPad2d])(padding)],
    ]
    return rng.choice(blocks)


def _generate_normalization(rng, in_channels):
    groups = rng.choice([count for count in range(1, in_channels + 1) if in_channels % count == 0])
    group_norm = nn.GroupNorm(groups, in_channels, eps=1e-2)
    nn.init.normal_(group_norm.weight)
    nn.init.normal_(group_norm.bias)
    return [rng.choice([group_norm, ChannelsLast(in_channels, rng.randint(1, 40)), nn.Softmax(1), nn.LogSoftmax(1)])]


def _generate_fallback(rng, in_channels):
    return [*_generate_plain(rng, in_channels), Branches(F.softplus, nn.Identity())]


BLOCK_WEIGHTS = {
    _generate_plain: 20,
    _generate_residual: 20,
    _generate_depthwise: 8,
    _generate_pool: 10,
    _generate_selection: 12,
    _generate_product: 8,
    _generate_resampling: 14,
    _generate_normalization: 8,
    _generate_fallback: 1,
}


def generate_block(rng, in_channels):
    """Return a list of modules."""
    [generate] = rng.choices(list(BLOCK_WEIGHTS), list(BLOCK_WEIGHTS.values()))
    return generate(rng, in_channels)
