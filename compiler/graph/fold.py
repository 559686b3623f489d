"""Compute what depends on no input, so that an edited weight is still a weight."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes.common import RemoveUnusedNodesPass

from precast.compiler.graph.onnx_file import tensor_of
from precast.runtime.errors import ModelError

KEPT = ("Cast", "Transpose", "Identity", "DequantizeLinear")  # folding these would widen or copy a weight
FORMAT_LABEL = "precast.format"  # in the metadata of the nodes that widen a quantized weight, which are kept too


def describe_node(node: ir.Node) -> str:
    """Name a node for an error message."""
    return f"{node.domain + '.' if node.domain else ''}{node.op_type} node '{node.name or node.outputs[0].name}'"


def is_constant(value: ir.Value) -> bool:
    """Whether a value is an initializer, or a chain of kept nodes from initializers."""
    if (node := value.producer()) is None:
        return value.const_value is not None
    return node.domain == "" and _is_kept(node) and all(is_constant(x) for x in node.inputs if x is not None)


def _is_kept(node: ir.Node) -> bool:
    return node.op_type in KEPT or FORMAT_LABEL in node.metadata_props


def constant_shape(value: ir.Value) -> tuple[int, ...]:
    """Return a constant's shape without reading it."""
    node = value.producer()
    if node is None:
        return tuple(tensor_of(value).shape.numpy())
    assert node.inputs[0] is not None
    shape = constant_shape(node.inputs[0])
    if node.op_type == "Transpose":
        return tuple(shape[axis] for axis in node.attributes.get_ints("perm", range(len(shape))[::-1]))
    return shape


def evaluate(value: ir.Value) -> NDArray[Any]:
    """Compute a constant's value."""
    if (node := value.producer()) is not None:
        return _run(node)[value.index() or 0]
    assert value.const_value is not None
    return value.const_value.numpy()


def fold_constants(model: ir.Model) -> None:
    """Replace each node of constants, other than kept ones, with initializers, and drop what is then unused."""
    graph = model.graph
    for value in list(graph.inputs):
        if value.const_value is not None:
            graph.inputs.remove(value)
    graph.sort()
    for node in list(graph):
        foldable = node.domain == "" and not _is_kept(node) and not node.op_type.startswith("Random")
        if foldable and all(is_constant(x) for x in node.inputs if x is not None):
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
    # A node with no inputs may hold a weight, which the cache would keep in memory.
    make = _evaluator if node.inputs else _evaluator.__wrapped__
    return [np.asarray(result) for result in make(*node_signature(node)).run(None, feeds)]


def node_signature(node: ir.Node) -> tuple[bytes, int]:
    """Return the node without its names, which makes one layer's the same as the next's, and its opset."""
    inputs = ["" if x is None else f"input{i}" for i, x in enumerate(node.inputs)]
    outputs = [f"output{i}" for i in range(len(node.outputs))]
    attributes = map(ir.serde.serialize_attribute, node.attributes.values())
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=inputs, output=outputs, attribute=attributes)
    assert node.graph is not None
    return proto.SerializeToString(), node.graph.opset_imports[""]


@functools.lru_cache(maxsize=256)
def _evaluator(node: bytes, opset: int) -> ReferenceEvaluator:
    """Return what runs a node, as a graph of its own: given a bare node, ONNX would take the newest opset."""
    proto = onnx.NodeProto.FromString(node)
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
    return ReferenceEvaluator(onnx.GraphProto(node=[proto], output=outputs), opsets={"": opset})


def _run(node: ir.Node) -> list[NDArray[Any]]:
    arrays = {x: evaluate(x) for x in node.inputs if x is not None}
    try:
        return run_node(node, arrays)
    except Exception as error:  # each operator's reference raises what NumPy does
        raise ModelError(f"{describe_node(node)} cannot be computed: {error}. Check the graph.") from error
