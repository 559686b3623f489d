"""The arithmetic of an MoE's router, which is the same on every target.

Routing weights are float32 [tokens, experts], and are zero exactly outside a token's top k. So one tensor says both
which experts run and how much each counts.
"""

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    bitcast,
    index,
    let,
    load,
    loop,
    magnitude_bits,
    splat,
)

SMALLEST_NORMAL = 0x00800000  # as the bits of a float32
KEY_STEP = 1 << 20  # more than there are experts
LOWEST_KEY = -(1 << 60)


def sort_key(score: Expr, number: Expr) -> Expr:
    """Return an int64 that orders like the score, and then puts the lower number first.

    No two keys are equal, so exactly `top_k` experts win even among NaNs.
    """
    bits = let(bitcast("int32", score))
    return index(bits ^ (bits >> 31 & 0x7FFFFFFF)) * KEY_STEP - index(number)


def selection_score(op: ops.Route, args: Arguments, token: Expr, expert: Expr) -> Expr:
    """Return the score by which an expert is chosen."""
    score = load(args[op.scores], token, expert)
    return score + load(args[op.sigmoid.bias], expert) if op.sigmoid and op.sigmoid.bias else score


def group_key(op: ops.Route, args: Arguments, token: Expr, group: Expr, size: int) -> Expr:
    """Return the sort key of a group of `size` experts, whose score is the sum of its best two."""
    best = Variable(splat(-1e30, 1))
    second = Variable(splat(-1e30, 1))
    with loop(size) as member:
        score = let(selection_score(op, args, token, group * size + member))
        second.set(tirx.max(second.get(), tirx.min(best.get(), score)))
        best.set(tirx.max(best.get(), score))
    return sort_key(best.get() + second.get(), group)


def kth_largest(keys: Buffer, k: int) -> Expr:
    """Return the least of the `k` largest keys."""
    bound = Variable(index(-LOWEST_KEY))
    with loop(k):
        previous = let(bound.get())
        bound.set(index(LOWEST_KEY))
        with loop(keys.shape[0]) as i:
            key = let(load(keys, i))
            bound.set(tirx.max(bound.get(), tirx.Select(key < previous, key, index(LOWEST_KEY))))
    return let(bound.get())


def denominator(op: ops.Route, total: Expr) -> Expr:
    """Return what the weights are divided by, given their sum."""
    if op.sigmoid is None:
        return total
    return total + splat(op.sigmoid.epsilon, 1) if op.normalized else splat(1.0, 1)


def routing_weight(selected: Expr, weight: Expr) -> Expr:
    """Return zero for an expert that is not `selected`, and else `weight`, raised so that it is never zero."""
    nonzero = bitcast("float32", tirx.max(magnitude_bits(weight), splat(SMALLEST_NORMAL, 1, "int32")))
    return tirx.Select(selected, nonzero, splat(0.0, 1))


def is_routed(weights: Buffer, token: Expr, expert: Expr) -> Expr:
    """Return whether `Route` sent this token to this expert."""
    return bitcast("int32", load(weights, token, expert)) > 0
