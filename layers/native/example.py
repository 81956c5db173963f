"""Writes what accompanies a library: a test vector, an example that checks it, and a CMake file."""

from pathlib import Path
from string import Template

import numpy as np
from numpy.typing import NDArray

from layers.engine.model import Model
from layers.ir.graph import INPUT
from layers.ir.output_structure import flatten_outputs
from layers.native.specification import ModelSpec

# Of the outputs' root mean square. Without a fused multiply-add, some int8 activations round the other way.
_TOLERANCES = {"fp32": 1e-3, "int8": 0.15}

_EXAMPLE = Template(r"""/* Runs the model on its test vector, and compares the outputs with those of the Python engine.
 *
 *     cc -std=c99 -O2 example.c lib$name.a -pthread -o example && ./example
 *
 * The optional arguments are the directory of the test vector and the name of the kernels. */

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "$name.h"

#define TOLERANCE $tolerance /* of the outputs' root mean square */

typedef struct {
    pthread_t thread;
    void *workspace;
    int index;
} Worker;

static void require_success(int status, const char *operation) {
    if (status != 0) {
        fprintf(stderr, "%s failed with status %d\n", operation, status);
        exit(1);
    }
}

static void *allocate_aligned(size_t size_bytes) {
    void *memory = NULL;
    require_success(posix_memalign(&memory, ${NAME}_WORKSPACE_ALIGNMENT, size_bytes), "posix_memalign");
    return memory;
}

static void *read_file(const char *directory, const char *name, size_t size_bytes) {
    char path[4096];
    void *data = allocate_aligned(size_bytes);
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "rb");
    if (!file || fread(data, 1, size_bytes, file) != size_bytes) {
        fprintf(stderr, "cannot read %zu bytes from %s\n", size_bytes, path);
        exit(1);
    }
    fclose(file);
    return data;
}

static void *serve_calls(void *argument) {
    Worker *worker = (Worker *)argument;
    require_success(${name}_run_worker(worker->workspace, worker->index), "${name}_run_worker");
    return NULL;
}

/* Returns the number of outputs that differ from the consecutive arrays at `expected`. */
static int count_mismatches(const char *label, float *const *outputs, const size_t *sizes, const float *expected) {
    int mismatch_count = 0;
    for (int index = 0; index < ${NAME}_OUTPUT_COUNT; expected += sizes[index++]) {
        double squared_error = 0, squared_norm = 0;
        for (size_t i = 0; i < sizes[index]; i++) {
            double error = (double)outputs[index][i] - expected[i];
            squared_error += error * error;
            squared_norm += (double)expected[i] * expected[i];
        }
        int is_close = squared_error <= TOLERANCE * TOLERANCE * squared_norm;
        printf("%s, %s: ", label, ${name}_get_output_name(index));
        if (squared_error == 0) {
            puts("identical");
        } else {
            printf("%s, relative squared error %.1e\n", is_close ? "close" : "MISMATCH", squared_error / squared_norm);
        }
        mismatch_count += !is_close;
    }
    return mismatch_count;
}

int main(int argc, char **argv) {
    const char *directory = argc > 1 ? argv[1] : ".";
    void *workspace = allocate_aligned(${NAME}_WORKSPACE_BYTES);
    require_success(argc > 2 ? ${name}_init_kernels(workspace, argv[2]) : ${name}_init(workspace), "${name}_init");
    printf("kernels: %s\n", ${name}_get_kernels(workspace));

    Worker workers[${NAME}_THREAD_COUNT];
    for (int index = 1; index < ${NAME}_THREAD_COUNT; index++) {
        workers[index].workspace = workspace;
        workers[index].index = index;
        require_success(pthread_create(&workers[index].thread, NULL, serve_calls, &workers[index]), "pthread_create");
    }

    const size_t sizes[] = ${NAME}_OUTPUT_SIZES;
    float *outputs[${NAME}_OUTPUT_COUNT];
    size_t total_size = 0;
    for (int index = 0; index < ${NAME}_OUTPUT_COUNT; index++) {
        outputs[index] = (float *)allocate_aligned(sizes[index] * sizeof(float));
        total_size += sizes[index];
    }
    float *expected = (float *)read_file(directory, "test_output.bin", total_size * sizeof(float));

    float *input = (float *)read_file(directory, "test_input.bin", ${NAME}_INPUT_SIZE * sizeof(float));
    require_success(${name}_run(input, $outputs, workspace), "${name}_run");
    int mismatch_count = count_mismatches("floats", outputs, sizes, expected);
$pixel_statements$class_statements
    ${name}_stop_workers(workspace);
    for (int index = 1; index < ${NAME}_THREAD_COUNT; index++) pthread_join(workers[index].thread, NULL);
    for (int index = 0; index < ${NAME}_OUTPUT_COUNT; index++) free(outputs[index]);
    free(input);
    free(expected);
    free(workspace);
    return mismatch_count != 0;
}
""")

_PIXEL_STATEMENTS = Template("""
    uint8_t *pixels = (uint8_t *)read_file(directory, "test_pixels.bin", ${NAME}_INPUT_SIZE);
    size_t row_bytes = ${NAME}_INPUT_WIDTH * ${NAME}_INPUT_CHANNELS;
    require_success(${name}_run_pixels(pixels, row_bytes, $outputs, workspace), "${name}_run_pixels");
    mismatch_count += count_mismatches("pixels", outputs, sizes, expected);
    free(pixels);
""")

_CLASS_STATEMENTS = Template(r"""
    const float *scores = outputs[${NAME}_MAIN_OUTPUT];
    int top_class = 0;
    for (int index = 1; index < ${NAME}_CLASS_COUNT; index++) {
        if (scores[index] > scores[top_class]) top_class = index;
    }
    printf("class: %s\n", ${name}_get_class_name(top_class));
""")

_CMAKE_LISTS = Template("""\
# Use add_subdirectory() on this directory, and link to $name::static or $name::shared.
cmake_minimum_required(VERSION 3.13)
project(convsearch_$name C)

add_library($name::static STATIC IMPORTED GLOBAL)
add_library($name::shared SHARED IMPORTED GLOBAL)
set_target_properties($name::static PROPERTIES IMPORTED_LOCATION "$${CMAKE_CURRENT_SOURCE_DIR}/lib$name.a")
set_target_properties($name::shared PROPERTIES IMPORTED_LOCATION "$${CMAKE_CURRENT_SOURCE_DIR}/lib$name.so")
set_property(TARGET $name::static $name::shared PROPERTY INTERFACE_INCLUDE_DIRECTORIES "$${CMAKE_CURRENT_SOURCE_DIR}")

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  find_package(Threads REQUIRED)
  add_executable(example example.c)
  set_target_properties(example PROPERTIES C_STANDARD 99)
  target_link_libraries(example PRIVATE $name::static Threads::Threads)
  enable_testing()
  add_test(NAME test_vector COMMAND example "$${CMAKE_CURRENT_SOURCE_DIR}")
endif()
""")


def write_example(spec: ModelSpec, directory: Path) -> None:
    """Write the test vector, example.c and CMakeLists.txt."""
    graph = spec.graph
    _write_test_vector(spec, directory)
    names = {
        "name": spec.name,
        "NAME": spec.name.upper(),
        "outputs": "outputs[0]" if len(graph.outputs) == 1 else "outputs",
    }
    has_class_scores = len(spec.class_names) == graph.values[graph.outputs[spec.main_output]].size
    source_code = _EXAMPLE.substitute(
        names,
        tolerance=_TOLERANCES[graph.precision],
        pixel_statements=_PIXEL_STATEMENTS.substitute(names) if spec.normalization else "",
        class_statements=_CLASS_STATEMENTS.substitute(names) if has_class_scores else "",
    )
    (directory / "example.c").write_text(source_code)
    (directory / "CMakeLists.txt").write_text(_CMAKE_LISTS.substitute(names))


def _write_test_vector(spec: ModelSpec, directory: Path) -> None:
    """Write a synthetic input, so that a library holds none of the user's images, and the engine's outputs for it."""
    shape = spec.graph.values[INPUT].shape
    generator = np.random.default_rng(0)
    if spec.normalization:
        pixels = _generate_pixels(shape, generator)
        (directory / "test_pixels.bin").write_bytes(pixels.tobytes())
        image = spec.normalization.normalize_pixels(pixels)
    else:
        image = generator.standard_normal(shape, np.float32)
    outputs, _ = flatten_outputs(Model(spec.graph)(image[None]))
    (directory / "test_input.bin").write_bytes(image.tobytes())
    (directory / "test_output.bin").write_bytes(b"".join(output.tobytes() for output in outputs))


def _generate_pixels(shape: tuple[int, ...], generator: np.random.Generator) -> NDArray[np.uint8]:
    """Return HWC waves with a little noise. White noise alone would exceed the ranges that int8 is calibrated for."""
    channel_count, height, width = shape
    y, x, channel = np.ogrid[:height, :width, :channel_count]
    waves = np.sin(7 * y / height + channel) * np.cos(11 * x / width + 2 * channel)
    return np.asarray(128 + 100 * waves + generator.uniform(-16, 16, waves.shape), np.uint8)
