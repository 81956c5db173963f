"""Turns in-place ops into data flow: after such an op, a reader of the tensor reads that op's node."""

import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from layers.lowering.errors import UnsupportedModelError


def set_items(tensor: Tensor, index: Any, value: Any) -> Tensor:
    """Run `tensor[index] = value`, and return the tensor as other in-place ops do."""
    tensor[index] = value
    return tensor


def replace_items(tensor: Tensor, index: Any, value: Any) -> Tensor:
    return set_items(tensor.clone(), index, value)


AUGMENTED_OPERATORS = {
    getattr(operator, f"i{name}"): getattr(operator, f"__{name}__")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}
"""The out-of-place form of each operator such as `+=`."""


class _View(NamedTuple):
    """The arguments of `as_strided` that give a tensor's elements in its storage."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


class _Mutation(NamedTuple):
    number: int  # of the mutations before it, in all storages
    view: _View
    node: fx.Node


class MutationLog:
    """The in-place ops of one trace, by the storage that each has changed."""

    def __init__(self) -> None:
        self.count = 0
        self._by_storage: dict[StorageWeakRef, list[_Mutation]] = defaultdict(list)

    def record_mutation(self, tensor: Tensor, node: fx.Node) -> None:
        self._by_storage[StorageWeakRef(tensor.untyped_storage())].append(
            _Mutation(self.count, _get_view(tensor), node)
        )
        self.count += 1

    def find_current_node(self, tensor: Tensor, node: fx.Node, start: int) -> fx.Node:
        """Return the node that has the present values of `tensor`, which `node` gave when `count` was `start`.

        Raise UnsupportedModelError if there is none, because they have changed through a different view.
        """
        view = _get_view(tensor)
        for mutation in reversed(self._by_storage.get(StorageWeakRef(tensor.untyped_storage()), [])):
            if mutation.number < start:
                break
            if mutation.view == view:
                return mutation.node
            if _have_common_elements(view, mutation.view, tensor.untyped_storage().nbytes()):
                raise UnsupportedModelError(
                    f"it reads {node.name} after {mutation.node.name} has changed it in place through another view"
                )
        return node


def convert_to_out_of_place(node: fx.Node) -> None:
    """Make an in-place function or method leave its input unchanged, if torch has such a form of it."""
    target = node.target
    if node.kwargs.get("inplace"):
        node.update_kwarg("inplace", False)
    elif target in AUGMENTED_OPERATORS:
        node.target = AUGMENTED_OPERATORS[target]
    elif target is set_items:
        node.target = replace_items
    elif node.op == "call_method" and hasattr(Tensor, str(target).removesuffix("_")):
        node.target = str(target).removesuffix("_")
    elif node.op == "call_function":
        name = getattr(target, "__name__", "")
        for namespace in (torch.nn.functional, torch):
            if getattr(namespace, name, None) is target:
                node.target = getattr(namespace, name.removesuffix("_"), target)


def _get_view(tensor: Tensor) -> _View:
    return _View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _have_common_elements(first: _View, second: _View, storage_size: int) -> bool:
    is_in_first = torch.zeros(storage_size, dtype=torch.bool)
    is_in_first.as_strided(*first).fill_(True)
    return bool(is_in_first.as_strided(*second).any())
