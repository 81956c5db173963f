"""The vector width, register count and instructions of the CPU that this process generates kernels for.

That is the CPU that Numba compiles for, unless the environment variable TARGET_VARIABLE names one of TARGETS. The
process then compiles ahead of time: its kernels become object files, and it cannot run them.
"""

import os
import platform
from dataclasses import dataclass

from layers.cpu_features import FEATURES

X86_64 = "x86-64"
AARCH64 = "aarch64"
_ARCHITECTURES = {"x86_64": X86_64, "amd64": X86_64, "aarch64": AARCH64, "arm64": AARCH64}
HOST_ARCHITECTURE = _ARCHITECTURES.get(platform.machine().lower(), platform.machine())


@dataclass(frozen=True)
class Target:
    """One set of kernels in a compiled library. `cpu` and `features` are LLVM's names."""

    name: str
    architecture: str
    cpu: str
    features: tuple[str, ...]


# In order of preference. The last of each architecture runs on all of its CPUs.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512-vnni", X86_64, "x86-64-v4", ("avx2", "avx512bw", "avx512vnni")),
        Target("avx2-vnni", X86_64, "x86-64-v3", ("avx2", "avxvnni")),
        Target("avx2", X86_64, "x86-64-v3", ("avx2",)),
        Target("portable", X86_64, "x86-64", ()),
        Target("neon-dotprod", AARCH64, "generic", ("neon", "dotprod")),
        Target("neon", AARCH64, "generic", ("neon",)),
    )
}

TARGET_VARIABLE = "CONVSEARCH_OBJECT_TARGET"
IS_AHEAD_OF_TIME = TARGET_VARIABLE in os.environ

if IS_AHEAD_OF_TIME:
    ARCHITECTURE = TARGETS[os.environ[TARGET_VARIABLE]].architecture
    _FEATURES = frozenset(TARGETS[os.environ[TARGET_VARIABLE]].features)
else:
    ARCHITECTURE = HOST_ARCHITECTURE
    _FEATURES = FEATURES

WORD_BYTES = 4
"""A word is one float, or four int8 channels of one pixel."""

CACHE_LINE_BYTES = 64

HAS_NEON = ARCHITECTURE == AARCH64
HAS_DOT_PRODUCT = HAS_NEON and "dotprod" in _FEATURES
"""Whether the CPU has ARM's `sdot` and `udot`."""

if ARCHITECTURE == AARCH64:
    _BASE_NAME = "neon-dotprod" if HAS_DOT_PRODUCT else "neon"
    LANES = 4
    HAS_VNNI = False
elif "avx512bw" in _FEATURES:
    _BASE_NAME = "avx512"
    LANES = 16
    HAS_VNNI = "avx512vnni" in _FEATURES
elif "avx2" in _FEATURES:
    _BASE_NAME = "avx2"
    LANES = 8
    HAS_VNNI = "avxvnni" in _FEATURES
else:
    _BASE_NAME = "portable"
    LANES = 4
    HAS_VNNI = False

NAME = f"{_BASE_NAME}-vnni" if HAS_VNNI else _BASE_NAME
VECTOR_BYTES = LANES * WORD_BYTES
REGISTER_COUNT = 32 if LANES == 16 or ARCHITECTURE == AARCH64 else 16


HAS_INT8_PAIRS = (LANES > 4 or HAS_NEON) and not (HAS_VNNI or HAS_DOT_PRODUCT)
"""Whether the fastest int8 product is a byte multiply-add whose sums have 16 bits."""

ACTIVATION_OFFSET = 128 if HAS_NEON else 0
"""An int8 map stores each activation minus this. Its bytes are signed if this is not 0."""
