"""Paged causal attention: store the step's keys and values, then attend a block of the sequence at a time.

Blocks start at fixed positions. Each gets a softmax of its own (`attention_block.py`), and those are merged in order,
so a token's arithmetic depends on nothing but its own sequence. That leaves the cut into tasks free:

    many tokens   a task is a few tokens and the query heads that share a key head; they take turns at each block,
                  which so stays in the core's cache. Where few heads share one, neighbouring tokens go together
    few tokens    a task is one block, and a second loop merges them, so that one long sequence keeps every thread busy
"""

from tvm import tirx

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen.tir import (
    SMALLEST_PEAK,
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
from precast.targets.cpu.attention_block import BLOCK, MASKED, Block, BlockAttention, Pages
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rowwise import read_head
from precast.targets.cpu.split import TASKS_A_THREAD
from precast.targets.cpu.vector import allocate_lines, exp, fma, nearest_integer, parallel, pool_threads
from precast.targets.layout.panels import (
    KEYS,
    VALUES,
    WIDEST_VECTOR,
    cached_offset,
    largest_divisor,
    round_up,
    scale_offset,
)

MOST_TOKENS = 8  # in one task
ENOUGH_QUERIES = 6  # to keep the multipliers busy with each key that is loaded


def attend(op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
    """Write the kernel's body."""
    with when(args.tokens > 0):
        _append(op, args)
        _Attention(op, args, isa).run()


def _append(op: ops.Attend, args: Arguments) -> None:
    pages, head_dim = Pages(op.cache, args), op.cache.head_dim
    with parallel(args.tokens * op.cache.heads) as task:
        head, token = opaque(task // args.tokens), opaque(task % args.tokens)
        position = let(index(load(args[ops.POSITIONS], token)))
        page, slot = page_number(args, token, position // PAGE_SIZE), position % PAGE_SIZE
        features = allocate((head_dim,), "float32")
        for kind, rows, rotary in ((KEYS, op.key, op.key_rotary), (VALUES, op.value, None)):
            read_head(args[rows], token, head, head_dim, rotary, args, lambda i, x: store(features, i, value=x))
            start = pages.start(page, head, kind)
            if op.cache.dtype == "int8":
                scale = _scale_to_bytes(features, head_dim)
                store(pages.flat, start + scale_offset(op.cache, slot), value=bitcast("int8", scale))
            with loop(head_dim) as feature:
                offset = cached_offset(op.cache, kind, slot, feature)
                store(pages.flat, start + offset, value=cast(op.cache.dtype, load(features, feature)))


def _scale_to_bytes(features: Buffer, count: int) -> Expr:
    """Round `features` in place to whole numbers within 127, and return what they must be multiplied by."""
    largest = Variable(splat(0, 1, "int32"))
    with loop(count) as feature:
        largest.set(tirx.max(largest.get(), magnitude_bits(load(features, feature))))
    scale = let((bitcast("float32", largest.get()) + splat(SMALLEST_PEAK, 1)) / splat(127.0, 1))
    with loop(count) as feature:
        store(features, feature, value=cast("float32", nearest_integer(load(features, feature) / scale)))
    return scale


class _Attention:
    """The tasks. A head's result so far is a row: its weighted values, its largest score and the sum of its weights."""

    def __init__(self, op: ops.Attend, args: Arguments, isa: InstructionSet) -> None:
        self.op, self.args, self.isa = op, args, isa
        self.sharing = op.query.width // op.key.width
        self.heads = largest_divisor(self.sharing, at_most=isa.accumulators * isa.lanes // PAGE_SIZE)  # in one task
        queries = min(ENOUGH_QUERIES, isa.accumulators // 3)  # any more would spill their sums
        self.together = largest_divisor(MOST_TOKENS, at_most=max(1, queries // self.heads))  # tokens
        self.padded_dim = round_up(op.cache.head_dim, WIDEST_VECTOR)
        self.shape = (self.heads, self.padded_dim + WIDEST_VECTOR)
        self.groups = op.cache.heads * self.sharing // self.heads

        longest = Variable(index(1))
        with loop(args.tokens) as token:
            start, stop = self._visible(token)
            longest.set(tirx.max(longest.get(), tirx.ceildiv(stop, BLOCK) - start // BLOCK))
        plenty = opaque(args.tokens * self.groups // (pool_threads() * TASKS_A_THREAD))
        self.pieces = opaque(tirx.Select(plenty > 0, index(1), longest.get()))  # that a sequence is cut into
        self.run_tokens = opaque(tirx.max(index(1), tirx.min(index(MOST_TOKENS), plenty // TASKS_A_THREAD)))
        self.runs = opaque(tirx.ceildiv(args.tokens, self.run_tokens))

    def run(self) -> None:
        tasks = opaque(self.groups * self.runs * self.pieces)
        apart = allocate((opaque(tirx.Select(self.pieces > 1, tasks, index(1))), *self.shape), "float32", "global")
        with parallel(tasks) as task:
            self._attend(task, tasks, apart)
        with when(self.pieces > 1), parallel(self.groups * self.args.tokens) as task:
            group, token, _ = self._locate(task * self.pieces)
            start, stop = self._visible(token)
            merged = allocate_lines((1, *self.shape))
            with loop(tirx.ceildiv(stop, BLOCK) - start // BLOCK) as piece:
                self._merge(merged, 0, apart, task * self.pieces + piece, first=piece == 0)
            self._write(merged, 0, token, group)

    def _locate(self, task: Expr) -> tuple[Expr, Expr, Expr]:
        """A task's group of query heads, its first token and its piece."""
        whole = opaque(task // self.pieces)
        return opaque(whole // self.runs), opaque(whole % self.runs * self.run_tokens), opaque(task % self.pieces)

    def _visible(self, token: Expr) -> tuple[Expr, Expr]:
        """The first position that a token sees, and one past the last."""
        stop = opaque(index(load(self.args[ops.POSITIONS], token)) + 1)
        return index(0) if self.op.window is None else opaque(tirx.max(stop - 1 - self.op.window, index(0))), stop

    def _block(self, token: Expr, group: Expr, number: Expr) -> Block:
        """Blocks are numbered from the first that the token sees. One past its last has no pages."""
        start, stop = self._visible(token)
        origin = opaque((start // BLOCK + number) * BLOCK)
        first_page = opaque(tirx.max(start, origin) // PAGE_SIZE)
        visible = opaque(tirx.min(stop, origin + BLOCK) - first_page * PAGE_SIZE)
        hidden = opaque(tirx.max(start - first_page * PAGE_SIZE, index(0)))
        pages = opaque(tirx.ceildiv(visible, PAGE_SIZE))
        return Block(token, opaque(group * self.heads // self.sharing), first_page, pages, hidden, visible)

    def _alike(self, first: Block, last: Block) -> Expr:
        """Whether two tokens, and so those between them, are of one sequence and see a block from the same slot."""
        table, other = (load(self.args[ops.TABLE_STARTS], block.token) for block in (first, last))
        return tirx.all(table == other, first.pages > 0, first.first_page == last.first_page, first.start == last.start)

    def _attend(self, task: Expr, tasks: Expr, apart: Buffer) -> None:
        group, first_token, piece = self._locate(task)
        tokens = opaque(tirx.min(self.run_tokens, self.args.tokens - first_token))
        queries = allocate_lines((MOST_TOKENS, self.heads, self.op.cache.head_dim))
        merged, latest = allocate_lines((MOST_TOKENS, *self.shape)), allocate_lines((self.together, *self.shape))
        longest = Variable(index(1))
        with loop(tokens) as i:
            self._read_queries(queries, i, first_token + i, group)
            start, stop = self._visible(first_token + i)
            longest.set(tirx.max(longest.get(), tirx.ceildiv(stop, BLOCK) - start // BLOCK))
        blocks = opaque(tirx.Select(self.pieces > 1, index(1), longest.get()))
        after = self._locate(tirx.min(task + 1, tasks - 1))

        def attend_block(number: Expr, i: Expr, seen: list[Block]) -> None:
            more_tokens, more_blocks = i + len(seen) < tokens, number + 1 < blocks
            within = (group, first_token + (i + len(seen)) % tokens, piece + number + (i + len(seen)) // tokens)
            next_group, next_token, next_number = (
                opaque(tirx.Select(tirx.any(more_tokens, more_blocks), index(own), other))
                for own, other in zip(within, after, strict=True)
            )
            attention = BlockAttention(self.op, self.args, self.isa, self.heads, seen)
            attention.run(queries, i, latest, then=self._block(next_token, next_group, next_number))
            with loop(len(seen)) as j:
                self._merge(merged, i + j, latest, j, first=number == 0)

        with loop(blocks) as number, loop(tirx.ceildiv(tokens, self.together)) as turn:
            first = opaque(turn * self.together)
            alone = opaque(tirx.min(index(self.together), tokens - first))
            if self.together > 1:
                rows = [opaque(first + tirx.min(index(j), alone - 1)) for j in range(self.together)]
                seen = [self._block(first_token + row, group, piece + number) for row in rows]
                joint = opaque(tirx.all(alone == self.together, self._alike(seen[0], seen[-1])))
                with when(joint):
                    attend_block(number, first, seen)
                alone = opaque(tirx.Select(joint, index(0), alone))
            with loop(alone) as j:
                block = self._block(first_token + first + j, group, piece + number)
                with when(block.pages > 0):
                    attend_block(number, first + j, [block])
                    with when(self.pieces > 1), loop(self.heads) as head, loop(self.padded_dim + 2) as k:
                        store(apart, task, head, k, value=load(latest, 0, head, k))
        with when(self.pieces == 1), loop(tokens) as i:
            self._write(merged, i, first_token + i, group)

    def _read_queries(self, queries: Buffer, row: Expr, token: Expr, group: Expr) -> None:
        op = self.op
        with loop(self.heads) as head:

            def write(feature: Expr, value: Expr) -> None:
                store(queries, row, head, feature, value=value * splat(op.scale, 1))

            rows = self.args[op.query]
            read_head(rows, token, group * self.heads + head, op.cache.head_dim, op.query_rotary, self.args, write)

    def _merge(self, merged: Buffer, row: Expr, blocks: Buffer, block: Expr, *, first: Expr) -> None:
        """Add one block's result to a token's."""
        lanes, peak_at, total_at = self.isa.lanes, self.padded_dim, self.padded_dim + 1
        with loop(self.heads) as head:
            with when(first):
                with loop(self.shape[1] // lanes) as v:
                    store(merged, row, head, v * lanes, value=splat(0.0, lanes))
                store(merged, row, head, peak_at, value=splat(MASKED, 1))
            old_peak, new_peak = let(load(merged, row, head, peak_at)), let(load(blocks, block, head, peak_at))
            peak = let(tirx.max(old_peak, new_peak))
            old_share, new_share = let(exp(old_peak - peak)), let(exp(new_peak - peak))

            def mix(at: Expr, width: int) -> None:
                new = load(blocks, block, head, at, lanes=width) * splat(new_share, width)
                mixed = fma(load(merged, row, head, at, lanes=width), splat(old_share, width), new)
                store(merged, row, head, at, value=mixed)

            with loop(self.padded_dim // lanes) as v:
                mix(v * lanes, lanes)
            mix(total_at, 1)
            store(merged, row, head, peak_at, value=peak)

    def _write(self, merged: Buffer, row: Expr, token: Expr, group: Expr) -> None:
        head_dim = self.op.cache.head_dim
        with loop(self.heads) as head, loop(head_dim) as feature:
            value = load(merged, row, head, feature) / load(merged, row, head, self.padded_dim + 1)
            store(self.args[self.op.outputs[0]], token, (group * self.heads + head) * head_dim + feature, value=value)
