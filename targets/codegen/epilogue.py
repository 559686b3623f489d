"""Evaluate a matmul's epilogue, and find which of its outputs a task computes. Every target does both alike."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import Expr, let, splat, when
from precast.targets.layout.tiling import ceil_div

Function = Callable[..., Expr]
ARITHMETIC: dict[str, Function] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Max": tirx.max,
    "Min": tirx.min,
}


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
    functions = {**ARITHMETIC, "Sigmoid": sigmoid, "Tanh": tanh}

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


def output_tiles(op: ops.Linear, task: Expr, tile_size: int) -> Iterator[tuple[ops.Rows, ops.Epilogue, Expr]]:
    """Yield each output, its epilogue, and the index of `task` among its tiles of `tile_size` features.

    Tasks are numbered through the outputs in turn. The caller's loop body is written once for each output, under a
    condition, so it runs only for the output that `task` belongs to.
    """
    first = 0
    for output, epilogue in zip(op.outputs, op.epilogues, strict=True):
        end = first + ceil_div(output.width, tile_size)
        with when(tirx.all(first <= task, task < end)):
            yield output, epilogue, let(task - first)
        first = end
