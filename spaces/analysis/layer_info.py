"""The convolutions and linear layers of a network, in the order that they run, and the batch norms around each."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layers.convolutions import as_conv
from layers.errors import InputError
from layers.families import FAMILIES
from layers.family import LINEAR_REASON, Family
from layers.modules.state import eval_mode, forward_hooks

_RECENT_NORM_COUNT = 3


@dataclass(frozen=True)
class LayerInfo:
    name: str
    layer: nn.Conv2d | nn.Linear
    size: tuple[int, ...]  # of its output map; empty for a linear layer on vectors
    block: str  # the innermost enclosing module that is not a plain container
    norm: nn.BatchNorm2d | None  # the batch norm of its output
    norm_before: str | None  # the batch norm whose ReLU is its input
    unsupported_reason: str | None  # why no family can replace it

    @property
    def conv(self) -> nn.Conv2d:
        return as_conv(self.layer)

    def get_unsupported_reason(self, families: Iterable[str] = ()) -> str | None:
        """Return why it must stay dense in a rule with these families, or with none, why it is no plain convolution.

        A linear layer over a map's channels counts as a plain convolution.
        """
        reasons = [FAMILIES[name].get_unsupported_reason(self.layer) for name in families if name in FAMILIES]
        if not reasons and not (self.size and type(self.layer) is nn.Linear):
            reasons = [Family.get_unsupported_reason(self.layer)]
        for reason in reasons:
            if reason == LINEAR_REASON:
                supported = [name for name, other in FAMILIES.items() if not other.get_unsupported_reason(self.layer)]
                return f"{reason}, which only {' or '.join(supported)} takes"
            if reason:
                return reason
        return self.unsupported_reason

    def check_norm_input(self, family: type[Family], options: Any) -> None:
        """Raise InputError if the options need the input of a preceding batch norm, and there is none."""
        if family.reads_before_norm(options) and not self.norm_before:
            key = family.NORM_INPUT_OPTION
            subject = options.get_value(key) if key else "it"
            raise InputError(f"{subject} needs a layer whose input is the ReLU of a batch norm.", key=key)


@dataclass(frozen=True)
class _LayerCall:
    layer: nn.Conv2d | nn.Linear
    output: Tensor
    norm_before: str | None


class _CallRecorder:
    """A forward hook that records each layer's call, and the batch norms before and after it."""

    def __init__(self, names: dict[nn.Module, str]) -> None:
        self.calls: list[_LayerCall] = []
        self.norms_by_input_id: dict[int, nn.BatchNorm2d] = {}
        self._names = names
        self._recent_activations: deque[tuple[str, Tensor]] = deque(maxlen=_RECENT_NORM_COUNT)

    def __call__(self, module: Any, inputs: Any, output: Tensor) -> None:
        if not isinstance(output, Tensor):  # a subclass that computes something else
            return
        if isinstance(module, nn.BatchNorm2d):
            self._recent_activations.appendleft((self._names[module], output.relu()))
            maps = (call.output for call in reversed(self.calls) if isinstance(call.layer, nn.Conv2d))
            if module.running_var is not None and any(inputs[0] is conv_output for conv_output in maps):
                self.norms_by_input_id[id(inputs[0])] = module
        elif isinstance(module, nn.Conv2d) or output.ndim in (2, 4):
            self.calls.append(_LayerCall(module, output, self._find_norm_before(inputs)))

    def _find_norm_before(self, inputs: Any) -> str | None:
        for name, activation in self._recent_activations:
            if inputs and activation.equal(inputs[0]):
                return name
        return None


def get_channel_axis(module: nn.Module) -> int:
    """Return the channel axis of a module's input and output. It is the last for a linear layer or its replacement."""
    return -1 if hasattr(module, "in_features") else 1


def inspect_layers(model: nn.Module, images: Tensor) -> dict[str, LayerInfo]:
    """Run the model on one image, and describe each convolution and linear layer that it calls."""
    names = {module: name for name, module in model.named_modules()}
    observed = [module for module in names if isinstance(module, nn.Conv2d | nn.Linear | nn.BatchNorm2d)]
    recorder = _CallRecorder(names)
    # With noise, since on a blank image many maps are equal.
    noise = torch.randn(images[:1].shape, generator=torch.Generator().manual_seed(0)).to(images.device)
    with eval_mode(model), forward_hooks(observed, recorder):
        model(images[:1] + noise)

    call_counts = Counter(call.layer for call in recorder.calls)
    owner_counts = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    infos = {}
    for call in recorder.calls:
        reason = None
        if call_counts[call.layer] > 1:
            reason = "it is called more than once"
        elif owner_counts[id(call.layer.weight)] > 1:
            reason = "its weights are tied to another layer's"
        name = names[call.layer]
        infos[name] = LayerInfo(
            name=name,
            layer=call.layer,
            size=tuple(call.output.movedim(get_channel_axis(call.layer), 1).shape[2:]),
            block=_find_block(model, name),
            norm=recorder.norms_by_input_id.get(id(call.output)),
            norm_before=call.norm_before,
            unsupported_reason=reason,
        )
    return infos


def _find_block(model: nn.Module, name: str) -> str:
    parent = name.rpartition(".")[0]
    while parent and type(model.get_submodule(parent)) in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
        parent = parent.rpartition(".")[0]
    return parent or name
