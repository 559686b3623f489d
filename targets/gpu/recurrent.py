"""The causal convolution, the gated delta rule and Mamba-2's selective scan on a GPU.

    convolution   a thread has one feature, and keeps its latest inputs in registers
    scan          a block has one strip of a head's state, [key_dim, 32 columns], in registers. A warp has 8 columns,
                  and 4 of its threads share each column's rows, so a sum takes two shuffles and no barrier

There are blocks for every token. Those of a segment's first token go through the segment, and the others do nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.targets import ops
from precast.targets.codegen.scan import ScanShape, inverse_length, softplus
from precast.targets.codegen.tir import Arguments, Expr, Variable, index, let, load, loop, splat, store, when
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, launch, sigmoid
from precast.targets.gpu.rowwise import THREADS, block_reduce, write_epilogue
from precast.targets.layout.tiling import ceil_div
from precast.targets.ops import STATE_ROW_PARTS, STATE_STRIP

CONVOLUTION_THREADS = 2 * WARP_SIZE
WARP_COLUMNS = WARP_SIZE // STATE_ROW_PARTS


def convolve(op: ops.Convolve, args: Arguments, vendor: Vendor) -> None:
    """Write the convolution kernel."""
    taps, width = op.weight.shape
    state = args[op.state]
    reads, writes = (args[slots] for slots in op.slots)
    with launch(vendor, [args.tokens, ceil_div(width, CONVOLUTION_THREADS)], CONVOLUTION_THREADS) as thread:
        column = let(thread.block[1] * CONVOLUTION_THREADS + thread.number)
        source = let(index(load(reads, thread.block[0])))
        with when(tirx.all(source >= 0, column < width)):
            window = [Variable(load(state, source, tap, column)) for tap in range(taps - 1)]
            weights = [let(load(args[op.weight], tap, column)) for tap in range(taps)]
            with _segment(op, args, thread.block[0]) as token:
                inputs = [*(let(kept.get()) for kept in window), let(load(args[op.input], token, column))]
                total = load(args[op.bias], column)
                for weight, value in zip(weights, inputs, strict=True):
                    total = weight * value + total
                write_epilogue(op.outputs[0], op.epilogue, {op.weight: let(total)}, args, token, column)
                for kept, value in zip(window, inputs[1:], strict=True):
                    kept.set(value)
                with when((destination := let(index(load(writes, token)))) >= 0):
                    for tap, value in enumerate(inputs[1:]):
                        store(state, destination, tap, column, value=value)


def scan(op: ops.Scan, args: Arguments, vendor: Vendor) -> None:
    """Write the two launches of a scan: the recurrence, and the gated norm."""
    with launch(vendor, [args.tokens, op.state.shape[0]], STATE_STRIP * STATE_ROW_PARTS) as thread:
        source = let(index(load(args[op.slots[0]], thread.block[0])))
        with when(source >= 0):
            _scan_segment(ScanShape(op), args, thread, source)
    groups, size = op.scale.shape
    with launch(vendor, [args.tokens, groups], THREADS if size > THREADS else WARP_SIZE) as thread:
        _gated_norm(op, args, thread)


@contextmanager
def _segment(op: ops.Convolve | ops.Scan, args: Arguments, first: Expr) -> Iterator[Expr]:
    """Loop over the tokens of the segment that starts at token `first`."""
    reads = args[op.slots[0]]
    end = Variable(first + 1)
    with T.While(tirx.all(end.get() < args.tokens, load(reads, tirx.min(end.get(), args.tokens - 1)) < 0)):
        end.set(end.get() + 1)
    with loop(let(end.get() - first)) as offset:
        yield let(first + offset)


def _scan_segment(shape: ScanShape, args: Arguments, thread: Thread, source: Expr) -> None:
    op = shape.op
    packed = args[op.packed]
    state = args[op.state]
    first, number = thread.block
    head = let(number // shape.strips)
    key_head = let(shape.key_head(head))
    part = let(thread.lane // WARP_COLUMNS)
    column = let(thread.warp * WARP_COLUMNS + thread.lane % WARP_COLUMNS)
    feature = let(number % shape.strips * STATE_STRIP + column)
    rows = [part + row for row in range(0, shape.key_dim, STATE_ROW_PARTS)]
    entries = [Variable(load(state, source, number, row, column)) for row in rows]

    def dot(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
        total = splat(0.0, 1)
        for a, b in zip(left, right, strict=True):
            total = let(a * b + total)
        for distance in (WARP_COLUMNS, 2 * WARP_COLUMNS):
            total = let(total + let(thread.vendor.shuffle_xor(total, distance)))
        return total

    with _segment(op, args, first) as token:
        own = load(packed, token, shape.value_start(head) + tirx.min(feature, index(shape.value_dim - 1)))
        value = let(tirx.Select(feature < shape.value_dim, own, splat(0.0, 1)))
        step = softplus(load(args[op.dt], token, head) + load(args[op.dt_bias], head), tirx.exp)
        decay = let(tirx.exp(step * load(args[op.rate], head)))
        key = [let(load(packed, token, shape.key_start(key_head) + row)) for row in rows]
        if op.beta:
            key_scale = inverse_length(dot(key, key))
            recalled = dot(key, [entry.get() for entry in entries]) * key_scale * decay
            update = let((value - recalled) * sigmoid(load(args[op.beta], token, head)) * key_scale)
        else:
            update = let(value * step)
        for entry, weight in zip(entries, key, strict=True):
            entry.set(entry.get() * decay + weight * update)
        query = [let(load(packed, token, shape.query_start(key_head) + row)) for row in rows]
        result = dot(query, [entry.get() for entry in entries])
        if op.skip:
            result += value * load(args[op.skip], head)
        else:
            result *= inverse_length(dot(query, query)) * splat(shape.key_dim**-0.5, 1)
        with when(tirx.all(part == 0, feature < shape.value_dim)):
            store(args[op.outputs[0]], token, head * shape.value_dim + feature, value=result)
        with when((destination := let(index(load(args[op.slots[1]], token)))) >= 0):
            for entry, row in zip(entries, rows, strict=True):
                store(state, destination, number, row, column, value=entry.get())


def _gated_norm(op: ops.Scan, args: Arguments, thread: Thread) -> None:
    """Normalize and gate one group of a token's results, in place."""
    output = args[op.outputs[0]]
    size = op.scale.shape[1]
    token, group = thread.block

    def gated(i: Expr) -> Expr:
        gate = let(load(args[op.gate], token, group * size + i))
        return load(output, token, group * size + i) * gate * sigmoid(gate)

    squares = Variable(splat(0.0, 1))
    with thread.strided(size) as i:
        value = let(load(output, token, group * size + i) if op.beta else gated(i))
        squares.set(squares.get() + value * value)
    mean = block_reduce(thread, tirx.Add, squares.get()) / splat(size, 1)
    factor = let(splat(1.0, 1) / tirx.sqrt(mean + splat(op.epsilon, 1)))
    with thread.strided(size) as i:
        store(output, token, group * size + i, value=gated(i) * factor * load(args[op.scale], group, i))
