"""The nodes that widen a weight which has two levels of scales, or mins, and the reader of those nodes.

    scales = DequantizeLinear(steps, scales)     if it has steps, and its mins likewise
    weight = DequantizeLinear(codes, scales)
    weight = Sub(weight, DequantizeLinear(ConstantOfShape(1), mins))     if it has mins

A zero point must be an integer, so a min cannot be one. Dequantizing ones repeats it along its run.
"""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from precast.compiler.graph.fold import evaluate
from precast.quantize.constants import constant_shape, is_constant
from precast.quantize.formats import FORMAT_LABEL, Format
from precast.quantize.graph import trace
from precast.quantize.weight import Weight

ONE = np.ones(1, np.int8)


class _MismatchError(Exception):
    """The nodes are not those that `write_nodes` writes."""


def needs_nodes(format: Format) -> bool:
    """Whether a grouped format takes more than one `DequantizeLinear`."""
    return format.has_mins or format.step_type is not None


def write_nodes(
    graph: ir.Graph, op: Callable[..., ir.Value], weight: Weight, parts: Mapping[str, ir.Value], axis: int
) -> ir.Value:
    """Return the weight in float32, given its parts with their inputs along `axis`. `op` adds a node."""
    format = weight.format

    def dequantize(role: str, codes: ir.Value, scales: ir.Value, block_size: int) -> ir.Value:
        return op(role, "DequantizeLinear", [codes, scales], axis=axis, block_size=block_size)

    def by_run(role: str, steps: str) -> ir.Value:
        if steps not in parts:
            return parts[role]
        return dequantize(f"run_{role}", parts[steps], parts[role], _runs_in_span(weight))

    scaled = dequantize("dequantized", parts["codes"], by_run("scales", "steps"), format.run)
    if not format.has_mins:
        return scaled
    sizes = ir.Tensor(np.array(constant_shape(parts["codes"]), np.int64), name=f"{parts['codes'].name}.shape")
    graph.register_initializer(shape := ir.val(sizes.name, sizes.dtype, (2,), const_value=sizes))
    ones = op("ones", "ConstantOfShape", [shape], value=ir.Tensor(ONE))
    return op("lowered", "Sub", [scaled, dequantize("each_min", ones, by_run("mins", "min_steps"), format.run)])


def find_parts(root: ir.Value, format: Format, axis: int) -> tuple[ir.Value, ...] | None:
    """Return the initializers of such nodes in the order of `Weight.parts`, or None if an edit has changed them."""
    try:
        return _match(root, format, axis)
    except _MismatchError:
        return None


def _match(root: ir.Value, format: Format, axis: int) -> tuple[ir.Value, ...]:
    def dequantized(value: ir.Value, block_size: int) -> list[ir.Value]:
        node, operands = _made_by(value, "DequantizeLinear", 2)
        _require(node.attributes.get_int("axis", 1) % 2 == axis and node.attributes.get_int("block_size") == block_size)
        return operands

    def oriented(value: ir.Value) -> tuple[int, ...]:
        return constant_shape(value)[:: 1 if axis else -1]

    scaled, *each_min = _made_by(root, "Sub", 2)[1] if format.has_mins else [root]
    codes, *levels = dequantized(scaled, format.run)
    for value in each_min:
        ones, mins = dequantized(value, format.run)
        node, (shape,) = _made_by(ones, "ConstantOfShape", 1)
        filler = node.attributes.get_tensor("value")
        _require(filler is not None and np.array_equal(filler.numpy(), ONE))
        _require(is_constant(shape) and tuple(evaluate(shape)) == constant_shape(codes))
        levels.append(mins)
    segments = 1 if format.span else oriented(_made_by(levels[0], "DequantizeLinear", 2)[1][1])[-1]
    expected = Weight.deferred(format, oriented(codes), NotImplemented, segments)  # only its shapes are used
    parts = [codes]
    for level in levels:
        parts += dequantized(level, _runs_in_span(expected))[::-1] if format.step_type else [level]
    traced = [trace(part) for part in parts]
    _require(not any(flipped or part.producer() for part, flipped in traced))
    _require([oriented(part) for part, _ in traced] == list(expected.part_shapes.values()))
    return tuple(part for part, _ in traced)


def _runs_in_span(weight: Weight) -> int:
    format = weight.format
    return format.span // format.run if format.span else weight.part_shapes["steps"][1] // weight.segments


def _made_by(value: ir.Value, op_type: str, count: int) -> tuple[ir.Node, list[ir.Value]]:
    node = value.producer()
    if node is None:
        raise _MismatchError
    operands = list(filter(None, node.inputs))
    _require(node.op_type == op_type and len(operands) == count and FORMAT_LABEL in node.metadata_props)
    return node, operands


def _require(condition: bool) -> None:
    if not condition:
        raise _MismatchError
