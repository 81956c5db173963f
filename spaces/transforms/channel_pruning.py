"""Prunes channels from a trained network. Consumers compensate by least squares on the remaining channels."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from layers.fitting.mixed_precision import observe_layers
from layers.lowering.parameters import fold_norm
from layers.modules.state import copy_model
from spaces.analysis.channel_flow import UNCOUPLED, Port
from spaces.analysis.channel_groups import ChannelGroup, find_channel_groups, locate_channels, remove_channels
from spaces.analysis.layer_info import LayerInfo, get_channel_axis, inspect_layers
from spaces.transforms.tensor_cache import save_tensors

_DAMPING = 0.01
_PIXEL_COUNT = 8192  # from all images together
_COMPACTION_STEPS = 32  # greedy steps, after which the selected channels are removed from the matrices


class ChannelPruner:
    def __init__(self, model: nn.Module, images: Tensor, cache_file: Path | None = None) -> None:
        """`cache_file` stores the statistics of this model on these images, for other processes."""
        self.model = model
        self.channel_groups = find_channel_groups(model, tuple(images.shape[1:]))
        if cache_file and cache_file.exists():
            self._statistics = load_file(cache_file, str(images.device))
        else:
            self._statistics = self._compute_statistics(images)
            if cache_file:
                save_tensors(self._statistics, cache_file)

    @torch.no_grad()
    def prune(self, channel_counts: dict[ChannelGroup, int]) -> nn.Module:
        """Return a copy of the model in which each part of a group keeps that many of its most important channels."""
        student = copy_model(self.model).eval()
        surplus = {
            group: group.list_surplus(count, self._statistics[_get_ranking_key(group)].tolist())
            for group, count in channel_counts.items()
        }
        indices = locate_channels(surplus)
        for name in _list_consumers(surplus):
            moments = self._statistics[name]
            removed = indices[Port(name, is_output=False)]
            kept = sorted(set(range(len(moments))) - set(removed))
            weight = _get_filters(student.get_submodule(name))
            reconstruction = torch.linalg.solve(moments[kept][:, kept], moments[kept][:, removed])
            weight[:, kept] += torch.einsum("fd...,kd->fk...", weight[:, removed], reconstruction)
        remove_channels(student, surplus)
        return student

    @torch.no_grad()
    def _compute_statistics(self, images: Tensor) -> dict[str, Tensor]:
        """Return each consumer's second moments under its name, and each group's ranking of its channels."""
        consumers = _list_consumers(self.channel_groups)
        moments = _measure_second_moments(self.model, consumers, images)
        layer_infos = inspect_layers(self.model, images)
        metrics = {
            name: _compute_response_metric(self.model.get_submodule(name), layer_infos.get(name), moments[name])
            for name in consumers
        }
        rankings = {_get_ranking_key(group): _rank_channels(group, moments, metrics) for group in self.channel_groups}
        return moments | rankings


def _list_consumers(groups: Iterable[ChannelGroup]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group.consumers))


def _get_filters(layer: Any) -> Tensor:
    """Return a view of the layer's weight as [filter, input channel, ...]."""
    return layer.weight.transpose(0, 1) if isinstance(layer, nn.ConvTranspose2d) else layer.weight


def _get_ranking_key(group: ChannelGroup) -> str:
    return f"order of {group.producers[0]}"


def _rank_channels(group: ChannelGroup, moments: dict[str, Tensor], metrics: dict[str, Tensor]) -> Tensor:
    """Order the channels greedily: the next one explains most of the residual of the consumers' outputs."""
    residual_moments = torch.stack(
        [block for name in group.consumers for block in _select_blocks(group, name, moments)]
    )
    factors = [_factor_metric(block) for name in group.consumers for block in _select_blocks(group, name, metrics)]
    effects = residual_moments @ torch.stack(factors).mT  # [consumer, channel, response]
    channels = torch.arange(group.part_count * group.channels, device=residual_moments.device)
    ranking: list[int] = []
    while len(channels):
        is_selected = torch.zeros_like(channels, dtype=torch.bool)
        for _ in range(min(len(channels), _COMPACTION_STEPS)):
            variances = residual_moments.diagonal(0, 1, 2).clamp(min=1e-12)
            gains = (torch.linalg.vector_norm(effects, dim=2).square() / variances).sum(0)
            best = int(gains.masked_fill_(is_selected, -1).argmax())
            coefficients = (residual_moments[:, best] / variances[:, best, None])[:, :, None]
            effects.addcmul_(coefficients, effects[:, best, None].clone(), value=-1)
            residual_moments.addcmul_(coefficients, residual_moments[:, best, None].clone(), value=-1)
            is_selected[best] = True
            ranking.append(int(channels[best]))
        remaining = (~is_selected).nonzero()[:, 0]
        channels = channels[remaining]
        effects = effects.index_select(1, remaining)
        residual_moments = residual_moments.index_select(1, remaining).index_select(2, remaining)
    return torch.tensor(ranking)


def _select_blocks(group: ChannelGroup, name: str, matrices: dict[str, Tensor]) -> list[Tensor]:
    """Return a consumer's matrix over its inputs as one over the group's channels, with zeros for those it omits.

    A consumer that reads channels several times, as in `cat([x, depthwise(x)])`, has a block for each time.
    """
    matrix = matrices[name]
    size = group.part_count * group.channels
    occurrence_counts: Counter[int] = Counter()
    indices_by_occurrence: dict[int, dict[int, int]] = defaultdict(dict)
    for index, number in enumerate(group.ports[Port(name, is_output=False)]):
        if number != UNCOUPLED:
            indices_by_occurrence[occurrence_counts[number]][number] = index
            occurrence_counts[number] += 1
    blocks = []
    for indices_by_number in indices_by_occurrence.values():
        indices = torch.tensor([indices_by_number.get(number, -1) for number in range(size)], device=matrix.device)
        is_read = indices >= 0
        blocks.append(matrix[indices][:, indices] * (is_read[:, None] & is_read))
    return blocks


def _compute_response_metric(layer: nn.Module, info: LayerInfo | None, moments: Tensor) -> Tensor:
    """Return M such that x'Mx is the squared norm of a consumer's response to x, scaled to a mean of 1."""
    scale = fold_norm(info.norm)[0][:, None, None] if info and info.norm else 1
    weight = _get_filters(layer)
    vectors = weight.reshape(*weight.shape[:2], -1) * scale
    metric = torch.einsum("fat,fbt->ab", vectors, vectors)
    return metric / ((metric * moments).sum() + 1e-30)


def _factor_metric(metric: Tensor) -> Tensor:
    """Damp `metric` in place, and return R such that R'R equals it."""
    metric.diagonal().add_(1e-3 * metric.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(metric, upper=True)


def _measure_second_moments(model: nn.Module, names: list[str], images: Tensor) -> dict[str, Tensor]:
    """Return the damped E[xx'] over the pixels that each named layer reads."""
    layer_names = {model.get_submodule(name): name for name in names}
    moments: dict[str, Tensor] = {}
    pixel_counts: Counter[str] = Counter()

    def accumulate(layer: Any, inputs: Any, _: Tensor) -> None:
        name = layer_names[layer]
        batch = inputs[0].movedim(get_channel_axis(layer), -1)
        pixels = batch.flatten(0, -2)
        sample_size = max(1, _PIXEL_COUNT * len(batch) // len(images))
        step = len(pixels) // sample_size | 1  # odd, so that it does not alias with the map's size
        pixels = pixels[::step].float()
        with torch.autocast(pixels.device.type, enabled=False):
            if name in moments:
                moments[name].addmm_(pixels.T, pixels)
            else:
                moments[name] = pixels.T @ pixels
        pixel_counts[name] += len(pixels)

    observe_layers(model, images, layer_names, accumulate)
    for name, matrix in moments.items():
        matrix /= pixel_counts[name]
        matrix.diagonal().add_(_DAMPING * matrix.diagonal().mean() + 1e-12)
    return moments
