"""Another exporter's weights, in the smallest of the kernels' formats that keeps their values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from precast.compiler.frontend.onnx.fold import evaluate, is_constant
from precast.compiler.frontend.onnx.patterns import Match
from precast.compiler.frontend.onnx.view import Indices
from precast.quantize.formats import GROUP, count_groups
from precast.quantize.graph import trace

Read = Callable[[], NDArray[Any]]
Type = ir.DataType


@dataclass(frozen=True, eq=False)
class Matrix:
    """Its value is `gain * (codes - zeros) * scales`, or only its codes if it is float. Every part is lazy."""

    name: str
    shape: tuple[int, int]  # outputs, inputs
    parts: dict[str, tuple[Type, Read]]  # codes, scales and zeros, each with a row for each output
    block: int = GROUP
    gain: float = 1.0
    error: float = 0.0  # the most that a scale was rounded by, as a share of the largest

    def rows(self, rows: Indices) -> "Matrix":
        def cut(read: Read) -> Read:
            return lambda: read()[rows]

        parts = {role: (dtype, cut(read)) for role, (dtype, read) in self.parts.items()}
        return replace(self, name=f"{self.name}.from{rows[0]}", shape=(len(rows), self.shape[1]), parts=parts)

    def equals(self, other: "Matrix") -> bool:
        forms = {(x.shape, x.block, x.gain, *(dtype for dtype, _ in x.parts.values())) for x in (self, other)}
        pairs = zip(self.parts.values(), other.parts.values(), strict=True)
        return len(forms) == 1 and all(np.array_equal(own(), others()) for (_, own), (_, others) in pairs)


def read_matrix(match: Match, value: ir.Value, *, transposed: bool) -> Matrix:
    """A constant, which is [inputs, outputs] if `transposed`."""
    match.require(is_constant(value), "its weights should be a constant")
    root, flipped = trace(value)
    transposed ^= flipped
    if (node := root.producer()) and node.op_type == "DequantizeLinear":
        return _dequantized(Match(root, node, {}), transposed)
    array = (read := _reader(root, transposed))()
    match.require(array.ndim == 2, "its weights should have two axes")
    dtype = _narrowest(array)
    return Matrix(str(root.name), array.shape, {"codes": (dtype, lambda: read().astype(dtype.numpy(), copy=False))})


def read_blocks(match: Match, codes: ir.Value, shape: tuple[int, int]) -> Matrix:
    """The weights of `MatMulNBits` or `GatherBlockQuantized`, whose third and fourth inputs are scales and zeros."""
    bits, block, zeros = match.attribute("bits", 4), match.attribute("block_size", 128), match.optional(3)
    match.require(bits in (2, 4, 8), "its weights should have 2, 4 or 8 bits")
    match.require(all(is_constant(x) for x in (codes, *match.node.inputs[2:4]) if x), "its weights should be constant")
    match.require(zeros is None or evaluate(zeros).dtype.itemsize == 1, "its zero points should be whole numbers")
    packed = codes.dtype == Type.UINT8

    def fields(value: ir.Value, count: int) -> NDArray[np.uint8]:
        rows = evaluate(value).reshape(shape[0], -1)
        if not packed:
            return _unsigned(rows)
        return np.stack([rows >> i & (1 << bits) - 1 for i in range(0, 8, bits)], -1).reshape(shape[0], -1)[:, :count]

    groups, middle = -(-shape[1] // block), 0 if codes.dtype == Type.UINT4 else 1 << bits - 1
    return _quantized(
        Matrix(str(codes.name), shape, {}, block),
        bits,
        lambda: fields(codes, shape[1]),
        lambda: evaluate(match["scales"]).reshape(shape[0], groups),
        lambda: fields(zeros, groups) if zeros else np.full((shape[0], groups), middle, np.uint8),
    )


def _dequantized(match: Match, transposed: bool) -> Matrix:
    stored, scales, zeros = match.optional(0), match.optional(1), match.optional(2)
    assert stored is not None and scales is not None
    codes = (read := _reader(stored, transposed))()
    dtype, (outputs, inputs) = Type.from_numpy(codes.dtype), codes.shape
    along_inputs = match.attribute("axis", 1) % 2 == (0 if transposed else 1)
    blocked = match.attribute("block_size", 0)
    match.require(dtype.is_integer() and dtype.bitwidth in (4, 8), "its codes should be integers of 4 or 8 bits")
    match.require(along_inputs == bool(blocked) or evaluate(scales).size == 1, "its scales should go by output")
    block = blocked or inputs

    def by_group(array: NDArray[Any]) -> NDArray[Any]:
        array = (array.T if transposed else array) if blocked else array.reshape(-1, 1)
        return np.broadcast_to(array, (outputs, -(-inputs // block)))

    return _quantized(
        Matrix(str(stored.name), codes.shape, {}, block),
        dtype.bitwidth,
        lambda: _unsigned(read()),
        lambda: by_group(evaluate(scales)),
        lambda: _unsigned(by_group(evaluate(zeros) if zeros else np.zeros_like(evaluate(scales), dtype.numpy()))),
    )


def _quantized(matrix: Matrix, bits: int, codes: Read, scales: Read, zeros: Read) -> Matrix:
    """Give `matrix` these parts, whose codes and zeros are unsigned bytes."""
    block, inputs = matrix.block, matrix.shape[1]
    if (block % GROUP and block < inputs) or (bits == 8 and (zeros() != 128).any()):  # lowering stores these as float32
        wide = (Type.FLOAT, lambda: scales().astype(np.float32))
        return replace(matrix, parts={"codes": (Type.UINT8, codes), "scales": wide, "zeros": (Type.UINT8, zeros)})
    groups = np.arange(count_groups(inputs)) * GROUP // block
    gain, error = _fit_scales(scales().astype(np.float32))
    narrow = (Type.FLOAT16, lambda: (scales().astype(np.float32)[:, groups] / gain).astype(np.float16))
    parts: dict[str, tuple[Type, Read]] = {"codes": (Type.INT8, lambda: codes() ^ np.uint8(128)), "scales": narrow}
    if bits < 8:
        parts |= {"codes": (Type.UINT4, codes), "zeros": (Type.UINT4, lambda: zeros()[:, groups])}
    return replace(matrix, parts=parts, block=GROUP, gain=gain, error=error)


def _fit_scales(scales: NDArray[np.float32]) -> tuple[float, float]:
    """A power of two to take out of scales that are too small or large for float16, and the error that remains."""
    largest = float(np.abs(scales).max()) or 1.0

    def error(gain: float) -> float:
        with np.errstate(over="ignore"):
            return float(np.abs((scales / gain).astype(np.float16) - scales / gain).max()) * gain / largest

    gain = 2.0 ** int(np.frexp(largest)[1])
    return (gain, error(gain)) if 2 * error(gain) < error(1.0) else (1.0, error(1.0))


def _narrowest(array: NDArray[Any]) -> Type:
    """Exporters widen 16-bit checkpoints to float32, which would double the bytes that each token reads."""
    for dtype in (Type.BFLOAT16, Type.FLOAT16):
        with np.errstate(over="ignore"):
            if all(np.array_equal(x.astype(dtype.numpy()).astype(x.dtype), x) for x in (array[:1], array)):
                return dtype
    return Type.FLOAT


def _reader(value: ir.Value, transposed: bool) -> Read:
    return lambda: evaluate(value).T if transposed else evaluate(value)


def _unsigned(codes: NDArray[Any]) -> NDArray[np.uint8]:
    """Signed codes are shifted, which changes nothing if their zero points are too."""
    dtype = Type.from_numpy(codes.dtype)
    return (codes.astype(np.int16) + (1 << dtype.bitwidth - 1 if dtype.is_signed() else 0)).astype(np.uint8)
