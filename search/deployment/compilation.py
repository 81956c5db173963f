"""Compiles an export to a C library, with its preprocessing and class names. Imports no torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from layers.ir.serialization import read_graph
from layers.native.example import write_example
from layers.native.library import build_library
from layers.native.specification import MacroValue, ModelSpec, PixelNormalization, check_spec, select_targets
from search.config.kinds import CLASS_TASK_TYPES
from search.data.preprocessing import Preprocessing
from search.deployment.manifest import read_manifest
from search.deployment.prediction import check_graph_matches_manifest
from search.system.atomic import atomic_write, check_directory_is_new, remove_partial_files
from search.system.disk import translate_disk_errors


def compile_export(
    export_directory: Path,
    output_directory: Path,
    name: str,
    architecture: str | None,
    thread_count: int,
    kernel_names: Sequence[str],
) -> dict[str, Any]:
    """Write the library and its example to the new `output_directory`, and return a summary of them."""
    targets = select_targets(architecture, kernel_names)
    spec = read_model_spec(export_directory, name, thread_count)
    check_spec(spec)
    check_directory_is_new(output_directory, "compiling")
    with create_output_directory(output_directory) as partial_directory:
        workspace_bytes = build_library(spec, targets, partial_directory)
        write_example(spec, partial_directory)
        file_sizes = {path.name: path.stat().st_size for path in sorted(partial_directory.iterdir())}
    return {
        "name": name,
        "target": targets[0].architecture,
        "kernels": [target.name for target in targets],
        "threads": thread_count,
        "workspace_bytes": workspace_bytes,
        "file_bytes": file_sizes,
    }


@contextmanager
def create_output_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, which becomes `directory` if the block succeeds."""
    resolved_directory = directory.resolve()
    remove_partial_files(resolved_directory.parent, resolved_directory.name)
    with translate_disk_errors(directory), atomic_write(resolved_directory) as partial_directory:
        partial_directory.mkdir()
        yield partial_directory


def read_model_spec(export_directory: Path, name: str, thread_count: int) -> ModelSpec:
    manifest, preprocessing = read_manifest(export_directory)
    graph = read_graph(export_directory)
    check_graph_matches_manifest(export_directory, graph)
    macros = _list_preprocessing_macros(preprocessing) | {"TASK": manifest.task}
    if manifest.task in CLASS_TASK_TYPES:
        macros["OUTPUT_KIND"] = manifest.output_kind
    # A data set that returns floats has a transform that the export does not hold.
    normalization = None if preprocessing.ready else _build_normalization(preprocessing)
    return ModelSpec(graph, name, thread_count, tuple(manifest.classes), normalization, macros, manifest.main_output)


def _build_normalization(preprocessing: Preprocessing) -> PixelNormalization:
    channel_count = preprocessing.shape[0]
    channels = tuple(range(channel_count))
    scales, shifts = np.broadcast_to(preprocessing.affine, (2, channel_count)).tolist()
    source_channels = channels[::-1] if preprocessing.channel_order == "bgr" else channels
    return PixelNormalization(source_channels, tuple(scales), tuple(shifts))


def _list_preprocessing_macros(preprocessing: Preprocessing) -> dict[str, MacroValue]:
    channel_count = preprocessing.shape[0]
    macros: dict[str, MacroValue] = {
        "MEAN": np.broadcast_to(preprocessing.mean, channel_count).astype(float).tolist(),
        "STD": np.broadcast_to(preprocessing.std, channel_count).astype(float).tolist(),
        "CHANNEL_ORDER": preprocessing.channel_order,
    }
    if preprocessing.ready:
        return macros
    is_stretched = preprocessing.crop is None and preprocessing.crop_mode != "border"
    decoded_height, decoded_width = preprocessing.pixel_size
    return macros | {
        "CROP_FRACTION": float(preprocessing.crop or 1),
        "CROP_MODE": "squash" if is_stretched else preprocessing.crop_mode,
        "INTERPOLATION": preprocessing.interpolation,
        "DECODED_HEIGHT": decoded_height,
        "DECODED_WIDTH": decoded_width,
    }
