"""Paged causal attention on a CPU: store the step's keys and values, then attend to a block of the sequence at a time.

    query, output   [tokens, heads * head_dim]
    key, value      [tokens, kv_heads * head_dim]
    cache           [kv_heads, keys or values, pages, page], as `kv_cache.py` explains
    softmax state   [padded head_dim + 2] for a query head: the weighted values, the maximum score, the weights' sum

Where a token's blocks start depends only on its position. Each block gets its own softmax state, from
`integer_attention.py` or for float16 from `attention_block.py`, and the states are merged in order. So a token's
arithmetic depends only on its own sequence, and the work can be cut into tasks in either of two ways:

    prefill   A task is a few tokens and the query heads that share a KV head. They take turns at each block, which
              so stays in the core's cache, and neighbouring tokens of one sequence share their loads.
    decode    A task is a run of blocks, and a second loop merges them, so one sequence keeps every thread busy.
"""

from typing import Any, NamedTuple

from tvm import tirx

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    index,
    let,
    load,
    loop,
    opaque,
    splat,
    store,
    when,
)
from precast.targets.cpu.attention_block import BLOCK_SIZE, MASKED, Block, BlockAttention, Queries
from precast.targets.cpu.integer_attention import IntegerBlockAttention, IntegerQueries
from precast.targets.cpu.integer_softmax import Run
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.kv_cache import store_kv, unrotate
from precast.targets.cpu.split import TASKS_PER_THREAD
from precast.targets.cpu.vector import CACHE_LINE, allocate_lines, exp, fma, parallel, pool_threads, prefetch
from precast.targets.layout.kv_pages import WIDEST_VECTOR, padded_dim
from precast.targets.layout.tiling import ceil_div, largest_divisor

MAX_TASK_TOKENS = 16
MAX_TASK_ROWS = 24  # tokens times heads, whose scores should stay in the first-level cache
TILE_QUERIES = 6  # enough to keep the float multipliers busy with each key that is loaded
SHORT_REACH = 1024  # a token that sees no more of a quantized cache has blocks of half the size, for more threads


def attend(op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
    """Write the body of the attention kernel."""
    with when(args.tokens > 0):
        if op.key and op.value:
            store_kv(op, op.key, op.value, args)
        _Attention(op, args, isa).run()


class _Reach(NamedTuple):
    """The positions that a token sees, and the blocks that they lie in."""

    start: Expr
    stop: Expr
    block_bits: Expr  # the base-2 logarithm of a block's size

    @property
    def blocks(self) -> Expr:
        return ((self.stop - 1) >> self.block_bits) - (self.start >> self.block_bits) + 1


class _Attention:
    """The cut of a step's attention into tasks, and the code of a task."""

    def __init__(self, op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
        self.op = op
        self.args = args
        self.isa = isa
        self.gqa_ratio = op.gqa_ratio
        if op.cache.is_quantized:
            self.heads = largest_divisor(self.gqa_ratio, at_most=MAX_TASK_ROWS)
            self.max_tokens = largest_divisor(MAX_TASK_TOKENS, at_most=MAX_TASK_ROWS // self.heads)
            self.tile_tokens = self.max_tokens
        else:  # as many of the query heads that share a KV head as have room for their sums in registers
            self.heads = largest_divisor(self.gqa_ratio, at_most=isa.accumulators * isa.lanes // PAGE_SIZE)
            self.max_tokens = MAX_TASK_TOKENS // 2
            self.tile_tokens = largest_divisor(self.max_tokens, min(TILE_QUERIES, isa.accumulators // 3) // self.heads)
        self.padded_dim = padded_dim(op.cache)
        self.state_size = self.padded_dim + WIDEST_VECTOR
        self.head_groups = op.cache.heads * self.gqa_ratio // self.heads

        self.max_blocks = self._most_blocks(index(0), args.tokens)
        wanted_tasks = opaque(pool_threads() * TASKS_PER_THREAD)
        # Zero if the step has too few tokens to keep every thread busy without splitting its sequences.
        surplus = opaque(args.tokens * self.head_groups // wanted_tasks)
        share = tirx.max(index(1), args.tokens * self.head_groups * self.max_blocks // wanted_tasks)
        self.task_blocks = opaque(tirx.Select(surplus > 0, self.max_blocks, share))
        self.splits = opaque(ceil_div(self.max_blocks, self.task_blocks))  # of each sequence
        self.task_tokens = index(1)
        for bit in range(1, self.max_tokens.bit_length()):  # a power of two, which fills whole tiles
            self.task_tokens = opaque(tirx.Select(surplus >= 1 << bit, index(1 << bit), self.task_tokens))
        self.token_runs = opaque(ceil_div(args.tokens, self.task_tokens))

    def run(self) -> None:
        """Write the parallel loop over tasks, and the one that merges the blocks of sequences that were split."""
        runs = opaque(self.head_groups * self.token_runs)
        tasks = opaque(runs * self.splits)
        states = opaque(tirx.Select(self.splits > 1, runs * self.max_blocks, index(1)))
        partials = allocate((states * self.heads, self.state_size), "float32", "global")  # [group, token, block, head]
        with parallel(tasks) as task:
            self._attend(task, tasks, partials)
        with when(self.splits > 1), parallel(runs * self.heads) as task:
            run, head = opaque(task // self.heads), opaque(task % self.heads)
            group, token, _ = self._locate(run * self.splits)
            merged = allocate_lines((1, self.state_size))
            self._reset(merged, 0)
            with loop(self._reach(token).blocks) as number:
                self._merge(merged, 0, partials, opaque((run * self.max_blocks + number) * self.heads + head))
            self._write(merged, 0, token, group * self.heads + head)

    def _locate(self, task: Expr) -> tuple[Expr, Expr, Expr]:
        """Return a task's group of query heads, its first token and its first block."""
        whole = opaque(task // self.splits)
        group = opaque(whole // self.token_runs)
        first_token = opaque(whole % self.token_runs * self.task_tokens)
        return group, first_token, opaque(task % self.splits * self.task_blocks)

    def _reach(self, token: Expr) -> _Reach:
        stop = opaque(index(load(self.args[ops.POSITIONS], token)) + 1)
        start = index(0) if self.op.window is None else opaque(tirx.max(stop - 1 - self.op.window, index(0)))
        bits = index(BLOCK_SIZE.bit_length() - 1)
        if self.op.cache.is_quantized:
            bits = opaque(tirx.Select(stop - start <= SHORT_REACH, bits - 1, bits))
        return _Reach(start, stop, bits)

    def _most_blocks(self, first_token: Expr, tokens: Expr) -> Expr:
        most = Variable(index(1))
        with loop(tokens) as i:
            most.set(tirx.max(most.get(), self._reach(first_token + i).blocks))
        return let(most.get())

    def _block(self, token: Expr, group: Expr, number: Expr) -> Block:
        """Return a token's view of a block, counted from the first that it sees. Past its last, it has no pages."""
        start, stop, bits = self._reach(token)
        origin = opaque(((start >> bits) + number) << bits)
        first_page = opaque(tirx.max(start, origin) // PAGE_SIZE)
        visible = opaque(tirx.min(stop, origin + (index(1) << bits)) - first_page * PAGE_SIZE)
        hidden = opaque(tirx.max(start - first_page * PAGE_SIZE, index(0)))
        pages = opaque(ceil_div(visible, PAGE_SIZE))
        return Block(token, opaque(group * self.heads // self.gqa_ratio), first_page, pages, hidden, visible)

    def _can_share_loads(self, first: Block, last: Block) -> Expr:
        """Return whether a float tile's tokens are of one sequence and see a block from the same slot."""
        table, other = (load(self.args[ops.TABLE_STARTS], block.token) for block in (first, last))
        return tirx.all(table == other, first.pages > 0, first.first_page == last.first_page, first.start == last.start)

    def _has_same_blocks(self, token: Expr, other: Expr) -> Expr:
        """Return whether two tokens are of one sequence, and count their blocks alike."""
        tables = self.args[ops.TABLE_STARTS]
        own, its = self._reach(token), self._reach(other)
        is_same_start = own.start >> own.block_bits == its.start >> its.block_bits
        return tirx.all(load(tables, token) == load(tables, other), own.block_bits == its.block_bits, is_same_start)

    def _attend(self, task: Expr, tasks: Expr, partials: Buffer) -> None:
        """Write one task. It stores its output, or its softmax states in `partials` if sequences are split."""
        op = self.op
        heads = self.heads
        group, first_token, first_block = self._locate(task)
        tokens = opaque(tirx.min(self.task_tokens, self.args.tokens - first_token))
        queries: Any = (IntegerQueries if op.cache.is_quantized else Queries)(op, self.args, self.max_tokens * heads)
        merged = allocate_lines((self.max_tokens * heads, self.state_size))  # over the blocks so far
        latest = allocate_lines((self.tile_tokens * heads, self.state_size))  # over one block
        blocks = opaque(tirx.min(self.task_blocks, self._most_blocks(first_token, tokens) - first_block))
        with loop(tokens) as i, loop(ceil_div(4 * heads * op.cache.head_dim, CACHE_LINE)) as line:
            prefetch(self.args[op.query], first_token + i, group * heads * op.cache.head_dim + line * (CACHE_LINE // 4))
        with when(blocks > 0), loop(tokens * heads) as row:
            queries.read(row, opaque(first_token + row // heads), opaque(group * heads + row % heads))
            self._reset(merged, row)
        next_task = self._locate(tirx.min(task + 1, tasks - 1))

        def after(number: Expr, end: Expr) -> Block:
            """Return the block that this thread reads once `end` of its tokens have seen block `number`."""
            more_tokens = end < tokens
            is_within = tirx.any(more_tokens, number + 1 < first_block + blocks)
            within = (group, first_token + tirx.Select(more_tokens, end, index(0)), number + index(end >= tokens))
            next_group, token, next_number = (
                opaque(tirx.Select(is_within, own, other)) for own, other in zip(within, next_task, strict=True)
            )
            return self._block(token, next_group, next_number)

        def keep(number: Expr, i: Expr, count: Expr) -> None:
            """Take the states in `latest`, of `count` tokens from the task's token `i`."""
            lanes = self.isa.lanes
            with when(self.splits == 1), loop(count * heads) as row:
                self._merge(merged, opaque(i * heads + row), latest, row)
            with when(self.splits > 1), loop(heads) as head, loop(self.state_size // lanes) as v:
                state = ((group * self.args.tokens + first_token) * self.max_blocks + number) * heads + head
                store(partials, state, v * lanes, value=load(latest, head, v * lanes, lanes=lanes))

        def attend_integers(number: Expr) -> None:
            first = Variable(index(0))
            with loop(tokens) as i, when(first.get() == i):
                token = opaque(first_token + i)
                block = self._block(token, group, number)
                count = Variable(index(1))
                with when(block.pages > 0):
                    with loop(tokens - i - 1) as j, when(self._has_same_blocks(token, token + j + 1)):
                        count.set(count.get() + 1)
                    start, stop, bits = self._reach(token)
                    stop = opaque(stop - (((start >> bits) + number) << bits))
                    run = Run(let(count.get()), heads, opaque(i * heads), stop, opaque(index(1) << bits), op.window)
                    attention = IntegerBlockAttention(op, self.args, self.isa, queries, run, block)
                    attention.attend(latest, next_block=after(number, i + run.tokens))
                    keep(number, i, run.tokens)
                first.set(i + count.get())

        def attend_tile(number: Expr, i: Expr, views: list[Block]) -> None:
            attention = BlockAttention(op, self.args, self.isa, heads, views)
            attention.run(queries, opaque(i * heads), latest, next_block=after(number, i + len(views)))
            keep(number, i, len(views))

        def attend_floats(number: Expr) -> None:
            with loop(ceil_div(tokens, self.tile_tokens)) as turn:
                first = opaque(turn * self.tile_tokens)
                remaining = opaque(tirx.min(index(self.tile_tokens), tokens - first))
                if self.tile_tokens > 1:
                    rows = [opaque(first + tirx.min(index(j), remaining - 1)) for j in range(self.tile_tokens)]
                    views = [self._block(first_token + row, group, number) for row in rows]
                    as_tile = opaque(tirx.all(remaining == len(views), self._can_share_loads(views[0], views[-1])))
                    with when(as_tile):
                        attend_tile(number, first, views)
                    remaining = opaque(tirx.Select(as_tile, index(0), remaining))
                with loop(remaining) as j:
                    block = self._block(first_token + first + j, group, number)
                    with when(block.pages > 0):
                        attend_tile(number, first + j, [block])

        with loop(blocks) as counter:
            (attend_integers if op.cache.is_quantized else attend_floats)(opaque(first_block + counter))
        with when(self.splits == 1), loop(tokens * heads) as row:
            self._write(merged, row, opaque(first_token + row // heads), opaque(group * heads + row % heads))

    def _reset(self, merged: Buffer, row: Expr) -> None:
        """Give a row the softmax state of no keys."""
        with loop(self.state_size // self.isa.lanes) as v:
            store(merged, row, v * self.isa.lanes, value=splat(0.0, self.isa.lanes))
        store(merged, row, self.padded_dim, value=splat(MASKED, 1))

    def _merge(self, merged: Buffer, row: Expr, states: Buffer, number: Expr) -> None:
        """Merge the softmax state `states[number]` into `merged[row]`."""
        lanes = self.isa.lanes
        max_at = self.padded_dim
        sum_at = self.padded_dim + 1
        old_max = let(load(merged, row, max_at))
        new_max = let(load(states, number, max_at))
        max_score = let(tirx.max(old_max, new_max))
        factors = let(exp(tirx.Shuffle([old_max, new_max], [0, 1]) - splat(max_score, 2)))
        old_factor, new_factor = (let(tirx.Shuffle([factors], [lane])) for lane in (0, 1))

        def rescale_and_add(at: Expr, width: int) -> None:
            new = load(states, number, at, lanes=width) * splat(new_factor, width)
            store(merged, row, at, value=fma(load(merged, row, at, lanes=width), splat(old_factor, width), new))

        with loop(self.padded_dim // lanes) as v:
            rescale_and_add(v * lanes, lanes)
        rescale_and_add(sum_at, 1)
        store(merged, row, max_at, value=max_score)

    def _write(self, merged: Buffer, row: Expr, token: Expr, head: Expr) -> None:
        """Divide a row's weighted values by the sum of its weights, and store the output."""
        head_dim = self.op.cache.head_dim
        total = let(load(merged, row, self.padded_dim + 1))
        if self.op.sinks:
            total = let(total + exp(load(self.args[self.op.sinks], head) - load(merged, row, self.padded_dim)))
        unrotate(self.op.cache, merged, row)
        with loop(head_dim) as feature:
            value = load(merged, row, feature) / total
            store(self.args[self.op.outputs[0]], token, head * head_dim + feature, value=value)
