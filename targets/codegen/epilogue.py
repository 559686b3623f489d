"""Evaluate a matmul's epilogue, which every target does alike."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import Expr, lanes_of, let, splat

Function = Callable[..., Expr]
ARITHMETIC: dict[str, Function] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Max": tirx.max,
    "Min": tirx.min,
}

# erf(x) is x * P(x * x) / Q(x * x) to within 4e-7 in float32, by a minimax fit up to where it rounds to 1.
ERF_LIMIT = 3.9
ERF_P = (1.12837903, 0.191941564, 0.0529669931, 0.00383690083, 0.000287457957, 2.05038456e-06)
ERF_Q = (1.0, 0.50343556, 0.114758432, 0.0151092529, 0.00118174075, 3.82307512e-05)


def erf(x: Expr) -> Expr:
    """Return the error function, by arithmetic alone, so that it serves vectors and GPUs with no maths library."""
    lanes = lanes_of(x)
    x = let(tirx.min(splat(ERF_LIMIT, lanes), tirx.max(splat(-ERF_LIMIT, lanes), x)))
    square = let(x * x)

    def polynomial(terms: tuple[float, ...]) -> Expr:
        total = splat(terms[-1], lanes)
        for term in reversed(terms[:-1]):
            total = let(total * square + splat(term, lanes))
        return total

    return x * polynomial(ERF_P) / polynomial(ERF_Q)


def evaluate(
    epilogue: ops.Epilogue,
    products: Mapping[Any, Expr],
    read: Function,
    token: Expr,
    sigmoid: Function,
    tanh: Function,
    *,
    lanes: int,
) -> Expr:
    """Return the epilogue's value for `lanes` features of one token, computing a repeated term once.

    `read(rows, token)` and `read(array)` load those features of an operand.
    """
    known: dict[Any, Expr] = dict(products)
    functions = {**ARITHMETIC, "Sigmoid": sigmoid, "Tanh": tanh, "Erf": erf}

    def value(term: ops.Epilogue) -> Expr:
        if term not in known:
            match term:
                case ops.Apply(function, arguments):
                    known[term] = let(functions[function](*map(value, arguments)))
                case ops.Rows():
                    known[term] = read(term, token)
                case ops.Array():
                    known[term] = read(term)
                case _:
                    known[term] = splat(term, lanes)
        return known[term]

    return value(epilogue)
