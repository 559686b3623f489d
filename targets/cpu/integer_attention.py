"""Attention of a run of tokens over one block of a quantized cache, with integer products.

A row is one query head of one token. All of a run's rows share a KV head, and take turns at each piece of it while that
is in the first-level cache.

    scores   A lane multiplies two features of a query by those of a key, all as int16, and adds them to an int32.
    values   A lane multiplies four slots' weights by their values, all as bytes. It adds a group's products in two
             int16, and then those times their steps to an int32 (`integer_softmax.py`).

The sums are exact, so a row gets the same bits in any run. An unseen slot has a weight of zero, so whatever integers it
holds add nothing. Memory is kept busy throughout: the values are prefetched while the keys are scored, and the next
block's keys while the values are added.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen.kv_codes import scale_and_share
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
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
from precast.targets.cpu import kv_cache
from precast.targets.cpu.attention_block import BLOCK_PAGES, BLOCK_SIZE, Block
from precast.targets.cpu.integer_softmax import GROUP_PAGES, GROUP_SIZE, IntegerSoftmax, Run, pieces
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.kv_cache import PAIRS, QUADS, TILE, Pages
from precast.targets.cpu.pair_dots import add_byte_products, add_word_products, look_up_levels
from precast.targets.cpu.vector import (
    CACHE_LINE,
    allocate_lines,
    fma,
    prefetch,
    reduce_lanes,
    take_lanes,
)
from precast.targets.layout import kv_pages
from precast.targets.layout.kv_pages import KEYS, VALUES
from precast.targets.layout.tiling import largest_divisor

MAX_TILE_ROWS = 6  # enough to keep the multipliers busy with each key that is loaded


class IntegerQueries:
    """The quantized queries of a task: int16 codes, two features to an int32, and a scale for each row."""

    def __init__(self, op: ops.Attend, args: Arguments, rows: int) -> None:
        self._op = op
        self._args = args
        self.rows = rows
        self.pairs = allocate_lines((rows, kv_pages.padded_dim(op.cache) // 2), "int32")
        self.scales = allocate((rows,), "float32")

    def read(self, row: Expr, token: Expr, head: Expr) -> None:
        """Fill a row with one query head of a token."""
        op = self._op
        query = kv_cache.head_in_basis(op.cache, KEYS, self._args, op.query, op.query_rotary, head, token)
        codes, scale = kv_cache.quantize_query(op.cache, [let(x * splat(op.scale, TILE)) for x in query])
        for tile, piece in enumerate(codes):
            store(self.pairs, row, tile * PAIRS, value=bitcast("int32", cast("int16", piece)))
        store(self.scales, row, value=scale)


class IntegerBlockAttention:
    """The attention of a run over one block. `block` is its first token's view of that."""

    def __init__(
        self, op: ops.Attend, args: Arguments, isa: InstructionSet, queries: IntegerQueries, run: Run, block: Block
    ) -> None:
        self.op = op
        self.args = args
        self.isa = isa
        self.queries = queries
        self.run = run
        self.block = block
        self.cache = Pages(op.cache, args)
        self.tiles = kv_pages.padded_dim(op.cache) // TILE
        self.softmax = IntegerSoftmax(op, run, queries.rows)
        self.start = run.seen(index(0))[0]  # of the slots that any token sees
        self.stop = run.seen(run.tokens - 1)[1]
        # Registers hold the sums, one row of cached vectors, a factor and a product.
        registers = isa.accumulators * 4 // 3 - 2
        most_rows = max(1, min(MAX_TILE_ROWS, registers * isa.lanes // TILE - 1))
        self.short = largest_divisor(run.heads, most_rows)  # the rows of a tile
        self.tall = self.short << (most_rows // self.short).bit_length() - 1
        self.width = registers // (self.tall + 1) * isa.lanes // TILE  # the most pages or tiles side by side

    def attend(self, result: Buffer, next_block: Block) -> None:
        """Fill each row of `result` with the weighted values, the maximum score and the sum of the weights."""
        keys, values, next_keys = self._find_pages(next_block)
        self._score(keys, values)
        if self.op.cache.has_nibbles:
            self._score_anchors(keys)
        value_scales = allocate_lines((BLOCK_SIZE,), "int32")
        with pieces(self.start, self.stop, GROUP_SIZE) as group, loop(GROUP_PAGES) as i:
            page = group * GROUP_PAGES + i
            scales = self.cache.scales(opaque(load(values, page)), VALUES, 0, PAGE_SIZE)
            store(value_scales, page * PAGE_SIZE, value=scales)
        self.softmax.run(self.queries.scales, value_scales, result)
        self._add_values(values, next_keys, result)
        if self.op.cache.has_nibbles:
            self._add_anchors(values, result)

    def _find_pages(self, next_block: Block) -> list[Buffer]:
        """Return where the block's keys and values start, and the next one's keys. Unseen pages repeat a seen one."""
        keys, values, next_keys = starts = [allocate((BLOCK_PAGES,), "int64") for _ in range(3)]
        first, last = opaque(self.start // PAGE_SIZE), opaque((self.stop - 1) // PAGE_SIZE)
        with loop(opaque(self.run.size // PAGE_SIZE)) as number:
            seen = tirx.min(tirx.max(number, first), last)
            page = page_number(self.args, self.block.token, self.block.first_page + seen - first)
            store(keys, number, value=self.cache.start(page, self.block.key_head, KEYS))
            store(values, number, value=self.cache.start(page, self.block.key_head, VALUES))
            store(next_keys, number, value=next_block.page_start(self.args, self.cache, number, KEYS))
        return starts

    def _each_tile(self, body: Callable[[Sequence[Expr]], None]) -> None:
        """Write `body(rows)` for each height of tile, so that it covers the run's rows."""
        done = index(0)
        for height in dict.fromkeys((self.tall, self.short)):
            count = opaque(tirx.truncdiv(self.run.rows - done, height))
            with loop(count) as tile:
                first = opaque(done + tile * height)
                body([first + i for i in range(height)])
            done = opaque(done + count * height)

    def _load(self, kind: int, start: Expr, tile: Expr, step: Expr) -> list[Expr]:
        """Load the vectors of one of a tile's pairs of features as int16, or one of its quads of slots as int8."""
        cache = self.op.cache
        is_narrow = kind == KEYS and cache.dtype != "k16v8"
        size = (2 if is_narrow else 4) * TILE  # in bytes
        first = start + ((tile // 2 if cache.has_nibbles else tile) * (PAIRS if kind == KEYS else QUADS) + step) * size
        lanes = 4 * self.isa.lanes
        if is_narrow:
            lanes = min(lanes, size) if cache.has_nibbles else lanes // 2
        vectors = [let(load(self.cache.flat, first + offset, lanes=lanes)) for offset in range(0, size, lanes)]
        if cache.has_nibbles:
            vectors = [let(look_up_levels(self.isa, x, tile % 2)) for x in vectors]
        if is_narrow:
            words = 2 * self.isa.lanes
            return [let(cast("int16", take_lanes(x, i, words))) for x in vectors for i in range(0, lanes, words)]
        return [bitcast("int16", x) for x in vectors] if kind == KEYS else vectors

    def _prefetch(self, kind: int, start: Expr, part: Expr, parts: int) -> None:
        """Start loading one of `parts` equal parts of a page's keys or values."""
        lines = -(-kv_pages.part_size(self.op.cache, kind) // (CACHE_LINE * parts))
        size = kv_pages.part_size(self.op.cache, kind) // parts
        first = opaque(start + part * size)
        for line in range(lines):
            prefetch(self.cache.flat, first + line * CACHE_LINE)

    def _score(self, keys: Buffer, values: Buffer) -> None:
        """Fill `scores` with the products of the codes, times the keys' scales."""
        lanes = self.isa.lanes
        pages = largest_divisor(GROUP_PAGES, at_most=self.width)
        with pieces(self.start, self.stop, pages * PAGE_SIZE) as batch:
            starts, coming = ([opaque(load(x, batch * pages + i)) for i in range(pages)] for x in (keys, values))
            places = [(start, slot) for start in starts for slot in range(0, PAGE_SIZE, lanes)]

            def score_tile(rows: Sequence[Expr]) -> None:
                sums = [[Variable(splat(0, lanes, "int32")) for _ in places] for _ in rows]
                with loop(self.tiles) as tile:
                    with when(rows[0] == 0):
                        for start in coming:
                            self._prefetch(VALUES, start, tile, self.tiles)
                    with loop(PAIRS) as pair:
                        cached = [x for start in starts for x in self._load(KEYS, start, tile, pair)]
                        for row, own in zip(rows, sums, strict=True):
                            query = load(self.queries.pairs, self.run.first_row + row, tile * PAIRS + pair)
                            query = let(bitcast("int16", splat(query, lanes)))
                            add_word_products(self.isa, own, cached, query)
                for v, (start, slot) in enumerate(places):
                    word = self.cache.scales(start, KEYS, slot, lanes)
                    scale = let(scale_and_share(word)[0] if self.op.cache.has_nibbles else bitcast("float32", word))
                    for row, own in zip(rows, sums, strict=True):
                        score = cast("float32", own[v].get()) * scale
                        store(self.softmax.scores, row, batch * pages * PAGE_SIZE + v * lanes, value=score)

            self._each_tile(score_tile)

    def _add_values(self, values: Buffer, next_keys: Buffer, result: Buffer) -> None:
        """Sum the weighted values, for a strip of features at a time."""
        lanes = self.isa.lanes
        tiles = largest_divisor(self.tiles, at_most=self.width // 2)
        strips = self.tiles // tiles
        vectors = range(tiles * TILE // lanes)
        with loop(strips) as strip:

            def add_tile(rows: Sequence[Expr]) -> None:
                sums = [[Variable(splat(0, lanes, "int32")) for _ in vectors] for _ in rows]
                with pieces(self.start, self.stop, GROUP_SIZE) as group:
                    starts = [opaque(load(values, group * GROUP_PAGES + i)) for i in range(GROUP_PAGES)]
                    with loop(QUADS) as quad:
                        with when(rows[0] == 0):
                            self._prefetch(KEYS, load(next_keys, group * GROUP_PAGES + quad), strip, strips)
                        halves = [[Variable(splat(0, 2 * lanes, "int16")) for _ in vectors] for _ in rows]
                        for i, start in enumerate(starts):
                            cached = [
                                x for j in range(tiles) for x in self._load(VALUES, start, strip * tiles + j, quad)
                            ]
                            for row, own in zip(rows, halves, strict=True):
                                codes = load(self.softmax.codes, row, group * GROUP_PAGES + i, quad)
                                codes = let(bitcast("int8", splat(codes, lanes)))
                                add_byte_products(self.isa, own, codes, cached)
                        for row, own, own_halves in zip(rows, sums, halves, strict=True):
                            steps = let(bitcast("int16", splat(load(self.softmax.steps, row, group, quad), lanes)))
                            add_word_products(self.isa, own, [x.get() for x in own_halves], steps)
                for row, own in zip(rows, sums, strict=True):
                    unit = let(splat(load(self.softmax.units, row), lanes))
                    for v, total in enumerate(own):
                        store(result, row, strip * tiles * TILE + v * lanes, value=cast("float32", total.get()) * unit)

            self._each_tile(add_tile)

    def _anchors(self, kind: int, starts: Buffer) -> Buffer:
        """Return the levels of each page's anchor."""
        anchors = allocate_lines((BLOCK_PAGES, self.tiles * TILE))
        with pieces(self.start, self.stop, PAGE_SIZE) as page, loop(self.tiles) as tile:
            anchor = load(starts, page) + kv_pages.anchor_offset(self.op.cache, kind)
            store(anchors, page, tile * TILE, value=self.cache.levels(opaque(anchor), tile))
        return anchors

    def _score_anchors(self, keys: Buffer) -> None:
        """Add to each score its key's share of the query's product with the page's anchor."""
        anchors = self._anchors(KEYS, keys)
        with pieces(self.start, self.stop, PAGE_SIZE) as page, loop(self.run.rows) as row:
            total = Variable(splat(0.0, TILE))
            with loop(self.tiles) as tile:
                codes = bitcast("int16", load(self.queries.pairs, self.run.first_row + row, tile * PAIRS, lanes=PAIRS))
                total.set(fma(cast("float32", codes), load(anchors, page, tile * TILE, lanes=TILE), total.get()))
            product = splat(reduce_lanes(tirx.Add, total.get()), PAGE_SIZE)
            _, shares = scale_and_share(self.cache.scales(opaque(load(keys, page)), KEYS, 0, PAGE_SIZE))
            place = (self.softmax.scores, row, page * PAGE_SIZE)
            store(*place, value=fma(shares, product, load(*place, lanes=PAGE_SIZE)))

    def _add_anchors(self, values: Buffer, result: Buffer) -> None:
        """Add each page's anchor, weighted by the sum of its slots' shares."""
        anchors = self._anchors(VALUES, values)
        with self.softmax.each_row() as (row, start, stop), pieces(start, stop, PAGE_SIZE) as page:
            share = reduce_lanes(tirx.Add, load(self.softmax.shares, row, page * PAGE_SIZE, lanes=PAGE_SIZE))
            with loop(self.tiles) as tile:
                place = (result, row, tile * TILE)
                levels = load(anchors, page, tile * TILE, lanes=TILE)
                store(*place, value=fma(levels, splat(share, TILE), load(*place, lanes=TILE)))
