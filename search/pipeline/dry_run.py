"""Implements `search check`: a study's decisions, its layers' costs, and the space's options for them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from layers.engine.model import Model
from layers.lowering.simulation import Simulation, simulate
from search.baseline.records import StatusCallback
from search.config.loader import Study
from search.data.decoding import decode_sample
from search.pipeline.budgeting import describe_costs, estimate_costs
from search.pipeline.preparation import describe_tracing_failure
from search.pipeline.resolution import ResolvedStudy, resolve_study
from search.system.durations import format_duration
from spaces.analysis.complexity import count_macs, count_parameters
from spaces.definition.space import Space

_PROFILE_REPEAT_COUNT = 5


def check_study(study: Study, report: StatusCallback | None = None) -> dict[str, Any]:
    """Return what a run of the study would decide and search. The keys are those of `search check --json`."""
    config = study.settings
    resolved = resolve_study(study, report=report)
    costs = estimate_costs(resolved)
    pixels, _ = decode_sample(resolved.source, resolved.inputs, 1)
    image = torch.from_numpy(resolved.inputs.normalize(pixels))
    macs = count_macs(resolved.model, image)
    simulation = simulate(resolved.model, image)
    time_fractions = _measure_time_fractions(simulation, image, config.target.threads)
    notes = [
        *resolved.notes,
        *describe_tracing_failure(simulation),
        f"Least useful budget.time here: {format_duration(costs.minimum_seconds)}. {describe_costs(costs)}",
    ]
    if resolution := resolved.space.resolution:
        sizes = ", ".join(f"{height}x{width}" for height, width in resolution.list_sizes())
        notes.append(f"Plans may take inputs of {sizes} pixels.")
    if resolved.error:
        notes.append(f"`search run` will stop. {resolved.error}")
    return {
        "model": config.model.name,
        "input_shape": list(resolved.inputs.shape),
        "images": {split: len(part) for split, part in resolved.source.parts.items()},
        "classes": list(resolved.baseline.classes),
        "notes": notes,
        "decisions": [asdict(decision) for decision in resolved.decisions],
        "run_error": str(resolved.error) if resolved.error else None,
        "minimum_budget_seconds": costs.minimum_seconds,
        "macs": macs.total,
        "uncounted_ops": list(macs.uncounted),
        "parameters": count_parameters(resolved.model),
        "precision": list(config.target.precision),
        "engines": list(config.target.engines),
        "layers": _describe_layers(resolved, macs.by_module, time_fractions),
        "groups": _describe_groups(resolved.space),
        "arguments": _format_distributions(resolved.space.arguments),
        "resolutions": [list(size) for size in resolution.list_sizes()] if resolution else [],
    }


def _measure_time_fractions(simulation: Simulation, image: Tensor, thread_count: int) -> dict[str, float]:
    """Return each node's fraction of the latency on the native engine."""
    node_ms: dict[str, float] = defaultdict(float)
    for step, step_ms in Model(simulation.build_graph(), thread_count).profile(image, repeats=_PROFILE_REPEAT_COUNT):
        node_ms[step.node.name] += step_ms
    total_ms = sum(node_ms.values()) or 1
    return {name: latency_ms / total_ms for name, latency_ms in node_ms.items()}


def _describe_layers(
    resolved: ResolvedStudy, macs_by_layer: dict[str, int], time_fractions: dict[str, float]
) -> list[dict[str, Any]]:
    group_names = {layer.name: group.name for group in resolved.space.groups for layer in group.layer_infos}
    rows = []
    for name, layer in resolved.layer_infos.items():
        dense_reason = None
        if name not in group_names:
            dense_reason = layer.get_unsupported_reason() or "no rule covers it"
        rows.append(
            {
                "name": name,
                "in_channels": layer.conv.in_channels,
                "out_channels": layer.conv.out_channels,
                "kernel": list(layer.conv.kernel_size),
                "macs": macs_by_layer[name],
                "time_share": time_fractions.get(name, 0.0),
                "group": group_names.get(name),
                "why_dense": dense_reason,
            }
        )
    return rows


def _describe_groups(space: Space) -> dict[str, dict[str, dict[str, str]]]:
    """Return the distribution of each option, by group and family."""
    groups = {}
    for group in space.groups:
        options = {family: _format_distributions(distributions) for family, distributions in group.families.items()}
        if group.width:
            options["width"] = {"channels": str(group.width)}
        groups[group.name] = options
    return groups


def _format_distributions(distributions: Mapping[str, object]) -> dict[str, str]:
    return {key: str(distribution) for key, distribution in distributions.items()}
