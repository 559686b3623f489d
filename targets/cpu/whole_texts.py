"""CPU kernels for steps that hold whole texts: an encoder's attention, and pooling.

A task attends for `QUERIES` consecutive tokens of one text and one head. The queries lie along a vector's lanes:

    queries   [feature, query]   transposed once, with the scale in them
    scores    [key, query]       for a block of keys, and later their weights
    totals    [feature, query]   the weighted values so far

So keys and values are read where the matmul left them, one number at a time, and the softmax never crosses lanes. A
text's tiles start at its own first token, which gives each result one order of addition wherever the text lies.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Expr,
    Variable,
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
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.vector import (
    allocate_lines,
    fma,
    load_padded,
    nearest_integer,
    parallel,
    shuffle,
    store_clipped,
)
from precast.targets.layout.tiling import ceil_div, largest_divisor

QUERIES = 16
BLOCK_KEYS = 48  # whose values stay in the first-level cache while each of their features is added
MAX_TILE_KEYS = 8  # each needs a register for its address
MASKED = -1e30
LEAST_EXPONENT = -80.0  # a weight that small changes no sum, and is far from the denormals, which are slow
EXP2_TERMS = (1.0, 0.693146978, 0.240222421, 0.0555073376, 0.00967151431, 0.00132647253)  # within 1e-7 up to 1/2


@dataclass(frozen=True)
class _Tile:
    """The queries of one task."""

    head: Expr
    text: Expr  # the row of the text's first token
    length: Expr
    position: Expr  # of the first query


def attend_whole(op: ops.AttendWhole, args: Arguments, isa: InstructionSet) -> None:
    """Write the attention kernel. A task takes the tiles that start in its own `QUERIES` rows of the step."""
    chunks = opaque(ceil_div(args.tokens, QUERIES))
    with parallel(chunks * (op.query.width // op.head_dim)) as task:
        head = opaque(task // chunks)
        first_row = opaque(task % chunks * QUERIES)
        with loop(opaque(tirx.min(index(QUERIES), args.tokens - first_row))) as i:
            position = opaque(index(load(args[ops.POSITIONS], first_row + i)))
            with when(position % QUERIES == 0):
                length = opaque(index(load(args[ops.LENGTHS], first_row + i)))
                _TileAttention(op, args, isa, _Tile(head, opaque(first_row + i - position), length, position)).run()


class _TileAttention:
    """Writes the attention of one tile, with a softmax that is carried from each block of keys to the next."""

    def __init__(self, op: ops.AttendWhole, args: Arguments, isa: InstructionSet, tile: _Tile) -> None:
        self.op = op
        self.args = args
        self.tile = tile
        self.lanes = isa.lanes
        self.columns = range(0, QUERIES, isa.lanes)
        self.tile_rows = isa.accumulators // len(self.columns)  # keys or features whose sums fit the registers
        self.square_side = math.gcd(op.head_dim, isa.lanes)  # of the squares that are transposed in registers
        self.kv_start = opaque(tile.head // (op.query.width // op.key.width) * op.head_dim)
        self.queries = allocate_lines((op.head_dim, QUERIES))
        self.scores = allocate_lines((BLOCK_KEYS, QUERIES))
        self.totals = allocate_lines((op.head_dim, QUERIES))
        self.maxima = [Variable(splat(MASKED, isa.lanes)) for _ in self.columns]
        self.sums = [Variable(splat(0.0, isa.lanes)) for _ in self.columns]

    def run(self) -> None:
        """Attend, and store the results of the queries that the text has."""
        op = self.op
        tile = self.tile
        count = opaque(tirx.min(index(QUERIES), tile.length - tile.position))
        first = index(0) if op.before is None else opaque(tirx.max(tile.position - op.before, index(0)))
        end = tile.length if op.after is None else opaque(tirx.min(tile.position + count + op.after, tile.length))
        self._read_queries(count)
        with loop(opaque(ceil_div(end - first, BLOCK_KEYS))) as block:
            start = opaque(first + block * BLOCK_KEYS)
            keys = opaque(tirx.min(index(BLOCK_KEYS), end - start))
            earlier = [let(maximum.get()) for maximum in self.maxima]
            self._score(start, keys)
            decays = [let(_exp2(before - now.get())) for before, now in zip(earlier, self.maxima, strict=True)]
            self._exponentiate(keys, decays)
            self._add_values(start, keys, decays)
        self._write_results(count)

    def _read_queries(self, count: Expr) -> None:
        """Transpose the queries, scaled so that scores are powers of 2. Lanes past the text repeat its last."""
        op = self.op
        tile = self.tile
        side = self.square_side
        with loop(QUERIES // side) as share, loop(op.head_dim // side) as part:
            rows = [tile.text + tile.position + tirx.min(share * side + i, count - 1) for i in range(side)]
            square = [load(self.args[op.query], row, tile.head * op.head_dim + part * side, lanes=side) for row in rows]
            for i, vector in enumerate(_transpose(square)):
                store(self.queries, part * side + i, share * side, value=vector * splat(op.scale / math.log(2), side))
                store(self.totals, part * side + i, share * side, value=splat(0.0, side))

    def _score(self, start: Expr, keys: Expr) -> None:
        """Fill `scores` and raise the maxima. Past the block's last key, that key is scored again."""
        op = self.op
        tile_keys = largest_divisor(BLOCK_KEYS, at_most=min(self.tile_rows, MAX_TILE_KEYS))
        with loop(opaque(ceil_div(keys, tile_keys))) as turn:
            positions = [opaque(start + tirx.min(turn * tile_keys + i, keys - 1)) for i in range(tile_keys)]
            sums = [[Variable(self._splat(0.0)) for _ in self.columns] for _ in positions]
            with loop(op.head_dim) as feature:
                queries = [let(load(self.queries, feature, column, lanes=self.lanes)) for column in self.columns]
                for position, own in zip(positions, sums, strict=True):
                    key = let(self._splat(load(self.args[op.key], self.tile.text + position, self.kv_start + feature)))
                    for query, total in zip(queries, own, strict=True):
                        total.set(fma(query, key, total.get()))
            for i, (position, own) in enumerate(zip(positions, sums, strict=True)):
                for column, total, maximum in zip(self.columns, own, self.maxima, strict=True):
                    score = let(self._masked(total.get(), position, column))
                    store(self.scores, turn * tile_keys + i, column, value=score)
                    maximum.set(_larger(maximum.get(), score))

    def _masked(self, score: Expr, key: Expr, column: int) -> Expr:
        """Hide the key at this position from the queries that are too far from it."""
        first = cast("int32", self.tile.position + column - key)
        distances = tirx.Ramp(first, tirx.const(1, "int32"), self.lanes)  # how far each query is after the key
        if self.op.before is not None:
            score = tirx.Select(distances <= splat(self.op.before, self.lanes, "int32"), score, self._splat(MASKED))
        if self.op.after is not None:
            score = tirx.Select(distances >= splat(-self.op.after, self.lanes, "int32"), score, self._splat(MASKED))
        return score

    def _exponentiate(self, keys: Expr, decays: list[Expr]) -> None:
        for total, decay in zip(self.sums, decays, strict=True):
            total.set(total.get() * decay)
        with loop(keys) as key:
            for column, maximum, total in zip(self.columns, self.maxima, self.sums, strict=True):
                weights = let(_exp2(load(self.scores, key, column, lanes=self.lanes) - maximum.get()))
                store(self.scores, key, column, value=weights)
                total.set(total.get() + weights)

    def _add_values(self, start: Expr, keys: Expr, decays: list[Expr]) -> None:
        op = self.op
        tile_features = largest_divisor(op.head_dim, at_most=self.tile_rows)
        with loop(op.head_dim // tile_features) as turn:
            features = [turn * tile_features + i for i in range(tile_features)]
            sums = [
                [
                    Variable(load(self.totals, feature, column, lanes=self.lanes) * decay)
                    for column, decay in zip(self.columns, decays, strict=True)
                ]
                for feature in features
            ]
            with loop(keys) as key:
                weights = [let(load(self.scores, key, column, lanes=self.lanes)) for column in self.columns]
                for feature, own in zip(features, sums, strict=True):
                    value = load(self.args[op.value], self.tile.text + start + key, self.kv_start + feature)
                    value = let(self._splat(value))
                    for weight, total in zip(weights, own, strict=True):
                        total.set(fma(weight, value, total.get()))
            for feature, own in zip(features, sums, strict=True):
                for column, total in zip(self.columns, own, strict=True):
                    store(self.totals, feature, column, value=total.get())

    def _write_results(self, count: Expr) -> None:
        op = self.op
        tile = self.tile
        side = self.square_side
        inverses = self.queries  # which are no longer needed
        for column, total in zip(self.columns, self.sums, strict=True):
            store(inverses, 0, column, value=self._splat(1.0) / total.get())
        with loop(opaque(ceil_div(count, side))) as share, loop(op.head_dim // side) as part:
            inverse = let(load(inverses, 0, share * side, lanes=side))
            square = [load(self.totals, part * side + i, share * side, lanes=side) * inverse for i in range(side)]
            for i, vector in enumerate(_transpose(square)):
                with when(share * side + i < count):
                    row = tile.text + tile.position + share * side + i
                    store(self.args[op.outputs[0]], row, tile.head * op.head_dim + part * side, value=vector)

    def _splat(self, value: Expr) -> Expr:
        return splat(value, self.lanes)


def _transpose(rows: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors, by swapping ever larger blocks across its diagonal."""
    side = len(rows)
    rows = [let(row) for row in rows]
    for size in (1 << power for power in range(side.bit_length() - 1)):
        for i in (i for i in range(side) if not i & size):
            pair = [rows[i], rows[i + size]]
            rows[i] = let(shuffle(pair, [side + lane - size if lane & size else lane for lane in range(side)]))
            rows[i + size] = let(shuffle(pair, [side + lane if lane & size else lane + size for lane in range(side)]))
    return rows


def _larger(a: Expr, b: Expr) -> Expr:
    """Return the maximum in the form that is one instruction, which is `b` if either is NaN."""
    return tirx.Select(a > b, a, b)


def _exp2(x: Expr) -> Expr:
    """Return 2**x for x up to 0, in half the instructions of `vector.exp`."""
    lanes = lanes_of(x)
    x = let(_larger(splat(LEAST_EXPONENT, lanes), let(x)))
    whole = let(nearest_integer(x))
    rest = let(x - cast("float32", whole))
    series = splat(EXP2_TERMS[-1], lanes)
    for term in reversed(EXP2_TERMS[:-1]):
        series = fma(series, rest, splat(term, lanes))
    return bitcast("float32", bitcast("int32", series) + (whole << splat(23, lanes, "int32")))


def pool(op: ops.Pool, args: Arguments, lanes: int) -> None:
    """Write the kernel that makes one row of each text's, adding them in order."""
    rows = args[op.input]
    width = op.input.width
    with parallel(args.tokens) as text:
        count = opaque(index(load(args[op.positions], text)) + 1)
        first = opaque(index(load(args[op.indices], text)) + 1 - count)
        with loop(ceil_div(width, lanes)) as v:
            total = Variable(load_padded(rows, first, v * lanes, lanes=lanes, end=width))
            if op.mode != "cls":
                with loop(count - 1) as i:
                    row = let(load_padded(rows, first + 1 + i, v * lanes, lanes=lanes, end=width))
                    total.set(total.get() + row if op.mode == "mean" else tirx.max(total.get(), row))
            value = total.get() / splat(cast("float32", count), lanes) if op.mode == "mean" else total.get()
            store_clipped(args[op.outputs[0]], text, v * lanes, value=value, end=width)
