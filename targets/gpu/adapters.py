"""LoRA's two products on a GPU: one kernel for any shape and rank, which is called before each matmul that has any.

    codes     `runtime/lora/packing.py`'s lines, two codes to a word
    table     [matrix, epsilon's bits | outputs | each adapter's entry]. With no norm, epsilon is negative
    shrunk    [token, matrix, rank]
    deltas    [token, matrix, output of the widest]

Every `Linear` takes `deltas` as its last scratch, and adds them to its products if there is more than one. `step`
passes one, so it launches nothing for adapters.
"""

from collections.abc import Mapping

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from precast.runtime.lora.packing import ENTRY_SIZE, LANES
from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.tir import (
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    cast,
    index,
    let,
    load,
    loop,
    opaque,
    parameter,
    splat,
    store,
    when,
)
from precast.targets.gpu.device import Thread, Vendor, filled, launch, unrolled
from precast.targets.gpu.pipeline import load_words
from precast.targets.layout.tiling import ceil_div

NO_DELTAS = TensorType((1,), "float32")
THREADS = 128
LINE_WORDS = LANES // 2


class Deltas:
    """The last parameter of a `Linear`'s kernel."""

    def __init__(self, op: ops.Linear) -> None:
        self._matrices = ops.matrices(op)
        self._length = tirx.Var("num_deltas", "int64")
        self._buffer = parameter("deltas", (self._length,), "float32")

    def add_to(
        self, products: Mapping[ops.MatrixOperand, Expr], token: Expr, column: Expr
    ) -> dict[ops.MatrixOperand, Expr]:
        """Return one feature of some products, with any adapter's added."""
        widest = max(matrix.outputs for matrix in self._matrices)
        totals = {matrix: Variable(product) for matrix, product in products.items()}
        with when(self._length > 1):
            for matrix, total in totals.items():
                row = token * len(self._matrices) + self._matrices.index(matrix)
                total.set(total.get() + load(self._buffer, row * widest + column))
        return {matrix: let(total.get()) for matrix, total in totals.items()}


def adapt_kernel(vendor: Vendor) -> tirx.PrimFunc:
    """Return `adapt(rows, adapters, norm, table, codes, scales, shrunk, deltas)`. Each row has an adapter, or 0."""
    names = ("tokens", "inputs", "matrices", "ranks", "widest", "num_norm", "num_fields", "num_words", "num_scales")
    tokens, inputs, matrices, ranks, widest, num_norm, fields, words, num_scales = (tirx.Var(x, "int64") for x in names)
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name("adapt")
        T.func_attr({"tirx.noalias": True, "tirx.is_scheduled": True})
        rows = parameter("rows", (tokens, inputs), "float32")
        adapters = parameter("adapters", (tokens,), "int32")
        norm = parameter("norm", (num_norm,), "float32")
        table = parameter("table", (matrices, fields), "int32")
        codes = parameter("codes", (words,), "int32")
        scales = parameter("scales", (num_scales,), "float32")
        shrunk = parameter("shrunk", (tokens, matrices, ranks), "float32")
        deltas = parameter("deltas", (tokens, matrices, widest), "float32")
        with launch(vendor, [tokens, matrices, ranks // LANES], THREADS) as thread:
            token, matrix, block = thread.block
            rank, line, scale, _ = _entry(thread, adapters, table)
            sums = allocate((LANES + 1, THREADS + 1), "float32", "shared")  # the last row is of squares
            with when(block * LANES < rank):
                epsilon = let(bitcast("float32", load(table, matrix, 0)))
                _sum_shares(thread, rows, norm, epsilon >= 0, codes, let(line + block * inputs), sums)
                vendor.barrier()
                with when(thread.number < LANES):
                    total, squares = (_add_up(sums, row) for row in (thread.number, LANES))
                    rms = tirx.sqrt(squares / cast("float32", cast("int32", inputs)) + epsilon)
                    total = total / tirx.Select(epsilon >= 0, rms, splat(1.0, 1))
                    own = block * LANES + thread.number
                    store(shrunk, token, matrix, own, value=total * load(scales, scale + own))
        with launch(vendor, [tokens, matrices, ceil_div(widest, THREADS)], THREADS) as thread:
            token, matrix, block = thread.block
            rank, line, _, divisor = _entry(thread, adapters, table)
            with when((column := opaque(block * THREADS + thread.number)) < load(table, matrix, 1)):
                first = opaque(line + ceil_div(rank, LANES) * inputs + column // LANES * rank)
                delta = Variable(splat(0.0, 1))
                with loop(rank) as i:
                    code = _code(load(codes, (first + i) * LINE_WORDS + column % LANES // 2), column % 2)
                    delta.set(delta.get() + code * load(shrunk, token, matrix, i))
                with when(divisor > 0):
                    delta.set(delta.get() / load(scales, divisor + column))
                store(deltas, token, matrix, column, value=delta.get())
    return builder.get()


def _entry(thread: Thread, adapters: Buffer, table: Buffer) -> list[Expr]:
    """Return the entry for a block's token and matrix. Adapter 0 has rank 0."""
    token, matrix, _ = thread.block
    return [
        opaque(index(load(table, matrix, 2 + ENTRY_SIZE * index(load(adapters, token)) + field)))
        for field in range(ENTRY_SIZE)
    ]


def _sum_shares(
    thread: Thread, rows: Buffer, norm: Buffer, has_norm: Expr, codes: Buffer, first_line: Expr, sums: Buffer
) -> None:
    """Multiply this thread's share of a row by 16 ranks, and store the sums, and that of its squares, in `sums`."""
    own = filled(LANES + 1, splat(0.0, 1))
    words = allocate((LINE_WORDS,), "int32")
    with thread.strided(rows.shape[1]) as i:
        x = Variable(load(rows, thread.block[0], i))
        store(own, LANES, value=load(own, LANES) + x.get() * x.get())
        with when(has_norm):
            x.set(x.get() * load(norm, i))
        load_words(words, 0, codes, first_line + i, LINE_WORDS)
        with unrolled(LANES) as lane:
            store(own, lane, value=load(own, lane) + x.get() * _code(load(words, lane // 2), lane % 2))
    with unrolled(LANES + 1) as row:
        store(sums, row, thread.number, value=load(own, row))


def _add_up(sums: Buffer, row: Expr) -> Expr:
    total = Variable(splat(0.0, 1))
    with loop(THREADS) as i:
        total.set(total.get() + load(sums, row, i))
    return let(total.get())


def _code(word: Expr, half: Expr) -> Expr:
    return cast("float32", (word << cast("int32", 16 - 16 * half)) >> 16)
