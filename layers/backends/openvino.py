"""Runs an ONNX model on OpenVINO."""

import functools
import os
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.backends.errors import translate_engine_errors
from layers.ir.onnx_checks import check_self_contained

MAX_COMPILED_BATCH_SIZES = 4  # in addition to batch size 1

_compiling_process_ids: set[int] = set()  # a forked process inherits the entries of its ancestors


def is_openvino_inherited() -> bool:
    """Return whether this process was forked from one in which OpenVINO had started its threads. It hangs there."""
    return bool(_compiling_process_ids - {os.getpid()})


@functools.cache
def _get_core() -> Any:
    import openvino

    return openvino.Core()


class OpenVinoRunner:
    """Compiles the model for the first few batch sizes that it is called with, since a static shape is faster.

    Each compiled size holds a copy of the weights, so a batch of any other size is split into those sizes.
    """

    def __init__(self, model: bytes, thread_count: int) -> None:
        with translate_engine_errors("openvino"):
            self._network = _get_core().read_model(check_self_contained(model))
        self._config = {
            "INFERENCE_NUM_THREADS": thread_count,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 where the CPU has it
            "ENABLE_CPU_PINNING": False,
        }
        self._idle_requests: dict[int, deque[Any]] = {1: deque()}  # by batch size

    def __call__(self, images: NDArray[np.float32]) -> Any:
        if len(images) in self._idle_requests or len(self._idle_requests) <= MAX_COMPILED_BATCH_SIZES:
            return self._infer_batch(images)
        batch_sizes = list(self._idle_requests)
        results = []
        while len(images):
            batch_size = max(size for size in batch_sizes if 0 < size <= len(images))
            results.append(self._infer_batch(images[:batch_size]))
            images = images[batch_size:]
        if isinstance(results[0], tuple):
            return tuple(map(np.concatenate, zip(*results, strict=True)))
        return np.concatenate(results)

    def _infer_batch(self, images: NDArray[np.float32]) -> Any:
        idle_requests = self._idle_requests.setdefault(len(images), deque())
        try:
            request = idle_requests.pop()
        except IndexError:
            request = self._create_request(images.shape)
        outputs = request.infer(images, share_inputs=images.flags.writeable).to_tuple()
        idle_requests.append(request)
        return outputs[0] if len(outputs) == 1 else outputs

    def _create_request(self, input_shape: tuple[int, ...]) -> Any:
        _compiling_process_ids.add(os.getpid())
        network = self._network.clone()
        network.reshape(list(input_shape))
        return _get_core().compile_model(network, "CPU", self._config).create_infer_request()
