"""Find a canonical graph's result, and the node that makes one row of a text's tokens if it has one."""

from typing import NamedTuple

import onnx_ir as ir

LOGITS, EMBEDDING = RESULTS = ("logits", "embedding")
END = 2**63 - 1
SPELLINGS = {
    "cls": ("Slice", [[0], [1], [1]]),
    "lasttoken": ("Slice", [[-1], [END], [1]]),
    "mean": ("ReduceMean", [[1]]),
    "max": ("ReduceMax", [[1]]),
}
"""Each pooling mode, under sentence-transformers' name, with its operator and that operator's constant inputs."""


class PoolingNode(NamedTuple):
    """The node that turns [batch, tokens, features] into [batch, 1, features]."""

    node: ir.Node
    mode: str


def find_result(graph: ir.Graph) -> ir.Value | None:
    """Return the output that a plan computes: the logits or the embedding."""
    return next((value for value in graph.outputs if value.name in RESULTS), None)


def find_pooling(graph: ir.Graph) -> PoolingNode | None:
    """Return the pooling of a graph whose result has one row for each text, or None for any other graph."""
    shape = result.shape if (result := find_result(graph)) else None
    if shape is None or len(shape) != 3 or shape[1] != 1:
        return None
    for node in graph:
        for mode, (op_type, constants) in SPELLINGS.items():
            if node.op_type == op_type and list(map(_numbers, node.inputs[1:])) == constants:
                return PoolingNode(node, mode)
    return None


def _numbers(value: ir.Value | None) -> object:
    return None if value is None or value.const_value is None else value.const_value.numpy().tolist()
