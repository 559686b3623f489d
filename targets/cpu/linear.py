"""The matmul kernel: normalize and round the input, multiply a part to a task, and apply each output's formula."""

from collections.abc import Callable, Sequence

from precast.quantize.formats import GROUP, count_groups
from precast.targets import ops
from precast.targets.codegen.epilogue import matrices
from precast.targets.codegen.tir import Arguments, Buffer, Expr, allocate, let, load, loop, splat, store, when
from precast.targets.cpu import float_matmul, integer_matmul
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.quantized_activations import RoundedRows
from precast.targets.cpu.rowwise import inverse_rms, write_formula
from precast.targets.cpu.split import BLOCK_TOKENS, MAX_STRIPS, STRIP, Part, parts
from precast.targets.cpu.vector import allocate_lines, load_padded, parallel
from precast.targets.layout.panels import PANEL


def linear(op: ops.Linear, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
    """Write the kernel's body."""
    with when(args.tokens > 0):
        prepared = PreparedInput(matrices(op), args.tokens, max_tokens, isa)
        prepared.fill(args[op.input], op.norm, args)
        widths = [output.width for output in op.outputs]
        for number, part in parts(widths, args.tokens, whole_panels=prepared.whole_panels):
            _write_part(op.outputs[number], op.formulas[number], part, prepared, args, isa.lanes)


class PreparedInput:
    """`count` rows of input, in the forms that these matrices multiply."""

    def __init__(self, matrices: Sequence[ops.MatrixOperand], count: Expr, max_count: int, isa: InstructionSet) -> None:
        self._width, self._count, self._isa = matrices[0].inputs, count, isa
        is_integer = {matrix.format.is_integer for matrix in matrices}
        self.whole_panels = False in is_integer  # a float matmul cannot take a lone strip
        self._rounded = RoundedRows(count, max_count, self._width) if True in is_integer else None
        padded = count_groups(self._width) * GROUP
        self._floats = allocate((max_count, padded), "float32", "global") if False in is_integer else None

    def fill(
        self, rows: Buffer, norm: ops.Norm | None, args: Arguments, source: Callable[[Expr], Expr] = lambda row: row
    ) -> None:
        """A parallel loop that takes each row from `rows[source(row)]`, normalized if there is a `norm`."""
        width, lanes, groups = self._width, self._isa.lanes, count_groups(self._width)
        with parallel(self._count) as row:
            token = let(source(row))
            factor = splat(inverse_rms(rows, token, 0, norm, lanes), lanes) if norm else None
            with loop(groups) as group:
                vectors = []
                for start in (group * GROUP + offset for offset in range(0, GROUP, lanes)):
                    vector = load_padded(rows, token, start, lanes=lanes, end=width, reach=groups * GROUP)
                    if norm:
                        scale = load_padded(args[norm.scale], start, lanes=lanes, end=width, reach=groups * GROUP)
                        vector = vector * factor * scale
                    vectors.append(let(vector))
                    if self._floats is not None:
                        store(self._floats, row, start, value=vectors[-1])
                if self._rounded:
                    self._rounded.write(row, group, vectors)

    def multiply(self, matrix: ops.MatrixOperand, tensors: list[Buffer], part: Part) -> Buffer:
        """The products as [token, feature], both counted within the part."""
        products = allocate_lines((BLOCK_TOKENS + integer_matmul.SPARE_ROWS, MAX_STRIPS * STRIP))
        if self._rounded and matrix.format.is_integer:
            integer_matmul.multiply(matrix, tensors, part, self._rounded, products, self._isa)
        else:
            float_matmul.multiply(matrix, tensors, part, self._floats, products, self._isa)
        return products


def _write_part(
    output: ops.Rows, formula: ops.Formula, part: Part, prepared: PreparedInput, args: Arguments, lanes: int
) -> None:
    products = {matrix: prepared.multiply(matrix, args.packed(matrix), part) for matrix in matrices(formula)}
    with loop(part.tokens) as token, loop(part.strips) as strip, loop(STRIP // lanes) as v:
        column = let(part.panel(strip) * PANEL + part.column(strip) + v * lanes)
        with when(column < output.width):
            known = {
                matrix: load(product, token, strip * STRIP + v * lanes, lanes=lanes)
                for matrix, product in products.items()
            }
            write_formula(output, formula, known, args, part.first_token + token, column, lanes)
