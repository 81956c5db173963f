"""Small classifiers in the idioms of tutorials and popular repositories. Each takes 3x16x16 images of 3 classes.

A study loads this file as a user's own, so it imports nothing from ConvSearch.
"""

import math
from collections import OrderedDict, namedtuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

CLASS_COUNT = 3
AuxiliaryOutputs = namedtuple("AuxiliaryOutputs", ["logits", "aux_logits"])


def build_unit(in_channels, out_channels, stride=1, kernel=3, conv=nn.Conv2d, norm=nn.BatchNorm2d, **options):
    options.setdefault("padding", kernel // 2)
    return nn.Sequential(conv(in_channels, out_channels, kernel, stride, **options), norm(out_channels), nn.ReLU())


def build_features(stride=2, **options):
    return nn.Sequential(build_unit(3, 8, stride, **options), build_unit(8, 16, stride, **options))


def build_classifier(features=None, head=None, **more):
    layers = OrderedDict(features=features or build_features(), pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    return nn.Sequential(OrderedDict(layers, fc=head or nn.Linear(16, CLASS_COUNT), **more))


class Backbone(nn.Module):
    def __init__(self, feature_count=16, output_count=CLASS_COUNT):
        super().__init__()
        self.features = build_features()
        self.fc = nn.Linear(feature_count, output_count)


# Flattening and squeezing


class TutorialNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 3)
        self.conv2 = nn.Conv2d(6, 16, 3)
        self.fc1 = nn.Linear(64, 24)
        self.fc2 = nn.Linear(24, CLASS_COUNT)

    def count_flat_features(self, x):
        count = 1
        for size in x.size()[1:]:
            count *= size
        return count

    def forward(self, x):
        x = F.relu(F.max_pool2d(self.conv1(x), 2))
        x = F.relu(F.max_pool2d(F.dropout2d(self.conv2(x), 0.1, self.training), 2))
        x = F.relu(self.fc1(x.view(-1, self.count_flat_features(x))))
        return F.log_softmax(self.fc2(F.dropout(x, 0.1, training=self.training)), dim=1)


class BatchView(Backbone):
    def __init__(self):
        super().__init__(256)

    def forward(self, x):
        x = self.features(x)
        return self.fc(x.view(x.size(0), -1))


class LengthView(BatchView):
    def forward(self, x):
        return self.fc(F.silu(self.features(x)).view(len(x), -1))


class AttributeView(Backbone):
    def forward(self, x):
        return self.fc(self.features(x).view(-1, self.features[1][0].out_channels, 16).mean(2))


class BareSqueeze(Backbone):
    def forward(self, x):
        return self.fc(F.avg_pool2d(self.features(x), 4).squeeze())


class SqueezeBeforeNorm(Backbone):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(16)

    def forward(self, x):
        x = torch.squeeze(F.adaptive_avg_pool2d(self.features(x), 1))
        return F.log_softmax(self.fc(self.norm(x)), dim=1)


class AliasedFlatten(Backbone):
    """`flatten` returns a view of a contiguous map, and a copy of a channels-last one."""

    def forward(self, x):
        x = self.features(x) + 0
        x.flatten(1).mul_(2)
        return self.fc(x.mean((2, 3)))


# Output kinds


def build_softmax_end():
    return build_classifier(softmax=nn.Softmax(dim=1))


class OneLogit(Backbone):
    def __init__(self):
        super().__init__(output_count=1)

    def forward(self, x):
        return self.fc(self.features(x).mean((2, 3))).squeeze()


def build_sigmoid_end():
    return build_classifier(head=nn.Linear(16, 1), sigmoid=nn.Sigmoid())


def build_convolutional_head():
    head = nn.Sequential(nn.Dropout(0.1), nn.Conv2d(16, CLASS_COUNT, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(OrderedDict(features=build_features(), classifier=head))


# Several outputs


class AuxiliaryHead(Backbone):
    def __init__(self):
        super().__init__()
        self.aux = nn.Linear(8, CLASS_COUNT)

    def forward(self, x):
        early = self.features[0](x)
        logits = self.fc(self.features[1](early).mean((2, 3)))
        return AuxiliaryOutputs(logits, self.aux(early.mean((2, 3)))) if self.training else logits


class DictOutput(Backbone):
    def __init__(self):
        super().__init__()
        self.aux = nn.Conv2d(16, CLASS_COUNT, 1)

    def forward(self, x):
        x = self.features(x)
        logits = self.fc(x.mean((2, 3)))
        return {"loss": None, "aux": self.aux(x).mean((2, 3)), "logits": logits}


class FeaturesFirst(Backbone):
    def forward(self, x):
        embedding = self.features(x).mean((2, 3))
        return F.normalize(embedding), self.fc(embedding)


class OptionalFeatures(Backbone):
    def forward(self, x, return_features=False):
        self.last_features = self.features(x).mean((2, 3))
        logits = self.fc(self.last_features)
        return (logits, self.last_features) if return_features else logits


# Padding


def build_reflect_padding():
    return build_classifier(build_features(padding_mode="reflect"))


def build_circular_padding():
    return build_classifier(build_features(padding_mode="circular"))


def build_even_same_padding():
    return build_classifier(build_features(stride=1, kernel=4, padding="same"))


class StaticSameConv2d(nn.Conv2d):
    def __init__(self, in_channels, out_channels, kernel, stride, padding):
        super().__init__(in_channels, out_channels, kernel, stride, bias=False)
        self.static_padding = nn.ZeroPad2d((0, 1, 0, 1))

    def forward(self, x):
        return F.conv2d(self.static_padding(x), self.weight, self.bias, self.stride, self.padding, self.dilation)


def build_static_same_padding():
    return build_classifier(build_features(conv=StaticSameConv2d))


# Subclasses


def build_timm_layers():
    from timm.layers import BatchNormAct2d, Conv2dSame, Linear

    return build_classifier(build_features(conv=Conv2dSame, norm=BatchNormAct2d), Linear(16, CLASS_COUNT))


def build_standardized_weights():
    from timm.layers import StdConv2d

    return build_classifier(build_features(conv=StdConv2d, norm=lambda channels: nn.GroupNorm(2, channels)))


def build_torchvision_blocks():
    from torchvision.ops import Conv2dNormActivation, SqueezeExcitation

    first = Conv2dNormActivation(3, 8, stride=2, activation_layer=nn.Hardswish)
    return build_classifier(nn.Sequential(first, Conv2dNormActivation(8, 16, stride=2), SqueezeExcitation(16, 4)))


class TensorFlowBatchNorm(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels, eps=1e-3)


class CosineLinear(nn.Linear):
    def forward(self, x):
        return 8 * F.linear(F.normalize(x), F.normalize(self.weight))


def build_cosine_head():
    return build_classifier(build_features(norm=TensorFlowBatchNorm), CosineLinear(16, CLASS_COUNT, bias=False))


def build_lazy_layers():
    units = [nn.Sequential(nn.LazyConv2d(width, 3, 2, 1), nn.LazyBatchNorm2d(), nn.ReLU()) for width in (8, 16)]
    return build_classifier(nn.Sequential(*units), nn.LazyLinear(CLASS_COUNT))


def build_data_parallel():
    return nn.DataParallel(build_classifier(build_features(norm=nn.SyncBatchNorm)))


# Computed weights


def _wrap_layers(wrap):
    model = build_classifier()
    for layer in (model.features[1][0], model.fc):
        wrap(layer)
    return model


def build_weight_norm():
    return _wrap_layers(nn.utils.weight_norm)


def build_spectral_norm():
    return _wrap_layers(nn.utils.spectral_norm)


def build_parametrized():
    model = _wrap_layers(parametrizations.weight_norm)
    parametrize.register_parametrization(model.features[0][0], "weight", nn.Tanh())
    return model


def build_pruned():
    return _wrap_layers(lambda layer: prune.l1_unstructured(layer, "weight", 0.3))


def _scale_weight(layer, inputs):
    layer.weight = layer.weight_orig * math.sqrt(2 / layer.weight_orig[0].numel())


def _equalize_learning_rate(layer):
    layer.weight_orig = nn.Parameter(torch.randn_like(layer.weight))
    del layer.weight
    layer.register_forward_pre_hook(_scale_weight)


def build_equalized_learning_rate():
    return _wrap_layers(_equalize_learning_rate)


# Blocks


class InPlaceResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = build_unit(3, 4)
        self.conv1 = nn.Conv2d(4, 16, 3, 2, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(16, 16, 3, padding=1)
        self.shortcut = nn.Conv2d(4, 16, 1, stride=2)
        self.fc = nn.Linear(16, CLASS_COUNT)

    def forward(self, x):
        x = self.stem(x)
        out = self.conv2(self.relu(self.bn1(self.conv1(x))))
        out += self.shortcut(x)
        return self.fc(out.relu_().mean([2, 3]))


class SqueezeExcite(Backbone):
    def __init__(self):
        super().__init__()
        self.excite = nn.Sequential(nn.Linear(16, 4), nn.ReLU(inplace=True), nn.Linear(4, 16), nn.Sigmoid())

    def forward(self, x):
        x = self.features(x)
        batch_size, channels, _, _ = x.size()
        scale = self.excite(x.view(batch_size, channels, -1).mean(2)).view(batch_size, channels, 1, 1)
        return self.fc((x * scale.expand_as(x)).mean((2, 3)))


class ConcatShuffle(Backbone):
    def __init__(self):
        super().__init__()
        self.branch = build_unit(8, 8, kernel=1)

    def forward(self, x):
        left, right = self.features(x).chunk(2, dim=1)
        x = torch.cat([left, self.branch(right)], 1)
        batch_size, channels, height, width = x.shape
        x = x.view(batch_size, 2, channels // 2, height, width).transpose(1, 2).contiguous()
        return self.fc(x.view(batch_size, -1, height, width).mean((2, 3)))


def build_depthwise_separable():
    units = [build_unit(3, 8, 2), build_unit(8, 16, kernel=1), build_unit(16, 16, 2, groups=16)]
    return build_classifier(nn.Sequential(*units, build_unit(16, 16, kernel=1)))
