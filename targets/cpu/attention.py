"""Paged causal attention over a float16 or int8 cache.

A page holds its keys transposed, [feature, slot], so that a vector is one feature of several keys and a score
needs no sum across lanes. Values lie [slot, feature] for the same reason. A task is one token and the query heads
that share a key head. It walks the sequence in blocks that start at fixed positions, so its arithmetic depends
on nothing but the token's own sequence.
"""

from dataclasses import dataclass

from tvm import tirx

from precast.runtime.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rowwise import read_head
from precast.targets.cpu.vector import across_lanes, exp, fma, nearest_integer, parallel, prefetch, tanh
from precast.targets.layout import KEYS, VALUES, WIDEST_VECTOR, cached_offset, largest_divisor, round_up, scale_offset
from precast.targets.tir import (
    SMALLEST_PEAK,
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    cast,
    index,
    lanes_of,
    let,
    load,
    loop,
    magnitude_bits,
    page_number,
    splat,
    store,
)

BLOCK_PAGES = 16  # pages scored before their values are added: the softmax is rescaled once a block
BLOCK = BLOCK_PAGES * PAGE_SIZE
MASKED = -1e30


def attend(op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
    """Write the kernel's body."""
    _append(op, args)
    sharing = op.query.width // op.key.width
    heads = largest_divisor(sharing, at_most=isa.accumulators * isa.lanes // PAGE_SIZE)
    with parallel(args.tokens * (op.cache.heads * sharing // heads)) as task:
        first_head = let(task // args.tokens * heads)
        _Task(op, args, isa, let(task % args.tokens), first_head, heads, let(first_head // sharing)).run()


def _append(op: ops.Attend, args: Arguments) -> None:
    cache, head_dim = args[op.cache], op.cache.head_dim
    with parallel(args.tokens) as token:
        position = let(index(load(args[ops.POSITIONS], token)))
        page, slot = page_number(args, token, position // PAGE_SIZE), position % PAGE_SIZE
        features = allocate((head_dim,), "float32")
        with loop(op.cache.heads) as head:
            for kind, rows, rotary in ((KEYS, op.key, op.key_rotary), (VALUES, op.value, None)):
                read_head(args[rows], token, head, head_dim, rotary, args, lambda i, x: store(features, i, value=x))
                if op.cache.dtype == "int8":
                    scale = _scale_to_bytes(features, head_dim)
                    store(cache, page, head, kind, scale_offset(op.cache, slot), value=bitcast("int8", scale))
                with loop(head_dim) as feature:
                    offset = cached_offset(op.cache, kind, slot, feature)
                    store(cache, page, head, kind, offset, value=cast(op.cache.dtype, load(features, feature)))


def _scale_to_bytes(features: Buffer, count: int) -> Expr:
    """Round `features` in place to whole numbers within 127, and return what they must be multiplied by."""
    largest = Variable(splat(0, 1, "int32"))
    with loop(count) as feature:
        largest.set(tirx.max(largest.get(), magnitude_bits(load(features, feature))))
    scale = let((bitcast("float32", largest.get()) + splat(SMALLEST_PEAK, 1)) / splat(127.0, 1))
    with loop(count) as feature:
        store(features, feature, value=cast("float32", nearest_integer(load(features, feature) / scale)))
    return scale


@dataclass(frozen=True)
class _Block:
    """The part of a block that a token sees."""

    first_page: Expr  # counted along the sequence
    pages: Expr
    start: Expr  # the visible slots, counted from the first page's first
    stop: Expr


class _Task:
    """One token's attention for `heads` query heads, by online softmax."""

    def __init__(
        self,
        op: ops.Attend,
        args: Arguments,
        isa: InstructionSet,
        token: Expr,
        first_head: Expr,
        heads: int,
        key_head: Expr,
    ) -> None:
        self.op, self.args, self.isa, self.cache = op, args, isa, args[op.cache]
        self.token, self.first_head, self.heads, self.key_head = token, first_head, heads, key_head
        self.padded_dim = round_up(op.cache.head_dim, WIDEST_VECTOR)
        self.queries = allocate((heads, op.cache.head_dim), "float32")
        self.scores = allocate((heads, BLOCK), "float32")  # and then their exponentials
        self.weighted = allocate((heads, self.padded_dim), "float32")  # values so far, not yet divided by `totals`
        self.peaks = allocate((heads,), "float32")
        self.totals = allocate((heads,), "float32")

    def run(self) -> None:
        op, head_dim = self.op, self.op.cache.head_dim
        with loop(self.heads) as head:
            self._start_head(head)
        stop = let(index(load(self.args[ops.POSITIONS], self.token)) + 1)
        start = index(0) if op.window is None else let(tirx.max(stop - 1 - op.window, index(0)))
        with loop(tirx.ceildiv(stop, BLOCK) - start // BLOCK) as i:
            origin = let((start // BLOCK + i) * BLOCK)
            first_page = let(tirx.max(start, origin) // PAGE_SIZE)
            visible = let(tirx.min(stop, origin + BLOCK) - first_page * PAGE_SIZE)
            hidden = let(tirx.max(start - first_page * PAGE_SIZE, index(0)))
            block = _Block(first_page, let(tirx.ceildiv(visible, PAGE_SIZE)), hidden, visible)
            self._score(block)
            with loop(self.heads) as head:
                self._exponentiate(block, head)
            self._add_values(block)
        with loop(self.heads) as head, loop(head_dim) as feature:
            value = load(self.weighted, head, feature) / load(self.totals, head)
            store(self.args[op.outputs[0]], self.token, (self.first_head + head) * head_dim + feature, value=value)

    def _start_head(self, head: Expr) -> None:
        op = self.op

        def write(feature: Expr, value: Expr) -> None:
            store(self.queries, head, feature, value=value * splat(op.scale, 1))

        rows = self.args[op.query]
        read_head(rows, self.token, self.first_head + head, op.cache.head_dim, op.query_rotary, self.args, write)
        store(self.peaks, head, value=splat(MASKED, 1))
        store(self.totals, head, value=splat(0.0, 1))
        with loop(self.padded_dim) as feature:
            store(self.weighted, head, feature, value=splat(0.0, 1))

    def _score(self, block: _Block) -> None:
        """Several pages at once, so that there are enough independent sums to fill the multipliers."""
        lanes = self.isa.lanes
        together = largest_divisor(BLOCK_PAGES, min(4, self.isa.accumulators * lanes // (self.heads * PAGE_SIZE)))
        with loop(tirx.ceildiv(block.pages, together)) as batch:
            # Past the last page, score it again: those scores are never read.
            numbers = [block.first_page + tirx.min(batch * together + i, block.pages - 1) for i in range(together)]
            pages = [page_number(self.args, self.token, number) for number in numbers]
            places = [(page, slot) for page in pages for slot in range(0, PAGE_SIZE, lanes)]
            sums = [[Variable(splat(0.0, lanes)) for _ in places] for _ in range(self.heads)]
            with loop(self.op.cache.head_dim) as feature:
                for page in pages:
                    prefetch(self.cache, page, self.key_head, VALUES, feature * PAGE_SIZE)
                queries = [let(splat(load(self.queries, head, feature), lanes)) for head in range(self.heads)]
                for i, (page, slot) in enumerate(places):
                    keys = self._cached(page, KEYS, feature * PAGE_SIZE + slot)
                    for query, head_sums in zip(queries, sums, strict=True):
                        head_sums[i].set(fma(keys, query, head_sums[i].get()))
            for head, head_sums in enumerate(sums):
                for i, (total, (page, slot)) in enumerate(zip(head_sums, places, strict=True)):
                    score = self._scaled(total.get(), page, KEYS, slot)
                    if cap := self.op.softcap:
                        score = tanh(score / splat(cap, lanes)) * splat(cap, lanes)
                    store(self.scores, head, batch * together * PAGE_SIZE + i * lanes, value=score)

    def _exponentiate(self, block: _Block, head: Expr) -> None:
        lanes, scores = self.isa.lanes, self.scores
        vectors = let(tirx.ceildiv(block.stop, lanes))
        # Unseen slots hold whatever the page's last owner left, so their scores are overwritten, never multiplied.
        for first, end in ((index(0), block.start), (block.stop, vectors * lanes)):
            with loop(end - first) as slot:
                store(scores, head, first + slot, value=splat(MASKED, 1))
        old_peak = let(load(self.peaks, head))
        peaks = Variable(splat(old_peak, lanes))
        with loop(vectors) as v:
            peaks.set(tirx.max(peaks.get(), load(scores, head, v * lanes, lanes=lanes)))
        peak = across_lanes(tirx.max, peaks.get())
        totals = Variable(splat(0.0, lanes))
        with loop(vectors) as v:
            weights = let(exp(load(scores, head, v * lanes, lanes=lanes) - splat(peak, lanes)))
            store(scores, head, v * lanes, value=weights)
            totals.set(totals.get() + weights)
        shrink = let(exp(old_peak - peak))
        store(self.peaks, head, value=peak)
        store(self.totals, head, value=fma(load(self.totals, head), shrink, across_lanes(tirx.Add, totals.get())))
        with loop(self.padded_dim) as feature:
            store(self.weighted, head, feature, value=load(self.weighted, head, feature) * shrink)

    def _add_values(self, block: _Block) -> None:
        lanes = self.isa.lanes
        vectors = largest_divisor(self.padded_dim // lanes, at_most=self.isa.accumulators // self.heads)
        with loop(self.padded_dim // (vectors * lanes)) as strip:
            features = [(strip * vectors + v) * lanes for v in range(vectors)]
            sums = [
                [Variable(load(self.weighted, head, feature, lanes=lanes)) for feature in features]
                for head in range(self.heads)
            ]
            with loop(block.pages) as number:
                page = page_number(self.args, self.token, block.first_page + number)
                first = let(tirx.max(block.start - number * PAGE_SIZE, index(0)))
                with loop(tirx.min(block.stop - number * PAGE_SIZE, index(PAGE_SIZE)) - first) as i:
                    slot = first + i
                    weights = [
                        let(
                            splat(
                                self._scaled(load(self.scores, h, number * PAGE_SIZE + slot), page, VALUES, slot), lanes
                            )
                        )
                        for h in range(self.heads)
                    ]
                    for v, feature in enumerate(features):
                        values = self._cached(page, VALUES, slot * self.padded_dim + feature)
                        for weight, head_sums in zip(weights, sums, strict=True):
                            head_sums[v].set(fma(values, weight, head_sums[v].get()))
            for head, head_sums in enumerate(sums):
                for feature, total in zip(features, head_sums, strict=True):
                    store(self.weighted, head, feature, value=total.get())

    def _scaled(self, value: Expr, page: Expr, kind: int, slot: Expr) -> Expr:
        """`value` times the scales of the slots from `slot`, if the cache has them."""
        if self.op.cache.dtype != "int8":
            return value
        offset = scale_offset(self.op.cache, slot)
        return value * bitcast(
            "float32", load(self.cache, page, self.key_head, kind, offset, lanes=4 * lanes_of(value))
        )

    def _cached(self, page: Expr, kind: int, offset: Expr) -> Expr:
        return let(cast("float32", load(self.cache, page, self.key_head, kind, offset, lanes=self.isa.lanes)))
