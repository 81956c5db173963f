"""Decides whether a student trains with int8 rounding simulated."""

from dataclasses import dataclass

import torch
from torch import nn

from layers.engine.model import Model
from layers.fitting.mixed_precision import sample_outputs
from layers.ir.graph import Graph
from layers.ir.output_structure import concatenate_outputs, map_leaves, subsample_map
from layers.lowering.simulation import Simulation, simulate
from search.training.context import SCORING_BATCH_SIZE, TrialContext
from search.training.scoring import compute_score

MAX_CALIBRATION_DROP = 0.5
"""Points of accuracy that int8 calibration may cost before a trial trains with the rounding simulated."""

QAT_FRACTION = 0.2
"""The fraction of a first rung that may train so. It ends the trial, so that every trial sees as many images."""

_PROBE_IMAGES = 64
_MAX_DROP_PER_DIVERGENCE = 100  # several times what plans lose, so a small divergence need not be scored


@dataclass(frozen=True)
class QatModel:
    simulation: Simulation  # shares the student's parameters
    calibrated_accuracy: float  # before any training with it


def prepare_qat_model(context: TrialContext, student: nn.Module) -> QatModel | None:
    """Return the student's int8 simulation if calibration alone costs too much accuracy, and otherwise None."""
    rounded = simulate(student, context.calibration_images, "int8")
    if rounded.lowered.tracing_error:  # only ONNX Runtime can round it, and no gradient passes through that
        return None
    graph = rounded.build_graph()
    images = context.validation.read_images(slice(_PROBE_IMAGES))
    compiled = Model(graph)
    batches = [
        map_leaves(lambda output: torch.tensor(subsample_map(output)), compiled(batch.numpy()))
        for batch in images.split(SCORING_BATCH_SIZE)
    ]
    divergence = context.task.compute_divergence(
        sample_outputs(student, images), concatenate_outputs(batches, torch.cat)
    )
    if _MAX_DROP_PER_DIVERGENCE * divergence < MAX_CALIBRATION_DROP:
        return None
    calibrated_accuracy = score_graph(context, graph)
    exact = simulate(student, context.calibration_images, "fp32")
    if score_graph(context, exact.build_graph()) - calibrated_accuracy > MAX_CALIBRATION_DROP:
        return QatModel(rounded, calibrated_accuracy)
    return None


def score_graph(context: TrialContext, graph: Graph) -> float:
    """Return the graph's validation accuracy on the engine."""
    model = Model(graph)
    thread_count = min(4, torch.get_num_threads())
    return compute_score(
        context.task, model, context.validation, SCORING_BATCH_SIZE, thread_count, context.original_metric
    ).accuracy
