"""A mixture of experts. A slot is one token's turn at one expert, and slots are sorted by expert.

A few tokens go through the matmul of `gemv.py` a slot at a time. More are cut into tiles of one expert's slots
for `gemm.py`. The grids depend only on the number of tokens, so a step can be replayed.
"""

from collections.abc import Mapping

from tvm import tirx

from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.epilogue import matrices
from precast.targets.codegen.routing import is_among_best, is_marked, marked
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
    allocate,
    cast,
    index,
    let,
    load,
    loop,
    splat,
    store,
    when,
)
from precast.targets.gpu.device import TEAM, Vendor, launch
from precast.targets.gpu.gemm import THREADS, TILE, Scaled, Tile
from precast.targets.gpu.gemv import FEW_TOKENS, Block
from precast.targets.gpu.rowwise import THREADS as ROW_THREADS
from precast.targets.gpu.rowwise import across_block, formula_value, write_formula
from precast.targets.layout.panels import PANEL, count_panels

TOKEN, EXPERT = range(2)  # of a slot
FIRST, END = range(2)  # of a tile's slots


def route(op: ops.Route, args: Arguments, vendor: Vendor) -> None:
    """A thread to an expert."""
    scores, weights, experts = args[op.scores], args[op.outputs[0]], op.scores.width
    with launch(vendor, [args.tokens], ROW_THREADS if experts > TEAM else TEAM) as thread:
        token, highest, total = thread.block[0], Variable(splat(-3e38, 1)), Variable(splat(0.0, 1))
        with thread.share_of(experts) as expert:
            highest.set(tirx.max(highest.get(), load(scores, token, expert)))
        peak = across_block(thread, tirx.max, highest.get())
        with thread.share_of(experts) as expert:
            share = let(tirx.exp(load(scores, token, expert) - peak))
            weight = let(marked(is_among_best(op, scores, token, expert), share))
            store(weights, token, expert, value=weight)
            total.set(total.get() + (weight if op.normalized else share))
        whole = across_block(thread, tirx.Add, total.get())
        with thread.share_of(experts) as expert:
            weight = marked(is_marked(weights, token, expert), load(weights, token, expert) / whole)
            store(weights, token, expert, value=weight)


def scratch(op: ops.Experts, max_tokens: int) -> list[TensorType]:
    """In the order that `_Mixture` unpacks."""
    slots, experts = max_tokens * op.chosen, op.routing.width
    return [
        TensorType((slots, 2), "int32"),
        TensorType((max_tokens, experts), "int32"),
        TensorType((experts + slots // TILE, 2), "int32"),
        TensorType((slots, op.down.inputs), "float32"),
        TensorType((slots, op.outputs[0].width), "float32"),
        *Scaled.types(slots, max(op.input.width, op.down.inputs)),
    ]


def mix(op: ops.Experts, args: Arguments, vendor: Vendor) -> None:
    """Write the launches."""
    mixture = _Mixture(op, args, vendor)
    mixture.sort()
    with when(args.tokens <= FEW_TOKENS):
        mixture.multiply_few()
    with when(args.tokens > FEW_TOKENS):
        mixture.multiply_many()
    mixture.add_up()


class _Mixture:
    def __init__(self, op: ops.Experts, args: Arguments, vendor: Vendor) -> None:
        self.op, self.args, self.vendor, self.routing = op, args, vendor, args[op.routing]
        self.slots, self.slot_of, self.tiles, self.hidden, self.results, *scaled = args.scratch
        self.scaled = Scaled(*scaled)
        self.slot_count = args.tokens * op.chosen
        self.tile_count = tirx.min(self.slot_count, op.routing.width + self.slot_count // TILE)  # at most

    def sort(self) -> None:
        """One block, with a thread to an expert. The tiles that are left over are empty."""
        tokens, experts = self.args.tokens, self.op.routing.width
        with launch(self.vendor, [1], ROW_THREADS) as thread:
            counts = allocate((experts,), "int32", "shared")
            with thread.share_of(self.tile_count) as tile:
                _store_pair(self.tiles, tile, 0, 0)
            with thread.share_of(experts) as expert:
                count = Variable(splat(0, 1, "int32"))
                with loop(tokens) as token:
                    count.set(count.get() + cast("int32", is_marked(self.routing, token, expert)))
                store(counts, expert, value=count.get())
            self.vendor.barrier()
            with thread.share_of(experts) as expert:
                slot, tile = Variable(index(0)), Variable(index(0))
                with loop(expert) as earlier:
                    slot.set(slot.get() + index(load(counts, earlier)))
                    tile.set(tile.get() + tirx.ceildiv(index(load(counts, earlier)), TILE))
                end = let(slot.get() + index(load(counts, expert)))
                with loop(tirx.ceildiv(index(load(counts, expert)), TILE)) as i:
                    _store_pair(self.tiles, tile.get() + i, slot.get() + i * TILE, end)
                with loop(tokens) as token, when(is_marked(self.routing, token, expert)):
                    _store_pair(self.slots, slot.get(), token, expert)
                    store(self.slot_of, token, expert, value=cast("int32", slot.get()))
                    slot.set(slot.get() + 1)

    def multiply_few(self) -> None:
        op = self.op
        for last, width in ((False, op.down.inputs), (True, op.outputs[0].width)):
            with launch(self.vendor, [count_panels(width), self.slot_count], self.vendor.max_threads) as thread:
                panel, slot = thread.block
                rows, row = (self.hidden, slot) if last else (self.args[op.input], self._of(slot, TOKEN))
                used = [op.down] if last else matrices(op.hidden)
                block = Block(self.args, thread, rows, used[0].inputs, None, 1, row, row + 1)
                for products, _, column in block.multiply(used, self._of(slot, EXPERT) * count_panels(width) + panel):
                    self._finish(products, slot, panel * PANEL + column, last=last)

    def multiply_many(self) -> None:
        op, args = self.op, self.args
        for last, width in ((False, op.down.inputs), (True, op.outputs[0].width)):
            used = [op.down] if last else matrices(op.hidden)
            with launch(self.vendor, [self.slot_count], ROW_THREADS) as thread:
                slot = thread.block[0]
                rows, row = (self.hidden, slot) if last else (args[op.input], self._of(slot, TOKEN))
                self.scaled.write(args, thread, rows, row, used[0].inputs, None)
            with launch(self.vendor, [self.tile_count, -(-width // TILE)], THREADS) as thread:
                first, end = (let(index(load(self.tiles, thread.block[0], part))) for part in (FIRST, END))
                tile, start = Tile(args, thread, self.scaled, first, end), thread.block[1] * TILE
                with when(first < end):
                    panel = let(self._of(first, EXPERT) * count_panels(width) + start // PANEL)
                    for products, slot, column in tile.multiply(used, panel):
                        self._finish(products, slot, start + column, last=last)

    def add_up(self) -> None:
        op, (output,) = self.op, self.op.outputs
        with launch(self.vendor, [self.args.tokens, -(-output.width // ROW_THREADS)], ROW_THREADS) as thread:
            token, column = thread.block[0], let(thread.block[1] * ROW_THREADS + thread.number)
            with when(column < output.width):
                total = Variable(splat(0.0, 1))
                with loop(op.routing.width) as expert, when(is_marked(self.routing, token, expert)):
                    result = load(self.results, load(self.slot_of, token, expert), column)
                    total.set(total.get() + result * load(self.routing, token, expert))
                write_formula(output, op.formula, {op.down: total.get()}, self.args, token, column)

    def _finish(self, products: Mapping[ops.MatrixOperand, Expr], slot: Expr, column: Expr, *, last: bool) -> None:
        """`column` counts within the expert."""
        op = self.op
        with when(column < (op.outputs[0].width if last else op.down.inputs)):
            if last:
                store(self.results, slot, column, value=products[op.down])
            else:
                feature = self._of(slot, EXPERT) * op.down.inputs + column
                value = formula_value(op.hidden, products, self.args, self._of(slot, TOKEN), feature)
                store(self.hidden, slot, column, value=value)

    def _of(self, slot: Expr, part: int) -> Expr:
        return let(index(load(self.slots, slot, part)))


def _store_pair(table: Buffer, row: Expr, *pair: Expr) -> None:
    for part, value in enumerate(pair):
        store(table, row, part, value=cast("int32", index(value)))
