"""`Linear` and `HeadLinear` on a GPU, in terms of `matmul.py`.

In a `HeadLinear` each head is a group with panels of its own, and the input is read as [tokens * heads, inputs].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.tir import Arguments, Expr, index
from precast.targets.gpu import matmul
from precast.targets.gpu.adapters import NO_DELTAS, Deltas
from precast.targets.gpu.device import Vendor
from precast.targets.gpu.matmul import Matmul, Output
from precast.targets.gpu.pipeline import view
from precast.targets.gpu.rowwise import epilogue_value
from precast.targets.gpu.tiles import Tiles
from precast.targets.layout.tiling import ceil_div


@dataclass(frozen=True)
class _TokenTiles:
    """The `RowTiles` in which each head has a row for every token."""

    tokens: Expr
    heads: int = 1

    def count(self, tokens: int) -> Expr:
        return ceil_div(self.tokens, tokens) * self.heads

    def locate(self, number: Expr, tokens: int) -> tuple[Expr, Expr, Expr]:
        return number // self.heads * tokens, self.tokens, number % self.heads

    def source(self, row: Expr, group: Expr) -> Expr:
        return row * self.heads + group


def scratch(op: ops.Linear | ops.HeadLinear, vendor: Vendor, tiles: Tiles, max_tokens: int) -> list[TensorType]:
    """Return the types of the kernel's working memory."""
    if isinstance(op, ops.HeadLinear):
        return matmul.scratch([[op.matrix]], vendor, tiles, max_tokens * op.heads)
    return [*matmul.scratch(list(map(ops.matrices, op.epilogues)), vendor, tiles, max_tokens), NO_DELTAS]


def linear(op: ops.Linear, args: Arguments, vendor: Vendor, tiles: Tiles) -> None:
    """Write the kernel for a `Linear`, whose last scratch is yet to be declared."""
    deltas = Deltas(op)

    def value(
        epilogue: ops.Epilogue, products: Mapping[ops.MatrixOperand, Expr], row: Expr, _: Expr, column: Expr
    ) -> Expr:
        return epilogue_value(epilogue, deltas.add_to(products, row, column), args, row, column)

    outputs = [
        Output(args[output], output.width, ops.matrices(epilogue), partial(value, epilogue))
        for output, epilogue in zip(op.outputs, op.epilogues, strict=True)
    ]
    launches = Matmul(args, vendor, tiles, outputs, iter(args.scratch))
    launches.prepare(args[op.input], args.tokens, op.norm)
    launches.multiply(_TokenTiles(args.tokens), args.tokens)


def head_linear(op: ops.HeadLinear, args: Arguments, vendor: Vendor, tiles: Tiles) -> None:
    """Write the kernel for a `HeadLinear`."""
    matrix = op.matrix
    width = matrix.outputs // op.heads
    output = Output(args[op.outputs[0]], width, [matrix], lambda x, *_: x[matrix], are_groups_side_by_side=True)
    launches = Matmul(args, vendor, tiles, [output], iter(args.scratch))
    count = args.tokens * op.heads
    launches.prepare(view(args[op.input], "float32", [count, index(matrix.inputs)]), count)
    launches.multiply(_TokenTiles(args.tokens, op.heads), args.tokens)
