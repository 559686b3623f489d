"""Integer weights times int8 activations.

Each group's dot product is an exact integer, and the groups are added in order by `_add_group`. So a token's result
is the same to the bit whether it is multiplied alone or in a tile, and whichever dot product is used.

Groups are the outer loop: the weights stream past once at an even pace, and are unpacked once for all the tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from precast.quantize.formats import count_groups
from precast.targets.codegen.tir import (
    Buffer,
    Expr,
    bitcast,
    cast,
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
from precast.targets.cpu.isa import UNSIGNED_OFFSET, Dot, InstructionSet
from precast.targets.cpu.quantized_activations import MINUS_SUM, QUADS, SCALE, START, RoundedRows
from precast.targets.cpu.split import MAX_STRIPS, STRIP, Part
from precast.targets.cpu.vector import CACHE_LINE, fma, pinned, prefetch
from precast.targets.layout.loads import Panel
from precast.targets.layout.panels import PANEL, WORDS_PER_GROUP, packing_of
from precast.targets.ops import MatrixOperand

SPARE_ROWS = QUADS + 2  # of the products: see `_keep`
DIRECT_TOKENS = 4  # up to here, unpacking the weights again costs less than keeping them
GROUPS_AHEAD = 4  # how far ahead the scales are asked for


@dataclass(frozen=True)
class _Vector:
    """One group of one vector of outputs, ready for the dot product."""

    codes: list[Expr]  # by quad
    scales: Expr
    zeros: Expr | None
    column: Expr  # in the products
    offset: bool = False  # whether each code is its weight plus `UNSIGNED_OFFSET`

    def held(self) -> "_Vector":
        """The same, computed now rather than at each use."""
        zeros = None if self.zeros is None else let(self.zeros)
        return replace(self, codes=[let(word) for word in self.codes], scales=let(self.scales), zeros=zeros)

    def without_zeros(self) -> "_Vector":
        """The zero points moved into the codes: eight additions, which save a multiplication for each token."""
        if self.zeros is None:
            return self
        lanes = lanes_of(self.zeros)
        rise = splat(UNSIGNED_OFFSET, lanes, "int32") - cast("int32", self.zeros)
        each_byte = let(rise * splat(0x01010101, lanes, "int32"))
        return replace(self, codes=[word + each_byte for word in self.codes], zeros=None, offset=True)


def multiply(
    matrix: MatrixOperand, tensors: list[Buffer], part: Part, rows: RoundedRows, products: Buffer, isa: InstructionSet
) -> None:
    """Fill `products[token, feature]` for one part."""
    with loop(part.tokens) as token, loop(part.strips) as strip:
        store(products, token, strip * STRIP, value=splat(0.0, STRIP))
    direct = opaque(tirx.all(part.tokens <= DIRECT_TOKENS, part.strips > 1))
    with when(direct):
        _multiply_directly(matrix, tensors, part, rows, products, isa)
    with when(tirx.Not(direct)):
        if isa.tiles[packing_of(matrix.format)].vectors * isa.lanes < PANEL:
            _multiply_strips(matrix, tensors, part, rows, products, isa)
            return
        for strips, applies in ((1, part.strips == 1), (2, part.strips > 1)):
            with when(applies):
                _multiply_from_registers(matrix, tensors, part, rows, products, isa, strips)


def _multiply_directly(
    matrix: MatrixOperand, tensors: list[Buffer], part: Part, rows: RoundedRows, products: Buffer, isa: InstructionSet
) -> None:
    """A few tokens, in as few instructions as can be: the fewer, the more loads a core has under way."""
    dot, lanes, streams = isa.dots[packing_of(matrix.format)], isa.lanes, _Streams(matrix, part, isa.lines_ahead)

    def add(group: Expr, number: Expr, tokens: list[Expr]) -> None:
        panel = Panel(matrix, tensors, let(part.panel(2 * number)), lanes)
        vectors = [_unpack(panel, group, column, number * PANEL + column, dot) for column in range(0, PANEL, lanes)]

        def prefetch_some(quad: int) -> None:
            half = QUADS // 2
            streams.prefetch_codes(panel, group, 2 * number + quad // half, quad % half, half)

        _prefetch_scales(panel, group)
        _add_group(rows, part, tokens, group, vectors, products, dot, prefetch_some)

    with loop(count_groups(matrix.inputs)) as group:
        with loop(opaque(part.tokens // 2)) as pair, loop(part.strips // 2) as number:
            add(group, number, [2 * pair, 2 * pair + 1])
        with when(part.tokens % 2 == 1), loop(part.strips // 2) as number:
            add(group, number, [part.tokens - 1])


def _multiply_strips(
    matrix: MatrixOperand, tensors: list[Buffer], part: Part, rows: RoundedRows, products: Buffer, isa: InstructionSet
) -> None:
    """Tiles of tokens, and the tokens left over while their weights are still in registers."""
    dot, lanes, streams = isa.dots[packing_of(matrix.format)], isa.lanes, _Streams(matrix, part, isa.lines_ahead)
    tile, vectors = isa.tiles[packing_of(matrix.format)].tokens, STRIP // lanes
    tiles = opaque(part.tokens // tile)
    with loop(count_groups(matrix.inputs)) as group, loop(part.strips) as strip:
        panel, kept = Panel(matrix, tensors, let(part.panel(strip)), lanes), []
        _prefetch_scales(panel, group)
        for v in range(vectors):
            streams.prefetch_codes(panel, group, strip, v, vectors)
            vector = _unpack(panel, group, part.column(strip) + v * lanes, strip * STRIP + v * lanes, dot).held()
            with when(tiles > 0):
                kept.append(_keep(vector, products, part.tokens, v * lanes))
            with loop(part.tokens % tile) as i:
                _add_group(rows, part, [tiles * tile + i], group, [vector], products, dot)
        with loop(tiles) as number:
            _add_group(rows, part, [number * tile + i for i in range(tile)], group, kept, products, dot)


def _multiply_from_registers(
    matrix: MatrixOperand,
    tensors: list[Buffer],
    part: Part,
    rows: RoundedRows,
    products: Buffer,
    isa: InstructionSet,
    strips: int,
) -> None:
    """Where a vector is a strip, a group of so many `strips` stays in registers while all the tokens pass by."""
    dot, streams, tile = (
        isa.dots[packing_of(matrix.format)],
        _Streams(matrix, part, isa.lines_ahead),
        isa.tiles[packing_of(matrix.format)].tokens,
    )
    tiles = opaque(part.tokens // tile)
    with loop(count_groups(matrix.inputs)) as group, loop(part.strips // strips) as number:
        panel, vectors = Panel(matrix, tensors, let(part.panel(strips * number)), STRIP), []
        _prefetch_scales(panel, group)
        for strip in (strips * number + i for i in range(strips)):
            streams.prefetch_codes(panel, group, strip, 0, 1)
            vector = _unpack(panel, group, part.column(strip), strip * STRIP, dot)
            vectors.append((vector.without_zeros() if dot.unsigned else vector).held())
        with loop(tiles) as turn:
            _add_group(rows, part, [turn * tile + i for i in range(tile)], group, vectors, products, dot)
        with loop(part.tokens % tile) as i:
            _add_group(rows, part, [tiles * tile + i], group, vectors, products, dot)


def _unpack(panel: Panel, group: Expr, column: Expr, product_column: Expr, dot: Dot) -> _Vector:
    codes, scales = [panel.codes(group, quad, column) for quad in range(QUADS)], panel.scales(group, column)
    if panel.matrix.format.has_zeros:
        return _Vector(codes, scales, panel.zeros(group, column), product_column)
    if dot.unsigned:
        codes = [word ^ splat(0x80808080 - 2**32, panel.lanes, "int32") for word in codes]
    return _Vector(codes, scales, None, product_column, offset=dot.unsigned)


def _keep(vector: _Vector, products: Buffer, row: Expr, column: int) -> _Vector:
    """The same vector in memory, since a tile needs the registers for its sums.

    It goes in the products' spare rows. Anywhere else, LLVM would lift its loads out of the loop only to spill them.
    """

    def kept(number: int, value: Expr) -> Expr:
        store(products, row + number, column, value=bitcast("float32", value))
        return load(products, row + number, column, lanes=lanes_of(value))

    codes = [bitcast("int32", kept(quad, word)) for quad, word in enumerate(vector.codes)]
    zeros = None if vector.zeros is None else kept(QUADS + 1, vector.zeros)
    return replace(vector, codes=codes, scales=kept(QUADS, vector.scales), zeros=zeros)


def _add_group(
    rows: RoundedRows,
    part: Part,
    tokens: Sequence[Expr],
    group: Expr,
    vectors: Sequence[_Vector],
    products: Buffer,
    dot: Dot,
    before_quad: Callable[[int], None] = lambda quad: None,
) -> None:
    lanes = lanes_of(vectors[0].scales)

    def read(token: Expr, word: int, dtype: str) -> Expr:
        return let(splat(bitcast(dtype, rows.read(part.first_token + token, group, word)), lanes))

    sums = [[read(token, START, "int32") if vectors[0].offset else dot.start(lanes)] * len(vectors) for token in tokens]
    for quad in range(QUADS):
        before_quad(quad)
        codes = [let(vector.codes[quad]) for vector in vectors]
        for token, own in zip(tokens, sums, strict=True):
            inputs = read(token, quad, "int32")
            own[:] = [pinned(dot.add(total, word, inputs)) for total, word in zip(own, codes, strict=True)]
    for token, own in zip(tokens, sums, strict=True):
        scale, minus_sum = read(token, SCALE, "float32"), read(token, MINUS_SUM, "float32")
        for vector, total in zip(vectors, own, strict=True):
            exact = cast("float32", dot.finish(total))
            if vector.zeros is not None:
                exact = fma(vector.zeros, minus_sum, exact)
            so_far = load(products, token, vector.column, lanes=lanes)
            store(products, token, vector.column, value=fma(exact, vector.scales * scale, so_far))


class _Streams:
    """Asks for a part's weights ahead of their use, a few lines at a time, and from two panels by turns."""

    def __init__(self, matrix: MatrixOperand, part: Part, lines_ahead: int) -> None:
        self._lines = WORDS_PER_GROUP[packing_of(matrix.format)]  # of one group of one strip
        panel_lines, paired = 2 * self._lines * count_groups(matrix.inputs), part.strips == MAX_STRIPS
        self._start = opaque(part.first_strip // 2 * panel_lines + part.first_strip % 2 + lines_ahead)
        self._per_strip, self._to_other, self._to_next = (
            opaque(tirx.Select(paired, index(both), index(one)))
            for both, one in ((self._lines // 2, 1), (part.gap * panel_lines, 2), (1, 4))
        )

    def prefetch_codes(self, panel: Panel, group: Expr, strip: Expr, turn: int, turns: int) -> None:
        """One of `turns` equal shares of what a strip's group reads. Past a panel's end lies the next task's."""
        first = self._start + group * 2 * self._lines + strip * self._per_strip
        for i in range(turn * self._lines // turns, (turn + 1) * self._lines // turns):
            line = first + i % 2 * self._to_other + i // 2 * self._to_next
            prefetch(panel.tensors[0], 0, 0, 0, line * (CACHE_LINE // 4))


def _prefetch_scales(panel: Panel, group: Expr) -> None:
    prefetch(panel.tensors[1], panel.number, group + GROUPS_AHEAD, 0)
    if panel.matrix.format.has_zeros:
        prefetch(panel.tensors[2], panel.number, group // 2 + GROUPS_AHEAD, 0)
