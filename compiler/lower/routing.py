"""Lower an MoE's router: `TopK`, a `Softmax` before or after it, and a `ScatterElements` into zeros.

Together they become one `Route`, which the rule for `ScatterElements` emits.
"""

import onnx_ir as ir

from precast.compiler.graph.fold import evaluate
from precast.compiler.lower import generic
from precast.compiler.lower.context import Node
from precast.quantize.constants import is_constant
from precast.targets import ops

EXPECTED_FORM = "it should weight experts: TopK, with a Softmax before or after it, scattered into zeros"


def check_top_k(node: Node) -> None:
    """Refuse a `TopK` that is not part of a router. It emits nothing."""
    scores = node.flat(0)
    (top_k,) = node.integers(1) or [0]
    node.feature_axis(node.attribute("axis", -1), 1)
    node.attribute("sorted")
    scattered = [user.op_type for user in node.onnx.outputs[1].consumers()] == ["ScatterElements"]
    node.require(scattered and node.attribute("largest", 1), EXPECTED_FORM)
    node.require(0 < top_k <= scores.width, f"it should choose 1 to {scores.width} experts")


def softmax(node: Node) -> None:
    """Lower a `Softmax`, unless it follows `TopK`, in which case it is left to the `Route`."""
    if _producer(node.input(0), "TopK"):
        node.feature_axis(node.attribute("axis", -1), 1)
    else:
        generic.lower(node)


def scatter_elements(node: Node) -> None:
    """Emit the `Route` that ends at this node, from the `TopK` and `Softmax` that feed it."""
    node.feature_axis(node.attribute("axis", 0), 1)
    top_k_node = _producer(node.input(1), "TopK")
    softmax_after = _producer(node.input(2), "Softmax")
    if top_k_node is None or not _is_zero(node.input(0)) or node.attribute("reduction", "none") != "none":
        raise node.refuse(EXPECTED_FORM)
    node.require((softmax_after.inputs[0] if softmax_after else node.input(2)) is top_k_node.outputs[0], EXPECTED_FORM)
    if (scores_reader := top_k_node if softmax_after else _producer(top_k_node.inputs[0], "Softmax")) is None:
        raise node.refuse(EXPECTED_FORM)
    scores = Node(scores_reader, node.context).flat(0)
    (top_k,) = Node(top_k_node, node.context).integers(1) or [0]
    node.require(node.flat(0).width == scores.width, "it should have a zero for each expert")
    node.emit([scores.width], lambda outputs: ops.Route(outputs, scores, top_k, normalized=softmax_after is not None))


def _producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """Return the node that computes `value` if it has that operator, or else None."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == op_type else None


def _is_zero(value: ir.Value | None) -> bool:
    """Return whether `value` is a product with a constant zero."""
    product = _producer(value, "Mul")
    return product is not None and any(x and is_constant(x) and not evaluate(x).any() for x in product.inputs)
