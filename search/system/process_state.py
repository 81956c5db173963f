"""Saves and restores process-wide state, for callers of the Python API and around the user's code."""

import importlib
import logging
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any

from search.system.cache import scope_leases


@dataclass(frozen=True)
class _TorchFlag:
    get_value: Callable[[], Any]
    set_value: Callable[[Any], Any]
    required_value: Any = None  # what ConvSearch assumes; None accepts any value

    def read(self) -> Any:
        """Return the value, or None where torch refuses because its two TF32 interfaces disagree."""
        try:
            return self.get_value()
        except RuntimeError:
            return None

    def write(self, value: Any) -> None:
        if value is not None and self.read() != value:
            self.set_value(value)


@cache
def _list_torch_flags() -> tuple[_TorchFlag, ...]:
    """Return torch's global flags, each before the flags that setting it also changes."""
    import torch

    def create_backend_flag(path: str, required_value: Any = None) -> _TorchFlag:
        owner_path, _, name = f"backends.{path}".rpartition(".")
        owner = attrgetter(owner_path)(torch)
        return _TorchFlag(partial(getattr, owner, name), partial(setattr, owner, name), required_value)

    def get_determinism() -> tuple[bool, bool]:
        return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()

    def set_determinism(value: tuple[bool, bool]) -> None:
        torch.use_deterministic_algorithms(value[0], warn_only=value[1])

    def set_device(device: torch.device) -> None:
        torch.set_default_device(None if device.type == "cpu" else device)

    return (
        _TorchFlag(torch.get_num_threads, torch.set_num_threads),
        _TorchFlag(torch.is_grad_enabled, torch.set_grad_enabled, True),
        _TorchFlag(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        _TorchFlag(torch.get_default_device, set_device, torch.device("cpu")),
        _TorchFlag(torch.is_anomaly_enabled, torch.set_anomaly_enabled, False),
        _TorchFlag(partial(torch.is_autocast_enabled, "cpu"), partial(torch.set_autocast_enabled, "cpu"), False),
        _TorchFlag(get_determinism, set_determinism),
        create_backend_flag("mkldnn.enabled", True),
        create_backend_flag("cudnn.enabled"),
        create_backend_flag("cudnn.benchmark"),
        create_backend_flag("cudnn.deterministic"),
        create_backend_flag("fp32_precision", "none"),
        create_backend_flag("cudnn.fp32_precision", "none"),
        _TorchFlag(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        create_backend_flag("cudnn.allow_tf32", True),
        create_backend_flag("cudnn.conv.fp32_precision"),
        create_backend_flag("cudnn.rnn.fp32_precision"),
        create_backend_flag("cuda.matmul.fp32_precision"),
        create_backend_flag("mkldnn.fp32_precision"),
        create_backend_flag("mkldnn.conv.fp32_precision", "none"),
        create_backend_flag("mkldnn.rnn.fp32_precision"),
        create_backend_flag("mkldnn.matmul.fp32_precision"),
    )


@contextmanager
def preserve_torch_flags() -> Iterator[None]:
    """Undo the block's changes to torch's thread count, gradient mode, default dtype and backend flags."""
    saved = [(flag, flag.read()) for flag in _list_torch_flags()]
    try:
        yield
    finally:
        for flag, value in saved:
            flag.write(value)


@contextmanager
def isolate_process_state(*modules: str) -> Iterator[None]:
    """Run the block with the torch flags that ConvSearch assumes, then restore the caller's state.

    Only imported libraries have state to save, so `modules` names those that the block would import and change.
    """
    with ExitStack() as stack:
        stack.enter_context(scope_leases())
        stack.callback(random.setstate, random.getstate())
        for name in modules:
            importlib.import_module(name)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            gpu_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
            stack.enter_context(torch.random.fork_rng(devices=range(gpu_count)))
            stack.enter_context(preserve_torch_flags())
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            for flag in _list_torch_flags():
                flag.write(flag.required_value)
        if "optuna" in sys.modules:
            logger = logging.getLogger("optuna")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
