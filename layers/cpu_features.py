"""The instruction sets of the CPU."""

import ctypes
import os
import platform
import sys

import llvmlite.binding
from numba.core import codegen, config

_ONEDNN_ISAS_WITHOUT_VNNI = ("SSE41", "AVX", "AVX2", "AVX512_CORE")
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


def _detect_dot_product() -> bool:
    """Return whether the operating system reports ARM's dot-product instructions, which LLVM's list may omit."""
    if platform.machine().lower() not in ("aarch64", "arm64"):
        return False
    if sys.platform == "darwin":
        return True  # every Mac with an ARM CPU has them
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)


def _detect_feature_list() -> str:
    """Return LLVM's string of the features to compile for: NUMBA_CPU_FEATURES, or else the host's."""
    if config.CPU_FEATURES is not None:  # type: ignore[attr-defined]
        return config.CPU_FEATURES  # type: ignore[attr-defined]
    feature_list = codegen.get_host_cpu_features()
    return f"{feature_list},+dotprod".lstrip(",") if _detect_dot_product() else feature_list


def _detect_saturation() -> bool:
    """Return whether ONNX Runtime or OpenVINO may add int8 products in 16 bits. Numba's target does not affect them."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    # This caps the instruction set of OpenVINO's kernels.
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", ""))
    if max_isa.upper() in _ONEDNN_ISAS_WITHOUT_VNNI:
        return True
    try:
        host_features = llvmlite.binding.get_host_cpu_features()
    except RuntimeError:
        return True
    vnni_feature = "avx512vnni" if host_features.get("avx512bw") else "avxvnni"
    return not host_features.get(vnni_feature)


FEATURE_LIST = _detect_feature_list()
FEATURES = frozenset(feature[1:] for feature in FEATURE_LIST.split(",") if feature.startswith("+"))

EXTERNAL_INT8_SATURATES = _detect_saturation()
"""Whether external engines overflow on full-range int8 weights."""
