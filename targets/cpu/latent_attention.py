"""Attention over a latent cache on a CPU. Every query head reads the same keys, which are also the values.

    cache     [pages, slot, padded head_dim], and then each slot's scale if it is int8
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
from precast.targets.cpu.attention import quantize_head
from precast.targets.cpu.attention_block import BLOCK_SIZE, MASKED
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rowwise import read_head
from precast.targets.cpu.split import TASKS_PER_THREAD
from precast.targets.cpu.vector import allocate_lines, exp, fma, parallel, pool_threads
from precast.targets.layout.kv_pages import WIDEST_VECTOR, scale_offset
from precast.targets.layout.tiling import ceil_div, largest_divisor, round_up

TILE_SLOTS = 2 * PAGE_SIZE  # widened to float32 at a time
MAX_VECTORS = 3  # of heads, in one task


def attend_latent(op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
    """Write the body of the kernel."""
    with when(args.tokens > 0):
        attention = _LatentAttention(op, args, isa)
        attention.store_keys()
        attention.run()


class _LatentAttention:
    """The sizes of the kernel's tiles, and the code of its tasks."""

    def __init__(self, op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
        self.op = op
        self.args = args
        self.cache = args[op.cache]
        self.lanes = isa.lanes
        self.head_dim = op.cache.head_dim
        self.padded_dim = round_up(self.head_dim, WIDEST_VECTOR)
        self.heads = op.query.width // self.head_dim
        self.groups = ceil_div(self.heads, MAX_VECTORS * isa.lanes)
        self.group_heads = round_up(ceil_div(self.heads, self.groups), isa.lanes)
        self.columns = range(0, self.group_heads, isa.lanes)  # where each vector of heads starts
        self.tile_rows = largest_divisor(WIDEST_VECTOR, at_most=isa.accumulators // len(self.columns))
        self.max_row = self.padded_dim
        self.sum_row = self.padded_dim + 1
        self.state_shape = (self.padded_dim + 2, self.group_heads)

    def store_keys(self) -> None:
        """Store the step's keys in their pages, with zeros after each."""
        op = self.op
        assert op.key is not None, "a latent cache is never shared"
        with parallel(self.args.tokens) as token:
            page, slot = self._place(token, self._length(token) - 1)
            features = allocate((self.padded_dim,), "float32")
            store(features, self.padded_dim - WIDEST_VECTOR, value=splat(0.0, WIDEST_VECTOR))
            rows = self.args[op.key]
            read_head(rows, token, 0, self.head_dim, op.key_rotary, self.args, lambda i, x: store(features, i, value=x))
            if op.cache.dtype == "int8":
                scale = quantize_head(features, self.head_dim)
                store(self.cache, page, 0, 0, scale_offset(op.cache, slot), value=bitcast("int8", scale))
            with loop(self.padded_dim) as i:
                store(self.cache, page, 0, 0, slot * self.padded_dim + i, value=cast(op.cache.dtype, load(features, i)))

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
        queries = allocate_lines((self.head_dim, self.group_heads))
        with loop(self.head_dim) as row:
            for column in self.columns:
                store(queries, row, column, value=splat(0.0, self.lanes))
        with loop(self._heads_in(group)) as head:

            def write(feature: Expr, value: Expr) -> None:
                store(queries, feature, head, value=value * splat(op.scale, 1))

            number = group * self.group_heads + head
            read_head(self.args[op.query], token, number, self.head_dim, op.query_rotary, self.args, write)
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
                    self.head_dim,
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
        with loop(round_up(count, self.tile_rows)) as row:
            page, slot = self._place(token, first + tirx.min(row, count - 1))
            scale = None
            if cache.dtype == "int8":
                scale = let(bitcast("float32", load(self.cache, page, 0, 0, scale_offset(cache, slot), lanes=4)))
            with loop(self.padded_dim // self.lanes) as v:
                key = cast("float32", self._load(self.cache, page, 0, 0, slot * self.padded_dim + v * self.lanes))
                store(keys, row, v * self.lanes, value=key if scale is None else key * splat(scale, self.lanes))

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
        with loop(self._heads_in(group)) as head, loop(self.head_dim) as feature:
            value = load(merged, 0, feature, head) / load(merged, 0, self.sum_row, head)
            store(output, token, (group * self.group_heads + head) * self.head_dim + feature, value=value)
