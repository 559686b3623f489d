"""Sample a token from one row of logits, as the runtime's NumPy sampler does, but several times faster.

    logits       [vocab_size] float32
    weights      each token's probability over the likeliest token's, padded with zeros to whole blocks
    candidates   the few weights that could pass the filters, packed together and padded likewise

Top-k, top-p and min-p each come down to a threshold on the weights. Nothing is sorted: the threshold is found by
bisection among the candidates.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from precast.targets.codegen.tir import (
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
    splat,
    store,
    when,
)
from precast.targets.cpu.vector import exp, reduce_lanes
from precast.targets.layout.tiling import ceil_div

SAMPLE_ENTRY = "draw"  # the runtime looks the kernel up by this name, which released plans have
BLOCK_SIZE = 256  # summed in float32; the blocks' sums are added in float64
SUM_LANES = 32  # enough independent sums to hide an addition's latency
SCAN_LANES = 16  # few enough that a vector often has no candidate, and is skipped
MIN_WEIGHT = 1e-37  # above what `exp` makes of minus infinity
FIRST_CUT = 2.0**-7  # candidates are first looked for above this weight
CUT_STEP = 2.0**-4  # and the cut is lowered by this factor until there are enough
ABOVE_ONE = 0x3F800001  # the bits of the first float32 above 1


def sample_kernel() -> tvm.tirx.PrimFunc:
    """Return `draw(logits, weights, candidates, temperature, top_k, top_p, min_p, uniform)`.

    The kernel runs on the calling thread. It returns the token, or `vocab_size` if the largest logit is not finite.
    `runtime/executor/sample.py` checks its preconditions.
    """
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name(SAMPLE_ENTRY)
        T.func_attr({"tirx.noalias": True, "tirx.is_scheduled": True})
        vocab_size = tirx.Var("vocab_size", "int64")
        padded_size = tirx.Var("padded_size", "int64")
        logits = T.arg("logits", T.buffer([vocab_size], "float32", align=4, buffer_name="logits"))
        weights, candidates = (
            T.arg(x, T.buffer([padded_size], "float32", buffer_name=x)) for x in ("weights", "candidates")
        )
        names = ("temperature", "top_k", "top_p", "min_p", "uniform")
        temperature, top_k, top_p, min_p, uniform = (T.arg(name, tirx.Var(name, "float64")) for name in names)
        T.func_ret(tvm.ir.PrimType("int64"))

        token = Variable(vocab_size)
        max_logit = _max_logit(logits, vocab_size)
        blocks = let(vocab_size // BLOCK_SIZE + 1)
        with when(tirx.all(max_logit > splat(-math.inf, 1), max_logit < splat(math.inf, 1))):
            starts = allocate((blocks + 1,), "float64", "global")  # in here, or the return would skip freeing it
            _exponentiate(logits, vocab_size, max_logit, cast("float32", temperature), weights)
            threshold = Variable(splat(MIN_WEIGHT, 1))
            with loop(2) as stage, when(tirx.Select(stage == 0, top_k > 0, top_p < 1)):
                unit = let(cast("float32", 1 - stage))  # top-k is top-p with every weight counted as 1
                total = _sum_above(threshold.get(), unit, weights, blocks, starts)
                goal = tirx.Select(stage == 0, top_k, top_p * total)
                _raise_threshold(threshold, let(goal), unit, weights, candidates, blocks, starts)
            least = let(tirx.max(threshold.get(), cast("float32", min_p)))
            token.set(_inverse_cdf(least, uniform, weights, blocks, starts))
        T.Return(token.get())
    return builder.get()


@contextmanager
def _vectors(vocab_size: Expr) -> Iterator[Expr]:
    """Loop over the start of each vector of a row. The last vector overlaps the one before it."""
    with loop(ceil_div(vocab_size, SUM_LANES)) as i:
        yield let(tirx.min(i * SUM_LANES, vocab_size - SUM_LANES))


def _max_logit(logits: Buffer, vocab_size: Expr) -> Expr:
    """Return the largest logit, counting a NaN as infinity."""
    maxima = Variable(splat(-math.inf, SUM_LANES))
    infinity = splat(math.inf, SUM_LANES)
    with _vectors(vocab_size) as start:
        own = let(load(logits, start, lanes=SUM_LANES))
        maxima.set(tirx.max(maxima.get(), tirx.Select(own < infinity, own, infinity)))
    return reduce_lanes(tirx.max, maxima.get())


def _exponentiate(logits: Buffer, vocab_size: Expr, max_logit: Expr, temperature: Expr, weights: Buffer) -> None:
    """Fill `weights` with exp((logit - max_logit) / temperature), followed by a block of zeros."""
    maxima = let(splat(max_logit, SUM_LANES))
    scales = let(splat(splat(1.0, 1) / temperature, SUM_LANES))
    with _vectors(vocab_size) as start:
        store(weights, start, value=exp((load(logits, start, lanes=SUM_LANES) - maxima) * scales))
    with loop(BLOCK_SIZE) as i:
        store(weights, vocab_size + i, value=splat(0.0, 1))


def _sum_above(threshold: Expr, unit: Expr, weights: Buffer, blocks: Expr, starts: Buffer) -> Expr:
    """Sum the weights that reach `threshold`, each taken as at least `unit`.

    `starts` is filled with the sum before each block.
    """
    thresholds = let(splat(threshold, SUM_LANES))
    units = let(splat(unit, SUM_LANES))
    total = Variable(splat(0.0, 1, "float64"))
    with loop(blocks) as block:
        sums = Variable(splat(0.0, SUM_LANES))
        with loop(BLOCK_SIZE // SUM_LANES) as i:
            own = let(load(weights, block * BLOCK_SIZE + i * SUM_LANES, lanes=SUM_LANES))
            sums.set(sums.get() + tirx.Select(own >= thresholds, tirx.max(own, units), splat(0.0, SUM_LANES)))
        store(starts, block, value=total.get())
        total.set(total.get() + cast("float64", reduce_lanes(tirx.Add, sums.get())))
    return let(total.get())


def _raise_threshold(
    threshold: Variable, goal: Expr, unit: Expr, weights: Buffer, candidates: Buffer, blocks: Expr, starts: Buffer
) -> None:
    """Raise `threshold` to the highest value at which the weights that reach it still sum to `goal`."""
    cut = Variable(splat(FIRST_CUT / CUT_STEP, 1))
    short = Variable(tirx.const(1, "int32"))
    with T.While(tirx.all(short.get() == 1, cut.get() > threshold.get())):
        cut.set(tirx.max(cut.get() * splat(CUT_STEP, 1), threshold.get()))
        short.set(cast("int32", _sum_above(cut.get(), unit, weights, blocks, starts) < goal))
    least = let(tirx.max(cut.get(), threshold.get()))
    candidate_blocks = _gather(least, weights, blocks, candidates)
    low = Variable(bitcast("int32", least))
    high = Variable(tirx.const(ABOVE_ONE, "int32"))
    with T.While(high.get() - low.get() > 1):  # positive floats are in the order of their bits
        middle = let((low.get() + high.get()) >> 1)
        enough = let(_sum_above(bitcast("float32", middle), unit, candidates, candidate_blocks, starts) >= goal)
        low.set(tirx.Select(enough, middle, low.get()))
        high.set(tirx.Select(enough, high.get(), middle))
    threshold.set(bitcast("float32", low.get()))


def _gather(least: Expr, weights: Buffer, blocks: Expr, candidates: Buffer) -> Expr:
    """Copy the weights that reach `least` into `candidates`, and return how many blocks they take."""
    count = Variable(index(0))
    with loop(blocks * (BLOCK_SIZE // SCAN_LANES)) as i:
        largest = reduce_lanes(tirx.max, load(weights, i * SCAN_LANES, lanes=SCAN_LANES))
        with when(largest >= least), loop(SCAN_LANES) as lane:
            own = let(load(weights, i * SCAN_LANES + lane))
            store(candidates, count.get(), value=own)
            count.set(count.get() + cast("int64", own >= least))
    with loop(BLOCK_SIZE) as i:
        store(candidates, count.get() + i, value=splat(0.0, 1))
    return let(count.get() // BLOCK_SIZE + 1)


def _inverse_cdf(threshold: Expr, uniform: Expr, weights: Buffer, blocks: Expr, starts: Buffer) -> Expr:
    """Return the token whose share of the weights that reach `threshold` contains `uniform`."""
    point = let(uniform * _sum_above(threshold, splat(0.0, 1), weights, blocks, starts))
    block = Variable(index(0))
    with loop(blocks) as i, when(load(starts, i) <= point):
        block.set(i)
    first = let(block.get() * BLOCK_SIZE)
    found = Variable(first)
    start = Variable(load(starts, block.get()))
    with loop(BLOCK_SIZE) as i, when(tirx.all(load(weights, first + i) >= threshold, start.get() <= point)):
        found.set(first + i)
        start.set(start.get() + cast("float64", load(weights, first + i)))
    return found.get()
