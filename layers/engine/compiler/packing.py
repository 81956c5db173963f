"""Packs a convolution's weights in the order that each kernel reads them. A word is one float or four int8 channels."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from layers.engine.compiler.layout import count_planes
from layers.engine.kernels.convolution import SPARSE_ENTRY_BYTES
from layers.engine.kernels.epilogue import AFFINE_ROW_COUNT
from layers.engine.target import ACTIVATION_OFFSET, HAS_NEON
from layers.ir.constraints import MAX_WEIGHT_SUM
from layers.ir.graph import Graph
from layers.ir.operators import Conv

Words = NDArray[np.int32]
Offsets = NDArray[np.int64]


@dataclass(frozen=True)
class SparseWords:
    """The non-zero weight words in coordinate format, sorted by filter and then by column."""

    filters: NDArray[np.int64]
    columns: NDArray[np.int64]  # plane * tap_count + tap
    words: Words


def pack_sparse_words(graph: Graph, node: Conv) -> SparseWords:
    filter_count, group_channels, kernel_height, kernel_width = graph.get_filter_shape(node)
    tap_count = kernel_height * kernel_width
    filters, group_columns, weights = graph.list_weight_entries(node)
    groups = filters // (filter_count // node.groups)
    columns = group_columns + groups * group_channels * tap_count
    if weights.dtype == np.float32:
        return SparseWords(filters, columns, weights.view(np.int32))

    # Four consecutive int8 channels at the same tap share a word.
    depth = count_planes(graph.values[node.source]) * tap_count
    channels, taps = np.divmod(columns, tap_count)
    flat_indices, word_indices = np.unique(filters * depth + channels // 4 * tap_count + taps, return_inverse=True)
    word_bytes = np.zeros((len(flat_indices), 4), np.int8)
    word_bytes[word_indices, channels % 4] = weights
    word_filters, word_columns = np.divmod(flat_indices, depth)
    return SparseWords(word_filters, word_columns, word_bytes.view(np.int32).ravel())


def pack_dense_words(graph: Graph, node: Conv, keep_groups: bool = False) -> Words:
    """Return the weight words as [filter, plane, tap]. Without `keep_groups`, groups form a block-diagonal matrix."""
    weights = graph.get_dense_weights(node)
    filter_count, group_channels = weights.shape[:2]
    weights = weights.reshape(filter_count, group_channels, -1)
    tap_count = weights.shape[2]
    if node.groups > 1 and not keep_groups:
        shape = node.groups, filter_count // node.groups, node.groups, group_channels, tap_count
        block_diagonal = np.zeros(shape, weights.dtype)
        groups = range(node.groups)
        block_diagonal[groups, :, groups] = weights.reshape(node.groups, -1, group_channels, tap_count)
        weights = block_diagonal.reshape(filter_count, group_channels * node.groups, tap_count)
    if weights.dtype == np.int8:
        planes = pad_to_multiple(weights, axis=1, multiple=4).reshape(filter_count, -1, 4, tap_count)
        word_bytes = np.stack([planes[:, :, byte] for byte in range(4)], axis=-1)
        return word_bytes.view(np.int32)[..., 0]
    return weights.view(np.int32)


def pack_depthwise_weights(graph: Graph, node: Conv) -> NDArray[np.signedinteger]:
    """Return int8 weights as [plane, pair of taps, channel, parts of a word], for `accumulate_depthwise_taps`."""
    weights = graph.get_dense_weights(node)
    weights = pad_to_multiple(
        pad_to_multiple(weights.reshape(len(weights), -1), axis=0, multiple=4), axis=1, multiple=2
    )
    pairs = weights.reshape(len(weights) // 4, 4, -1, 2).transpose(0, 2, 1, 3)
    if HAS_NEON:
        words = pad_to_multiple(pairs, axis=3, multiple=4)
        return np.concatenate([words[:, :, :2], np.roll(words[:, :, 2:], 2, axis=3)], axis=2)
    return np.concatenate([pairs[:, :, :2], pairs[:, :, 2:, ::-1]], axis=2).astype(np.int16)


def find_overflowing_pairs(first: Words, second: Words) -> NDArray[np.bool_]:
    """Return where the products of two int8 words could exceed 16 bits, for any activations.

    One sum takes the first two bytes of both words, and another the last two. The bound for unsigned activations also
    holds for signed ones: 128 times the weights of one sign plus 127 times those of the other is at most 255 * 128.
    """
    parts = [np.ascontiguousarray(words).view(np.int8).reshape(-1, 2) for words in (first, second)]
    weights = [part[:, byte].astype(np.int16) for part in parts for byte in range(2)]
    # The larger of the positive weights' sum and the negative weights' is half of this.
    doubled_sums = reduce(np.add, map(np.abs, weights)) + np.abs(reduce(np.add, weights))
    overflows = doubled_sums > 2 * MAX_WEIGHT_SUM
    return (overflows[::2] | overflows[1::2]).reshape(first.shape)


def pair_dense_words(words: Words, offsets: Offsets) -> tuple[Words, Offsets] | None:
    """Return [filter, plane, tap] words and their [plane, tap] offsets as flat pairs, or None if a pair may overflow.

    Words are paired in the order [tap, plane], which is what `layers.lowering.quantization` bounds.
    """
    columns = np.arange(offsets.size).reshape(offsets.shape).T.ravel()
    # An odd word is paired with an appended column of zeros.
    pairs = np.append(columns, [offsets.size][: offsets.size % 2]).astype(np.int64).reshape(-1, 2)
    pairs = pairs[np.argsort(pairs[:, 0])]  # so that the taps of a plane stay together
    padded_words = np.pad(words.reshape(len(words), -1), [(0, 0), (0, 1)])
    paired_words = padded_words.take(pairs.ravel(), axis=1)
    if find_overflowing_pairs(paired_words[:, ::2], paired_words[:, 1::2]).any():
        return None
    return paired_words, offsets.take(pairs.ravel(), mode="clip")


def split_overflowing_pairs(entries: Words, starts: Words) -> tuple[Words, Words]:
    """Return `pack_sparse_entries`' result, with each pair of entries that may overflow as two pairs with a zero."""
    pairs = entries.reshape(-1, 2, 2)
    overflows = find_overflowing_pairs(pairs[:, 0, 1], pairs[:, 1, 1])
    new_indices = np.concatenate([[0], np.cumsum(1 + overflows)])
    pairs = pairs.repeat(1 + overflows, axis=0)
    split_indices = new_indices[:-1][overflows]
    pairs[split_indices, 1, 1] = pairs[split_indices + 1, 0, 1] = 0
    pair_bytes = 2 * SPARSE_ENTRY_BYTES
    return pairs.reshape(-1, 2), (new_indices[starts // pair_bytes] * pair_bytes).astype(np.int32)


def pad_to_multiple(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    """Append zeros along `axis` until its length is divisible by `multiple`."""
    padding = -array.shape[axis] % multiple
    if not padding:
        return array
    pad_widths = [(0, 0)] * array.ndim
    pad_widths[axis] = (0, padding)
    return np.pad(array, pad_widths)


def pack_panels(words: Words, panel_rows: int) -> Words:
    """Convert [filter, depth] to [panel, depth, filter in the panel]."""
    padded_words = pad_to_multiple(words, axis=0, multiple=panel_rows)
    return padded_words.reshape(-1, panel_rows, words[0].size).transpose(0, 2, 1)


def pack_sparse_entries(
    sparse: SparseWords,
    column_offsets: NDArray[np.int64],
    column_blocks: NDArray[np.int64],
    row_count: int,
    entry_multiple: int,
) -> tuple[Words, Words]:
    """Return the sparse kernel's (offset, weight) entries, and the byte offset at which each [block, row] starts.

    Each [block, row] segment is padded with zero weights to a multiple of `entry_multiple` entries.
    """
    segments = column_blocks[sparse.columns] * row_count + sparse.filters
    order = np.argsort(segments, kind="stable")
    entry_counts = np.bincount(segments, minlength=(column_blocks.max() + 1) * row_count)
    padding_counts = -entry_counts % entry_multiple
    starts = np.concatenate([[0], np.cumsum(entry_counts + padding_counts)])

    entries = np.zeros((starts[-1], 2), np.int32)
    entries[:, 0] = column_offsets[0]  # padding entries must read a valid address
    preceding_padding = np.cumsum(padding_counts) - padding_counts
    entry_indices = np.arange(len(segments)) + np.repeat(preceding_padding, entry_counts)
    entries[entry_indices, 0] = column_offsets[sparse.columns[order]]
    entries[entry_indices, 1] = sparse.words[order]
    return entries, (starts * SPARSE_ENTRY_BYTES).astype(np.int32)


def sum_filter_weights(graph: Graph, node: Conv) -> NDArray[np.float64]:
    """Return the sum of each filter's int8 weights."""
    filter_count = graph.get_filter_shape(node)[0]
    if not graph.is_sparse(node):
        return graph.get_dense_weights(node).reshape(filter_count, -1).sum(1, dtype=np.int32).astype(np.float64)
    filters, _, weights = graph.list_weight_entries(node)
    return np.bincount(filters, weights, filter_count).astype(np.float64)


def pack_affine(affine: NDArray[np.float64], weight_sums: ArrayLike) -> Words:
    """Convert the epilogue's constants from [constant, filter] to [filter / 4, constant, 4].

    `weight_sums` are those of the int8 filters, from which the corrections for ACTIVATION_OFFSET follow.
    """
    words = affine.astype(np.float32).view(np.int32)
    if ACTIVATION_OFFSET:
        corrections = ACTIVATION_OFFSET * np.broadcast_to(weight_sums, words.shape[1]).astype(np.int64)
        words = np.vstack([words, corrections.astype(np.int32)])
    return pad_to_multiple(words, axis=1, multiple=4).reshape(AFFINE_ROW_COUNT, -1, 4).transpose(1, 0, 2)
