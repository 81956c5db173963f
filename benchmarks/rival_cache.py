"""Writes the rivals' model files to a cache, and probes each in a subprocess before it is opened."""

import io
import json
import signal
import subprocess
import sys
import tempfile
import warnings
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from benchmarks.quantizers import INPUT_NAME
from benchmarks.rivals import CALIBRATION_FILE, FP32_FILE, Rival, list_comparable_engines, list_rivals, open_rival
from layers.backends.registry import Runner
from layers.cpu_features import EXTERNAL_INT8_SATURATES, FEATURES
from layers.ir.graph import Graph, compute_fingerprint
from layers.ir.onnx_export import to_onnx
from search.system.atomic import atomic_write, write_json
from search.system.cache import compute_digest

DEFAULT_CACHE = Path("runs/contenders")
_LIBRARIES = ("torch", "timm", "onnx", "onnxruntime", "openvino", "nncf")
_OPSET = 20  # the first with Gelu, so that quantizers do not split it
_PROBE_TIMEOUT_SECONDS = 1800
_MAX_MESSAGE_LENGTH = 200


@dataclass(frozen=True)
class OpenedRivals:
    runners: dict[str, Runner] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # the cause, by name


@dataclass(frozen=True)
class CacheEntry:
    """The rivals' files for one model and input shape."""

    directory: Path

    def get_result_path(self, name: str, suffix: str) -> Path:
        """Return the path of a result that depends on the instruction set."""
        return self.directory / "results" / compute_digest(sorted(FEATURES), EXTERNAL_INT8_SATURATES) / (name + suffix)

    def prepare_rival(self, rival: Rival) -> str | None:
        """Write and probe the rival's file unless that is cached. Return the cause of its failure, if any."""
        path = self.get_result_path(rival.name, ".json")
        if not path.exists():
            write_json(path, {"failure": _probe_rival(rival, self.directory)})
        failure = json.loads(path.read_text())["failure"]
        return f"{failure} (delete '{path}' to retry)" if failure else None

    def open_rivals(self, thread_count: int) -> OpenedRivals:
        opened = OpenedRivals()
        for rival in list_rivals():
            if failure := self.prepare_rival(rival):
                opened.failures[rival.name] = failure
            else:
                opened.runners[rival.name] = open_rival(rival, self.directory, thread_count)
        return opened


def create_cache_entry(
    cache: Path, name: str, model: nn.Module, images: Tensor, batch_size: int = 1, key: str = ""
) -> CacheEntry:
    """Export `model` unless it is cached. `images` calibrate the quantizers, and identify an entry only by size."""
    versions = {library: version(library) for library in _LIBRARIES if find_spec(library)}
    first_weights = compute_fingerprint(next(model.parameters()).detach().numpy())
    digest = compute_digest(versions, str(model), first_weights, key)
    entry = CacheEntry(cache.resolve() / f"{name}-{images.shape[-1]}px-batch{batch_size}-{digest}")
    if not entry.directory.exists():
        batch_count = -(-len(images) // batch_size)
        batches = np.resize(images.numpy(), (batch_count, batch_size, *images.shape[1:]))
        with atomic_write(entry.directory) as directory:
            directory.mkdir()
            np.save(directory / CALIBRATION_FILE, batches)
            onnx.save(_export_static_model(model, torch.from_numpy(batches[0])), directory / FP32_FILE)
    return entry


def open_exported_graph(graph: Graph, batch: Tensor, thread_count: int) -> OpenedRivals:
    """Open our ONNX export of `graph` on each external engine, for inputs of the shape of `batch`."""
    opened = OpenedRivals()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        np.save(directory / CALIBRATION_FILE, batch[None].numpy())
        for engine in list_comparable_engines():
            export = Rival(f"our ONNX on {engine}", engine, f"{engine}.onnx")
            model = to_onnx(graph, engine, "int7" if EXTERNAL_INT8_SATURATES else "int8")
            onnx.save(model, directory / export.file_name)
            if failure := _probe_rival(export, directory):
                opened.failures[export.name] = failure
            else:
                opened.runners[export.name] = open_rival(export, directory, thread_count)
    return opened


def _probe_rival(rival: Rival, directory: Path) -> str | None:
    command = [sys.executable, "-m", "benchmarks.rivals", json.dumps(asdict(rival)), str(directory)]
    try:
        process = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=_PROBE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"timed out after {_PROBE_TIMEOUT_SECONDS} s"
    if process.returncode < 0:
        return f"terminated by {signal.Signals(-process.returncode).name}"
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        return last_line[:_MAX_MESSAGE_LENGTH] or f"exit status {process.returncode}"
    return None


def _export_static_model(model: nn.Module, batch: Tensor) -> onnx.ModelProto:
    """Export all outputs for the shape of `batch`, so that the engines can fold every shape computation."""
    buffer = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (batch,),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            opset_version=_OPSET,
            dynamo=False,
        )
    exported = onnx.load_from_string(buffer.getvalue())
    _replace_spatial_means(exported.graph)
    return exported


def _replace_spatial_means(graph: onnx.GraphProto) -> None:
    """Rewrite `mean((2, 3), keepdim=True)` as global pooling, which ONNX Runtime runs in its blocked layout or int8."""
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        if node.op_type != "ReduceMean" or node.input[-1] not in constants:
            continue
        keeps_axes = all(attribute.i for attribute in node.attribute if attribute.name == "keepdims")
        if keeps_axes and numpy_helper.to_array(constants[node.input[-1]]).tolist() == [2, 3]:
            node.op_type = "GlobalAveragePool"
            del node.input[1:]
            del node.attribute[:]
