"""Copies and probes a torch module, and changes its mode, hooks and random state temporarily."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_TOLERANCE = 1e-3  # relative to the largest value


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Set eval mode and disable gradients, and restore each submodule's previous mode afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def get_device(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


@contextmanager
def forward_hooks(modules: Iterable[nn.Module], hook: Callable[[Any, Any, Tensor], None]) -> Iterator[None]:
    """Register `hook` as a forward hook of each module, for the duration of the context."""
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))
        yield


def copy_model(model: ModuleT) -> ModuleT:
    """Return a deep copy, even of a model that holds lazy buffers, computed weights or cached activations."""
    lazy_buffers = {
        id(buffer): nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)  # type: ignore[call-arg]
        for buffer in model.buffers()
        if nn.parameter.is_lazy(buffer)
    }
    try:
        return copy.deepcopy(model, dict(lazy_buffers))
    except RuntimeError:  # a non-leaf tensor. _DetachOnCopy is slower, so it is used only then
        with _DetachOnCopy():
            return copy.deepcopy(model, lazy_buffers)


def create_probe(model: nn.Module, shape: tuple[int, ...], count: int = 2) -> Tensor:
    """Return a fixed random batch on the model's device. With two inputs, `squeeze()` keeps the batch axis."""
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(0)).to(get_device(model))


@contextmanager
def seed_temporarily(model: nn.Module) -> Iterator[None]:
    """Seed the random generators that the model draws from, and restore them afterwards."""
    device = get_device(model)
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(0)
        for cuda_device in devices:
            torch.cuda.default_generators[cuda_device.index].manual_seed(0)
        yield


def is_close(actual: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    """Return whether the shapes are equal, and the values differ by at most `tolerance` times the largest one."""
    if actual.shape != expected.shape:
        return False
    largest = float(expected.float().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return torch.allclose(actual.float(), expected.float(), rtol=0, atol=tolerance * largest, equal_nan=True)


class _DetachOnCopy(TorchFunctionMode):
    """Makes `deepcopy` detach the non-leaf tensors that it would reject."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
