"""Runs a graph on an external engine."""

import logging
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from layers.backends.openvino import is_openvino_inherited
from layers.backends.registry import NATIVE_ENGINE, Runner, list_installed_engines, open_onnx
from layers.ir.call_validation import check_batch, check_thread_count
from layers.ir.graph import INPUT, OUTPUT, Graph
from layers.ir.output_structure import flatten_outputs, nest_outputs
from layers.process_local import ProcessLocal

logger = logging.getLogger(__name__)

NativeModelFactory = Callable[[Graph, int], Runner]


class OnnxModel:
    """A graph on ONNX Runtime or OpenVINO, with the call interface of the native engine's Model.

    `create_native_model` is the fallback in a forked process in which no external engine can run. It must be picklable.
    """

    def __init__(self, graph: Graph, threads: int, engine: str, create_native_model: NativeModelFactory) -> None:
        self.graph = graph
        self.threads = check_thread_count(threads)
        self.engine = engine
        self.input_shape = graph.values[INPUT].shape
        self.output_shape = graph.values[OUTPUT].shape
        self._create_native_model = create_native_model
        self._runner = ProcessLocal(partial(_create_runner, graph, threads, engine, create_native_model))

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxModel, (self.graph, self.threads, self.engine, self._create_native_model)

    def __call__(self, batch: Any) -> Any:
        images = check_batch(batch, self.input_shape)
        graph = self.graph
        if not len(images):
            outputs = [np.empty((0, *graph.values[index].shape), np.float32) for index in graph.outputs]
            return nest_outputs(outputs, graph.output_structure)
        outputs, _ = flatten_outputs(self._runner.get()(images))
        # These engines drop NaN in a ReLU, and when they quantize to int8.
        if not (math.isfinite(images.min()) and math.isfinite(images.max())):
            is_image_finite = np.isfinite(images).reshape(len(images), -1).all(axis=1)
            for output in outputs:
                output[~is_image_finite] = np.nan
        return nest_outputs(outputs, graph.output_structure)


def _create_runner(graph: Graph, thread_count: int, engine: str, create_native_model: NativeModelFactory) -> Runner:
    from layers.cpu_features import EXTERNAL_INT8_SATURATES
    from layers.ir.onnx_export import to_onnx

    model = to_onnx(graph, engine, "int7" if EXTERNAL_INT8_SATURATES else "int8").SerializeToString()
    if engine != "openvino" or not is_openvino_inherited():
        return open_onnx(engine, model, thread_count)

    fallback_engine = "onnxruntime" if "onnxruntime" in list_installed_engines() else NATIVE_ENGINE
    message = f"OpenVINO cannot run in a fork of a process that has used it; using {fallback_engine}"
    logger.info(message)
    warnings.warn(message, stacklevel=4)
    if fallback_engine == NATIVE_ENGINE:
        return create_native_model(graph, thread_count)
    return open_onnx(fallback_engine, model, thread_count)
