"""The matmul for many tokens: float16 tiles in shared memory, multiplied on tensor cores where there are any.

Sums are float32. A first launch normalizes each row and scales it so that its largest value fits float16 however
large the residual has grown; the epilogue undoes that scale.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.quantize.formats import GROUP, count_groups
from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.epilogue import branches, matrices
from precast.targets.codegen.tir import (
    SMALLEST_PEAK,
    Arguments,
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
    magnitude_bits,
    splat,
    store,
    when,
)
from precast.targets.gpu.dequantize import load_group
from precast.targets.gpu.device import Thread, Vendor, launch
from precast.targets.gpu.rowwise import THREADS as ROW_THREADS
from precast.targets.gpu.rowwise import across_block, inverse_rms, write_formula
from precast.targets.layout.loads import Panel
from precast.targets.layout.panels import PANEL, count_panels, round_up

TILE = 64  # tokens, outputs and inputs alike
THREADS = TILE * TILE // GROUP  # one group of weights each
STRIDE = TILE + 8  # so that the rows of a tile start in different banks
FRAGMENT = 16
HALVES_PER_LOAD = 8
SCALED_PEAK = 1024.0


def multiply_many(op: ops.Linear, args: Arguments, vendor: Vendor) -> None:
    """Each block computes a tile of each product that an output's formula has."""
    scaled = Scaled(*args.scratch)
    with launch(vendor, [args.tokens], ROW_THREADS) as thread:
        scaled.write(args, thread, args[op.input], thread.block[0], op.input.width, op.norm)
    blocks = [tirx.ceildiv(args.tokens, TILE), sum(-(-output.width // TILE) for output in op.outputs)]
    with launch(vendor, blocks, THREADS) as thread:
        tile = Tile(args, thread, scaled, let(thread.block[0] * TILE), args.tokens)
        for output, formula, number in branches(op, thread.block[1], TILE):
            for products, token, column in tile.multiply(matrices(formula), number * (TILE // PANEL)):
                write_formula(output, formula, products, args, token, number * TILE + column)


@dataclass(frozen=True)
class Scaled:
    """The input as float16, and what each row must be multiplied by."""

    halves: Buffer
    factors: Buffer

    @staticmethod
    def types(rows: int, width: int) -> list[TensorType]:
        """Of the scratch that holds them."""
        return [TensorType((rows, round_up(width, TILE)), "float16"), TensorType((rows,), "float32")]

    def write(
        self, args: Arguments, thread: Thread, rows: Buffer, token: Expr, width: int, norm: ops.Norm | None
    ) -> None:
        """Each block fills the row of its own number, from `rows[token]`."""
        squares, largest = Variable(splat(0.0, 1)), Variable(splat(0, 1, "int32"))

        def weighted(i: Expr) -> Expr:
            x = load(rows, token, i)
            return let(x * load(args[norm.scale], i) if norm else x)

        with thread.share_of(width) as i:
            squares.set(squares.get() + load(rows, token, i) * load(rows, token, i))
            largest.set(tirx.max(largest.get(), magnitude_bits(weighted(i))))
        peak = bitcast("float32", across_block(thread, tirx.max, largest.get())) + splat(SMALLEST_PEAK, 1)
        unit = let(peak / splat(SCALED_PEAK, 1))
        factor = unit * inverse_rms(across_block(thread, tirx.Add, squares.get()), norm) if norm else unit
        with when(thread.number == 0):
            store(self.factors, thread.block[0], value=factor)
        with thread.share_of(round_up(width, TILE)) as i:
            value = Variable(splat(0.0, 1))
            with when(i < width):
                value.set(weighted(i) / unit)
            store(self.halves, thread.block[0], i, value=cast("float16", value.get()))


class Tile:
    """Multiplies a tile of the `scaled` rows from `first_token`, as far as they come before `end`."""

    def __init__(self, args: Arguments, thread: Thread, scaled: Scaled, first_token: Expr, end: Expr) -> None:
        self.args, self.thread, self.scaled, self.first_token, self.end = args, thread, scaled, first_token, end
        self.inputs = allocate((TILE, STRIDE), "float16", "shared")  # [token, input]
        self.weights = allocate((TILE, STRIDE), "float16", "shared")  # [output, input]
        self.products = allocate((TILE, TILE), "float32", "shared")  # [token, output]

    def multiply(
        self, used: Sequence[ops.MatrixOperand], panel: Expr
    ) -> Iterator[tuple[dict[ops.MatrixOperand, Expr], Expr, Expr]]:
        """By a tile of each matrix from that panel on. The loop's body is given the products, their row and their
        column in the tile. A thread finishes one column for every other row.
        """
        thread, rows = self.thread, TILE * TILE // THREADS
        column, first_row = thread.number % TILE, thread.number // TILE
        kept = {matrix: allocate((rows,), "float32") for matrix in used}
        for matrix, own in kept.items():
            self._multiply(matrix, panel)
            with T.unroll(rows) as i:
                store(own, i, value=load(self.products, 2 * index(i) + first_row, column))
        with T.unroll(rows) as i:
            token = let(self.first_token + 2 * index(i) + first_row)
            with when(token < self.end):
                factor = load(self.scaled.factors, token)
                yield {matrix: load(own, i) * factor for matrix, own in kept.items()}, token, column

    def _multiply(self, matrix: ops.MatrixOperand, panel: Expr) -> None:
        vendor = self.thread.vendor
        sums = (_Fragments if vendor.tensor_cores else _Registers)(self.thread)
        with loop(round_up(matrix.inputs, TILE) // TILE) as step:
            self._stage(matrix, panel, step)
            vendor.barrier()
            sums.add(self.inputs, self.weights)
            vendor.barrier()
        sums.write(self.products)
        vendor.barrier()

    def _stage(self, matrix: ops.MatrixOperand, first_panel: Expr, step: Expr) -> None:
        """Past the last token, panel or group, that one repeats: its products are dropped or meet zeros."""
        thread, args = self.thread, self.args
        row, half = thread.number % TILE, thread.number // TILE
        panel = tirx.min(first_panel + row // PANEL, index(count_panels(matrix.outputs) - 1))
        group = tirx.min(step * (TILE // GROUP) + half, index(count_groups(matrix.inputs) - 1))
        weights = load_group(Panel(matrix, args.packed(matrix), let(panel), lanes=1), let(group), row % PANEL)
        for turn in range(TILE * TILE // HALVES_PER_LOAD // THREADS):
            item = turn * THREADS + thread.number
            token, start = item // (TILE // HALVES_PER_LOAD), item % (TILE // HALVES_PER_LOAD) * HALVES_PER_LOAD
            source = tirx.min(self.first_token + token, self.end - 1)
            store(
                self.inputs,
                token,
                start,
                value=load(self.scaled.halves, source, step * TILE + start, lanes=HALVES_PER_LOAD),
            )
        for i in range(GROUP):  # the backend merges these into 16-byte stores
            store(self.weights, row, half * GROUP + i, value=cast("float16", weights.code(i) * weights.scale))


class _Fragments:
    """Each of the four warps keeps a quarter of the tile, as two by two tensor-core fragments."""

    SHAPE = (FRAGMENT, FRAGMENT, FRAGMENT)

    def __init__(self, thread: Thread) -> None:
        self._token, self._output = thread.team // 2 * 2 * FRAGMENT, thread.team % 2 * 2 * FRAGMENT
        self._sums = allocate((4 * FRAGMENT**2,), "float32", "wmma.accumulator")
        for i in range(4):
            T.evaluate(tirx.tvm_fill_fragment(self._sums.data, *self.SHAPE, i, splat(0.0, 1)))

    def add(self, inputs: Buffer, weights: Buffer) -> None:
        a, b = (allocate((2 * FRAGMENT**2,), "float16", f"wmma.matrix_{side}") for side in "ab")
        for start in range(0, TILE, FRAGMENT):
            for fragments, tile, first, order in (
                (a, inputs, self._token, "row_major"),
                (b, weights, self._output, "col_major"),
            ):
                for i in range(2):
                    address = tile.access_ptr("r", offset=(first + i * FRAGMENT) * STRIDE + start)
                    T.evaluate(tirx.tvm_load_matrix_sync(fragments.data, *self.SHAPE, i, address, STRIDE, order))
            for i in range(4):
                T.evaluate(tirx.tvm_mma_sync(self._sums.data, i, a.data, i // 2, b.data, i % 2, self._sums.data, i))

    def write(self, products: Buffer) -> None:
        for i in range(4):
            address = tirx.address_of(load(products, self._token + i // 2 * FRAGMENT, self._output + i % 2 * FRAGMENT))
            T.evaluate(tirx.tvm_store_matrix_sync(self._sums.data, *self.SHAPE, i, address, TILE, "row_major"))


class _Registers:
    """Each thread keeps 8 tokens by 4 outputs, spread out so that neighbours read neighbouring rows."""

    def __init__(self, thread: Thread) -> None:
        self._tokens = [thread.number // 16 + 8 * i for i in range(8)]
        self._outputs = [thread.number % 16 + 16 * i for i in range(4)]
        self._sums = [[Variable(splat(0.0, 1)) for _ in self._outputs] for _ in self._tokens]

    def add(self, inputs: Buffer, weights: Buffer) -> None:
        with loop(TILE) as k:
            column = [let(cast("float32", load(weights, output, k))) for output in self._outputs]
            for token, sums in zip(self._tokens, self._sums, strict=True):
                x = let(cast("float32", load(inputs, token, k)))
                for weight, total in zip(column, sums, strict=True):
                    total.set(x * weight + total.get())

    def write(self, products: Buffer) -> None:
        for token, sums in zip(self._tokens, self._sums, strict=True):
            for output, total in zip(self._outputs, sums, strict=True):
                store(products, token, output, value=total.get())
