"""Compute what depends on no input, so that an edited weight is still a weight."""

from collections.abc import Container, Mapping
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from precast.quantize.constants import is_constant, is_kept
from precast.quantize.operators import run_reference
from precast.runtime.errors import ModelError


def describe_node(node: ir.Node) -> str:
    """Name a node for an error message."""
    return f"{node.domain + '.' if node.domain else ''}{node.op_type} node '{node.name or node.outputs[0].name}'"


def evaluate(value: ir.Value) -> NDArray[Any]:
    """Compute a constant's value."""
    if (node := value.producer()) is not None:
        return _run(node)[value.index() or 0]
    assert value.const_value is not None
    return value.const_value.numpy()


def fold_constants(model: ir.Model, spared: Container[ir.Node]) -> None:
    """Replace each node of constants, unless it is kept or `spared`, with initializers. Drop what is then unused."""
    graph = model.graph
    for value in list(graph.inputs):
        if value.const_value is not None:
            graph.inputs.remove(value)
    graph.sort()
    for node in list(graph):
        foldable = node.domain == "" and not is_kept(node) and not node.op_type.startswith("Random")
        if foldable and node not in spared and all(is_constant(x) for x in node.inputs if x is not None):
            for output, array in zip(node.outputs, _run(node), strict=True):
                tensor = ir.Tensor(array, name=output.name)
                folded = ir.val(output.name, tensor.dtype, array.shape, const_value=tensor)
                output.replace_all_uses_with(folded)
                graph.register_initializer(folded)
            graph.remove(node, safe=True)
    RemoveUnusedNodesPass()(model)


def run_node(node: ir.Node, arrays: Mapping[ir.Value, NDArray[Any]]) -> list[NDArray[Any]]:
    """Compute a node's outputs with ONNX's reference implementation, from its inputs and what its branches read."""
    feeds = {str(x.name): array for x, array in arrays.items()}  # branches read by name
    feeds |= {f"input{i}": arrays[x] for i, x in enumerate(node.inputs) if x is not None}
    return run_reference(node, feeds)


def _run(node: ir.Node) -> list[NDArray[Any]]:
    arrays = {x: evaluate(x) for x in node.inputs if x is not None}
    try:
        return run_node(node, arrays)
    except Exception as error:  # each operator's reference raises what NumPy does
        raise ModelError(f"{describe_node(node)} cannot be computed: {error}. Check the graph.") from error
