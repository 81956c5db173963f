"""Turns LLVM modules and data into ELF object files for Linux, and object files into a static library."""

import functools
import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import llvmlite.binding as llvm
from llvmlite import ir

from layers.engine.target import AARCH64, CACHE_LINE_BYTES, X86_64, Target

_TRIPLES = {X86_64: "x86_64-unknown-linux-gnu", AARCH64: "aarch64-unknown-linux-gnu"}
_DATA_MARKER = hashlib.sha256(b"start of data").hexdigest().encode()
_ARCHIVE_MAGIC = b"!<arch>\n"


@dataclass(frozen=True)
class ObjectFile:
    symbols: tuple[str, ...]  # the global ones that it defines
    content: bytes


@functools.cache
def get_target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(_TRIPLES[target.architecture]).create_target_machine(
        cpu=target.cpu, features=features, opt=3, reloc="pic", codemodel="small"
    )


def create_module(name: str, target: Target) -> ir.Module:
    machine = get_target_machine(target)
    module = ir.Module(name)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    return module


def compile_module(module: ir.Module, target: Target, optimize: bool = False) -> ObjectFile:
    """Return the module's object file. A symbol with a dot in its name is not exported from a shared library."""
    parsed_module = llvm.parse_assembly(str(module))
    parsed_module.verify()
    if optimize:
        pass_builder = llvm.create_pass_builder(get_target_machine(target), llvm.create_pipeline_tuning_options(3))
        pass_builder.getModulePassManager().run(parsed_module, pass_builder)
    return emit_object(parsed_module, target)


def emit_object(module: llvm.ModuleRef, target: Target) -> ObjectFile:
    symbols = []
    for value in (*module.functions, *module.global_variables):
        if value.linkage in (llvm.Linkage.internal, llvm.Linkage.private) or value.name.startswith("llvm."):
            continue
        if "." in value.name:
            value.visibility = "hidden"
        if not value.is_declaration:
            symbols.append(value.name)
    return ObjectFile(tuple(symbols), get_target_machine(target).emit_object(module))


def compile_data(symbol: str, data: bytes | bytearray, target: Target) -> ObjectFile:
    """Return an object file with `data` as a read-only array that starts on a cache line."""
    # LLVM takes seconds to parse weights as text, so it emits a marker and zeros, which are then overwritten.
    module = create_module(symbol, target)
    marker = ir.ArrayType(ir.IntType(8), len(_DATA_MARKER))(bytearray(_DATA_MARKER))
    placeholder = ir.Constant.literal_struct([marker, ir.ArrayType(ir.IntType(8), len(data))(None)])
    variable = ir.GlobalVariable(module, placeholder.type, symbol)
    variable.initializer = placeholder
    variable.global_constant = True
    variable.align = CACHE_LINE_BYTES
    content = memoryview(compile_module(module, target).content)
    start = content.obj.index(_DATA_MARKER)  # type: ignore[attr-defined]
    padding = bytes(len(_DATA_MARKER))
    return ObjectFile(
        (symbol,), b"".join([content[:start], data, padding, content[start + len(padding) + len(data) :]])
    )


def build_archive(objects: Sequence[ObjectFile]) -> bytes:
    """Return a static library in the System V format. The system's `ar` cannot index another architecture's objects."""
    members = [_build_member(f"{index}.o/", object_file.content) for index, object_file in enumerate(objects)]
    symbols = [(symbol, index) for index, object_file in enumerate(objects) for symbol in object_file.symbols]
    names = b"".join(symbol.encode() + b"\0" for symbol, _ in symbols)

    def build_index(member_offsets: Sequence[int]) -> bytes:
        offsets = [member_offsets[index] for _, index in symbols]
        return _build_member("/", struct.pack(f">{1 + len(offsets)}I", len(offsets), *offsets) + names)

    first_offset = len(_ARCHIVE_MAGIC) + len(build_index([0] * len(members)))
    index_member = build_index(list(accumulate(map(len, members), initial=first_offset)))
    return b"".join([_ARCHIVE_MAGIC, index_member, *members])


def _build_member(name: str, content: bytes) -> bytes:
    header = f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n"  # name, time, owner, group, mode, size
    return header.encode() + content + b"\n" * (len(content) % 2)
