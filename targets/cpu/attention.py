"""Paged causal attention on a CPU: store the step's keys and values, then attend to a block of the sequence at a time.

    query, output   [tokens, heads * head_dim]
    key, value      [tokens, kv_heads * head_dim]
    cache           [kv_heads, keys or values, pages, page], as `attention_block.py` explains
    softmax state   [heads, padded head_dim + 2]: the weighted values, the maximum score, the sum of the weights

Blocks start at fixed positions. Each gets its own softmax state, and the states are merged in order, so a token's
arithmetic depends only on its own sequence. The work can therefore be cut into tasks in either of two ways:

    prefill   A task is a few tokens and the query heads that share a KV head. They take turns at each block, which
              so stays in the core's cache. Where few heads share a KV head, neighbouring tokens form a tile.
    decode    A task is one block, and a second loop merges the splits, so one long sequence keeps every thread busy.
"""

from tvm import tirx

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen.tir import (
    ABSMAX_EPSILON,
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
    magnitude_bits,
    opaque,
    page_number,
    splat,
    store,
    when,
)
from precast.targets.cpu.attention_block import BLOCK_SIZE, MASKED, Block, BlockAttention, Pages
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rowwise import read_head
from precast.targets.cpu.split import TASKS_PER_THREAD
from precast.targets.cpu.vector import allocate_lines, exp, fma, nearest_integer, parallel, pool_threads
from precast.targets.layout.kv_pages import KEYS, VALUES, WIDEST_VECTOR, cached_offset, scale_offset
from precast.targets.layout.tiling import ceil_div, largest_divisor, round_up

MAX_TASK_TOKENS = 8
TILE_QUERIES = 6  # enough to keep the multipliers busy with each key that is loaded


def attend(op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
    """Write the body of the attention kernel."""
    with when(args.tokens > 0):
        if op.key and op.value:
            _store_kv(op, op.key, op.value, args)
        _Attention(op, args, isa).run()


def _store_kv(op: ops.Attend, keys: ops.Rows, values: ops.Rows, args: Arguments) -> None:
    """Apply RoPE to the step's keys, and store its keys and values in their pages."""
    pages = Pages(op.cache, args)
    head_dim = op.cache.head_dim
    with parallel(args.tokens * op.cache.heads) as task:
        head = opaque(task // args.tokens)
        token = opaque(task % args.tokens)
        position = let(index(load(args[ops.POSITIONS], token)))
        page = page_number(args, token, position // PAGE_SIZE)
        slot = position % PAGE_SIZE
        features = allocate((head_dim,), "float32")
        for kind, rows, rotary in ((KEYS, keys, op.key_rotary), (VALUES, values, None)):
            read_head(args[rows], token, head, head_dim, rotary, args, lambda i, x: store(features, i, value=x))
            start = pages.start(page, head, kind)
            if op.cache.dtype == "int8":
                scale = quantize_head(features, head_dim)
                store(pages.flat, start + scale_offset(op.cache, slot), value=bitcast("int8", scale))
            with loop(head_dim) as feature:
                offset = cached_offset(op.cache, kind, slot, feature)
                store(pages.flat, start + offset, value=cast(op.cache.dtype, load(features, feature)))


def quantize_head(features: Buffer, count: int) -> Expr:
    """Quantize `features` in place to whole numbers from -127 to 127, and return their scale."""
    absmax = Variable(splat(0, 1, "int32"))
    with loop(count) as feature:
        absmax.set(tirx.max(absmax.get(), magnitude_bits(load(features, feature))))
    scale = let((bitcast("float32", absmax.get()) + splat(ABSMAX_EPSILON, 1)) / splat(127.0, 1))
    with loop(count) as feature:
        store(features, feature, value=cast("float32", nearest_integer(load(features, feature) / scale)))
    return scale


class _Attention:
    """The cut of a step's attention into tasks, and the code of a task."""

    def __init__(self, op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
        self.op = op
        self.args = args
        self.isa = isa
        self.gqa_ratio = op.gqa_ratio
        # A task takes as many of the query heads that share a KV head as have room for their sums in registers.
        self.heads = largest_divisor(self.gqa_ratio, at_most=isa.accumulators * isa.lanes // PAGE_SIZE)
        queries = min(TILE_QUERIES, isa.accumulators // 3)  # any more would spill their sums
        self.tile_tokens = largest_divisor(MAX_TASK_TOKENS, at_most=max(1, queries // self.heads))
        self.padded_dim = round_up(op.cache.head_dim, WIDEST_VECTOR)
        self.state_shape = (self.heads, self.padded_dim + WIDEST_VECTOR)  # a token's softmax state
        self.head_groups = op.cache.heads * self.gqa_ratio // self.heads

        max_blocks = Variable(index(1))
        with loop(args.tokens) as token:
            start, stop = self._visible(token)
            max_blocks.set(tirx.max(max_blocks.get(), ceil_div(stop, BLOCK_SIZE) - start // BLOCK_SIZE))
        # Zero if the step has too few tokens to keep every thread busy without splitting its sequences.
        surplus = opaque(args.tokens * self.head_groups // (pool_threads() * TASKS_PER_THREAD))
        self.splits = opaque(tirx.Select(surplus > 0, index(1), max_blocks.get()))  # of each sequence
        self.task_tokens = opaque(tirx.max(index(1), tirx.min(index(MAX_TASK_TOKENS), surplus // TASKS_PER_THREAD)))
        self.token_runs = opaque(ceil_div(args.tokens, self.task_tokens))

    def run(self) -> None:
        """Write the parallel loop over tasks, and the one that merges splits."""
        tasks = opaque(self.head_groups * self.token_runs * self.splits)
        states = opaque(tirx.Select(self.splits > 1, tasks, index(1)))
        partials = allocate((states, *self.state_shape), "float32", "global")  # [task, head, state]
        with parallel(tasks) as task:
            self._attend(task, tasks, partials)
        with when(self.splits > 1), parallel(self.head_groups * self.args.tokens) as task:
            group, token, _ = self._locate(task * self.splits)
            start, stop = self._visible(token)
            merged = allocate_lines((1, *self.state_shape))
            with loop(ceil_div(stop, BLOCK_SIZE) - start // BLOCK_SIZE) as split:
                self._merge(merged, 0, partials, task * self.splits + split, first=split == 0)
            self._write(merged, 0, token, group)

    def _locate(self, task: Expr) -> tuple[Expr, Expr, Expr]:
        """Return a task's group of query heads, its first token and its split."""
        whole = opaque(task // self.splits)
        group = opaque(whole // self.token_runs)
        first_token = opaque(whole % self.token_runs * self.task_tokens)
        return group, first_token, opaque(task % self.splits)

    def _visible(self, token: Expr) -> tuple[Expr, Expr]:
        """Return the first position that a token sees, and one past the last."""
        stop = opaque(index(load(self.args[ops.POSITIONS], token)) + 1)
        start = index(0) if self.op.window is None else opaque(tirx.max(stop - 1 - self.op.window, index(0)))
        return start, stop

    def _block(self, token: Expr, group: Expr, number: Expr) -> Block:
        """Return a token's view of a block, counted from the first that it sees. Past its last, it has no pages."""
        start, stop = self._visible(token)
        origin = opaque((start // BLOCK_SIZE + number) * BLOCK_SIZE)
        first_page = opaque(tirx.max(start, origin) // PAGE_SIZE)
        visible = opaque(tirx.min(stop, origin + BLOCK_SIZE) - first_page * PAGE_SIZE)
        hidden = opaque(tirx.max(start - first_page * PAGE_SIZE, index(0)))
        pages = opaque(ceil_div(visible, PAGE_SIZE))
        return Block(token, opaque(group * self.heads // self.gqa_ratio), first_page, pages, hidden, visible)

    def _can_share_loads(self, first: Block, last: Block) -> Expr:
        """Return whether a run of tokens is of one sequence and sees a block from the same slot."""
        table, other = (load(self.args[ops.TABLE_STARTS], block.token) for block in (first, last))
        return tirx.all(table == other, first.pages > 0, first.first_page == last.first_page, first.start == last.start)

    def _attend(self, task: Expr, tasks: Expr, partials: Buffer) -> None:
        """Write one task. It stores its output, or its softmax state in `partials` if sequences are split."""
        group, first_token, split = self._locate(task)
        tokens = opaque(tirx.min(self.task_tokens, self.args.tokens - first_token))
        queries = allocate_lines((MAX_TASK_TOKENS, self.heads, self.op.cache.head_dim))
        merged = allocate_lines((MAX_TASK_TOKENS, *self.state_shape))  # [token, head, state], over the blocks so far
        latest = allocate_lines((self.tile_tokens, *self.state_shape))  # [token, head, state], over one block
        max_blocks = Variable(index(1))
        with loop(tokens) as i:
            self._read_queries(queries, i, first_token + i, group)
            start, stop = self._visible(first_token + i)
            max_blocks.set(tirx.max(max_blocks.get(), ceil_div(stop, BLOCK_SIZE) - start // BLOCK_SIZE))
        blocks = opaque(tirx.Select(self.splits > 1, index(1), max_blocks.get()))
        next_task = self._locate(tirx.min(task + 1, tasks - 1))

        def attend_block(number: Expr, i: Expr, views: list[Block]) -> None:
            # Find the block that this thread reads next, so that its keys can be prefetched.
            more_tokens = i + len(views) < tokens
            more_blocks = number + 1 < blocks
            within = (group, first_token + (i + len(views)) % tokens, split + number + (i + len(views)) // tokens)
            next_group, next_token, next_number = (
                opaque(tirx.Select(tirx.any(more_tokens, more_blocks), index(own), other))
                for own, other in zip(within, next_task, strict=True)
            )
            attention = BlockAttention(self.op, self.args, self.isa, self.heads, views)
            attention.run(queries, i, latest, next_block=self._block(next_token, next_group, next_number))
            with loop(len(views)) as j:
                self._merge(merged, i + j, latest, j, first=number == 0)

        with loop(blocks) as number, loop(ceil_div(tokens, self.tile_tokens)) as turn:
            first = opaque(turn * self.tile_tokens)
            remaining = opaque(tirx.min(index(self.tile_tokens), tokens - first))
            if self.tile_tokens > 1:
                rows = [opaque(first + tirx.min(index(j), remaining - 1)) for j in range(self.tile_tokens)]
                views = [self._block(first_token + row, group, split + number) for row in rows]
                as_tile = opaque(tirx.all(remaining == self.tile_tokens, self._can_share_loads(views[0], views[-1])))
                with when(as_tile):
                    attend_block(number, first, views)
                remaining = opaque(tirx.Select(as_tile, index(0), remaining))
            with loop(remaining) as j:
                block = self._block(first_token + first + j, group, split + number)
                with when(block.pages > 0):
                    attend_block(number, first + j, [block])
                    with when(self.splits > 1), loop(self.heads) as head, loop(self.padded_dim + 2) as k:
                        store(partials, task, head, k, value=load(latest, 0, head, k))
        with when(self.splits == 1), loop(tokens) as i:
            self._write(merged, i, first_token + i, group)

    def _read_queries(self, queries: Buffer, row: Expr, token: Expr, group: Expr) -> None:
        """Fill `queries[row]` with a token's query heads, scaled and with RoPE applied."""
        op = self.op
        with loop(self.heads) as head:

            def write(feature: Expr, value: Expr) -> None:
                store(queries, row, head, feature, value=value * splat(op.scale, 1))

            rows = self.args[op.query]
            read_head(rows, token, group * self.heads + head, op.cache.head_dim, op.query_rotary, self.args, write)

    def _merge(self, merged: Buffer, row: Expr, blocks: Buffer, block: Expr, *, first: Expr) -> None:
        """Merge the softmax state `blocks[block]` into `merged[row]`, which is reset if this is the `first`."""
        lanes = self.isa.lanes
        max_at = self.padded_dim
        sum_at = self.padded_dim + 1
        with loop(self.heads) as head:
            with when(first):
                with loop(self.state_shape[1] // lanes) as v:
                    store(merged, row, head, v * lanes, value=splat(0.0, lanes))
                store(merged, row, head, max_at, value=splat(MASKED, 1))
            old_max = let(load(merged, row, head, max_at))
            new_max = let(load(blocks, block, head, max_at))
            max_score = let(tirx.max(old_max, new_max))
            old_factor = let(exp(old_max - max_score))
            new_factor = let(exp(new_max - max_score))

            def rescale_and_add(at: Expr, width: int) -> None:
                new = load(blocks, block, head, at, lanes=width) * splat(new_factor, width)
                mixed = fma(load(merged, row, head, at, lanes=width), splat(old_factor, width), new)
                store(merged, row, head, at, value=mixed)

            with loop(self.padded_dim // lanes) as v:
                rescale_and_add(v * lanes, lanes)
            rescale_and_add(sum_at, 1)
            store(merged, row, head, max_at, value=max_score)

    def _write(self, merged: Buffer, row: Expr, token: Expr, group: Expr) -> None:
        """Divide a token's weighted values by the sum of its weights, and store the output."""
        head_dim = self.op.cache.head_dim
        with loop(self.heads) as head:
            number = group * self.heads + head
            total = let(load(merged, row, head, self.padded_dim + 1))
            if self.op.sinks:
                sink = load(self.args[self.op.sinks], number)
                total = let(total + exp(sink - load(merged, row, head, self.padded_dim)))
            with loop(head_dim) as feature:
                value = load(merged, row, head, feature) / total
                store(self.args[self.op.outputs[0]], token, number * head_dim + feature, value=value)
