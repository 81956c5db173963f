"""The checks that precede compilation, and the parts of a library that need no kernels."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

from layers.engine.target import AARCH64, HOST_ARCHITECTURE, X86_64
from layers.errors import ExecutionError, GraphError, InputError
from layers.lowering.simulation import simulate
from layers.native import library, toolchain
from layers.native.program_module import ConstantPool
from layers.native.specification import ModelSpec, check_spec, select_targets
from tests.native_models import IMAGES, build_classifier_graph, require_programs

OTHER_ARCHITECTURE = X86_64 if HOST_ARCHITECTURE == AARCH64 else AARCH64


@pytest.fixture
def forbid_compilation(monkeypatch):
    monkeypatch.setattr(library, "compile_targets", lambda *_: pytest.fail("the kernels were compiled"))


@pytest.mark.parametrize(
    "name", ["", "1net", "Net", "my-net", "a b", "net\n", "../net", "né", "a__b", "_net", "net_", "n" * 65, "*/", None]
)
def test_name_must_be_a_c_identifier(name):
    with pytest.raises(InputError, match="name: expected a lower-case C identifier"):
        check_spec(ModelSpec(build_classifier_graph(), name))


@pytest.mark.parametrize("name", ["c", "m", "stdint", "features", "sem", "pthread_mutex"])
def test_name_must_not_shadow_the_c_library(name):
    with pytest.raises(InputError, match=f"Try my_{name}"):
        check_spec(ModelSpec(build_classifier_graph(), name))
    check_spec(ModelSpec(build_classifier_graph(), f"my_{name}"))


def test_op_without_a_kernel_is_refused_by_name(tmp_path, forbid_compilation):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Softplus(), nn.Conv2d(4, 4, 1))
    graph = simulate(model, torch.from_numpy(IMAGES), "fp32").build_graph()
    with pytest.raises(GraphError, match=r"no kernel: node '_?1' \(.*Softplus"):
        library.build_library(ModelSpec(graph), select_targets(None), tmp_path)
    assert not any(tmp_path.iterdir())


def test_targets_keep_their_order_of_preference():
    assert [target.name for target in select_targets(X86_64, ["portable", "avx2", "avx2"])] == ["avx2", "portable"]
    with pytest.raises(InputError, match="target: expected x86-64 or aarch64, got 'arm'"):
        select_targets("arm")
    with pytest.raises(InputError, match="kernels: expected one of neon-dotprod, neon for aarch64, got 'avx2'"):
        select_targets(AARCH64, ["avx2"])


def test_missing_linker_is_reported_before_compiling(tmp_path, monkeypatch, forbid_compilation):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(toolchain, "find_spec", lambda _: None)
    with pytest.raises(ExecutionError, match=r"no linker for .*convsearch\[cross\]"):
        library.build_library(ModelSpec(build_classifier_graph()), select_targets(OTHER_ARCHITECTURE), tmp_path)


@require_programs("false")
@pytest.mark.parametrize(("compiler", "message"), [("false", "false failed"), ("./absent", "cannot be started")])
def test_broken_compiler_is_reported_before_compiling(tmp_path, monkeypatch, forbid_compilation, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(ExecutionError, match=message):
        library.build_library(ModelSpec(build_classifier_graph()), select_targets(None), tmp_path)


def test_cross_extra_links_when_the_path_has_no_cross_compiler(tmp_path, monkeypatch):
    (tmp_path / "ziglang.py").write_text(f"import sys; open({str(tmp_path / 'log')!r}, 'w').write(' '.join(sys.argv))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "ziglang", raising=False)
    for variable in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    toolchain.find_toolchain(select_targets(AARCH64)[0])
    assert " cc -target aarch64-linux-gnu -shared " in (tmp_path / "log").read_text()


def test_equal_constants_are_stored_once_and_aligned():
    pool = ConstantPool("constants")
    arrays = [np.full(size, value, np.uint8) for size, value in ((70, 1), (3, 2), (70, 1))]
    assert [pool.add_array(array) for array in arrays] == [0, 128, 0]
    assert pool.data == bytes([1] * 70 + [0] * 58 + [2] * 3 + [0] * 61)
