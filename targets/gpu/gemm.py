"""The GEMM on a GPU: float16 tiles in shared memory, multiplied on tensor cores where there are any.

    inputs     [token, input] float16     both with inputs last, as the tensor cores load them, and with rows padded
    weights    [output, input] float16    so that they start in different banks
    products   [token, output] float32

A first launch normalizes each row and scales it so that its largest value fits float16, however large the residual has
grown. The epilogue undoes that scale.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.quantize.formats import GROUP, count_groups
from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.epilogue import output_tiles
from precast.targets.codegen.loads import Panel
from precast.targets.codegen.tir import (
    ABSMAX_EPSILON,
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
from precast.targets.gpu.rowwise import block_reduce, inverse_rms, write_epilogue
from precast.targets.layout.arrays import PANEL, count_panels
from precast.targets.layout.tiling import ceil_div, round_up

TILE_SIZE = 64  # in tokens, outputs and inputs alike
THREADS = TILE_SIZE * TILE_SIZE // GROUP  # each dequantizes one group of weights
STRIDE = TILE_SIZE + 8  # so that the rows of a tile start in different banks
FRAGMENT = 16  # the side of a tensor-core fragment
HALVES_PER_LOAD = 8  # 16 bytes
SCALED_ABSMAX = 1024.0
THREAD_TOKENS = 8  # a thread's part of the tile, without tensor cores
THREAD_OUTPUTS = 4


def gemm(op: ops.Linear, args: Arguments, vendor: Vendor) -> None:
    """Write the two launches. A block computes one tile of each product in an output's epilogue."""
    scaled = ScaledActivations(*args.scratch)
    with launch(vendor, [args.tokens], ROW_THREADS) as thread:
        scaled.write(args, thread, args[op.input], thread.block[0], op.input.width, op.norm)
    blocks = [ceil_div(args.tokens, TILE_SIZE), sum(ceil_div(output.width, TILE_SIZE) for output in op.outputs)]
    with launch(vendor, blocks, THREADS) as thread:
        tile = GemmTile(args, thread, scaled, let(thread.block[0] * TILE_SIZE), args.tokens)
        for output, epilogue, number in output_tiles(op, thread.block[1], TILE_SIZE):
            for products, token, column in tile.multiply(ops.matrices(epilogue), number * (TILE_SIZE // PANEL)):
                write_epilogue(output, epilogue, products, args, token, number * TILE_SIZE + column)


@dataclass(frozen=True)
class ScaledActivations:
    """The input as float16, and the factor that restores each row's magnitude."""

    halves: Buffer  # [row, input]
    factors: Buffer  # [row]

    @staticmethod
    def types(rows: int, width: int) -> list[TensorType]:
        """Return the types of the scratch that holds `halves` and `factors`."""
        return [TensorType((rows, round_up(width, TILE_SIZE)), "float16"), TensorType((rows,), "float32")]

    def write(
        self, args: Arguments, thread: Thread, rows: Buffer, token: Expr, width: int, norm: ops.Norm | None
    ) -> None:
        """Normalize and scale `rows[token]` into the row that has this block's index."""
        squares = Variable(splat(0.0, 1))
        largest = Variable(splat(0, 1, "int32"))

        def weighted(i: Expr) -> Expr:
            x = load(rows, token, i)
            return let(x * load(args[norm.scale], i) if norm else x)

        with thread.strided(width) as i:
            squares.set(squares.get() + load(rows, token, i) * load(rows, token, i))
            largest.set(tirx.max(largest.get(), magnitude_bits(weighted(i))))
        absmax = bitcast("float32", block_reduce(thread, tirx.max, largest.get())) + splat(ABSMAX_EPSILON, 1)
        unit = let(absmax / splat(SCALED_ABSMAX, 1))
        factor = unit * inverse_rms(block_reduce(thread, tirx.Add, squares.get()), norm) if norm else unit
        with when(thread.number == 0):
            store(self.factors, thread.block[0], value=factor)
        with thread.strided(round_up(width, TILE_SIZE)) as i:
            value = Variable(splat(0.0, 1))
            with when(i < width):
                value.set(weighted(i) / unit)
            store(self.halves, thread.block[0], i, value=cast("float16", value.get()))


class GemmTile:
    """One block's tile of the `scaled` rows: those from `first_token` on that come before `end`."""

    def __init__(
        self, args: Arguments, thread: Thread, scaled: ScaledActivations, first_token: Expr, end: Expr
    ) -> None:
        self.args = args
        self.thread = thread
        self.scaled = scaled
        self.first_token = first_token
        self.end = end
        self.inputs = allocate((TILE_SIZE, STRIDE), "float16", "shared")  # [token, input]
        self.weights = allocate((TILE_SIZE, STRIDE), "float16", "shared")  # [output, input]
        self.products = allocate((TILE_SIZE, TILE_SIZE), "float32", "shared")  # [token, output]

    def multiply(
        self, used: Sequence[ops.MatrixOperand], panel: Expr
    ) -> Iterator[tuple[dict[ops.MatrixOperand, Expr], Expr, Expr]]:
        """Multiply by a tile of each matrix from `panel` on, and yield the products, their row and their column.

        The column is counted within the tile. A thread runs the caller's loop body for one column of every other row.
        """
        thread = self.thread
        rows = TILE_SIZE * TILE_SIZE // THREADS
        column = thread.number % TILE_SIZE
        first_row = thread.number // TILE_SIZE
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
        with loop(round_up(matrix.inputs, TILE_SIZE) // TILE_SIZE) as step:
            self._stage(matrix, panel, step)
            vendor.barrier()
            sums.add(self.inputs, self.weights)
            vendor.barrier()
        sums.write(self.products)
        vendor.barrier()

    def _stage(self, matrix: ops.MatrixOperand, first_panel: Expr, step: Expr) -> None:
        """Copy one step's inputs and dequantized weights to shared memory.

        Past the last token, panel or group, that one repeats: its products are dropped or meet zeros.
        """
        thread = self.thread
        args = self.args
        row = thread.number % TILE_SIZE
        half = thread.number // TILE_SIZE
        panel = tirx.min(first_panel + row // PANEL, index(count_panels(matrix.outputs) - 1))
        group = tirx.min(step * (TILE_SIZE // GROUP) + half, index(count_groups(matrix.inputs) - 1))
        weights = load_group(Panel(matrix, args.packed(matrix), let(panel), lanes=1), let(group), row % PANEL)
        for turn in range(TILE_SIZE * TILE_SIZE // HALVES_PER_LOAD // THREADS):
            item = turn * THREADS + thread.number
            token = item // (TILE_SIZE // HALVES_PER_LOAD)
            start = item % (TILE_SIZE // HALVES_PER_LOAD) * HALVES_PER_LOAD
            source = tirx.min(self.first_token + token, self.end - 1)
            halves = load(self.scaled.halves, source, step * TILE_SIZE + start, lanes=HALVES_PER_LOAD)
            store(self.inputs, token, start, value=halves)
        for i in range(GROUP):  # the backend merges these into 16-byte stores
            store(self.weights, row, half * GROUP + i, value=cast("float16", weights.code(i) * weights.scale))


class _Fragments:
    """A tile's sums on tensor cores. Each of the four warps keeps a quarter of the tile, as 2 x 2 fragments."""

    SHAPE = (FRAGMENT, FRAGMENT, FRAGMENT)

    def __init__(self, thread: Thread) -> None:
        self._token = thread.warp // 2 * 2 * FRAGMENT
        self._output = thread.warp % 2 * 2 * FRAGMENT
        self._sums = allocate((4 * FRAGMENT**2,), "float32", "wmma.accumulator")
        for i in range(4):
            T.evaluate(tirx.tvm_fill_fragment(self._sums.data, *self.SHAPE, i, splat(0.0, 1)))

    def add(self, inputs: Buffer, weights: Buffer) -> None:
        a, b = (allocate((2 * FRAGMENT**2,), "float16", f"wmma.matrix_{side}") for side in "ab")
        for start in range(0, TILE_SIZE, FRAGMENT):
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
            T.evaluate(tirx.tvm_store_matrix_sync(self._sums.data, *self.SHAPE, i, address, TILE_SIZE, "row_major"))


class _Registers:
    """A tile's sums without tensor cores. A thread's are spread out, so that neighbours read neighbouring rows."""

    def __init__(self, thread: Thread) -> None:
        token_stride = TILE_SIZE // THREAD_TOKENS
        output_stride = TILE_SIZE // THREAD_OUTPUTS
        self._tokens = [thread.number // output_stride + token_stride * i for i in range(THREAD_TOKENS)]
        self._outputs = [thread.number % output_stride + output_stride * i for i in range(THREAD_OUTPUTS)]
        self._sums = [[Variable(splat(0.0, 1)) for _ in self._outputs] for _ in self._tokens]

    def add(self, inputs: Buffer, weights: Buffer) -> None:
        with loop(TILE_SIZE) as k:
            column = [let(cast("float32", load(weights, output, k))) for output in self._outputs]
            for token, sums in zip(self._tokens, self._sums, strict=True):
                x = let(cast("float32", load(inputs, token, k)))
                for weight, total in zip(column, sums, strict=True):
                    total.set(x * weight + total.get())

    def write(self, products: Buffer) -> None:
        for token, sums in zip(self._tokens, self._sums, strict=True):
            for output, total in zip(self._outputs, sums, strict=True):
                store(products, token, output, value=total.get())
