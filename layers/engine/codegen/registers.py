"""The register block, and the pieces of LLVM IR from which the vector intrinsics are built.

A register block is a fixed number of vector registers that a kernel uses as one value. Registers are typed as floats;
intrinsics on int32 sums or int8 words reinterpret the bits. In an elementwise operation, a block of one register is
broadcast to the size of the other operands. Counts and flags are compile-time constants.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba as nb
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core.cgutils import pack_array, unpack_tuple
from numba.extending import models, register_model

from layers.engine.codegen.intrinsics import I8, I32, I64, call_llvm, to_pointer
from layers.engine.target import ACTIVATION_OFFSET, HAS_NEON, LANES, WORD_BYTES

F32 = ir.FloatType()
F32_VECTOR = ir.VectorType(F32, LANES)
I32_VECTOR = ir.VectorType(I32, LANES)
I16_VECTOR = ir.VectorType(ir.IntType(16), 2 * LANES)
I8_VECTOR = ir.VectorType(I8, 4 * LANES)


class RegisterBlock(nb.types.Type):
    """The Numba type of `count` vector registers."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"RegisterBlock({count})")


@register_model(RegisterBlock)
class _RegisterBlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block_type: RegisterBlock) -> None:
        super().__init__(manager, block_type, ir.ArrayType(F32_VECTOR, block_type.count))


def build_block(builder: IRBuilder, registers: Iterable[Value]) -> Value:
    return pack_array(builder, [builder.bitcast(register, F32_VECTOR) for register in registers])


def create_constant(vector_type: ir.VectorType, lane_value: float) -> Value:
    return vector_type([lane_value] * vector_type.count)


def emit_shuffle(builder: IRBuilder, first: Value, second: Value, lane_indices: Sequence[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lane_indices))(list(lane_indices)))


def emit_splat(builder: IRBuilder, scalar: Value) -> Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return emit_shuffle(builder, vector, vector, [0] * LANES)


def emit_load(builder: IRBuilder, address: Value) -> Value:
    return builder.load(to_pointer(builder, address, F32_VECTOR), align=WORD_BYTES)


def emit_store(builder: IRBuilder, address: Value, register: Value) -> None:
    builder.store(register, to_pointer(builder, address, F32_VECTOR), align=WORD_BYTES)


def emit_broadcast_load(builder: IRBuilder, address: Value) -> Value:
    return emit_splat(builder, builder.load(to_pointer(builder, address, F32)))


def emit_addresses(builder: IRBuilder, start: Value, count: int, stride_bytes: Value) -> list[Value]:
    return [builder.add(start, builder.mul(stride_bytes, I64(i))) for i in range(count)]


def emit_fma(builder: IRBuilder, x: Value, y: Value, addend: Value) -> Value:
    # x86 fuses wherever it can. aarch64 always can, and must, to round as x86 does.
    name = "fma" if HAS_NEON else "fmuladd"
    return call_llvm(builder, f"llvm.{name}.v{x.type.count}f32", x.type, x, y, addend)


def emit_deinterleave(builder: IRBuilder, registers: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Return the even lanes and the odd lanes of each pair of registers."""
    pairs = list(zip(registers[::2], registers[1::2], strict=True))
    even = [emit_shuffle(builder, first, second, range(0, 2 * LANES, 2)) for first, second in pairs]
    odd = [emit_shuffle(builder, first, second, range(1, 2 * LANES, 2)) for first, second in pairs]
    return even, odd


def define_elementwise(operation: Callable[..., Value], *block_types: RegisterBlock) -> Any:
    """Return the type and the emitter of an intrinsic that applies `operation` to corresponding registers."""
    count = max(block_type.count for block_type in block_types)

    def emit(builder: IRBuilder, *arguments: Value) -> Value:
        # Arguments after the blocks are compile-time constants.
        operands = [
            unpack_tuple(builder, block) * (count // block_type.count)
            for block, block_type in zip(arguments, block_types, strict=False)
        ]
        return build_block(builder, [operation(builder, *registers) for registers in zip(*operands, strict=True)])

    return RegisterBlock(count), emit


def define_interleaved(operation: Callable[..., Value], block_type: RegisterBlock) -> Any:
    """Like `define_elementwise` on blocks of one size, a power of two, but `operation` gets each as one long vector.

    LLVM then interleaves the registers' instructions, which hides the latency of a long dependency chain.
    """

    def join_registers(builder: IRBuilder, block: Value) -> Value:
        parts = unpack_tuple(builder, block)
        while len(parts) > 1:
            lanes = range(2 * parts[0].type.count)
            parts = [emit_shuffle(builder, x, y, lanes) for x, y in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def emit(builder: IRBuilder, *arguments: Value) -> Value:
        blocks = [argument for argument in arguments if isinstance(argument.type, ir.ArrayType)]
        result = operation(builder, *(join_registers(builder, block) for block in blocks))
        starts = range(0, result.type.count, LANES)
        return build_block(
            builder, [emit_shuffle(builder, result, result, range(start, start + LANES)) for start in starts]
        )

    return block_type, emit


def emit_bound(builder: IRBuilder, x: Value, comparison: str, bound: Value) -> Value:
    """Return `bound` in the lanes where `x comparison bound` holds, and `x` in the others. NaN is preserved."""
    if HAS_NEON:
        name = "maximum" if comparison == "<" else "minimum"
        return call_llvm(builder, f"llvm.{name}.v{x.type.count}f32", x.type, x, bound)
    return builder.select(builder.fcmp_ordered(comparison, x, bound), bound, x)


def emit_compare_activations(builder: IRBuilder, comparison: str, x: Value, y: Value) -> Value:
    """Compare the bytes of two registers of an int8 map."""
    return builder.icmp_signed(comparison, x, y) if ACTIVATION_OFFSET else builder.icmp_unsigned(comparison, x, y)
