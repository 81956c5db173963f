"""A torch.fx tracer that runs each op as it records it, on two probe batches of different lengths.

A size that is equal in both is a Python int, so the model may branch on it. Sizes that depend on the batch size, and
all that depends on a tensor's values, stay proxies, on which a branch raises UnsupportedModelError.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from layers.convolutions import GatedConv2d, Sparse
from layers.family import Family
from layers.lowering.errors import UnsupportedModelError
from layers.lowering.mutations import AUGMENTED_OPERATORS, MutationLog, convert_to_out_of_place, set_items

PROBE_BATCH_SIZE = 3  # a length that few axes have, so that the batch axis can be distinguished from the others
_BATCH_SIZES = (PROBE_BATCH_SIZE, 2)  # not 1, where `squeeze` removes the batch axis

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
# These sets hold names of functions and methods.
_METADATA_QUERIES = {"dim", "ndimension", "element_size", "is_complex", "is_contiguous", "is_floating_point", "type"}
_SIZE_QUERIES = {"size", "numel", "nelement"}
_CONVERSIONS = {"to", "type", "type_as", "float"}
_SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}
_VALUE_DEPENDENT_SHAPES = {"argwhere", "bincount", "masked_select", "nms", "nonzero", "unique", "unique_consecutive"}


class ProbeProxy(fx.Proxy):
    """A proxy with the value that it has on each probe batch."""

    tracer: "ProbeTracer"

    def __init__(self, node: fx.Node, tracer: "ProbeTracer", probes: list[Any], is_dynamic: bool) -> None:
        super().__init__(node, tracer)
        self.probes = probes
        self.is_dynamic = is_dynamic  # whether the images' values affect its shape or, for a number, its value
        self.is_batch_multiple = False  # whether it is a size that is proportional to the batch size
        self.mutation_count = tracer.mutations.count

    def __getattr__(self, name: str) -> Any:
        if name == "probes":  # a copy that has no state yet
            raise AttributeError(name)
        attribute = getattr(self.probes[0], name)
        if name == "shape":
            return self.size()
        if callable(attribute):
            return lambda *args, **kwargs: self.tracer.create_proxy("call_method", name, (self, *args), kwargs)
        if isinstance(attribute, Tensor) or not isinstance(self.probes[0], Tensor):
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return attribute

    def size(self, dim: int | None = None) -> Any:
        if dim is None:
            return _build_shape([self.size(axis) for axis in range(self.probes[0].ndim)])
        first, second = (probe.size(dim) for probe in self.probes)
        if first == second and not self.is_dynamic:
            return first
        return self.tracer.create_proxy("call_method", "size", (self, dim), {})

    def __len__(self) -> int:
        length = self.size(0) if isinstance(self.probes[0], Tensor) else None
        if not isinstance(length, int):
            raise UnsupportedModelError("it iterates over a tensor, or takes a length, along the batch axis")
        return length

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", set_items, (self, index, value), {})

    def _apply_augmented_operator(self, function: Any, other: Any) -> Any:
        if not isinstance(self.probes[0], Tensor):
            function = AUGMENTED_OPERATORS[function]
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The base class finds no proxy inside a _Shape.
        return super().__torch_function__(function, types, map_aggregate(args, _keep), map_aggregate(kwargs, _keep))


for _function in AUGMENTED_OPERATORS:
    setattr(ProbeProxy, f"__{_function.__name__}__", partialmethod(ProbeProxy._apply_augmented_operator, _function))


class _Shape(tuple[Any, ...]):
    """A `torch.Size` that holds a proxy."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _build_shape(list(item)) if isinstance(index, slice) else item

    def numel(self) -> Any:
        return math.prod(self)


class ProbeTracer(fx.Tracer):
    """Sets `meta["shape"]` on each node whose result is a float32 batch that depends on the input.

    Only those become values of the graph. Sizes, tuples and constants are copied into the subgraphs that use them.
    """

    def __init__(self, batch: Tensor, run_model: Callable[[nn.Module, fx.Proxy], Any]) -> None:
        """`batch` has PROBE_BATCH_SIZE images. `run_model` calls the root module, and returns the graph's output."""
        super().__init__()
        self._run_model = run_model
        self.mutations = MutationLog()
        self._batch = batch
        self._is_evaluating = False

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, Sparse | GatedConv2d) or super().is_leaf_module(module, name)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        with self._suspend_tracing():
            batches = [self._batch[:size].clone() for size in _BATCH_SIZES]
        images = self._wrap_results(self.create_node("placeholder", "x", (), {}), batches, is_dynamic=False)
        return self._run_model, [self.root, images]

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if self._is_evaluating:
            return forward(*args, **kwargs)
        result = super().call_module(module, forward, args, kwargs)
        # A leaf's hooks see only probes, and a gate that reads a batch norm's input captures it with one.
        for hook in module._forward_pre_hooks.values():
            if isinstance(getattr(hook, "__self__", None), Family):
                hook(module, args)
        return result

    def getattr(self, name: str, value: Any, proxy_cache: Any) -> Any:
        return value if self._is_evaluating else super().getattr(name, value, proxy_cache)

    def to_bool(self, proxy: fx.Proxy) -> bool:
        raise UnsupportedModelError("its control flow depends on a tensor's values or on the batch size")

    def iter(self, proxy: Any) -> Iterator[Any]:
        return (proxy[index] for index in range(len(proxy)))

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["depends_on_input"] = node.op == "placeholder" or any(
            source.meta["depends_on_input"] for source in node.all_input_nodes
        )
        return node

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, ProbeProxy) and isinstance(value.probes[0], Tensor):
            return self.mutations.find_current_node(value.probes[0], value.node, value.mutation_count)
        if isinstance(value, torch.device) and value.type != "cpu":  # the graph is moved to the CPU for its export
            return self.create_node("call_function", getattr, (next(iter(self.graph.nodes)), "device"), {})
        if isinstance(value, _Shape | torch.Size):
            value = tuple(value)
        return super().create_arg(value.item() if isinstance(value, np.generic) else value)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *options: Any, **named_options: Any) -> Any:
        """Record and run one op. Return a constant, a proxy, or a sequence of proxies."""
        if target in _COMPARISONS and all(map(_is_batch_multiple, args)):
            return target(*_select_probes(args, 0))
        node = super().create_proxy(kind, target, args, kwargs, *options, **named_options).node
        results = self._evaluate_op(node, args, kwargs)
        name = _get_op_name(node)
        if name in _METADATA_QUERIES and not isinstance(results[0], Tensor):
            return results[0]
        if name in _CONVERSIONS and isinstance(args[0], ProbeProxy) and results[0] is args[0].probes[0]:
            return args[0]
        is_dynamic = _has_value_dependent_size(node, args, kwargs, results[0])
        if name in _SIZE_QUERIES and not is_dynamic:
            return self._wrap_size(node, results)
        if name in _SPLITS and _splits_batch_axis(name, args, kwargs):
            return ProbeProxy(node, self, results, is_dynamic)
        return self._wrap_results(node, results, is_dynamic)

    def _evaluate_op(self, node: fx.Node, args: Any, kwargs: Any) -> list[Any]:
        """Return the op's result on each probe batch, and record it if it changes a tensor in place."""
        inputs = [_select_probes((args, kwargs), index) for index in range(len(_BATCH_SIZES))]
        tensors = [value for value in _flatten(inputs[0]) if isinstance(value, Tensor) and not value.is_inference()]
        versions = [tensor._version for tensor in tensors]
        with self._suspend_tracing():
            function = self._get_function(node)
            results = [function(*inputs[0][0], **inputs[0][1])]
            # Only shapes are read from the second probe, so the layers that take most of the time need not run on it.
            reads_batches = all("shape" in source.meta for source in node.all_input_nodes)
            if isinstance(function, nn.Conv2d | nn.Linear) and node.op == "call_module" and reads_batches:
                results.append(results[0][: _BATCH_SIZES[1]].clone())
            else:
                results.append(function(*inputs[1][0], **inputs[1][1]))
        if versions != [tensor._version for tensor in tensors]:
            self._record_mutation(node, results[0], _list_proxies((args, kwargs)))
            # An in-place op keeps its tensor's dtype, and the other form would promote it.
            if all(torch.result_type(results[0], tensor) == results[0].dtype for tensor in tensors):
                convert_to_out_of_place(node)
        return results

    def _record_mutation(self, node: fx.Node, result: Any, sources: list[ProbeProxy]) -> None:
        changed = [source for source in sources if source.probes[0] is result]
        if not changed or changed[0].node.op == "get_attr":
            raise UnsupportedModelError(f"{node.name} changes a constant, or a tensor other than its result, in place")
        self.mutations.record_mutation(result, node)

    def _get_function(self, node: fx.Node) -> Callable[..., Any]:
        target: Any = node.target
        if node.op == "call_module":
            return self.root.get_submodule(target)
        if node.op == "get_attr":
            return partial(operator.attrgetter(target), self.root)
        if node.op == "call_method":
            return lambda owner, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
        return target

    def _wrap_size(self, node: fx.Node, sizes: list[int]) -> Any:
        if sizes[0] == sizes[1]:
            return sizes[0]
        proxy = ProbeProxy(node, self, sizes, is_dynamic=False)
        proxy.is_batch_multiple = sizes[0] * _BATCH_SIZES[1] == sizes[1] * _BATCH_SIZES[0]
        return proxy

    def _wrap_results(self, node: fx.Node, results: list[Any], is_dynamic: bool) -> Any:
        first, second = results
        if first is None:
            return None
        if isinstance(first, tuple | list) and len(first) == len(second) and not is_dynamic:
            items = [
                self._wrap_results(self.create_node("call_function", operator.getitem, (node, index), {}), pair, False)
                for index, pair in enumerate(map(list, zip(first, second, strict=True)))
            ]
            if isinstance(first, torch.Size):
                return _build_shape(items)
            return type(first)(*items) if hasattr(first, "_make") else type(first)(items)
        if node.meta["depends_on_input"] and isinstance(first, Tensor) and first.dtype == torch.float32:
            shape = tuple(first.shape[1:])
            if all(result.shape == (size, *shape) for result, size in zip(results, _BATCH_SIZES, strict=True)):
                node.meta["shape"] = shape
        return ProbeProxy(node, self, results, is_dynamic)

    @contextmanager
    def _suspend_tracing(self) -> Iterator[None]:
        """Let modules run on tensors. In inference mode these would not count their in-place changes."""
        self._is_evaluating = True
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            self._is_evaluating = False


def is_instance(value: Any, classes: Any) -> bool:
    """Return `isinstance(value, classes)`, where a proxy also counts as the value that it stands for."""
    if isinstance(value, _Shape):
        return issubclass(torch.Size, classes)
    return isinstance(value, classes) or (isinstance(value, ProbeProxy) and isinstance(value.probes[0], classes))


def _build_shape(sizes: list[Any]) -> tuple[Any, ...]:
    return torch.Size(sizes) if all(isinstance(size, int) for size in sizes) else _Shape(sizes)


def _keep(value: Any) -> Any:
    return value


def _flatten(arguments: Any) -> list[Any]:
    values: list[Any] = []
    map_aggregate(arguments, values.append)
    return values


def _list_proxies(arguments: Any) -> list[ProbeProxy]:
    return [value for value in _flatten(arguments) if isinstance(value, ProbeProxy)]


def _select_probes(arguments: Any, index: int) -> Any:
    return map_aggregate(arguments, lambda value: value.probes[index] if isinstance(value, ProbeProxy) else value)


def _get_op_name(node: fx.Node) -> str:
    """Return the name of the function or method that `node` calls, or an empty string."""
    if node.op == "call_function":
        return getattr(node.target, "__name__", "")
    return str(node.target) if node.op == "call_method" else ""


def _is_batch_multiple(value: Any) -> bool:
    return value.is_batch_multiple if isinstance(value, ProbeProxy) else isinstance(value, int) and value == 0


def _splits_batch_axis(name: str, args: Any, kwargs: Any) -> bool:
    """Return whether the length of the axis that a split divides, and so its part count, depends on the batch size."""
    if not args or not isinstance(args[0], ProbeProxy):
        return True
    position = 1 if name == "unbind" else 2
    axis = kwargs.get("dim", args[position] if len(args) > position else 0)
    return not isinstance(args[0].size(axis), int)


def _has_value_dependent_size(node: fx.Node, args: Any, kwargs: Any, result: Any) -> bool:
    """Return whether the images' values can affect the shape of `result`, or give a number that can be a size."""
    if any(source.is_dynamic for source in _list_proxies((args, kwargs))):
        return True
    name = _get_op_name(node)
    if name in ("getitem", "__getitem__", "repeat_interleave"):
        return _reads_image_values((args[1:], kwargs))  # as a mask, bounds or counts
    if name in _SIZE_QUERIES or not _reads_image_values((args, kwargs)):
        return False
    if name in _VALUE_DEPENDENT_SHAPES or (name == "where" and len(args) == 1):
        return True
    if isinstance(result, Tensor):
        return result.ndim == 0 and not result.is_floating_point()
    return not any(isinstance(item, Tensor) for item in _flatten(result))


def _reads_image_values(arguments: Any) -> bool:
    proxies = _list_proxies(arguments)
    return any(isinstance(proxy.probes[0], Tensor) and proxy.node.meta["depends_on_input"] for proxy in proxies)
