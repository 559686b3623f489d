"""Turn the graph's constants into kernel operands, and record how to read each one's values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.compiler.graph.fold import evaluate
from precast.compiler.graph.weights import find_initializers
from precast.quantize.constants import constant_shape
from precast.quantize.formats import FLOAT32
from precast.quantize.graph import trace
from precast.quantize.weight import Weight
from precast.targets import ops


@dataclass(frozen=True)
class Origin:
    """How to read a constant. The constant holds all of its `initializers`, so a plan's graph can leave them out."""

    read: Callable[[], Weight]
    initializers: tuple[ir.Value, ...] = ()
    transposed: bool = False
    smoothing: ir.Value | None = None  # of a rotated weight


class Constants:
    """A table with one operand for each constant, however many nodes use it."""

    def __init__(self) -> None:
        self.origins: dict[ops.Array | ops.MatrixOperand, Origin] = {}
        self._operands: dict[object, Any] = {}

    def array(self, value: ir.Value, spread_over: tuple[int, ...] | None = None) -> ops.Array:
        """Return the operand for a float32 constant, broadcast to `spread_over` and flattened if that is given."""
        if (value, spread_over) not in self._operands:
            shape = constant_shape(value) if spread_over is None else (math.prod(spread_over),)

            def read() -> Weight:
                array = evaluate(value).astype(np.float32)
                if spread_over is not None:
                    array = np.broadcast_to(array.reshape(array.shape[-len(spread_over) :]), spread_over)
                return Weight.of(FLOAT32, np.ascontiguousarray(array).reshape(shape))

            tensor = value.const_value
            whole = tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.shape.numpy() == shape
            operand = self._operands[value, spread_over] = ops.Array(f"constant{len(self._operands)}", shape)
            self.origins[operand] = Origin(read, (value,) if whole else ())
        found: ops.Array = self._operands[value, spread_over]
        return found

    def matrix(self, value: ir.Value, *, transposed: bool) -> ops.MatrixOperand:
        """Return the operand for a weight matrix: [inputs, outputs] if `transposed`, else [outputs, inputs]."""
        root, flipped = trace(value)
        transposed ^= flipped
        if (root, transposed) not in self._operands:
            stored = find_initializers(root, transposed)
            format = stored.format if stored else FLOAT32
            segments = stored.segments if stored else 1
            rows, columns = constant_shape(root)
            outputs, inputs = (columns, rows) if transposed else (rows, columns)
            operand = ops.MatrixOperand(f"constant{len(self._operands)}", format, outputs, inputs, segments)

            def compute() -> Weight:
                array = evaluate(root).astype(np.float32)
                return Weight.of(FLOAT32, array.T if transposed else array)

            self._operands[root, transposed] = operand
            self.origins[operand] = (
                Origin(stored.load, stored.values, transposed, stored.smoothing)
                if stored
                else Origin(compute, (), transposed)
            )
        found: ops.MatrixOperand = self._operands[root, transposed]
        return found
