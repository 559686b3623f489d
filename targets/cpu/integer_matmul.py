"""The inner loops for integer weights times int8 activations.

    weights       [panel, group, word, 32 outputs] int32 (`layout/panels.py`)
    activations   [group, token, record] int32 (`quantized_activations.py`)
    products      [token, output] float32

A word is four codes of one output, which is what a dot-product instruction takes in a lane. Groups are the outer loop,
so the weights stream past once at an even pace, and are unpacked once for all the tokens.

Each group's dot product is an exact integer, and the groups are added in order by `_add_group`. So a token's result
is the same to the bit whether it is multiplied alone or in a tile, and whichever dot product is used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from precast.quantize.formats import count_groups
from precast.targets.codegen.loads import Panel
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
from precast.targets.cpu.isa import CODEBOOK_OFFSET, UNSIGNED_OFFSET, Dot, InstructionSet
from precast.targets.cpu.quantized_activations import HALF_STARTS, MINUS_SUM, QUADS, SCALE, START, QuantizedActivations
from precast.targets.cpu.split import MAX_STRIPS, STRIP, Part
from precast.targets.cpu.vector import CACHE_LINE, fma, pinned, prefetch
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.panels import WORDS_PER_GROUP, packing_of
from precast.targets.ops import MatrixOperand

SPARE_ROWS = QUADS + 2  # after the products, for `_spill`
UNPACK_AGAIN_TOKENS = 4  # up to here, unpacking the weights again costs less than keeping them
GROUPS_AHEAD = 4  # how far ahead the scales are prefetched


@dataclass(frozen=True)
class _WeightVector:
    """One group of one vector of outputs, ready for the dot product."""

    codes: list[Expr]  # a word for each four inputs
    scales: Expr
    zeros: Expr | None
    column: Expr  # in the products
    offset: int = 0  # what each code is more than its weight: `UNSIGNED_OFFSET` or `CODEBOOK_OFFSET`

    def computed(self) -> "_WeightVector":
        """Return the same vector, computed here rather than at each use."""
        zeros = None if self.zeros is None else let(self.zeros)
        return replace(self, codes=[let(word) for word in self.codes], scales=let(self.scales), zeros=zeros)

    def fold_zeros(self) -> "_WeightVector":
        """Return the vector with its zero points added into its codes, which saves a multiplication a token."""
        if self.zeros is None:
            return self
        lanes = lanes_of(self.zeros)
        rise = splat(UNSIGNED_OFFSET, lanes, "int32") - cast("int32", self.zeros)
        each_byte = let(rise * splat(0x01010101, lanes, "int32"))
        return replace(self, codes=[word + each_byte for word in self.codes], zeros=None, offset=UNSIGNED_OFFSET)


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
        if isa.tiles[packing_of(matrix.format)].vectors * isa.lanes < PANEL:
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
    dot = isa.dots[packing_of(matrix.format)]
    lanes = isa.lanes
    prefetcher = _Prefetcher(matrix, part, isa.lines_ahead)

    def add(group: Expr, number: Expr, tokens: list[Expr]) -> None:
        panel = Panel(matrix, tensors, let(part.panel(2 * number)), lanes)
        vectors = [_unpack(panel, group, column, number * PANEL + column, dot) for column in range(0, PANEL, lanes)]

        def prefetch_some(quad: int) -> None:
            half = QUADS // 2
            prefetcher.prefetch_codes(panel, group, 2 * number + quad // half, quad % half, half)

        _prefetch_scales(panel, group)
        _add_group(activations, part, tokens, group, vectors, products, dot, prefetch_some)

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
    dot = isa.dots[packing_of(matrix.format)]
    lanes = isa.lanes
    prefetcher = _Prefetcher(matrix, part, isa.lines_ahead)
    tile = isa.tiles[packing_of(matrix.format)].tokens
    vectors = STRIP // lanes
    tiles = opaque(part.tokens // tile)
    with loop(count_groups(matrix.inputs)) as group, loop(part.strips) as strip:
        panel = Panel(matrix, tensors, let(part.panel(strip)), lanes)
        spilled = []
        _prefetch_scales(panel, group)
        for v in range(vectors):
            prefetcher.prefetch_codes(panel, group, strip, v, vectors)
            vector = _unpack(panel, group, part.column(strip) + v * lanes, strip * STRIP + v * lanes, dot).computed()
            with when(tiles > 0):
                spilled.append(_spill(vector, products, part.tokens, v * lanes))
            with loop(part.tokens % tile) as i:
                _add_group(activations, part, [tiles * tile + i], group, [vector], products, dot)
        with loop(tiles) as number:
            _add_group(activations, part, [number * tile + i for i in range(tile)], group, spilled, products, dot)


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
    dot = isa.dots[packing_of(matrix.format)]
    prefetcher = _Prefetcher(matrix, part, isa.lines_ahead)
    tile = isa.tiles[packing_of(matrix.format)].tokens
    tiles = opaque(part.tokens // tile)
    with loop(count_groups(matrix.inputs)) as group, loop(part.strips // strips) as number:
        panel = Panel(matrix, tensors, let(part.panel(strips * number)), STRIP)
        vectors = []
        _prefetch_scales(panel, group)
        for strip in (strips * number + i for i in range(strips)):
            prefetcher.prefetch_codes(panel, group, strip, 0, 1)
            vector = _unpack(panel, group, part.column(strip), strip * STRIP, dot)
            vectors.append((vector.fold_zeros() if dot.unsigned else vector).computed())
        with loop(tiles) as turn:
            _add_group(activations, part, [turn * tile + i for i in range(tile)], group, vectors, products, dot)
        with loop(part.tokens % tile) as i:
            _add_group(activations, part, [tiles * tile + i], group, vectors, products, dot)


def _unpack(panel: Panel, group: Expr, column: Expr, product_column: Expr, dot: Dot) -> _WeightVector:
    """Load one group of one vector of outputs, with its codes in the form that `dot` takes."""
    codes = [panel.codes(group, quad, column) for quad in range(QUADS)]
    scales = panel.scales(group, column)
    if panel.matrix.format.has_zeros:
        return _WeightVector(codes, scales, panel.zeros(group, column), product_column)
    if codebook := panel.matrix.format.codebook:
        codes = [dot.look_up(codebook, word) for word in codes]
        return _WeightVector(codes, scales, None, product_column, dot.codebook_offset)
    if dot.unsigned:
        codes = [word ^ splat(0x80808080 - 2**32, panel.lanes, "int32") for word in codes]
    return _WeightVector(codes, scales, None, product_column, offset=UNSIGNED_OFFSET if dot.unsigned else 0)


def _spill(vector: _WeightVector, products: Buffer, row: Expr, column: int) -> _WeightVector:
    """Store a vector and return it as loads from memory, since a tile needs the registers for its sums.

    It goes in the products' spare rows. Anywhere else, LLVM would lift its loads out of the loop only to spill them.
    """

    def spilled(number: int, value: Expr) -> Expr:
        store(products, row + number, column, value=bitcast("float32", value))
        return load(products, row + number, column, lanes=lanes_of(value))

    codes = [bitcast("int32", spilled(quad, word)) for quad, word in enumerate(vector.codes)]
    zeros = None if vector.zeros is None else spilled(QUADS + 1, vector.zeros)
    return replace(vector, codes=codes, scales=spilled(QUADS, vector.scales), zeros=zeros)


def _add_group(
    activations: QuantizedActivations,
    part: Part,
    tokens: Sequence[Expr],
    group: Expr,
    vectors: Sequence[_WeightVector],
    products: Buffer,
    dot: Dot,
    before_quad: Callable[[int], None] = lambda quad: None,
) -> None:
    """Add one group's exact dot products, times their scales, to the products of a tile of tokens and vectors."""
    lanes = lanes_of(vectors[0].scales)

    def read(token: Expr, word: int, dtype: str) -> Expr:
        return let(splat(bitcast(dtype, activations.read(part.first_token + token, group, word)), lanes))

    def start(token: Expr) -> Expr:
        if vectors[0].offset == CODEBOOK_OFFSET:
            return let(bitcast("int16", read(token, HALF_STARTS, "int32")))
        return read(token, START, "int32") if vectors[0].offset else dot.start(lanes)

    sums = [[start(token)] * len(vectors) for token in tokens]
    for quad in range(QUADS):
        before_quad(quad)
        codes = [let(vector.codes[quad]) for vector in vectors]
        for token, own in zip(tokens, sums, strict=True):
            inputs = read(token, quad, "int32")
            own[:] = [pinned(dot.add(total, word, inputs)) for total, word in zip(own, codes, strict=True)]
    for token, own in zip(tokens, sums, strict=True):
        scale = read(token, SCALE, "float32")
        minus_sum = read(token, MINUS_SUM, "float32")
        for vector, total in zip(vectors, own, strict=True):
            exact = cast("float32", dot.finish(total))
            if vector.zeros is not None:
                exact = fma(vector.zeros, minus_sum, exact)
            so_far = load(products, token, vector.column, lanes=lanes)
            store(products, token, vector.column, value=fma(exact, vector.scales * scale, so_far))


class _Prefetcher:
    """A prefetcher of a part's weights, which asks for a few cache lines at a time, from two panels by turns."""

    def __init__(self, matrix: MatrixOperand, part: Part, lines_ahead: int) -> None:
        self._lines = WORDS_PER_GROUP[packing_of(matrix.format)]  # of one group of one strip
        panel_lines = 2 * self._lines * count_groups(matrix.inputs)
        paired = part.strips == MAX_STRIPS
        self._start = opaque(part.first_strip // 2 * panel_lines + part.first_strip % 2 + lines_ahead)
        self._per_strip, self._to_other, self._to_next = (
            opaque(tirx.Select(paired, index(both), index(one)))
            for both, one in ((self._lines // 2, 1), (part.gap * panel_lines, 2), (1, 4))
        )

    def prefetch_codes(self, panel: Panel, group: Expr, strip: Expr, turn: int, turns: int) -> None:
        """Prefetch one of `turns` equal shares of a strip's group. Past a panel's end lies the next task's."""
        first = self._start + group * 2 * self._lines + strip * self._per_strip
        for i in range(turn * self._lines // turns, (turn + 1) * self._lines // turns):
            line = first + i % 2 * self._to_other + i // 2 * self._to_next
            prefetch(panel.tensors[0], 0, 0, 0, line * (CACHE_LINE // 4))


def _prefetch_scales(panel: Panel, group: Expr) -> None:
    prefetch(panel.tensors[1], panel.number, group + GROUPS_AHEAD, 0)
    if panel.matrix.format.has_zeros:
        prefetch(panel.tensors[2], panel.number, group // 2 + GROUPS_AHEAD, 0)
