"""The peak multiply-add rate of one core, on operands that stay in its L1 cache."""

import timeit

import numba as nb

from layers.engine.codegen.products import FLOAT, INT8, INT8_PAIRS, accumulate_pixel_tile, count_words_per_step
from layers.engine.codegen.simd import store, zeros
from layers.engine.compiler.cost_model import select_pixel_tile_vectors
from layers.engine.compiler.layout import aligned_zeros
from layers.engine.target import HAS_INT8_PAIRS, LANES, VECTOR_BYTES

_ITERATION_COUNT = 2_000_000


def measure_peak_gmacs(int8: bool) -> float:
    arithmetic = (INT8_PAIRS if HAS_INT8_PAIRS else INT8) if int8 else FLOAT
    accumulator_count = 4 * select_pixel_tile_vectors(_ITERATION_COUNT, arithmetic)

    @nb.njit
    def run_loop(address: int) -> None:
        accumulators = zeros(accumulator_count)
        for iteration in range(_ITERATION_COUNT):
            operands = address + (iteration & 15) * VECTOR_BYTES
            accumulators = accumulate_pixel_tile(accumulators, operands, operands, operands, arithmetic)
        store(address, accumulators, VECTOR_BYTES)

    memory = aligned_zeros(64 * VECTOR_BYTES)
    seconds = min(timeit.repeat(lambda: run_loop(memory.ctypes.data), number=1, repeat=10))
    macs_per_lane = 4 * count_words_per_step(arithmetic) if int8 else 1
    return _ITERATION_COUNT * accumulator_count * LANES * macs_per_lane / seconds / 1e9
