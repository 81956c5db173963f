"""Traces a module with torch.fx, and rewrites the trace into the form that fusion expects."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from layers.convolutions import get_padding, set_padding
from layers.ir.output_structure import flatten_outputs
from layers.lowering.arguments import get_called_module
from layers.lowering.classification import TORCH_OPS, OpKind, has_native_padding
from layers.lowering.errors import translate_model_errors
from layers.lowering.probe_tracer import PROBE_BATCH_SIZE, ProbeTracer, is_instance
from layers.modules.state import eval_mode


def create_probe_batch(images: Tensor) -> Tensor:
    """Return a copy of the first PROBE_BATCH_SIZE images, with repeats if there are fewer."""
    return images[torch.arange(PROBE_BATCH_SIZE) % len(images)]


def trace_model(model: nn.Module, images: Tensor) -> fx.GraphModule:
    """Return the traced module, which shares the model's parameters. Each node that gives a batch has `meta["shape"]`.

    The graph holds for any batch size, and only for inputs of the size of `images`. Raise UnsupportedModelError if the
    model has no such graph.
    """
    tracer = ProbeTracer(create_probe_batch(images), _run_model)
    root = nn.Sequential(model) if tracer.is_leaf_module(model, "") else model
    with eval_mode(model):
        with translate_model_errors(), _restore_attributes(root), trace_lengths(root), _accept_proxies(root):
            traced = fx.GraphModule(root, tracer.trace(root))
        _simplify_graph(traced.graph, root)
        _separate_padding(traced)
        _replace_squeezes(traced.graph)
        traced.recompile()
    return traced


def _run_model(model: nn.Module, images: fx.Proxy) -> tuple[Tensor, ...]:
    """Call the model as the search does: on images alone, so that its other arguments keep their defaults."""
    return tuple(flatten_outputs(model(images))[0])


@contextmanager
def _restore_attributes(model: nn.Module) -> Iterator[None]:
    """Undo assignments to the modules' attributes: fx stores constants there, and a model may store proxies."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, original in saved:
            attributes.clear()
            attributes.update(original)


@contextmanager
def _shadow_builtin(model: nn.Module, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Shadow a built-in function in the model's source files, as `torch.fx.wrap` does."""
    namespaces = [getattr(type(module).forward, "__globals__", {}) for module in model.modules()]
    patched = []
    for namespace in namespaces:
        if name not in namespace and not namespace.get("__name__", "").startswith("torch."):
            namespace[name] = replacement
            patched.append(namespace)
    try:
        yield
    finally:
        for namespace in patched:
            del namespace[name]


def trace_lengths(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which the model's `len(x)` fixes no batch size."""
    return _shadow_builtin(model, "len", _get_length)


def _get_length(value: Any) -> Any:
    """Return `len(value)` in a form that tracers record."""
    return value.size(0) if is_instance(value, Tensor) else len(value)


@contextmanager
def _accept_proxies(model: nn.Module) -> Iterator[None]:
    """Replace the functions that would mistake or reject a proxy: type checks, and factories that take sizes."""
    replacements: dict[str, Any] = {"is_tensor": partial(is_instance, classes=Tensor)}
    replacements |= {name: partial(_call_factory, getattr(torch, name)) for name in ("zeros", "ones", "empty")}
    originals = {name: getattr(torch, name) for name in replacements}
    vars(torch).update(replacements)
    try:
        with _shadow_builtin(model, "isinstance", is_instance):
            yield
    finally:
        vars(torch).update(originals)


def _call_factory(factory: Callable[..., Tensor], *sizes: Any, **options: Any) -> Tensor:
    """Pass separate sizes as one tuple, since torch's argument parser rejects a proxy as the first of several."""
    return factory(sizes, **options) if len(sizes) > 1 else factory(*sizes, **options)


def _simplify_graph(graph: fx.Graph, root: nn.Module) -> None:
    """Remove unused nodes and stochastic depth, and link each `F.batch_norm` call to its module.

    timm's and torchvision's blocks have these ops between a convolution and its residual sum, which prevents fusion.
    """
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)
        elif getattr(node.target, "__module__", "") == "torchvision.ops.stochastic_depth":
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif node.target is F.batch_norm and getattr(node.args[1], "op", "") == "get_attr":
            owner = root.get_submodule(node.args[1].target.rpartition(".")[0])
            if isinstance(owner, nn.BatchNorm2d):
                node.meta["module"] = owner


def _separate_padding(traced: fx.GraphModule) -> None:
    """Move each padding that the kernels lack into a separate op, so that the convolution still gets a kernel."""
    # Looked up in advance, since a module that is called twice is replaced at its first call.
    modules = {node: get_called_module(node) for node in traced.graph.nodes if node.op == "call_module" and node.args}
    pad_nodes: dict[tuple[Any, ...], fx.Node] = {}
    for node, module in modules.items():
        if type(module) not in TORCH_OPS[OpKind.CONV] or has_native_padding(module):
            continue
        arguments = (node.args[0], *get_padding(module))
        if arguments not in pad_nodes:
            pad_nodes[arguments] = _insert_padding(node, *get_padding(module))
        node.update_arg(0, pad_nodes[arguments])
        unpadded = copy.copy(module)  # shares the parameters
        set_padding(unpadded, (0, 0, 0, 0))
        _replace_traced_module(traced, str(node.target), unpadded)


def _insert_padding(conv_node: fx.Node, sizes: tuple[int, ...], mode: str) -> fx.Node:
    """Return a new node that pads the input of `conv_node`."""
    source: Any = conv_node.args[0]
    with conv_node.graph.inserting_before(conv_node):
        node = conv_node.graph.call_function(F.pad, (source, sizes, mode))
    node.meta["depends_on_input"] = source.meta["depends_on_input"]
    if "shape" in source.meta:
        *leading_sizes, height, width = source.meta["shape"]
        left, right, top, bottom = sizes
        node.meta["shape"] = (*leading_sizes, height + top + bottom, width + left + right)
    return node


def _replace_traced_module(parent: nn.Module, path: str, module: nn.Module) -> None:
    """Replace the submodule at `path`. The containers on the path are copied, since the model may share them."""
    name, _, subpath = path.partition(".")
    if subpath:
        container = copy.copy(parent.get_submodule(name))
        container._modules = dict(container._modules)
        _replace_traced_module(container, subpath, module)
        module = container
    parent._modules[name] = module


def _replace_squeezes(graph: fx.Graph) -> None:
    """Replace each squeeze of a batch by a reshape, which keeps the batch axis of a single image."""
    for node in graph.nodes:
        is_squeeze = node.target is torch.squeeze or (node.op == "call_method" and node.target == "squeeze")
        if is_squeeze and "shape" in node.meta:
            node.op = "call_method"
            node.target = "reshape"
            node.args = (node.all_input_nodes[0], -1, *node.meta["shape"])
            node.kwargs = {}
