"""Vector arithmetic and threading for CPU kernels.

Every function here rounds the same way wherever it is inlined, which bit-identical results depend on.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.targets.codegen.tir import (
    Buffer,
    Expr,
    allocate,
    bitcast,
    cast,
    index,
    lanes_of,
    let,
    load,
    loop,
    splat,
    store,
)
from precast.targets.layout.tiling import ceil_div

CACHE_LINE = 64
ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves a float's nearest integer in the low bits of the sum
LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact


@contextmanager
def parallel(tasks: Expr) -> Iterator[Expr]:
    """Run the block once for each task, on whichever thread of the pool is free (see `pool.c`)."""
    T.evaluate(tirx.call_extern("int32", "precast_pool_announce", cast("int32", index(tasks))))
    with T.parallel(index(tasks)) as task:
        yield task


def pool_threads() -> Expr:
    """Return how many threads share a parallel loop. It must be called outside such a loop."""
    return let(index(tirx.call_extern("int32", "precast_pool_threads")))


def allocate_lines(shape: Sequence[int], dtype: str = "float32") -> Buffer:
    """Allocate 32-bit numbers on the stack, aligned to a cache line.

    TVM aligns to only 16 bytes unless the elements are wider, so they are allocated as line-sized vectors.
    """
    lines = allocate((ceil_div(4 * math.prod(shape), CACHE_LINE),), f"{dtype}x{CACHE_LINE // 4}")
    return T.decl_buffer([index(extent) for extent in shape], dtype, data=lines.data, scope="local")


def prefetch(buffer: Buffer, *position: Expr, level: int = 1) -> None:
    """Start loading a line into one level of the cache. A position past the end of the buffer is harmless."""
    address = tirx.address_of(load(buffer, *position))
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 4 - level, 1))  # read, locality, data


def pinned(value: Expr) -> Expr:
    """Force `value` to be computed here, or LLVM regroups a tile's integer sums into an order that spills registers."""
    value = let(value)
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.fake.use", value))
    return value


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """Return a * b + c."""
    return tirx.call_llvm_pure_intrin(str(c.ty.dtype), "llvm.fmuladd", a, b, c)


def nearest_integer(x: Expr) -> Expr:
    """Round to int32, for magnitudes below 2**22."""
    biased = bitcast("int32", x + splat(ROUNDING_BIAS, lanes_of(x)))
    return biased - splat(0x4B400000, lanes_of(x), "int32")


def exp(x: Expr) -> Expr:
    """Return e**x to about one unit in the last place, with x clamped so that the result is a normal float."""
    lanes = lanes_of(x)
    x = let(tirx.min(splat(88.0, lanes), tirx.max(splat(-87.0, lanes), x)))
    exponent = let(nearest_integer(x * splat(1 / math.log(2), lanes)))
    whole = let(cast("float32", exponent))
    rest = fma(whole, splat(-LN2_HIGH, lanes), x)
    rest = let(fma(whole, splat(LN2_HIGH - math.log(2), lanes), rest))
    series = splat(1 / math.factorial(7), lanes)
    for power in range(6, -1, -1):
        series = fma(series, rest, splat(1 / math.factorial(power), lanes))
    return series * bitcast("float32", (exponent + splat(127, lanes, "int32")) << splat(23, lanes, "int32"))


def sigmoid(x: Expr) -> Expr:
    """Return 1 / (1 + e**-x)."""
    one = splat(1.0, lanes_of(x))
    return one / (one + exp(splat(0.0, lanes_of(x)) - x))


def tanh(x: Expr) -> Expr:
    """Return tanh(x), to an absolute error of about 1e-7."""
    lanes = lanes_of(x)
    return fma(sigmoid(x * splat(2.0, lanes)), splat(2.0, lanes), splat(-1.0, lanes))


def shuffle(vectors: Sequence[Expr], lanes: Iterable[int]) -> Expr:
    """Return these lanes of the vectors, counted through them end to end."""
    return tirx.Shuffle(list(vectors), list(lanes))


def take_lanes(vector: Expr, first: int, count: int) -> Expr:
    """Return `count` consecutive lanes."""
    return shuffle([vector], range(first, first + count))


def reduce_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr, lanes: int = 1) -> Expr:
    """Reduce a vector to a scalar, or to a narrower vector, by halving it."""
    while (half := lanes_of(vector) // 2) >= lanes:
        whole = let(vector)
        vector = combine(take_lanes(whole, 0, half), take_lanes(whole, half, half))
    return let(vector)


def load_padded(buffer: Buffer, *position: Expr, lanes: int, end: int, reach: int = 0) -> Expr:
    """Load a vector at a multiple of `lanes` along a last axis of length `end`, with zeros past that end.

    The vector must start before `end`, unless `reach` says how far the caller reads.
    """
    *outer, start = position
    if end % lanes == 0 and reach <= end:
        return load(buffer, *position, lanes=lanes)
    padded = allocate((lanes,), "float32")
    store(padded, 0, value=splat(0.0, lanes))
    with loop(tirx.min(index(lanes), end - index(start))) as lane:
        store(padded, lane, value=load(buffer, *outer, start + lane))
    return load(padded, 0, lanes=lanes)


def store_clipped(buffer: Buffer, *position: Expr, value: Expr, end: int) -> None:
    """Store a vector along a last axis of length `end`, dropping the lanes past that end."""
    *outer, start = position
    lanes = lanes_of(value)
    if end % lanes == 0:
        store(buffer, *position, value=value)
        return
    whole = allocate((lanes,), "float32")
    store(whole, 0, value=value)
    with loop(tirx.min(index(lanes), end - index(start))) as lane:
        store(buffer, *outer, start + lane, value=load(whole, lane))
