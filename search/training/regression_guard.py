"""Ensures that training leaves a model no worse on the validation images than it found it."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from layers.fitting.mixed_precision import sample_outputs
from layers.ir.graph import Graph
from search.training.context import TrialContext
from search.training.quantization import score_graph
from search.training.task import convert_to_tensors

_PROBE_IMAGES = 128
_CLEAR_GAIN = 0.15  # of the loss on the probe images, past which a new fit need not be scored on the whole split


class RegressionGuard:
    def __init__(
        self, context: TrialContext, student: nn.Module, build_graph: Callable[[], Graph], accuracy: float | None
    ) -> None:
        """`build_graph` lowers the student in its present state, whose `accuracy` may be known already."""
        self._context = context
        self._student = student
        self._build_graph = build_graph
        self._accuracy = accuracy
        self._state = copy.deepcopy(student.state_dict())
        self._teacher_outputs: Any = None
        self._loss = self._compute_loss() if accuracy is None else None

    def restore_if_worse(self, trained_graph: Graph) -> Graph | None:
        """If the trained student is less accurate, restore its weights and return their graph."""
        if self._loss is not None and self._compute_loss() < self._loss - _CLEAR_GAIN * abs(self._loss):
            return None
        trained_accuracy = score_graph(self._context, trained_graph)
        if self._accuracy is not None and trained_accuracy >= self._accuracy:
            return None
        trained_state = copy.deepcopy(self._student.state_dict())
        self._student.load_state_dict(self._state)
        graph = self._build_graph()
        if self._accuracy is not None or score_graph(self._context, graph) > trained_accuracy:
            return graph
        self._student.load_state_dict(trained_state)
        return None

    def _compute_loss(self) -> float:
        """Return the loss of a vector output. Without one, or without targets, return the divergence."""
        validation = self._context.validation
        rows = slice(None, None, max(1, len(validation) // _PROBE_IMAGES))
        images = validation.read_images(rows)
        outputs = sample_outputs(self._student, images)
        task = self._context.task
        if task.loss and validation.has_targets and self._context.teacher.stores_outputs:
            return float(task.compute_loss(outputs, convert_to_tensors(validation.read_targets(rows))))
        if self._teacher_outputs is None:
            self._teacher_outputs = sample_outputs(self._context.fitter.model, images)
        return task.compute_divergence(self._teacher_outputs, outputs)
