"""Match a run of nodes that lowers to one operation, by walking back from its last node."""

from collections.abc import Callable

import onnx_ir as ir

from precast.compiler.graph.fold import evaluate
from precast.compiler.lower.context import Node
from precast.quantize.constants import is_constant

Rule = Callable[[Node], None]

DEFAULTS: dict[str, dict[str, object]] = {
    "TopK": {"axis": -1, "largest": 1, "sorted": 1},
    "ScatterElements": {"axis": 0, "reduction": "none"},
    "GatherElements": {"axis": 0},
    "ReduceSum": {"keepdims": 1, "noop_with_empty_axes": 0},
    "ReduceLogSumExp": {"keepdims": 1, "noop_with_empty_axes": 0},
    "Reshape": {"allowzero": 0},
}
ARITY = {
    "ScatterElements": 3,
    "Shape": 1,
    "Sigmoid": 1,
    "Transpose": 1,
}  # any other operator that is matched has two inputs


class MismatchError(Exception):
    """The nodes are not the pattern that is being looked for."""


class Matcher:
    """Collects the nodes of one match."""

    def __init__(self) -> None:
        self.nodes: set[ir.Node] = set()

    def inputs(self, value: ir.Value, op_type: str, output: int = 0, **attributes: object) -> list[ir.Value]:
        """Return the inputs of the node that computes `value`. Its other attributes must have their defaults."""
        node = value.producer()
        if node is None or not made_by(value, op_type) or value.index() != output:
            raise MismatchError
        defaults = DEFAULTS.get(op_type, {})
        given = {
            name: tuple(x.value) if x.type == ir.AttributeType.INTS else x.value for name, x in node.attributes.items()
        }
        inputs = [x for x in node.inputs if x is not None]
        require(defaults | given == defaults | attributes and len(inputs) == ARITY.get(op_type, 2))
        self.nodes.add(node)
        return inputs

    def require_private(self, last: ir.Node) -> None:
        """Give up the match if another node reads the result of any of its nodes but the last."""
        inner = self.nodes - {last}
        require(all(user in self.nodes for node in inner for value in node.outputs for user in value.consumers()))

    def rules(self, last: ir.Node, rule: Rule) -> dict[ir.Node, Rule]:
        """Return `rule` for the last node, and `skip` for the others, whose results nothing else may read."""
        self.require_private(last)
        return dict.fromkeys(self.nodes, skip) | {last: rule}


def skip(node: Node) -> None:
    """Emit nothing, and accept the node's attributes, which the matcher has checked."""
    for name in node.onnx.attributes:
        node.attribute(name)


def require(condition: bool) -> None:
    """Give up the match unless `condition` holds."""
    if not condition:
        raise MismatchError


def made_by(value: ir.Value, op_type: str) -> bool:
    """Return whether a standard operator of this type computes `value`."""
    node = value.producer()
    return node is not None and (node.domain, node.op_type) == ("", op_type)


def numbers(value: ir.Value) -> list[float]:
    """Return the elements of a value that must be a constant."""
    require(is_constant(value))
    return [float(x) for x in evaluate(value).ravel()]


def number(value: ir.Value) -> float:
    """Return the element of a value that must be a constant with only one."""
    require(len(elements := numbers(value)) == 1)
    return elements[0]
