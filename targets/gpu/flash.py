"""Flash attention for one item of work: both products on tensor cores, with an online softmax between them.

Queries are the left operand of both (`fragments.py`), and keys are given to the first in such an order that a lane's
scores are for neighbouring keys. So they are its part of the second's left operand, with no move between lanes:

    queries   [own row, step, word]                    in registers, as float16
    scores    [page, key / lines, own row, own column]
    sums      [feature / lines, own row, own column]

Scores are in units of ln 2. A wave whose rows are all past the span's end, as in decoding, only helps to copy.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    cast,
    index,
    let,
    load,
    opaque,
    page_number,
    splat,
    store,
    when,
)
from precast.targets.gpu.attention_tiles import WAVES, AttentionTile, StagedPages
from precast.targets.gpu.attention_work import Item
from precast.targets.gpu.device import Thread, filled, tanh, unrolled
from precast.targets.gpu.fragments import LEFT_ROWS, Element
from precast.targets.gpu.pipeline import CHUNK_WORDS, load_words, pipeline, view

LOG2_E = 1 / math.log(2)
LEAST = -1e30  # where a row's maximum starts
HIDDEN = 2 * LEAST  # the score of a key that a query cannot see
HEADROOM = 10.0  # weights are 2**10 times too large, so that the small ones are still normal float16
MAX, SUM = range(2)  # the fields that follow a partial result's features


class Flash:
    """One thread's part in attending for an item's tokens and the heads from `first_head` on."""

    def __init__(
        self, op: ops.Attend, args: Arguments, thread: Thread, tile: AttentionTile, item: Item, first_head: Expr
    ) -> None:
        self.op = op
        self.args = args
        self.thread = thread
        self.vendor = thread.vendor
        self.tile = tile
        self.item = item
        self.first_head = first_head
        self.fragments = fragments = thread.vendor.fragments
        self.line = fragments.line(thread.number)
        self.share = fragments.share(thread.number)
        self.part = fragments.part(thread.number)
        self.wave = thread.number // fragments.lanes
        self.first_row = self.wave // tile.slices * LEFT_ROWS
        self.rows = index(item.count) * tile.heads
        self.own_start = self.wave % tile.slices * tile.features  # of the features that no earlier wave has
        self.start = tirx.min(self.own_start // 16, index((tile.dim - tile.features) // 16)) * 16
        self.step_features = 32 if fragments.parts > 1 and tile.features % 32 == 0 else 16  # that a load covers
        self.step_words = self.step_features // 2 // fragments.parts
        self.steps = tile.features // self.step_features
        self.page_turns = PAGE_SIZE // fragments.lines
        self.own_keys = PAGE_SIZE // fragments.shares  # of a page
        self.position = let(load(args[ops.POSITIONS], item.token))
        self.stop = opaque(tirx.min(self.position + item.count, item.end_page * PAGE_SIZE))
        self.sums = filled(tile.features // fragments.lines * fragments.own_sums, splat(0.0, 1))
        self.maxima = filled(fragments.own_rows, splat(LEAST, 1))
        self.totals = filled(fragments.own_rows, splat(0.0, 1))  # of this lane's weights

    def run(self, shared: Buffer, queries: Buffer, partials: Buffer) -> None:
        """Attend to the item's pages, and store the sums, maxima and totals in `partials`."""
        op, tile, item = self.op, self.tile, self.item

        def page(step: Expr, i: Expr) -> Expr:
            number = tirx.min(item.first_page + cast("int32", step * tile.pages + i), item.end_page - 1)
            return page_number(self.args, item.token, index(number))

        def origin(step: Expr) -> Expr:
            return (item.first_page + cast("int32", step) * tile.pages) * PAGE_SIZE

        head = self.first_head // op.gqa_ratio
        pool = self.args[op.cache]
        pages = StagedPages(
            op.cache, pool, self.thread, tile, shared, head=head, page=page, origin=origin, stop=self.stop
        )
        left = self._load_queries(queries)
        steps = (item.end_page - item.first_page + tile.pages - 1) // tile.pages
        with pipeline(self.thread, pages.fillers, steps, tile.stages) as (step, slot):
            pages.clear_unstored(step, slot)
            scores = filled(tile.pages * self.page_turns * self.fragments.own_sums, splat(0.0, 1))
            with when(self.first_row < self.rows):
                self._score(scores, left, shared, slot * tile.pages)
            if tile.slices > 1:
                self._add_slices(scores, shared)
            with when(self.first_row < self.rows):
                self._add_values(self._weigh(scores, origin(step)), shared, slot * tile.pages)
        with when(self.first_row < self.rows):
            self._store(partials)

    def _place(self, own: Expr) -> tuple[Expr, Expr, Expr]:
        """Return one of this lane's rows, and its token in the span and its head. Past the last row, that repeats."""
        row = self.first_row + own * self.fragments.lines + self.line
        token = tirx.min(row // self.tile.heads, index(self.item.count) - 1)
        return row, token, self.first_head + row % self.tile.heads

    def _part_start(self, step: Expr) -> Expr:
        """Return where this lane's part of a step's features starts in a head, counted in such parts."""
        return self.start // (2 * self.step_words) + step * self.fragments.parts + self.part

    def _load_queries(self, queries: Buffer) -> Buffer:
        tile, count = self.tile, self.step_words
        words = view(queries, "int32")
        left = filled(self.fragments.own_rows * self.steps * count, splat(0, 1, "int32"))
        with unrolled(self.fragments.own_rows) as own, unrolled(self.steps) as step:
            _, token, head = self._place(own)
            first = ((index(self.item.token) + token) * queries.shape[1] + head) * (tile.dim // 2 // count)
            with when(self._part_start(step) * 2 * count >= self.own_start):
                load_words(left, (own * self.steps + step) * count, words, first + self._part_start(step), count)
        return left

    def _multiply(self, sums: Buffer, turn: Expr, left: Callable[[int, int], Expr], right: Buffer) -> None:
        """Add to one instruction's sums the products of `left(own row, word)` with all the words of `right`."""
        fragments = self.fragments
        for start in range(0, int(right.shape[0]), fragments.half_words):
            part = range(start, start + fragments.half_words)
            rows = [[left(own, i) for i in part] for own in range(fragments.own_rows)]
            self.vendor.multiply(Element.FLOAT16, sums, turn * fragments.own_sums, rows, [load(right, i) for i in part])

    def _score(self, scores: Buffer, left: Buffer, shared: Buffer, first_page: Expr) -> None:
        count = self.step_words
        share, own = self.fragments.owner(self.line)
        with unrolled(self.steps) as step, unrolled(self.tile.pages) as page, unrolled(self.page_turns) as turn:
            key = (first_page + page) * PAGE_SIZE + share * self.own_keys + turn * self.fragments.own_columns + own
            right = allocate((count,), "int32")
            lanes = min(count, CHUNK_WORDS)
            for i in range(count // lanes):
                position = key * (self.tile.key_chunks * CHUNK_WORDS // lanes) + self._part_start(step) * (
                    count // lanes
                )
                load_words(right, i * lanes, shared, position + i, lanes)
            number = page * self.page_turns + turn
            self._multiply(scores, number, lambda row, i: load(left, (row * self.steps + step) * count + i), right)

    def _add_slices(self, scores: Buffer, shared: Buffer) -> None:
        """Add up the scores of the waves that share these rows, each in the same order."""
        count, lanes = int(scores.shape[0]), self.fragments.lanes
        exchange = view(shared, "float32", (WAVES, count, lanes), self.tile.first_exchange_chunk)
        lane = self.thread.number % lanes
        with unrolled(count) as i:
            store(exchange, self.wave, i, lane, value=load(scores, i))
        self.vendor.barrier()
        first = self.wave // self.tile.slices * self.tile.slices
        with unrolled(count) as i:
            terms = [load(exchange, first + other, i, lane) for other in range(self.tile.slices)]
            store(scores, i, value=sum(terms[1:], terms[0]))

    def _score_place(self, row: Expr, page: Expr, key: Expr) -> Expr:
        """Return where the score of one of this lane's rows and keys is."""
        fragments = self.fragments
        turn = page * self.page_turns + key // fragments.own_columns
        return turn * fragments.own_sums + row * fragments.own_columns + key % fragments.own_columns

    def _weigh(self, scores: Buffer, origin: Expr) -> Buffer:
        """Bring the softmax states up to date, and return the weights as a left operand: [page, own row, word]."""
        op, fragments, vendor = self.op, self.fragments, self.vendor
        weights = allocate((self.tile.pages, fragments.own_rows, fragments.half_words), "int32")
        with unrolled(fragments.own_rows) as row:
            own_origin = origin + cast("int32", self.share * self.own_keys)
            position = self.position + cast("int32", self._place(row)[1])
            last = opaque(tirx.min(position, self.stop - 1) - own_origin)
            first = None if op.window is None else opaque(position - op.window - own_origin)
            highest = Variable(load(self.maxima, row))
            with unrolled(self.tile.pages) as page, unrolled(self.own_keys) as key:
                place = self._score_place(row, page, key)
                offset = cast("int32", page * PAGE_SIZE + key)
                is_seen = offset <= last if first is None else tirx.all(first <= offset, offset <= last)
                score = let(self._scaled(load(scores, place)))
                store(scores, place, value=tirx.Select(is_seen, score, splat(HIDDEN, 1)))
                highest.set(tirx.max(highest.get(), load(scores, place)))
            for distance in fragments.share_distances:
                highest.set(tirx.max(highest.get(), let(vendor.shuffle_xor(highest.get(), distance))))
            decay = let(vendor.exp2(load(self.maxima, row) - highest.get()))
            store(self.maxima, row, value=highest.get())
            total = Variable(load(self.totals, row) * decay)
            with self._each_sum(row) as (place, _):
                store(self.sums, place, value=load(self.sums, place) * decay)
            with unrolled(self.tile.pages) as page, unrolled(self.own_keys // 2) as i:
                gaps = (opaque(load(scores, self._score_place(row, page, 2 * i + j)) - highest.get()) for j in range(2))
                pair = [opaque(vendor.exp2(gap + splat(HEADROOM, 1))) for gap in gaps]
                total.set(total.get() + pair[0] + pair[1])
                word = opaque(vendor.pack_halves(*pair))
                if fragments.is_mirrored:  # each of a line's two lanes needs the other's keys too
                    other = let(vendor.shuffle_xor(word, fragments.lines))
                    store(weights, page, row, self.own_keys // 2 + i, value=tirx.Select(self.share == 0, other, word))
                    word = tirx.Select(self.share == 0, word, other)
                store(weights, page, row, i, value=word)
            store(self.totals, row, value=total.get())
        return weights

    def _scaled(self, product: Expr) -> Expr:
        if cap := self.op.softcap:
            return tanh(product * splat(self.op.scale / cap, 1)) * splat(cap * LOG2_E, 1)
        return product * splat(self.op.scale * LOG2_E, 1)

    @contextmanager
    def _each_sum(self, row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over this lane's sums for one of its rows, yielding where each is and its feature."""
        fragments = self.fragments
        with unrolled(self.tile.features // fragments.lines) as turn, unrolled(fragments.own_columns) as own:
            feature = self.start + turn * fragments.lines + fragments.column(self.share, own)
            yield turn * fragments.own_sums + row * fragments.own_columns + own, feature

    def _add_values(self, weights: Buffer, shared: Buffer, first_page: Expr) -> None:
        tile, fragments = self.tile, self.fragments
        count = fragments.half_words
        with unrolled(tile.pages) as page, unrolled(tile.features // fragments.lines) as turn:
            feature = self.start + turn * fragments.lines + self.line
            right = allocate((count,), "int32")
            if tile.has_values:
                position = ((first_page + page) * tile.dim + feature) * fragments.parts + self.part
                load_words(right, 0, shared, tile.first_value_chunk * CHUNK_WORDS // count + position, count)
            else:  # the keys are the values, and so are gathered across their rows
                keys = view(shared, "uint16", (tile.stages * tile.pages * PAGE_SIZE, tile.key_chunks * 2 * CHUNK_WORDS))
                with unrolled(count) as i:
                    key = (first_page + page) * PAGE_SIZE + (self.part * count + i) * 2
                    low, high = (cast("int32", load(keys, key + j, feature)) for j in range(2))
                    store(right, i, value=low | high << 16)
            self._multiply(self.sums, turn, lambda row, i: load(weights, page, row, i), right)

    def _store(self, partials: Buffer) -> None:
        item = self.item
        with unrolled(self.fragments.own_rows) as own:
            row, token, head = self._place(own)
            total = Variable(load(self.totals, own))
            for distance in self.fragments.share_distances:
                total.set(total.get() + let(self.vendor.shuffle_xor(total.get(), distance)))
            partial = opaque(index(item.partial) + token * index(item.splits))
            with when(row < self.rows):
                with self._each_sum(own) as (place, feature), when(feature >= self.own_start):
                    store(partials, partial, head, feature, value=load(self.sums, place))
                with when(tirx.all(self.share == 0, self.own_start == 0)):
                    store(partials, partial, head, self.tile.dim + MAX, value=load(self.maxima, own))
                    store(partials, partial, head, self.tile.dim + SUM, value=total.get())
