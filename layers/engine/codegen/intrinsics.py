"""Scalar intrinsics on raw memory. An address is an int64 in bytes."""

from collections.abc import Callable
from typing import Any

import numba as nb
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from layers.engine.target import AARCH64, ARCHITECTURE, X86_64

I8 = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)


def to_pointer(builder: ir.IRBuilder, address: ir.Value, pointee_type: ir.Type) -> ir.Value:
    return builder.inttoptr(address, pointee_type.as_pointer())


def call_llvm(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def primitive(define: Callable[..., tuple[Any, Callable[..., Any]]]) -> Any:
    """Create a Numba intrinsic from `define`.

    `define` takes the Numba types of the arguments, and returns the return type and an emitter. The emitter takes
    the IR builder and the LLVM values of the same arguments.
    """

    def resolve_types(_context: Any, *argument_types: Any) -> Any:
        return_type, emit = define(*argument_types)

        def generate_code(context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> Any:
            result = emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))
            return context.get_dummy_value() if return_type is nb.void else result

        return return_type(nb.types.StarArgTuple(argument_types)), generate_code

    resolve_types.__name__ = define.__name__
    return intrinsic(prefer_literal=True)(resolve_types)


def emit_read_int(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.sext(builder.load(to_pointer(builder, address, I32)), I64)


@primitive
def read_int(address: Any) -> Any:
    """Return the int32 at `address`."""
    return nb.int64, emit_read_int


@primitive
def read_ints(address: Any, count: Any) -> Any:
    """Return a tuple of `count` consecutive int32 values. `count` is a compile-time constant."""

    def emit(builder: ir.IRBuilder, address: ir.Value, _count: ir.Value) -> ir.Value:
        values = [emit_read_int(builder, builder.add(address, I64(4 * i))) for i in range(count.literal_value)]
        return cgutils.pack_array(builder, values)

    return nb.types.UniTuple(nb.int64, count.literal_value), emit


@primitive
def write_int(address: Any, value: Any) -> Any:
    """Store `value` as an int32."""

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        builder.store(builder.trunc(value, I32), to_pointer(builder, address, I32))

    return nb.void, emit


@primitive
def prefetch(address: Any) -> Any:
    """Prefetch a line into the L2 cache. `address` may be invalid."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> None:
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), to_pointer(builder, address, I8), I32(0), I32(2), I32(1))

    return nb.void, emit


@primitive
def count_trailing_zeros(bits: Any) -> Any:
    """Return the index of the lowest set bit. `bits` must not be 0."""
    return nb.int64, lambda builder, bits: builder.cttz(bits, ir.IntType(1)(1))


@primitive
def call_kernel(address: Any, *arguments: Any) -> Any:
    """Call the machine code at `address`. Every kernel takes int64 arguments and returns nothing."""

    def emit(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        builder.call(to_pointer(builder, address, function_type), arguments)

    return nb.void, emit


@primitive
def load_acquire(address: Any) -> Any:
    """Load an int64 atomically, with acquire ordering."""
    return nb.int64, lambda builder, address: builder.load_atomic(to_pointer(builder, address, I64), "acquire", 8)


@primitive
def store_release(address: Any, value: Any) -> Any:
    """Store an int64 atomically, with release ordering."""

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
        builder.store_atomic(value, to_pointer(builder, address, I64), "release", 8)

    return nb.void, emit


@primitive
def atomic_max(address: Any, value: Any) -> Any:
    """Replace the int64 at `address` by `value` if that is greater, and return the previous int64."""

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
        return builder.atomic_rmw("max", to_pointer(builder, address, I64), value, "acq_rel")

    return nb.int64, emit


@primitive
def pause() -> Any:
    """Emit the spin-loop hint on x86 and ARM, and nothing on other CPUs."""

    def emit(builder: ir.IRBuilder) -> None:
        if ARCHITECTURE == X86_64:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif ARCHITECTURE == AARCH64:
            call_llvm(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield

    return nb.void, emit
