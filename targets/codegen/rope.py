"""The parts of RoPE that are the same on every target."""

import math

from precast.targets import ops
from precast.targets.codegen.tir import Arguments, Expr, cast, index, let, load, splat

TAYLOR_TERMS = 12  # the first term left out is below 2e-12 for angles up to pi


def sinusoid_value(op: ops.Sinusoid, args: Arguments, token: Expr, pair: Expr) -> Expr:
    """Return the cosine, sine or floor of one of a token's angles, to float32's precision at any position.

    The angle is a float32 product, as it was in training. It may be millions of radians, so whole turns come off in
    float64. No library is called: AMD targets link none, and a GPU's own instructions are right only near zero.
    """
    angle = let(cast("float32", load(args[op.positions], token)) * load(args[op.frequencies], pair))
    if op.function == "Floor":
        whole = let(cast("float32", cast("int64", angle)))
        return whole - cast("float32", whole > angle)
    turns = let(cast("float64", angle) * _float64(1 / math.tau))
    turns = let(turns - _truncate(turns))
    x = let((turns - _truncate(turns + turns)) * _float64(math.tau))
    square = let(x * x)
    odd = int(op.function == "Sin")
    total = _float64(0.0)
    for term in reversed(range(TAYLOR_TERMS)):
        total = let(total * square + _float64((-1) ** term / math.factorial(2 * term + odd)))
    return cast("float32", total * x if odd else total)


def rotary_row(rotary: ops.Rotary, args: Arguments, token: Expr) -> Expr:
    """Return which row of `rotary.cos` and `rotary.sin` a token takes."""
    return let(index(load(args[rotary.positions], token))) if isinstance(rotary.cos, ops.Array) else token


def _float64(value: float) -> Expr:
    return splat(value, 1, "float64")


def _truncate(value: Expr) -> Expr:
    return cast("float64", let(cast("int64", value)))
