"""The matmul kernel: normalize and round the input, multiply a panel to a task, and apply each output's formula."""

from tvm import tirx

from precast.quantize.formats import GROUP, INTEGER_FORMATS, count_groups
from precast.targets import ops
from precast.targets.cpu import float_matmul, integer_matmul
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rowwise import inverse_rms, write_formula
from precast.targets.cpu.vector import load_padded, parallel
from precast.targets.formulas import branches, matrices
from precast.targets.layout import PANEL, count_panels
from precast.targets.panels import Panel
from precast.targets.tir import Arguments, Expr, allocate, index, let, load, loop, splat, store, when


def linear(op: ops.Linear, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
    """Write the kernel's body."""
    with when(args.tokens > 0):
        prepared = _PreparedInput(op, args, isa, max_tokens)
        with parallel(sum(count_panels(output.width) for output in op.outputs)) as task:
            for output, formula, number in branches(op, task, PANEL):
                _write_panel(output, formula, number, prepared, args, isa, max_tokens)


class _PreparedInput:
    """The normalized input, in the forms that the kernel's matrices multiply."""

    def __init__(self, op: ops.Linear, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
        width, lanes = op.input.width, isa.lanes
        is_integer = {matrix.format in INTEGER_FORMATS for matrix in matrices(op)}
        groups = count_groups(width)
        self.rounded = integer_matmul.RoundedRows(max_tokens, width) if True in is_integer else None
        self.floats = allocate((max_tokens, groups * GROUP), "float32", "global") if False in is_integer else None
        with parallel(args.tokens) as token:
            factor = splat(inverse_rms(args[op.input], token, 0, op.norm, lanes), lanes) if op.norm else None
            with loop(groups) as group:
                vectors = []
                for start in (group * GROUP + offset for offset in range(0, GROUP, lanes)):
                    vector = load_padded(args[op.input], token, start, lanes=lanes, end=width, reach=groups * GROUP)
                    if op.norm:
                        scale = load_padded(args[op.norm.scale], start, lanes=lanes, end=width, reach=groups * GROUP)
                        vector = vector * factor * scale
                    vectors.append(let(vector))
                    if self.floats is not None:
                        store(self.floats, token, start, value=vectors[-1])
                if self.rounded:
                    self.rounded.write(token, group, vectors)


def _write_panel(
    output: ops.Rows,
    formula: ops.Formula,
    number: Expr,
    prepared: _PreparedInput,
    args: Arguments,
    isa: InstructionSet,
    max_tokens: int,
) -> None:
    products = {matrix: allocate((max_tokens, PANEL), "float32") for matrix in matrices(formula)}
    for matrix, product in products.items():
        panel = Panel(matrix, args.packed(matrix), number, isa.lanes)
        if prepared.rounded and matrix.format in INTEGER_FORMATS:
            integer_matmul.multiply(panel, prepared.rounded, args.tokens, product, isa)
        else:
            float_matmul.multiply(panel, prepared.floats, args.tokens, product, isa)
    vectors: Expr = PANEL // isa.lanes
    if output.width % PANEL:
        vectors = tirx.min(index(vectors), tirx.ceildiv(output.width - number * PANEL, isa.lanes))
    with loop(args.tokens) as token, loop(vectors) as v:
        known = {matrix: load(product, token, v * isa.lanes, lanes=isa.lanes) for matrix, product in products.items()}
        write_formula(output, formula, known, args, token, number * PANEL + v * isa.lanes, isa.lanes)
