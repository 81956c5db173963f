"""What to compile into a library, and the checks that precede any compilation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from layers.engine.target import HOST_ARCHITECTURE, TARGETS, Target
from layers.errors import GraphError, InputError
from layers.ir.call_validation import check_thread_count
from layers.ir.graph import Graph
from layers.ir.operators import OnnxSubgraph
from layers.ir.validation import validate_graph
from layers.native.interface import ELF_MACHINES

MacroValue = str | int | float | Sequence[int] | Sequence[float]

_MAX_NAME_LENGTH = 64
_NAME_PATTERN = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")  # C++ reserves two consecutive underscores
# NAME.h, libNAME.so or NAME_init would shadow a header, a library or a function of the system.
_RESERVED_NAME_PATTERN = re.compile(
    "alloca|assert|complex|ctype|dirent|dlfcn|endian|errno|fcntl|features|fenv|float|inttypes|iso646|libintl|limits"
    "|locale|malloc|math|memory|sched|semaphore|setjmp|signal|std(align|arg|atomic|bit|bool|def|int|io|lib|noreturn)"
    "|strings?|syscall|tgmath|threads|time|uchar|unistd|wchar|wctype|c|m|dl|rt|util|atomic|gcc(_s|_eh)?"
    "|aio|cnd|mtx|res|sem|svc|pthread(_.*)?|posix_spawn.*"
)
_AUXILIARY_ONNX_OPS = {"Constant", "Identity"}


@dataclass(frozen=True)
class PixelNormalization:
    """Input channel `c` is `pixel[source_channels[c]] * scales[c] + shifts[c]`, in float32."""

    source_channels: tuple[int, ...]
    scales: tuple[float, ...]
    shifts: tuple[float, ...]

    def normalize_pixels(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the CHW input for HWC pixels."""
        normalized = pixels[..., self.source_channels] * np.array(self.scales, np.float32) + np.array(
            self.shifts, np.float32
        )
        return np.ascontiguousarray(normalized.transpose(2, 0, 1))


@dataclass(frozen=True)
class ModelSpec:
    graph: Graph
    name: str = "net"  # the prefix of the functions and macros
    thread_count: int = 1  # the number of partitions of each step
    class_names: tuple[str, ...] = ()
    normalization: PixelNormalization | None = None  # None omits the entry point for 8-bit pixels
    macros: Mapping[str, MacroValue] = field(default_factory=dict)  # additional ones, by name without the prefix
    main_output: int = 0  # the index of the output that scores the classes


def check_spec(spec: ModelSpec) -> None:
    """Raise InputError if `spec` cannot be compiled."""
    name = spec.name
    if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name) or len(name) > _MAX_NAME_LENGTH:
        raise InputError(
            f"expected a lower-case C identifier of at most {_MAX_NAME_LENGTH} characters that starts with a letter "
            f"and has only single underscores within it, such as my_net, got {name!r}.",
            key="name",
        )
    if _RESERVED_NAME_PATTERN.fullmatch(name):
        raise InputError(f"{name!r} conflicts with a name of the C library. Try my_{name}.", key="name")
    check_thread_count(spec.thread_count)
    validate_graph(spec.graph)
    subgraphs = [node for node in spec.graph.nodes if isinstance(node, OnnxSubgraph)]
    if subgraphs:
        descriptions = "; ".join(_describe_subgraph(spec.graph, node) for node in subgraphs)
        raise GraphError(
            f"A library cannot hold ops that have no kernel: {descriptions}. "
            "Replace them in the model, or serve it with layers.load, which runs them in ONNX Runtime."
        )


def select_targets(architecture: str | None, kernel_names: Sequence[str] = ()) -> list[Target]:
    """Return the named targets, or else all, of `architecture` in order of preference. None is the host's."""
    architecture = HOST_ARCHITECTURE if architecture is None else architecture
    if architecture not in ELF_MACHINES:
        raise InputError(f"expected {' or '.join(ELF_MACHINES)}, got {architecture!r}.", key="target")
    targets = {name: target for name, target in TARGETS.items() if target.architecture == architecture}
    for name in kernel_names:
        if name not in targets:
            raise InputError(f"expected one of {', '.join(targets)} for {architecture}, got {name!r}.", key="kernels")
    return [target for name, target in targets.items() if not kernel_names or name in kernel_names]


def get_baseline_target(architecture: str) -> Target:
    """Return the target that every CPU of `architecture` supports."""
    return select_targets(architecture)[-1]


def _describe_subgraph(graph: Graph, node: OnnxSubgraph) -> str:
    if not find_spec("onnx"):
        return f"node {node.name!r}"
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_from_string(graph.get_array(node, "onnx").tobytes())
    except DecodeError:
        return f"node {node.name!r}"
    op_types = dict.fromkeys(op.op_type for op in model.graph.node if op.op_type not in _AUXILIARY_ONNX_OPS)
    return f"node {node.name!r} ({', '.join(op_types)})"
