"""The callable that `layers.compile` and `layers.load` return."""

import time
from collections import deque
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.backends.onnxruntime import create_onnxruntime_session
from layers.engine.codegen.descriptor import PORT_BYTES
from layers.engine.compiler.compilation import compile_graph
from layers.engine.compiler.program import Program, Step
from layers.engine.executor import ParallelExecutor
from layers.engine.kernels.nonfinite import propagate_nonfinite
from layers.errors import GraphError
from layers.ir.call_validation import check_batch, check_thread_count
from layers.ir.graph import INPUT, OUTPUT, Graph
from layers.ir.operators import OnnxSubgraph, Pack
from layers.ir.output_structure import nest_outputs
from layers.process_local import ProcessLocal

Array = NDArray[np.float32]

_MIN_STEP_MS = 1e-5  # a profile's lower bound, since subtracting the overhead can give a negative time


class _ExecutionContext:
    """The workspace, the intermediate arrays and the worker threads of one call in progress."""

    def __init__(self, program: Program) -> None:
        values = program.graph.values
        workspace = program.create_workspace()
        self.executor = ParallelExecutor(program.table, workspace)
        self.arrays: dict[int, Array] = {}  # by value index
        ports = workspace[: len(values) * PORT_BYTES].view(np.int64)
        for index in program.graph.intermediate_arrays:
            self.arrays[index] = np.zeros((1, *values[index].shape), np.float32)
            ports[index] = self.arrays[index].ctypes.data


def _create_context_pool(program: Program) -> deque[_ExecutionContext]:
    return deque([_ExecutionContext(program)])


def _create_subgraph_session(graph: Graph, node: OnnxSubgraph, thread_count: int) -> Any:
    session = create_onnxruntime_session(graph.get_array(node, "onnx").tobytes(), thread_count, allow_spinning=False)
    if len(session.get_inputs()) != len(node.sources) or len(session.get_outputs()) != len(node.targets):
        raise GraphError(f"node {node.name!r}: its ONNX model has other inputs or outputs than the node")
    return session


def _find_quantized_intermediates(graph: Graph) -> set[int]:
    """Return the indices of the intermediate arrays that are packed to int8, which drops their non-finite values."""
    indices = {node.source for node in graph.nodes if isinstance(node, Pack) and graph.values[node.target].int8}
    return indices - {INPUT, *graph.outputs}


class Model:
    """Maps a normalised float32 NCHW batch to NumPy arrays, nested as the module's outputs were.

    It is thread-safe, fork-safe and picklable.
    """

    def __init__(self, graph: Graph, threads: int = 1) -> None:
        self.graph = graph
        self.threads = check_thread_count(threads)
        self._program = compile_graph(graph, threads)
        self.input_shape = graph.values[INPUT].shape
        self.output_shape = graph.values[OUTPUT].shape
        self._output_shapes = [graph.values[index].shape for index in graph.outputs]
        self._sessions = {
            node: ProcessLocal(partial(_create_subgraph_session, graph, node, threads))
            for _, node in self._program.onnx_subgraphs
        }
        self._idle_contexts = ProcessLocal(partial(_create_context_pool, self._program))
        self._quantized_intermediates = _find_quantized_intermediates(graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.graph, self.threads)

    @property
    def workspace_bytes(self) -> int:
        """The size of one call's workspace, which does not depend on the batch size."""
        return self._program.arena.size_bytes

    def __call__(self, batch: Any) -> Any:
        images = check_batch(batch, self.input_shape)
        outputs = self._allocate_outputs(len(images))
        if len(images):
            self._run_batch(images, outputs)
        return nest_outputs(outputs, self.graph.output_structure)

    def profile(self, batch: Any, repeats: int = 20) -> list[tuple[Step, float]]:
        """Return each step with its median time in milliseconds on the first image of `batch`."""
        image = check_batch(batch, self.input_shape)[:1]
        context = _ExecutionContext(self._program)
        batches = [image, *self._allocate_outputs(1)]
        self._run_image(context, batches)

        steps = self._program.steps
        seconds = np.empty((repeats, len(steps) + 1))
        for repeat_seconds in seconds:
            # The last call runs no step, and so measures the Python overhead of each call.
            for step_index in range(len(steps) + 1):
                start_time = time.perf_counter()
                context.executor.run(step_index, min(step_index + 1, len(steps)), batches)
                repeat_seconds[step_index] = time.perf_counter() - start_time
        *steps_ms, overhead_ms = np.median(seconds, axis=0) * 1e3
        return [(step, max(float(ms - overhead_ms), _MIN_STEP_MS)) for step, ms in zip(steps, steps_ms, strict=True)]

    def _allocate_outputs(self, image_count: int) -> list[Array]:
        return [np.empty((image_count, *shape), np.float32) for shape in self._output_shapes]

    def _run_batch(self, images: Array, outputs: list[Array]) -> None:
        idle_contexts = self._idle_contexts.get()
        try:
            context = idle_contexts.pop()
        except IndexError:
            context = _ExecutionContext(self._program)
        batches = [images, *outputs]
        if self._sessions:
            for index in range(len(images)):
                self._run_image(context, [batch[index : index + 1] for batch in batches])
        else:
            context.executor.run(0, len(self._program.steps), batches)
        idle_contexts.append(context)
        for output in outputs:
            propagate_nonfinite(images.ravel(), output.ravel(), len(images))

    def _run_image(self, context: _ExecutionContext, batches: list[Array]) -> None:
        """Run one image, alternating between the steps and the ONNX subgraphs. `batches` are the input and outputs."""
        arrays = context.arrays | dict(enumerate(batches))
        step_start = 0
        for step_stop, node in self._program.onnx_subgraphs:
            context.executor.run(step_start, step_stop, batches)
            step_start = step_stop
            session = self._sessions[node].get()
            feed = {port.name: arrays[index] for port, index in zip(session.get_inputs(), node.sources, strict=True)}
            for index, result in zip(node.targets, session.run(None, feed), strict=True):
                arrays[index][...] = result
        context.executor.run(step_start, len(self._program.steps), batches)
        for index in self._quantized_intermediates:
            for output in batches[OUTPUT:]:
                propagate_nonfinite(arrays[index].ravel(), output.ravel(), 1)
