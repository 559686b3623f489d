"""The `draw` entry: sample a token from one row of logits, as `runtime/sampling/sampler.py` does several times slower.

A token's weight is its probability over the best token's, and each filter comes down to a least weight. Nothing is
sorted: that floor is found by bisection, among the few weights that could be above it. Arrays of weights are padded
with zeros to whole blocks.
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
from precast.targets.cpu.vector import across_lanes, exp

BLOCK = 256  # summed in float32; the blocks' sums are added in float64
WIDE, NARROW = 32, 16  # lanes: enough independent sums to hide an addition's latency, and few enough to skip often
LEAST_WEIGHT = 1e-37  # above what `exp` makes of minus infinity
FIRST_CUT, CUT_STEP = 2.0**-7, 2.0**-4
ABOVE_ONE = 0x3F800001  # as float32 bits


def draw_kernel() -> tvm.tirx.PrimFunc:
    """`draw(logits, weights, candidates, temperature, top_k, top_p, min_p, uniform)`, which runs on the calling thread.

    It returns the token, or the number of logits if the largest is not a number.
    runtime/executor/sample.py has its limits.
    """
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name("draw")
        T.func_attr({"tirx.noalias": True, "tirx.is_scheduled": True})
        length, room = tirx.Var("length", "int64"), tirx.Var("room", "int64")
        logits = T.arg("logits", T.buffer([length], "float32", align=4, buffer_name="logits"))
        weights, candidates = (T.arg(x, T.buffer([room], "float32", buffer_name=x)) for x in ("weights", "candidates"))
        names = ("temperature", "top_k", "top_p", "min_p", "uniform")
        temperature, top_k, top_p, min_p, uniform = (T.arg(name, tirx.Var(name, "float64")) for name in names)
        T.func_ret(tvm.ir.PrimType("int64"))

        token, peak, blocks = Variable(length), _peak(logits, length), let(length // BLOCK + 1)
        with when(tirx.all(peak > splat(-math.inf, 1), peak < splat(math.inf, 1))):
            starts = allocate((blocks + 1,), "float64", "global")  # in here, or the return would skip freeing it
            _weigh(logits, length, peak, cast("float32", temperature), weights)
            floor = Variable(splat(LEAST_WEIGHT, 1))
            with loop(2) as stage, when(tirx.Select(stage == 0, top_k > 0, top_p < 1)):
                unit = let(cast("float32", 1 - stage))  # top-k is top-p with every weight counted as 1
                goal = tirx.Select(stage == 0, top_k, top_p * _sum_from(floor.get(), unit, weights, blocks, starts))
                _raise_floor(floor, let(goal), unit, weights, candidates, blocks, starts)
            token.set(_invert(let(tirx.max(floor.get(), cast("float32", min_p))), uniform, weights, blocks, starts))
        T.Return(token.get())
    return builder.get()


@contextmanager
def _vectors(length: Expr) -> Iterator[Expr]:
    """Where each vector of a row starts. The last overlaps the one before it."""
    with loop((length + WIDE - 1) // WIDE) as i:
        yield let(tirx.min(i * WIDE, length - WIDE))


def _peak(logits: Buffer, length: Expr) -> Expr:
    """A NaN counts as infinity."""
    peaks, infinity = Variable(splat(-math.inf, WIDE)), splat(math.inf, WIDE)
    with _vectors(length) as start:
        own = let(load(logits, start, lanes=WIDE))
        peaks.set(tirx.max(peaks.get(), tirx.Select(own < infinity, own, infinity)))
    return across_lanes(tirx.max, peaks.get())


def _weigh(logits: Buffer, length: Expr, peak: Expr, temperature: Expr, weights: Buffer) -> None:
    peaks, scales = let(splat(peak, WIDE)), let(splat(splat(1.0, 1) / temperature, WIDE))
    with _vectors(length) as start:
        store(weights, start, value=exp((load(logits, start, lanes=WIDE) - peaks) * scales))
    with loop(BLOCK) as i:
        store(weights, length + i, value=splat(0.0, 1))


def _sum_from(floor: Expr, unit: Expr, weights: Buffer, blocks: Expr, starts: Buffer) -> Expr:
    """Sum the weights that reach `floor`, each taken as at least `unit`. `starts` gets the sum before each block."""
    floors, units, total = let(splat(floor, WIDE)), let(splat(unit, WIDE)), Variable(splat(0.0, 1, "float64"))
    with loop(blocks) as block:
        sums = Variable(splat(0.0, WIDE))
        with loop(BLOCK // WIDE) as i:
            own = let(load(weights, block * BLOCK + i * WIDE, lanes=WIDE))
            sums.set(sums.get() + tirx.Select(own >= floors, tirx.max(own, units), splat(0.0, WIDE)))
        store(starts, block, value=total.get())
        total.set(total.get() + cast("float64", across_lanes(tirx.Add, sums.get())))
    return let(total.get())


def _raise_floor(
    floor: Variable, goal: Expr, unit: Expr, weights: Buffer, candidates: Buffer, blocks: Expr, starts: Buffer
) -> None:
    """To the highest from which the weights still sum to `goal`."""
    cut, short = Variable(splat(FIRST_CUT / CUT_STEP, 1)), Variable(tirx.const(1, "int32"))
    with T.While(tirx.all(short.get() == 1, cut.get() > floor.get())):
        cut.set(tirx.max(cut.get() * splat(CUT_STEP, 1), floor.get()))
        short.set(cast("int32", _sum_from(cut.get(), unit, weights, blocks, starts) < goal))
    least = let(tirx.max(cut.get(), floor.get()))
    fewer = _gather(least, weights, blocks, candidates)
    low, high = Variable(bitcast("int32", least)), Variable(tirx.const(ABOVE_ONE, "int32"))
    with T.While(high.get() - low.get() > 1):  # positive floats are in the order of their bits
        middle = let((low.get() + high.get()) >> 1)
        enough = let(_sum_from(bitcast("float32", middle), unit, candidates, fewer, starts) >= goal)
        low.set(tirx.Select(enough, middle, low.get()))
        high.set(tirx.Select(enough, high.get(), middle))
    floor.set(bitcast("float32", low.get()))


def _gather(least: Expr, weights: Buffer, blocks: Expr, candidates: Buffer) -> Expr:
    """Copy the weights that reach `least`. Returns how many blocks they take."""
    count = Variable(index(0))
    with loop(blocks * (BLOCK // NARROW)) as i:
        largest = across_lanes(tirx.max, load(weights, i * NARROW, lanes=NARROW))
        with when(largest >= least), loop(NARROW) as lane:
            own = let(load(weights, i * NARROW + lane))
            store(candidates, count.get(), value=own)
            count.set(count.get() + cast("int64", own >= least))
    with loop(BLOCK) as i:
        store(candidates, count.get() + i, value=splat(0.0, 1))
    return let(count.get() // BLOCK + 1)


def _invert(floor: Expr, uniform: Expr, weights: Buffer, blocks: Expr, starts: Buffer) -> Expr:
    """The last of the weights that reach `floor` whose share of the total starts at or before `uniform`."""
    point = let(uniform * _sum_from(floor, splat(0.0, 1), weights, blocks, starts))
    block = Variable(index(0))
    with loop(blocks) as i, when(load(starts, i) <= point):
        block.set(i)
    first = let(block.get() * BLOCK)
    found, start = Variable(first), Variable(load(starts, block.get()))
    with loop(BLOCK) as i, when(tirx.all(load(weights, first + i) >= floor, start.get() <= point)):
        found.set(first + i)
        start.set(start.get() + cast("float64", load(weights, first + i)))
    return found.get()
