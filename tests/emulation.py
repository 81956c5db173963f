"""Runs graphs on the aarch64 kernels under qemu-user, with a guard page after each buffer."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from layers.engine.target import AARCH64
from layers.ir.graph import INPUT, OUTPUT
from layers.native.library import compile_models
from layers.native.object_files import build_archive
from layers.native.specification import ModelSpec, select_targets
from layers.native.toolchain import find_toolchain

KERNELS_BY_CPU = {"cortex-a53": "neon", "cortex-a76": "neon-dotprod"}

_DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void *allocate_before_guard(size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), accessible = (size + page - 1) / page * page;
    char *memory = mmap(NULL, accessible + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory, accessible, PROT_READ | PROT_WRITE);
    return memory + accessible - size;
}

#define RUN(index, workspace_bytes, input_bytes, output_bytes) if (atoi(argv[1]) == index) { \
    int net##index##_init(void *), net##index##_run(void *, void *, void *); \
    const char *net##index##_get_kernels(void *); \
    void *workspace = allocate_before_guard(workspace_bytes); \
    void *input = allocate_before_guard(input_bytes), *output = allocate_before_guard(output_bytes); \
    if (net##index##_init(workspace)) return 1; \
    puts(net##index##_get_kernels(workspace)); \
    while (fread(input, input_bytes, 1, stdin)) { \
        if (net##index##_run(input, output, workspace)) return 1; \
        fwrite(output, output_bytes, 1, stdout); \
    } \
}

int main(int argc, char **argv) {
"""


@dataclass(frozen=True)
class EmulatedProgram:
    path: Path
    graphs: list
    symbols: list[str]

    def run_graph(self, index, images, cpu):
        """Return the graph's output on that CPU model, which must select its kernels of KERNELS_BY_CPU."""
        command = ["qemu-aarch64", "-cpu", cpu, self.path, str(index)]
        output = subprocess.check_output(command, input=images.tobytes())
        kernels, content = output.split(b"\n", 1)
        assert kernels.decode() == KERNELS_BY_CPU[cpu]
        return np.frombuffer(content, np.float32).reshape(len(images), *self.graphs[index].values[OUTPUT].shape)


def build_emulated_program(graphs, thread_counts, directory):
    specs = [ModelSpec(graph, f"net{index}", thread_counts[index]) for index, graph in enumerate(graphs)]
    targets = select_targets(AARCH64)
    compiled = compile_models(specs, targets)
    calls = [
        f"RUN({index}, {compiled.workspace_bytes[f'net{index}']}, "
        f"{4 * graph.values[INPUT].size}, {4 * graph.values[OUTPUT].size})\n"
        for index, graph in enumerate(graphs)
    ]
    (directory / "driver.c").write_text(_DRIVER + "".join(calls) + "}\n")
    (directory / "models.a").write_bytes(build_archive(compiled.objects))
    find_toolchain(targets[0]).run_compiler(["-static", "driver.c", "models.a", "-o", "driver"], directory)
    symbols = [symbol for object_file in compiled.objects for symbol in object_file.symbols]
    return EmulatedProgram(directory / "driver", graphs, symbols)
