"""The parts of a kernel that are the same on every target: evaluating formulas, and finding a task's output."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.tir import Expr, let, splat, when

Function = Callable[..., Expr]
ARITHMETIC: dict[str, Function] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Max": tirx.max,
    "Min": tirx.min,
}


def matrices(tree: object) -> list[ops.MatrixOperand]:
    """The matrices whose products a formula, or a whole operation, uses."""
    return [operand for operand in ops.operands(tree) if isinstance(operand, ops.MatrixOperand)]


def evaluate(
    formula: ops.Formula,
    products: Mapping[ops.MatrixOperand, Expr],
    read: Function,
    token: Expr,
    sigmoid: Function,
    tanh: Function,
    *,
    lanes: int,
) -> Expr:
    """`read(rows, token)` and `read(array)` load the features at hand. A repeated term is computed once."""
    known: dict[Any, Expr] = dict(products)
    functions = {**ARITHMETIC, "Sigmoid": sigmoid, "Tanh": tanh}

    def value(term: ops.Formula) -> Expr:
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

    return value(formula)


def branches(op: ops.Linear, task: Expr, width: int) -> Iterator[tuple[ops.Rows, ops.Formula, Expr]]:
    """Tasks take `width` features of each output in turn. The loop's body runs only for the output that `task` has."""
    first = 0
    for output, formula in zip(op.outputs, op.formulas, strict=True):
        end = first + -(-output.width // width)
        with when(tirx.all(first <= task, task < end)):
            yield output, formula, let(task - first)
        first = end
