"""The inner loops for float weights times float32 activations.

    weights    [panel, input, 32 outputs], or for scaled 8-bit floats [panel, group, word, 32 outputs]
    rows       [token, input] float32
    products   [token, output] float32

A vector's lanes are outputs, so each product is added up input by input, to the same bits in a tile or alone.
"""

from collections.abc import Sequence

from precast.quantize.formats import GROUP, Packing, count_groups
from precast.targets.codegen.loads import Panel, e4m3_value
from precast.targets.codegen.tir import Buffer, Expr, Variable, let, load, loop, splat, store
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.split import Part
from precast.targets.cpu.vector import fma
from precast.targets.layout.arrays import PANEL
from precast.targets.ops import MatrixOperand


def multiply(
    matrix: MatrixOperand, tensors: list[Buffer], part: Part, rows: Buffer, products: Buffer, isa: InstructionSet
) -> None:
    """Fill `products[token, feature]` for a part that is made of whole panels."""
    tile = isa.tiles[Packing.PLAIN]
    tiles = let(part.tokens // tile.tokens)
    width = tile.vectors * isa.lanes
    with loop(part.strips // 2) as number:
        panel = Panel(matrix, tensors, let(part.panel(2 * number)), isa.lanes)

        def write(tokens: list[Expr], columns: Sequence[Expr]) -> None:
            totals = _multiply_tile(panel, rows, [part.first_token + token for token in tokens], columns)
            for token, row_totals in zip(tokens, totals, strict=True):
                for column, total in zip(columns, row_totals, strict=True):
                    store(products, token, number * PANEL + column, value=total.get())

        with loop(tiles) as i, loop(PANEL // width) as j:
            write(
                [i * tile.tokens + token for token in range(tile.tokens)],
                [j * width + v * isa.lanes for v in range(tile.vectors)],
            )
        with loop(part.tokens % tile.tokens) as left_over:
            write([tiles * tile.tokens + left_over], range(0, PANEL, isa.lanes))


def _multiply_tile(panel: Panel, rows: Buffer, tokens: list[Expr], columns: Sequence[Expr]) -> list[list[Variable]]:
    """Return the sums of a tile, as [token][vector of outputs], which stay in registers throughout."""
    totals = [[Variable(splat(0.0, panel.lanes)) for _ in columns] for _ in tokens]

    def add(input: Expr, weights: list[Expr]) -> None:
        for token, row_totals in zip(tokens, totals, strict=True):
            activation = let(splat(load(rows, token, input), panel.lanes))
            for weight, total in zip(weights, row_totals, strict=True):
                total.set(fma(weight, activation, total.get()))

    if panel.matrix.format.is_quantized:
        with loop(count_groups(panel.matrix.inputs)) as group:
            scales = [let(panel.scales(group, column)) for column in columns]
            with loop(GROUP // 4) as quad:
                words = [let(panel.word(group, quad, column)) for column in columns]
                for byte in range(4):
                    weights = [let(e4m3_value(word, byte) * scale) for word, scale in zip(words, scales, strict=True)]
                    add(group * GROUP + quad * 4 + byte, weights)
    else:
        with loop(panel.matrix.inputs) as input:
            add(input, [let(panel.floats(input, column)) for column in columns])
    return totals
