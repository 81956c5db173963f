"""Emits the steps of one convolution with the algorithm that was selected for it."""

from dataclasses import replace
from itertools import product
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from layers.engine.codegen.descriptor import KernelDescriptor
from layers.engine.codegen.products import FLOAT, INT8, INT8_PAIRS, count_words_per_step
from layers.engine.compiler import cost_model, packing
from layers.engine.compiler.arena import Buffer
from layers.engine.compiler.cost_model import ConvAlgorithm
from layers.engine.compiler.descriptor_fields import build_conv_epilogue_fields, build_source_fields
from layers.engine.compiler.elementwise_emitter import emit_elementwise
from layers.engine.compiler.layout import ceil_div, compute_fill_word, compute_tap_offsets, count_planes, round_up
from layers.engine.compiler.packing import Offsets, SparseWords
from layers.engine.compiler.partitioning import partition_convolution, partition_vectors
from layers.engine.compiler.pooling_emitter import WindowRegion, emit_windows
from layers.engine.compiler.program import Program, Step
from layers.engine.kernels import convolution as kernels
from layers.engine.kernels.conversion import compile_pixel_major_kernel
from layers.engine.kernels.epilogue import FLOAT_SUMS, INT32_SUMS
from layers.engine.target import ACTIVATION_OFFSET, HAS_INT8_PAIRS, LANES, VECTOR_BYTES, WORD_BYTES
from layers.ir.graph import compute_fingerprint
from layers.ir.operators import Conv


class ConvEmitter:
    def __init__(self, program: Program, node: Conv, sparse_words: SparseWords | None) -> None:
        self._program = program
        self._node = node
        self._sparse_words = sparse_words
        self._source = program.graph.values[node.source]
        self._target = program.graph.values[node.target]
        self._source_layout = program.get_layout(node.source)
        self._target_layout = program.get_layout(node.target)
        self._int8 = self._source.int8
        self._unpaired_arithmetic = INT8 if self._int8 else FLOAT
        self._plane_count = count_planes(self._source)
        self._row_count = round_up(self._target.shape[0], 4)
        self._temporary_buffers: list[Buffer] = []

    def emit(self, algorithm: ConvAlgorithm) -> None:
        match algorithm:
            case ConvAlgorithm.SPARSE:
                self._emit_sparse()
            case ConvAlgorithm.PIXEL:
                self._emit_pixel()
            case ConvAlgorithm.CHANNEL:
                self._emit_channel()
            case ConvAlgorithm.VALUE:
                self._emit_value()
            case ConvAlgorithm.DEPTHWISE:
                self._emit_depthwise()
            case ConvAlgorithm.ELEMENTWISE:
                emit_elementwise(self._program, self._node)
            case _:
                assert_never(algorithm)
        for buffer in self._temporary_buffers:
            self._program.arena.release(buffer)

    def _emit_sparse(self) -> None:
        program = self._program
        sparse = self._sparse_words or packing.pack_sparse_words(program.graph, self._node)
        arithmetic = self._unpaired_arithmetic
        if self._int8 and HAS_INT8_PAIRS and not packing.find_overflowing_pairs(sparse.words, 0 * sparse.words).any():
            arithmetic = INT8_PAIRS
        source_offset, offsets = self._emit_phases()
        partitions, max_vector_count = self._partition_work(row_multiple=4)

        is_column_used = np.bincount(sparse.columns, minlength=offsets.size) > 0
        run_offsets = offsets.ravel()[is_column_used].astype(np.int32)
        has_unaligned_runs = bool((run_offsets % VECTOR_BYTES).any())
        staged_tile_vectors = cost_model.select_sparse_tile_vectors(max_vector_count, arithmetic, is_staged=True)
        is_staged = has_unaligned_runs and cost_model.should_stage(
            len(run_offsets), len(sparse.words), self._row_count, staged_tile_vectors
        )
        tile_vectors = cost_model.select_sparse_tile_vectors(max_vector_count, arithmetic, is_staged)
        tile_bytes = tile_vectors * VECTOR_BYTES
        fields = KernelDescriptor(
            kernel=kernels.compile_sparse_kernel(tile_vectors, arithmetic, is_staged),
            source=source_offset,
            rows_per_epilogue=cost_model.compute_rows_per_epilogue(tile_vectors),
        )
        scratch_bytes = self._row_count * tile_bytes

        if is_staged:
            step_name = f"staged {tile_vectors}"
            runs_per_block = cost_model.compute_runs_per_block(len(run_offsets), tile_vectors)
            run_indices = (np.cumsum(is_column_used) - 1).clip(0)
            column_blocks, column_slots = np.divmod(run_indices, runs_per_block)
            column_offsets = column_slots * tile_bytes
            padded_offsets = packing.pad_to_multiple(run_offsets, axis=0, multiple=runs_per_block)
            fields |= KernelDescriptor(offsets=program.add_constant(padded_offsets), depth=runs_per_block)
            scratch_bytes += runs_per_block * tile_bytes
        else:
            step_name = f"sparse {tile_vectors}"
            column_blocks = self._assign_column_blocks(offsets, tile_vectors, len(sparse.words))
            column_offsets = offsets.ravel()

        entry_multiple = kernels.count_accumulators(tile_vectors, arithmetic) * count_words_per_step(arithmetic)
        entries, starts = packing.pack_sparse_entries(
            sparse, column_offsets, column_blocks, self._row_count, entry_multiple
        )
        if arithmetic == INT8_PAIRS:
            entries, starts = packing.split_overflowing_pairs(entries, starts)
        fields |= KernelDescriptor(
            weights=program.add_constant(entries, key=compute_fingerprint(entries)),
            starts=program.add_constant(starts),
            block=column_blocks[-1] + 1,
        )
        self._add_conv_step(step_name, fields, partitions, scratch_bytes)

    def _assign_column_blocks(self, offsets: Offsets, tile_vectors: int, entry_count: int) -> NDArray[np.int64]:
        """Return the block index of each [plane, tap] column, for a sparse kernel that reads its source in place."""
        read_offsets = offsets[0][:, None] + np.arange(tile_vectors + 1) * VECTOR_BYTES
        bytes_per_plane = np.unique(read_offsets // VECTOR_BYTES).size * VECTOR_BYTES
        entries_per_row = entry_count / self._row_count
        planes_per_block = cost_model.compute_planes_per_block(self._plane_count, bytes_per_plane, entries_per_row)
        return np.arange(offsets.size) // (planes_per_block * offsets.shape[1])

    def _emit_pixel(self) -> None:
        source_offset, offsets = self._emit_phases()
        partitions, max_vector_count = self._partition_work(row_multiple=4)
        graph = self._program.graph
        keep_groups = cost_model.has_aligned_groups(graph, self._node)
        words = packing.pack_dense_words(graph, self._node, keep_groups)
        group_plane_count = words.shape[1]
        tile_groups = np.arange(0, self._row_count, 4) // (
            len(words) // self._node.groups if keep_groups else self._row_count
        )
        group_offsets = tile_groups * group_plane_count * self._target_layout.plane_bytes
        words, offsets, arithmetic = self._select_dense_arithmetic(words, offsets[:group_plane_count])

        tile_vectors = cost_model.select_pixel_tile_vectors(max_vector_count, arithmetic)
        rows_per_epilogue = cost_model.compute_rows_per_epilogue(tile_vectors)
        fields = self._build_dense_fields(packing.pack_panels(words, panel_rows=4), offsets) | KernelDescriptor(
            kernel=kernels.compile_pixel_kernel(tile_vectors, arithmetic),
            source=source_offset,
            starts=self._program.add_constant(group_offsets.astype(np.int32)),
            rows_per_epilogue=rows_per_epilogue,
        )
        scratch_bytes = rows_per_epilogue * tile_vectors * VECTOR_BYTES
        self._add_conv_step(f"pixel {tile_vectors}", fields, partitions, scratch_bytes)

    def _emit_depthwise(self) -> None:
        source_offset, offsets = self._emit_phases()
        partitions, max_vector_count = self._partition_work(row_multiple=4)
        tile_vectors = cost_model.select_depthwise_tile_vectors(max_vector_count)
        vectors_per_chunk = round_up(cost_model.compute_vectors_per_chunk(max_vector_count), tile_vectors)
        weights = packing.pack_depthwise_weights(self._program.graph, self._node)
        pair_count = weights.shape[1]
        fields = KernelDescriptor(
            kernel=kernels.compile_depthwise_kernel(tile_vectors),
            source=source_offset,
            source_plane_bytes=self._target_layout.plane_bytes,
            weights=self._program.add_constant(weights),
            offsets=self._program.add_constant(np.resize(offsets[0], 2 * pair_count).astype(np.int32)),
            depth=pair_count,
            vectors_per_chunk=vectors_per_chunk,
        )
        self._add_conv_step(f"depthwise {tile_vectors}", fields, partitions, 4 * vectors_per_chunk * VECTOR_BYTES)

    def _emit_channel(self) -> None:
        layout = self._target_layout
        is_gate_shared = cost_model.has_shared_gate(self._program.graph, self._node)
        partitions, max_vector_count = self._partition_work(row_multiple=4 * LANES)
        vectors_per_chunk = cost_model.compute_vectors_per_chunk(max_vector_count)
        pixels_per_chunk = layout.height * layout.width * vectors_per_chunk / layout.vector_count
        is_pixel_count_variable = (is_gate_shared and pixels_per_chunk > 30) or max_vector_count > vectors_per_chunk
        pixel_count = None if is_pixel_count_variable else round(pixels_per_chunk)

        plane_offsets = np.arange(self._plane_count) * self._source_layout.plane_bytes
        offsets = plane_offsets[:, None] + self._compute_flat_tap_offsets() * WORD_BYTES
        words, offsets, arithmetic = self._select_dense_arithmetic(self._pack_dense_words(), offsets)
        tile_pixels, tile_vectors = cost_model.select_channel_tile_shape(self._row_count, pixel_count, arithmetic)
        panels = packing.pack_panels(words, panel_rows=tile_vectors * LANES)
        fields = self._build_dense_fields(panels, offsets) | KernelDescriptor(
            kernel=kernels.compile_channel_kernel(tile_pixels, tile_vectors, arithmetic, is_gate_shared),
            source=self._program.buffers[self._node.source].offset,
            positions=self._add_positions(WORD_BYTES),
            block=cost_model.compute_block_depth(offsets.size, tile_vectors),
            vectors_per_chunk=vectors_per_chunk,
        )
        scratch_bytes = kernels.compute_channel_scratch_bytes(vectors_per_chunk, tile_pixels, tile_vectors)
        density = self._node.gate_density if is_gate_shared else 1
        self._add_conv_step(f"channel {tile_pixels}x{tile_vectors}", fields, partitions, scratch_bytes, density)

    def _emit_value(self) -> None:
        pixel_bytes = round_up(self._plane_count, LANES) * WORD_BYTES
        source_offset = self._emit_pixel_major_copy(pixel_bytes)
        partitions, max_vector_count = self._partition_work(row_multiple=4)
        vectors_per_chunk = cost_model.compute_vectors_per_chunk(max_vector_count)

        words = packing.pad_to_multiple(self._pack_dense_words(), axis=0, multiple=4)
        words = packing.pad_to_multiple(words, axis=1, multiple=LANES)
        offsets = self._compute_flat_tap_offsets()[:, None] * pixel_bytes + np.arange(0, pixel_bytes, VECTOR_BYTES)
        fields = self._build_dense_fields(words.transpose(0, 2, 1), offsets) | KernelDescriptor(
            kernel=kernels.compile_value_kernel(self._int8),
            source=source_offset,
            positions=self._add_positions(pixel_bytes),
            vectors_per_chunk=vectors_per_chunk,
        )
        scratch_bytes = kernels.compute_value_scratch_bytes(vectors_per_chunk)
        self._add_conv_step("value", fields, partitions, scratch_bytes, self._node.gate_density)

    def _emit_pixel_major_copy(self, pixel_bytes: int) -> int:
        """Emit a pixel-major copy of the source, and return the workspace offset of its first pixel."""
        program = self._program
        node = self._node
        # The copy includes the top border, which is the end of the preceding plane.
        border_vectors = ceil_div(node.padding[0] * self._source_layout.pitch + node.padding[1], LANES)
        vector_count = border_vectors + self._source_layout.plane_bytes // VECTOR_BYTES
        buffer = program.arena.allocate(vector_count * LANES, pixel_bytes, fill_word=0, write_pattern="pixel-major")
        self._temporary_buffers.append(buffer)

        fields = build_source_fields(program, node.source) | KernelDescriptor(
            kernel=compile_pixel_major_kernel(),
            target=buffer.offset,
            target_pitch_bytes=pixel_bytes,
            row_count=self._plane_count,
        )
        fields["source"] -= border_vectors * VECTOR_BYTES
        partitions = partition_vectors(vector_count, program.thread_count)
        program.add_step(Step(node, "pixel-major", macs=0), fields, partitions, scratch_bytes=LANES * VECTOR_BYTES)
        return buffer.offset + border_vectors * LANES * pixel_bytes

    def _emit_phases(self) -> tuple[int, Offsets]:
        """Return the workspace offset of the source in the target's layout, and the byte offset of each [plane, tap].

        If the node is strided or changes the map's size, a step first copies the source's phases to that layout.
        """
        program = self._program
        node = self._node
        layout = self._target_layout
        y_taps, x_taps = compute_tap_offsets(node)
        y_offsets, y_phases = np.divmod(y_taps, node.stride[0])
        x_offsets, x_phases = np.divmod(x_taps, node.stride[1])
        tap_offsets = (y_offsets[:, None] * layout.pitch + x_offsets) * WORD_BYTES
        plane_offsets = np.arange(self._plane_count)[:, None] * layout.plane_bytes
        if node.stride == (1, 1) and self._source.shape[1:] == self._target.shape[1:]:
            return program.buffers[node.source].offset, plane_offsets + tap_offsets.ravel()

        phases = tuple(product(np.unique(y_phases).tolist(), np.unique(x_phases).tolist()))
        write_pattern = layout, self._source_layout, node.stride, self._plane_count, phases
        fill_word = compute_fill_word(self._source)
        buffer = program.arena.allocate(len(phases) * self._plane_count, layout.plane_bytes, fill_word, write_pattern)
        self._temporary_buffers.append(buffer)

        regions = []
        for phase_index, (y, x) in enumerate(phases):
            region = WindowRegion(
                source_offset=(y * self._source_layout.pitch + x) * WORD_BYTES,
                target_offset=phase_index * self._plane_count * layout.plane_bytes,
                height=ceil_div(self._source_layout.height - y, node.stride[0]),
                width=ceil_div(self._source_layout.width - x, node.stride[1]),
            )
            regions.append(region)
            tap_offsets[np.ix_(y_phases == y, x_phases == x)] += region.target_offset
        emit_windows(program, Step(node, "phases", macs=0), replace(node, kernel=(1, 1)), buffer.offset, regions)
        return buffer.offset, plane_offsets + tap_offsets.ravel()

    def _pack_dense_words(self) -> packing.Words:
        return packing.pack_dense_words(self._program.graph, self._node)

    def _select_dense_arithmetic(self, words: packing.Words, offsets: Offsets) -> tuple[packing.Words, Offsets, int]:
        """Return the words and their offsets in the order of the fastest exact arithmetic, and that arithmetic."""
        if self._int8 and HAS_INT8_PAIRS and (paired := packing.pair_dense_words(words, offsets)):
            return *paired, INT8_PAIRS
        return words, offsets, self._unpaired_arithmetic

    def _build_dense_fields(self, words: packing.Words, offsets: Offsets) -> KernelDescriptor:
        return KernelDescriptor(
            weights=self._program.add_constant(words),
            offsets=self._program.add_constant(offsets.astype(np.int32)),
            depth=offsets.size,
        )

    def _compute_flat_tap_offsets(self) -> Offsets:
        """Return each tap's offset in pixels within a plane of the source."""
        y_taps, x_taps = compute_tap_offsets(self._node)
        return (y_taps[:, None] * self._source_layout.pitch + x_taps).ravel()

    def _add_positions(self, pixel_bytes: int) -> int:
        """Add a constant of each output lane's source offset in bytes (0 in the border), and return its address."""
        layout = self._target_layout
        y_stride, x_stride = self._node.stride
        y, x = np.divmod(np.arange(layout.vector_count * LANES), layout.pitch)
        source_pixels = y * y_stride * self._source_layout.pitch + x * x_stride
        return self._program.add_constant((source_pixels * layout.mask * pixel_bytes).astype(np.int32))

    def _partition_work(self, row_multiple: int) -> tuple[list[KernelDescriptor], int]:
        """Return each thread's partition, and the number of vectors in the largest."""
        thread_count = self._program.thread_count
        partitions = partition_convolution(self._target_layout, self._row_count, row_multiple, thread_count)
        return partitions, partitions[0]["vector_stop"]

    def _add_conv_step(
        self,
        step_name: str,
        fields: KernelDescriptor,
        partitions: list[KernelDescriptor],
        scratch_bytes: int,
        density: float = 1,
    ) -> None:
        """Add the step with its epilogue. `density` is the fraction of the outputs that the kernel computes."""
        graph = self._program.graph
        node = self._node
        affine = graph.get_array(node, "affine").astype(np.float64)
        affine[0] *= self._source.scale or 1.0
        is_source_offset = self._int8 and (self._source.zero or ACTIVATION_OFFSET)
        weight_sums = packing.sum_filter_weights(graph, node) if is_source_offset else 0
        affine[1] -= affine[0] * self._source.zero * weight_sums
        sum_kind = INT32_SUMS if self._int8 else FLOAT_SUMS
        fields |= build_conv_epilogue_fields(self._program, node, affine, sum_kind, weight_sums=weight_sums)
        fields["row_count"] = self._row_count
        macs = graph.get_array(node, "weights").size * self._target_layout.height * self._target_layout.width * density
        self._program.add_step(Step(node, step_name, macs), fields, partitions, scratch_bytes)
