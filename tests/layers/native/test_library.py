"""Builds two tiny libraries once, and uses them from C, C++, CMake and Python. test_neon.py covers aarch64."""

import ctypes
import gc
import os
import pickle
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import layers
from layers.cpu_features import FEATURES
from layers.engine.model import Model
from layers.engine.target import HOST_ARCHITECTURE, TARGETS, X86_64
from layers.errors import InputError
from layers.native.example import write_example
from layers.native.library import build_library
from layers.native.loader import LibraryModel
from layers.native.specification import ModelSpec, PixelNormalization, select_targets
from tests.layers.native.c_driver import SOURCE_CODE
from tests.native_models import (
    HOST_KERNELS,
    IMAGES,
    SHAPE,
    build_classifier_graph,
    build_two_output_graph,
    compute_reference_maps,
    require_programs,
    run_program,
)

pytestmark = require_programs("cc", "c++", "objdump")
requires_x86 = pytest.mark.skipif(HOST_ARCHITECTURE != X86_64, reason="checks the x86-64 kernels")

SPECIAL_NAMES = ('*/ "quoted" \\', "??/", "line\n#error", "%s ${name}", "猫", "", "nul\0byte", "surrogate\udc80")
OUTPUT_KEY = '*/"\n#error'
RUNNABLE_KERNELS = [target.name for target in select_targets(None) if set(target.features) <= FEATURES]
WARNING_OPTIONS = ("-Wall", "-Wextra", "-Werror", "-pedantic")
NET = ModelSpec(build_classifier_graph(), class_names=SPECIAL_NAMES, macros={"NOTE": SPECIAL_NAMES[0] + "??/\n猫1"})
PAIR = ModelSpec(
    build_two_output_graph({"maps": [0], OUTPUT_KEY: 1}),
    name="pair",
    thread_count=2,
    normalization=PixelNormalization((2, 1, 0), (0.017, 0.018, 0.019), (-2.1, -2.0, -1.8)),
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with the library `pair` for all kernels, `net` for this CPU's, and a C program that uses both."""
    root = tmp_path_factory.mktemp("native") / "a directory's name"
    for spec, kernel_names in ((PAIR, ()), (NET, [HOST_KERNELS])):
        (root / spec.name).mkdir(parents=True)
        build_library(spec, select_targets(None, kernel_names), root / spec.name)
        write_example(spec, root / spec.name)
    image = np.fromfile(root / "pair/test_input.bin", np.float32).reshape(1, *SHAPE)
    np.stack(compute_reference_maps(image)).tofile(root / "reference.bin")
    (root / "driver.c").write_text(SOURCE_CODE)
    libraries = "net/libnet.a", "pair/libpair.a", "-pthread"
    run_program("cc", "-std=c99", *WARNING_OPTIONS, "driver.c", *libraries, "-o", "driver", directory=root)
    options = "-std=c99", *WARNING_OPTIONS, "example.c", "libpair.a", "-pthread"
    run_program("cc", *options, "-o", "example", directory=root / "pair")
    return root


def assert_outputs_equal_reference(outputs, images=IMAGES):
    first, second = compute_reference_maps(images)
    assert len(np.unique(second)) > 100
    np.testing.assert_equal(outputs, {"maps": [first], OUTPUT_KEY: second})


@pytest.mark.parametrize("kernels", RUNNABLE_KERNELS)
def test_two_models_run_between_guard_pages_from_eight_threads(root, kernels):
    run_program("./driver", "threads", kernels, directory=root)


def test_a_worker_sleeps_between_calls_and_a_call_wakes_it(root):
    run_program("./driver", "sleep", directory=root)


def test_invalid_arguments_return_their_status(root):
    run_program("./driver", "errors", directory=root)


def test_any_name_reaches_c_unchanged(root):
    names = (*SPECIAL_NAMES[:-2], r"nul\x00byte", r"surrogate\udc80", "maps.0", OUTPUT_KEY, NET.macros["NOTE"])
    assert run_program("./driver", "names", directory=root) == "|".join(names)


def test_shared_libraries_link_into_a_cpp_program(root):
    libraries = "-Lnet", "-Lpair", "-lnet", "-lpair", "-Wl,-rpath,$ORIGIN/net:$ORIGIN/pair", "-pthread"
    run_program("c++", "-x", "c++", *WARNING_OPTIONS, "driver.c", *libraries, "-o", "driver-cpp", directory=root)
    run_program("./driver-cpp", "threads", HOST_KERNELS, directory=root)


def test_whole_archives_of_two_models_share_their_kernels(root):
    libraries = "-Wl,--whole-archive", "net/libnet.a", "pair/libpair.a", "-Wl,--no-whole-archive", "-pthread"
    run_program("cc", "driver.c", *libraries, "-o", "driver-whole", directory=root)
    run_program("./driver-whole", "threads", HOST_KERNELS, directory=root)


def test_library_has_no_mutable_globals_and_calls_no_allocator(root):
    sections = re.findall(
        r"^ +\d+ (\S+) +0*[1-9a-f]", run_program("objdump", "-h", "pair/libpair.a", directory=root), re.M
    )
    assert ".text" in sections
    assert {name.split(".cst")[0].split(".str")[0] for name in sections} <= {
        ".text",
        ".rodata",
        ".data.rel.ro",
        ".eh_frame",
    }
    symbols = run_program("objdump", "-T", "pair/libpair.so", directory=root).splitlines()
    assert {line.split()[-1] for line in symbols if "*UND*" in line} <= {"memset", "strcmp", "syscall", "getauxval"}
    exported = {line.split()[-1] for line in symbols if " g " in line or " w " in line}
    declared = set(re.findall(r"\b(pair_\w+)\(", (root / "pair/pair.h").read_text()))
    assert exported == declared | {"convsearch_metadata"}


def test_example_reports_its_test_vector_and_fails_on_other_outputs(root, tmp_path):
    output = run_program("./example", directory=root / "pair")
    assert output.startswith(f"kernels: {HOST_KERNELS}\n") and output.count("identical") == 4
    directory = shutil.copytree(root / "pair", tmp_path / "pair")
    (1.2 * np.fromfile(directory / "test_output.bin", np.float32)).tofile(directory / "test_output.bin")
    with pytest.raises(AssertionError, match="MISMATCH"):
        run_program("./example", directory=directory)


@require_programs("valgrind")
def test_example_is_clean_under_valgrind(root):
    options = "-q", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"
    kernels = "avx2" if "avx2" in RUNNABLE_KERNELS else RUNNABLE_KERNELS[-1]
    assert run_program("valgrind", *options, "./example", ".", kernels, directory=root / "pair").count("identical") == 4


@requires_x86
@require_programs("qemu-x86_64")
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("qemu64", "portable"), ("SandyBridge", "portable"), ("Haswell,-xsave", "portable"), ("Haswell", "avx2")],
)
def test_library_selects_the_kernels_that_the_cpu_and_the_system_support(root, cpu, expected):
    output = run_program("qemu-x86_64", "-cpu", cpu, "./example", directory=root / "pair")
    assert output.startswith(f"kernels: {expected}\n") and output.count("identical") == 4
    with pytest.raises(AssertionError, match="pair_init failed with status 4"):
        run_program("qemu-x86_64", "-cpu", cpu, "./example", ".", "avx512-vnni", directory=root / "pair")


@requires_x86
def test_each_target_has_its_own_int8_product_and_no_wider_registers(root):
    disassembly = run_program("objdump", "-d", "--no-show-raw-insn", "pair/libpair.so", directory=root)
    code = dict.fromkeys(TARGETS, "")
    for name, body in re.findall(r"<convsearch\.(\w+)\.\S+>:\n(.*?)\n\n", disassembly + "\n", re.S):
        code[name.replace("_", "-")] += body
    assert re.search(r"vpdpbusd .*%zmm", code["avx512-vnni"])
    assert "{vex} vpdpbusd" in code["avx2-vnni"] and "%zmm" not in code["avx2-vnni"]
    assert "vpmaddubsw" in code["avx2"] and "vpdpbusd" not in code["avx2"]
    assert "%xmm" in code["portable"] and not re.search(r"\tv[a-z]+ ", code["portable"])


@require_programs("cmake", "make")
def test_cmake_project_links_both_models(root):
    (root / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(application C)\nadd_subdirectory(net)\nadd_subdirectory(pair)\n"
        "add_executable(driver driver.c)\ntarget_link_libraries(driver net::static pair::shared pthread)\n"
    )
    for source, build in ((".", "build"), ("net", "build-example")):
        run_program("cmake", "-S", source, "-B", build, directory=root)
        run_program("cmake", "--build", build, directory=root)
    run_program("build/driver", "errors", directory=root)
    assert "identical" in run_program("build-example/example", "net", directory=root)


@pytest.mark.parametrize("threads", [1, 2])
def test_loaded_library_equals_the_engine_and_the_reference(root, threads):
    model = layers.load(root / "pair", threads, engine="library")
    assert model.kernels == HOST_KERNELS
    assert_outputs_equal_reference(model(IMAGES))
    assert_outputs_equal_reference(Model(PAIR.graph, 2)(IMAGES))
    assert_outputs_equal_reference(pickle.loads(pickle.dumps(model))(IMAGES[::-1]), IMAGES[::-1])
    assert model(IMAGES[:0])[OUTPUT_KEY].shape == (0, 4, 7, 9)
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(model, [IMAGES] * 16):
            assert_outputs_equal_reference(outputs)


@pytest.mark.parametrize("kernels", RUNNABLE_KERNELS)
def test_nonfinite_input_gives_nan_for_all_outputs_of_its_image(root, kernels):
    images = IMAGES.copy()
    images[1, -1, -1, -1] = np.inf
    outputs = LibraryModel(root / "pair", kernels=kernels)(images)
    for output in (outputs["maps"][0], outputs[OUTPUT_KEY]):
        assert np.isnan(output).mean(axis=(1, 2, 3)).tolist() == [0, 1, 0]


def test_worker_threads_end_with_their_model(root):
    previous_threads = set(threading.enumerate())
    model = layers.load(root / "pair", 2, engine="library")
    [worker] = set(threading.enumerate()) - previous_threads
    del model
    gc.collect()
    worker.join(timeout=30)
    assert not worker.is_alive()


def test_loading_imports_only_numpy_writes_nothing_and_survives_a_fork(root):
    script = """
import os, sys
def reject_writes(event, arguments):
    assert event != "os.mkdir" and not (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)), arguments
sys.addaudithook(reject_writes)
previous_modules = set(sys.modules)
import layers, numpy
model = layers.load("pair/libpair.so", 2, engine="library")
images = numpy.ones((1, *model.input_shape), "float32")
expected = model(images)["maps"]
if not os.fork():
    os._exit(not numpy.array_equal(model(images)["maps"], expected))
assert os.wait()[1] == 0
print(sorted({name.split(".")[0] for name in set(sys.modules) - previous_modules} - sys.stdlib_module_names))
"""
    variable = f"PYTHONPATH={Path(layers.__file__).parents[1]}"
    assert run_program("env", variable, sys.executable, "-B", "-c", script, directory=root) == "['layers', 'numpy']\n"


@pytest.mark.parametrize("path", ["net", "net/libnet.so"])
def test_library_is_not_loaded_unless_the_caller_asks(root, path, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", None)
    with pytest.raises(InputError, match="engine='library'"):
        layers.load(root / path)


def test_replaced_library_is_loaded_again(root, tmp_path):
    shutil.copy(root / "net/libnet.so", tmp_path / "libnet.so")
    first = layers.load(tmp_path, engine="library")
    shutil.copy(root / "pair/libpair.so", tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "libnet.so")
    assert_outputs_equal_reference(layers.load(tmp_path, engine="library")(IMAGES))
    np.testing.assert_array_equal(first(IMAGES), compute_reference_maps(IMAGES)[0].reshape(len(IMAGES), -1))


def test_loader_rejects_invalid_files_and_arguments(root, tmp_path):
    with pytest.raises(InputError, match="no compiled library"):
        layers.load(tmp_path, engine="library")
    content = (root / "net/libnet.so").read_bytes()
    foreign_machine = content[:18] + b"\x08\x00" + content[20:]
    for name, damaged, message in [
        ("empty", b"", "not a complete"),
        ("truncated", content[: len(content) // 2], "not a complete"),
        ("foreign", foreign_machine, "another architecture"),
        ("later", content.replace(b'"format": 1', b'"format": 9'), "has format 9"),
        ("other", content.replace(b"convsearch_metadata", b"unrelated_symbol_xx"), "not written by"),
    ]:
        (tmp_path / f"lib{name}.so").write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            layers.load(tmp_path / f"lib{name}.so", engine="library")
    with pytest.raises(InputError, match="holds 5 shared libraries"):
        layers.load(tmp_path, engine="library")
    with pytest.raises(InputError, match="--threads 3"):
        layers.load(root / "pair", 3, engine="library")
    with pytest.raises(InputError, match="no mmx kernels"):
        LibraryModel(root / "net", kernels="mmx")
    with pytest.raises(InputError, match=r"shape \(N, 3, 7, 9\)"):
        layers.load(root / "net", engine="library")(IMAGES[:, :2])


def test_rebuilding_reads_the_kernel_cache_and_gives_the_same_bytes(root, tmp_path):
    def list_cached_objects():
        cache_root = Path(os.environ.get("NUMBA_CACHE_DIR", Path(layers.__file__).parent))
        return {path: path.stat().st_mtime_ns for path in cache_root.rglob("convsearch.*.pack_array_1_*.o")}

    cached_objects = list_cached_objects()
    build_library(NET, select_targets(None, [HOST_KERNELS]), tmp_path)
    assert cached_objects and cached_objects.items() <= list_cached_objects().items()
    assert (tmp_path / "libnet.a").read_bytes() == (root / "net/libnet.a").read_bytes()
