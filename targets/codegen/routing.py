"""The arithmetic of choosing experts, which is the same on every target."""

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import Buffer, Expr, Variable, bitcast, cast, let, load, loop, magnitude_bits, splat

SMALLEST_NORMAL = 0x00800000  # as the bits of a float32


def is_among_best(op: ops.Route, scores: Buffer, token: Expr, expert: Expr) -> Expr:
    """Ties go to the lower number. Scores are compared as integers, so that exactly `chosen` win even among NaNs."""

    def key(number: Expr) -> Expr:
        bits = let(bitcast("int32", load(scores, token, number)))
        return let(bits ^ (bits >> 31 & 0x7FFFFFFF))

    own, ahead = key(expert), Variable(splat(0, 1, "int32"))
    with loop(op.scores.width) as other:
        theirs = key(other)
        ahead.set(ahead.get() + cast("int32", tirx.Select(other < expert, theirs >= own, theirs > own)))
    return let(ahead.get() < op.chosen)


def marked(chosen: Expr, weight: Expr) -> Expr:
    """`weight` for a chosen expert, but never zero, which stands for the others."""
    nonzero = bitcast("float32", tirx.max(magnitude_bits(weight), splat(SMALLEST_NORMAL, 1, "int32")))
    return tirx.Select(chosen, nonzero, splat(0.0, 1))


def is_marked(weights: Buffer, token: Expr, expert: Expr) -> Expr:
    """Whether `Route` chose this expert for this token."""
    return bitcast("int32", load(weights, token, expert)) > 0
