"""The state of lowering, and the view of an ONNX node that a rule is given."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.compiler.graph.fold import describe_node, evaluate
from precast.compiler.lower.constants import Constants
from precast.quantize.constants import constant_shape, is_constant
from precast.runtime.errors import ModelError
from precast.targets import ops


@dataclass(frozen=True)
class Activation:
    """An ONNX value of shape [batch, tokens, *shape]. The first two axes become one, and the rest are flattened."""

    rows: ops.Rows
    shape: tuple[int, ...]


class Context:
    """The operations emitted so far, and what each ONNX value has become."""

    def __init__(self, max_context: int, kv_dtype: str) -> None:
        self.max_context = max_context
        self.kv_dtype = kv_dtype
        self.ops: list[ops.Op] = []
        self.constants = Constants()
        self.activations: dict[ir.Value, Activation] = {}
        # The values that hold the positions, each with the RoPE frequencies that it has been multiplied by, if any.
        self.angles: dict[ir.Value | None, ops.Array | None] = {}
        self.caches: dict[ir.Value | None, ops.Cache] = {}  # by the past keys that each stands for
        self._smoothed: dict[ops.Rows, dict[ir.Value, ops.Rows]] = {}

    def new_rows(self, width: int) -> ops.Rows:
        """Return a fresh operand for the output of the next operation."""
        return ops.Rows(f"value{len(self.ops)}", width)

    def input_for(self, rows: ops.Rows, matrix: ops.MatrixOperand) -> ops.Rows:
        """Return `rows`, or a copy if they already meet a matrix with other smoothing scales than this one's.

        A kernel smooths its input once, and passes only join matmuls of one input.
        """
        if (smoothing := self.constants.origins[matrix].smoothing) is None:
            return rows
        by_smoothing = self._smoothed.setdefault(rows, {smoothing: rows})
        if smoothing not in by_smoothing:
            by_smoothing[smoothing] = self.new_rows(rows.width)
            self.ops.append(ops.Map((by_smoothing[smoothing],), rows))
        return by_smoothing[smoothing]


class Node:
    """One ONNX node, with accessors that refuse whatever a rule does not expect."""

    def __init__(self, node: ir.Node, context: Context) -> None:
        self.onnx = node
        self.context = context
        self._unread = set(node.attributes)

    def refuse(self, reason: str) -> ModelError:
        """Return the error to raise for a node that cannot be lowered."""
        return ModelError(
            f"Cannot lower {describe_node(self.onnx)}: {reason}. docs/models.md lists the ONNX that Precast takes."
        )

    def require(self, condition: object, reason: str) -> None:
        """Refuse the node unless `condition` holds."""
        if not condition:
            raise self.refuse(reason)

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute's value, and record that the rule takes account of it."""
        self._unread.discard(name)
        return self.peek(name, default)

    def peek(self, name: str, default: Any = None) -> Any:
        """Return an attribute's value without recording it as read.

        A float is cut to float32, as a file would hold it, so that saving a graph changes nothing.
        """
        value = self.onnx.attributes[name].value if name in self.onnx.attributes else default
        return float(np.float32(value)) if isinstance(value, float) else value

    def require_attributes_read(self) -> None:
        """Refuse the node if the rule never read one of its attributes, which would be silently ignored."""
        self.require(not self._unread, f"its attribute {', '.join(sorted(self._unread))} is not implemented")

    def input(self, number: int) -> ir.Value | None:
        """Return an input, or None if it is left out."""
        return self.onnx.inputs[number] if number < len(self.onnx.inputs) else None

    def is_graph_input(self, number: int, name: str | None = None) -> bool:
        """Return whether an input is an input of the graph, under `name` if one is given."""
        value = self.input(number)
        return value is not None and value.is_graph_input() and name in (None, value.name)

    def is_activation(self, number: int) -> bool:
        """Return whether an input is computed from the tokens."""
        return self.input(number) in self.context.activations

    def activation(self, number: int) -> Activation:
        """Return an input that must be computed from the tokens."""
        if (value := self.input(number)) is None or value not in self.context.activations:
            raise self.refuse(f"input {number} should be computed from the embedding of input_ids")
        return self.context.activations[value]

    def flat(self, number: int) -> ops.Rows:
        """Return an input that must be an activation of shape [batch, tokens, features]."""
        activation = self.activation(number)
        self.require(len(activation.shape) == 1, f"input {number} should have three axes")
        return activation.rows

    def constant(self, number: int) -> ir.Value:
        """Return an input that must be known at compile time."""
        if (value := self.input(number)) is None or not is_constant(value):
            raise self.refuse(f"input {number} should be a constant")
        return value

    def integers(self, number: int) -> list[int] | None:
        """Return the values of an optional constant input, such as a shape or axes."""
        return None if self.input(number) is None else [int(x) for x in evaluate(self.constant(number)).ravel()]

    def matrix(self, number: int, *, transposed: bool) -> ops.MatrixOperand:
        """Return the operand for an input that must be a constant with two axes."""
        self.require(len(constant_shape(self.constant(number))) == 2, f"input {number} should have two axes")
        return self.context.constants.matrix(self.constant(number), transposed=transposed)

    def feature_shape(self, number: int, rank: int) -> tuple[int, ...]:
        """Return an input's shape for one token, as broadcast against activations with `rank` feature axes."""
        if self.is_activation(number):
            self.require(
                len(self.activation(number).shape) == rank, "its inputs should have as many axes as each other"
            )
            return self.activation(number).shape
        shape = constant_shape(self.constant(number))
        leading = shape[: max(len(shape) - rank, 0)]
        self.require(len(leading) <= 2 and math.prod(leading) == 1, f"input {number} should not vary along the tokens")
        return (1,) * (rank - len(shape)) + shape[len(leading) :]

    def broadcast(self, number: int, shape: tuple[int, ...]) -> ops.Array:
        """Return the operand for a constant input, broadcast to `shape` and flattened."""
        own = self.feature_shape(number, len(shape))
        self.require(all(a in (1, b) for a, b in zip(own, shape, strict=True)), f"input {number} has the wrong shape")
        return self.context.constants.array(self.constant(number), shape)

    def feature_axis(self, axis: int, rank: int) -> int:
        """Return an ONNX axis's index among the `rank` feature axes.

        The batch and token axes are refused, since a step mixes the tokens of many requests along them.
        """
        counted = axis + rank if axis < 0 else axis - 2
        self.require(0 <= counted < rank, "it works across tokens, which only Attention may do")
        return counted

    def emit(self, shape: Sequence[int], make: Callable[[tuple[ops.Rows]], ops.Op], output: int = 0) -> None:
        """Append the operation `make(outputs)`, and bind the node's output number `output` to its result."""
        rows = self.context.new_rows(math.prod(shape))
        self.context.ops.append(make((rows,)))
        self.alias(Activation(rows, tuple(shape)), output)

    def alias(self, activation: Activation, output: int = 0) -> None:
        """Bind the node's output number `output` to an activation that is already computed."""
        self.context.activations[self.onnx.outputs[output]] = activation
