"""The configurations of the external engines, and their runners.

As a program it prepares and runs one model file, so that a crash ends only its own process:

    python -m benchmarks.rivals RIVAL_AS_JSON DIRECTORY
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

from benchmarks.quantizers import quantize_with_nncf, quantize_with_onnxruntime
from layers.backends.registry import Runner, list_installed_engines, open_onnx
from search.system.atomic import atomic_write

CALIBRATION_FILE = "calibration.npy"  # [batch index, image, channel, row, column]
FP32_FILE = "fp32.onnx"
_QDQ_FILE = "qdq.onnx"
_QOPERATOR_FILE = "qoperator.onnx"
_NNCF_FILE = "nncf/model.xml"


@dataclass(frozen=True)
class Rival:
    name: str
    engine: str
    file_name: str
    float_precision: str = "f32"  # of OpenVINO's layers that are not quantized


def list_rivals() -> list[Rival]:
    """Return the dense contenders that this host can run."""
    rivals = [
        Rival("onnxruntime fp32", "onnxruntime", FP32_FILE),
        Rival("onnxruntime int8 QDQ", "onnxruntime", _QDQ_FILE),
        Rival("onnxruntime int8 QOperator", "onnxruntime", _QOPERATOR_FILE),
    ]
    engines = list_comparable_engines()
    if "openvino" in engines:
        import openvino

        fp32 = Rival("openvino fp32", "openvino", FP32_FILE)
        int8 = Rival("openvino int8 NNCF", "openvino", _NNCF_FILE)
        rivals += [fp32, int8]
        precision = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        if precision != "f32":
            rivals.append(replace(fp32, name=f"openvino {precision}", float_precision=precision))
            rivals.append(replace(int8, name=f"{int8.name} with {precision}", float_precision=precision))
    return [rival for rival in rivals if rival.engine in engines]


def list_comparable_engines() -> list[str]:
    """Return the external engines, without ONNX Runtime if the instruction set is capped: it has no such cap."""
    from layers.cpu_features import FEATURES

    host_features = get_host_cpu_features()
    is_capped = any(host_features.get(name) and name not in FEATURES for name in ("avx2", "avxvnni", "avx512bw"))
    return [engine for engine in list_installed_engines()[1:] if not (is_capped and engine == "onnxruntime")]


def open_rival(rival: Rival, directory: Path, thread_count: int) -> Runner:
    """Return a runner that computes all outputs and returns the first, which the next call may overwrite."""
    path = directory / rival.file_name
    if rival.engine == "onnxruntime":
        return open_onnx(rival.engine, path.read_bytes(), thread_count)

    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if model.is_dynamic():  # a static shape is faster
        model.reshape(list(np.load(directory / CALIBRATION_FILE, mmap_mode="r").shape[1:]))
    config: dict[str, Any] = {
        "INFERENCE_NUM_THREADS": thread_count,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": rival.float_precision,
        "ENABLE_HYPER_THREADING": True,  # otherwise the thread count is limited to the physical cores
        "ENABLE_CPU_PINNING": False,  # the calling thread also runs the other contenders
    }
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda images: request.infer(images, share_inputs=True, share_outputs=True)[0]


def _prepare_and_run(rival: Rival, directory: Path) -> None:
    batches = list(np.load(directory / CALIBRATION_FILE))
    path = directory / rival.file_name
    if rival.file_name == _NNCF_FILE and not path.exists():
        with atomic_write(path.parent) as temporary_directory:
            temporary_directory.mkdir()
            quantize_with_nncf(directory / FP32_FILE, batches, temporary_directory / path.name)
    elif not path.exists():
        fp32_model = (directory / FP32_FILE).read_bytes()
        is_qdq = rival.file_name == _QDQ_FILE
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(quantize_with_onnxruntime(fp32_model, batches, "QDQ" if is_qdq else "QOperator"))
    if not np.isfinite(open_rival(rival, directory, 1)(batches[0])).all():
        sys.exit("the output is not finite")


if __name__ == "__main__":
    _prepare_and_run(Rival(**json.loads(sys.argv[1])), Path(sys.argv[2]))
