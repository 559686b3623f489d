"""GPU kernels for steps that hold whole texts: an encoder's attention, and pooling.

A block attends for `QUERIES` consecutive rows of the step and one head, whichever texts they are in. `PARTS` threads
share a query, and each keeps its part of the query and of the result in registers. The keys and values that any of the
queries sees pass through shared memory, `KEYS` at a time:

    keys, values   [key, feature], where thread `part` has the features `part`, `part + PARTS` and so on
"""

from tvm import tirx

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
    loop,
    splat,
    store,
    when,
)
from precast.targets.gpu.device import Thread, Vendor, launch
from precast.targets.layout.tiling import ceil_div

QUERIES = 32
PARTS = 4
KEYS = 8  # whose scores a thread holds, and that share one rescaling of its sums
MASKED = -1e30
POOL_THREADS = 128


def attend_whole(op: ops.AttendWhole, args: Arguments, vendor: Vendor) -> None:
    """Write the attention kernel."""
    size = ceil_div(op.head_dim, PARTS)
    with launch(vendor, [ceil_div(args.tokens, QUERIES), op.query.width // op.head_dim], QUERIES * PARTS) as thread:
        keys, values = (allocate((KEYS, size * PARTS), "float32", "shared") for _ in range(2))
        block, head = thread.block
        last_row = let(tirx.min(block * QUERIES + QUERIES, args.tokens) - 1)
        own_row = let(block * QUERIES + thread.number // PARTS)
        row = let(tirx.min(own_row, last_row))  # threads past the step's end still take part in shuffles and barriers
        features = [i * PARTS + thread.number % PARTS for i in range(size)]
        query = [_feature(args[op.query], row, head, x, op.head_dim) for x in features]
        own_first, own_last = _visible_rows(op, args, row)
        first = _visible_rows(op, args, block * QUERIES)[0]
        last = _visible_rows(op, args, last_row)[1]
        totals = [Variable(splat(0.0, 1)) for _ in features]
        maximum = Variable(splat(MASKED, 1))
        weights = Variable(splat(0.0, 1))
        with loop(ceil_div(last + 1 - first, KEYS)) as turn:
            start = let(first + turn * KEYS)
            _stage(op, args, thread, op.key, keys, start, last)
            _stage(op, args, thread, op.value, values, start, last)
            vendor.barrier()
            seen = [let(tirx.all(start + key >= own_first, start + key <= own_last)) for key in range(KEYS)]
            scores = [_dot(thread, query, [load(keys, key, x) for x in features]) for key in range(KEYS)]
            scores = [let(score * splat(op.scale, 1)) for score in scores]
            earlier = let(maximum.get())
            for score, is_seen in zip(scores, seen, strict=True):
                maximum.set(tirx.max(maximum.get(), tirx.Select(is_seen, score, splat(MASKED, 1))))
            decay = let(tirx.exp(earlier - maximum.get()))
            for total in (weights, *totals):
                total.set(total.get() * decay)
            for key, (score, is_seen) in enumerate(zip(scores, seen, strict=True)):
                with when(is_seen):
                    weight = let(tirx.exp(score - maximum.get()))
                    weights.set(weights.get() + weight)
                    for feature, total in zip(features, totals, strict=True):
                        total.set(total.get() + weight * load(values, key, feature))
            vendor.barrier()
        for feature, total in zip(features, totals, strict=True):
            with when(tirx.all(own_row <= last_row, feature < op.head_dim)):
                store(args[op.outputs[0]], row, head * op.head_dim + feature, value=total.get() / weights.get())


def _visible_rows(op: ops.AttendWhole, args: Arguments, row: Expr) -> tuple[Expr, Expr]:
    """Return the first and the last row that a query sees. Neither falls from one row to the next."""
    before = let(index(load(args[ops.POSITIONS], row)))
    after = let(index(load(args[ops.LENGTHS], row)) - 1 - before)
    return (
        let(row - (before if op.before is None else tirx.min(before, index(op.before)))),
        let(row + (after if op.after is None else tirx.min(after, index(op.after)))),
    )


def _feature(rows: Buffer, row: Expr, head: Expr, feature: Expr, head_dim: int) -> Expr:
    """Load one of a head's features, or zero past its last."""
    value = load(rows, row, head * head_dim + tirx.min(feature, index(head_dim - 1)))
    return let(tirx.Select(feature < head_dim, value, splat(0.0, 1)))


def _stage(
    op: ops.AttendWhole, args: Arguments, thread: Thread, rows: ops.Rows, tile: Buffer, start: Expr, last: Expr
) -> None:
    """Copy `KEYS` rows of one head from `start` into shared memory, repeating the row `last` past it."""
    width = int(tile.shape[1])
    head = thread.block[1] // (op.query.width // op.key.width)
    with thread.strided(KEYS * width) as item:
        row = tirx.min(start + item // width, last)
        store(tile, item // width, item % width, value=_feature(args[rows], row, head, item % width, op.head_dim))


def _dot(thread: Thread, query: list[Expr], key: list[Expr]) -> Expr:
    """Return a query's product with a key, in each of the `PARTS` threads that share it."""
    total = splat(0.0, 1)
    for a, b in zip(query, key, strict=True):
        total = total + a * b
    for distance in (2, 1):
        total = let(total)
        total = total + let(thread.vendor.shuffle_xor(total, distance))
    return total


def pool(op: ops.Pool, args: Arguments, vendor: Vendor) -> None:
    """Write the kernel that makes one row of each text's, with a thread for each feature."""
    rows = args[op.input]
    with launch(vendor, [args.tokens, ceil_div(op.input.width, POOL_THREADS)], POOL_THREADS) as thread:
        text, part = thread.block
        count = let(index(load(args[op.positions], text)) + 1)
        first = let(index(load(args[op.indices], text)) + 1 - count)
        with when((feature := let(part * POOL_THREADS + thread.number)) < op.input.width):
            total = Variable(load(rows, first, feature))
            if op.mode != "cls":
                with loop(count - 1) as i:
                    value = load(rows, first + 1 + i, feature)
                    total.set(total.get() + value if op.mode == "mean" else tirx.max(total.get(), value))
            value = total.get() / cast("float32", count) if op.mode == "mean" else total.get()
            store(args[op.outputs[0]], text, feature, value=value)
