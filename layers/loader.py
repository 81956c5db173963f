"""Opens a graph or an export on a selected engine."""

import logging
import warnings
from pathlib import Path

from layers.backends.onnx_model import OnnxModel
from layers.backends.registry import EXTERNAL_ENGINES, NATIVE_ENGINE, Runner, list_installed_engines
from layers.errors import InputError
from layers.ir.export_directory import MANIFEST_FILE, read_raw_manifest
from layers.ir.graph import Graph
from layers.ir.serialization import read_graph
from layers.native.interface import LIBRARY_ENGINE

logger = logging.getLogger(__name__)


def open_graph(graph: Graph, threads: int, engine: str = NATIVE_ENGINE) -> Runner:
    installed_engines = list_installed_engines()
    if engine not in installed_engines:
        raise InputError(f"engine must be one of those installed ({', '.join(installed_engines)}), got {engine!r}")
    if engine in EXTERNAL_ENGINES:
        return OnnxModel(graph, threads, engine, _create_native_model)
    return _create_native_model(graph, threads)


def open_export(directory: Path, threads: int, engine: str | None) -> Runner:
    if not (directory / MANIFEST_FILE).exists() and (directory.suffix == ".so" or any(directory.glob("lib*.so"))):
        raise InputError(
            f"{directory} is a compiled library and not an export. "
            f"If you trust its machine code, open it with layers.load(path, engine={LIBRARY_ENGINE!r})."
        )
    graph = read_graph(directory)
    return open_graph(graph, threads, engine or _select_default_engine(directory))


def _create_native_model(graph: Graph, thread_count: int) -> Runner:
    from layers.engine.model import Model  # imports Numba and compiles the executor

    return Model(graph, thread_count)


def _select_default_engine(directory: Path) -> str:
    """Return the engine on which the export was fastest, or the native engine if that one is not installed."""
    fastest_engine = read_raw_manifest(directory)["measured"]["engine"]
    if fastest_engine in list_installed_engines():
        return fastest_engine
    message = f"this export was fastest on {fastest_engine!r}, which is not installed; using {NATIVE_ENGINE}"
    logger.info(message)
    warnings.warn(message, stacklevel=4)
    return NATIVE_ENGINE
