"""Shorthands for the LLVM IR of a library's glue code. As in the kernels, an address is an int64."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from layers.engine.codegen.intrinsics import I8, I64, to_pointer

POINTER = I8.as_pointer()
VOID = ir.VoidType()


def define_function(
    module: ir.Module, name: str, return_type: ir.Type, parameter_types: Sequence[ir.Type], is_internal: bool = False
) -> tuple[ir.IRBuilder, list[ir.Value]]:
    """Return a builder at the start of a new function, and its arguments, with pointers converted to addresses."""
    function = ir.Function(module, ir.FunctionType(return_type, parameter_types), name)
    if is_internal:
        function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    return builder, [builder.ptrtoint(value, I64) if value.type == POINTER else value for value in function.args]


def define_constant(module: ir.Module, name: str, value: ir.Constant, is_internal: bool = True) -> ir.GlobalVariable:
    variable = ir.GlobalVariable(module, value.type, name)
    variable.initializer = value
    variable.global_constant = True
    if is_internal:
        variable.linkage = "internal"
    return variable


def define_words(module: ir.Module, name: str, words: Sequence[Any], is_internal: bool = True) -> ir.GlobalVariable:
    """Define a constant array of int64 values or addresses."""
    return define_constant(module, name, ir.ArrayType(I64, len(words))(words), is_internal)


def define_string(module: ir.Module, text: str, name: str | None = None) -> ir.Constant:
    """Return the address of `text` as a C string in UTF-8. A NUL or a lone surrogate becomes its escape sequence."""
    data = bytearray(text.replace("\0", r"\x00").encode(errors="backslashreplace") + b"\0")
    value = ir.ArrayType(I8, len(data))(data)
    return define_constant(module, name or module.get_unique_name("string"), value, name is None).ptrtoint(I64)


def get_symbol_address(module: ir.Module, symbol: str, offset: int = 0) -> ir.Constant:
    """Return the constant address of a function or of data, which is declared if `module` does not have it."""
    variable = module.globals.get(symbol) or ir.GlobalVariable(module, I8, symbol)
    pointer = f"getelementptr (i8, ptr {variable.get_reference()}, i64 {offset})"
    return ir.FormattedConstant(I64, f"ptrtoint (ptr {pointer} to i64)")


def emit_call(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value | int) -> None:
    """Call the function at `address`, which takes int64 arguments and returns nothing."""
    function = to_pointer(builder, address, ir.FunctionType(VOID, [I64] * len(arguments)))
    builder.call(function, [I64(value) if isinstance(value, int) else value for value in arguments])


def emit_pointer(builder: ir.IRBuilder, address: ir.Value, offset: int, pointee_type: ir.Type = I64) -> ir.Value:
    return to_pointer(builder, builder.add(address, I64(offset)), pointee_type)


def emit_return_if(builder: ir.IRBuilder, condition: ir.Value, result: ir.Value) -> None:
    with builder.if_then(condition):
        builder.ret(result)
