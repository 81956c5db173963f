"""MACs and parameters of a network, counting only the work that the engine does."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from layers.convolutions import GatedConv2d, Sparse
from layers.modules.state import eval_mode

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # fvcore scripts a loss as it is imported
    from fvcore.nn import FlopCountAnalysis
    from fvcore.nn.jit_handles import conv_flop_jit, linear_flop_jit

OTHER_LAYERS = ""
"""The key for the total of all layers that are not listed by name. No submodule has this name."""

# These fold into a convolution or multiply nothing. Published MAC counts omit them too.
_ZERO_COST_OPS = (
    "batch_norm",
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "max_pool2d",
    "mean",
    "add",
    "add_",
    "mul",
    "mul_",
    "sigmoid",
)


@dataclass(frozen=True)
class MacCounts:
    total: int
    by_module: dict[str, int]
    uncounted: tuple[str, ...]  # ops that fvcore has no formula for


def count_macs(model: nn.Module, images: Tensor) -> MacCounts:
    """Return the MACs for one image. A gate's cost depends on its input, so it is the mean over `images`."""
    with eval_mode(model), warnings.catch_warnings(action="ignore", category=FutureWarning):
        densities = _measure_densities(model, images)
        handles: dict[str, Any] = {f"aten::{op}": lambda inputs, outputs: 0.0 for op in _ZERO_COST_OPS}
        handles["aten::_convolution"] = partial(_count_sparse_op, conv_flop_jit, densities)
        handles["aten::linear"] = partial(_count_sparse_op, linear_flop_jit, densities)
        analysis = FlopCountAnalysis(model, images[:1].clone())
        analysis.set_op_handle(**handles)
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        by_module = {name: round(macs) for name, macs in analysis.by_module().items()}
    return MacCounts(by_module[""], by_module, tuple(analysis.unsupported_ops()))


def _measure_densities(model: nn.Module, images: Tensor) -> dict[str, float]:
    modules = dict(model.named_modules())
    if any(isinstance(module, GatedConv2d) for module in modules.values()):
        model(images.clone())
    return {name: module.get_density() for name, module in modules.items() if isinstance(module, Sparse | GatedConv2d)}


def _count_sparse_op(formula: Any, densities: Mapping[str, float], inputs: list[Any], outputs: list[Any]) -> float:
    """Return fvcore's count, which includes zero weights and closed gates, times the density of the op's module."""
    module_name = outputs[0].node().scopeName().rpartition("/")[2]
    counts = formula(inputs, outputs)
    dense_macs = sum(counts.values()) if isinstance(counts, Mapping) else counts
    return float(dense_macs) * densities.get(module_name, 1.0)


def sum_by_layer(amounts: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Sum the amounts of a graph's nodes by the layer that each is or belongs to, and else under `OTHER_LAYERS`."""
    totals: dict[str, Any] = dict.fromkeys([*names, OTHER_LAYERS], 0)
    for node_name, amount in amounts.items():
        parent_name = node_name.rpartition(".")[0]
        if node_name in totals:
            totals[node_name] += amount
        elif parent_name in totals:
            totals[parent_name] += amount
        else:
            totals[OTHER_LAYERS] += amount
    return totals


def count_parameters(model: nn.Module) -> int:
    """Return the number of stored values: a sparse layer counts its non-zeros, and fixed anchors count too."""
    sparse_weights = {module.weight for module in model.modules() if isinstance(module, Sparse)}
    zero_count = sum(int((weight == 0).sum()) for weight in sparse_weights)
    return sum(parameter.numel() for parameter in model.parameters()) - zero_count
