"""The autograd function of a sparse convolution, which vectorizes over the batch as SparseProp does."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from layers.engine.target import LANES, WORD_BYTES
from layers.process_local import ProcessLocal
from layers.sparse_training import kernels
from layers.sparse_training.geometry import (
    Geometry,
    PackedMap,
    Window,
    build_geometry,
    build_pair_table,
    build_run_table,
)
from layers.sparse_training.index import BlockIndex

T = TypeVar("T")

_SLAB_BYTES = 2 * 1024 * 1024  # small maps are packed several chunks at a time, up to this size
_MAX_OFFSET_BYTES = 2**30  # the tables hold int32 offsets

_thread_pool = ProcessLocal(lambda: ThreadPoolExecutor(os.cpu_count(), "sparse-training"))
_thread_state = threading.local()


@dataclass(frozen=True)
class SparsePattern:
    """The non-zeros of one convolution."""

    window: Window
    shape: torch.Size  # of the weight
    by_input: BlockIndex
    by_output: BlockIndex | None  # for single weights, whose forward pass would be limited by a scatter's stores

    def get_geometry(self, x: Tensor) -> Geometry:
        """Return the geometry of one chunk of `x`."""
        return build_geometry(self.window, x.shape[1:], self.shape[0], self.by_input.block_size)

    def supports(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """Return whether `SparseConvolution` may be applied to these arguments. The kernels check nothing."""
        tensors = (x, weight) if bias is None else (x, weight, bias)
        if not all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors):
            return False
        if x.ndim != 4 or x.numel() == 0 or x.shape[1] != self.shape[1] or weight.shape != self.shape:
            return False
        if bias is not None and bias.shape != self.shape[:1]:
            return False
        geometry = self.get_geometry(x)
        weight_bytes = max(self.shape.numel() * WORD_BYTES, weight.untyped_storage().nbytes())
        has_output = min(geometry.output.height, geometry.output.width) > 0
        return has_output and max(geometry.max_offset_bytes, weight_bytes) < _MAX_OFFSET_BYTES


@dataclass(frozen=True)
class _Slab:
    """Consecutive images that are packed together, and this thread's buffers for them."""

    images: slice
    geometry: Geometry
    input: NDArray[np.float32]  # [pixel, word]
    output: NDArray[np.float32]


class SparseConvolution(torch.autograd.Function):
    """`F.conv2d` at the non-zeros of a pattern. The output is channels-last, and other weights get a zero gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pattern: SparsePattern) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        geometry = pattern.get_geometry(x)
        shape = geometry.output
        # Slicing arrays is much cheaper than slicing tensors, above all under a TorchFunctionMode.
        inputs = x.detach().numpy()
        output = _create_batch(len(inputs), shape)
        outputs = output.numpy()
        index = pattern.by_output or pattern.by_input
        values = index.read_values(weight)
        get_kernel = kernels.get_gather_kernel if pattern.by_output else kernels.get_scatter_kernel
        multiply = _prepare_product(get_kernel(index.block_size), index, values, geometry)
        initial_pixel = np.zeros(shape.pitch // WORD_BYTES, np.float32)
        if bias is not None:
            initial_pixel[: shape.channel_count * shape.chunk_size] = bias.detach().numpy().repeat(shape.chunk_size)

        def process_slabs(slabs: Iterator[_Slab]) -> None:
            for slab in slabs:
                _pack(inputs[slab.images], slab.input, geometry.input)
                slab.output[:] = initial_pixel
                multiply(slab)
                _unpack(outputs[slab.images], slab.output, shape)

        _run_partitions(process_slabs, geometry, len(inputs))
        context.save_for_backward(x, weight)
        context.pattern = pattern
        context.values = None if pattern.by_output else values
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        needs_input, needs_weight, needs_bias, _ = context.needs_input_grad
        inputs = x.detach().numpy()
        gradients = output_gradient.detach().contiguous(memory_format=torch.channels_last).numpy()
        geometry = context.pattern.get_geometry(x)
        index = context.pattern.by_input
        input_gradient = None
        if needs_input:
            input_gradient = _create_batch(len(x), geometry.input)
            values = index.read_values(weight) if context.values is None else context.values
            multiply = _prepare_product(kernels.get_gather_kernel(index.block_size), index, values, geometry)

        def process_slabs(slabs: Iterator[_Slab]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
            value_sums = np.zeros(index.value_count + kernels.SUM_COUNT, np.float32)
            channel_sums = np.zeros((geometry.output.padded_channel_count, LANES), np.float32)
            for slab in slabs:
                _pack(gradients[slab.images], slab.output, geometry.output, channel_sums if needs_bias else None)
                if needs_weight:
                    _pack(inputs[slab.images], slab.input, geometry.input)
                    _correlate(slab, index, value_sums)
                if input_gradient is not None:
                    slab.input.fill(0)
                    multiply(slab)
                    _unpack(input_gradient.numpy()[slab.images], slab.input, geometry.input)
            return value_sums, channel_sums

        (value_sums, channel_sums), *other_sums = _run_partitions(process_slabs, geometry, len(inputs))
        for other_value_sums, other_channel_sums in other_sums:
            value_sums += other_value_sums
            channel_sums += other_channel_sums
        weight_gradient = index.expand_values(value_sums, weight) if needs_weight else None
        bias_gradient = torch.from_numpy(channel_sums[: len(weight)].sum(1)) if needs_bias else None
        return input_gradient, weight_gradient, bias_gradient, None


def _create_batch(image_count: int, shape: PackedMap) -> Tensor:
    size = image_count, shape.channel_count, shape.height, shape.width
    return torch.empty(size, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)


def _pack(
    batch: NDArray[np.float32],
    packed: NDArray[np.float32],
    shape: PackedMap,
    channel_sums: NDArray[np.float32] | None = None,
) -> None:
    sums_address = 0 if channel_sums is None else channel_sums.ctypes.data
    kernels.get_pack_kernel(shape.block_size)(
        batch.ctypes.data,
        len(batch),
        shape.pixel_count,
        shape.channel_count,
        packed.ctypes.data,
        shape.pitch,
        sums_address,
    )


def _unpack(batch: NDArray[np.float32], packed: NDArray[np.float32], shape: PackedMap) -> None:
    kernels.get_unpack_kernel(shape.block_size)(
        batch.ctypes.data, len(batch), shape.pixel_count, shape.channel_count, packed.ctypes.data, shape.pitch
    )


def _prepare_product(
    kernel: Callable[..., None], index: BlockIndex, values: NDArray[np.float32], geometry: Geometry
) -> Callable[[_Slab], None]:
    """Return a function that runs the gather or the scatter kernel on a slab."""
    is_input_fixed = index.group_axis == 1
    offsets = index.compute_offsets(build_run_table(geometry, is_input_fixed).tap_offsets)

    def multiply(slab: _Slab) -> None:
        runs = build_run_table(slab.geometry, is_input_fixed).runs
        fixed, indexed = (slab.input, slab.output) if is_input_fixed else (slab.output, slab.input)
        kernel(
            fixed.ctypes.data,
            indexed.ctypes.data,
            runs.ctypes.data,
            len(runs),
            *index.loop_arguments,
            offsets.ctypes.data,
            values.ctypes.data,
        )

    return multiply


def _correlate(slab: _Slab, index: BlockIndex, value_sums: NDArray[np.float32]) -> None:
    table = build_pair_table(slab.geometry)
    kernels.get_correlate_kernel(index.block_size)(
        slab.input.ctypes.data,
        slab.output.ctypes.data,
        table.pairs.ctypes.data,
        table.starts.ctypes.data,
        table.tile_count,
        *index.loop_arguments,
        index.channels.ctypes.data,
        value_sums.ctypes.data,
    )


def _run_partitions(process_slabs: Callable[[Iterator[_Slab]], T], geometry: Geometry, image_count: int) -> list[T]:
    """Divide the chunks of a batch among torch's number of threads, and return each thread's result."""
    chunks = range(-(-image_count // geometry.input.chunk_size))
    size = -(-len(chunks) // torch.get_num_threads())
    first, *others = [_iterate_slabs(geometry, chunks[start : start + size]) for start in chunks[::size]]
    if not others:
        return [process_slabs(first)]
    futures = [_thread_pool.get().submit(process_slabs, slabs) for slabs in others]
    try:
        return [process_slabs(first), *(future.result() for future in futures)]
    finally:
        wait(futures)


def _iterate_slabs(geometry: Geometry, chunks: range) -> Iterator[_Slab]:
    chunk_size = geometry.input.chunk_size
    chunks_per_slab = max(1, _SLAB_BYTES // (geometry.input.chunk_bytes + geometry.output.chunk_bytes))
    for start in chunks[::chunks_per_slab]:
        chunk_count = min(chunks_per_slab, chunks.stop - start)
        input_words = chunk_count * geometry.input.chunk_bytes // WORD_BYTES
        output_words = chunk_count * geometry.output.chunk_bytes // WORD_BYTES
        scratch = _get_scratch(input_words + output_words)
        yield _Slab(
            slice(start * chunk_size, (start + chunk_count) * chunk_size),
            replace(geometry, chunk_count=chunk_count) if chunk_count > 1 else geometry,
            scratch[:input_words].reshape(-1, geometry.input.pitch // WORD_BYTES),
            scratch[input_words:].reshape(-1, geometry.output.pitch // WORD_BYTES),
        )


def _get_scratch(word_count: int) -> NDArray[np.float32]:
    """Return this thread's buffer, aligned to a cache line. All layers share it, so it stays cached."""
    if len(getattr(_thread_state, "scratch", ())) < word_count:
        # NumPy requests huge pages for a large array.
        buffer = np.empty(word_count + 32, np.float32)
        _thread_state.scratch = buffer[-buffer.ctypes.data % 128 // WORD_BYTES :]
    return _thread_state.scratch[:word_count]
