"""Lowers a model to a torch module that computes what the engine will.

It is the reference that the kernels are tested against, and the model of quantization-aware training.
"""

import logging
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from layers.errors import GraphError, InputError
from layers.ir.graph import Graph, encode_filters, get_array_key
from layers.ir.operators import Conv, GlobalAvgPool, Multiply, Normalize, OnnxSubgraph, Operator, Pack, SelectChannels
from layers.ir.output_structure import OutputStructure, flatten_outputs, nest_outputs
from layers.lowering.errors import UnsupportedModelError, translate_model_errors
from layers.lowering.fusion import fuse_graph
from layers.lowering.graph_calibration import calibrate_graph
from layers.lowering.interpreter import Interpreter
from layers.lowering.lowered_graph import LoweredGraph, wrap_as_onnx_subgraph
from layers.lowering.precision import disable_reduced_precision
from layers.lowering.precision_selection import DEFAULT_MAX_ERROR
from layers.lowering.tracing import trace_model
from layers.modules.state import copy_model, eval_mode, get_device

logger = logging.getLogger(__name__)

PRECISIONS = ("fp32", "int8")


class Simulation(nn.Module):
    """Runs a lowered graph on the model's parameters. Batch norms are folded, so they always act as in eval mode."""

    def __init__(self, model: nn.Module, lowered: LoweredGraph) -> None:
        super().__init__()
        self.model = model
        self.lowered = lowered
        self.interpreter = Interpreter(lowered, get_device(model))

    def forward(self, images: Tensor) -> Any:
        return nest_outputs(self.interpreter.run_graph(images), self.lowered.output_structure)

    def build_graph(self) -> Graph:
        """Return the graph for the current values of the parameters."""
        arrays: dict[str, NDArray[Any]] = {}
        with eval_mode(self):
            for node in self.lowered.nodes:
                arrays |= {get_array_key(node, name): array for name, array in self._build_arrays(node).items()}
            if self.lowered.subgraph_modules:
                from layers.lowering.onnx_fallback import export_subgraph_arrays

                arrays |= export_subgraph_arrays(self.lowered)
        return self._create_graph(arrays)

    def _create_graph(self, arrays: dict[str, NDArray[Any]]) -> Graph:
        return Graph(tuple(self.lowered.values), tuple(self.lowered.nodes), arrays, self.lowered.output_structure)

    def _build_arrays(self, node: Operator) -> dict[str, NDArray[Any]]:
        match node:
            case Conv():
                return self._build_conv_arrays(node)
            case Pack() | GlobalAvgPool() | Multiply():
                return _convert_tensors(gains=self.interpreter.compute_gains(node))
            case Normalize():
                return _convert_tensors(affine=self.interpreter.compute_norm_affine(node))
            case SelectChannels():
                return _convert_tensors(channels=self.lowered.selected_channels[node.target].int())
            case _:
                return {}

    def _build_conv_arrays(self, node: Conv) -> dict[str, NDArray[Any]]:
        parameters = self.lowered.conv_parameters[node.target]
        weight, affine = self.interpreter.compute_conv_parameters(node)
        int8 = self.lowered.values[node.source].int8
        # Denormal weights are many times slower to multiply, and too small to matter.
        weight = F.hardshrink(weight, 1e-30).to(torch.int8 if int8 else torch.float32)
        tap_means = parameters.tap_means
        return encode_filters(weight.contiguous().cpu().numpy()) | _convert_tensors(
            affine=affine,
            source_means=None if tap_means is None else tap_means.view(-1, math.prod(node.kernel)).mean(1),
            slopes=parameters.compute_slopes(weight.device) if node.activation == "prelu" else None,
            gains=parameters.activation_gains,
            sum_ranges=parameters.sum_ranges if int8 else None,
            pixel_factors=parameters.pixel_factors,
        )


def _convert_tensors(**tensors: Tensor | None) -> dict[str, NDArray[Any]]:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items() if tensor is not None}


class _FallbackSimulation(Simulation):
    """A model that cannot be lowered. ONNX Runtime runs all of it, and also quantizes it."""

    def __init__(
        self, model: nn.Module, lowered: LoweredGraph, images: Tensor, int8: bool, max_error: float | None
    ) -> None:
        super().__init__(model, lowered)
        self._images = images
        self._int8 = int8
        self._max_error = max_error

    def build_graph(self) -> Graph:
        from layers.lowering.onnx_fallback import export_onnx, quantize_onnx, serialize_onnx

        onnx_model = export_onnx(self.model, self._images)
        if self._int8:
            onnx_model = quantize_onnx(onnx_model, self._images, self._max_error)
        [node] = self.lowered.nodes
        return self._create_graph({get_array_key(node, "onnx"): serialize_onnx(onnx_model)})


class _CheckingInterpreter(Interpreter):
    """Runs a new graph on one image, and raises UnsupportedModelError where the model's ops contradict the trace."""

    def run_node(self, node: Operator, tensors: dict[int, Tensor]) -> tuple[Tensor, ...]:
        results = super().run_node(node, tensors)
        for index, result in zip(node.targets, results, strict=True):
            # Tracing mistakes any first axis of the probe's length, such as three colour channels, for the batch axis.
            if result.numel() != self.lowered.values[index].size:
                raise UnsupportedModelError(f"{node.name} gives the shape {tuple(result.shape)} for a batch of one")
        return results

    def _run_subgraph(self, node: OnnxSubgraph, tensors: dict[int, Tensor]) -> tuple[Tensor, ...]:
        with translate_model_errors():
            return super()._run_subgraph(node, tensors)


def simulate(
    model: nn.Module, images: Any, precision: str = "fp32", max_error: float | None = DEFAULT_MAX_ERROR
) -> Simulation:
    """Return the simulation of `model` in eval mode, calibrated on the batch `images`.

    In int8, layers get more precision until the outputs' relative error is at most `max_error`. With None, none does.
    If the model cannot be lowered, ONNX Runtime runs all of it, and `lowered.tracing_error` holds the reason.
    """
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    int8 = precision == "int8"
    images = convert_images(images).to(get_device(model))
    # By default a GPU's convolutions keep ten mantissa bits, which would be mistaken for an incorrect trace.
    with eval_mode(model), disable_reduced_precision(images.device):
        expected, structure = _compute_reference_outputs(model, images[:1])
        try:
            lowered = fuse_graph(trace_model(model, images), structure)
            _compare_with_model(lowered, model, images[:1], expected)
        except UnsupportedModelError as error:
            logger.info("The whole model runs in ONNX Runtime: %s", error)
            port_shapes = [tuple(tensor.shape[1:]) for tensor in (images, *expected)]
            lowered = wrap_as_onnx_subgraph(model, port_shapes, structure, str(error))
            return _FallbackSimulation(model, lowered, images, int8, max_error)
        _check_finite_parameters(lowered, model)
        simulation = Simulation(model, lowered)
        calibrate_graph(simulation.interpreter, images, int8, max_error)
    return simulation


def convert_images(images: Any) -> Tensor:
    """Return calibration images as a tensor, or raise InputError if they are not a batch of finite float32."""
    try:
        batch = images.detach() if isinstance(images, Tensor) else torch.tensor(np.asarray(images))
    except (TypeError, ValueError) as error:  # ragged, or not numbers
        raise InputError(f"images must be a batch of finite float32, got {type(images).__name__}: {error}") from None
    is_batch = batch.dtype == torch.float32 and batch.ndim >= 2 and batch.numel() > 0
    if not is_batch or not batch.abs().max().isfinite():
        raise InputError(f"images must be a batch of finite float32, got {batch.dtype} {tuple(batch.shape)}")
    return batch


def measure_rounding_noise(model: nn.Module, images: Tensor) -> float:
    """Return the largest change in the outputs that float32 rounding causes. Deep or steep gates can amplify it."""
    expected, _ = flatten_outputs(model(images.clone()))
    perturbed_outputs, _ = flatten_outputs(model(images * (1 + 1e-6)))
    float64_outputs, _ = flatten_outputs(copy_model(model).double()(images.double()))
    pairs = zip(perturbed_outputs + float64_outputs, expected * 2, strict=True)
    return max(float((output - reference).abs().max()) for output, reference in pairs)


def _compute_reference_outputs(model: nn.Module, image: Tensor) -> tuple[list[Tensor], OutputStructure]:
    result = model(image.clone())
    outputs, structure = flatten_outputs(result)
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise InputError(
            f"the model must return one tensor, or tuples, lists and dicts of tensors, got {type(result).__name__}"
        )
    if not all(output.isfinite().all() for output in outputs):
        raise GraphError(f"the model's output is not finite on the first image{_describe_nonfinite_tensors(model)}")
    return outputs, structure


def _compare_with_model(lowered: LoweredGraph, model: nn.Module, image: Tensor, outputs: list[Tensor]) -> None:
    """Raise UnsupportedModelError unless `lowered` gives `outputs`. Tracing silently omits hooks and in-place ops."""
    for actual, expected in zip(_CheckingInterpreter(lowered, image.device).run_graph(image), outputs, strict=True):
        # A model that ends in `squeeze()` drops the batch axis of a single image, and its graph does not.
        if actual.squeeze().shape != expected.squeeze().shape:
            raise UnsupportedModelError(
                f"its traced form gives shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
            )
        difference = (actual.squeeze() - expected.squeeze()).abs().max()
        if difference > 1e-3 * expected.abs().max():
            with translate_model_errors():
                noise = measure_rounding_noise(model, image)
            if difference > 10 * noise:
                raise UnsupportedModelError(
                    "its traced form gives other results, as hooks or changes in place can cause"
                )


def _check_finite_parameters(lowered: LoweredGraph, model: nn.Module) -> None:
    """Raise GraphError for a non-finite weight, even if a ReLU6 or a sigmoid hides it in the model's output."""
    device = get_device(model)
    for node in lowered.nodes:
        if not isinstance(node, Conv):
            continue
        parameters = lowered.conv_parameters[node.target]
        total = parameters.compute_weight(device).sum() + parameters.compute_affine(device).sum()
        if not total.isfinite():
            cause = _describe_nonfinite_tensors(model)
            raise GraphError(f"layer {node.name!r} has a weight, bias or batch norm that is not finite{cause}")


def _describe_nonfinite_tensors(model: nn.Module) -> str:
    """Return a clause that names the model's first non-finite tensors, or an empty string if it has none."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    names = [name for name, tensor in tensors if not tensor.isfinite().all()]
    if not names:
        return ""
    return f": found NaN or infinity in {', '.join(names[:3])}. Use a checkpoint from before the training diverged."
