"""Builds the header and the static and shared libraries of a model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layers.engine.target import Target
from layers.ir.graph import INPUT
from layers.ir.output_structure import encode_structure
from layers.native.entry_points import compile_entry_points
from layers.native.header import render_header
from layers.native.interface import METADATA_FORMAT, METADATA_SYMBOL
from layers.native.object_files import ObjectFile, build_archive, compile_data, compile_module
from layers.native.program_module import ConstantPool, build_program_module
from layers.native.specification import ModelSpec, check_spec
from layers.native.target_programs import compile_targets
from layers.native.toolchain import find_toolchain
from layers.native.workspace import plan_workspace


@dataclass(frozen=True)
class CompiledModels:
    """The object files of some models, with one copy of each kernel."""

    objects: list[ObjectFile]
    workspace_bytes: dict[str, int]  # by model name


def compile_models(specs: Sequence[ModelSpec], targets: Sequence[Target]) -> CompiledModels:
    """Compile models with distinct names for `targets`, which come from `select_targets`."""
    for spec in specs:
        check_spec(spec)
    builds = compile_targets(specs, targets)
    objects = []
    workspace_bytes = {}
    for index, spec in enumerate(specs):
        programs = [build.programs[index] for build in builds]
        layout = plan_workspace(spec, programs)
        workspace_bytes[spec.name] = layout.size_bytes
        objects.append(compile_entry_points(spec, builds, layout))
        pool = ConstantPool(f"{spec.name}.constants")
        for build, program in zip(builds, programs, strict=True):
            module = build_program_module(spec, build, program, pool)
            objects.append(compile_module(module, build.target, optimize=True))
        objects.append(compile_data(pool.symbol, pool.data, targets[0]))
    objects += [object_file for build in builds for object_file in build.objects]
    return CompiledModels(objects, workspace_bytes)


def build_library(spec: ModelSpec, targets: Sequence[Target], directory: Path) -> int:
    """Write NAME.h, libNAME.a and libNAME.so to the existing `directory`, and return the workspace's size in bytes."""
    check_spec(spec)
    toolchain = find_toolchain(targets[0])
    compiled = compile_models([spec], targets)
    workspace_bytes = compiled.workspace_bytes[spec.name]
    (directory / f"{spec.name}.h").write_text(render_header(spec, targets, workspace_bytes))
    (directory / f"lib{spec.name}.a").write_bytes(build_archive(compiled.objects))
    metadata = compile_data(METADATA_SYMBOL, _encode_metadata(spec, targets, workspace_bytes), targets[0])
    toolchain.link_shared_library([*compiled.objects, metadata], directory / f"lib{spec.name}.so")
    return workspace_bytes


def _encode_metadata(spec: ModelSpec, targets: Sequence[Target], workspace_bytes: int) -> bytes:
    graph = spec.graph
    metadata = {
        "format": METADATA_FORMAT,
        "name": spec.name,
        "kernels": [target.name for target in targets],
        "input_shape": graph.values[INPUT].shape,
        "output_shapes": [graph.values[index].shape for index in graph.outputs],
        "output_structure": encode_structure(graph.output_structure),
        "workspace_bytes": workspace_bytes,
        "thread_count": spec.thread_count,
    }
    return json.dumps(metadata).encode() + b"\0"
