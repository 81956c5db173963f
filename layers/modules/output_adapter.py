"""Selects and repairs a model's outputs, without changing its class or the names of its modules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layers.errors import InputError
from layers.ir.output_structure import OutputStructure, flatten_outputs, list_output_paths, nest_outputs
from layers.modules.outputs import get_main_output, list_outputs
from layers.modules.state import create_probe, eval_mode, forward_hooks, is_close, seed_temporarily

MAIN_OUTPUT_ATTRIBUTE = "_convsearch_main_output"
"""An attribute of a model: the path of its main output, as in `list_output_paths`. Without it, that is inferred."""


@dataclass(frozen=True)
class OutputAdapter:
    """Wraps a model's forward function. It selects one tensor of the output, or keeps the structure."""

    output_index: int | None  # in `list_outputs`
    keeps_batch_axis: bool
    omitted_leaves: frozenset[int] = frozenset()  # in `flatten_outputs`; they become None

    def __call__(self, forward: Callable[[Tensor], Any], images: Tensor) -> Any:
        with _KeepBatchAxis() if self.keeps_batch_axis else nullcontext():
            output = forward(images)
        if self.output_index is None:
            leaves, structure = flatten_outputs(output)
            kept = [None if index in self.omitted_leaves else leaf for index, leaf in enumerate(leaves)]
            return nest_outputs(kept, structure)
        outputs = list_outputs(output)
        return outputs[self.output_index] if self.output_index < len(outputs) else get_main_output(output)

    def install(self, model: nn.Module) -> None:
        model.forward = partial(self, model.forward)


@dataclass(frozen=True)
class OutputLayout:
    """How a normalized model returns its outputs in eval mode."""

    structure: OutputStructure = 0
    main_index: int = 0  # in `flatten_outputs`

    def list_leaves(self, outputs: Any) -> list[Any]:
        """Return the outputs of a module or an engine, in order. Those that only training adds to one are left out."""
        if self.structure == 0 and (tensors := list_outputs(outputs)):
            return tensors[:1]
        return flatten_outputs(outputs)[0]

    def get_main(self, outputs: Any) -> Any:
        return self.list_leaves(outputs)[self.main_index]


def find_output_layout(model: nn.Module, shape: tuple[int, ...]) -> OutputLayout:
    """Return the layout that the model has once it is normalized."""
    with eval_mode(model), seed_temporarily(model):
        output = model(create_probe(model, shape))
        if isinstance(output, Tensor):
            return OutputLayout()
        main_output = list_outputs(output)[_find_main_index(model, shape)]
        adapter = OutputAdapter(None, False, _find_unusable_leaves(model, shape))
    leaves, structure = flatten_outputs(adapter(lambda _: output, main_output))
    return OutputLayout(structure, next((index for index, leaf in enumerate(leaves) if leaf is main_output), 0))


def find_repairing_adapter(model: nn.Module, shape: tuple[int, ...]) -> OutputAdapter | None:
    """Return the adapter with which each output is a float tensor with a batch axis, or None if they all are."""
    if _get_adapter(model) or not (selector := _find_selecting_adapter(model, shape)):
        return None
    with eval_mode(model), seed_temporarily(model):
        if isinstance(model(create_probe(model, shape)), Tensor):
            return selector
        omitted_leaves = _find_unusable_leaves(model, shape)
    if omitted_leaves or selector.keeps_batch_axis:
        return OutputAdapter(None, selector.keeps_batch_axis, omitted_leaves)
    return None


def _find_unusable_leaves(model: nn.Module, shape: tuple[int, ...]) -> frozenset[int]:
    images = create_probe(model, shape, count=5)  # a length that an axis seldom has by chance
    return frozenset(
        index
        for index, leaf in enumerate(flatten_outputs(model(images))[0])
        if not isinstance(leaf, Tensor) or not leaf.is_floating_point() or leaf.shape[:1] != images.shape[:1]
    )


def _find_selecting_adapter(model: nn.Module, shape: tuple[int, ...]) -> OutputAdapter | None:
    """Return the adapter that gives the main output with a batch axis at any batch size, or None if the model does."""
    if _has_selecting_adapter(model):
        return None
    images = create_probe(model, shape)
    with eval_mode(model), seed_temporarily(model):
        output = model(images.clone())
        output_index = 0 if isinstance(output, Tensor) else _find_main_index(model, shape)
        plain = OutputAdapter(output_index, keeps_batch_axis=False)
        axis_keeping = OutputAdapter(output_index, keeps_batch_axis=True)
        expected = list_outputs(output)[output_index]
        if expected.ndim:
            agreement = _compare_single_image(plain, model, images, expected)
            if not all(agreement) and _compare_single_image(axis_keeping, model, images, expected) > agreement:
                return axis_keeping
    return None if isinstance(output, Tensor) else plain


@contextmanager
def adapt_output(model: nn.Module, shape: tuple[int, ...]) -> Iterator[None]:
    """Make the model return only its main output, for the duration of the context."""
    adapter = _find_selecting_adapter(model, shape)
    if adapter is None:
        yield
        return
    instance_forward = vars(model).get("forward")
    adapter.install(model)
    try:
        yield
    finally:
        del model.forward
        if instance_forward:
            model.forward = instance_forward


def find_side_layers(model: nn.Module, shape: tuple[int, ...]) -> set[nn.Module]:
    """Return the convolutions and linear layers that, in eval mode, contribute only to outputs other than the main."""
    with eval_mode(model), seed_temporarily(model):
        if len(list_outputs(_get_inner_forward(model)(create_probe(model, shape)))) < 2:
            return set()
        outputs = _trace_outputs(model, shape)
        main_index = _find_main_index(model, shape)
    all_layers = {layer for output in outputs for layer in output.layers}
    return all_layers - outputs[main_index].layers


@dataclass(frozen=True)
class _TracedOutput:
    size: int
    layers: set[nn.Module]  # the convolutions and linear layers that it depends on


def _get_adapter(model: nn.Module) -> OutputAdapter | None:
    function = getattr(model.forward, "func", None)
    return function if isinstance(function, OutputAdapter) else None


def _has_selecting_adapter(model: nn.Module) -> bool:
    adapter = _get_adapter(model)
    return adapter is not None and adapter.output_index is not None


def _get_inner_forward(model: Any) -> Any:
    return model.forward.args[0] if _has_selecting_adapter(model) else model.forward


def _compare_single_image(
    adapter: OutputAdapter, model: nn.Module, images: Tensor, outputs: Tensor
) -> tuple[bool, bool]:
    """Return whether the first image alone gives the shape, and whether it gives the values, of `outputs[:1]`."""
    try:
        output = adapter(model, images[:1].clone())
    except (RuntimeError, IndexError, ValueError, AssertionError):  # what an op raises for a missing axis
        return False, False
    return output.shape == outputs[:1].shape, is_close(output, outputs[:1])


def _trace_outputs(model: nn.Module, shape: tuple[int, ...]) -> list[_TracedOutput]:
    """Return each output's size and the layers that it depends on, according to the autograd graph."""
    producers: dict[Any, nn.Module] = {}

    def record_producer(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        producers[get_main_output(output).grad_fn] = layer

    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    with torch.enable_grad(), forward_hooks(layers, record_producer):
        output = _get_inner_forward(model)(create_probe(model, shape).requires_grad_().clone())
    get_main_output(output)  # raises if there is none
    traced = []
    for tensor in list_outputs(output):
        ancestors = _find_ancestors(tensor)
        traced.append(_TracedOutput(tensor.numel(), {producers[node] for node in ancestors if node in producers}))
    return traced


def _find_ancestors(tensor: Tensor) -> set[Any]:
    ancestors: set[Any] = set()
    pending = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in ancestors:
            ancestors.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return ancestors


def _find_main_index(model: nn.Module, shape: tuple[int, ...]) -> int:
    """Return an index in `list_outputs`: of the stated output, or of the first that no layers reduce further."""
    if (path := getattr(model, MAIN_OUTPUT_ATTRIBUTE, None)) is not None:
        output = _get_inner_forward(model)(create_probe(model, shape))
        leaves, structure = flatten_outputs(output)
        pairs = zip(list_output_paths(structure), leaves, strict=True)
        tensors = {name: leaf for name, leaf in pairs if isinstance(leaf, Tensor)}
        if path not in tensors:
            raise InputError(f"must be one of the outputs {', '.join(tensors)}, got {path}.", key="model.output")
        return next(index for index, tensor in enumerate(list_outputs(output)) if tensor is tensors[path])
    outputs = _trace_outputs(model, shape)

    def is_features(output: _TracedOutput) -> bool:
        return any(output.layers < other.layers and other.size < output.size for other in outputs)

    return next(index for index, output in enumerate(outputs) if not is_features(output))


class _KeepBatchAxis(TorchFunctionMode):
    """Makes `squeeze` leave axis 0, as it does in any batch of several images."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (torch.squeeze, Tensor.squeeze) or not args or not isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        tensor = args[0]
        # `squeeze` takes its axes as separate arguments, as one sequence, or as `dim`.
        axes = args[1:] or kwargs.get("dim", range(tensor.ndim))
        if isinstance(axes, int):
            axes = (axes,)
        elif axes and not isinstance(axes[0], int):
            axes = axes[0]
        non_batch_axes = {axis % tensor.ndim for axis in axes} - {0}
        for axis in sorted(non_batch_axes, reverse=True):
            if tensor.shape[axis] == 1:
                tensor = tensor.squeeze(axis)
        return tensor
