"""Attention over a latent cache on a CPU. Every query head reads the same keys, which are also the values.

    cache     [pages, slot, padded head_dim], as `kv_cache.py` stores it
    queries   [feature, head]
    state     [padded head_dim + 2, head]: the weighted values, the maximum score, the sum of the weights

A vector's lanes are heads, so one copy of the cache serves both products, and no sum crosses lanes. As in
`attention.py`, each block of a sequence gets a softmax state of its own and these are merged in order. So a task can
be a whole sequence or one block, with the same bits.
"""

from collections.abc import Callable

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
from precast.targets.cpu.attention_block import BLOCK_SIZE, MASKED
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.kv_cache import TILE, Pages, head_in_basis, store_kv, unrotate
from precast.targets.cpu.split import TASKS_PER_THREAD
from precast.targets.cpu.vector import allocate_lines, exp, fma, parallel, pool_threads
from precast.targets.layout.kv_pages import KEYS, WIDEST_VECTOR, anchor_offset, columns, padded_dim
from precast.targets.layout.tiling import ceil_div, largest_divisor, round_up

TILE_SLOTS = 2 * PAGE_SIZE  # widened to float32 at a time
MAX_VECTORS = 3  # of heads, in one task


def attend_latent(op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
    """Write the body of the kernel."""
    assert op.key is not None, "a latent cache is never shared"
    with when(args.tokens > 0):
        store_kv(op, op.key, op.key, args)
        _LatentAttention(op, args, isa).run()


class _LatentAttention:
    """The sizes of the kernel's tiles, and the code of its tasks."""

    def __init__(self, op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
        self.op = op
        self.args = args
        self.lanes = isa.lanes
        self.head_dim = op.cache.head_dim
        self.padded_dim = padded_dim(op.cache)
        self.heads = op.query.width // self.head_dim
        self.groups = ceil_div(self.heads, MAX_VECTORS * isa.lanes)
        self.group_heads = round_up(ceil_div(self.heads, self.groups), isa.lanes)
        self.columns = range(0, self.group_heads, isa.lanes)  # where each vector of heads starts
        self.tile_rows = largest_divisor(WIDEST_VECTOR, at_most=isa.accumulators // len(self.columns))
        self.max_row = self.padded_dim
        self.sum_row = self.padded_dim + 1
        self.state_shape = (self.padded_dim + 2, self.group_heads)

    def run(self) -> None:
        """Write the parallel loop over tasks, and the one that merges the blocks of sequences that were split."""
        max_blocks = Variable(index(1))
        with loop(self.args.tokens) as token:
            max_blocks.set(tirx.max(max_blocks.get(), self._blocks(token)))
        runs = opaque(self.args.tokens * self.groups)
        splits = opaque(tirx.Select(runs >= pool_threads() * TASKS_PER_THREAD, index(1), max_blocks.get()))
        states = opaque(tirx.Select(splits > 1, runs * splits, index(1)))
        partials = allocate((states, *self.state_shape), "float32", "global")
        with parallel(runs * splits) as task:
            run, split = opaque(task // splits), opaque(task % splits)
            token, group = opaque(run // self.groups), opaque(run % self.groups)
            with when(split < self._blocks(token)):
                queries = self._read_queries(token, group)
                merged = self._new_state()
                with loop(opaque(tirx.Select(splits > 1, index(1), self._blocks(token)))) as block:
                    state = self._attend_block(token, split + block, queries)
                    with when(splits > 1), loop(self.padded_dim + 2) as row:
                        for column in self.columns:
                            store(partials, task, row, column, value=self._load(state, 0, row, column))
                    with when(splits == 1):
                        self._merge(merged, state, 0)
                with when(splits == 1):
                    self._write(merged, token, group)
        with when(splits > 1), parallel(runs) as run:
            token = opaque(run // self.groups)
            merged = self._new_state()
            with loop(self._blocks(token)) as block:
                self._merge(merged, partials, run * splits + block)
            self._write(merged, token, opaque(run % self.groups))

    def _length(self, token: Expr) -> Expr:
        return opaque(index(load(self.args[ops.POSITIONS], token)) + 1)

    def _blocks(self, token: Expr) -> Expr:
        return opaque(ceil_div(self._length(token), BLOCK_SIZE))

    def _place(self, token: Expr, position: Expr) -> tuple[Expr, Expr]:
        """Return the page and the slot of a position in a token's sequence."""
        return page_number(self.args, token, opaque(position // PAGE_SIZE)), opaque(position % PAGE_SIZE)

    def _heads_in(self, group: Expr) -> Expr:
        return opaque(tirx.min(index(self.group_heads), self.heads - group * self.group_heads))

    def _load(self, buffer: Buffer, *position: Expr) -> Expr:
        return let(load(buffer, *position, lanes=self.lanes))

    def _new_state(self) -> Buffer:
        """Return the softmax state of no keys, as [1, row, head]."""
        state = allocate_lines((1, *self.state_shape))
        for column in self.columns:
            with loop(self.padded_dim + 2) as row:
                store(state, 0, row, column, value=splat(0.0, self.lanes))
            store(state, 0, self.max_row, column, value=splat(MASKED, self.lanes))
        return state

    def _read_queries(self, token: Expr, group: Expr) -> Buffer:
        """Return a group's queries, scaled and with RoPE applied. Lanes past the last head are zero."""
        op = self.op
        queries = allocate_lines((self.padded_dim, self.group_heads))
        with loop(self.padded_dim) as row:
            for column in self.columns:
                store(queries, row, column, value=splat(0.0, self.lanes))
        with loop(self._heads_in(group)) as head:
            query = allocate_lines((self.padded_dim,))
            pieces = head_in_basis(
                op.cache, KEYS, self.args, op.query, op.query_rotary, group * self.group_heads + head, token
            )
            for tile, piece in enumerate(pieces):
                store(query, tile * TILE, value=piece * splat(op.scale, TILE))
            with loop(self.padded_dim) as feature:
                store(queries, feature, head, value=load(query, feature))
        return queries

    def _attend_block(self, token: Expr, block: Expr, queries: Buffer) -> Buffer:
        """Return the softmax state of one block, which is built up a tile at a time."""
        state = self._new_state()
        keys = allocate_lines((TILE_SLOTS, self.padded_dim))
        scores = allocate_lines((TILE_SLOTS, self.group_heads))
        visible = opaque(tirx.min(self._length(token) - block * BLOCK_SIZE, index(BLOCK_SIZE)))
        with loop(ceil_div(visible, TILE_SLOTS)) as tile:
            count = opaque(tirx.min(visible - tile * TILE_SLOTS, index(TILE_SLOTS)))
            self._widen(keys, token, opaque(block * BLOCK_SIZE + tile * TILE_SLOTS), count)
            with loop(ceil_div(count, self.tile_rows)) as i:
                self._multiply(
                    lambda row, feature: load(keys, row, feature),
                    queries,
                    self.padded_dim,
                    i * self.tile_rows,
                    start=lambda row, v: splat(0.0, self.lanes),
                    finish=lambda row, column, total: store(scores, row, column, value=total),
                )
            factors = [self._exponentiate(scores, count, state, column) for column in self.columns]
            with loop(self.padded_dim // self.tile_rows) as i:
                self._multiply(
                    lambda row, slot: load(keys, slot, row),
                    scores,
                    count,
                    i * self.tile_rows,
                    start=lambda row, v: self._load(state, 0, row, self.columns[v]) * factors[v],
                    finish=lambda row, column, total: store(state, 0, row, column, value=total),
                )
        return state

    def _widen(self, keys: Buffer, token: Expr, first: Expr, count: Expr) -> None:
        """Fill `keys` with `count` keys as float32. The last repeats, up to a whole number of `tile_rows`."""
        cache = self.op.cache
        pages = Pages(cache, self.args)
        with loop(round_up(count, self.tile_rows)) as row:
            page, slot = self._place(token, first + tirx.min(row, count - 1))
            start = pages.start(page, 0, KEYS)
            codes = opaque(start + slot * columns(cache, KEYS))
            word = pages.scales(start, KEYS, slot, 1) if cache.is_quantized else None
            with loop(self.padded_dim // TILE) as tile:
                if cache.has_nibbles:
                    scale, share = (splat(x, TILE) for x in scale_and_share(word))
                    key = fma(
                        pages.levels(codes, tile), scale, pages.levels(start + anchor_offset(cache, KEYS), tile) * share
                    )
                else:
                    key = cast("float32", load(pages.flat, codes + tile * TILE, lanes=TILE))
                    key = key * splat(bitcast("float32", word), TILE) if cache.is_quantized else key
                store(keys, row, tile * TILE, value=key)

    def _multiply(
        self,
        left: Callable[[Expr, Expr], Expr],
        right: Buffer,
        depth: Expr,
        first_row: Expr,
        *,
        start: Callable[[Expr, int], Expr],
        finish: Callable[[Expr, int, Expr], None],
    ) -> None:
        """Sum `left(row, k) * right[k]` over `depth` values of k, in registers, for `tile_rows` rows."""
        rows = [first_row + i for i in range(self.tile_rows)]
        sums = [[Variable(start(row, v)) for v in range(len(self.columns))] for row in rows]
        with loop(depth) as k:
            vectors = [self._load(right, k, column) for column in self.columns]
            for row, own in zip(rows, sums, strict=True):
                factor = let(splat(left(row, k), self.lanes))
                for vector, total in zip(vectors, own, strict=True):
                    total.set(fma(vector, factor, total.get()))
        for row, own in zip(rows, sums, strict=True):
            for column, total in zip(self.columns, own, strict=True):
                finish(row, column, total.get())

    def _exponentiate(self, scores: Buffer, count: Expr, state: Buffer, column: int) -> Expr:
        """Turn a tile's scores into weights, and return the factor on the state's earlier sums."""
        old_max = self._load(state, 0, self.max_row, column)
        maxima = Variable(old_max)
        with loop(count) as slot:
            maxima.set(tirx.max(maxima.get(), self._load(scores, slot, column)))
        new_max = let(maxima.get())
        factor = let(exp(old_max - new_max))
        total = Variable(self._load(state, 0, self.sum_row, column) * factor)
        with loop(count) as slot:
            weight = let(exp(self._load(scores, slot, column) - new_max))
            store(scores, slot, column, value=weight)
            total.set(total.get() + weight)
        store(state, 0, self.max_row, column, value=new_max)
        store(state, 0, self.sum_row, column, value=total.get())
        return factor

    def _merge(self, merged: Buffer, states: Buffer, number: Expr) -> None:
        """Merge the softmax state `states[number]` into `merged`."""
        for column in self.columns:
            old_max = self._load(merged, 0, self.max_row, column)
            new_max = self._load(states, number, self.max_row, column)
            max_score = let(tirx.max(old_max, new_max))
            old_factor = let(exp(old_max - max_score))
            new_factor = let(exp(new_max - max_score))
            with loop(self.padded_dim + 2) as row:
                new = self._load(states, number, row, column) * new_factor
                store(merged, 0, row, column, value=fma(self._load(merged, 0, row, column), old_factor, new))
            store(merged, 0, self.max_row, column, value=max_score)

    def _write(self, merged: Buffer, token: Expr, group: Expr) -> None:
        """Divide the weighted values by the sum of the weights, and store the output."""
        output = self.args[self.op.outputs[0]]
        with loop(self._heads_in(group)) as head:
            result = allocate_lines((self.padded_dim,))
            with loop(self.padded_dim) as feature:
                store(result, feature, value=load(merged, 0, feature, head) / load(merged, 0, self.sum_row, head))
            unrotate(self.op.cache, result)
            with loop(self.head_dim) as feature:
                store(
                    output,
                    token,
                    (group * self.group_heads + head) * self.head_dim + feature,
                    value=load(result, feature),
                )
