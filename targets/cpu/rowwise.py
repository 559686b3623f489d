"""CPU kernels that treat each token by itself, and the pieces of them that the matmul and attention fuse.

Activations are float32 [tokens, features], with no padding. A task is one token, whose features are contiguous, so
they are read as vectors, with any that are left over read one by one.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tvm import tirx

from precast.quantize.formats import GROUP, count_groups
from precast.targets import ops
from precast.targets.codegen.epilogue import evaluate
from precast.targets.codegen.loads import Panel
from precast.targets.codegen.rope import rotary_row, sinusoid_value
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    cast,
    index,
    lanes_of,
    let,
    load,
    loop,
    splat,
    store,
    when,
)
from precast.targets.cpu import vector
from precast.targets.cpu.vector import fma, load_padded, parallel, reduce_lanes, store_clipped
from precast.targets.layout.arrays import PANEL
from precast.targets.layout.tiling import ceil_div

SUM_CHAINS = 4  # of a LayerNorm, whose two sums would otherwise wait on each addition


def epilogue_value(
    epilogue: ops.Epilogue,
    products: Mapping[Any, Expr],
    args: Arguments,
    token: Expr,
    column: Expr,
    lanes: int,
    width: int,
) -> Expr:
    """Return the value of an epilogue that is `width` features wide, for one vector of one token."""

    def read(operand: ops.Operand, *row: Expr) -> Expr:
        return load_padded(args[operand], *row, column, lanes=lanes, end=width)

    return evaluate(epilogue, products, read, token, vector.sigmoid, vector.tanh, lanes=lanes)


def write_epilogue(
    output: ops.Rows,
    epilogue: ops.Epilogue,
    products: Mapping[Any, Expr],
    args: Arguments,
    token: Expr,
    column: Expr,
    lanes: int,
) -> None:
    """Evaluate an epilogue for one vector of one token, and store it in `output`."""
    value = epilogue_value(epilogue, products, args, token, column, lanes, output.width)
    store_clipped(args[output], token, column, value=value, end=output.width)


def inverse_rms(rows: Buffer, token: Expr, start: Expr, norm: ops.Norm, lanes: int, mean: Expr = None) -> Expr:
    """Return 1 / RMS of the features from `start` that `norm` covers, after subtracting any `mean`."""
    (size,) = norm.scale.shape

    def add_square(value: Expr, total: Expr) -> Expr:
        value = let(value if mean is None else value - splat(mean, lanes_of(value)))
        return fma(value, value, total)

    chains = 1 if size % (4 * lanes) else 4  # in one, each addition would wait for the last
    squares = sum_features(rows, token, start, size, chains * lanes, add_square)
    return let(splat(1.0, 1) / tirx.sqrt(squares / splat(size, 1) + splat(norm.epsilon, 1)))


def sum_features(
    rows: Buffer, token: Expr, start: Expr, size: int, lanes: int, add: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Reduce `size` features with `add(features, total)`, which is given vectors and then the scalars left over."""
    totals = Variable(splat(0.0, lanes))
    with loop(size // lanes) as v:
        totals.set(add(load(rows, token, start + v * lanes, lanes=lanes), totals.get()))
    total = reduce_lanes(tirx.Add, totals.get())
    for feature in range(size - size % lanes, size):
        total = add(load(rows, token, start + feature), total)
    return total


def read_head(
    rows: Buffer,
    token: Expr,
    head: Expr,
    head_dim: int,
    rotary: ops.Rotary | None,
    args: Arguments,
    write: Callable[[Expr, Expr], None],
) -> None:
    """Call `write(feature, value)` for each feature of one head, with RoPE applied if there is a `rotary`."""
    start = head * head_dim
    pairs = rotary.pairs if rotary else 0
    if rotary:
        row = rotary_row(rotary, args, token)
        with loop(pairs) as pair:
            first, second = (2 * pair, 2 * pair + 1) if rotary.interleaved else (pair, pair + pairs)
            x, y = (let(load(rows, token, start + feature)) for feature in (first, second))
            cos, sin = (let(load(args[table], row, pair)) for table in (rotary.cos, rotary.sin))
            write(first, fma(x, cos, y * sin * splat(-1.0, 1)))
            write(second, fma(y, cos, x * sin))
    if 2 * pairs < head_dim:
        with loop(head_dim - 2 * pairs) as i:
            write(2 * pairs + i, load(rows, token, start + 2 * pairs + i))


def map_rows(op: ops.Map, args: Arguments, lanes: int) -> None:
    """Write the kernel for an element-wise expression."""
    (output,) = op.outputs
    with parallel(args.tokens) as token, loop(ceil_div(output.width, lanes)) as v:
        write_epilogue(output, op.epilogue, {}, args, token, v * lanes, lanes)


def normalize(op: ops.Normalize, args: Arguments, lanes: int) -> None:
    """Write the kernel for RMSNorm or LayerNorm."""
    rows = args[op.input]
    (size,) = op.norm.scale.shape
    if op.centred and size % (SUM_CHAINS * lanes) == 0:
        lanes *= SUM_CHAINS
    with parallel(args.tokens) as token, loop(op.input.width // size) as run:
        start = let(run * size)
        mean = let(sum_features(rows, token, start, size, lanes, tirx.Add) / splat(size, 1)) if op.centred else None
        factor = inverse_rms(rows, token, start, op.norm, lanes, mean)
        for first, count, step in ((0, size // lanes, lanes), (size - size % lanes, size % lanes, 1)):
            with loop(count) as turn:
                i = first + turn * step
                value = load(rows, token, start + i, lanes=step)
                value = (value - splat(mean, step) if op.centred else value) * splat(factor, step)
                scale = load(args[op.norm.scale], i, lanes=step)
                value = fma(value, scale, load(args[op.bias], i, lanes=step)) if op.bias else value * scale
                store(args[op.outputs[0]], token, start + i, value=value)


def rotate(op: ops.Rotate, args: Arguments) -> None:
    """Write the kernel that applies RoPE."""
    head_dim = op.rotary.head_dim
    output = args[op.outputs[0]]
    with parallel(args.tokens) as token, loop(op.input.width // head_dim) as head:

        def write(feature: Expr, value: Expr) -> None:
            store(output, token, head * head_dim + feature, value=value)

        read_head(args[op.input], token, head, head_dim, op.rotary, args, write)


def sinusoid(op: ops.Sinusoid, args: Arguments) -> None:
    """Write the kernel that computes RoPE's cosines or sines for the step's tokens."""
    (output,) = op.outputs
    with parallel(args.tokens) as token, loop(output.width) as pair:
        store(args[output], token, pair, value=sinusoid_value(op, args, token, pair))


def gather_rows(op: ops.GatherRows, args: Arguments) -> None:
    """Write the kernel that copies the rows in `logits_indices`."""
    with loop(args.tokens) as row, loop(op.input.width) as feature:
        store(args[op.outputs[0]], row, feature, value=load(args[op.input], load(args[op.indices], row), feature))


def embed(op: ops.Embed, args: Arguments) -> None:
    """Write the embedding kernel. It reads the matmul's layout, so that a tied output head needs no second copy."""
    table = op.table
    output = args[op.outputs[0]]
    with parallel(args.tokens) as token:
        row = let(index(load(args[op.tokens], token)))
        panel = Panel(table, args.packed(table), row // PANEL, lanes=1)
        column = row % PANEL
        if not table.format.is_quantized:
            with loop(table.inputs) as feature:
                store(output, token, feature, value=panel.floats(feature, column))
            return
        with loop(count_groups(table.inputs)) as group:
            for quad in range(GROUP // 4):
                with loop(4) as byte, when((feature := group * GROUP + quad * 4 + byte) < table.inputs):
                    store(output, token, feature, value=panel.weights(group, quad, cast("int32", byte), column))
