"""Rewrites a user's module, once, into the plain layers that the families and the engine take."""

import logging
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from layers.convolutions import GatedConv2d, Sparse
from layers.modules.output_adapter import find_repairing_adapter
from layers.modules.outputs import list_outputs
from layers.modules.plain_layers import find_plain_layer, is_batch_norm
from layers.modules.state import copy_model, create_probe, eval_mode, forward_hooks, is_close, seed_temporarily

logger = logging.getLogger(__name__)

_PLAIN_TYPES = (nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d)
_EXAMINED_FLAG = "_convsearch_examined"  # set on each custom layer that is kept, so that it is examined only once
_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, prune.BasePruningMethod)


def normalize_model(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    """Return a module that gives the outputs of `model` in eval mode. Those that are no float batch become None.

    Computed weights are folded, lazy layers are initialised, and subclasses that compute a plain layer are replaced
    by one. Module names stay the same. `model` is left unchanged, and is itself returned if there is nothing to do.
    """
    normalized = model
    if any(map(_needs_rewriting, model.modules())):
        normalized = _rewrite_layers(copy_model(model), tuple(shape))
    if adapter := find_repairing_adapter(normalized, tuple(shape)):
        normalized = copy_model(normalized)
        adapter.install(normalized)
    return normalized


def _needs_rewriting(module: nn.Module) -> bool:
    dtypes = {parameter.dtype for parameter in module.parameters(recurse=False) if parameter.is_floating_point()}
    return bool(
        _is_custom_layer(module)
        or _is_wrapper(module)
        or isinstance(module, nn.modules.lazy.LazyModuleMixin)
        or parametrize.is_parametrized(module)
        or _list_weight_hooks(module)
        or dtypes - {torch.float32}
    )


def _is_custom_layer(module: nn.Module) -> bool:
    if isinstance(module, Sparse | GatedConv2d) or _EXAMINED_FLAG in vars(module):
        return False
    if type(module) in _PLAIN_TYPES:
        return "weight" not in module._parameters or "forward" in vars(module)
    return isinstance(module, nn.Conv2d | nn.Linear) or is_batch_norm(module)


def _is_wrapper(module: nn.Module) -> bool:
    """Return whether `module` is a DataParallel or the result of `torch.compile`."""
    return isinstance(module, nn.DataParallel) or type(module).__name__ == "OptimizedModule"


def _list_weight_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _WEIGHT_HOOKS)]


def _rewrite_layers(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    container = nn.Sequential(model.float())  # so that the root can be replaced like any other module
    for wrapper in [module for module in container.modules() if _is_wrapper(module)]:
        _replace_modules(container, {wrapper: nn.Sequential(OrderedDict(wrapper.named_children()))})
    with eval_mode(container):
        for module in list(container.modules()):
            _fold_weights(module)
    custom_layers = [module for module in container.modules() if _is_custom_layer(module)]
    input_shapes: dict[nn.Module, list[tuple[int, ...]]] = defaultdict(list)

    def record_input_shape(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            input_shapes[layer].append(tuple(inputs[0].shape))

    with forward_hooks(custom_layers, record_input_shape):
        expected = _run_probe(container, shape)
    with eval_mode(container), seed_temporarily(container):
        candidates = {layer: find_plain_layer(layer, shapes) for layer, shapes in input_shapes.items()}
    replacements = {layer: plain for layer, plain in candidates.items() if plain is not None}
    for layer, plain in replacements.items():
        plain.train(layer.training)
    # A parent may also read a layer's attributes. If replacing all layers fails, each is tried separately.
    if replacements and not _try_replacements(container, replacements, shape, expected):
        for layer, plain in replacements.items():
            _try_replacements(container, {layer: plain}, shape, expected)
    for layer in custom_layers:
        setattr(layer, _EXAMINED_FLAG, True)
    return container[0]


def _fold_weights(module: nn.Module) -> None:
    """Turn the tensors that parametrizations and torch's weight hooks compute into parameters."""
    hooks = _list_weight_hooks(module)
    if not hooks and not parametrize.is_parametrized(module):
        return
    for hook in reversed(hooks):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)
        else:
            prune.remove(module, hook._tensor_name)
    if parametrize.is_parametrized(module):
        # `remove_parametrizations` edits the generated class, which a deep copy shares with its original.
        tensors = {name: getattr(module, name) for name in module.get_submodule("parametrizations")._modules}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, tensor in tensors.items():
            setattr(module, name, nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format)))
    # These hooks expect the keys of the unfolded weight.
    module._load_state_dict_pre_hooks.clear()


def _run_probe(model: nn.Module, shape: tuple[int, ...]) -> list[Tensor]:
    with eval_mode(model), seed_temporarily(model):
        return list_outputs(model(create_probe(model, shape)))


def _try_replacements(
    container: nn.Module, replacements: dict[nn.Module, nn.Module], shape: tuple[int, ...], expected: list[Tensor]
) -> bool:
    """Replace the layers if the model's outputs stay the same, and return whether they were replaced."""
    _replace_modules(container, replacements)
    try:
        is_equal = all(map(is_close, _run_probe(container, shape), expected))
    except Exception as error:  # the user's forward function may raise anything on a layer that it does not expect
        logger.info("Restoring %d custom layers, since the model raised %r on plain ones", len(replacements), error)
        is_equal = False
    if not is_equal:
        _replace_modules(container, {plain: layer for layer, plain in replacements.items()})
    return is_equal


def _replace_modules(container: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    """Replace each key of `replacements` under all of its names."""
    for parent in list(container.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
