"""The arithmetic of an MoE's router, which is the same on every target.

Routing weights are float32 [tokens, experts], and are zero exactly outside a token's top k. So one tensor says both
which experts run and how much each counts.
"""

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import Buffer, Expr, Variable, bitcast, cast, let, load, loop, magnitude_bits, splat

SMALLEST_NORMAL = 0x00800000  # as the bits of a float32


def is_top_k(op: ops.Route, scores: Buffer, token: Expr, expert: Expr) -> Expr:
    """Return whether an expert is among a token's top k. Ties go to the lower index.

    Scores are compared as integers, so that exactly `top_k` experts win even among NaNs.
    """

    def key(number: Expr) -> Expr:
        bits = let(bitcast("int32", load(scores, token, number)))
        return let(bits ^ (bits >> 31 & 0x7FFFFFFF))

    own_key = key(expert)
    rank = Variable(splat(0, 1, "int32"))
    with loop(op.scores.width) as other:
        other_key = key(other)
        rank.set(rank.get() + cast("int32", tirx.Select(other < expert, other_key >= own_key, other_key > own_key)))
    return let(rank.get() < op.top_k)


def routing_weight(selected: Expr, weight: Expr) -> Expr:
    """Return zero for an expert that is not `selected`, and else `weight`, raised so that it is never zero."""
    nonzero = bitcast("float32", tirx.max(magnitude_bits(weight), splat(SMALLEST_NORMAL, 1, "int32")))
    return tirx.Select(selected, nonzero, splat(0.0, 1))


def is_routed(weights: Buffer, token: Expr, expert: Expr) -> Expr:
    """Return whether `Route` sent this token to this expert."""
    return bitcast("int32", load(weights, token, expert)) > 0
