"""Builds a program that times several models in interleaved rounds, and prints their latencies as JSON.

The models share one workspace, so that a small device needs memory for only one at a time. A model's turn initializes
the workspace, warms up for half a turn, and then measures the mean time of a call.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from llvmlite import ir
from numba.core.cgutils import alloca_once, for_range, get_or_insert_function
from numpy.typing import NDArray

from layers.engine.codegen.intrinsics import I8, I32, I64, call_llvm, to_pointer
from layers.engine.target import WORD_BYTES, Target
from layers.errors import ExecutionError
from layers.ir.graph import INPUT
from layers.native.interface import WORKSPACE_ALIGNMENT
from layers.native.ir_building import POINTER, VOID, define_function, define_string, define_words, get_symbol_address
from layers.native.library import compile_models
from layers.native.object_files import ObjectFile, build_archive, compile_data, compile_module, create_module
from layers.native.specification import ModelSpec, get_baseline_target
from layers.native.toolchain import Toolchain, find_toolchain

DEFAULT_ROUND_COUNT = 15
MAX_ROUND_COUNT = 1000
_TURN_NS = 20_000_000

_DOUBLE = ir.DoubleType()
_CLOCK_MONOTONIC = 1
_SC_NPROCESSORS_ONLN = 84
_STDERR = 2

Labels = Mapping[str, int | str]


@dataclass(frozen=True)
class TimedModel:
    spec: ModelSpec
    inputs: NDArray[np.float32]  # a turn runs all of these images equally often
    labels: Labels  # printed in the model's JSON object


def build_benchmark_program(
    models: Sequence[TimedModel], targets: Sequence[Target], path: Path, labels: Labels
) -> bool:
    """Write the executable, and return whether it is static.

    The models have distinct names and one thread count. `labels` are printed at the start of the JSON.
    """
    toolchain = find_toolchain(targets[0])
    compiled = compile_models([model.spec for model in models], targets)
    symbols_by_content: dict[bytes, str] = {}
    input_symbols = [
        symbols_by_content.setdefault(model.inputs.tobytes(), f"{model.spec.name}.inputs") for model in models
    ]
    objects = [compile_data(symbol, content, targets[0]) for content, symbol in symbols_by_content.items()]
    # The entry point must run on every CPU, and only the models check which kernels can.
    baseline = get_baseline_target(targets[0].architecture)
    builder = _MainBuilder(models, input_symbols, max(compiled.workspace_bytes.values()), baseline)
    main = compile_module(builder.build_module(labels), baseline)
    return _link_program(toolchain, [main, *objects, *compiled.objects], path)


def _link_program(toolchain: Toolchain, objects: Sequence[ObjectFile], path: Path) -> bool:
    """Link statically if the toolchain can, since the device's C library may be older. Return whether it could."""
    with TemporaryDirectory(prefix="convsearch-") as directory:
        Path(directory, "program.a").write_bytes(build_archive(objects))
        arguments = ["program.a", "-pthread", "-s", "-o", str(path.absolute())]
        try:
            toolchain.run_compiler(["-static", *arguments], Path(directory))
        except ExecutionError:
            toolchain.run_compiler(arguments, Path(directory))
            return False
    return True


class _MainBuilder:
    def __init__(
        self, models: Sequence[TimedModel], input_symbols: Sequence[str], workspace_bytes: int, target: Target
    ) -> None:
        self._models = models
        self._input_symbols = input_symbols
        self._architecture = target.architecture
        self._module = create_module("benchmark", target)
        self._workspace = self._define_buffer("workspace", workspace_bytes)

    def build_module(self, labels: Labels) -> ir.Module:
        builder, (argument_count, arguments) = define_function(self._module, "main", I32, [I32, POINTER])
        round_count = self._emit_round_count(builder, argument_count, arguments)
        turns = [self._define_turn(*pair) for pair in zip(self._models, self._input_symbols, strict=True)]
        latency_arrays = [builder.alloca(_DOUBLE, round_count) for _ in turns]
        with for_range(builder, round_count) as loop:
            for turn, latencies in zip(turns, latency_arrays, strict=True):
                builder.store(builder.call(turn, []), builder.gep(latencies, [loop.index]))
        self._emit_report(builder, labels, latency_arrays, round_count)
        self._emit_check(builder, call_llvm(builder, "fflush", I32, I64(0)), "The timings could not be written.")
        builder.ret(I32(0))
        return self._module

    def _emit_round_count(self, builder: ir.IRBuilder, argument_count: ir.Value, arguments: ir.Value) -> ir.Value:
        result = alloca_once(builder, I64)
        builder.store(I64(DEFAULT_ROUND_COUNT), result)
        with builder.if_then(builder.icmp_signed(">", argument_count, I32(1))):
            text = builder.load(builder.gep(to_pointer(builder, arguments, I64), [I64(1)]))
            end = alloca_once(builder, POINTER)
            count = call_llvm(builder, "strtol", I64, text, end, I32(10))
            is_out_of_range = builder.icmp_unsigned(">=", builder.sub(count, I64(1)), I64(MAX_ROUND_COUNT))
            has_suffix = builder.icmp_unsigned("!=", builder.load(builder.load(end)), I8(0))
            has_more_arguments = builder.icmp_signed(">", argument_count, I32(2))
            usage = (
                "Usage: benchmark [ROUNDS] > timings.json\n"
                f"ROUNDS is from 1 to {MAX_ROUND_COUNT}, and {DEFAULT_ROUND_COUNT} by default."
            )
            self._emit_check(builder, builder.or_(builder.or_(is_out_of_range, has_suffix), has_more_arguments), usage)
            builder.store(count, result)
        return builder.load(result)

    def _define_turn(self, model: TimedModel, input_symbol: str) -> ir.Function:
        """Define a function that returns the milliseconds of one call."""
        name = model.spec.name
        measure = self._define_measurement(model, input_symbol)
        worker_builder, (index,) = define_function(self._module, f"{name}.work", POINTER, [POINTER], is_internal=True)
        call_llvm(worker_builder, f"{name}_run_worker", I32, self._workspace, worker_builder.trunc(index, I32))
        worker_builder.ret(POINTER(None))

        builder, _ = define_function(self._module, f"{name}.time_turn", _DOUBLE, [], is_internal=True)
        status = call_llvm(builder, f"{name}_init", I32, self._workspace)
        self._emit_check(builder, status, "This CPU cannot run the program's kernels. Compile it without --kernels.")
        threads = [builder.alloca(I64) for _ in range(1, model.spec.thread_count)]
        worker = builder.ptrtoint(worker_builder.function, I64)
        for index, thread in enumerate(threads, 1):
            status = call_llvm(builder, "pthread_create", I32, thread, I64(0), worker, I64(index))
            self._emit_check(builder, status, "A thread could not be started. Compile with fewer --threads.")
        builder.call(measure, [I64(_TURN_NS // 2)])
        latency_ms = builder.call(measure, [I64(_TURN_NS)])
        call_llvm(builder, f"{name}_stop_workers", I32, self._workspace)
        for thread in threads:
            call_llvm(builder, "pthread_join", I32, builder.load(thread), I64(0))
        builder.ret(latency_ms)
        return builder.function

    def _define_measurement(self, model: TimedModel, input_symbol: str) -> ir.Function:
        """Define a function that runs the inputs for at least its argument's nanoseconds, and returns a call's ms."""
        name = model.spec.name
        inputs = get_symbol_address(self._module, input_symbol)
        input_bytes = model.spec.graph.values[INPUT].size * WORD_BYTES
        output = self._define_output(model.spec)
        builder, (min_ns,) = define_function(self._module, f"{name}.measure", _DOUBLE, [I64], is_internal=True)
        call_count = alloca_once(builder, I64, zfill=True)
        start_ns = _emit_clock_ns(builder)
        repeat, finish = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(repeat)

        builder.position_at_end(repeat)
        with for_range(builder, I64(len(model.inputs))) as loop:
            image = builder.add(inputs, builder.mul(loop.index, I64(input_bytes)))
            status = call_llvm(builder, f"{name}_run", I32, image, output, self._workspace)
            self._emit_check(builder, status, f"{name}_run failed.")
            builder.store(builder.add(builder.load(call_count), I64(1)), call_count)
        elapsed_ns = builder.sub(_emit_clock_ns(builder), start_ns)
        builder.cbranch(builder.icmp_signed("<", elapsed_ns, min_ns), repeat, finish)

        builder.position_at_end(finish)
        elapsed_ms = builder.fmul(builder.sitofp(elapsed_ns, _DOUBLE), _DOUBLE(1e-6))
        builder.ret(builder.fdiv(elapsed_ms, builder.sitofp(builder.load(call_count), _DOUBLE)))
        return builder.function

    def _define_output(self, spec: ModelSpec) -> ir.Constant:
        """Return the `output` argument of the model's run function: its buffer, or an array of its buffers."""
        sizes_bytes = [spec.graph.values[index].size * WORD_BYTES for index in spec.graph.outputs]
        buffers = [self._define_buffer(f"{spec.name}.output{index}", size) for index, size in enumerate(sizes_bytes)]
        if len(buffers) == 1:
            return buffers[0]
        return define_words(self._module, f"{spec.name}.outputs", buffers).ptrtoint(I64)

    def _define_buffer(self, name: str, size_bytes: int) -> ir.Constant:
        variable = ir.GlobalVariable(self._module, ir.ArrayType(I8, size_bytes), name)
        variable.linkage = "internal"
        variable.initializer = variable.value_type(None)
        variable.align = WORKSPACE_ALIGNMENT
        return variable.ptrtoint(I64)

    def _emit_report(
        self, builder: ir.IRBuilder, labels: Labels, latency_arrays: Sequence[ir.Value], round_count: ir.Value
    ) -> None:
        last_spec = self._models[-1].spec  # the workspace is still initialized for it
        kernels = call_llvm(builder, f"{last_spec.name}_get_kernels", I64, self._workspace)
        core_count = call_llvm(builder, "sysconf", I64, I32(_SC_NPROCESSORS_ONLN))
        fields = {**labels, "architecture": self._architecture, "threads": last_spec.thread_count}
        self._emit_text(builder, json.dumps(fields).removesuffix("}"))
        self._emit_printf(builder, ', "kernels": "%s", "cores": %ld, "points": [', kernels, core_count)
        for index, (model, latencies) in enumerate(zip(self._models, latency_arrays, strict=True)):
            opening = json.dumps({**model.labels, "rounds_ms": []}).removesuffix("]}")
            self._emit_text(builder, f"{',' if index else ''}\n {opening}")
            with for_range(builder, round_count) as loop:
                is_first = builder.icmp_signed("==", loop.index, I64(0))
                separator = builder.select(is_first, *(define_string(self._module, text) for text in ("", ", ")))
                self._emit_printf(builder, "%s%.5g", separator, builder.load(builder.gep(latencies, [loop.index])))
            self._emit_text(builder, "]}")
        self._emit_text(builder, "\n]}\n")

    def _emit_text(self, builder: ir.IRBuilder, text: str) -> None:
        self._emit_printf(builder, "%s", define_string(self._module, text))

    def _emit_printf(self, builder: ir.IRBuilder, format_string: str, *arguments: ir.Value) -> None:
        printf = get_or_insert_function(self._module, ir.FunctionType(I32, [I64], var_arg=True), "printf")
        builder.call(printf, [define_string(self._module, format_string), *arguments])

    def _emit_check(self, builder: ir.IRBuilder, status: ir.Value, message: str) -> None:
        """Unless `status` is 0, print `message` and exit."""
        with builder.if_then(builder.icmp_unsigned("!=", status, status.type(0))):
            line = f"{message}\n"
            call_llvm(builder, "write", I64, I32(_STDERR), define_string(self._module, line), I64(len(line)))
            call_llvm(builder, "_exit", VOID, I32(1))


def _emit_clock_ns(builder: ir.IRBuilder) -> ir.Value:
    timespec = alloca_once(builder, I64, size=2)
    call_llvm(builder, "clock_gettime", I32, I32(_CLOCK_MONOTONIC), timespec)
    seconds, nanoseconds = (builder.load(builder.gep(timespec, [I64(index)])) for index in range(2))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)
