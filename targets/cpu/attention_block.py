"""Attention of a few queries that share a KV head over one block of a float16 cache, in float32.

    keys     [feature, slot] in a page, so that a vector is one feature of several keys
    values   [slot, feature] in a page, so that a vector is several features of one value

Either way, no sum crosses lanes. Memory is kept busy throughout: the values are prefetched while the keys are scored,
and the next block's keys while the values are added.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tvm import tirx

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    cast,
    index,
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
from precast.targets.cpu.kv_cache import Pages
from precast.targets.cpu.rowwise import read_head
from precast.targets.cpu.vector import CACHE_LINE, allocate_lines, exp, fma, prefetch, reduce_lanes, tanh
from precast.targets.layout.kv_pages import KEYS, VALUES, padded_dim
from precast.targets.layout.tiling import ceil_div, largest_divisor

BLOCK_PAGES = 16
BLOCK_SIZE = BLOCK_PAGES * PAGE_SIZE  # in tokens
MASKED = -1e30  # the score of a key that a query cannot see
MAX_TILE_PAGES = 4  # whose keys are scored at once
MAX_EXP_VECTORS = 4  # that are exponentiated at once
LINE_ELEMENTS = CACHE_LINE // 2


@dataclass(frozen=True)
class Block:
    """The part of a block that a token sees."""

    token: Expr
    key_head: Expr
    first_page: Expr  # counted along the sequence
    pages: Expr
    start: Expr  # the visible slots, counted from the first page's first
    stop: Expr

    def page_start(self, args: Arguments, cache: Pages, number: Expr, kind: int) -> Expr:
        """Return the cache offset of the block's page `number`, clamped to the last page that the token sees."""
        page = page_number(args, self.token, self.first_page + tirx.min(number, self.pages - 1))
        return cache.start(page, self.key_head, kind)


class Queries:
    """The queries of a task's tokens, scaled and with RoPE applied."""

    def __init__(self, op: ops.Attend, args: Arguments, rows: int) -> None:
        self._op = op
        self._args = args
        self.features = allocate_lines((rows, op.cache.head_dim))

    def read(self, row: Expr, token: Expr, head: Expr) -> None:
        """Fill a row with one query head of a token."""
        op = self._op

        def write(feature: Expr, value: Expr) -> None:
            store(self.features, row, feature, value=value * splat(op.scale, 1))

        read_head(self._args[op.query], token, head, op.cache.head_dim, op.query_rotary, self._args, write)


class BlockAttention:
    """The attention of a tile of queries over one block: scores, softmax, and the weighted sum of values.

    `views` has what each token sees: the same as the token before it, or one slot more. Query `i * heads + head` is
    token `i`'s. The tokens share nothing but loads, so each gets the result that it would get alone.
    """

    def __init__(
        self, op: ops.Attend, args: Arguments, isa: InstructionSet, heads: int, views: Sequence[Block]
    ) -> None:
        self.op = op
        self.args = args
        self.isa = isa
        self.heads = heads
        self.views = views
        self.queries = len(views) * heads
        self.cache = Pages(op.cache, args)
        self.padded_dim = padded_dim(op.cache)
        self.scores = allocate_lines((self.queries, BLOCK_SIZE))  # [query, slot]: scores, and later their exponentials

    def run(self, queries: Queries, row: Expr, result: Buffer, *, next_block: Block) -> None:
        """Fill each row of `result` with the weighted values, the maximum score and the sum of the weights."""
        self._score(queries.features, row)
        for i in range(len(self.views)):
            with loop(self.heads) as head:
                self._exponentiate(i, head, result)
        self._add_values(result, next_block)

    def _start(self, block: Block, number: Expr, kind: int) -> Expr:
        return block.page_start(self.args, self.cache, number, kind)

    def _score(self, queries: Buffer, row: Expr) -> None:
        """Fill `scores`, several pages at once, so that enough independent sums fill the multipliers."""
        lanes = self.isa.lanes
        block = self.views[-1]
        head_dim = self.op.cache.head_dim
        pages_in_registers = self.isa.accumulators * lanes // (self.queries * PAGE_SIZE)
        tile_pages = largest_divisor(BLOCK_PAGES, at_most=min(MAX_TILE_PAGES, pages_in_registers))
        features = largest_divisor(head_dim, at_most=LINE_ELEMENTS // PAGE_SIZE)  # that share a cache line
        batches = opaque(ceil_div(block.pages, tile_pages))
        with loop(batches) as batch:
            # Past the last page, it is scored again: those scores are never read.
            keys = [self._start(block, batch * tile_pages + i, KEYS) for i in range(tile_pages)]
            values = [self._start(block, i * batches + batch, VALUES) for i in range(tile_pages)]
            places = [(start, slot) for start in keys for slot in range(0, PAGE_SIZE, lanes)]
            sums = [[Variable(splat(0.0, lanes)) for _ in places] for _ in range(self.queries)]
            with loop(head_dim // features) as line:
                for start in values:
                    prefetch(self.cache.flat, start + line * features * PAGE_SIZE)
                for feature in (line * features + i for i in range(features)):
                    factors = [let(splat(load(queries, row + i, feature), lanes)) for i in range(self.queries)]
                    for i, (start, slot) in enumerate(places):
                        cached = self._cached(start + feature * PAGE_SIZE + slot)
                        for factor, own in zip(factors, sums, strict=True):
                            own[i].set(fma(cached, factor, own[i].get()))
            for query, own in enumerate(sums):
                for i, total in enumerate(own):
                    score = total.get()
                    if cap := self.op.softcap:
                        score = tanh(score / splat(cap, lanes)) * splat(cap, lanes)
                    store(self.scores, query, batch * tile_pages * PAGE_SIZE + i * lanes, value=score)

    def _exponentiate(self, i: int, head: Expr, result: Buffer) -> None:
        """Turn a query's scores into weights, several vectors at once, since `exp` is a chain of dependent steps."""
        lanes = self.isa.lanes * largest_divisor(MAX_EXP_VECTORS, at_most=self.isa.accumulators // 6)
        scores = self.scores
        block = self.views[i]
        query = i * self.heads + head
        vectors = let(ceil_div(block.stop, lanes))
        # Unseen slots hold whatever the page's last owner left, so their scores are overwritten, never multiplied.
        for first, end in ((index(0), block.start), (block.stop, vectors * lanes)):
            with loop(end - first) as slot:
                store(scores, query, first + slot, value=splat(MASKED, 1))
        maxima = Variable(splat(MASKED, lanes))
        with loop(vectors) as v:
            maxima.set(tirx.max(maxima.get(), load(scores, query, v * lanes, lanes=lanes)))
        max_score = reduce_lanes(tirx.max, maxima.get())
        totals = Variable(splat(0.0, lanes))
        with loop(vectors) as v:
            weights = let(exp(load(scores, query, v * lanes, lanes=lanes) - splat(max_score, lanes)))
            store(scores, query, v * lanes, value=weights)
            totals.set(totals.get() + weights)
        store(result, query, self.padded_dim, value=max_score)
        store(result, query, self.padded_dim + 1, value=reduce_lanes(tirx.Add, totals.get()))

    def _add_values(self, result: Buffer, next_block: Block) -> None:
        """Sum the weighted values: first the slots that all tokens see, then those that only later ones do."""
        lanes = self.isa.lanes
        block = self.views[0]
        vectors = largest_divisor(self.padded_dim // lanes, at_most=self.isa.accumulators // self.queries)
        width = vectors * lanes
        strips = self.padded_dim // (vectors * lanes)
        with loop(strips) as strip:
            features = [strip * width + v * lanes for v in range(vectors)]
            sums = {query: [Variable(splat(0.0, lanes)) for _ in features] for query in range(self.queries)}
            with loop(block.pages) as number:
                start = self._start(block, number, VALUES)
                turn = opaque(strip * block.pages + number)
                next_keys = opaque(self._start(next_block, turn // strips, KEYS) + turn % strips * PAGE_SIZE * width)
                first = opaque(tirx.max(block.start - number * PAGE_SIZE, index(0)))
                with loop(opaque(tirx.min(block.stop - number * PAGE_SIZE, index(PAGE_SIZE)) - first)) as i:
                    for offset in range(0, width, LINE_ELEMENTS):
                        prefetch(self.cache.flat, next_keys + (first + i) * width + offset)
                    self._add_slot(sums, features, start, number, first + i)
            for i, (before, own) in enumerate(pairwise(self.views), 1):
                later = {query: totals for query, totals in sums.items() if query >= i * self.heads}
                with when(own.stop > before.stop):
                    number = opaque(before.stop // PAGE_SIZE)
                    slot = opaque(before.stop % PAGE_SIZE)
                    self._add_slot(later, features, self._start(own, number, VALUES), number, slot)
            for query, totals in sums.items():
                for feature, total in zip(features, totals, strict=True):
                    store(result, query, feature, value=total.get())

    def _add_slot(
        self, sums: dict[int, list[Variable]], features: Sequence[Expr], start: Expr, number: Expr, slot: Expr
    ) -> None:
        """Add one slot of page `number`, whose values are at `start`, to some queries' sums."""
        scores = [load(self.scores, query, number * PAGE_SIZE + slot) for query in sums]
        weights = [let(splat(score, self.isa.lanes)) for score in scores]
        for v, feature in enumerate(features):
            values = self._cached(start + slot * self.padded_dim + feature)
            for weight, totals in zip(weights, sums.values(), strict=True):
                totals[v].set(fma(values, weight, totals[v].get()))

    def _cached(self, offset: Expr) -> Expr:
        return let(cast("float32", load(self.cache.flat, offset, lanes=self.isa.lanes)))
