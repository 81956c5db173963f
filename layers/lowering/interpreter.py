"""Runs a lowered graph in PyTorch, with the engine's arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import assert_never

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.convolutions import SparseConv2d, apply_training_override, convolve
from layers.ir.graph import INPUT
from layers.ir.operators import (
    Activation,
    Conv,
    DepthToSpace,
    GlobalAvgPool,
    MaxPool,
    Multiply,
    Normalize,
    OnnxSubgraph,
    Operator,
    Pack,
    Pad,
    Resize,
    SelectChannels,
    Softmax,
    Unpack,
)
from layers.ir.output_structure import flatten_outputs
from layers.lowering.lowered_graph import LoweredGraph
from layers.lowering.parameters import compose_transforms
from layers.lowering.quantization import compute_mean_error, fake_quantize, quantize_weights

ACTIVATIONS: dict[Activation, Callable[..., Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "prelu": F.prelu,
}


class Interpreter:
    """Each `tensors` argument holds the live tensors of one run, by value index."""

    def __init__(self, lowered: LoweredGraph, device: torch.device) -> None:
        self.lowered = lowered
        self.device = device
        self._outputs = lowered.outputs
        # A node is identified by its first target, since calibration replaces nodes.
        self._last_readers = {index: node.target for node in lowered.nodes for index in node.reads}

    def run_graph(self, images: Tensor) -> list[Tensor]:
        """Return the graph's outputs."""
        tensors = {INPUT: images}
        for node in self.lowered.nodes:
            for index, result in zip(node.targets, self.run_node(node, tensors), strict=True):
                tensors[index] = self.round_value(index, result)
            self.release_tensors(node, tensors)
        return [tensors[index] for index in self._outputs]

    def round_value(self, index: int, tensor: Tensor) -> Tensor:
        """Return `tensor` as the engine stores the value at `index`."""
        value = self.lowered.values[index]
        return tensor if value.scale is None else fake_quantize(tensor, value.scale, value.zero)

    def release_tensors(self, node: Operator, tensors: dict[int, Tensor]) -> None:
        """Remove the tensors whose last reader is `node`."""
        for index in set(node.reads).difference(self._outputs):
            if self._last_readers[index] == node.target:
                del tensors[index]

    def run_node(self, node: Operator, tensors: dict[int, Tensor]) -> tuple[Tensor, ...]:
        """Return the result for each of `node.targets`, before its quantization."""
        target_shape = self.lowered.values[node.target].shape
        match node:
            case Pack():
                result = self._apply_gains(node, tensors[node.source].reshape(-1, *target_shape))
            case Unpack():
                result = tensors[node.source].reshape(-1, *target_shape).contiguous()
            case GlobalAvgPool():
                result = self._apply_gains(node, tensors[node.source].mean((2, 3), keepdim=True))
            case MaxPool():
                result = F.max_pool2d(tensors[node.source], node.kernel, node.stride, node.padding)
            case Conv():
                result = self.run_conv(node, tensors)
            case Multiply():
                result = tensors[node.source] * self._apply_gains(node, tensors[node.sources[1]])
            case Normalize():
                result = self._run_normalize(node, tensors[node.source])
            case Softmax():
                result = (F.log_softmax if node.is_log else F.softmax)(tensors[node.source], 1)
            case SelectChannels():
                channels = self.lowered.selected_channels[node.target]
                result = torch.cat([tensors[index] for index in node.sources], 1)
                if not channels.equal(torch.arange(result.shape[1])):
                    result = result[:, channels]
            case Pad():
                result = F.pad(tensors[node.source], node.sizes, node.mode)
            case Resize():
                align_corners = node.align_corners or None
                result = F.interpolate(tensors[node.source], target_shape[1:], None, node.mode, align_corners)
            case DepthToSpace():
                channel_count, height, width = target_shape
                phases = tensors[node.source].unflatten(1, (node.factor**2, -1))[:, :, :channel_count]
                result = F.pixel_shuffle(phases.transpose(1, 2).flatten(1, 2), node.factor)[:, :, :height, :width]
            case OnnxSubgraph():
                return self._run_subgraph(node, tensors)
            case _:
                assert_never(node)
        return (result,)

    def compute_gains(self, node: Pack | GlobalAvgPool | Multiply) -> Tensor | None:
        """Return the factors from the gains of the source's channels to those of the target's, if either has any."""
        gains = self.lowered.gains
        source_gains = gains.get(node.source)
        return gains.get(node.target) if source_gains is None else gains.get(node.target, 1) / source_gains

    def _apply_gains(self, node: Pack | GlobalAvgPool | Multiply, tensor: Tensor) -> Tensor:
        gains = self.compute_gains(node)
        return tensor if gains is None else tensor * gains[:, None, None]

    def run_conv(self, node: Conv, tensors: dict[int, Tensor]) -> Tensor:
        return self.apply_epilogue(node, self.compute_sums(node, tensors), tensors)

    def compute_sums(self, node: Conv, tensors: dict[int, Tensor]) -> Tensor:
        """Return a convolution's result before its residual and its activation."""
        weight, affine = self.compute_conv_parameters(node)
        scale, bias, shift = affine[:, :, None, None]
        sums = self._convolve(node, tensors[node.source], weight)
        buffer = None if torch.is_grad_enabled() else sums  # without gradients, each step works in place
        gate = self.lowered.conv_parameters[node.target].pixel_factors if node.gate is None else tensors[node.gate]
        if gate is None:
            return torch.addcmul(bias + shift, sums, scale, out=buffer)
        return torch.addcmul(shift, torch.addcmul(bias, sums, scale, out=buffer), gate.to(sums.device), out=buffer)

    def apply_epilogue(self, node: Conv, sums: Tensor, tensors: dict[int, Tensor]) -> Tensor:
        """Apply the residual and the activation. Without gradients, `sums` is overwritten."""
        parameters = self.lowered.conv_parameters[node.target]
        buffer = None if torch.is_grad_enabled() else sums
        result = sums
        if node.residual is not None and not node.is_residual_last:
            result = torch.add(result, tensors[node.residual], out=buffer)
        if node.activation is None:
            return result if node.low is None else torch.clamp(result, node.low, node.high, out=buffer)
        slopes = [parameters.compute_slopes(self.device)] if node.activation == "prelu" else []
        result = ACTIVATIONS[node.activation](result, *slopes)
        if parameters.activation_gains is not None:
            result = torch.mul(result, parameters.activation_gains[:, None, None], out=buffer)
        if node.residual is not None and node.is_residual_last:
            result = torch.add(result, tensors[node.residual], out=buffer)
        return result

    def compute_norm_affine(self, node: Normalize) -> Tensor:
        transforms = [self.lowered.norm_transforms[node.target]]
        affine = torch.stack(compose_transforms(transforms, self.lowered.values[node.target].shape[0], self.device))
        return affine * self.lowered.gains.get(node.target, 1)

    def _run_normalize(self, node: Normalize, source: Tensor) -> Tensor:
        scale, shift = self.compute_norm_affine(node)
        if node.groups is None:
            return F.layer_norm(source.movedim(1, -1), scale.shape, scale, shift, node.epsilon).movedim(-1, 1)
        # F.group_norm refuses a group of one value.
        return torch.group_norm(source, node.groups, scale, shift, node.epsilon)

    def _convolve(self, node: Conv, source: Tensor, weight: Tensor) -> Tensor:
        """Return the node's sums, from the sparse training kernels if they are active for its layer."""
        layer = self.lowered.conv_parameters[node.target].layer
        window = (node.stride, node.padding, node.dilation)
        if isinstance(layer, SparseConv2d) and window == (layer.stride, layer.padding, layer.dilation):
            sums = apply_training_override(layer, source, weight, None)
            if sums is not None:
                return sums
        return convolve(source, weight, None, *window, node.groups)

    def compute_conv_parameters(self, node: Conv) -> tuple[Tensor, Tensor]:
        """Return the weights and [scale, bias, shift]. For an int8 source, the weights are integers held as floats."""
        parameters = self.lowered.conv_parameters[node.target]
        weight = parameters.compute_weight(self.device)
        affine = parameters.compute_affine(self.device)
        if not self.lowered.values[node.source].int8:
            return weight, affine
        assert parameters.tap_means is not None
        quantized, scale = quantize_weights(weight, parameters.weight_limits, parameters.has_narrow_weights)
        # The bias absorbs the mean error of rounding and clipping, which is all of the error for a constant input.
        correction = affine[0] * compute_mean_error(weight, quantized, scale, parameters.tap_means)
        return quantized, torch.stack([affine[0] * scale, affine[1] + correction, affine[2]])

    def _run_subgraph(self, node: OnnxSubgraph, tensors: dict[int, Tensor]) -> tuple[Tensor, ...]:
        # The inputs are copied, because ONNX Runtime leaves them unchanged even if the module works in place.
        inputs = [tensors[index].clone() for index in node.sources]
        results, _ = flatten_outputs(self.lowered.subgraph_modules[node.target](*inputs))
        return tuple(results)
