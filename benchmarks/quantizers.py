"""The external engines' own int8 quantizers. NNCF needs the `benchmarks` extra."""

import os
import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import layers  # noqa: F401 - switches off the engines' telemetry

# NNCF reports usage unless this is set before its first import.
os.environ["NNCF_CI"] = "1"

Batches = list[NDArray[np.float32]]
INPUT_NAME = "input0"


def quantize_with_onnxruntime(model: bytes, batches: Batches, format_name: Literal["QDQ", "QOperator"]) -> bytes:
    """Return the serialized ONNX `model` in int8, calibrated on `batches`."""
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.feeds = ({INPUT_NAME: batch} for batch in batches)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as directory:
        fp32_path, optimized_path, int8_path = (Path(directory, f"{name}.onnx") for name in ("fp32", "opt", "int8"))
        fp32_path.write_bytes(model)
        # Symbolic shape inference is for transformers; ONNX's own covers these networks.
        quantization.quant_pre_process(fp32_path, optimized_path, skip_symbolic_shape=True)
        quantization.quantize_static(
            optimized_path,
            int8_path,
            CalibrationReader(),
            quant_format=quantization.QuantFormat[format_name],
            per_channel=True,
            reduce_range=True,  # seven bits for weights, since the sums saturate on a CPU without VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
        return int8_path.read_bytes()


def quantize_with_nncf(onnx_path: Path, batches: Batches, xml_path: Path) -> None:
    """Write the model as int8 OpenVINO IR, with NNCF's default settings, calibrated on `batches`."""
    import nncf
    import openvino

    model = nncf.quantize(openvino.Core().read_model(onnx_path), nncf.Dataset(batches))
    openvino.save_model(model, xml_path, compress_to_fp16=False)
