"""A network's head: the layer that computes its outputs."""

from typing import Any

import torch
from torch import nn

from layers.convolutions import GatedConv2d, Sparse, build_like
from layers.family import Family
from layers.modules.output_adapter import adapt_output, find_side_layers
from layers.modules.outputs import get_main_output
from layers.modules.state import copy_model, create_probe, eval_mode, forward_hooks
from spaces.analysis.layer_info import get_channel_axis


def find_head(model: nn.Module, shape: tuple[int, ...]) -> str | None:
    """Return the name of the last linear layer or convolution before the main output, if their channels match."""
    names = {module: name for name, module in model.named_modules() if _can_be_head(module)}
    output_count = count_outputs(model, shape)
    side_layers = find_side_layers(model, shape)
    calls: list[tuple[str, int]] = []

    def record_call(module: Any, _: Any, output: Any) -> None:
        if module not in side_layers:
            calls.append((names[module], get_main_output(output).shape[get_channel_axis(module)]))

    with eval_mode(model), forward_hooks(names, record_call):
        model(create_probe(model, shape))
    if not calls:
        return None
    name, channel_count = calls[-1]
    return name if channel_count == output_count else None


def _can_be_head(module: nn.Module) -> bool:
    if isinstance(module, Family):
        return module.CAN_BE_HEAD
    return isinstance(module, nn.Linear | nn.Conv2d) and not isinstance(module, Sparse | GatedConv2d)


def count_outputs(model: nn.Module, shape: tuple[int, ...]) -> int:
    """Return the channel count of the main output, which is 1 if the model returns a scalar for each image."""
    with adapt_output(model, shape), eval_mode(model):
        output = model(create_probe(model, shape))
    return int(output.shape[1]) if output.ndim > 1 else 1


def resize_head(model: nn.Module, name: str, output_count: int, reinitialize: bool = False) -> bool:
    """Put in an untrained head if its size differs or `reinitialize` is set, and return whether it did."""
    old_head: Any = model.get_submodule(name)
    if len(old_head.weight) == output_count and not reinitialize:
        return False
    for head_name in (name, *_list_parallel_heads(model, name)):
        _replace_head(model, head_name, output_count)
    return True


def _list_parallel_heads(model: nn.Module, name: str) -> list[str]:
    """Return the other classifiers whose scores are added to the head's, as LR-ASPP's `low_classifier` is."""
    if not name.endswith("_classifier"):
        return []
    prefix = name[: name.rfind(".") + 1]
    output_count = getattr(model.get_submodule(name), "out_channels", None)
    return [
        prefix + key
        for key, module in model.get_submodule(prefix[:-1]).named_children()
        if key.endswith("_classifier") and prefix + key != name and getattr(module, "out_channels", 0) == output_count
    ]


def _replace_head(model: nn.Module, name: str, output_count: int) -> None:
    old_head: Any = model.get_submodule(name)
    has_bias = old_head.bias is not None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if isinstance(old_head, nn.Conv2d):
            head: Any = build_like(old_head, nn.Conv2d, old_head.in_channels, output_count, bias=has_bias)
        else:
            head = nn.Linear(old_head.weight.shape[1], output_count, has_bias)
    if _can_keep_class(old_head, output_count):
        plain_head = head
        head = copy_model(old_head)
        head.weight = plain_head.weight
        head.bias = plain_head.bias
        setattr(head, "out_channels" if isinstance(head, nn.Conv2d) else "out_features", output_count)
    model.set_submodule(name, head.to(old_head.weight.device).train(old_head.training))


def _can_keep_class(head: Any, output_count: int) -> bool:
    """Return whether the head is a subclass, such as a cosine classifier, that works with a new weight and bias."""
    if type(head) in (nn.Linear, nn.Conv2d) or "weight" not in head._parameters or getattr(head, "groups", 1) > 1:
        return False
    other_tensors = [tensor for key, tensor in head.state_dict().items() if key not in ("weight", "bias")]
    return len(head.weight) == output_count or all(tensor.numel() == 1 for tensor in other_tensors)
