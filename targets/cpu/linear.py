"""The matmul kernel on a CPU: normalize and quantize the input, multiply, and apply each output's epilogue.

    input      [tokens, inputs] float32, copied once into the forms that the matrices multiply
    weights    panels of 32 outputs (`layout/panels.py`), so that a vector's lanes are outputs
    products   [token, feature] on a task's stack, so that they are still in cache for the epilogue

`split.py` cuts the work into tasks, and `integer_matmul.py` and `float_matmul.py` have the inner loops.
"""

from collections.abc import Callable, Sequence

from precast.quantize.formats import GROUP, count_groups
from precast.targets import ops
from precast.targets.codegen.tir import Arguments, Buffer, Expr, allocate, let, load, loop, splat, store, when
from precast.targets.cpu import float_matmul, integer_matmul
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.quantized_activations import QuantizedActivations
from precast.targets.cpu.rowwise import inverse_rms, write_epilogue
from precast.targets.cpu.split import BLOCK_TOKENS, MAX_STRIPS, STRIP, Part, parts
from precast.targets.cpu.vector import allocate_lines, load_padded, parallel
from precast.targets.layout.arrays import PANEL


def linear(op: ops.Linear, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
    """Write the body of the matmul kernel."""
    with when(args.tokens > 0):
        prepared = PreparedInput(ops.matrices(op), args[op.input], args.tokens, max_tokens, args, isa, norm=op.norm)
        widths = [output.width for output in op.outputs]
        for number, part in parts(widths, args.tokens, whole_panels=prepared.whole_panels):
            _write_part(op.outputs[number], op.epilogues[number], part, prepared, args, isa.lanes)


class PreparedInput:
    """`count` rows of a matmul's input: quantized for integer weights, and padded float32 for the others.

    Each of the first `count // copies` of `rows` is normalized if there is a `norm`, and becomes the `copies` rows
    that `places` gives for it.
    """

    def __init__(
        self,
        matrices: Sequence[ops.MatrixOperand],
        rows: Buffer,
        count: Expr,
        max_count: int,
        args: Arguments,
        isa: InstructionSet,
        *,
        norm: ops.Norm | None = None,
        copies: int = 1,
        places: Callable[[Expr], list[Expr]] = lambda row: [row],
    ) -> None:
        self._width = matrices[0].inputs
        self._sources = count // copies
        self._isa = isa
        any_integer = any(matrix.format.is_integer for matrix in matrices)
        any_float = not all(matrix.format.is_integer for matrix in matrices)
        self.whole_panels = any_float  # a float matmul cannot take a lone strip
        half_starts = any(matrix.format.codebook for matrix in matrices)
        self._quantized = (
            QuantizedActivations(count, max_count, self._width, half_starts=half_starts) if any_integer else None
        )
        padded = count_groups(self._width) * GROUP
        self._floats = allocate((max_count, padded), "float32", "global") if any_float else None
        self._fill(rows, norm, args, places)

    def _fill(self, rows: Buffer, norm: ops.Norm | None, args: Arguments, places: Callable[[Expr], list[Expr]]) -> None:
        """Write the parallel loop that normalizes and quantizes the rows."""
        width = self._width
        lanes = self._isa.lanes
        groups = count_groups(self._width)
        with parallel(self._sources) as token:
            own = [let(place) for place in places(token)]
            factor = splat(inverse_rms(rows, token, 0, norm, lanes), lanes) if norm else None
            with loop(groups) as group:
                vectors = []
                for start in (group * GROUP + offset for offset in range(0, GROUP, lanes)):
                    vector = load_padded(rows, token, start, lanes=lanes, end=width, reach=groups * GROUP)
                    if norm:
                        scale = load_padded(args[norm.scale], start, lanes=lanes, end=width, reach=groups * GROUP)
                        vector = vector * factor * scale
                    vectors.append(let(vector))
                    for row in own if self._floats is not None else ():
                        store(self._floats, row, start, value=vectors[-1])
                if self._quantized:
                    self._quantized.write(own, group, vectors)

    def multiply(
        self,
        matrix: ops.MatrixOperand,
        tensors: list[Buffer],
        part: Part,
        gemv_tokens: int = integer_matmul.UNPACK_AGAIN_TOKENS,
    ) -> Buffer:
        """Return the products of one part as [token, feature], both counted within the part."""
        products = allocate_lines((BLOCK_TOKENS + integer_matmul.SPARE_ROWS, MAX_STRIPS * STRIP))
        if self._quantized and matrix.format.is_integer:
            integer_matmul.multiply(matrix, tensors, part, self._quantized, products, self._isa, gemv_tokens)
        else:
            float_matmul.multiply(matrix, tensors, part, self._floats, products, self._isa)
        return products


def _write_part(
    output: ops.Rows, epilogue: ops.Epilogue, part: Part, prepared: PreparedInput, args: Arguments, lanes: int
) -> None:
    products = {matrix: prepared.multiply(matrix, args.packed(matrix), part) for matrix in ops.matrices(epilogue)}
    with loop(part.tokens) as token, loop(part.strips) as strip, loop(STRIP // lanes) as v:
        column = let(part.panel(strip) * PANEL + part.column(strip) + v * lanes)
        with when(column < output.width):
            known = {
                matrix: load(product, token, strip * STRIP + v * lanes, lanes=lanes)
                for matrix, product in products.items()
            }
            write_epilogue(output, epilogue, known, args, part.first_token + token, column, lanes)
