"""The names of the engines, and the runner class of each external engine."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.backends.onnxruntime import OnnxRuntimeRunner
from layers.backends.openvino import OpenVinoRunner

Runner = Callable[[NDArray[np.float32]], Any]

# Each key is also the name of the engine's Python package.
_RUNNER_CLASSES: dict[str, Callable[[bytes, int], Runner]] = {
    "onnxruntime": OnnxRuntimeRunner,
    "openvino": OpenVinoRunner,
}

NATIVE_ENGINE = "convsearch"
EXTERNAL_ENGINES = tuple(_RUNNER_CLASSES)


def list_installed_engines() -> list[str]:
    return [NATIVE_ENGINE, *(engine for engine in EXTERNAL_ENGINES if find_spec(engine))]


def open_onnx(engine: str, model: bytes, threads: int) -> Runner:
    """Return a thread-safe runner, configured for latency, of an ONNX model. Several outputs are a sequence."""
    return _RUNNER_CLASSES[engine](model, threads)
