"""The inner loops for integer weights times int8 activations.

    weights       [panel, group, word, 32 outputs] int32 (`layout/grouped.py`)
    activations   [group, token, record] int32 (`quantized_activations.py`)
    products      [token, output] float32

A word is four codes of one output, which is what a dot-product instruction takes in a lane. Groups are the outer loop,
so the weights stream past once at an even pace, and are unpacked once for all the tokens.

Each run's dot product is an exact integer, and the runs are added in order by `group_product.py`. So a token's result
is the same to the bit whether it is multiplied alone or in a tile, and whichever dot product is used.
"""

from collections.abc import Sequence

from tvm import tirx

from precast.quantize.formats import GROUP, count_groups
from precast.targets.codegen.loads import Panel
from precast.targets.codegen.tir import (
    Buffer,
    Expr,
    bitcast,
    index,
    lanes_of,
    let,
    load,
    loop,
    opaque,
    splat,
    store,
    when,
)
from precast.targets.cpu.group_product import GroupProduct, WeightVector
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.quantized_activations import QUADS, QuantizedActivations, Sum
from precast.targets.cpu.split import MAX_STRIPS, STRIP, Part
from precast.targets.cpu.vector import CACHE_LINE, prefetch
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.grouped import scale_row, step_row
from precast.targets.layout.tiling import ceil_div
from precast.targets.ops import MatrixOperand

SPARE_ROWS = QUADS + 4  # after the products, for `_spill`
UNPACK_AGAIN_TOKENS = 4  # up to here, unpacking the weights again costs less than keeping them
GROUPS_AHEAD = 4  # how far ahead the scales are prefetched


def sums_needed(matrices: Sequence[MatrixOperand], isa: InstructionSet) -> list[Sum]:
    """Return the sums of the activations that these matrices' products need."""
    return [sum for matrix in matrices for sum in GroupProduct.of(matrix.format, isa).sums]


def multiply(
    matrix: MatrixOperand,
    tensors: list[Buffer],
    part: Part,
    activations: QuantizedActivations,
    products: Buffer,
    isa: InstructionSet,
    gemv_tokens: int,
) -> None:
    """Fill `products[token, feature]` for one part, by the GEMV's loop if it has up to `gemv_tokens` tokens."""
    with loop(part.tokens) as token, loop(part.strips) as strip:
        store(products, token, strip * STRIP, value=splat(0.0, STRIP))
    is_gemv = opaque(tirx.all(part.tokens <= gemv_tokens, part.strips > 1))
    with when(is_gemv):
        _gemv(matrix, tensors, part, activations, products, isa)
    with when(tirx.Not(is_gemv)):
        if GroupProduct.of(matrix.format, isa).tile.vectors * isa.lanes < PANEL:
            _gemm_by_strip(matrix, tensors, part, activations, products, isa)
            return
        for strips, applies in ((1, part.strips == 1), (2, part.strips > 1)):
            with when(applies):
                _gemm_in_registers(matrix, tensors, part, activations, products, isa, strips)


def _gemv(
    matrix: MatrixOperand,
    tensors: list[Buffer],
    part: Part,
    activations: QuantizedActivations,
    products: Buffer,
    isa: InstructionSet,
) -> None:
    """Multiply a few tokens in the fewest instructions, since a core then has the most loads in flight."""
    product = GroupProduct.of(matrix.format, isa)
    lanes = isa.lanes
    prefetcher = _Prefetcher(matrix, part, isa.lines_ahead)

    def add(group: Expr, number: Expr, tokens: list[Expr]) -> None:
        panel = Panel(matrix, tensors, let(part.panel(2 * number)), lanes)
        vectors = [product.unpack(panel, group, column, number * PANEL + column) for column in range(0, PANEL, lanes)]

        def prefetch_some(quad: int) -> None:
            half = QUADS // 2
            prefetcher.prefetch_codes(panel, group, 2 * number + quad // half, quad % half, half)

        _prefetch_scales(panel, group)
        product.add(activations, part, tokens, group, vectors, products, prefetch_some)

    with loop(count_groups(matrix.inputs)) as group:
        with loop(opaque(part.tokens // 2)) as pair, loop(part.strips // 2) as number:
            add(group, number, [2 * pair, 2 * pair + 1])
        with when(part.tokens % 2 == 1), loop(part.strips // 2) as number:
            add(group, number, [part.tokens - 1])


def _gemm_by_strip(
    matrix: MatrixOperand,
    tensors: list[Buffer],
    part: Part,
    activations: QuantizedActivations,
    products: Buffer,
    isa: InstructionSet,
) -> None:
    """Multiply tiles of tokens by one strip at a time, and leftover tokens while its weights are in registers."""
    product = GroupProduct.of(matrix.format, isa)
    lanes = isa.lanes
    prefetcher = _Prefetcher(matrix, part, isa.lines_ahead)
    tile = product.tile.tokens
    vectors = STRIP // lanes
    tiles = opaque(part.tokens // tile)
    with loop(count_groups(matrix.inputs)) as group, loop(part.strips) as strip:
        panel = Panel(matrix, tensors, let(part.panel(strip)), lanes)
        spilled = []
        _prefetch_scales(panel, group)
        for v in range(vectors):
            prefetcher.prefetch_codes(panel, group, strip, v, vectors)
            vector = product.unpack(panel, group, part.column(strip) + v * lanes, strip * STRIP + v * lanes).map(let)
            with when(tiles > 0):
                spilled.append(_spill(vector, products, part.tokens, v * lanes))
            with loop(part.tokens % tile) as i:
                product.add(activations, part, [tiles * tile + i], group, [vector], products)
        with loop(tiles) as number:
            product.add(activations, part, [number * tile + i for i in range(tile)], group, spilled, products)


def _gemm_in_registers(
    matrix: MatrixOperand,
    tensors: list[Buffer],
    part: Part,
    activations: QuantizedActivations,
    products: Buffer,
    isa: InstructionSet,
    strips: int,
) -> None:
    """Multiply all the tokens by one group of `strips` strips, kept in registers. A vector must be one strip."""
    product = GroupProduct.of(matrix.format, isa)
    prefetcher = _Prefetcher(matrix, part, isa.lines_ahead)
    tile = product.tile.tokens
    tiles = opaque(part.tokens // tile)
    with loop(count_groups(matrix.inputs)) as group, loop(part.strips // strips) as number:
        panel = Panel(matrix, tensors, let(part.panel(strips * number)), STRIP)
        vectors = []
        _prefetch_scales(panel, group)
        for strip in (strips * number + i for i in range(strips)):
            prefetcher.prefetch_codes(panel, group, strip, 0, 1)
            vector = product.unpack(panel, group, part.column(strip), strip * STRIP)
            vectors.append((vector.fold_zeros() if product.dot.unsigned else vector).map(let))
        with loop(tiles) as turn:
            product.add(activations, part, [turn * tile + i for i in range(tile)], group, vectors, products)
        with loop(part.tokens % tile) as i:
            product.add(activations, part, [tiles * tile + i], group, vectors, products)


def _spill(vector: WeightVector, products: Buffer, row: Expr, column: int) -> WeightVector:
    """Store a vector and return it as loads from memory, since a tile needs the registers for its sums.

    It goes in the products' spare rows. Anywhere else, LLVM would lift its loads out of the loop only to spill them.
    """
    spare_rows = iter(range(SPARE_ROWS))

    def spilled(value: Expr) -> Expr:
        own = row + next(spare_rows)
        store(products, own, column, value=bitcast("float32", value))
        return bitcast(str(value.ty.dtype).partition("x")[0], load(products, own, column, lanes=lanes_of(value)))

    return vector.map(spilled)


class _Prefetcher:
    """A prefetcher of a part's weights, which asks for a few cache lines at a time, from two panels by turns."""

    def __init__(self, matrix: MatrixOperand, part: Part, lines_ahead: int) -> None:
        self._lines = matrix.format.bits  # of one group of one strip
        self._pairs = ceil_div(self._lines, 2)
        panel_lines = 2 * self._lines * count_groups(matrix.inputs)
        paired = part.strips == MAX_STRIPS
        self._start = opaque(part.first_strip // 2 * panel_lines + part.first_strip % 2 + lines_ahead)
        self._per_strip, self._to_other, self._to_next = (
            opaque(tirx.Select(paired, index(both), index(one)))
            for both, one in ((self._pairs, 1), (part.gap * panel_lines, 2), (1, 4))
        )

    def prefetch_codes(self, panel: Panel, group: Expr, strip: Expr, turn: int, turns: int) -> None:
        """Prefetch one of `turns` equal shares of a strip's group. Past a panel's end lies the next task's."""
        first = self._start + group * 2 * self._lines + strip * self._per_strip
        for i in range(turn * 2 * self._pairs // turns, (turn + 1) * 2 * self._pairs // turns):
            line = first + i % 2 * self._to_other + i // 2 * self._to_next
            prefetch(panel.tensors[0], 0, 0, 0, line * (CACHE_LINE // 4))


def _prefetch_scales(panel: Panel, group: Expr) -> None:
    format = panel.matrix.format
    if format.span:
        row = scale_row(format, group + max(GROUPS_AHEAD, format.span // GROUP))
        for level in range(1 + format.has_mins):
            prefetch(panel.tensors[1], panel.number, row + level, 0)
    if format.has_zeros:
        prefetch(panel.tensors[2], panel.number, group // 2 + GROUPS_AHEAD, 0)
    if format.step_type:
        prefetch(panel.tensors[-1], panel.number, step_row(format, group + 2 * GROUPS_AHEAD), 0)
