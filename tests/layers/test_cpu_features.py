import subprocess
import sys
from pathlib import Path

import pytest

from layers import cpu_features

SCRIPT = """
from layers import cpu_features
from layers.engine import target
print(target.NAME, cpu_features.EXTERNAL_INT8_SATURATES)
"""


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads the CPU's flags from /proc")
def test_saturation_detection_reads_the_host_cpu_and_not_the_numba_target():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    vnni_flag = "avx512_vnni" if "avx512bw" in flags else "avx_vnni"
    expected = "sse2" in flags and vnni_flag not in flags
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env={"NUMBA_CPU_NAME": "generic"}, text=True)
    assert output.split() == ["portable", str(expected)]


def test_saturation_detection_respects_the_instruction_set_limit_of_openvino(monkeypatch):
    host_features = {"avx512bw": True, "avx512vnni": True}
    monkeypatch.setattr(cpu_features.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(cpu_features.llvmlite.binding, "get_host_cpu_features", lambda: host_features)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    assert not cpu_features._detect_saturation()
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert cpu_features._detect_saturation()
