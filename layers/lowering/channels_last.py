"""Finds the regions of a trace that work on NHWC tensors, as ConvNeXt's blocks do.

The engine has one layout, so the permutations at a region's edges cost nothing.
"""

from torch import fx

from layers.lowering.arguments import get_torch_op, is_batch
from layers.lowering.classification import PERMUTE_OPS, OpKind, classify_op

_TO_CHANNELS_LAST = (0, 2, 3, 1)
_TO_CHANNELS_FIRST = (0, 3, 1, 2)
_PER_PIXEL_KINDS = {
    OpKind.LINEAR,
    OpKind.CONSTANT_AFFINE,
    OpKind.RELU,
    OpKind.BOUNDED_RELU,
    OpKind.ACTIVATION,
    OpKind.ADD,
    OpKind.MULTIPLY,
    OpKind.LAYER_NORM,
    OpKind.SOFTMAX,
    OpKind.IDENTITY,
}


def mark_channels_last_regions(graph: fx.Graph) -> None:
    """Mark the nodes of each region whose ops all have a kernel, and replace their shapes by CHW ones."""
    for entry in graph.nodes:
        if _get_permutation(entry) != _TO_CHANNELS_LAST or not is_batch(entry.args[0]):
            continue
        region = _collect_region(entry)
        original_metas = {node: node.meta for node in region}
        for node in region:
            node.meta = node.meta | {"is_channels_last": True}
            if _get_permutation(node) != _TO_CHANNELS_FIRST:
                height, width, channel_count = node.meta["shape"]
                node.meta["shape"] = channel_count, height, width
        if not all(classify_op(node) in _PER_PIXEL_KINDS for node in region):
            for node, meta in original_metas.items():
                node.meta = meta


def _get_permutation(node: fx.Node) -> tuple[int, ...] | None:
    if get_torch_op(node) not in PERMUTE_OPS:
        return None
    axes = node.kwargs.get("dims") or (node.args[1] if len(node.args) == 2 else node.args[1:])
    return tuple(axes) if isinstance(axes, tuple | list) else None


def _collect_region(entry: fx.Node) -> set[fx.Node]:
    """Return the nodes from `entry` to the permutations back, or none if a value enters or leaves in another way."""
    region = {entry}
    pending = list(entry.users)
    while pending:
        node = pending.pop()
        permutation = _get_permutation(node)
        is_other_permutation = get_torch_op(node) in PERMUTE_OPS and permutation != _TO_CHANNELS_FIRST
        if len(node.meta.get("shape", ())) != 3 or is_other_permutation:
            return set()
        if node not in region and permutation is None:
            pending.extend(node.users)
        region.add(node)
    inner_nodes = {node for node in region if _get_permutation(node) != _TO_CHANNELS_FIRST}
    sources = {source for node in region - {entry} for source in node.all_input_nodes if is_batch(source)}
    return region if sources <= inner_nodes else set()
