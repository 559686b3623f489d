"""The matmul for a few tokens, which is bound by memory. It is all float32, and one launch with its norm.

A block takes one panel: a lane is an output, and the teams share out the groups of inputs. The input is staged in
shared memory, where a whole team reads each value at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from precast.quantize.formats import GROUP, Packing, count_groups
from precast.targets import ops
from precast.targets.codegen.epilogue import branches, matrices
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
from precast.targets.gpu.device import TEAM, Thread, Vendor, launch, load_four
from precast.targets.gpu.rowwise import across_block, inverse_rms, write_formula
from precast.targets.layout.loads import Panel
from precast.targets.layout.panels import PANEL, count_panels, packing_of, round_up

FEW_TOKENS = 8  # up to here, rereading weights from the GPU's cache should cost less than a mostly empty tile
STAGED_FLOATS = 8192
GROUPS_IN_FLIGHT = {Packing.PLAIN: 1, Packing.BYTES: 2, Packing.NIBBLES: 4}  # at least 64 bytes a thread


def multiply_few(op: ops.Linear, args: Arguments, vendor: Vendor, tokens: int) -> None:
    """Each block computes `tokens` rows."""
    blocks = [sum(count_panels(output.width) for output in op.outputs), tirx.ceildiv(args.tokens, tokens)]
    with launch(vendor, blocks, vendor.max_threads) as thread:
        first = let(thread.block[1] * tokens)
        block = Block(args, thread, args[op.input], op.input.width, op.norm, tokens, first, args.tokens)
        for output, formula, panel in branches(op, thread.block[0], PANEL):
            for products, token, column in block.multiply(matrices(formula), panel):
                write_formula(output, formula, products, args, token, panel * PANEL + column)


@dataclass
class Block:
    """Multiplies `tokens` of the `rows` from `first_token`, as far as they come before `end`."""

    args: Arguments
    thread: Thread
    rows: Buffer
    width: int
    norm: ops.Norm | None
    tokens: int
    first_token: Expr
    end: Expr

    def __post_init__(self) -> None:
        self.teams = self.thread.count // TEAM
        self.groups = count_groups(self.width)
        self.chunk_groups = min(round_up(self.groups, self.teams), STAGED_FLOATS // GROUP // self.tokens)
        self.staged = allocate((self.tokens, self.chunk_groups * GROUP), "float32", "shared")
        self.partial = allocate((self.tokens, self.teams, PANEL), "float32", "shared")

    def multiply(
        self, used: Sequence[ops.MatrixOperand], number: Expr
    ) -> Iterator[tuple[dict[ops.MatrixOperand, Expr], Expr, Expr]]:
        """By one panel of each matrix. The loop's body is given the products, their row and their column in it."""
        thread, rows, norm = self.thread, range(self.tokens), self.norm
        sums = {matrix: [Variable(splat(0.0, 1)) for _ in rows] for matrix in used}
        squares = [Variable(splat(0.0, 1)) for _ in rows]
        with loop(-(-self.groups // self.chunk_groups)) as chunk:
            self._stage(chunk * self.chunk_groups * GROUP, squares)
            for matrix, own in sums.items():
                self._accumulate(
                    Panel(matrix, self.args.packed(matrix), number, lanes=1), chunk * self.chunk_groups, own
                )
            thread.vendor.barrier()
        factor = Variable(splat(1.0, 1))  # team i finishes token i
        for row in rows if norm else ():
            assert norm
            total = across_block(thread, tirx.Add, squares[row].get())
            with when(thread.team == row):
                factor.set(inverse_rms(total, norm))
        products = {matrix: let(self._across_teams(own) * factor.get()) for matrix, own in sums.items()}
        token = self.first_token + thread.team
        with when(tirx.all(thread.team < self.tokens, token < self.end)):
            yield products, token, thread.lane

    def _stage(self, start: Expr, squares: list[Variable]) -> None:
        """Rows and inputs past the end are zeros."""
        with self.thread.share_of(self.chunk_groups * GROUP) as i:
            for row, square in enumerate(squares):
                value = Variable(splat(0.0, 1))
                with when(tirx.all(start + i < self.width, self.first_token + row < self.end)):
                    x = let(load(self.rows, self.first_token + row, start + i))
                    square.set(square.get() + x * x)
                    value.set(x * load(self.args[self.norm.scale], start + i) if self.norm else x)
                store(self.staged, row, i, value=value.get())
        self.thread.vendor.barrier()

    def _accumulate(self, panel: Panel, first_group: Expr, sums: list[Variable]) -> None:
        thread, turns = self.thread, self.chunk_groups // self.teams
        # More tokens than one need the registers.
        wanted = GROUPS_IN_FLIGHT[packing_of(panel.matrix.format)] if self.tokens == 1 else 1
        together = max(count for count in range(1, wanted + 1) if turns % count == 0)
        left = tirx.min(index(turns // together), tirx.ceildiv(self.groups - first_group, self.teams * together))
        with loop(left) as turn:
            places = [let((turn * together + i) * self.teams + thread.team) for i in range(together)]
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

    def _across_teams(self, sums: list[Variable]) -> Expr:
        thread = self.thread
        for row, own in enumerate(sums):
            store(self.partial, row, thread.team, thread.lane, value=own.get())
        thread.vendor.barrier()
        total = Variable(splat(0.0, 1))
        with when(thread.team < self.tokens), loop(self.teams) as team:
            total.set(total.get() + load(self.partial, thread.team, team, thread.lane))
        thread.vendor.barrier()
        return total.get()
