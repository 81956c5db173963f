"""Tiny graphs for the tests of compiled libraries. They share four kernels, since each is compiled for every target.

Their scales are powers of two, so every target's outputs equal the NumPy reference exactly.
"""

import shutil
import subprocess

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from layers.engine import target
from layers.ir.graph import Graph
from layers.ir.node import Value
from layers.ir.operators import Conv, Pack, Unpack

SHAPE = (3, 7, 9)
IMAGES = np.random.default_rng(0).standard_normal((3, *SHAPE), np.float32)
# The fastest of a library's targets on this CPU. A library has no kernels for AVX-512 without VNNI.
HOST_KERNELS = "avx2" if target.NAME == "avx512" else target.NAME
_INPUT_SCALE = 2**-5
_WEIGHT_SCALE = 2**-6
_ZERO_POINT = 120
_FILTER_COUNT = 4
OUTPUT_SHAPE = (_FILTER_COUNT, *SHAPE[1:])
_WEIGHTS = [np.random.default_rng(count).integers(1, 30, (_FILTER_COUNT, count, 3, 3), np.int8) for count in (3, 4)]
for _weights in _WEIGHTS:
    _weights[:, :, 1] *= -2


def require_programs(*names):
    return pytest.mark.skipif(not all(map(shutil.which, names)), reason=f"needs {', '.join(names)}")


def run_program(*command, directory):
    """Return the output of a command that must succeed."""
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def _append_layer(values, nodes, arrays, source, output, weights):
    packed, sums = len(values), len(values) + 1
    values += [Value(values[source].shape, scale=_INPUT_SCALE, zero=_ZERO_POINT), Value(OUTPUT_SHAPE)]
    nodes += [
        Pack("pack", (source,), (packed,)),
        Conv("conv", (packed,), (sums,), kernel=(3, 3), padding=(1, 1)),
        Unpack("unpack", (sums,), (output,)),
    ]
    arrays[f"{sums}.weights"] = weights
    arrays[f"{sums}.affine"] = np.float32([[_WEIGHT_SCALE], [0], [0]]).repeat(_FILTER_COUNT, axis=1)
    return sums


def build_classifier_graph():
    """Return one convolution, whose flattened map is the scores."""
    values = [Value(SHAPE, is_packed=False), Value((int(np.prod(OUTPUT_SHAPE)),), is_packed=False)]
    nodes, arrays = [], {}
    _append_layer(values, nodes, arrays, 0, 1, _WEIGHTS[0])
    return Graph(tuple(values), tuple(nodes), arrays)


def build_two_output_graph(output_structure):
    """Return two convolutions, each with an output. An intermediate array connects them."""
    values = [Value(SHAPE, is_packed=False), *[Value(OUTPUT_SHAPE, is_packed=False)] * 3]
    nodes, arrays = [], {}
    sums = _append_layer(values, nodes, arrays, 0, 1, _WEIGHTS[0])
    nodes.append(Unpack("intermediate", (sums,), (3,)))
    _append_layer(values, nodes, arrays, 3, 2, _WEIGHTS[1])
    return Graph(tuple(values), tuple(nodes), arrays, output_structure)


def compute_reference_maps(images):
    """Return the result of each of the two convolutions, from integer sums."""
    maps = [images]
    for weights in _WEIGHTS:
        shifted = np.float32(maps[-1].astype(np.float64) / _INPUT_SCALE + _ZERO_POINT)
        integers = np.rint(shifted).clip(0, 255).astype(np.int64) - _ZERO_POINT
        windows = sliding_window_view(np.pad(integers, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), axis=(2, 3))
        maps.append(np.float32(np.einsum("ncyxij,fcij->nfyx", windows, weights) * _INPUT_SCALE * _WEIGHT_SCALE))
    return maps[1:]
