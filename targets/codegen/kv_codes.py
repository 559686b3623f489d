"""The arithmetic of a quantized KV cache (`layout/kv_pages.py`), which is the same on every target.

A head is a list of pieces, each with one feature in each lane of a CPU's vector or a GPU's warp. What is said of a
whole head, such as its scale, is in every lane.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import (
    ABSMAX_EPSILON,
    Arguments,
    Expr,
    Variable,
    bitcast,
    cast,
    index,
    lanes_of,
    let,
    load,
    loop,
    magnitude_bits,
    opaque,
    splat,
    when,
)

Head = Sequence[Expr]

# A nibble is a sign and a magnitude n, which stands for (n + 5)**2 - 20: levels crowd near zero, as features do.
LEVEL_SHIFT, LEVEL_DROP = 5, 20
LEVELS = tuple(sign * ((n + LEVEL_SHIFT) ** 2 - LEVEL_DROP) for sign in (1, -1) for n in range(8))
FIRST_FIT, FIT_STEP, FITS = 0.84, 0.08, 4  # the top level is tried at these multiples of a head's largest feature


@dataclass(frozen=True)
class Lanes:
    """The lanes that a head is spread over."""

    count: int
    number: Expr  # each lane's own, as int32
    exchange: Callable[[Expr, int], Expr]  # gives each lane the value of lane `own ^ distance`
    nearest_integer: Callable[[Expr], Expr]

    def reduce(self, combine: Callable[[Expr, Expr], Expr], head: Head) -> Expr:
        """Reduce all of a head's features."""
        value = opaque(functools.reduce(combine, head))
        for bit in range(self.count.bit_length() - 1):
            value = opaque(combine(value, self.exchange(value, 1 << bit)))
        return value

    def dot(self, left: Head, right: Head) -> Expr:
        """Return the dot product of two heads."""
        return self.reduce(operator.add, [x * y for x, y in zip(left, right, strict=True)])

    def peak(self, head: Head) -> Expr:
        """Return the largest magnitude, which is above zero, and is NaN if any feature is."""
        largest = bitcast("float32", self.reduce(tirx.max, list(map(magnitude_bits, head))))
        return let(largest + _like(largest, ABSMAX_EPSILON))


def rotate(head: Head, lanes: Lanes) -> Head:
    """Apply the Hadamard transform, which is its own inverse, to the longest runs that divide a head evenly."""
    size = len(head) * lanes.count
    run = size & -size
    head = [let(x * _like(x, run**-0.5)) for x in head]
    for bit in range(run.bit_length() - 1):
        if apart := (1 << bit) // lanes.count:
            head = [let(head[i ^ apart] - x if i & apart else x + head[i ^ apart]) for i, x in enumerate(head)]
        else:
            is_upper = (lanes.number >> _like(lanes.number, bit)) & _like(lanes.number, 1)
            sign = let(cast("float32", _like(is_upper, 1) - is_upper - is_upper))
            head = [let(x * sign + let(lanes.exchange(x, 1 << bit))) for x in head]
    return head


def quantize(head: Head, lanes: Lanes, top_code: int, longest: int | None = None) -> tuple[Head, Expr]:
    """Return int32 codes of at most `top_code`, and their scale. Before rounding, their norm is at most `longest`."""
    peak = lanes.peak(head)
    scale = let(peak / _like(peak, top_code))
    if longest:
        inverse = let(_like(peak, 1) / peak)
        bounded = [let(x * inverse) for x in head]  # so that no square overflows
        scale = let(tirx.max(scale, tirx.sqrt(lanes.dot(bounded, bounded)) * (peak / _like(peak, longest))))
    return [let(lanes.nearest_integer(x / scale)) for x in head], scale


def level(codes: Expr) -> Expr:
    """Return the level that the low four bits of each signed integer stand for, in the same type."""
    codes = opaque(codes)
    n = opaque(codes & _like(codes, 7))
    magnitude = opaque(n * (n + _like(n, 2 * LEVEL_SHIFT)) + _like(n, LEVELS[0]))
    return tirx.Select((codes & _like(n, 8)) == _like(n, 0), magnitude, _like(n, 0) - magnitude)


def scale_and_share(word: Expr) -> tuple[Expr, Expr]:
    """Return the two numbers in an int32 of an int4 cache's scales."""
    return _as_bfloat16(word), bitcast("float32", word << _like(word, 16))


def find_anchor(
    args: Arguments, token: Expr, slot: Expr, lanes: Lanes, read: Callable[[Expr], Head], stored: Head
) -> Head:
    """Return the nibbles of the anchor of a token's page: those that are `stored`, unless this step starts the page.

    Each of the page's tokens then works them out for itself from `read(first token)`, so that none waits for another.
    """
    anchor = [Variable(x) for x in stored]
    first = let(tirx.max(token - slot, index(0)))
    starts = args[ops.TABLE_STARTS]
    with when(tirx.all(token >= slot, load(starts, first) == load(starts, token))):
        head = read(first)
        peak = lanes.peak(head)
        for nibbles, x in zip(anchor, head, strict=True):
            nibbles.set(_nearest_nibble(x / peak, lanes))
    return [let(nibbles.get()) for nibbles in anchor]


def quantize_nibbles(head: Head, anchor: Head, lanes: Lanes) -> tuple[Head, Expr]:
    """Return a rotated head's nibbles, and the int32 with their scale and its share of the anchor."""
    base = _levels(anchor)
    share = let(_as_bfloat16(bitcast("int32", lanes.dot(head, base) / lanes.dot(base, base))))
    rest = [let(x - y * share) for x, y in zip(head, base, strict=True)]
    peak = lanes.peak(rest)
    rest = [let(x / peak) for x in rest]

    nibbles = [Variable(_like(x, 0)) for x in anchor]
    most_kept = Variable(_like(peak, -1))
    scale = Variable(peak)
    with loop(FITS) as fit:
        stretch = let(splat(1.0, 1) / (splat(FIRST_FIT, 1) + cast("float32", cast("int32", fit)) * splat(FIT_STEP, 1)))
        tried = [opaque(_nearest_nibble(x * _like(x, stretch), lanes)) for x in rest]
        levels = _levels(tried)
        product = lanes.dot(levels, rest)
        best_scale = let(product / lanes.dot(levels, levels))
        kept = let(product * best_scale)  # of the head's squared norm
        is_no_better = kept <= let(most_kept.get())  # never true of a NaN, which so reaches the scale
        for best, value in (*zip(nibbles, tried, strict=True), (most_kept, kept), (scale, best_scale * peak)):
            best.set(tirx.Select(is_no_better, best.get(), value))
    low = bitcast("int32", bitcast("uint32", share) >> splat(16, lanes_of(share), "uint32"))
    return [let(x.get()) for x in nibbles], let(bitcast("int32", _as_bfloat16(bitcast("int32", scale.get()))) | low)


def _nearest_nibble(x: Expr, lanes: Lanes) -> Expr:
    """Return the nibble whose level is nearest to `x` times the top level."""
    root = tirx.sqrt(bitcast("float32", magnitude_bits(x)) * _like(x, max(LEVELS)) + _like(x, LEVEL_DROP))
    n = let(lanes.nearest_integer(root - _like(x, LEVEL_SHIFT)))
    n = opaque(tirx.min(tirx.max(n, _like(n, 0)), _like(n, 7)))
    return tirx.Select(x < _like(x, 0), n + _like(n, 8), n)


def _levels(nibbles: Head) -> Head:
    return [let(cast("float32", level(x))) for x in nibbles]


def _as_bfloat16(bits: Expr) -> Expr:
    return bitcast("float32", bits & _like(bits, -(1 << 16)))


def _like(model: Expr, value: Expr) -> Expr:
    """Return a number or a scalar in the type and the lanes of `model`."""
    dtype = str(model.ty.dtype).partition("x")[0]
    return splat(value if isinstance(value, int | float) else cast(dtype, value), lanes_of(model), dtype)
