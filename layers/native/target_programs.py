"""Compiles graphs to relocatable programs, in one child process for each target.

The engine's vector width is a module constant, so one process generates code for only one target.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layers.engine import executor
from layers.engine.codegen.descriptor import ADDRESS_FIELDS, DESCRIPTOR_BYTES, DESCRIPTOR_DTYPE
from layers.engine.codegen.jit import UnlinkedKernel
from layers.engine.compiler.compilation import ClosedSums, GraphCompiler, compute_closed_sums
from layers.engine.compiler.program import ConstantAddress
from layers.engine.kernels.nonfinite import propagate_nonfinite
from layers.engine.target import TARGET_VARIABLE, Target
from layers.errors import ConvSearchError, ExecutionError
from layers.ir.graph import Graph
from layers.native.kernel_objects import get_kernel_symbol, load_kernel_object
from layers.native.object_files import ObjectFile
from layers.native.specification import ModelSpec

_CHILD_SCRIPT = """
import gc, sys
gc.set_threshold(100_000)
from layers.native.target_programs import serve_request
serve_request(*sys.argv[1:])
"""


@dataclass(frozen=True)
class TargetProgram:
    """One graph's table of descriptors. The relocations are by index in `table_words`, whose entries there are 0."""

    table_words: NDArray[np.int64]
    step_count: int
    kernel_relocations: dict[int, str]  # a kernel's symbol
    constant_relocations: dict[int, NDArray[np.uint8]]  # a constant's contents
    arena_bytes: int
    fill_ranges: list[tuple[int, int, int]]  # as in Arena


@dataclass(frozen=True)
class TargetBuild:
    """One target's programs, in the order of the specs, and the object files of their kernels."""

    target: Target
    programs: list[TargetProgram]
    objects: list[ObjectFile]
    nonfinite_symbol: str
    executor_symbols: tuple[str, ...]  # of the main and the worker thread's loops; only the last target has them


def compile_targets(specs: Sequence[ModelSpec], targets: Sequence[Target]) -> list[TargetBuild]:
    """Compile valid specs for each of `targets`, concurrently."""
    # A child cannot run its kernels, so this process computes the constants that need them.
    jobs = [(spec.graph, spec.thread_count, compute_closed_sums(spec.graph)) for spec in specs]
    with TemporaryDirectory(prefix="convsearch-") as directory, ExitStack() as stack:
        request_path = Path(directory, "request")
        request_path.write_bytes(pickle.dumps((jobs, targets)))
        processes = []
        for target in targets:
            process = stack.enter_context(_start_child(target, request_path))
            stack.callback(process.kill)
            processes.append(process)
        return [_read_result(*pair, request_path) for pair in zip(processes, targets, strict=True)]


def _start_child(target: Target, request_path: Path) -> "subprocess.Popen[bytes]":
    variables = {TARGET_VARIABLE: target.name, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD_SCRIPT, request_path, target.name],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def _read_result(process: "subprocess.Popen[bytes]", target: Target, request_path: Path) -> TargetBuild:
    output = process.communicate()[0].decode(errors="replace")
    if process.returncode == -9:
        raise ExecutionError(f"The compiler of the {target.name} kernels was killed, probably for lack of memory.")
    if process.returncode:
        raise RuntimeError(f"the compiler of the {target.name} kernels exited with {process.returncode}:\n{output}")
    result: TargetBuild | ConvSearchError = pickle.loads(request_path.with_name(target.name).read_bytes())
    if isinstance(result, ConvSearchError):
        raise result
    return result


def serve_request(request_path: str, target_name: str) -> None:
    """In the child process, write the build for `target_name`, or the user's error, beside the request."""
    jobs, targets = pickle.loads(Path(request_path).read_bytes())
    [target] = [target for target in targets if target.name == target_name]
    result: TargetBuild | ConvSearchError
    try:
        result = _build_target(jobs, target, has_executor=target == targets[-1])
    except ConvSearchError as error:
        result = error
    Path(request_path).with_name(target_name).write_bytes(pickle.dumps(result))


def _build_target(jobs: Sequence[tuple[Graph, int, ClosedSums]], target: Target, has_executor: bool) -> TargetBuild:
    functions: dict[str, Any] = {}

    def require_function(function: Any) -> str:
        symbol = get_kernel_symbol(function)
        functions[symbol] = function
        return symbol

    programs = []
    for job in jobs:
        program = GraphCompiler(*job).compile()
        words = program.table.ravel().view(np.int64).copy()
        kernel_relocations = {}
        constant_relocations = {}
        descriptors = [descriptor for step_descriptors in program.descriptors for descriptor in step_descriptors]
        for index, descriptor in enumerate(descriptors):
            for name, value in descriptor.items():
                word_index = (index * DESCRIPTOR_BYTES + DESCRIPTOR_DTYPE.fields[name][1]) // words.itemsize  # type: ignore[index]
                if isinstance(value, UnlinkedKernel):
                    kernel_relocations[word_index] = require_function(value.function)
                elif isinstance(value, ConstantAddress):
                    constant_relocations[word_index] = value.memory
                    words[word_index] = 0
                elif name in ADDRESS_FIELDS and value:
                    raise TypeError(f"descriptor field {name} holds a computed address, which cannot be relocated")
        arena = program.arena
        relocations = kernel_relocations, constant_relocations
        programs.append(TargetProgram(words, len(program.steps), *relocations, arena.size_bytes, arena.fill_ranges))

    nonfinite_symbol = require_function(propagate_nonfinite)
    executor_functions = (executor.run_main_thread, executor.run_worker_thread) if has_executor else ()
    executor_symbols = tuple(map(require_function, executor_functions))
    objects = [load_kernel_object(function) for function in functions.values()]
    return TargetBuild(target, programs, objects, nonfinite_symbol, executor_symbols)
