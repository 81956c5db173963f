"""Kernels with which a program skips a residual branch whose gate is entirely closed.

Memory layout: a gate is a float feature map with one plane of `op.depth` vectors for each row. A positive value is
open. The flag is one int32 in the workspace.
"""

from layers.engine.codegen.descriptor import read_descriptor
from layers.engine.codegen.intrinsics import call_kernel, write_int
from layers.engine.codegen.jit import Kernel, kernel_factory
from layers.engine.codegen.simd import find_positive_lanes, load
from layers.engine.target import VECTOR_BYTES

GATE_CLOSED = 0
GATE_OPEN = 1


@kernel_factory
def compile_gate_scan_kernel() -> Kernel:
    """Compile the kernel that sets the flag at `op.target` to GATE_OPEN if any value is open, else to GATE_CLOSED."""

    def scan_gate(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        for row in range(op.row_stop):
            plane = workspace + op.source + row * op.source_plane_bytes
            for vector in range(op.depth):
                if find_positive_lanes(load(plane + vector * VECTOR_BYTES, 1, 0)):
                    write_int(workspace + op.target, GATE_OPEN)
                    return
            # Inside the loop, so that a thread with no rows leaves the flag unchanged.
            write_int(workspace + op.target, GATE_CLOSED)

    return scan_gate


@kernel_factory
def compile_constant_kernel() -> Kernel:
    """Compile the kernel that calls `op.epilogue` on precomputed sums. `op.weights` is [rows, depth] vectors."""

    def apply_constant_sums(descriptor: int, workspace: int, scratch: int) -> None:
        op = read_descriptor(descriptor)
        row_bytes = op.depth * VECTOR_BYTES
        row = op.row_start
        epilogue = op.epilogue
        sums = op.weights + row * row_bytes
        call_kernel(epilogue, descriptor, workspace, sums, row_bytes, row, op.row_stop - row, 0, op.depth)

    return apply_constant_sums
