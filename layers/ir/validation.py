"""Validates graphs. Kernels do no bounds checks, so every address is derived from what passed here."""

from layers.errors import GraphError
from layers.ir.constraints import MAX_ELEMENTS, MAX_NODES, is_int_in_range, is_optional_scale, require
from layers.ir.graph import INPUT, Graph
from layers.ir.node import Value
from layers.ir.operators import OnnxSubgraph, Operator
from layers.ir.output_structure import flatten_outputs


def validate_graph(graph: Graph) -> None:
    """Raise GraphError unless the graph's values, its data flow and each of its operators are valid."""
    leaves, structure = flatten_outputs(graph.output_structure)
    is_numbered = all(type(leaf) is int for leaf in leaves) and structure == graph.output_structure
    require(is_numbered, "the outputs must be numbered in order from 0")
    require(0 < len(leaves) < len(graph.values), "a graph needs an input and an output")
    require(len(graph.nodes) <= MAX_NODES, f"a graph holds at most {MAX_NODES:,} nodes, got {len(graph.nodes):,}")
    for index, value in enumerate(graph.values):
        require(_is_valid_value(value), f"value {index} has an invalid shape or scale: {value}")
    ports = (INPUT, *graph.outputs)
    require(not any(graph.values[index].is_packed for index in ports), "the input and the outputs must be unpacked")
    require(graph.values[INPUT].shape, "the input needs an axis in addition to the batch axis")
    defined = {INPUT}
    for node in graph.nodes:
        try:
            _check_data_flow(node, defined, len(graph.values))
            node.validate(graph)
        except GraphError as error:
            raise GraphError(f"node {node.name!r}: {error}") from None
    require(defined.issuperset(graph.outputs), "no node defines an output")


def _is_valid_value(value: Value) -> bool:
    return (
        all(is_int_in_range(length, 1, MAX_ELEMENTS) for length in value.shape)
        and isinstance(value.is_packed, bool)
        and value.size <= MAX_ELEMENTS
        and (len(value.shape) == 3 if value.is_packed else value.scale is None)
        and is_optional_scale(value.scale)
        and is_int_in_range(value.zero, 0, 255 if value.int8 else 0)
    )


def _check_data_flow(node: Operator, defined: set[int], value_count: int) -> None:
    """Check that `node` reads only values in `defined` and defines only new ones, which are added to that set."""
    require(isinstance(node.name, str), "its name must be a string")
    require(node.sources or isinstance(node, OnnxSubgraph), "reads no value")
    require(all(type(index) is int and index in defined for index in node.reads), "reads an undefined value")
    require(node.targets, "defines no value")
    for target in node.targets:
        require(is_int_in_range(target, 1, value_count - 1) and target not in defined, f"cannot define value {target}")
        defined.add(target)
