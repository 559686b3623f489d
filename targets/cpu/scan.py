"""The gated delta rule and Mamba-2's selective scan on a CPU.

    state     [slots, head and strip, key_dim, 32 columns]. A vector's lanes are columns, so no sum crosses lanes, and
              at a key_dim of 128 a strip is 16 KB, which stays in the first-level cache
    factors   [token, kind, head]: the scalars of each token's update, which a first loop computes

A task takes one strip through all of the step's tokens. It reads the strip from a slot once a segment, and writes it
back only where it is told to. Each token is one pass over the strip: decay and update a row, add it to the result,
and add it to what the next token's key recalls. That last sum has the same order when a segment starts with it,
so the bits do not depend on where a sequence was cut.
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

DECAY, GAIN, KEY_SCALE, QUERY_SCALE = KINDS = range(4)  # the last two are by key head
LINE_FLOATS = CACHE_LINE // 4
TOKENS_AHEAD = 3  # rows are further apart than the hardware's prefetcher looks
REGISTERS_PER_VECTOR = 3  # its result, what it recalls, and its update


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
        vectors = 4 if isa.accumulators >= 2 * 4 * REGISTERS_PER_VECTOR else 2  # half the registers are left over
        self.tile = min(STATE_STRIP, vectors * isa.lanes)  # the columns of one pass
        self.packed = args[self.op.packed]
        self.state = args[self.op.state]
        self.head = opaque(number // shape.strips)
        self.first_column = opaque(number % shape.strips * STATE_STRIP)
        self.key_head = opaque(shape.key_head(self.head))
        self.key_start = let(shape.key_start(self.key_head))
        self.query_start = let(shape.query_start(self.key_head))
        self.value_start = let(shape.value_start(self.head) + self.first_column)
        self.output_start = let(self.head * shape.value_dim + self.first_column)
        self.strip = allocate_lines((shape.key_dim, STATE_STRIP))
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
            with when(source >= 0):
                self._read_slot(source, token)
            with when(token + TOKENS_AHEAD < tokens):
                self._prefetch_token(token + TOKENS_AHEAD)
            for column in range(0, STATE_STRIP, self.lanes):
                store(self.values, column, value=splat(0.0, self.lanes))
            with loop(self._columns()) as column:
                store(self.values, column, value=load(self.packed, token, self.value_start + column))
            self._advance(token, source)
            with loop(self._columns()) as column:
                store(output, token, self.output_start + column, value=load(self.results, column))
            destination = let(index(load(writes, token)))
            with when(destination >= 0), loop(self.shape.key_dim) as row:
                for column in range(0, STATE_STRIP, self.lanes):
                    kept = load(self.strip, row, column, lanes=self.lanes)
                    store(self.state, destination, self.number, row, column, value=kept)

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

    def _read_slot(self, slot: Expr, token: Expr) -> None:
        """Copy the strip from a slot, and find what the key of the segment's first token recalls."""
        columns = range(0, STATE_STRIP, self.lanes)
        recalled = [Variable(splat(0.0, self.lanes)) for _ in columns]
        with loop(self.shape.key_dim) as row:
            key = self._feature(token, self.key_start + row)
            for column, total in zip(columns, recalled, strict=True):
                entry = let(load(self.state, slot, self.number, row, column, lanes=self.lanes))
                store(self.strip, row, column, value=entry)
                if self.op.beta:
                    total.set(fma(key, entry, total.get()))
        for column, total in zip(columns, recalled, strict=True):
            store(self.recalled, column, value=total.get())

    def _prefetch_token(self, token: Expr) -> None:
        for offset in range(0, self.shape.key_dim, LINE_FLOATS):
            prefetch(self.packed, token, self.key_start + offset)
            prefetch(self.packed, token, self.query_start + offset)
        for offset in range(0, STATE_STRIP, LINE_FLOATS):
            prefetch(self.packed, token, self.value_start + offset)
            prefetch(self.args[self.op.outputs[0]], token, self.output_start + offset)

    def _advance(self, token: Expr, source: Expr) -> None:
        """Take the strip past one token.

        Where another strip will be read from memory next, the pass asks for it row by row, which hides the wait.
        That is the next segment's, or after a last segment of one token, the next task's.
        """
        is_last = token + 1 == self.args.tokens
        following = opaque(tirx.min(token + 1, self.args.tokens - 1))
        reads = self.args[self.op.slots[0]]
        slot = opaque(tirx.Select(is_last, index(load(reads, 0)), index(load(reads, following))))
        number = opaque(tirx.Select(is_last, self.number + 1, self.number))
        reads_next = opaque(tirx.all(source >= 0, slot >= 0))

        def fetch_ahead(row: Expr, first: Expr) -> None:
            for offset in range(0, self.tile, LINE_FLOATS):
                prefetch(self.state, slot, number, row, first + offset)

        with when(reads_next):
            self._pass(token, following, fetch_ahead)
        with when(tirx.Not(reads_next)):
            self._pass(token, following, lambda row, first: None)

    def _pass(self, token: Expr, following: Expr, on_row: Callable[[Expr, Expr], None]) -> None:
        lanes = self.lanes
        decay = self._factor(token, DECAY)
        with loop(STATE_STRIP // self.tile) as tile:
            columns = [tile * self.tile + offset for offset in range(0, self.tile, lanes)]
            updates = [self._update(token, column, decay) for column in columns]
            results = [Variable(splat(0.0, lanes)) for _ in columns]
            recalled = [Variable(splat(0.0, lanes)) for _ in columns]
            with loop(self.shape.key_dim) as row:
                on_row(row, columns[0])
                key = self._feature(token, self.key_start + row)
                query = self._feature(token, self.query_start + row)
                next_key = self._feature(following, self.key_start + row)
                for column, update, result, total in zip(columns, updates, results, recalled, strict=True):
                    entry = let(fma(load(self.strip, row, column, lanes=lanes), decay, key * update))
                    store(self.strip, row, column, value=entry)
                    result.set(fma(query, entry, result.get()))
                    if self.op.beta:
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
