"""Generates one target's part of a model: its table, and the functions that fill its arena and convert pixels.

The module's only global symbol is the program record, an array of int64 values in the order of ProgramField.
"""

import hashlib
from enum import IntEnum
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core.cgutils import for_range
from numpy.typing import NDArray

from layers.engine.codegen.intrinsics import I8, I32, I64, to_pointer
from layers.engine.codegen.registers import F32
from layers.engine.target import CACHE_LINE_BYTES, WORD_BYTES, Target
from layers.ir.graph import INPUT
from layers.native.ir_building import VOID, define_function, define_string, define_words, get_symbol_address
from layers.native.object_files import create_module
from layers.native.specification import ModelSpec, PixelNormalization
from layers.native.target_programs import TargetBuild, TargetProgram


class ProgramField(IntEnum):
    NAME = 0
    TABLE = 1
    STEP_COUNT = 2
    FILL_ARENA = 3  # void (arena)
    PROPAGATE_NONFINITE = 4  # void (input, input size, output, output size, image count)
    CONVERT_PIXELS = 5  # void (pixels, bytes from one row to the next, input)


class ConstantPool:
    """The weights and tables of all of a model's targets. Equal arrays are stored once."""

    def __init__(self, symbol: str) -> None:
        self.symbol = symbol
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}  # by digest

    def add_array(self, array: NDArray[np.uint8]) -> int:
        """Return the offset of the array's contents, which start on a cache line."""
        digest = hashlib.sha256(array.data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = len(self.data)
            self.data += array.data
            self.data += bytes(-len(self.data) % CACHE_LINE_BYTES)
        return self._offsets[digest]


def get_program_symbol(spec: ModelSpec, target: Target) -> str:
    return f"{spec.name}.{target.name.replace('-', '_')}.program"


def build_program_module(spec: ModelSpec, build: TargetBuild, program: TargetProgram, pool: ConstantPool) -> ir.Module:
    """Return the module of `program`, and add its constants to `pool`."""
    symbol = get_program_symbol(spec, build.target)
    module = create_module(symbol, build.target)
    fields = {
        ProgramField.NAME: define_string(module, build.target.name),
        ProgramField.TABLE: _define_table(module, program, pool).ptrtoint(I64),
        ProgramField.STEP_COUNT: I64(program.step_count),
        ProgramField.FILL_ARENA: _define_arena_fill(module, program).ptrtoint(I64),
        ProgramField.PROPAGATE_NONFINITE: get_symbol_address(module, build.nonfinite_symbol),
        ProgramField.CONVERT_PIXELS: I64(0),
    }
    if spec.normalization:
        conversion = _define_pixel_conversion(module, spec.graph.values[INPUT].shape, spec.normalization)
        fields[ProgramField.CONVERT_PIXELS] = conversion.ptrtoint(I64)
    define_words(module, symbol, [fields[field] for field in ProgramField], is_internal=False)
    return module


def _define_table(module: ir.Module, program: TargetProgram, pool: ConstantPool) -> ir.GlobalVariable:
    words: list[Any] = program.table_words.tolist()
    for index, symbol in program.kernel_relocations.items():
        words[index] = get_symbol_address(module, symbol)
    # Each thread's descriptor refers to the same array, which is hashed once.
    arrays = {id(array): array for array in program.constant_relocations.values()}
    offsets = {identity: pool.add_array(array) for identity, array in arrays.items()}
    for index, array in program.constant_relocations.items():
        words[index] = get_symbol_address(module, pool.symbol, offsets[id(array)])
    return define_words(module, "table", words)


def _define_arena_fill(module: ir.Module, program: TargetProgram) -> ir.Function:
    """Define the counterpart of `Program.create_workspace`."""
    builder, (start, count, word) = define_function(module, "fill_words", VOID, [I64, I64, I32], is_internal=True)
    fill_words = builder.function
    fill_words.attributes.add("noinline")
    words = to_pointer(builder, start, I32)
    with for_range(builder, count) as loop:
        builder.store(word, builder.gep(words, [loop.index]))
    builder.ret_void()

    builder, (arena,) = define_function(module, "fill_arena", VOID, [I64], is_internal=True)
    nonzero_ranges = [fill_range for fill_range in program.fill_ranges if fill_range[2]]
    for start_offset, stop_offset, fill_word in [(0, program.arena_bytes, 0), *nonzero_ranges]:
        word_count = (stop_offset - start_offset) // WORD_BYTES
        builder.call(fill_words, [builder.add(arena, I64(start_offset)), I64(word_count), I32(fill_word)])
    builder.ret_void()
    return builder.function


def _define_pixel_conversion(
    module: ir.Module, shape: tuple[int, ...], normalization: PixelNormalization
) -> ir.Function:
    """Define the conversion of HWC bytes to normalized CHW floats, as a loop that LLVM vectorizes."""
    channel_count, height, width = shape
    parameter_types = [I8.as_pointer(), I64, F32.as_pointer()]
    builder, (_, row_bytes, floats) = define_function(module, "convert_pixels", VOID, parameter_types, is_internal=True)
    pixels = builder.function.args[0]
    floats.add_attribute("noalias")
    channels = zip(normalization.source_channels, normalization.scales, normalization.shifts, strict=True)
    with for_range(builder, I64(height)) as y, for_range(builder, I64(width)) as x:
        source_index = builder.add(builder.mul(y.index, row_bytes), builder.mul(x.index, I64(channel_count)))
        target_index = builder.add(builder.mul(y.index, I64(width)), x.index)
        for channel, (source_channel, scale, shift) in enumerate(channels):
            sample = builder.load(builder.gep(pixels, [builder.add(source_index, I64(source_channel))]))
            # The product is rounded before the sum, as in NumPy.
            value = builder.fadd(builder.fmul(builder.uitofp(sample, F32), F32(scale)), F32(shift))
            builder.store(value, builder.gep(floats, [builder.add(target_index, I64(channel * height * width))]))
    builder.ret_void()
    return builder.function
