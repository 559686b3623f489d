"""Lower attention sinks: a learned score for each head, which joins the softmax but has no value.

The keys then keep `sigmoid(logsumexp(scores) - sink)` of the weight, and the graph multiplies each head's result by
that. `Attention` gives the scores as its fourth output. The kernels only add a term to the softmax's denominator.
"""

from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from precast.compiler.lower.context import Activation, Node
from precast.compiler.lower.matching import Matcher, MismatchError, Rule, made_by, numbers, require, skip
from precast.compiler.lower.rules import RULES
from precast.quantize.constants import constant_shape, is_constant
from precast.targets import ops

SCORES = 3  # which output of `Attention` they are
MASKED_SCORES = 2  # its `qk_matmul_output_mode` for scores as the softmax reads them


def find_rules(graph: ir.Graph) -> dict[ir.Node, Rule]:
    """Return a rule for each `Attention` that has sinks, and for the nodes that apply them."""
    rules: dict[ir.Node, Rule] = {}
    for node in graph:
        if node.op_type == "Mul" and (first := node.inputs[0]) is not None and made_by(first, "Reshape"):
            with suppress(MismatchError):
                rules |= _match(node)
    return rules


def _match(last: ir.Node) -> dict[ir.Node, Rule]:
    matcher = Matcher()
    by_head, share = matcher.inputs(last.outputs[0], "Mul")
    attended, shape = matcher.inputs(by_head, "Reshape")
    by_token, sinks = matcher.inputs(matcher.inputs(share, "Sigmoid")[0], "Sub")
    scores, axes = matcher.inputs(matcher.inputs(by_token, "Transpose", perm=(0, 2, 1, 3))[0], "ReduceLogSumExp")
    attention = attended.producer()
    if attention is None or not made_by(attended, "Attention") or scores.producer() is not attention:
        raise MismatchError
    require((attended.index(), scores.index()) == (0, SCORES) and len(attended.uses()) == len(scores.uses()) == 1)
    heads = attention.attributes.get_int("q_num_heads", 0)
    sizes = [int(size) for size in numbers(shape)]
    require(numbers(axes) == [-1] and sizes[:-1] == [0, 0, heads] and is_constant(sinks))
    require(constant_shape(sinks) == (heads, 1))

    def attend(node: Node) -> None:
        node.require(node.attribute("qk_matmul_output_mode") == MASKED_SCORES, "its sinks should join masked scores")
        RULES["Attention"](node)
        op = node.context.ops[-1]
        assert isinstance(op, ops.Attend)
        node.context.ops[-1] = replace(op, sinks=node.context.constants.array(sinks, (heads, 1)))

    def weight(node: Node) -> None:
        skip(node)
        rows = node.context.activations[attended].rows
        node.alias(Activation(rows, (heads, rows.width // heads)))

    return matcher.rules(last, weight) | {attention: attend}
