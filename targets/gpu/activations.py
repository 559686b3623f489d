"""A matmul's input, in the type that the tensor cores multiply its weights by.

    codes     [row, inputs]   filled with zeros to whole blocks of 64
    factors   [row]           float32: what restores a row's magnitude, with the norm's divisor

    INT8      for rotated weights: smoothed, rotated and rounded, as on a CPU
    FLOAT16   with the middle two of each four inputs swapped, which is how pairs of weights come out of a word
    FLOAT8    two codes an input, the second for what the first leaves over, since one has only four bits of precision.
              A block is [part, group, first or second, 8 inputs], so that a part holds 8 inputs of each group

Each row is scaled by its own largest value, so it fits however large the residual has grown.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from onnx_ir import DataType
from tvm import tirx

from precast.quantize.formats import GROUP, Format
from precast.quantize.rotation import BLOCK, count_blocks
from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.loads import e4m3_value
from precast.targets.codegen.tir import (
    ABSMAX_EPSILON,
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    cast,
    index,
    let,
    load,
    loop,
    magnitude_bits,
    opaque,
    splat,
    store,
    when,
)
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, unrolled
from precast.targets.gpu.fragments import Element
from precast.targets.gpu.rotated import HADAMARD_SCALE, hadamard
from precast.targets.gpu.rowwise import block_reduce, inverse_rms
from precast.targets.layout.tiling import ceil_div

LARGEST_CODES = {Element.INT8: 127.0, Element.FLOAT16: 1024.0, Element.FLOAT8: 448.0}
INPUT_BYTES = {Element.INT8: 1, Element.FLOAT16: 2, Element.FLOAT8: 2}
MAX_UNROLLED_TURNS = 32  # a longer row is kept in local memory, rather than registers


def element_of(format: Format, vendor: Vendor) -> Element:
    """Return the type in which weights of a format are multiplied."""
    if format.is_rotated:
        return Element.INT8
    return Element.FLOAT8 if vendor.has_float8 and format.code_type == DataType.FLOAT8E4M3FN else Element.FLOAT16


@dataclass(frozen=True)
class Activations:
    """The rows of one input, prepared for the matrices whose element is `element`. `matrix` is one of those."""

    element: Element
    matrix: ops.MatrixOperand
    codes: Buffer
    factors: Buffer

    @staticmethod
    def types(element: Element, rows: int, inputs: int) -> list[TensorType]:
        """Return the types of the scratch that holds `codes` and `factors`."""
        width = count_blocks(inputs) * BLOCK * (2 if element is Element.FLOAT8 else 1)
        dtype = "float16" if element is Element.FLOAT16 else "int8"
        return [TensorType((rows, width), dtype), TensorType((rows,), "float32")]

    def write(self, args: Arguments, thread: Thread, rows: Buffer, norm: ops.Norm | None, expert: Expr) -> None:
        """Prepare the row that has this block's index, with a warp for each block of inputs."""
        row = thread.block[0]
        width = self.matrix.inputs
        turns = ceil_div(count_blocks(width) * WARP_SIZE, thread.count)
        is_rotated = self.element is Element.INT8
        kept = allocate((turns, 2), "float32")
        squares = Variable(splat(0.0, 1))
        largest = Variable(splat(0, 1, "int32"))

        def weighted(i: Expr) -> Expr:
            inside = let(tirx.min(i, index(width - 1)))
            x = let(tirx.Select(i < width, let(load(rows, row, inside)), splat(0.0, 1)))
            if norm:
                squares.set(squares.get() + x * x)
                x *= load(args[norm.scale], inside)
            return x * cast("float32", load(args.packed(self.matrix)[-1], expert, inside)) if is_rotated else x

        with _each_pair(thread, turns) as (turn, inputs):
            pair = list(map(weighted, inputs))
            for half, value in enumerate(hadamard(thread, pair) if is_rotated else pair):
                store(kept, turn, half, value=value)
                largest.set(tirx.max(largest.get(), magnitude_bits(load(kept, turn, half))))
        absmax = let(bitcast("float32", block_reduce(thread, tirx.max, largest.get())) + splat(ABSMAX_EPSILON, 1))
        factor = absmax * splat((HADAMARD_SCALE if is_rotated else 1) / LARGEST_CODES[self.element], 1)
        if norm:
            factor *= inverse_rms(block_reduce(thread, tirx.Add, squares.get()), norm)
        with when(thread.number == 0):
            store(self.factors, row, value=factor)
        stretch = opaque(splat(LARGEST_CODES[self.element], 1) / absmax)
        with _each_pair(thread, turns) as (turn, inputs), when(inputs[0] < count_blocks(width) * BLOCK):
            for half, i in enumerate(inputs):
                self._store(row, i, let(load(kept, turn, half) * stretch))

    def _store(self, row: Expr, i: Expr, value: Expr) -> None:
        if self.element is Element.INT8:
            store(self.codes, row, i, value=cast("int8", cast("int32", tirx.nearbyint(value))))
        elif self.element is Element.FLOAT16:
            store(self.codes, row, i // 4 * 4 + i % 2 * 2 + i // 2 % 2, value=cast("float16", value))
        else:
            place = let(i // BLOCK * 2 * BLOCK + i % GROUP // 8 * 32 + i // GROUP % 2 * 16 + i % 8)
            first = _nearest_e4m3(value)
            for offset, code in ((0, first), (8, _nearest_e4m3(value - e4m3_value(first, 0)))):
                store(self.codes, row, place + offset, value=cast("int8", code))


@contextmanager
def _each_pair(thread: Thread, turns: int) -> Iterator[tuple[Expr, list[Expr]]]:
    """Loop over a thread's turns, yielding each one's number and its two inputs, which may be past the row's end."""
    with unrolled(turns) if turns <= MAX_UNROLLED_TURNS else loop(turns) as turn:
        first = (turn * (thread.count // WARP_SIZE) + thread.warp) * BLOCK + thread.lane
        yield turn, [first, first + WARP_SIZE]


def _nearest_e4m3(value: Expr) -> Expr:
    """Return the code of a value of at most 448, in an int32: the inverse of `e4m3_value`."""
    bits = opaque(bitcast("int32", value * splat(2.0**-120, 1)))
    return opaque(((bits & 0x07FFFFFF) + (1 << 19)) >> 20 | bits >> 24 & 0x80)
