"""Reduced precision for fitting and training, where results may be approximate. No reported figure comes from it."""

from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layers.convolutions import convolve
from layers.fitting.linalg import HAS_BFLOAT16, LARGE_MATRIX_SIZE
from layers.ir.output_structure import concatenate_outputs, map_leaves, subsample_map
from layers.modules.memory_format import find_input_format
from layers.modules.outputs import list_outputs
from layers.modules.state import create_probe, eval_mode, forward_hooks, get_device, seed_temporarily

_MAX_BATCH_ELEMENTS = 5_000_000
_MAX_FLOAT32_CPU_BATCH_ELEMENTS = 400_000  # the activations of larger batches leave the cache
_output_widths: WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], Set[int]]] = WeakKeyDictionary()


def unfold_windows(x: Tensor, kernel: Any, stride: Any, dilation: Any) -> Tensor:
    """Return a view [image, channel, y, x, kernel row, kernel column] of a padded batch."""
    for axis, (size, axis_stride, axis_dilation) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        x = x.unfold(axis, axis_dilation * (size - 1) + 1, axis_stride)
    return x[..., :: dilation[0], :: dilation[1]]


@contextmanager
def mixed_precision(device: torch.device, exact_widths: Set[int] = frozenset()) -> Iterator[None]:
    """Run a forward pass in bfloat16 where supported, but layers with `exact_widths` outputs in float32."""
    with torch.autocast(device.type, torch.bfloat16, enabled=_has_bfloat16(device)), _LayerDispatch(exact_widths):
        yield


def run_mixed_precision(model: nn.Module, images: Tensor) -> Any:
    """Return the model's outputs in float32. Hidden layers run in bfloat16 where the device is faster in it."""
    exact_widths = _find_output_widths(model, tuple(images.shape[1:]))
    with mixed_precision(images.device, exact_widths):
        return map_leaves(lambda output: output.float() if isinstance(output, Tensor) else None, model(images))


def run_inference(model: nn.Module, images: Tensor) -> Any:
    """Return the outputs in eval mode, on the device of `images`."""
    return _collect_outputs(model, images, lambda output: output.to(images.device))


def sample_outputs(model: nn.Module, images: Tensor) -> Any:
    """Return `subsample_map` of each output of `run_inference`, which never holds all images' large maps."""
    return _collect_outputs(model, images, lambda output: subsample_map(output).to(images.device).contiguous())


def _collect_outputs(model: nn.Module, images: Tensor, convert: Callable[[Tensor], Tensor]) -> Any:
    with eval_mode(model):
        return concatenate_outputs([map_leaves(convert, batch) for batch in _run_batches(model, images)], torch.cat)


def observe_layers(
    model: nn.Module, images: Tensor, modules: Iterable[nn.Module], hook: Callable[[Any, Any, Tensor], None]
) -> None:
    """Run the model as `run_inference` does, with `hook` as a forward hook of each module."""
    # These two run the model on their first call, which the hook must not see.
    find_input_format(model, tuple(images.shape[1:]))
    _find_output_widths(model, tuple(images.shape[1:]))
    with forward_hooks(modules, hook), eval_mode(model):
        for _ in _run_batches(model, images):
            pass


def _run_batches(model: nn.Module, images: Tensor) -> Iterator[Any]:
    layout = find_input_format(model, tuple(images.shape[1:]))
    device = get_device(model)
    batch_size = max(2, min(128, _MAX_BATCH_ELEMENTS // images[0].numel()))
    if device.type == "cpu" and not HAS_BFLOAT16:
        batch_size = min(batch_size, max(8, _MAX_FLOAT32_CPU_BATCH_ELEMENTS // images[0].numel()))
    for batch in images.split(batch_size):
        # A model that is not normalised may squeeze away the batch axis of a single image.
        padded = torch.cat([batch, batch]) if len(batch) == 1 else batch
        outputs = run_mixed_precision(model, padded.to(device, copy=True, memory_format=layout))
        yield map_leaves(itemgetter(slice(len(batch))), outputs)


def _has_bfloat16(device: torch.device) -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else HAS_BFLOAT16


def _find_output_widths(model: nn.Module, shape: tuple[int, ...]) -> Set[int]:
    """Return the channel counts of the model's outputs and of its last layer. bfloat16 has steps of 2 near 300."""
    if not _has_bfloat16(get_device(model)):
        return frozenset()
    widths = _output_widths.setdefault(model, {})
    key = (shape, *(len(parameter) for parameter in model.parameters() if parameter.ndim > 1))
    if key not in widths:
        called = []
        layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        with eval_mode(model), seed_temporarily(model), forward_hooks(layers, lambda layer, *_: called.append(layer)):
            outputs = list_outputs(model(create_probe(model, shape)))
        output_widths = [output.shape[1] if output.ndim > 1 else 1 for output in outputs]
        widths[key] = {*output_widths, *(len(layer.weight) for layer in called[-1:])}
    return widths[key]


class _LayerDispatch(TorchFunctionMode):
    """Chooses the precision and the implementation of each convolution and linear function."""

    def __init__(self, exact_widths: Set[int]) -> None:
        super().__init__()
        self._exact_widths = exact_widths

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (F.conv2d, F.linear, F.conv_transpose2d) or not args:
            return function(*args, **kwargs)
        x = args[0]
        weight = args[1] if len(args) > 1 else kwargs["weight"]
        width = weight.shape[1] if function is F.conv_transpose2d else len(weight)
        if function is F.conv2d:
            function = _convolve_tiny_map if _is_tiny_map(args) else convolve
        if width not in self._exact_widths:
            return function(*args, **kwargs)
        with torch.autocast(x.device.type, enabled=False):
            return function(x.float(), *args[1:], **kwargs)


def _is_tiny_map(args: tuple[Any, ...]) -> bool:
    """Return whether these arguments of `F.conv2d` are a large weight and a map of a few pixels.

    oneDNN reorders the weight on every call, which then takes most of the time.
    """
    if len(args) != 7 or not isinstance(args[3], tuple) or not isinstance(args[4], tuple) or args[6] != 1:
        return False
    x, weight, _, stride = args[:4]
    return bool(
        x.is_cpu and x.shape[-2] * x.shape[-1] <= 4 * stride[0] * stride[1] and weight.numel() > LARGE_MATRIX_SIZE
    )


def _convolve_tiny_map(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    rows, columns = padding
    patches = unfold_windows(F.pad(x, (columns, columns, rows, rows)), weight.shape[2:], stride, dilation)
    filters = weight.permute(0, 2, 3, 1).flatten(1)
    result = F.linear(patches.permute(0, 2, 3, 4, 5, 1).flatten(3), filters, bias).permute(0, 3, 1, 2)
    return result.contiguous() if x.is_contiguous() else result
