"""The layout of the workspace that a library's caller owns. It is the same for all of the library's targets.

state     the int64 fields at the *_OFFSET constants
batches   an address and a size for the input and each output, as the executor reads them
sync      the executor's sync buffer
arrays    the graph's intermediate float arrays, and the input that is converted from pixels
arena     the engine's own workspace, as large as the largest target's
"""

from collections.abc import Sequence
from dataclasses import dataclass

from layers.engine.codegen.descriptor import PORT_BYTES
from layers.engine.compiler.arena import Arena
from layers.engine.executor import SLOT_BYTES, compute_sync_buffer_bytes
from layers.engine.target import WORD_BYTES
from layers.ir.graph import INPUT
from layers.native.specification import ModelSpec
from layers.native.target_programs import TargetProgram

KEY_OFFSET = 0  # the workspace's address XOR one of the library's, which marks it as initialized for this model
PROGRAM_OFFSET = 8  # the address of the selected target's program record
WAKE_COUNT_OFFSET = 16  # an int32 futex on which idle workers sleep
STOP_OFFSET = 24  # whether workers must return


@dataclass(frozen=True)
class WorkspaceLayout:
    """Offsets in bytes from the start of the workspace."""

    batches: int
    sync_buffer: int
    arrays: dict[int, int]  # by value index
    converted_input: int
    arena: int
    size_bytes: int


def plan_workspace(spec: ModelSpec, programs: Sequence[TargetProgram]) -> WorkspaceLayout:
    graph = spec.graph
    memory = Arena(reserved_bytes=SLOT_BYTES)
    batches = memory.reserve(2 * PORT_BYTES * graph.outputs.stop)
    sync_buffer = memory.reserve(compute_sync_buffer_bytes(spec.thread_count))
    arrays = {index: memory.reserve(graph.values[index].size * WORD_BYTES) for index in graph.intermediate_arrays}
    converted_input = memory.reserve(graph.values[INPUT].size * WORD_BYTES if spec.normalization else 0)
    arena = memory.reserve(max(program.arena_bytes for program in programs))
    return WorkspaceLayout(batches, sync_buffer, arrays, converted_input, arena, memory.size_bytes)
