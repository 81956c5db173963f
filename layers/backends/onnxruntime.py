"""Runs an ONNX model on ONNX Runtime."""

from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.backends.errors import translate_engine_errors
from layers.errors import InputError
from layers.ir.onnx_checks import check_self_contained

_ERROR_SEVERITY = 3


def create_onnxruntime_session(model: bytes, thread_count: int, allow_spinning: bool = True) -> Any:
    if not find_spec("onnxruntime"):
        raise InputError("this model needs onnxruntime, which is not installed. `pip install onnxruntime` adds it.")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = _ERROR_SEVERITY
    options.add_session_config_entry("session.intra_op.allow_spinning", "1" if allow_spinning else "0")
    # Threads that kept spinning after a call would take cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with translate_engine_errors("onnxruntime"):
        return onnxruntime.InferenceSession(check_self_contained(model), options, providers=["CPUExecutionProvider"])


class OnnxRuntimeRunner:
    def __init__(self, model: bytes, thread_count: int) -> None:
        self._session = create_onnxruntime_session(model, thread_count)
        self._input_name = self._session.get_inputs()[0].name

    def __call__(self, images: NDArray[np.float32]) -> Any:
        outputs = self._session.run(None, {self._input_name: images})
        return outputs[0] if len(outputs) == 1 else outputs
