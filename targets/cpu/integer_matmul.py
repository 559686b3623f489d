"""int8 and int4 weights times int8 activations.

Each group's dot product is an exact integer, and the groups are added in order by `_Sums.add_group`. So a token's
result is the same to the bit whether it is multiplied alone or in a tile, and whichever dot product is used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from precast.quantize.formats import GROUP, count_groups
from precast.targets.cpu.isa import Dot, InstructionSet
from precast.targets.cpu.vector import CACHE_LINE, across_lanes, fma, nearest_integer, pinned, prefetch
from precast.targets.layout import PANEL, WORDS_PER_GROUP
from precast.targets.panels import Panel
from precast.targets.tir import (
    SMALLEST_PEAK,
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    cast,
    lanes_of,
    let,
    load,
    loop,
    magnitude_bits,
    splat,
    store,
    when,
)

QUADS = GROUP // 4
PREFETCH_LINES = 32  # how far ahead of a lone token the weights are asked for


class RoundedRows:
    """Activations as int8, with a scale and a sum of codes for each group."""

    def __init__(self, max_tokens: int, inputs: int) -> None:
        groups = count_groups(inputs)
        self.codes = allocate((max_tokens, groups, QUADS), "int32", "global")
        self.scale_and_sum = allocate((max_tokens, groups, 2), "float32", "global")

    def write(self, token: Expr, group: Expr, vectors: Sequence[Expr]) -> None:
        """Round one group, given as float vectors."""
        lanes = lanes_of(vectors[0])
        magnitudes = [magnitude_bits(vector) for vector in vectors]
        largest = magnitudes[0]
        for magnitude in magnitudes[1:]:
            largest = tirx.max(largest, magnitude)
        peak = let(bitcast("float32", across_lanes(tirx.max, largest)) + splat(SMALLEST_PEAK, 1))
        per_unit = let(splat(127.0, 1) / peak)
        total = splat(0, lanes, "int32")
        for i, vector in enumerate(vectors):
            codes = let(nearest_integer(vector * splat(per_unit, lanes)))
            store(self.codes, token, group, i * lanes // 4, value=bitcast("int32", cast("int8", codes)))
            total += codes
        store(self.scale_and_sum, token, group, 0, value=peak * splat(1 / 127, 1))
        store(self.scale_and_sum, token, group, 1, value=cast("float32", -across_lanes(tirx.Add, total)))


@dataclass(frozen=True)
class _Group:
    """One group of a few vectors of outputs, ready for the dot product."""

    codes: Callable[[int, int], Expr]  # by quad and vector
    scales: Callable[[int], Expr]  # by vector
    zeros: Callable[[int], Expr] | None


class _Sums:
    """The running products of some tokens and some vectors of outputs."""

    def __init__(self, rows: RoundedRows, tokens: Sequence[Expr], vectors: int, lanes: int, dot: Dot) -> None:
        self._rows, self._tokens, self._vectors, self._lanes, self._dot = rows, tokens, range(vectors), lanes, dot
        self._totals = [[Variable(splat(0.0, lanes)) for _ in self._vectors] for _ in tokens]

    def add_group(self, group: Expr, weights: _Group) -> None:
        rows, lanes, dot = self._rows, self._lanes, self._dot
        parts = [[dot.start(lanes) for _ in self._vectors] for _ in self._tokens]
        for quad in range(QUADS):
            codes = [let(weights.codes(quad, v)) for v in self._vectors]
            for token, part in zip(self._tokens, parts, strict=True):
                inputs = let(splat(load(rows.codes, token, group, quad), lanes))
                for v in self._vectors:
                    part[v] = pinned(dot.add(part[v], codes[v], inputs))
        for token, part, totals in zip(self._tokens, parts, self._totals, strict=True):
            scale, minus_sum = (splat(load(rows.scale_and_sum, token, group, i), lanes) for i in range(2))
            for v in self._vectors:
                exact = cast("float32", dot.finish(part[v]))
                if weights.zeros:
                    exact = fma(weights.zeros(v), minus_sum, exact)
                totals[v].set(fma(exact, weights.scales(v) * scale, totals[v].get()))

    def write(self, products: Buffer, column: Expr) -> None:
        for token, totals in zip(self._tokens, self._totals, strict=True):
            for v, total in enumerate(totals):
                store(products, token, column + v * self._lanes, value=total.get())


def multiply(panel: Panel, rows: RoundedRows, tokens: Expr, products: Buffer, isa: InstructionSet) -> None:
    """Fill `products[token, output]` for one panel."""
    tile = isa.tiles[panel.matrix.format]
    tiles = let(tokens // tile.tokens)
    with when(tiles > 0):
        _multiply_tiles(panel, rows, tiles, products, isa)
    with loop(tokens % tile.tokens) as left_over:
        _multiply_one(panel, rows, tiles * tile.tokens + left_over, products, isa)


def _packed_group(panel: Panel, group: Expr, column: Expr, dot: Dot) -> _Group:
    lanes = panel.lanes

    def codes(quad: int, v: int) -> Expr:
        return panel.codes(group, quad, column + v * lanes)

    def scales(v: int) -> Expr:
        return panel.scales(group, column + v * lanes)

    if panel.matrix.format == "int4":
        return _Group(codes, scales, lambda v: panel.zeros(group, column + v * lanes))
    if dot.weight_offset:
        sign_bits = splat(0x80808080 - 2**32, lanes, "int32")
        return _Group(lambda quad, v: codes(quad, v) ^ sign_bits, scales, lambda _: splat(dot.weight_offset, lanes))
    return _Group(codes, scales, None)


def _multiply_one(panel: Panel, rows: RoundedRows, token: Expr, products: Buffer, isa: InstructionSet) -> None:
    """Bound by memory: the weights go from the panel straight into the dot product."""
    dot, lines = isa.dots[panel.matrix.format], _lines_per_group(panel)
    sums = _Sums(rows, [token], PANEL // isa.lanes, isa.lanes, dot)
    with loop(count_groups(panel.matrix.inputs)) as group:
        for line in range(lines):
            _prefetch_codes(panel, group * lines + line + PREFETCH_LINES)
        _prefetch_scales(panel, group + PREFETCH_LINES // lines)
        sums.add_group(group, _packed_group(panel, group, 0, dot))
    sums.write(products, 0)


def _multiply_tiles(panel: Panel, rows: RoundedRows, tiles: Expr, products: Buffer, isa: InstructionSet) -> None:
    """Bound by arithmetic: a strip of the panel is unpacked once for all tokens, while the next panel loads."""
    dot, tile, lanes = isa.dots[panel.matrix.format], isa.tiles[panel.matrix.format], isa.lanes
    groups, width = count_groups(panel.matrix.inputs), tile.vectors * lanes
    strips = PANEL // width
    with loop(strips) as strip:
        unpacked = _unpack_strip(panel, strip * width, tile.vectors, dot)
        with loop(tiles) as number:
            sums = _Sums(rows, [number * tile.tokens + i for i in range(tile.tokens)], tile.vectors, lanes, dot)
            lines = _lines_per_group(panel) // (strips * 2)
            with loop(groups) as group:
                # The first two tiles of each strip share the next panel between them; later ones repeat the second.
                turn = (strip * 2 + tirx.min(number, 1)) * groups + group
                for line in range(lines):
                    _prefetch_codes(panel, groups * _lines_per_group(panel) + turn * lines + line)
                _prefetch_scales(panel, groups + group)
                sums.add_group(group, unpacked(group))
            sums.write(products, strip * width)


def _unpack_strip(panel: Panel, column: Expr, vectors: int, dot: Dot) -> Callable[[Expr], _Group]:
    lanes, groups = panel.lanes, count_groups(panel.matrix.inputs)
    codes = allocate((groups, QUADS, vectors * lanes), "int32")
    factors = allocate((groups, 2, vectors * lanes), "float32")
    with loop(groups) as group:
        packed = _packed_group(panel, group, column, dot)
        for v in range(vectors):
            for quad in range(QUADS):
                store(codes, group, quad, v * lanes, value=packed.codes(quad, v))
            store(factors, group, 0, v * lanes, value=packed.scales(v))
            if packed.zeros:
                store(factors, group, 1, v * lanes, value=packed.zeros(v))
    return lambda group: _Group(
        lambda quad, v: load(codes, group, quad, v * lanes, lanes=lanes),
        lambda v: load(factors, group, 0, v * lanes, lanes=lanes),
        (lambda v: load(factors, group, 1, v * lanes, lanes=lanes)) if packed.zeros else None,
    )


def _lines_per_group(panel: Panel) -> int:
    return 4 * WORDS_PER_GROUP[panel.matrix.format] * PANEL // CACHE_LINE


def _prefetch_codes(panel: Panel, line: Expr) -> None:
    """Lines and groups are counted from the panel's start and on into the panels after it."""
    prefetch(panel.tensors[0], panel.number, 0, 0, line * (CACHE_LINE // 4))


def _prefetch_scales(panel: Panel, group: Expr) -> None:
    prefetch(panel.tensors[1], panel.number, group, 0)
    if panel.matrix.format == "int4":
        prefetch(panel.tensors[2], panel.number, group // 2, 0)
