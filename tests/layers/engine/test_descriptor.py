import shutil
from pathlib import Path

import pytest

from layers import cpu_features
from layers.engine import target
from layers.engine.codegen.descriptor import DESCRIPTOR_DTYPE, KernelDescriptor, compute_kernel_fingerprint
from layers.engine.compiler.program import Program, Step
from layers.ir.graph import INPUT, OUTPUT, Graph
from layers.ir.operators import Pack


def build_table(fields):
    program = Program(Graph(values=(), nodes=(), arrays={}), layouts={}, thread_count=1)
    program.add_step(Step(Pack("pack", (INPUT,), (OUTPUT,)), "enter", macs=0), fields, [KernelDescriptor()])
    program.seal()
    return program.table


def test_table_holds_the_fields_that_were_set_and_zero_for_the_others():
    record = build_table(KernelDescriptor(weights=2**40, scale=0.5, fill=-1))[0, 0]
    nonzero_fields = {name: record[name] for name in DESCRIPTOR_DTYPE.names if record[name] and name != "scratch"}
    assert nonzero_fields == {"weights": 2**40, "scale": 0.5, "fill": -1}


def test_misspelt_field_is_an_error():
    with pytest.raises(TypeError, match="unknown kernel descriptor fields: wieghts"):
        build_table({"wieghts": 64})


def test_fields_are_naturally_aligned_in_a_table():
    assert DESCRIPTOR_DTYPE.itemsize % 8 == 0
    for dtype, offset in DESCRIPTOR_DTYPE.fields.values():
        assert offset % dtype.itemsize == 0


def test_fingerprint_depends_on_every_source_file_and_on_the_target(tmp_path, monkeypatch):
    shutil.copytree(Path(target.__file__).parent, tmp_path / "engine", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(cpu_features.__file__, tmp_path / "cpu_features.py")
    fingerprints = [compute_kernel_fingerprint()]
    monkeypatch.setattr(target, "__file__", str(tmp_path / "engine" / "target.py"))
    monkeypatch.setattr(cpu_features, "__file__", str(tmp_path / "cpu_features.py"))
    compute_uncached = compute_kernel_fingerprint.__wrapped__
    assert compute_uncached() == fingerprints[0]

    for path in tmp_path.rglob("*.py"):
        path.write_bytes(path.read_bytes() + b"\n")
        fingerprints.append(compute_uncached())
    monkeypatch.setattr(target, "NAME", "other")
    fingerprints.append(compute_uncached())
    assert len(set(fingerprints)) == len(fingerprints)
