"""A stored graph gives the same outputs on every engine."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import layers
from layers.backends.registry import list_installed_engines
from layers.engine.model import Model
from layers.errors import GraphError, InputError
from layers.ir.onnx_export import to_onnx
from layers.ir.serialization import GRAPH_FILE, write_graph
from spaces.architectures.registry import build_reference_network
from tests.networks import VARIANTS, build_fitted_student, compute_relative_error, randomize_norms

TOLERANCES = {"fp32": 1e-4, "int8": 0.05}

TELEMETRY_SCRIPT = """
import layers, os, sys
imported = {"onnxruntime", "openvino", "torch"} & set(sys.modules)
print(os.environ["ORT_DISABLE_TELEMETRY"], os.environ["OPENVINO_TELEMETRY_OPTOUT"], imported)
"""


class Export(NamedTuple):
    directory: Path
    compiled: Model
    images: np.ndarray


@pytest.fixture(scope="module", params=["fp32", "int8"])
def export(request, tmp_path_factory):
    precision = request.param
    torch.manual_seed(0)
    model = randomize_norms(build_reference_network("cifar/resnet14", 10))
    images = torch.randn(16, 3, 20, 20)
    model.last = nn.SiLU()
    layer_names = [name for name, _ in model.named_modules() if name.endswith((".conv1", ".conv2"))]
    student = build_fitted_student(model, dict(zip(layer_names, VARIANTS.values(), strict=False)), images, precision)
    compiled = layers.compile(student, images, precision=precision)
    directory = tmp_path_factory.mktemp("graph")
    write_graph(compiled.graph, directory)
    return Export(directory, compiled, images.numpy())


@pytest.mark.parametrize("engine", list_installed_engines())
def test_loaded_model_matches_compiled_model(export, engine):
    loaded = layers.load(export.directory, engine=engine)
    for batch in (export.images, export.images[:1]):
        assert (
            compute_relative_error(loaded(batch), export.compiled(batch)) < TOLERANCES[export.compiled.graph.precision]
        )
    with pytest.raises(ValueError, match="must have shape"):
        loaded(export.images[:, :2])


def test_onnx_export_passes_the_checker(export):
    model = to_onnx(export.compiled.graph)
    onnx.checker.check_model(model, full_check=True)
    assert [port.name for port in (*model.graph.input, *model.graph.output)] == ["images", "output"]


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda content: content[: len(content) // 2], id="truncated"),
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content.replace(b"Conv", b"Cenv"), id="unknown operator"),
    ],
)
def test_error_names_the_corrupt_graph_file(export, tmp_path, corrupt):
    (tmp_path / GRAPH_FILE).write_bytes(corrupt((export.directory / GRAPH_FILE).read_bytes()))
    with pytest.raises(GraphError, match=r"engine\.safetensors is damaged"):
        layers.load(tmp_path)


def test_error_for_a_later_format_suggests_an_upgrade(export, tmp_path):
    content = (export.directory / GRAPH_FILE).read_bytes()
    (tmp_path / GRAPH_FILE).write_bytes(re.sub(rb'(format\\": )3', rb"\g<1>4", content))
    with pytest.raises(GraphError, match=r"format 4.*Upgrade"):
        layers.load(tmp_path)


def test_load_falls_back_to_the_native_engine_if_the_fastest_is_not_installed(export):
    (export.directory / "manifest.json").write_text(json.dumps({"format": 1, "measured": {"engine": "absent"}}))
    with pytest.warns(UserWarning, match="'absent', which is not installed"):
        np.testing.assert_array_equal(layers.load(export.directory)(export.images), export.compiled(export.images))


def test_load_rejects_a_requested_engine_that_is_not_installed(export):
    with pytest.raises(InputError, match=r"engine must be one of those installed \(convsearch.*got 'absent'"):
        layers.load(export.directory, engine="absent")


def test_importing_layers_disables_telemetry_before_any_engine_is_imported():
    assert subprocess.check_output([sys.executable, "-c", TELEMETRY_SCRIPT], env={}, text=True) == "1 1 set()\n"
