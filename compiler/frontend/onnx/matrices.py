"""Read another exporter's weights into the smallest of the kernels' formats that keeps their values."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx.patterns import Match
from precast.compiler.graph.fold import evaluate
from precast.compiler.graph.foreign_weights import (
    Conversion,
    as_unsigned,
    convert,
    integer_weight,
    read_dequantize_linear,
    unpack_fields,
)
from precast.quantize.constants import is_constant
from precast.quantize.formats import UNPACKED, format_of
from precast.quantize.graph import trace
from precast.quantize.weight import Weight


def read_matrix(match: Match, value: ir.Value, *, transposed: bool) -> Conversion:
    """Read a constant, which is [inputs, outputs] if `transposed`."""
    match.require(is_constant(value), "its weights should be a constant")
    root, flipped = trace(value)
    transposed ^= flipped
    if (node := root.producer()) and node.op_type == "DequantizeLinear":
        foreign = read_dequantize_linear(node, transposed)
        Match(root, node, {}).require(foreign, "its codes should have 4 or 8 bits, and its scales should go by output")
        assert foreign is not None and node.inputs[0] is not None
        return _convert(str(node.inputs[0].name), foreign)

    def read() -> NDArray[Any]:
        return evaluate(root).T if transposed else evaluate(root)

    array = read()
    match.require(array.ndim == 2, "its weights should have two axes")
    format = format_of(_narrowest_type(array))
    return Conversion(str(root.name), Weight(format, array.shape, lambda: read().astype(format.code_dtype, copy=False)))


def read_blocks(match: Match, codes: ir.Value, shape: tuple[int, int]) -> Conversion:
    """Read the weights of `MatMulNBits` or `GatherBlockQuantized`, whose next inputs are scales and zero points."""
    bits = match.attribute("bits", 4)
    block_size = match.attribute("block_size", 128)
    zeros = match.optional(3)
    match.require(bits in (2, 4, 8), "its weights should have 2, 4 or 8 bits")
    match.require(all(is_constant(x) for x in (codes, *match.node.inputs[2:4]) if x), "its weights should be constant")
    match.require(zeros is None or evaluate(zeros).dtype.itemsize == 1, "its zero points should be whole numbers")
    outputs, inputs = shape
    groups = math.ceil(inputs / block_size)
    default_zero = 0 if codes.dtype == ir.DataType.UINT4 else 1 << bits - 1

    def fields(value: ir.Value, count: int) -> NDArray[np.uint8]:
        rows = evaluate(value).reshape(outputs, -1)
        return unpack_fields(rows, bits)[:, :count] if codes.dtype == ir.DataType.UINT8 else as_unsigned(rows)

    foreign = integer_weight(
        bits,
        shape,
        lambda: fields(codes, inputs),
        lambda: evaluate(match["scales"]).reshape(outputs, groups),
        lambda: fields(zeros, groups) if zeros else np.full((outputs, groups), default_zero, np.uint8),
        np.arange(inputs) // block_size,
    )
    return _convert(str(codes.name), foreign)


def take_outputs(matrix: Conversion, rows: NDArray[Any]) -> Conversion:
    """Return the part of a fused projection that has these rows."""
    return replace(matrix, name=f"{matrix.name}.from{rows[0]}", weight=matrix.weight.take_outputs(rows))


def are_equal(first: Conversion, second: Conversion) -> bool:
    """Whether two matrices hold the same numbers. Their parts are read only if all else agrees."""
    forms = {(x.weight.format, x.weight.shape, x.weight.groups.tobytes(), x.tensor_scale) for x in (first, second)}
    pairs = zip(first.weight.parts.values(), second.weight.parts.values(), strict=True)
    return len(forms) == 1 and all(np.array_equal(own(), other()) for own, other in pairs)


def _convert(name: str, foreign: Weight) -> Conversion:
    """Convert a weight, unless no kernel could read it. The head may share it with the embedding, which is a table."""
    if foreign.format == UNPACKED:
        return Conversion(name, replace(foreign, scales=lambda: foreign.parts["scales"]().astype(np.float32)))
    return convert(name, foreign, scale_each_output=False)


def _narrowest_type(array: NDArray[Any]) -> ir.DataType:
    """Return the narrowest float type that holds every value, since exporters widen 16-bit checkpoints to float32."""
    for dtype in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16):
        with np.errstate(over="ignore"):
            if all(np.array_equal(x.astype(dtype.numpy()).astype(x.dtype), x) for x in (array[:1], array)):
                return dtype
    return ir.DataType.FLOAT
