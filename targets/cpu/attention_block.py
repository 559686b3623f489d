"""Attention of a few queries that share a KV head over one block of a float16 or int8 cache.

    keys     [feature, slot] in a page, so that a vector is one feature of several keys
    values   [slot, feature] in a page, so that a vector is several features of one value

Either way, no sum crosses lanes. Memory is kept busy throughout: the values are prefetched while the keys are scored,
and the next block's keys while the values are added.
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
from precast.targets.cpu.vector import CACHE_LINE, allocate_lines, exp, fma, prefetch, reduce_lanes, tanh
from precast.targets.layout.kv_pages import KEYS, VALUES, WIDEST_VECTOR, scale_offset
from precast.targets.layout.tiling import ceil_div, largest_divisor, round_up

BLOCK_PAGES = 16
BLOCK_SIZE = BLOCK_PAGES * PAGE_SIZE  # in tokens
MASKED = -1e30  # the score of a key that a query cannot see
MAX_TILE_PAGES = 4  # whose keys are scored at once
MAX_EXP_VECTORS = 4  # that are exponentiated at once


class Pages:
    """A layer's cache as [head, keys or values, page], so that what a head reads of consecutive pages is one stream.

    Only the CPU's attention kernels read the cache, so they are free to order it differently from its declared shape.
    """

    def __init__(self, cache: ops.Cache, args: Arguments) -> None:
        self._num_pages, *_, self._head_size = args[cache].shape
        self.flat = T.decl_buffer([math.prod(args[cache].shape)], cache.dtype, data=args[cache].data)

    def start(self, page: Expr, head: Expr, kind: int) -> Expr:
        """Return the offset in `flat` of one head's keys or values in a page."""
        return opaque(((head * 2 + kind) * self._num_pages + page) * self._head_size)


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
        self.padded_dim = round_up(op.cache.head_dim, WIDEST_VECTOR)
        self.line_elements = CACHE_LINE // (1 if op.cache.dtype == "int8" else 2)
        self.scores = allocate_lines((self.queries, BLOCK_SIZE))  # [query, slot]: scores, and later their exponentials

    def run(self, queries: Buffer, row: Expr, result: Buffer, *, next_block: Block) -> None:
        """Fill `result[i, head]` with the weighted values, the maximum score and the sum of the weights."""
        self._score(queries, row)
        for i in range(len(self.views)):
            with loop(self.heads) as head:
                self._exponentiate(i, head, result)
        self._add_values(result, next_block)

    def _query_indices(self) -> list[tuple[int, int]]:
        """Return each query's token and head."""
        return [divmod(query, self.heads) for query in range(self.queries)]

    def _start(self, block: Block, number: Expr, kind: int) -> Expr:
        """Return the cache offset of the block's page `number`, clamped to the last page that the token sees."""
        page = page_number(self.args, block.token, block.first_page + tirx.min(number, block.pages - 1))
        return self.cache.start(page, block.key_head, kind)

    def _score(self, queries: Buffer, row: Expr) -> None:
        """Fill `scores`, several pages at once, so that enough independent sums fill the multipliers."""
        lanes = self.isa.lanes
        block = self.views[-1]
        head_dim = self.op.cache.head_dim
        pages_in_registers = self.isa.accumulators * lanes // (self.queries * PAGE_SIZE)
        tile_pages = largest_divisor(BLOCK_PAGES, at_most=min(MAX_TILE_PAGES, pages_in_registers))
        features = largest_divisor(head_dim, at_most=self.line_elements // PAGE_SIZE)  # that share a cache line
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
                    factors = [
                        let(splat(load(queries, row + i, head, feature), lanes)) for i, head in self._query_indices()
                    ]
                    for i, (start, slot) in enumerate(places):
                        cached = self._cached(start + feature * PAGE_SIZE + slot)
                        for factor, own in zip(factors, sums, strict=True):
                            own[i].set(fma(cached, factor, own[i].get()))
            for query, own in enumerate(sums):
                for i, (total, (start, slot)) in enumerate(zip(own, places, strict=True)):
                    score = self._scaled(total.get(), start, slot)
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
        store(result, i, head, self.padded_dim, value=max_score)
        store(result, i, head, self.padded_dim + 1, value=reduce_lanes(tirx.Add, totals.get()))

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
                    for offset in range(0, width, self.line_elements):
                        prefetch(self.cache.flat, next_keys + (first + i) * width + offset)
                    self._add_slot(sums, features, start, number, first + i)
            for i, (before, own) in enumerate(pairwise(self.views), 1):
                later = {query: totals for query, totals in sums.items() if query >= i * self.heads}
                with when(own.stop > before.stop):
                    number = opaque(before.stop // PAGE_SIZE)
                    slot = opaque(before.stop % PAGE_SIZE)
                    self._add_slot(later, features, self._start(own, number, VALUES), number, slot)
            for (i, head), totals in zip(self._query_indices(), sums.values(), strict=True):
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
        """Multiply `value` by the scales of the slots from `slot` on, if the cache is quantized."""
        if self.op.cache.dtype != "int8":
            return value
        offset = start + scale_offset(self.op.cache, slot)
        return value * bitcast("float32", load(self.cache.flat, offset, lanes=4 * lanes_of(value)))

    def _cached(self, offset: Expr) -> Expr:
        return let(cast("float32", load(self.cache.flat, offset, lanes=self.isa.lanes)))
