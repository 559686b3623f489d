"""GPU kernels that treat each token by itself, and the pieces of them that the matmuls and attention fuse.

Activations are float32 [tokens, features]. A block takes one token, and neighbouring threads take neighbouring
features, so that their loads are coalesced.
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
from precast.targets.gpu.dequantize import load_group
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, launch, sigmoid, tanh
from precast.targets.gpu.rotated import embed_rotated
from precast.targets.layout.arrays import PANEL

THREADS = 256
SINUSOID_THREADS = 2 * WARP_SIZE
EMBED_THREADS = 4 * WARP_SIZE
LOWEST = -3e38  # where a running maximum starts


def epilogue_value(
    epilogue: ops.Epilogue, products: Mapping[Any, Expr], args: Arguments, token: Expr, column: Expr
) -> Expr:
    """Return the value of an epilogue for one feature of one token."""
    return evaluate(epilogue, products, lambda x, *row: load(args[x], *row, column), token, sigmoid, tanh, lanes=1)


def write_epilogue(
    output: ops.Rows,
    epilogue: ops.Epilogue,
    products: Mapping[Any, Expr],
    args: Arguments,
    token: Expr,
    column: Expr,
) -> None:
    """Evaluate an epilogue for one feature of one token, and store it if `output` has that column."""
    with when(column < output.width):
        store(args[output], token, column, value=epilogue_value(epilogue, products, args, token, column))


def block_reduce(thread: Thread, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    """Reduce `value` over the block, and return the result in every thread. It must not be called in a loop."""
    warps = allocate((thread.count // WARP_SIZE,), str(value.ty.dtype), "shared")
    value = thread.warp_reduce(combine, value)
    with when(thread.lane == 0):
        store(warps, thread.warp, value=value)
    thread.vendor.barrier()
    total = load(warps, 0)
    for warp in range(1, thread.count // WARP_SIZE):
        total = combine(total, load(warps, warp))
    return let(total)


def sum_before(thread: Thread, value: Expr) -> Expr:
    """Return the sum of an int32 over the block's earlier threads. It must not be called in a loop."""
    warps = allocate((thread.count // WARP_SIZE,), "int32", "shared")
    total = Variable(value)
    before = Variable(splat(0, 1, "int32"))
    for distance in (1, 2, 4, 8, 16):
        other = let(thread.vendor.shuffle_xor(total.get(), distance))
        before.set(before.get() + tirx.Select(thread.lane & distance == 0, splat(0, 1, "int32"), other))
        total.set(total.get() + other)
    with when(thread.lane == 0):
        store(warps, thread.warp, value=total.get())
    thread.vendor.barrier()
    with loop(thread.warp) as warp:
        before.set(before.get() + load(warps, warp))
    return let(before.get())


def inverse_rms(squares: Expr, norm: ops.Norm) -> Expr:
    """Return 1 / RMS of the features that `norm` covers, given the sum of their squares."""
    return let(splat(1.0, 1) / tirx.sqrt(squares / splat(norm.scale.shape[0], 1) + splat(norm.epsilon, 1)))


def head_feature(
    rows: Buffer, token: Expr, start: Expr, feature: Expr, rotary: ops.Rotary | None, args: Arguments
) -> Expr:
    """Return one feature of the head that begins at `start`, with RoPE applied if there is a `rotary`."""
    value = Variable(load(rows, token, start + feature))
    if rotary:
        pairs = rotary.pairs
        with when(feature < 2 * pairs):
            pair, second = (feature // 2, feature % 2) if rotary.interleaved else (feature % pairs, feature // pairs)
            partner = load(rows, token, start + feature + (1 - 2 * second) * (1 if rotary.interleaved else pairs))
            row = rotary_row(rotary, args, token)
            cos, sin = (load(args[table], row, pair) for table in (rotary.cos, rotary.sin))
            value.set(value.get() * cos + partner * sin * cast("float32", cast("int32", 2 * second - 1)))
    return let(value.get())


def map_rows(op: ops.Map, args: Arguments, vendor: Vendor) -> None:
    """Write the kernel for an element-wise expression."""
    with launch(vendor, [args.tokens], THREADS) as thread, thread.strided(op.outputs[0].width) as column:
        write_epilogue(op.outputs[0], op.epilogue, {}, args, thread.block[0], column)


def normalize(op: ops.Normalize, args: Arguments, vendor: Vendor) -> None:
    """Write the kernel for RMSNorm or LayerNorm."""
    rows = args[op.input]
    (size,) = op.norm.scale.shape
    with launch(vendor, [args.tokens, op.input.width // size], THREADS if size > THREADS else WARP_SIZE) as thread:
        token = thread.block[0]
        start = thread.block[1] * size

        def block_sum(term: Callable[[Expr], Expr]) -> Expr:
            total = Variable(splat(0.0, 1))
            with thread.strided(size) as i:
                total.set(total.get() + term(let(load(rows, token, start + i))))
            return block_reduce(thread, tirx.Add, total.get())

        mean = let(block_sum(lambda x: x) / splat(size, 1)) if op.centred else splat(0.0, 1)
        factor = inverse_rms(block_sum(lambda x: (x - mean) * (x - mean)), op.norm)
        with thread.strided(size) as i:
            value = (load(rows, token, start + i) - mean) * factor * load(args[op.norm.scale], i)
            store(args[op.outputs[0]], token, start + i, value=value + load(args[op.bias], i) if op.bias else value)


def rotate(op: ops.Rotate, args: Arguments, vendor: Vendor) -> None:
    """Write the kernel that applies RoPE."""
    with launch(vendor, [args.tokens], THREADS) as thread, thread.strided(op.input.width) as i:
        token = thread.block[0]
        feature = i % op.rotary.head_dim
        value = head_feature(args[op.input], token, i - feature, feature, op.rotary, args)
        store(args[op.outputs[0]], token, i, value=value)


def sinusoid(op: ops.Sinusoid, args: Arguments, vendor: Vendor) -> None:
    """Write the kernel that computes RoPE's cosines or sines for the step's tokens."""
    (output,) = op.outputs
    with launch(vendor, [args.tokens], SINUSOID_THREADS) as thread, thread.strided(output.width) as pair:
        store(args[output], thread.block[0], pair, value=sinusoid_value(op, args, thread.block[0], pair))


def gather_rows(op: ops.GatherRows, args: Arguments, vendor: Vendor) -> None:
    """Write the kernel that copies the rows in `logits_indices`."""
    with launch(vendor, [args.tokens], THREADS) as thread, thread.strided(op.input.width) as i:
        row = thread.block[0]
        store(args[op.outputs[0]], row, i, value=load(args[op.input], load(args[op.indices], row), i))


def embed(op: ops.Embed, args: Arguments, vendor: Vendor) -> None:
    """Write the embedding kernel. It reads the matmul's layout, with a thread for each group."""
    table = op.table
    if table.format.is_rotated:
        embed_rotated(op, args, vendor)
        return
    with launch(vendor, [args.tokens], EMBED_THREADS) as thread, thread.strided(count_groups(table.inputs)) as group:
        row = let(index(load(args[op.tokens], thread.block[0])))
        weights = load_group(Panel(table, args.packed(table), row // PANEL, lanes=1), group, row % PANEL)
        for i in range(GROUP):
            with when(group * GROUP + i < table.inputs):
                store(args[op.outputs[0]], thread.block[0], group * GROUP + i, value=weights.code(i) * weights.scale)
