"""The kernel descriptor: the arguments of one kernel call on one thread, and one entry of a program's table."""

import functools
import hashlib
from pathlib import Path
from typing import Annotated, Any, TypedDict, get_args, get_type_hints

import numba as nb
import numpy as np
from llvmlite import ir

from layers import cpu_features
from layers.engine import target
from layers.engine.codegen.intrinsics import I8, primitive, to_pointer

PORT_BYTES = 8
"""A port holds the address of an unpacked float array. The workspace starts with one port for each graph value."""

Int64 = Annotated[int, np.int64]
Int32 = Annotated[int, np.int32]
Float32 = Annotated[float, np.float32]


class KernelDescriptor(TypedDict, total=False):
    """The fields in memory order. An omitted field is 0."""

    # Addresses of machine code.
    kernel: Int64
    epilogue: Int64

    # Byte offsets in the workspace. For an unpacked array, `source` or `target` is the index of its port.
    source: Int64
    target: Int64
    residual: Int64
    gate: Int64
    scratch: Int64

    # Bytes from one plane to the next.
    source_plane_bytes: Int64
    target_plane_bytes: Int64
    gate_plane_bytes: Int64

    # Bytes from one row of pixels to the next.
    source_pitch_bytes: Int64
    target_pitch_bytes: Int64

    # Addresses of constants.
    weights: Int64
    offsets: Int64
    starts: Int64
    positions: Int64
    mask: Int64
    affine: Int64

    # This thread's partition, as half-open ranges.
    row_start: Int64
    row_stop: Int64
    vector_start: Int64
    vector_stop: Int64
    y_start: Int64
    y_stop: Int64

    # Loop sizes. Each kernel documents its meaning of `depth` and `block`.
    row_count: Int64
    depth: Int64
    block: Int64
    rows_per_epilogue: Int64
    vectors_per_chunk: Int64
    height: Int64
    width: Int64
    stride: Int64

    # If `guard_offset` is not 0, the kernel runs only when the word at that workspace offset equals `guard_value`.
    guard_offset: Int64
    guard_value: Int64

    # The clamp's bounds, the quantization parameters and a normalization's epsilon.
    low: Float32
    high: Float32
    scale: Float32
    zero_point: Float32
    residual_scale: Float32
    epsilon: Float32

    fill: Int32  # the word for the target's border
    _alignment: Int32  # keeps the next descriptor's addresses aligned


_FIELD_TYPES = {name: get_args(hint)[1] for name, hint in get_type_hints(KernelDescriptor, include_extras=True).items()}
DESCRIPTOR_DTYPE = np.dtype(list(_FIELD_TYPES.items()))
DESCRIPTOR_BYTES = DESCRIPTOR_DTYPE.itemsize
ADDRESS_FIELDS = ("kernel", "epilogue", "weights", "offsets", "starts", "positions", "mask", "affine")


def encode_descriptor(descriptor: KernelDescriptor) -> tuple[object, ...]:
    """Return the values of a DESCRIPTOR_DTYPE record.

    An unknown field is an error, because kernels trust their addresses and the intended field would be 0.
    """
    unknown_names = descriptor.keys() - _FIELD_TYPES.keys()
    if unknown_names:
        raise TypeError(f"unknown kernel descriptor fields: {', '.join(sorted(unknown_names))}")
    return tuple(descriptor.get(name, 0) for name in _FIELD_TYPES)


@primitive
def read_descriptor(address: Any) -> Any:
    """Return the record at `address`, by reference."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return to_pointer(builder, address, ir.ArrayType(I8, DESCRIPTOR_BYTES))

    return nb.from_dtype(DESCRIPTOR_DTYPE), emit


@functools.cache
def compute_kernel_fingerprint() -> str:
    """Return a hash of the engine's source code and the target instruction set, for use in cache keys.

    Numba's cache detects a change to a kernel's file, but not to the intrinsics that the kernel calls.
    """
    paths = [*sorted(Path(target.__file__).parent.rglob("*.py")), Path(cpu_features.__file__)]
    source_code = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(source_code + target.NAME.encode()).hexdigest()[:10]
