"""Exports torch modules with torch's ONNX exporters: whole models, and the subgraphs that have no kernel."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx.utils import Extractor
from torch import Tensor, nn

from layers.backends.registry import open_onnx
from layers.errors import GraphError
from layers.ir.graph import get_array_key
from layers.ir.onnx_export import OPSET
from layers.ir.operators import OnnxSubgraph
from layers.ir.output_structure import flatten_outputs, list_output_names
from layers.lowering.lowered_graph import LoweredGraph
from layers.lowering.precision import reconcile_cudnn_precision
from layers.lowering.precision_selection import COMPARED_IMAGE_COUNT, measure_output_error
from layers.lowering.tracing import PROBE_BATCH_SIZE, create_probe_batch, trace_lengths
from layers.modules.state import copy_model, eval_mode

logger = logging.getLogger(__name__)

_Exporter = Callable[[nn.Module, tuple[Tensor, ...], Sequence[str]], onnx.ModelProto]

_COMPARED_IMAGE_COUNT = 16
_CALIBRATION_BATCH_SIZE = 8
# A graph of only these runs as fast from TorchScript's exporter as from dynamo, which takes many times longer to write
# it. TorchScript decomposes some other ops and computes shapes at run time, which could slow a baseline.
_DIRECT_OP_TYPES = frozenset(
    {"Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Constant", "Conv", "Flatten", "Gemm"}
    | {"GlobalAveragePool", "Identity", "MaxPool", "Relu"}
)


def export_onnx(model: nn.Module, images: Tensor) -> onnx.ModelProto:
    """Return the model as ONNX that reproduces its outputs on `images`, or raise GraphError."""
    model = _get_cpu_model(model)
    images = images[:_COMPARED_IMAGE_COUNT].cpu().contiguous()
    with eval_mode(model):
        expected = _run_each_image(lambda image: model(image.clone()), images)
        _, structure = flatten_outputs(model(images[:1].clone()))
    exported_module = model if structure == 0 else _FlatOutputs(model)

    def export_checked(name: str, export: _Exporter) -> onnx.ModelProto | str:
        """Return the exporter's model, or the reason why it cannot be used."""
        try:
            onnx_model = export(exported_module, (create_probe_batch(images),), list_output_names(structure))
            pairs = zip(_run_onnx(onnx_model, images), expected, strict=True)
            is_equal = all((actual - output).abs().max() <= 0.01 * output.abs().max() for actual, output in pairs)
        except Exception as error:  # the exporters run the user's code, and their own errors have no common base
            reason = _get_first_line(error)
        else:
            if is_equal:
                return onnx_model
            reason = "it gives other results there, as it does if it takes different paths for different images"
        logger.info("The %s ONNX exporter failed on the model: %s", name, reason)
        return reason

    traced = export_checked("TorchScript", _export_with_torchscript)
    if not isinstance(traced, str) and all(node.op_type in _DIRECT_OP_TYPES for node in traced.graph.node):
        return traced
    # Only TorchScript tracing gets past a branch on a tensor's values.
    for result in (export_checked("dynamo", _export_with_dynamo), traced):
        if not isinstance(result, str):
            return result
    raise GraphError(f"The model cannot be written as ONNX: {traced}")


def export_subgraph_arrays(lowered: LoweredGraph) -> dict[str, NDArray[Any]]:
    """Return the array `onnx` of each OnnxSubgraph. Each export has a fixed cost, so all are exported together."""
    nodes = [node for node in lowered.nodes if isinstance(node, OnnxSubgraph)]
    model = _get_cpu_model(_CombinedSubgraphs(lowered, nodes))
    input_shapes = [lowered.values[index].shape for node in nodes for index in node.sources]
    examples = tuple(torch.zeros(PROBE_BATCH_SIZE, *shape) for shape in input_shapes)
    output_names = [name for node in nodes for name in _list_output_names(node)]
    try:
        combined = _export_with_torchscript(model, examples, output_names)
    except RuntimeError as error:
        logger.info("The TorchScript ONNX exporter failed on the subgraphs, so dynamo runs: %s", _get_first_line(error))
        combined = _export_with_dynamo(model, examples, output_names)
    extractor = Extractor(combined)
    remaining_inputs = iter(_list_input_names(len(examples)))
    arrays = {}
    for node in nodes:
        input_names = list(islice(remaining_inputs, len(node.sources)))
        subgraph = extractor.extract_model(input_names, _list_output_names(node))
        arrays[get_array_key(node, "onnx")] = serialize_onnx(subgraph)
    return arrays


def quantize_onnx(model: onnx.ModelProto, images: Tensor, max_error: float | None) -> onnx.ModelProto:
    """Return the model with its convolutions and linear layers in int8, calibrated by ONNX Runtime on `images`.

    Return it unchanged if that gives its outputs a relative error of more than `max_error`.
    """
    from onnxruntime import quantization

    with TemporaryDirectory() as directory, _suppress_output():
        fp32_path = Path(directory, "fp32.onnx")
        int8_path = Path(directory, "int8.onnx")
        onnx.save(model, fp32_path)
        quantization.quantize_static(
            fp32_path,
            int8_path,
            _CalibrationReader(images),
            nodes_to_exclude=_list_probability_nodes(model),
            per_channel=True,
            reduce_range=True,  # seven bits for weights, since ONNX Runtime's sums saturate on a CPU without VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
        quantized = onnx.load(int8_path)
    compared_images = images[:COMPARED_IMAGE_COUNT].cpu().contiguous()
    error = measure_output_error(_run_onnx(quantized, compared_images), _run_onnx(model, compared_images))
    if max_error is not None and error > max_error:
        logger.info("The model stays in fp32, since ONNX Runtime's int8 has a relative error of %.2f", error)
        return model
    return quantized


def _run_onnx(model: onnx.ModelProto, images: Tensor) -> list[Tensor]:
    runner = open_onnx("onnxruntime", model.SerializeToString(), 1)
    return _run_each_image(lambda image: runner(image.numpy()), images)


def _run_each_image(run: Callable[[Tensor], Any], images: Tensor) -> list[Tensor]:
    """Return each output for all images, from batches of one."""
    results = [flatten_outputs(run(image))[0] for image in images.split(1)]
    return [torch.cat([torch.as_tensor(part) for part in parts]) for parts in zip(*results, strict=True)]


def serialize_onnx(model: onnx.ModelProto) -> NDArray[np.uint8]:
    return np.frombuffer(model.SerializeToString(), np.uint8)


def strip_metadata(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove the exporter's annotations in place, and return the model. Their stack traces hold absolute paths."""
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        for field in message.DESCRIPTOR.fields:
            if field.name in ("doc_string", "metadata_props"):
                message.ClearField(field.name)
            elif field.message_type is not None:
                value = getattr(message, field.name)
                if isinstance(value, Sequence):
                    pending.extend(value)
                elif message.HasField(field.name):
                    pending.append(value)
    return model


class _FlatOutputs(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(flatten_outputs(self.model(images))[0])


class _CombinedSubgraphs(nn.Module):
    """Runs independent subgraphs. Its inputs and outputs are theirs, concatenated in order."""

    def __init__(self, lowered: LoweredGraph, nodes: list[OnnxSubgraph]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(lowered.subgraph_modules[node.target] for node in nodes)
        self.input_counts = [len(node.sources) for node in nodes]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        for subgraph, input_count in zip(self.parts, self.input_counts, strict=True):
            result = subgraph(*(tensor.clone() for tensor in inputs[:input_count]))
            outputs += result if isinstance(result, tuple) else [result]
            inputs = inputs[input_count:]
        return tuple(outputs)


class _CalibrationReader:
    """Implements ONNX Runtime's CalibrationDataReader protocol."""

    def __init__(self, images: Tensor) -> None:
        self._batches = iter(images.cpu().split(_CALIBRATION_BATCH_SIZE))

    def get_next(self) -> dict[str, NDArray[np.float32]] | None:
        batch = next(self._batches, None)
        return None if batch is None else {"input0": batch.contiguous().numpy()}


def _export_with_dynamo(model: nn.Module, examples: tuple[Tensor, ...], output_names: Sequence[str]) -> onnx.ModelProto:
    """Export with a dynamic batch size, through torch.export."""
    shapes = torch.export.ShapesCollection()
    for example in examples:
        shapes[example] = {0: torch.export.Dim.DYNAMIC}
    with eval_mode(model), _suppress_output(), trace_lengths(model), reconcile_cudnn_precision():
        program = torch.onnx.export(
            model,
            examples,
            input_names=_list_input_names(len(examples)),
            output_names=output_names,
            dynamic_shapes=shapes.dynamic_shapes(model, examples),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    return strip_metadata(program.model_proto)


def _export_with_torchscript(
    model: nn.Module, examples: tuple[Tensor, ...], output_names: Sequence[str]
) -> onnx.ModelProto:
    """Export with a dynamic batch size, by tracing one run. It supports fewer ops than dynamo, and is far faster."""
    buffer = io.BytesIO()
    input_names = _list_input_names(len(examples))
    with eval_mode(model), _suppress_output(), trace_lengths(model):
        torch.onnx.export(
            model,
            examples,
            buffer,  # type: ignore[arg-type]
            input_names=input_names,
            output_names=output_names,
            dynamic_axes={name: {0: "batch"} for name in (*input_names, *output_names)},
            opset_version=OPSET,
            dynamo=False,
        )
    return strip_metadata(onnx.load_from_string(buffer.getvalue()))


def _list_input_names(input_count: int) -> list[str]:
    return [f"input{index}" for index in range(input_count)]


def _list_output_names(node: OnnxSubgraph) -> list[str]:
    return [f"value{index}" for index in node.targets]


def _list_probability_nodes(model: onnx.ModelProto) -> list[str]:
    """Return the names of the last layer and of all later nodes, if they give probabilities. Eight bits are too few."""
    layer_indices = [index for index, node in enumerate(model.graph.node) if node.op_type in ("Conv", "Gemm", "MatMul")]
    last_nodes = model.graph.node[max(layer_indices, default=0) :]
    if any(node.op_type in ("Softmax", "LogSoftmax", "Sigmoid") for node in last_nodes):
        return [node.name for node in last_nodes]
    return []


def _get_cpu_model(model: nn.Module) -> nn.Module:
    """Return `model` if it is on the CPU, and otherwise a copy that is."""
    if all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers())):
        return model
    return copy_model(model).cpu()


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Discard logs, warnings and printed text. The exporters print whole graphs even when they succeed."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
