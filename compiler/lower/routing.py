"""The nodes that choose experts: `TopK`, a `Softmax` before or after it, and a `ScatterElements` into zeros.

Together they are one operation, which the last of them emits.
"""

import onnx_ir as ir

from precast.compiler.graph.fold import evaluate, is_constant
from precast.compiler.lower import generic
from precast.compiler.lower.context import Node
from precast.targets import ops

FORM = "it should weight experts: TopK, with a Softmax before or after it, scattered into zeros"


def top_k(node: Node) -> None:
    """Only checks."""
    scores, (chosen,) = node.flat(0), node.integers(1) or [0]
    node.feature_axis(node.attribute("axis", -1), 1)
    node.attribute("sorted")
    scattered = [user.op_type for user in node.onnx.outputs[1].consumers()] == ["ScatterElements"]
    node.require(scattered and node.attribute("largest", 1), FORM)
    node.require(0 < chosen <= scores.width, f"it should choose 1 to {scores.width} experts")


def softmax(node: Node) -> None:
    """One that follows `TopK` is only checked."""
    if _maker(node.input(0), "TopK"):
        node.feature_axis(node.attribute("axis", -1), 1)
    else:
        generic.lower(node)


def scatter_elements(node: Node) -> None:
    """Look back over the others."""
    node.feature_axis(node.attribute("axis", 0), 1)
    top, after = _maker(node.input(1), "TopK"), _maker(node.input(2), "Softmax")
    if top is None or not _is_zero(node.input(0)) or node.attribute("reduction", "none") != "none":
        raise node.refuse(FORM)
    node.require((after.inputs[0] if after else node.input(2)) is top.outputs[0], FORM)
    if (scored := top if after else _maker(top.inputs[0], "Softmax")) is None:
        raise node.refuse(FORM)
    scores, (chosen,) = Node(scored, node.context).flat(0), Node(top, node.context).integers(1) or [0]
    node.require(node.flat(0).width == scores.width, "it should have a zero for each expert")
    node.emit([scores.width], lambda outputs: ops.Route(outputs, scores, chosen, normalized=after is not None))


def _maker(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == op_type else None


def _is_zero(value: ir.Value | None) -> bool:
    product = _maker(value, "Mul")
    return product is not None and any(x and is_constant(x) and not evaluate(x).any() for x in product.inputs)
