"""Generates the functions that test whether the CPU and the operating system support a target's instructions."""

from typing import NamedTuple

from llvmlite import ir

from layers.engine.codegen.intrinsics import I8, I32, I64, call_llvm
from layers.engine.target import Target
from layers.native.ir_building import VOID, define_function, emit_return_if

_BOOL = ir.IntType(1)
_EAX, _EBX, _ECX = range(3)
_AT_HWCAP = 16


class _Cpuid(NamedTuple):
    leaf: int
    subleaf: int
    register: int
    bits: tuple[int, ...]


class _Xcr0(NamedTuple):
    """The register states that the operating system saves."""

    bits: tuple[int, ...]


class _Hwcap(NamedTuple):
    bits: tuple[int, ...]


# The order matters: OSXSAVE (27) implies that XGETBV and leaves up to 13 exist.
_X86_64_V3 = (
    _Cpuid(1, 0, _ECX, (0, 9, 12, 13, 19, 20, 22, 23, 26, 27, 28, 29)),  # SSE3 to 4.2, FMA, MOVBE, XSAVE, AVX, F16C
    _Xcr0((1, 2)),  # XMM, YMM
    _Cpuid(7, 0, _EBX, (3, 5, 8)),  # BMI1, AVX2, BMI2
    _Cpuid(0x80000001, 0, _ECX, (0, 5)),  # LAHF, LZCNT
)
_X86_64_V4 = (
    *_X86_64_V3,
    _Cpuid(7, 0, _EBX, (16, 17, 28, 30, 31)),  # AVX-512 F, DQ, CD, BW, VL
    _Xcr0((5, 6, 7)),  # opmask, the upper halves of ZMM0-15, ZMM16-31
)
_REQUIREMENTS: dict[str, tuple[_Cpuid | _Xcr0 | _Hwcap, ...]] = {
    "avx512-vnni": (*_X86_64_V4, _Cpuid(7, 0, _ECX, (11,))),
    "avx2-vnni": (*_X86_64_V3, _Cpuid(7, 1, _EAX, (4,))),
    "avx2": _X86_64_V3,
    "portable": (),
    "neon-dotprod": (_Hwcap((20,)),),  # HWCAP_ASIMDDP
    "neon": (),
}

# LLVM has no intrinsic for CPUID, and llvmlite has an assembler only for the host's architecture.
_CPUID_MACHINE_CODE = bytes.fromhex(
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "5b"  # pop rbx
)


class _CpuidFunction(ir.Function):
    """`void cpuid(leaf, subleaf, uint32_t registers[3])`. Its module must not be optimized: the body looks empty."""

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module, ir.FunctionType(VOID, [I32, I32, I32.as_pointer()]), "read_cpuid")
        self.linkage = "internal"
        self.attributes.add("noinline")
        ir.IRBuilder(self.append_basic_block()).ret_void()

    def descr_prototype(self, buf: list[str]) -> None:
        super().descr_prototype(buf)
        buf.append(f"prologue {ir.ArrayType(I8, len(_CPUID_MACHINE_CODE))(bytearray(_CPUID_MACHINE_CODE))}\n")


def define_support_check(module: ir.Module, target: Target) -> ir.Function:
    """Define a function that returns whether the target's kernels can run."""
    builder, _ = define_function(module, module.get_unique_name("is_supported"), _BOOL, [], is_internal=True)
    registers = builder.alloca(I32, 3)
    for requirement in _REQUIREMENTS[target.name]:
        match requirement:
            case _Cpuid(leaf, subleaf, register, _):
                cpuid = module.globals.get("read_cpuid") or _CpuidFunction(module)
                builder.call(cpuid, [I32(leaf), I32(subleaf), registers])
                flags = builder.load(builder.gep(registers, [I32(register)]))
            case _Xcr0():
                flags = call_llvm(builder, "llvm.x86.xgetbv", I64, I32(0))
            case _Hwcap():
                flags = call_llvm(builder, "getauxval", I64, I64(_AT_HWCAP))
        mask = flags.type(sum(1 << bit for bit in requirement.bits))
        emit_return_if(builder, builder.icmp_unsigned("!=", builder.and_(flags, mask), mask), _BOOL(0))
    builder.ret(_BOOL(1))
    return builder.function
