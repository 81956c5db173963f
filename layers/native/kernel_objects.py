"""Compiles the engine's Numba functions to object files for this process's target, through a disk cache.

An object defines one C function, which takes an int64 for each scalar and an address and a length for each array.
It refers to nothing of Python or Numba.
"""

import functools
import hashlib
import inspect
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba as nb
from llvmlite import ir
from numba.core import codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock

from layers.engine.codegen.caching import find_cache_directory
from layers.engine.codegen.intrinsics import I64
from layers.engine.target import NAME, TARGETS
from layers.native import object_files
from layers.native.object_files import ObjectFile, create_module, emit_object, get_target_machine

logger = logging.getLogger(__name__)

# The CPUs on which the kernels were measured. Generic tuning makes dense networks up to 3% slower on Zen 3.
_TUNED_CPUS = {"avx512-vnni": "znver5", "avx2": "znver3"}


class _CrossCodegen(codegen.AOTCPUCodegen):
    """Runs Numba's own optimization passes, with the target's cost model in place of the host's."""

    def __init__(self) -> None:
        super().__init__("convsearch")
        self._tm = get_target_machine(TARGETS[NAME])
        self._data_layout = str(self._tm.target_data)

    def _create_empty_module(self, name: str) -> ir.Module:
        return create_module(name, TARGETS[NAME])


def get_kernel_symbol(function: Any) -> str:
    """Return a name that identifies the machine code, so that two libraries in one program can share it."""
    return f"convsearch.{NAME.replace('-', '_')}.{function.__qualname__}.{_compute_compiler_fingerprint()}"


def load_kernel_object(function: Any) -> ObjectFile:
    """Return the object file of a function that `set_cache_name` has named, and compile it unless it is cached."""
    symbol = get_kernel_symbol(function)
    path = find_cache_directory(function) / f"{symbol}.o"
    with suppress(OSError):
        cached = path.read_bytes()
        digest_size = hashlib.sha256().digest_size
        if hashlib.sha256(cached[:-digest_size]).digest() == cached[-digest_size:]:
            return ObjectFile((symbol,), cached[:-digest_size])
    object_file = _compile_kernel(function, symbol)
    temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        temporary_path.write_bytes(object_file.content + hashlib.sha256(object_file.content).digest())
        temporary_path.replace(path)
    except OSError as error:
        logger.info("Compiling without the kernel cache: %s", error)
    return object_file


@functools.cache
def _compute_compiler_fingerprint() -> str:
    source_code = Path(__file__).read_bytes() + Path(object_files.__file__).read_bytes()
    return hashlib.sha256(source_code + f"{nb.__version__} {llvmlite.__version__}".encode()).hexdigest()[:6]


@global_compiler_lock
def _compile_kernel(function: Any, symbol: str) -> ObjectFile:
    default_signature = nb.void(*[nb.int64] * len(inspect.signature(function).parameters))
    signature = getattr(function, "numba_signature", default_signature)
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    flags.nrt = False
    library = _CrossCodegen().create_library(symbol)
    contexts = registry.cpu_target.typing_context, registry.cpu_target.target_context
    result = compiler.compile_extra(*contexts, function, signature.args, nb.void, flags, {}, library=library)
    library.add_ir_module(_build_wrapper(result, symbol))

    # Once everything else is internal, the passes inline it and remove its error reporting.
    module = library._final_module
    for dependency in dict.fromkeys(library._linking_libraries):
        module.link_in(dependency._get_module_for_linking(), preserve=True)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration:
            value.linkage = "weak_odr" if value.name == symbol else "internal"
    library._final_module = module = _set_tuning(module, _TUNED_CPUS.get(NAME, "generic"))
    library._optimize_final_module()
    module.verify()
    return emit_object(module, TARGETS[NAME])


def _set_tuning(module: llvm.ModuleRef, cpu: str) -> llvm.ModuleRef:
    """Return a copy whose functions are scheduled and unrolled for `cpu`. llvmlite cannot set a string attribute."""
    return llvm.parse_assembly(re.sub(r"^(define .*) \{$", rf'\1 "tune-cpu"="{cpu}" {{', str(module), flags=re.M))


def _build_wrapper(result: Any, symbol: str) -> ir.Module:
    """Return a module whose C function `symbol` calls the compiled function with Numba's calling convention."""
    context = result.target_context
    argument_types = result.signature.args
    parameter_count = sum(2 if isinstance(argument_type, nb.types.Array) else 1 for argument_type in argument_types)
    module = create_module(symbol, TARGETS[NAME])
    wrapper = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * parameter_count), symbol)
    builder = ir.IRBuilder(wrapper.append_basic_block())
    parameters = iter(wrapper.args)
    arguments = []
    for argument_type in argument_types:
        argument = next(parameters)
        if isinstance(argument_type, nb.types.Array):
            array = context.make_array(argument_type)(context, builder)
            item_bytes = I64(argument_type.dtype.bitwidth // 8)
            data = builder.inttoptr(argument, array.data.type)
            context.populate_array(
                array, data=data, shape=[next(parameters)], strides=[item_bytes], itemsize=item_bytes, meminfo=None
            )
            argument = array._getvalue()
        arguments.append(argument)
    callee = context.declare_function(module, result.fndesc)
    context.call_conv.call_function(builder, callee, nb.void, argument_types, arguments)
    builder.ret_void()
    return module
