"""Calibration data for fitting layers in order, so that each one corrects the error of those before it.

A layer's inputs come from its fitted predecessors, and its targets from the original network. Each batch's run through
the traced graph is suspended at the layer that is being fitted, so no op runs twice on a batch.
"""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from layers.fitting.calibration import CalibrationData
from layers.ir.output_structure import flatten_outputs
from layers.lowering.classification import OpKind, classify_op, has_native_padding
from layers.lowering.errors import UnsupportedModelError, translate_model_errors
from layers.lowering.parameters import fold_norm
from layers.lowering.tracing import trace_model
from layers.modules.memory_format import find_input_format
from layers.modules.state import eval_mode, is_close
from spaces.analysis.layer_info import LayerInfo
from spaces.transforms.calibration_images import CalibrationImages, MapBuffer

logger = logging.getLogger(__name__)

_BATCH_ELEMENTS = 600_000
_MAX_BATCH_SIZE = 64
_MAX_SUSPENDED_BYTES = 1 << 30  # of the activations of all suspended runs; a layer gets fewer images beyond it
_MIN_RELATIVE_SCALE = 0.1  # of a norm's median scale; a filter with a smaller one hardly corrects its shortcut
_AFFINE_KINDS = (OpKind.BATCH_NORM, OpKind.IDENTITY)


class _GraphRun(fx.Interpreter):
    """Evaluates a traced model on one batch, on demand. It keeps only the values that pending nodes read."""

    def __init__(self, traced: fx.GraphModule, images: Tensor, layers: dict[str, nn.Module]) -> None:
        """`layers` replaces modules by name, and may grow between calls of `evaluate`."""
        super().__init__(traced, garbage_collect_values=False)
        self.extra_traceback = False
        self._layers = layers
        placeholder = next(iter(traced.graph.nodes))
        self.env = {placeholder: images}
        self._evaluated = {placeholder}

    def evaluate(self, target: fx.Node) -> Any:
        """Return the value of `target`, which must not have been read by all of its users yet."""
        pending = _find_ancestors([target], self._evaluated)
        for node in self.graph.nodes:
            if node in pending:
                self.env[node] = self.run_node(node)
                self._evaluated.add(node)
                for source in node.all_input_nodes:
                    if self._evaluated.issuperset(source.users):
                        del self.env[source]
        return self.env[target]

    def count_bytes(self) -> int:
        return sum(value.nbytes for value in self.env.values() if isinstance(value, Tensor))

    def fetch_attr(self, target: str) -> Any:
        return self._layers[target] if target in self._layers else super().fetch_attr(target)

    def map_nodes_to_values(self, args: Any, n: fx.Node) -> Any:
        # Branches run out of order, so an in-place op must not change a value that another one reads.
        def load_value(source: fx.Node) -> Any:
            value = self.env[source]
            return value.clone() if len(source.users) > 1 and isinstance(value, Tensor) else value

        return fx.node.map_arg(args, load_value)


class _Shortcut(NamedTuple):
    """The other operand of the residual sum that a layer's output goes to."""

    node: fx.Node
    inverse_scale: Tensor | float  # converts a change of the sum to a change of the layer's output


class SequentialFitter:
    """Call `collect_calibration` and then `replace_layer` for each of `names`, in that order."""

    def __init__(
        self, traced: fx.GraphModule, infos: dict[str, LayerInfo], names: Iterable[str], images: CalibrationImages
    ) -> None:
        """`traced` is from `trace_for_fit`. Those of `names` that are not a call in its graph are left out."""
        self._traced = traced
        self._infos = infos
        self._images = images
        calls = {node.target: node for node in traced.graph.nodes if node.op == "call_module" and node.args}
        self._nodes = {name: calls[name] for name in names if name in calls}
        self._original_layers: dict[str, nn.Module] = {name: infos[name].layer for name in self._nodes}
        self._fitted_layers: dict[str, nn.Module] = {}
        for name, node in self._nodes.items():
            layer = infos[name].layer
            if isinstance(layer, nn.Conv2d) and not has_native_padding(layer):  # the trace has a separate padding op
                padding = node.all_input_nodes[0]
                node.update_arg(0, padding.all_input_nodes[0])
                if not padding.users:
                    traced.graph.erase_node(padding)
        self._shortcuts = self._find_shortcuts()
        self.names = self._order_layers()
        self._runs: list[tuple[_GraphRun, _GraphRun]] = []  # the original's and the student's, for each batch
        self._batch_size = max(2, min(_MAX_BATCH_SIZE, _BATCH_ELEMENTS // images.originals[0].numel()))
        self._max_image_count = max((images.count_for_layer(infos[name]) for name in self.names), default=0)
        self._memory_format = find_input_format(traced, tuple(images.originals.shape[1:]))

    def collect_calibration(self, name: str, importance: Tensor) -> CalibrationData:
        node = self._nodes[name]
        shortcut = self._shortcuts.get(name)
        image_count = self._images.count_for_layer(self._infos[name])
        inputs = MapBuffer(image_count, self._infos[name].layer)
        targets = MapBuffer(image_count, self._infos[name].layer)
        byte_count = 0
        with eval_mode(self._traced):
            for index, start in enumerate(range(0, image_count, self._batch_size)):
                if index == len(self._runs):
                    self._runs.append(self._start_runs(start))
                original, student = self._runs[index]
                inputs.append(student.evaluate(node.all_input_nodes[0]))
                target = original.evaluate(node)
                if shortcut:
                    shortcut_error = original.evaluate(shortcut.node) - student.evaluate(shortcut.node)
                    target = target + shortcut_error * shortcut.inverse_scale
                targets.append(target)
                byte_count += original.count_bytes() + student.count_bytes()
                if byte_count > _MAX_SUSPENDED_BYTES:
                    del self._runs[index + 1 :]
                    break
        return CalibrationData(self._infos[name].conv, inputs.maps, targets.maps, importance, self._images.effort)

    def replace_layer(self, name: str, fitted: nn.Module) -> None:
        self._fitted_layers[name] = fitted

    def list_upstream_modules(self) -> set[str]:
        """Return the names of the modules whose outputs the fits have assumed to stay as they are."""
        nodes = [*self._nodes.values(), *(shortcut.node for shortcut in self._shortcuts.values())]
        nodes += [user for node in self._nodes.values() for user in node.users]
        # The statistics of a functional batch norm are attributes of its module.
        return {
            str(node.target) if node.op == "call_module" else str(node.target).rpartition(".")[0]
            for node in _find_ancestors(nodes)
            if node.op in ("call_module", "get_attr")
        }

    def _start_runs(self, start: int) -> tuple[_GraphRun, _GraphRun]:
        batch = self._images.read(start, min(start + self._batch_size, self._max_image_count))
        batch = batch.contiguous(memory_format=self._memory_format)
        original = _GraphRun(self._traced, batch.clone(), self._original_layers)
        return original, _GraphRun(self._traced, batch, self._fitted_layers)

    def _find_shortcuts(self) -> dict[str, _Shortcut]:
        """Return the shortcuts by layer. Of two layers that meet in a sum, the one with longer filters corrects it."""
        shortcuts = {}
        corrected_sums = set()
        for name in sorted(self._nodes, key=lambda name: -self._infos[name].layer.weight[0].numel()):
            norm = self._infos[name].norm
            node = self._nodes[name]
            norm_count = 0
            while len(node.users) == 1 and classify_op(user := next(iter(node.users))) in _AFFINE_KINDS:
                norm_count += classify_op(user) is OpKind.BATCH_NORM
                node = user
            if len(node.users) != 1 or classify_op(user) is not OpKind.ADD or norm_count != bool(norm):
                continue
            others = [source for source in user.all_input_nodes if source is not node]
            if others and user not in corrected_sums:
                corrected_sums.add(user)
                shortcuts[name] = _Shortcut(others[0], _invert_scale(norm) if norm else 1.0)
        return shortcuts

    def _order_layers(self) -> list[str]:
        """Return the layers so that each follows those that its input and its shortcut depend on."""
        names = {node: name for name, node in self._nodes.items()}
        dependencies = {}
        for name, node in self._nodes.items():
            sources = [node.all_input_nodes[0]]
            if name in self._shortcuts:
                sources.append(self._shortcuts[name].node)
            dependencies[name] = [names[source] for source in _find_ancestors(sources) if source in names]
        # A layer's dependencies include those of each of its dependencies, so it has more than any of them.
        positions = {node: index for index, node in enumerate(self._traced.graph.nodes)}
        return sorted(self._nodes, key=lambda name: (len(dependencies[name]), positions[self._nodes[name]]))


def trace_for_fit(model: nn.Module, images: Tensor) -> fx.GraphModule | None:
    """Return the traced model, or None if it cannot be traced or its graph gives other outputs."""
    batch = images[torch.arange(2, device=images.device) % len(images)]
    try:
        traced = trace_model(model, batch)
        with eval_mode(model), eval_mode(traced), translate_model_errors():
            actual = _GraphRun(traced, batch.clone(), {}).evaluate(traced.graph.output_node())
            if all(map(is_close, actual, flatten_outputs(model(batch))[0])):
                return traced
        logger.info("Fitting the layers independently, since the traced model gives other outputs")
    except UnsupportedModelError as error:
        logger.info("Fitting the layers independently, since the model cannot be traced: %s", error)
    return None


def _find_ancestors(nodes: Iterable[fx.Node], excluded: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """Return `nodes` and all that they depend on, without passing through `excluded`."""
    visited = set(excluded)
    ancestors = set()
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node not in visited:
            visited.add(node)
            ancestors.add(node)
            stack += node.all_input_nodes
    return ancestors


@torch.no_grad()
def _invert_scale(norm: nn.BatchNorm2d) -> Tensor:
    """Return the inverse of the norm's scale. It falls to zero for tiny scales, which would need huge weights."""
    scale, _ = fold_norm(norm)
    floor = _MIN_RELATIVE_SCALE * scale.abs().median()
    return (scale / (scale.square() + floor.square() + 1e-12))[:, None, None]
