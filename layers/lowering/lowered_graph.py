"""A graph whose weights are still torch parameters."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from layers.ir.graph import INPUT, OUTPUT
from layers.ir.node import ScalePreserving, Value
from layers.ir.operators import OnnxSubgraph, Operator
from layers.ir.output_structure import OutputStructure, count_outputs
from layers.lowering.parameters import AffineTransform, ConvParameters


@dataclass
class LoweredGraph:
    """Each dictionary is keyed by a node's first target."""

    values: list[Value]
    nodes: list[Operator] = field(default_factory=list)
    output_structure: OutputStructure = 0
    conv_parameters: dict[int, ConvParameters] = field(default_factory=dict)
    norm_transforms: dict[int, AffineTransform] = field(default_factory=dict)
    selected_channels: dict[int, Tensor] = field(default_factory=dict)
    subgraph_modules: dict[int, nn.Module] = field(default_factory=dict)
    gains: dict[int, Tensor] = field(default_factory=dict)  # by channel, from int8 calibration
    tracing_error: str = ""  # why the whole model is one OnnxSubgraph, if it is

    @property
    def outputs(self) -> range:
        return range(OUTPUT, OUTPUT + count_outputs(self.output_structure))

    @property
    def copied_values(self) -> set[int]:
        """The values that only move or select their sources' numbers, and so add no rounding."""
        return {node.target for node in self.nodes if isinstance(node, ScalePreserving)}


def wrap_as_onnx_subgraph(
    model: nn.Module, port_shapes: list[tuple[int, ...]], output_structure: OutputStructure, reason: str
) -> LoweredGraph:
    """Return a graph whose only node runs the whole model in ONNX Runtime. The input's shape comes first."""
    return LoweredGraph(
        values=[Value(shape, is_packed=False) for shape in port_shapes],
        nodes=[OnnxSubgraph("model", (INPUT,), tuple(range(OUTPUT, len(port_shapes))))],
        output_structure=output_structure,
        subgraph_modules={OUTPUT: model},
        tracing_error=reason,
    )
