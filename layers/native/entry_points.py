"""Generates the functions that a library's header declares. They use only the instructions that every CPU has."""

from collections.abc import Sequence

from llvmlite import ir
from numba.core.cgutils import get_or_insert_function, memset

from layers.engine.codegen.descriptor import PORT_BYTES
from layers.engine.codegen.intrinsics import I8, I32, I64, call_llvm, to_pointer
from layers.engine.target import AARCH64, WORD_BYTES, X86_64, Target
from layers.ir.graph import INPUT
from layers.ir.output_structure import list_output_paths
from layers.native.cpu_detection import define_support_check
from layers.native.interface import WORKSPACE_ALIGNMENT, Status
from layers.native.ir_building import (
    POINTER,
    define_function,
    define_string,
    define_words,
    emit_call,
    emit_pointer,
    emit_return_if,
    get_symbol_address,
)
from layers.native.object_files import ObjectFile, compile_module, create_module
from layers.native.program_module import ProgramField, get_program_symbol
from layers.native.specification import ModelSpec, get_baseline_target
from layers.native.target_programs import TargetBuild
from layers.native.workspace import KEY_OFFSET, PROGRAM_OFFSET, STOP_OFFSET, WAKE_COUNT_OFFSET, WorkspaceLayout

_FUTEX_SYSCALLS = {X86_64: 202, AARCH64: 98}
_FUTEX_WAIT_PRIVATE = 128
_FUTEX_WAKE_PRIVATE = 129


def compile_entry_points(spec: ModelSpec, builds: Sequence[TargetBuild], layout: WorkspaceLayout) -> ObjectFile:
    baseline = get_baseline_target(builds[0].target.architecture)
    return compile_module(_EntryPointBuilder(spec, builds, layout, baseline).build_module(), baseline)


class _EntryPointBuilder:
    def __init__(
        self, spec: ModelSpec, builds: Sequence[TargetBuild], layout: WorkspaceLayout, baseline: Target
    ) -> None:
        self._spec = spec
        self._layout = layout
        self._architecture = baseline.architecture
        self._module = module = create_module(spec.name, baseline)
        self._programs = {
            build.target: get_symbol_address(module, get_program_symbol(spec, build.target)) for build in builds
        }
        self._main_loop, self._worker_loop = (get_symbol_address(module, name) for name in builds[-1].executor_symbols)

    def build_module(self) -> ir.Module:
        self._define_init()
        self._define_run()
        if self._spec.normalization:
            self._define_run_pixels()
        self._define_run_worker()
        self._define_stop_workers()
        self._define_get_kernels()
        self._define_name_lookup("get_class_name", self._spec.class_names)
        self._define_name_lookup("get_output_name", list_output_paths(self._spec.graph.output_structure))
        return self._module

    def _define_entry_point(
        self, suffix: str, parameter_types: Sequence[ir.Type], return_type: ir.Type = I32
    ) -> tuple[ir.IRBuilder, list[ir.Value]]:
        return define_function(self._module, f"{self._spec.name}_{suffix}", return_type, parameter_types)

    def _define_init(self) -> None:
        builder, (workspace, name) = self._define_entry_point("init_kernels", [POINTER, POINTER])
        self._emit_initialization(builder, workspace, name)
        init_kernels = builder.function
        builder, _ = self._define_entry_point("init", [POINTER])
        builder.ret(builder.call(init_kernels, [builder.function.args[0], POINTER(None)]))

    def _emit_initialization(self, builder: ir.IRBuilder, workspace: ir.Value, name: ir.Value) -> None:
        layout = self._layout
        _emit_address_check(builder, workspace, WORKSPACE_ALIGNMENT)
        program = builder.call(self._define_selection(), [name])
        emit_return_if(builder, _emit_is_null(builder, program), I32(Status.ERROR_UNSUPPORTED))
        memset(builder, to_pointer(builder, workspace, I8), I64(layout.converted_input), 0)
        emit_call(
            builder, _emit_field(builder, program, ProgramField.FILL_ARENA), _emit_sum(builder, workspace, layout.arena)
        )
        for index, offset in layout.arrays.items():
            port = emit_pointer(builder, workspace, layout.arena + index * PORT_BYTES)
            builder.store(_emit_sum(builder, workspace, offset), port)
        builder.store(program, emit_pointer(builder, workspace, PROGRAM_OFFSET))
        builder.store(self._emit_key(builder, workspace), emit_pointer(builder, workspace, KEY_OFFSET))
        builder.ret(I32(Status.SUCCESS))

    def _define_selection(self) -> ir.Function:
        """Define a function that returns the first supported program of a name, or of any name for null, or else 0."""
        builder, (name,) = define_function(self._module, "select_program", I64, [I64], is_internal=True)
        for target, program in self._programs.items():
            target_name = _emit_field(builder, program, ProgramField.NAME)
            requested_name = builder.select(_emit_is_null(builder, name), target_name, name)
            names = (to_pointer(builder, address, I8) for address in (requested_name, target_name))
            with builder.if_then(_emit_is_null(builder, call_llvm(builder, "strcmp", I32, *names))):
                emit_return_if(builder, builder.call(define_support_check(self._module, target), []), program)
        builder.ret(I64(0))
        return builder.function

    def _define_run(self) -> None:
        graph = self._spec.graph
        builder, (source, output, workspace) = self._define_entry_point("run", [POINTER] * 3)
        program = self._emit_workspace_check(builder, workspace)
        _emit_address_check(builder, source, WORD_BYTES)
        outputs = self._emit_output_addresses(builder, output)
        self._emit_steps(builder, workspace, program, [source, *outputs])
        propagate = _emit_field(builder, program, ProgramField.PROPAGATE_NONFINITE)
        for index, address in zip(graph.outputs, outputs, strict=True):
            emit_call(builder, propagate, source, graph.values[INPUT].size, address, graph.values[index].size, 1)
        builder.ret(I32(Status.SUCCESS))

    def _define_run_pixels(self) -> None:
        channel_count, _, width = self._spec.graph.values[INPUT].shape
        parameter_types = [POINTER, I64, POINTER, POINTER]
        builder, (pixels, row_bytes, output, workspace) = self._define_entry_point("run_pixels", parameter_types)
        program = self._emit_workspace_check(builder, workspace)
        _emit_address_check(builder, pixels, 1)
        is_row_short = builder.icmp_signed("<", row_bytes, I64(channel_count * width))
        emit_return_if(builder, is_row_short, I32(Status.ERROR_ARGUMENT))
        outputs = self._emit_output_addresses(builder, output)
        source = _emit_sum(builder, workspace, self._layout.converted_input)
        emit_call(builder, _emit_field(builder, program, ProgramField.CONVERT_PIXELS), pixels, row_bytes, source)
        self._emit_steps(builder, workspace, program, [source, *outputs])
        builder.ret(I32(Status.SUCCESS))

    def _define_run_worker(self) -> None:
        builder, (workspace, index) = self._define_entry_point("run_worker", [POINTER, I32])
        program = self._emit_workspace_check(builder, workspace)
        is_invalid = builder.icmp_unsigned(">=", builder.sub(index, I32(1)), I32(self._spec.thread_count - 1))
        emit_return_if(builder, is_invalid, I32(Status.ERROR_ARGUMENT))
        loop = builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        # The count is read first, so the wait returns at once if a call or a stop has come since.
        wake_count = builder.load_atomic(emit_pointer(builder, workspace, WAKE_COUNT_OFFSET, I32), "seq_cst", 4)
        is_stopped = builder.load_atomic(emit_pointer(builder, workspace, STOP_OFFSET), "seq_cst", 8)
        emit_return_if(builder, builder.not_(_emit_is_null(builder, is_stopped)), I32(Status.SUCCESS))
        arguments = self._emit_executor_arguments(builder, workspace, program)
        emit_call(builder, self._worker_loop, *arguments, builder.zext(index, I64))
        self._emit_futex(builder, workspace, _FUTEX_WAIT_PRIVATE, builder.zext(wake_count, I64))
        builder.branch(loop)

    def _define_stop_workers(self) -> None:
        builder, (workspace,) = self._define_entry_point("stop_workers", [POINTER])
        self._emit_workspace_check(builder, workspace)
        builder.store_atomic(I64(1), emit_pointer(builder, workspace, STOP_OFFSET), "seq_cst", 8)
        self._emit_wake(builder, workspace)
        builder.ret(I32(Status.SUCCESS))

    def _define_get_kernels(self) -> None:
        builder, (workspace,) = self._define_entry_point("get_kernels", [POINTER], POINTER)
        program = self._emit_workspace_check(builder, workspace)
        builder.ret(to_pointer(builder, _emit_field(builder, program, ProgramField.NAME), I8))

    def _define_name_lookup(self, suffix: str, names: Sequence[str]) -> None:
        table = define_words(self._module, f"{suffix}.names", [define_string(self._module, name) for name in names])
        builder, (index,) = self._define_entry_point(suffix, [I32], POINTER)
        emit_return_if(builder, builder.icmp_unsigned(">=", index, I32(len(names))), POINTER(None))
        builder.ret(to_pointer(builder, builder.load(builder.gep(table, [I32(0), index])), I8))

    def _emit_key(self, builder: ir.IRBuilder, workspace: ir.Value) -> ir.Value:
        return builder.xor(workspace, next(iter(self._programs.values())))

    def _emit_workspace_check(self, builder: ir.IRBuilder, workspace: ir.Value) -> ir.Value:
        """Return from the function unless `workspace` is initialized. The result is its program record's address."""
        _emit_address_check(builder, workspace, WORKSPACE_ALIGNMENT)
        key = builder.load(emit_pointer(builder, workspace, KEY_OFFSET))
        is_foreign = builder.icmp_unsigned("!=", key, self._emit_key(builder, workspace))
        _emit_failure_if(builder, is_foreign, Status.ERROR_UNINITIALIZED)
        return builder.load(emit_pointer(builder, workspace, PROGRAM_OFFSET))

    def _emit_output_addresses(self, builder: ir.IRBuilder, output: ir.Value) -> list[ir.Value]:
        """Return the checked address of each output. With several, `output` is an array of their addresses."""
        addresses = [output]
        output_count = len(self._spec.graph.outputs)
        if output_count > 1:
            _emit_address_check(builder, output, PORT_BYTES)
            addresses = [builder.load(emit_pointer(builder, output, i * PORT_BYTES)) for i in range(output_count)]
        for address in addresses:
            _emit_address_check(builder, address, WORD_BYTES)
        return addresses

    def _emit_executor_arguments(self, builder: ir.IRBuilder, workspace: ir.Value, program: ir.Value) -> list[ir.Value]:
        return [
            _emit_field(builder, program, ProgramField.TABLE),
            I64(self._spec.thread_count),
            _emit_sum(builder, workspace, self._layout.arena),
            _emit_sum(builder, workspace, self._layout.sync_buffer),
        ]

    def _emit_steps(
        self, builder: ir.IRBuilder, workspace: ir.Value, program: ir.Value, arrays: Sequence[ir.Value]
    ) -> None:
        """Run the whole table on one image. `arrays` holds the addresses of the input and the outputs."""
        batches = _emit_sum(builder, workspace, self._layout.batches)
        for port, address in enumerate(arrays):
            builder.store(address, emit_pointer(builder, batches, 2 * port * PORT_BYTES))
        if self._spec.thread_count > 1:
            self._emit_wake(builder, workspace)
        arguments = self._emit_executor_arguments(builder, workspace, program)
        step_count = _emit_field(builder, program, ProgramField.STEP_COUNT)
        emit_call(builder, self._main_loop, *arguments, 0, step_count, 1, batches, len(arrays))

    def _emit_wake(self, builder: ir.IRBuilder, workspace: ir.Value) -> None:
        builder.atomic_rmw("add", emit_pointer(builder, workspace, WAKE_COUNT_OFFSET, I32), I32(1), "seq_cst")
        self._emit_futex(builder, workspace, _FUTEX_WAKE_PRIVATE, I64(self._spec.thread_count))

    def _emit_futex(self, builder: ir.IRBuilder, workspace: ir.Value, operation: int, value: ir.Value) -> None:
        syscall = get_or_insert_function(self._module, ir.FunctionType(I64, [I64], var_arg=True), "syscall")
        futex = _emit_sum(builder, workspace, WAKE_COUNT_OFFSET)
        no_timeout = I64(0)
        builder.call(syscall, [I64(_FUTEX_SYSCALLS[self._architecture]), futex, I64(operation), value, no_timeout])


def _emit_sum(builder: ir.IRBuilder, address: ir.Value, offset: int) -> ir.Value:
    return builder.add(address, I64(offset))


def _emit_field(builder: ir.IRBuilder, program: ir.Value, field: ProgramField) -> ir.Value:
    return builder.load(emit_pointer(builder, program, field * PORT_BYTES))


def _emit_is_null(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.icmp_unsigned("==", value, value.type(0))


def _emit_failure_if(builder: ir.IRBuilder, condition: ir.Value, status: Status) -> None:
    """Return `status` if `condition` holds, or null from a function that returns a pointer."""
    returns_status = builder.function.return_value.type == I32
    emit_return_if(builder, condition, I32(status.value) if returns_status else POINTER(None))


def _emit_address_check(builder: ir.IRBuilder, address: ir.Value, alignment: int) -> None:
    _emit_failure_if(builder, _emit_is_null(builder, address), Status.ERROR_ARGUMENT)
    is_misaligned = builder.not_(_emit_is_null(builder, builder.and_(address, I64(alignment - 1))))
    _emit_failure_if(builder, is_misaligned, Status.ERROR_ALIGNMENT)
