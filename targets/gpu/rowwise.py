"""Kernels that take one token to a block, and the pieces of them that the larger kernels fuse."""

from collections.abc import Callable, Mapping

from tvm import tirx

from precast.quantize.formats import GROUP, count_groups
from precast.targets import ops
from precast.targets.codegen.epilogue import evaluate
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
    splat,
    store,
    when,
)
from precast.targets.gpu.dequantize import load_group
from precast.targets.gpu.device import TEAM, Thread, Vendor, launch, sigmoid, tanh
from precast.targets.layout.loads import Panel
from precast.targets.layout.panels import PANEL

THREADS = 256


def formula_value(
    formula: ops.Formula, products: Mapping[ops.MatrixOperand, Expr], args: Arguments, token: Expr, column: Expr
) -> Expr:
    """Evaluate `formula` for one feature of one token."""
    return evaluate(formula, products, lambda x, *row: load(args[x], *row, column), token, sigmoid, tanh, lanes=1)


def write_formula(
    output: ops.Rows,
    formula: ops.Formula,
    products: Mapping[ops.MatrixOperand, Expr],
    args: Arguments,
    token: Expr,
    column: Expr,
) -> None:
    """Store that value, unless the column is past the output's last."""
    with when(column < output.width):
        store(args[output], token, column, value=formula_value(formula, products, args, token, column))


def across_block(thread: Thread, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    """Every thread gets the reduction of all threads' values. Call it once, not in a loop."""
    teams = allocate((thread.count // TEAM,), str(value.ty.dtype), "shared")
    value = thread.across_team(combine, value)
    with when(thread.lane == 0):
        store(teams, thread.team, value=value)
    thread.vendor.barrier()
    total = load(teams, 0)
    for team in range(1, thread.count // TEAM):
        total = combine(total, load(teams, team))
    return let(total)


def inverse_rms(squares: Expr, norm: ops.Norm) -> Expr:
    """What `norm` multiplies features with this sum of squares by, before its scale."""
    return let(splat(1.0, 1) / tirx.sqrt(squares / splat(norm.scale.shape[0], 1) + splat(norm.epsilon, 1)))


def head_feature(
    rows: Buffer, token: Expr, start: Expr, feature: Expr, rotary: ops.Rotary | None, args: Arguments
) -> Expr:
    """One feature of the head that begins at `start`, rotated if there is a `rotary`."""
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
    """An element-wise formula."""
    with launch(vendor, [args.tokens], THREADS) as thread, thread.share_of(op.outputs[0].width) as column:
        write_formula(op.outputs[0], op.formula, {}, args, thread.block[0], column)


def normalize(op: ops.Normalize, args: Arguments, vendor: Vendor) -> None:
    """RMS or layer normalization."""
    rows, (size,) = args[op.input], op.norm.scale.shape
    with launch(vendor, [args.tokens, op.input.width // size], THREADS if size > THREADS else TEAM) as thread:
        token, start = thread.block[0], thread.block[1] * size

        def add_up(term: Callable[[Expr], Expr]) -> Expr:
            total = Variable(splat(0.0, 1))
            with thread.share_of(size) as i:
                total.set(total.get() + term(let(load(rows, token, start + i))))
            return across_block(thread, tirx.Add, total.get())

        mean = let(add_up(lambda x: x) / splat(size, 1)) if op.centred else splat(0.0, 1)
        factor = inverse_rms(add_up(lambda x: (x - mean) * (x - mean)), op.norm)
        with thread.share_of(size) as i:
            value = (load(rows, token, start + i) - mean) * factor * load(args[op.norm.scale], i)
            store(args[op.outputs[0]], token, start + i, value=value + load(args[op.bias], i) if op.bias else value)


def rotate(op: ops.Rotate, args: Arguments, vendor: Vendor) -> None:
    """Rotary position embedding."""
    with launch(vendor, [args.tokens], THREADS) as thread, thread.share_of(op.input.width) as i:
        token, feature = thread.block[0], i % op.rotary.head_dim
        store(
            args[op.outputs[0]],
            token,
            i,
            value=head_feature(args[op.input], token, i - feature, feature, op.rotary, args),
        )


def sinusoid(op: ops.Sinusoid, args: Arguments, vendor: Vendor) -> None:
    """Compute RoPE's cosines or sines for the step's tokens."""
    (output,) = op.outputs
    with launch(vendor, [args.tokens], 2 * TEAM) as thread, thread.share_of(output.width) as pair:
        store(args[output], thread.block[0], pair, value=sinusoid_value(op, args, thread.block[0], pair))


def take_wanted(op: ops.TakeWanted, args: Arguments, vendor: Vendor) -> None:
    """Copy the wanted rows."""
    with launch(vendor, [args.tokens], THREADS) as thread, thread.share_of(op.input.width) as i:
        row = thread.block[0]
        store(args[op.outputs[0]], row, i, value=load(args[op.input], load(args[op.wanted], row), i))


def embed(op: ops.Embed, args: Arguments, vendor: Vendor) -> None:
    """Read rows out of the matmul layout, a group to a thread."""
    table = op.table
    with launch(vendor, [args.tokens], 4 * TEAM) as thread, thread.share_of(count_groups(table.inputs)) as group:
        row = let(index(load(args[op.tokens], thread.block[0])))
        weights = load_group(Panel(table, args.packed(table), row // PANEL, lanes=1), group, row % PANEL)
        for i in range(GROUP):
            with when(group * GROUP + i < table.inputs):
                store(args[op.outputs[0]], thread.block[0], group * GROUP + i, value=weights.code(i) * weights.scale)


def select_best(op: ops.SelectBest, args: Arguments, vendor: Vendor) -> None:
    """The first token with the largest logit, as `np.argmax` finds it."""
    logits, vocabulary = args[op.logits], op.logits.width
    with launch(vendor, [args.tokens], vendor.max_threads) as thread:
        row, none = thread.block[0], splat(vocabulary, 1, "int32")
        peak, best, broken = Variable(splat(-3e38, 1)), Variable(none), Variable(splat(0, 1, "int32"))
        with thread.share_of(vocabulary) as token:
            logit = let(load(logits, row, token))
            bits = tirx.reinterpret("int32", logit)
            with when(tirx.all(bits & 0x7FFFFFFF >= 0x7F800000, bits != 0xFF800000 - 2**32)):  # NaN or +infinity
                broken.set(splat(1, 1, "int32"))
            with when(logit > peak.get()):
                peak.set(logit)
                best.set(cast("int32", token))
        highest = across_block(thread, tirx.max, peak.get())
        first = across_block(thread, tirx.min, tirx.Select(peak.get() == highest, best.get(), none))
        any_broken = across_block(thread, tirx.max, broken.get())
        with when(thread.number == 0):
            store(args[op.best], row, value=tirx.Select(any_broken == 1, none, first))
