"""The graph's constants as kernel operands, and where each one's numbers come from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from precast.compiler.frontend.onnx.fold import evaluate
from precast.compiler.graph.onnx_file import tensor_of
from precast.quantize.formats import GROUP, Weights, count_groups
from precast.quantize.graph import CODE_TYPES, FLOAT_TYPES, trace
from precast.targets import ops


@dataclass(frozen=True)
class Origin:
    """How to read a constant. It holds its `initializers` whole, so a plan's graph need not."""

    read: Callable[[], Weights]
    initializers: tuple[ir.Value, ...] = ()
    transposed: bool = False


class Constants:
    """Makes one operand for each constant, however many nodes use it."""

    def __init__(self) -> None:
        self.origins: dict[ops.Array | ops.Matrix, Origin] = {}
        self._operands: dict[object, Any] = {}

    def array(self, value: ir.Value, spread_over: tuple[int, ...] | None = None) -> ops.Array:
        """A constant as it is, or broadcast to a shape and flattened."""
        if (value, spread_over) not in self._operands:
            shape = constant_shape(value) if spread_over is None else (math.prod(spread_over),)

            def read() -> Weights:
                array = evaluate(value).astype(np.float32)
                if spread_over is not None:
                    array = np.broadcast_to(array.reshape(array.shape[-len(spread_over) :]), spread_over)
                return Weights(np.ascontiguousarray(array).reshape(shape))

            tensor = value.const_value
            whole = tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.shape.numpy() == shape
            operand = self._operands[value, spread_over] = ops.Array(f"constant{len(self._operands)}", shape)
            self.origins[operand] = Origin(read, (value,) if whole else ())
        found: ops.Array = self._operands[value, spread_over]
        return found

    def matrix(self, value: ir.Value, *, transposed: bool) -> ops.Matrix:
        """A two-dimensional constant, which is [inputs, outputs] if `transposed` and else [outputs, inputs]."""
        root, flipped = trace(value)
        transposed ^= flipped
        if (root, transposed) not in self._operands:
            format, parts = stored_form(root, transposed) or ("float32", ())
            rows, columns = constant_shape(root)
            outputs, inputs = (columns, rows) if transposed else (rows, columns)
            operand = ops.Matrix(f"constant{len(self._operands)}", format, outputs, inputs)

            def read() -> Weights:
                arrays = [tensor_of(part).numpy() for part in parts] or [evaluate(root).astype(np.float32)]
                arrays = [array.view(np.uint8) if array.dtype.name == "uint4" else array for array in arrays]
                return Weights(*(array.T if transposed else array for array in arrays))

            self._operands[root, transposed] = operand
            self.origins[operand] = Origin(read, parts, transposed)
        found: ops.Matrix = self._operands[root, transposed]
        return found


def constant_shape(value: ir.Value) -> tuple[int, ...]:
    """Without reading the constant."""
    node = value.producer()
    if node is None:
        return tuple(tensor_of(value).shape.numpy())
    assert node.inputs[0] is not None
    shape = constant_shape(node.inputs[0])
    if node.op_type == "Transpose":
        return tuple(shape[axis] for axis in node.attributes.get_ints("perm", range(len(shape))[::-1]))
    return shape


def stored_form(root: ir.Value, transposed: bool) -> tuple[str, tuple[ir.Value, ...]] | None:
    """The format that holds this matrix exactly, with its initializers, or None if it has to be computed."""
    node = root.producer()
    if node is None:
        return (FLOAT_TYPES[tensor_of(root).dtype], (root,)) if tensor_of(root).dtype in FLOAT_TYPES else None
    axis, attributes = 0 if transposed else 1, node.attributes
    if node.op_type != "DequantizeLinear" or attributes.get_int("block_size") != GROUP:
        return None
    traced = [trace(x) for x in node.inputs if x is not None]
    parts = tuple(part for part, _ in traced)
    if attributes.get_int("axis", 1) % 2 != axis or any(flipped or part.producer() for part, flipped in traced):
        return None
    groups = tuple(count_groups(extent) if i == axis else extent for i, extent in enumerate(constant_shape(root)))
    if any(constant_shape(part) != groups for part in parts[1:]):
        return None
    types = [tensor_of(part).dtype for part in parts]
    for format, code_type in CODE_TYPES.items():
        if types == [code_type, ir.DataType.FLOAT16, *([code_type] if format == "int4" else [])]:
            return format, parts
    return None
