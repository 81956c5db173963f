"""The layers that the families are built from. The engine has a kernel for each, and `count_macs` a formula."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ConvT = TypeVar("ConvT", bound=nn.Conv2d)

TRAINING_OVERRIDES: dict[nn.Module, Callable[[Tensor, Tensor, Tensor | None], Tensor | None]] = {}
"""Functions of input, weight and bias that replace a `SparseConv2d`'s convolution, unless they return None.

They are not attributes, so that copies and pickles of a layer do not include them.
"""


def get_geometry(conv: nn.Conv2d) -> dict[str, Any]:
    """Return the arguments for a convolution with the same window. `build_like` also copies any other padding."""
    return {"kernel_size": conv.kernel_size, "stride": conv.stride, "padding": conv.padding, "dilation": conv.dilation}


def build_like(conv: nn.Conv2d, kind: type[ConvT], in_channels: int, out_channels: int, **options: Any) -> ConvT:
    """Return a convolution of class `kind` with the window and the padding of `conv`."""
    result = kind(in_channels, out_channels, **get_geometry(conv) | options)
    set_padding(result, *get_padding(conv))
    return result


def get_padding(conv: nn.Conv2d) -> tuple[tuple[int, ...], str]:
    """Return the padding as `F.pad` takes it: the sizes (left, right, top, bottom) and the mode."""
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    return tuple(conv._reversed_padding_repeated_twice), mode


def set_padding(conv: nn.Conv2d, sizes: Sequence[int], mode: str = "constant") -> None:
    """Give `conv` any padding that `F.pad` takes. In each mode but `zeros`, Conv2d passes these to `F.pad`."""
    left, right, top, bottom = sizes
    is_implicit = not any(sizes) or (mode == "constant" and left == right >= 0 and top == bottom >= 0)
    conv.padding = (top, left)
    conv.padding_mode = "zeros" if is_implicit else mode  # type: ignore[assignment]
    conv._reversed_padding_repeated_twice = [left, right, top, bottom]


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Return `F.conv2d` of the arguments, computed so that its backward pass is safe.

    On AVX2, oneDNN's backward pass of a strided 1x1 convolution on a few channels in channels-last corrupts the heap.
    Subsampling first gives the same values.
    """
    row_stride, column_stride = (stride, stride) if isinstance(stride, int) else (stride[0], stride[-1])
    is_strided_pointwise = weight.shape[2:] == (1, 1) and max(row_stride, column_stride) > 1
    if not (is_strided_pointwise and input.is_cpu and torch.is_grad_enabled()):
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    if not isinstance(padding, str):
        rows, columns = (padding, padding) if isinstance(padding, int) else (padding[0], padding[-1])
        if rows or columns:
            input = F.pad(input, (columns, columns, rows, rows))
    return F.conv2d(input[..., ::row_stride, ::column_stride], weight, bias, groups=groups)


def apply_training_override(layer: nn.Module, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return the result of the layer's entry in TRAINING_OVERRIDES, or None if the dense convolution must run."""
    # Other tracers pass proxies or tensor subclasses.
    is_eager = type(input) is Tensor and not torch.jit.is_tracing()
    if is_eager and layer in TRAINING_OVERRIDES and torch.is_grad_enabled():
        return TRAINING_OVERRIDES[layer](input, weight, bias)
    return None


def as_conv(layer: nn.Conv2d | nn.Linear) -> nn.Conv2d:
    """Return a convolution unchanged, and a linear layer as a 1x1 convolution on the same weights."""
    if isinstance(layer, nn.Conv2d):
        return layer
    conv = nn.Conv2d(layer.in_features, layer.out_features, 1, device="meta")
    conv.weight = nn.Parameter(layer.weight.detach()[:, :, None, None])
    conv.bias = layer.bias
    return conv


class Sparse(nn.Module):
    """A layer whose zero weights cost nothing. Its state dict holds only the non-zeros, with their flat indices."""

    weight: Tensor

    def get_density(self) -> float:
        return int(self.weight.count_nonzero()) / self.weight.numel()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:  # tracers pass this, and need the parameter itself
            return
        flat = destination.pop(prefix + "weight").flatten()
        indices = flat.nonzero()[:, 0]
        destination[prefix + "indices"] = indices.int()
        destination[prefix + "coefficients"] = flat[indices]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if prefix + "indices" in state_dict:
            coefficients = state_dict.pop(prefix + "coefficients")
            flat = coefficients.new_zeros(self.weight.numel())
            flat[state_dict.pop(prefix + "indices").long()] = coefficients
            state_dict[prefix + "weight"] = flat.view(self.weight.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


class SparseConv2d(Sparse, nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = apply_training_override(self, input, weight, bias)
        return super()._conv_forward(input, weight, bias) if output is None else output


class SparseLinear(Sparse, nn.Linear):
    pass


class Anchors(SparseConv2d):
    """Fixed filters. No gradient reaches them, even after `requires_grad_()`."""

    is_shared = False  # whether the weight is tied to an earlier layer, which stores it

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight.detach(), self.bias)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if keep_vars or not self.is_shared:
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *args: Any) -> None:
        if not self.is_shared:
            super()._load_from_state_dict(*args)


class GatedConv2d(nn.Conv2d):
    """`gate * conv(x)` for a gate that is never negative. Where it is zero, the engine computes nothing."""

    _gate_density: Tensor | float = 1.0

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        if not torch.compiler.is_exporting() and not torch.jit.is_tracing():
            self._gate_density = gate.count_nonzero() / gate.numel()  # a tensor, since reading it synchronizes a GPU
        return gate * super().forward(x)

    def get_density(self) -> float:
        """Return the fraction of open gates in the last batch."""
        return float(self._gate_density)
