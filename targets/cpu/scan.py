"""The gated delta rule and Mamba-2's selective scan on a CPU.

    state     [slots, head and strip, key_dim, 32 columns]. A vector's lanes are columns, so no sum crosses lanes, and
              at a key_dim of 128 a strip is 16 KB, which stays in the first-level cache
    factors   [token, kind, head]: the scalars of each token's update, which a first loop computes

A task takes one strip through all of the step's tokens. It reads the strip from a slot once a segment, and writes it
back only where it is told to. Each token is one pass over the strip: decay and update a row, add it to the result,
and add it to what the next token's key recalls. That last sum has the same order when a segment starts with it,
so the bits do not depend on where a sequence was cut. A segment of one token, as in decoding, goes from slot to slot.
"""

from collections.abc import Callable

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.scan import ScanShape, inverse_length, softplus
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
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
from precast.targets.cpu import vector
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rowwise import sum_features
from precast.targets.cpu.vector import CACHE_LINE, allocate_lines, fma, load_padded, parallel, prefetch
from precast.targets.layout.tiling import ceil_div
from precast.targets.ops import STATE_STRIP

Place = tuple[Buffer, *tuple[Expr, ...]]  # of a strip: a buffer, and the indices before the row

DECAY, GAIN, KEY_SCALE, QUERY_SCALE = KINDS = range(4)  # the last two are by key head
LINE_FLOATS = CACHE_LINE // 4
TOKENS_AHEAD = 3  # rows are further apart than the hardware's prefetcher looks
TILE_VECTORS = 4  # across a row in one pass, or half as many if they would take all the spare registers


def scan(op: ops.Scan, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
    """Write the body of the scan kernel."""
    shape = ScanShape(op)
    factors = allocate((max_tokens, len(KINDS), ceil_div(shape.heads, LINE_FLOATS) * LINE_FLOATS), "float32", "global")
    with parallel(args.tokens) as token:
        _write_factors(shape, args, factors, token, isa.lanes)
    with parallel(op.state.shape[0]) as number:
        _Strip(shape, args, factors, number, isa).run()
    with parallel(args.tokens) as token, loop(op.scale.shape[0]) as group:
        _gated_norm(op, args, token, group, isa.lanes)


def _write_factors(shape: ScanShape, args: Arguments, factors: Buffer, token: Expr, lanes: int) -> None:
    op = shape.op
    with loop(ceil_div(shape.heads, lanes)) as v:

        def read(operand: ops.Operand, *row: Expr) -> Expr:
            return let(load_padded(args[operand], *row, v * lanes, lanes=lanes, end=shape.heads))

        step = softplus(read(op.dt, token) + read(op.dt_bias), vector.exp)
        store(factors, token, DECAY, v * lanes, value=vector.exp(step * read(op.rate)))
        store(factors, token, GAIN, v * lanes, value=vector.sigmoid(read(op.beta, token)) if op.beta else step)
    if op.beta:
        with loop(shape.key_heads) as head:
            key, query = (
                inverse_length(sum_features(args[op.packed], token, start, shape.key_dim, lanes, _add_square))
                for start in (shape.key_start(head), shape.query_start(head))
            )
            store(factors, token, KEY_SCALE, head, value=key)
            store(factors, token, QUERY_SCALE, head, value=query * splat(shape.key_dim**-0.5, 1))


def _add_square(value: Expr, total: Expr) -> Expr:
    value = let(value)
    return fma(value, value, total)


class _Strip:
    """The task for one strip of one head. Keys and queries are used as they come, and their scales are applied once."""

    def __init__(self, shape: ScanShape, args: Arguments, factors: Buffer, number: Expr, isa: InstructionSet) -> None:
        self.shape = shape
        self.op = shape.op
        self.args = args
        self.factors = factors
        self.number = number
        self.lanes = isa.lanes
        self.registers = isa.accumulators
        self.packed = args[self.op.packed]
        self.state = args[self.op.state]
        self.head = opaque(number // shape.strips)
        self.first_column = opaque(number % shape.strips * STATE_STRIP)
        self.key_head = opaque(shape.key_head(self.head))
        self.key_start = let(shape.key_start(self.key_head))
        self.query_start = let(shape.query_start(self.key_head))
        self.value_start = let(shape.value_start(self.head) + self.first_column)
        self.output_start = let(self.head * shape.value_dim + self.first_column)
        self.strip: Place = (allocate_lines((shape.key_dim, STATE_STRIP)),)
        self.recalled = allocate_lines((STATE_STRIP,))  # the next token's key times the strip
        self.values = allocate_lines((STATE_STRIP,))
        self.results = allocate_lines((STATE_STRIP,))

    def run(self) -> None:
        """Write the loop over the step's tokens."""
        tokens = self.args.tokens
        output = self.args[self.op.outputs[0]]
        reads, writes = (self.args[slots] for slots in self.op.slots)
        with loop(tokens) as token:
            source = let(index(load(reads, token)))
            destination = let(index(load(writes, token)))
            following = opaque(tirx.min(token + 1, tokens - 1))
            with when(token + TOKENS_AHEAD < tokens):
                self._prefetch_token(token + TOKENS_AHEAD)
            for column in range(0, STATE_STRIP, self.lanes):
                store(self.values, column, value=splat(0.0, self.lanes))
            with loop(self._columns()) as column:
                store(self.values, column, value=load(self.packed, token, self.value_start + column))
            if self.op.beta:
                with when(source >= 0):
                    self._recall(self._slot(source), token)
            is_alone = opaque(tirx.all(source >= 0, load(reads, following) >= 0))  # it is its segment's only token
            with when(is_alone):
                self._pass(token, self._slot(source), self._slot(destination), ahead=self._next_to_read(token))
            with when(tirx.Not(is_alone)):
                with when(source >= 0):
                    self._copy(self._slot(source), self.strip)
                self._pass(token, self.strip, self.strip, following=following)
                with when(destination >= 0):
                    self._copy(self.strip, self._slot(destination))
            with loop(self._columns()) as column:
                store(output, token, self.output_start + column, value=load(self.results, column))

    def _slot(self, slot: Expr) -> Place:
        return self.state, slot, self.number

    def _next_to_read(self, token: Expr) -> Place:
        """Return the strip that is read after a lone token's: the next segment's, or else the next task's first."""
        is_last = token + 1 == self.args.tokens
        slot = load(self.args[self.op.slots[0]], opaque(tirx.Select(is_last, index(0), token + 1)))
        return self.state, let(index(slot)), opaque(tirx.Select(is_last, self.number + 1, self.number))

    def _columns(self) -> Expr:
        """Return how many of the strip's columns the head has. The rest stay zero."""
        if self.shape.value_dim % STATE_STRIP == 0:
            return STATE_STRIP
        return tirx.min(index(STATE_STRIP), self.shape.value_dim - self.first_column)

    def _feature(self, token: Expr, feature: Expr) -> Expr:
        return let(splat(load(self.packed, token, feature), self.lanes))

    def _factor(self, token: Expr, kind: int) -> Expr:
        head = self.head if kind in (DECAY, GAIN) else self.key_head
        return let(splat(load(self.factors, token, kind, head), self.lanes))

    def _copy(self, source: Place, destination: Place) -> None:
        with loop(self.shape.key_dim) as row:
            for column in range(0, STATE_STRIP, self.lanes):
                store(*destination, row, column, value=load(*source, row, column, lanes=self.lanes))

    def _recall(self, source: Place, token: Expr) -> None:
        """Find what the key of a segment's first token recalls."""
        columns = range(0, STATE_STRIP, self.lanes)
        recalled = [Variable(splat(0.0, self.lanes)) for _ in columns]
        with loop(self.shape.key_dim) as row:
            key = self._feature(token, self.key_start + row)
            for column, total in zip(columns, recalled, strict=True):
                total.set(fma(key, load(*source, row, column, lanes=self.lanes), total.get()))
        for column, total in zip(columns, recalled, strict=True):
            store(self.recalled, column, value=total.get())

    def _prefetch_token(self, token: Expr) -> None:
        for offset in range(0, self.shape.key_dim, LINE_FLOATS):
            prefetch(self.packed, token, self.key_start + offset)
            prefetch(self.packed, token, self.query_start + offset)
        for offset in range(0, STATE_STRIP, LINE_FLOATS):
            prefetch(self.packed, token, self.value_start + offset)
            prefetch(self.args[self.op.outputs[0]], token, self.output_start + offset)

    def _pass(
        self, token: Expr, source: Place, destination: Place, *, following: Expr = None, ahead: Place | None = None
    ) -> None:
        """Take the strip past one token.

        Along the way, find what the key of the token `following` recalls, or ask memory for the strip `ahead`.
        """
        lanes = self.lanes
        recalls = self.op.beta is not None and following is not None
        registers = TILE_VECTORS * (3 if recalls else 2)  # each vector's update and result, and what it recalls
        width = min(STATE_STRIP, lanes * (TILE_VECTORS if registers < self.registers else TILE_VECTORS // 2))
        decay = self._factor(token, DECAY)
        with loop(STATE_STRIP // width) as tile:
            columns = [tile * width + offset for offset in range(0, width, lanes)]
            updates = [self._update(token, column, decay) for column in columns]
            results = [Variable(splat(0.0, lanes)) for _ in columns]
            recalled = [Variable(splat(0.0, lanes)) for _ in columns]
            with loop(self.shape.key_dim) as row:
                if ahead:
                    for offset in range(0, width, LINE_FLOATS):  # in the order of their addresses
                        prefetch(*ahead, 0, (tile * self.shape.key_dim + row) * width + offset)
                key = self._feature(token, self.key_start + row)
                query = self._feature(token, self.query_start + row)
                next_key = self._feature(following, self.key_start + row) if recalls else None
                for column, update, result, total in zip(columns, updates, results, recalled, strict=True):
                    entry = let(fma(load(*source, row, column, lanes=lanes), decay, key * update))
                    store(*destination, row, column, value=entry)
                    result.set(fma(query, entry, result.get()))
                    if recalls:
                        total.set(fma(next_key, entry, total.get()))
            for column, result, total in zip(columns, results, recalled, strict=True):
                store(self.recalled, column, value=total.get())
                store(self.results, column, value=self._finish(token, column, result.get()))

    def _update(self, token: Expr, column: Expr, decay: Expr) -> Expr:
        """Return what the token adds to each row of the state, before the row's feature of the key multiplies it."""
        value = load(self.values, column, lanes=self.lanes)
        gain = self._factor(token, GAIN)
        if not self.op.beta:
            return let(value * gain)
        key_scale = self._factor(token, KEY_SCALE)
        recalled = let(load(self.recalled, column, lanes=self.lanes) * key_scale)
        error = let(fma(recalled, decay * splat(-1.0, self.lanes), value))
        return let(error * let(gain * key_scale))

    def _finish(self, token: Expr, column: Expr, result: Expr) -> Expr:
        if self.op.skip is None:
            return result * self._factor(token, QUERY_SCALE)
        skip = splat(load(self.args[self.op.skip], self.head), self.lanes)
        return fma(load(self.values, column, lanes=self.lanes), skip, result)


def _gated_norm(op: ops.Scan, args: Arguments, token: Expr, group: Expr, lanes: int) -> None:
    """Normalize and gate one group of a token's results, in place."""
    output = args[op.outputs[0]]
    size = op.scale.shape[1]
    start = let(group * size)

    def gated(value: Expr, i: Expr) -> Expr:
        gate = let(load(args[op.gate], token, start + i, lanes=lanes_of(value)))
        return value * let(gate * vector.sigmoid(gate))

    def rewrite(change: Callable[[Expr, Expr], Expr]) -> None:
        for first, count, step in ((0, size // lanes, lanes), (size - size % lanes, size % lanes, 1)):
            with loop(count) as turn:
                i = first + turn * step
                store(output, token, start + i, value=change(load(output, token, start + i, lanes=step), i))

    if not op.beta:
        rewrite(gated)
    squares = sum_features(output, token, start, size, lanes, _add_square)
    factor = let(splat(1.0, 1) / tirx.sqrt(squares / splat(size, 1) + splat(op.epsilon, 1)))

    def normalized(value: Expr, i: Expr) -> Expr:
        step = lanes_of(value)
        value = value * splat(factor, step) * load(args[op.scale], group, i, lanes=step)
        return gated(value, i) if op.beta else value

    rewrite(normalized)
