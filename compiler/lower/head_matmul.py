"""Lower a product in which each head has a matrix of its own to one `HeadLinear`.

    Einsum("bthi,hoi->btho", x, Reshape(matrix, Concat(Shape(x)[2:3], [outputs, inputs])))

The matrix is [heads * outputs, inputs], so that it quantizes like any other. Its new shape is computed from `x`, which
keeps constant folding from widening it to float32.
"""

from contextlib import suppress

import onnx_ir as ir

from precast.compiler.lower.context import Node
from precast.compiler.lower.matching import Matcher, MismatchError, Rule, numbers, require, skip
from precast.quantize.constants import constant_shape, is_constant
from precast.targets import ops
from precast.targets.layout.arrays import PANEL


def find_rules(graph: ir.Graph) -> dict[ir.Node, Rule]:
    """Return a rule for each node of such products. Only the `Einsum` emits anything."""
    rules: dict[ir.Node, Rule] = {}
    for node in graph:
        if node.op_type == "Einsum":
            with suppress(MismatchError):
                rules |= _match(node)
    return rules


def _match(last: ir.Node) -> dict[ir.Node, Rule]:
    matcher = Matcher()
    x, by_head = matcher.inputs(last.outputs[0], "Einsum", equation="bthi,hoi->btho")
    weight, shape = matcher.inputs(by_head, "Reshape")
    count, sizes = matcher.inputs(shape, "Concat", axis=0)
    require(matcher.inputs(count, "Shape", start=2, end=3)[0] is x and is_constant(weight) and len(numbers(sizes)) == 2)
    outputs, inputs = map(int, numbers(sizes))

    def emit(node: Node) -> None:
        skip(node)
        activation = node.activation(0)
        heads = activation.shape[0]
        fits = activation.shape == (heads, inputs) and constant_shape(weight) == (heads * outputs, inputs)
        node.require(fits, f"its matrix should be [{heads} * {outputs}, {inputs}], and each head have {inputs} inputs")
        node.require(outputs % PANEL == 0, f"each head's outputs should be a multiple of {PANEL}")
        matrix = node.context.constants.matrix(weight, transposed=False)
        node.emit([heads, outputs], lambda rows: ops.HeadLinear(rows, activation.rows, matrix, heads))

    return matcher.rules(last, emit)
