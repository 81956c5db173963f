"""Finds the plain torch layer that computes the same function as a subclass or a layer with a computed weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layers.convolutions import get_padding, set_padding
from layers.modules.state import copy_model, create_probe, is_close

_TOLERANCE = 1e-5
_INPUT_SCALES = (1, 1000)  # the second one exposes clamps and other saturating functions
_BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d}  # by the input's dimension count


@dataclass(frozen=True)
class _Padding:
    sizes: tuple[int, ...] = (0, 0, 0, 0)  # left, right, top, bottom
    mode: str = "constant"


@torch.no_grad()
def find_plain_layer(layer: nn.Module, input_shapes: Sequence[tuple[int, ...]]) -> nn.Module | None:
    """Return a Conv2d, Linear or batch norm that equals `layer` in eval mode on inputs of these shapes, or None.

    It must also do so with random parameters, so that a trained model and its bare architecture get the same answer.
    """
    plain = _derive_layer(layer, input_shapes)
    if plain is None:
        return None
    randomized = copy_model(layer)
    generator = torch.Generator().manual_seed(0)
    for parameter in randomized.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator))
    if _derive_layer(randomized, input_shapes) is None:
        return None
    return plain


def _derive_layer(layer: nn.Module, input_shapes: Sequence[tuple[int, ...]]) -> nn.Module | None:
    inputs = [create_probe(layer, shape[1:], shape[0]) * scale for shape in input_shapes for scale in _INPUT_SCALES]
    try:
        with _LayerRecorder() as recorder:
            layer(inputs[0].clone())
        plain = _build_batch_norm(layer, inputs[0].ndim) if is_batch_norm(layer) else recorder.layer
        if plain is None and isinstance(layer, nn.Linear):
            plain = _build_linear(inputs[0], layer.weight, layer.bias)  # it may multiply by other means
        if plain is not None and all(is_close(plain.eval()(x), layer(x.clone()), _TOLERANCE) for x in inputs):
            return plain
    except (RuntimeError, TypeError, ValueError, AttributeError):  # it has other arguments, results or shapes
        pass
    return None


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm | nn.LazyBatchNorm2d)


class _LayerRecorder(TorchFunctionMode):
    """Builds the layer for the last convolution or linear function that is called, with the padding before it."""

    def __init__(self) -> None:
        super().__init__()
        self.layer: nn.Module | None = None
        self._padding = _Padding()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.pad:
            self._padding = _read_padding(*args, **kwargs)
        elif function is F.conv2d:
            self.layer = _build_conv(self._padding, *args, **kwargs)
        elif function is F.linear:
            self.layer = _build_linear(*args, **kwargs)
        return function(*args, **kwargs)


def _read_padding(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> _Padding:
    return _Padding((*pad, 0, 0)[:4], mode)


def _build_conv(
    outer_padding: _Padding,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> nn.Conv2d:
    """Return the layer for a call of `F.conv2d`, whose signature follows `outer_padding`."""
    filter_count, group_channels, height, width = weight.shape
    stride, padding, dilation = map(_convert_list_to_tuple, (stride, padding, dilation))
    channel_count = group_channels * groups
    conv = nn.Conv2d(channel_count, filter_count, (height, width), stride, padding, dilation, groups, device="meta")
    inner_sizes, _ = get_padding(conv)
    sizes = [inner + outer for inner, outer in zip(inner_sizes, outer_padding.sizes, strict=True)]
    set_padding(conv, sizes, outer_padding.mode)
    _set_parameters(conv, weight, bias)
    return conv


def _convert_list_to_tuple(size: Any) -> Any:
    return tuple(size) if isinstance(size, list) else size


def _build_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    filter_count, feature_count = weight.shape
    linear = nn.Linear(feature_count, filter_count, device="meta")
    _set_parameters(linear, weight, bias)
    return linear


def _build_batch_norm(source: Any, dimension_count: int) -> nn.Module | None:
    if dimension_count not in _BATCH_NORMS or source.running_mean is None:
        return None
    norm = _BATCH_NORMS[dimension_count](len(source.running_mean), source.eps, source.momentum, source.affine)
    _set_parameters(norm, source.weight, source.bias)
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        setattr(norm, name, getattr(source, name))
    return norm


def _set_parameters(layer: nn.Module, weight: Tensor | None, bias: Tensor | None) -> None:
    """Set the layer's weight and bias. An existing parameter is reused, so that shared weights stay shared."""
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is None or isinstance(tensor, nn.Parameter):
            setattr(layer, name, tensor)
        else:
            setattr(layer, name, nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format)))
