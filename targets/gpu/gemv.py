"""The GEMV on a GPU, for steps of a few tokens.

    weights   one panel for each block; a lane is an output, so a warp's loads are coalesced
    staged    [token, input] in shared memory, where a whole warp reads each value at once
    partial   [token, warp, output] in shared memory, since the warps share out the groups of inputs

It is bound by memory, so it stays in float32, and is one launch in_flight with its norm.
"""

from collections.abc import Iterator, Sequence

from tvm import tirx

from precast.quantize.formats import GROUP, Packing, count_groups
from precast.targets import ops
from precast.targets.codegen.epilogue import output_tiles
from precast.targets.codegen.loads import Panel
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    index,
    let,
    load,
    loop,
    splat,
    store,
    when,
)
from precast.targets.gpu.dequantize import load_group
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, launch, load_four
from precast.targets.gpu.rowwise import block_reduce, inverse_rms, write_epilogue
from precast.targets.layout.arrays import PANEL, count_panels
from precast.targets.layout.panels import packing_of
from precast.targets.layout.tiling import ceil_div, largest_divisor, round_up

GEMV_MAX_TOKENS = 8  # up to here, rereading weights from the GPU's cache should cost less than a mostly empty tile
STAGED_FLOATS = 8192  # the input's part of shared memory
GROUPS_IN_FLIGHT = {Packing.PLAIN: 1, Packing.BYTES: 2, Packing.NIBBLES: 4}  # at least 64 bytes a thread


def gemv(op: ops.Linear, args: Arguments, vendor: Vendor, tokens: int) -> None:
    """Write the launch. A block computes one panel of outputs for `tokens` rows."""
    blocks = [sum(count_panels(output.width) for output in op.outputs), ceil_div(args.tokens, tokens)]
    with launch(vendor, blocks, vendor.max_threads) as thread:
        first = let(thread.block[1] * tokens)
        block = GemvBlock(args, thread, args[op.input], op.input.width, op.norm, tokens, first, args.tokens)
        for output, epilogue, panel in output_tiles(op, thread.block[0], PANEL):
            for products, token, column in block.multiply(ops.matrices(epilogue), panel):
                write_epilogue(output, epilogue, products, args, token, panel * PANEL + column)


class GemvBlock:
    """One block's part of a GEMV: the `tokens` rows from `first_token` on, as far as they come before `end`."""

    def __init__(
        self,
        args: Arguments,
        thread: Thread,
        rows: Buffer,
        width: int,
        norm: ops.Norm | None,
        tokens: int,
        first_token: Expr,
        end: Expr,
    ) -> None:
        self.args = args
        self.thread = thread
        self.rows = rows
        self.width = width
        self.norm = norm
        self.tokens = tokens
        self.first_token = first_token
        self.end = end
        self.warps = self.thread.count // WARP_SIZE
        self.groups = count_groups(self.width)
        self.chunk_groups = min(round_up(self.groups, self.warps), STAGED_FLOATS // GROUP // self.tokens)
        self.staged = allocate((self.tokens, self.chunk_groups * GROUP), "float32", "shared")  # [token, input]
        self.partial = allocate((self.tokens, self.warps, PANEL), "float32", "shared")  # [token, warp, output]

    def multiply(
        self, used: Sequence[ops.MatrixOperand], number: Expr
    ) -> Iterator[tuple[dict[ops.MatrixOperand, Expr], Expr, Expr]]:
        """Multiply by panel `number` of each matrix, and yield the products, their row and their column in it."""
        thread = self.thread
        rows = range(self.tokens)
        norm = self.norm
        sums = {matrix: [Variable(splat(0.0, 1)) for _ in rows] for matrix in used}
        squares = [Variable(splat(0.0, 1)) for _ in rows]
        with loop(ceil_div(self.groups, self.chunk_groups)) as chunk:
            self._stage(chunk * self.chunk_groups * GROUP, squares)
            for matrix, own in sums.items():
                panel = Panel(matrix, self.args.packed(matrix), number, lanes=1)
                self._accumulate(panel, chunk * self.chunk_groups, own)
            thread.vendor.barrier()
        factor = Variable(splat(1.0, 1))  # warp i finishes token i
        if norm:
            for row in rows:
                total = block_reduce(thread, tirx.Add, squares[row].get())
                with when(thread.warp == row):
                    factor.set(inverse_rms(total, norm))
        products = {matrix: let(self._sum_warps(own) * factor.get()) for matrix, own in sums.items()}
        token = self.first_token + thread.warp
        with when(tirx.all(thread.warp < self.tokens, token < self.end)):
            yield products, token, thread.lane

    def _stage(self, start: Expr, squares: list[Variable]) -> None:
        """Copy a chunk of the input to shared memory, with zeros past its end, and add to its sums of squares."""
        with self.thread.strided(self.chunk_groups * GROUP) as i:
            for row, square in enumerate(squares):
                value = Variable(splat(0.0, 1))
                with when(tirx.all(start + i < self.width, self.first_token + row < self.end)):
                    x = let(load(self.rows, self.first_token + row, start + i))
                    square.set(square.get() + x * x)
                    value.set(x * load(self.args[self.norm.scale], start + i) if self.norm else x)
                store(self.staged, row, i, value=value.get())
        self.thread.vendor.barrier()

    def _accumulate(self, panel: Panel, first_group: Expr, sums: list[Variable]) -> None:
        """Add this warp's groups of the staged chunk to each token's sum."""
        thread = self.thread
        turns = self.chunk_groups // self.warps
        # More tokens than one need the registers.
        most_in_flight = GROUPS_IN_FLIGHT.get(packing_of(panel.matrix.format), 1) if self.tokens == 1 else 1
        in_flight = largest_divisor(turns, at_most=most_in_flight)
        left = tirx.min(index(turns // in_flight), ceil_div(self.groups - first_group, self.warps * in_flight))
        with loop(left) as turn:
            places = [let((turn * in_flight + i) * self.warps + thread.warp) for i in range(in_flight)]
            # Past the last group, read it again: it meets only zeros, and the loop stays free of branches.
            loaded = [
                load_group(panel, tirx.min(first_group + place, index(self.groups - 1)), thread.lane)
                for place in places
            ]
            for place, weights in zip(places, loaded, strict=True):
                dots = [splat(0.0, 1)] * self.tokens
                for quad in range(0, GROUP, 4):
                    codes = [let(weights.code(quad + i)) for i in range(4)]
                    for row in range(self.tokens):
                        for code, x in zip(codes, load_four(self.staged, row, place * GROUP + quad), strict=True):
                            dots[row] = code * x + dots[row]
                        dots[row] = let(dots[row])
                for dot, total in zip(dots, sums, strict=True):
                    total.set(dot * weights.scale + total.get())

    def _sum_warps(self, sums: list[Variable]) -> Expr:
        """Add up the warps' sums. Warp i gets the total for token i."""
        thread = self.thread
        for row, own in enumerate(sums):
            store(self.partial, row, thread.warp, thread.lane, value=own.get())
        thread.vendor.barrier()
        total = Variable(splat(0.0, 1))
        with when(thread.warp < self.tokens), loop(self.warps) as warp:
            total.set(total.get() + load(self.partial, thread.warp, warp, thread.lane))
        thread.vendor.barrier()
        return total.get()
