"""A few queries' attention over one block of a float16 or int8 cache: some tokens' heads that share a key head.

A page holds its keys transposed, [feature, slot], so that a vector is one feature of several keys and a score
needs no sum across lanes. Values lie [slot, feature] for the same reason. Memory is kept busy throughout: the values
load while the keys are scored, and the next block's keys while the values are added.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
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
    page_number,
    splat,
    store,
    when,
)
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.vector import CACHE_LINE, across_lanes, allocate_lines, exp, fma, prefetch, tanh
from precast.targets.layout.panels import KEYS, VALUES, WIDEST_VECTOR, largest_divisor, round_up, scale_offset

BLOCK_PAGES = 16
BLOCK = BLOCK_PAGES * PAGE_SIZE
MASKED = -1e30


class Pages:
    """A layer's cache as [head, keys or values, page], so that what a head reads of consecutive pages is one stream.

    Nothing but these kernels reads the cache, so the order is theirs to choose.
    """

    def __init__(self, cache: ops.Cache, args: Arguments) -> None:
        self._count, *_, self._size = args[cache].shape
        self.flat = T.decl_buffer([math.prod(args[cache].shape)], cache.dtype, data=args[cache].data)

    def start(self, page: Expr, head: Expr, kind: int) -> Expr:
        """Where one head's keys or values of a page start in `flat`."""
        return opaque(((head * 2 + kind) * self._count + page) * self._size)


@dataclass(frozen=True)
class Block:
    """The part of a block that a token sees."""

    token: Expr
    key_head: Expr
    first_page: Expr  # counted along the sequence
    pages: Expr
    start: Expr  # the visible slots, counted from the first page's first
    stop: Expr


class BlockAttention:
    """Scores, their softmax, and the values that they weigh.

    `seen` has what each token sees: the same as the one before it, or one slot more. Query `i * heads + head` is of
    token `i`. The tokens share nothing but loads, so each gets the result that it would alone.
    """

    def __init__(self, op: ops.Attend, args: Arguments, isa: InstructionSet, heads: int, seen: Sequence[Block]) -> None:
        self.op, self.args, self.isa, self.heads, self.seen = op, args, isa, heads, seen
        self.queries = len(seen) * heads
        self.cache = Pages(op.cache, args)
        self.padded_dim = round_up(op.cache.head_dim, WIDEST_VECTOR)
        self.line = CACHE_LINE // (1 if op.cache.dtype == "int8" else 2)  # in elements
        self.scores = allocate_lines((self.queries, BLOCK))  # and then their exponentials

    def run(self, queries: Buffer, row: Expr, result: Buffer, *, then: Block) -> None:
        """Fill `result[i, head]` with the weighted values, the largest score and the sum of the weights."""
        self._score(queries, row)
        for i in range(len(self.seen)):
            with loop(self.heads) as head:
                self._exponentiate(i, head, result)
        self._add_values(result, then)

    def _each(self) -> list[tuple[int, int]]:
        """Each query's token and head."""
        return [divmod(query, self.heads) for query in range(self.queries)]

    def _start(self, block: Block, number: Expr, kind: int) -> Expr:
        """Of the block's page number `number`. Past its last page, or if it has none, of the last that it can see."""
        page = page_number(self.args, block.token, block.first_page + tirx.min(number, block.pages - 1))
        return self.cache.start(page, block.key_head, kind)

    def _score(self, queries: Buffer, row: Expr) -> None:
        """Several pages at once, so that there are enough independent sums to fill the multipliers."""
        lanes, block, head_dim = self.isa.lanes, self.seen[-1], self.op.cache.head_dim
        together = largest_divisor(BLOCK_PAGES, min(4, self.isa.accumulators * lanes // (self.queries * PAGE_SIZE)))
        features = largest_divisor(head_dim, at_most=self.line // PAGE_SIZE)  # that share a cache line
        batches = opaque(tirx.ceildiv(block.pages, together))
        with loop(batches) as batch:
            # Past the last page, it is scored again: those scores are never read.
            keys = [self._start(block, batch * together + i, KEYS) for i in range(together)]
            values = [self._start(block, i * batches + batch, VALUES) for i in range(together)]
            places = [(start, slot) for start in keys for slot in range(0, PAGE_SIZE, lanes)]
            sums = [[Variable(splat(0.0, lanes)) for _ in places] for _ in range(self.queries)]
            with loop(head_dim // features) as line:
                for start in values:
                    prefetch(self.cache.flat, start + line * features * PAGE_SIZE)
                for feature in (line * features + i for i in range(features)):
                    factors = [let(splat(load(queries, row + i, head, feature), lanes)) for i, head in self._each()]
                    for i, (start, slot) in enumerate(places):
                        cached = self._cached(start + feature * PAGE_SIZE + slot)
                        for factor, own in zip(factors, sums, strict=True):
                            own[i].set(fma(cached, factor, own[i].get()))
            for query, own in enumerate(sums):
                for i, (total, (start, slot)) in enumerate(zip(own, places, strict=True)):
                    score = self._scaled(total.get(), start, slot)
                    if cap := self.op.softcap:
                        score = tanh(score / splat(cap, lanes)) * splat(cap, lanes)
                    store(self.scores, query, batch * together * PAGE_SIZE + i * lanes, value=score)

    def _exponentiate(self, i: int, head: Expr, result: Buffer) -> None:
        """On several registers at once, since each step of `exp` waits for the one before."""
        lanes = self.isa.lanes * largest_divisor(4, at_most=self.isa.accumulators // 6)
        scores, block, query = self.scores, self.seen[i], i * self.heads + head
        vectors = let(tirx.ceildiv(block.stop, lanes))
        # Unseen slots hold whatever the page's last owner left, so their scores are overwritten, never multiplied.
        for first, end in ((index(0), block.start), (block.stop, vectors * lanes)):
            with loop(end - first) as slot:
                store(scores, query, first + slot, value=splat(MASKED, 1))
        peaks = Variable(splat(MASKED, lanes))
        with loop(vectors) as v:
            peaks.set(tirx.max(peaks.get(), load(scores, query, v * lanes, lanes=lanes)))
        peak = across_lanes(tirx.max, peaks.get())
        totals = Variable(splat(0.0, lanes))
        with loop(vectors) as v:
            weights = let(exp(load(scores, query, v * lanes, lanes=lanes) - splat(peak, lanes)))
            store(scores, query, v * lanes, value=weights)
            totals.set(totals.get() + weights)
        store(result, i, head, self.padded_dim, value=peak)
        store(result, i, head, self.padded_dim + 1, value=across_lanes(tirx.Add, totals.get()))

    def _add_values(self, result: Buffer, then: Block) -> None:
        """The slots that all the tokens see, and then those that only the later ones do."""
        lanes, block = self.isa.lanes, self.seen[0]
        vectors = largest_divisor(self.padded_dim // lanes, at_most=self.isa.accumulators // self.queries)
        width, strips = vectors * lanes, self.padded_dim // (vectors * lanes)
        with loop(strips) as strip:
            features = [strip * width + v * lanes for v in range(vectors)]
            sums = {query: [Variable(splat(0.0, lanes)) for _ in features] for query in range(self.queries)}
            with loop(block.pages) as number:
                start, turn = self._start(block, number, VALUES), opaque(strip * block.pages + number)
                next_keys = opaque(self._start(then, turn // strips, KEYS) + turn % strips * PAGE_SIZE * width)
                first = opaque(tirx.max(block.start - number * PAGE_SIZE, index(0)))
                with loop(opaque(tirx.min(block.stop - number * PAGE_SIZE, index(PAGE_SIZE)) - first)) as i:
                    for offset in range(0, width, self.line):
                        prefetch(self.cache.flat, next_keys + (first + i) * width + offset)
                    self._add_slot(sums, features, start, number, first + i)
            for i, (before, own) in enumerate(pairwise(self.seen), 1):
                later = {query: totals for query, totals in sums.items() if query >= i * self.heads}
                with when(own.stop > before.stop):
                    number, slot = opaque(before.stop // PAGE_SIZE), opaque(before.stop % PAGE_SIZE)
                    self._add_slot(later, features, self._start(own, number, VALUES), number, slot)
            for (i, head), totals in zip(self._each(), sums.values(), strict=True):
                for feature, total in zip(features, totals, strict=True):
                    store(result, i, head, feature, value=total.get())

    def _add_slot(
        self, sums: dict[int, list[Variable]], features: Sequence[Expr], start: Expr, number: Expr, slot: Expr
    ) -> None:
        """Add one slot of page `number`, whose values are at `start`, to some queries' sums."""
        scores = [load(self.scores, query, number * PAGE_SIZE + slot) for query in sums]
        weights = [let(splat(self._scaled(score, start, slot), self.isa.lanes)) for score in scores]
        for v, feature in enumerate(features):
            values = self._cached(start + slot * self.padded_dim + feature)
            for weight, totals in zip(weights, sums.values(), strict=True):
                totals[v].set(fma(values, weight, totals[v].get()))

    def _scaled(self, value: Expr, start: Expr, slot: Expr) -> Expr:
        """`value` times the scales of the slots from `slot`, if the cache has them."""
        if self.op.cache.dtype != "int8":
            return value
        offset = start + scale_offset(self.op.cache, slot)
        return value * bitcast("float32", load(self.cache.flat, offset, lanes=4 * lanes_of(value)))

    def _cached(self, offset: Expr) -> Expr:
        return let(cast("float32", load(self.cache.flat, offset, lanes=self.isa.lanes)))
