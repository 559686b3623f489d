"""Lower RoPE's angles: `Cos` and `Sin` of `Mul(Cast(Unsqueeze(position_ids)), frequencies)`.

Only the `Cos` and the `Sin` become operations, as does a `Floor` in their place, which counts whole periods. The nodes
before them are noted in `Context.angles`.
"""

from collections.abc import Callable

import onnx_ir as ir

from precast.compiler.lower.context import Node
from precast.quantize.constants import constant_shape
from precast.targets import ops

EXPECTED_FORM = "position_ids should go through Unsqueeze, Cast to float, Mul by a vector, and then Cos, Sin or Floor"


def find_rule(node: Node) -> Callable[[Node], None] | None:
    """Return the rule for a node that computes RoPE's angles, or None for any other node."""
    if node.onnx.op_type == "Unsqueeze" and node.is_graph_input(0, "position_ids"):
        return _unsqueeze
    if any(x in node.context.angles for x in node.onnx.inputs):
        node.require(node.onnx.op_type in _RULES, EXPECTED_FORM)
        return _RULES[node.onnx.op_type]
    return None


def _unsqueeze(node: Node) -> None:
    node.require(node.integers(1) in ([-1], [2]), "it should add a last axis")
    node.context.angles[node.onnx.outputs[0]] = None


def _cast(node: Node) -> None:
    node.attribute("saturate")
    node.require(node.attribute("to") == ir.DataType.FLOAT, EXPECTED_FORM)
    node.context.angles[node.onnx.outputs[0]] = node.context.angles[node.input(0)]


def _multiply(node: Node) -> None:
    positions_first = node.input(0) in node.context.angles
    positions = node.input(0 if positions_first else 1)
    frequencies = node.constant(1 if positions_first else 0)
    is_vector = frequencies.dtype in (None, ir.DataType.FLOAT) and len(constant_shape(frequencies)) == 1
    node.require(node.context.angles[positions] is None and is_vector, EXPECTED_FORM)
    node.context.angles[node.onnx.outputs[0]] = node.context.constants.array(frequencies)


def _sinusoid(node: Node) -> None:
    if (frequencies := node.context.angles[node.input(0)]) is None:
        raise node.refuse(EXPECTED_FORM)
    node.emit(frequencies.shape, lambda outputs: ops.Sinusoid(outputs, node.onnx.op_type, frequencies))


_RULES = {"Cast": _cast, "Mul": _multiply, "Cos": _sinusoid, "Sin": _sinusoid, "Floor": _sinusoid}
