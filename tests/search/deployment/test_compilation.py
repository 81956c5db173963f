import ctypes
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import layers
import search
from layers.errors import InputError
from layers.ir.export_directory import EXPORT_FORMAT
from layers.ir.serialization import write_graph
from search.benchmarking.host_info import get_host_info
from search.cli import app
from search.data.preprocessing import Preprocessing
from search.deployment import compilation
from tests.native_models import (
    HOST_KERNELS,
    OUTPUT_SHAPE,
    SHAPE,
    build_classifier_graph,
    compute_reference_maps,
    require_programs,
    run_program,
)

PREPROCESSING = Preprocessing(SHAPE, (0.4, 0.5, 0.6), (0.2, 0.25, 0.3), crop=0.875, channel_order="bgr")
CLASSES = [f'"class" {index}' for index in range(np.prod(OUTPUT_SHAPE))]


def write_export(directory, preprocessing=PREPROCESSING, classes=CLASSES):
    directory.mkdir()
    write_graph(build_classifier_graph(), directory)
    manifest = {
        "format": EXPORT_FORMAT,
        "input": preprocessing.to_stored().model_dump(),
        "classes": classes,
        "classifies": True,
        "measured": {"engine": "convsearch", "threads": 1, "batch": 1, "latency_ms": 1, "machine": get_host_info()},
    }
    (directory / "manifest.json").write_text(json.dumps(manifest))
    return directory


@require_programs("cc")
def test_command_compiles_an_export_with_its_preprocessing_and_classes(tmp_path):
    directory = tmp_path / "compiled"
    arguments = [str(write_export(tmp_path / "export")), "--to", str(directory), "--name", "pets"]
    result = CliRunner().invoke(app, ["compile", *arguments, "--kernels", HOST_KERNELS], catch_exceptions=False)
    assert "libpets.so" in result.stdout and f"kernels {HOST_KERNELS}." in result.stdout
    assert {path.name for path in directory.iterdir()} == {
        *("pets.h", "libpets.a", "libpets.so", "CMakeLists.txt", "example.c"),
        *("test_input.bin", "test_pixels.bin", "test_output.bin"),
    }
    macros = dict(re.findall(r"#define PETS_(\w+) (.*)", (directory / "pets.h").read_text()))
    expected_macros = {"MEAN": "{0.4f, 0.5f, 0.6f}", "CHANNEL_ORDER": '"bgr"', "CROP_FRACTION": "0.875f"}
    expected_macros |= {"INPUT_SHAPE": "{3, 7, 9}", "OUTPUT_KIND": '"logits"', "CLASS_COUNT": str(len(CLASSES))}
    expected_macros |= {"TASK": '"classification"', "MAIN_OUTPUT": "0"}
    assert expected_macros.items() <= macros.items()

    images = PREPROCESSING.normalize(np.fromfile(directory / "test_pixels.bin", np.uint8).reshape(1, *SHAPE[1:], 3))
    expected = compute_reference_maps(images)[0].reshape(1, -1)
    assert (directory / "test_input.bin").read_bytes() == images.tobytes()
    np.testing.assert_array_equal(layers.load(directory, engine="library")(images), expected)
    run_program("cc", "-std=c99", "-static", "example.c", "libpets.a", "-pthread", "-o", "example", directory=directory)
    assert run_program("./example", directory=directory).splitlines()[1:] == [
        "floats, output: identical",
        "pixels, output: identical",
        f"class: {CLASSES[expected.argmax()]}",
    ]


def test_export_does_not_load_a_library_that_its_manifest_names(tmp_path, monkeypatch):
    export = write_export(tmp_path / "export")
    (export / "libnet.so").touch()
    manifest_path = export / "manifest.json"
    manifest_path.write_text(manifest_path.read_text().replace('"convsearch"', '"library"'))
    monkeypatch.setattr(ctypes, "CDLL", None)
    with pytest.warns(UserWarning, match="using convsearch"):
        assert layers.load(export).graph.precision == "int8"


def test_export_that_takes_floats_has_no_pixel_entry_point(tmp_path):
    export = write_export(tmp_path / "export", Preprocessing(SHAPE, (0,), (1,), ready=True))
    spec = compilation.read_model_spec(export, "net", 1)
    assert spec.normalization is None
    assert spec.macros["STD"] == [1, 1, 1] and "CROP_MODE" not in spec.macros


def test_invalid_input_is_refused_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "build_library", lambda *_: pytest.fail("the library was built"))
    export = write_export(tmp_path / "export")
    mismatched = write_export(tmp_path / "mismatched", classes=["a", "b"])
    paths = set(tmp_path.rglob("*"))
    for arguments, message in [
        ({"export": tmp_path}, "is not an export"),
        ({"export": mismatched}, "other inputs or classes"),
        ({"to": export}, "overwrites nothing"),
        ({"name": "my-net"}, "C identifier"),
        ({"target": "riscv64"}, "x86-64 or aarch64"),
        ({"kernels": "mmx"}, "got 'mmx'"),
        ({"threads": 0}, "from 1 to 256"),
    ]:
        with pytest.raises(InputError, match=message):
            search.compile(**{"export": export, "to": tmp_path / "new"} | arguments)
    assert set(tmp_path.rglob("*")) == paths


def test_interrupted_compilation_leaves_no_directory(tmp_path, monkeypatch):
    def write_header_and_interrupt(spec, targets, directory):
        (directory / "net.h").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(compilation, "build_library", write_header_and_interrupt)
    export = write_export(tmp_path / "export")
    with pytest.raises(KeyboardInterrupt):
        search.compile(export, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [export]


def test_documented_commands_parse():
    """The manual's tests do not run these, since they would compile a network's kernels for every target."""
    page = (Path(__file__).parents[3] / "docs/native.md").read_text("utf-8")
    lines = re.findall(r"^\$ search compile (.*)", page, re.MULTILINE)
    assert lines
    for line in lines:
        context = get_command(app).commands["compile"].make_context("compile", shlex.split(line, comments=True))
        assert context.params["to"]
