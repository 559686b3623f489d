"""Find a tree of nodes behind a value.

A pattern is `(operator, *patterns of its first inputs)`, a name that stands for the same value wherever it appears, or
a number that a constant must equal. `Add` and `Mul` match either way round, and casts between floats are not seen.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from precast.compiler.frontend.onnx.probe import unsupported
from precast.compiler.graph.fold import evaluate
from precast.quantize.constants import is_constant

Pattern: TypeAlias = "str | float | tuple[Pattern, ...]"
Bound = dict[str, ir.Value]


@dataclass(frozen=True)
class Match:
    """Where a pattern was found. `match[name]` is what a name stands for, or the output of that operator in it."""

    value: ir.Value
    node: ir.Node
    bound: Bound

    def __getitem__(self, name: str) -> ir.Value:
        return self.bound[name]

    def optional(self, number: int) -> ir.Value | None:
        """Return an input of the pattern's last node, or None if it is left out."""
        return self.node.inputs[number] if number < len(self.node.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute of the pattern's last node, or `default`."""
        return self.node.attributes[name].value if name in self.node.attributes else default

    def require(self, condition: object, reason: str) -> None:
        """Refuse the last node unless `condition` holds."""
        if not condition:
            raise unsupported(self.node, reason)


def find(pattern: Pattern, value: ir.Value) -> Iterator[Match]:
    """Yield each way in which the pattern ends at `value`."""
    value = uncast(value)
    if node := value.producer():
        yield from (Match(value, node, bound) for bound in _bind(pattern, value, {}))


def uncast(value: ir.Value) -> ir.Value:
    """Look back through nodes that change only precision, since plans compute in float32 throughout."""
    while (node := value.producer()) and node.inputs and (source := node.inputs[0]) and not is_constant(value):
        to_float = node.op_type == "Cast" and ir.DataType(node.attributes["to"].as_int()).is_floating_point()
        if not (to_float or node.op_type in ("Identity", "Dropout")):
            break
        value = source
    return value


def _bind(pattern: Pattern, value: ir.Value | None, bound: Bound) -> Iterator[Bound]:
    if value is None:
        return
    value = uncast(value)
    if isinstance(pattern, str):
        if bound.get(pattern, value) is value:
            yield bound | {pattern: value}
    elif not isinstance(pattern, tuple):
        if is_constant(value) and (array := evaluate(value)).size == 1 and math.isclose(array.item(), pattern):
            yield bound
    elif (node := value.producer()) and node.op_type == pattern[0] and len(node.inputs) >= len(pattern) - 1:
        for inputs in (node.inputs, node.inputs[::-1]) if node.op_type in ("Add", "Mul") else (node.inputs,):
            yield from _bind_each(pattern[1:], inputs, bound | {node.op_type: value})


def _bind_each(patterns: Sequence[Pattern], values: Sequence[ir.Value | None], bound: Bound) -> Iterator[Bound]:
    if not patterns:
        yield bound
        return
    for partial in _bind(patterns[0], values[0], bound):
        yield from _bind_each(patterns[1:], values[1:], partial)
