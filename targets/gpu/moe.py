"""The MoE kernels on a GPU. A slot is one pair of a token and one of its top-k experts.

Slots are sorted by expert, so that a tile of consecutive slots reads one expert's weights; `scratch` has the shapes.
A small step runs the GEMV of `gemv.py` once for each slot, and a larger one the GEMM of `gemm.py` once for each tile.
The grids depend only on the number of tokens, so a step can be replayed as a graph.
"""

from collections.abc import Mapping

from tvm import tirx

from precast.runtime.plan.manifest import TensorType
from precast.targets import ops
from precast.targets.codegen.routing import (
    LOWEST_KEY,
    denominator,
    group_key,
    is_routed,
    routing_weight,
    selection_score,
    sort_key,
)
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
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, launch
from precast.targets.gpu.gemm import THREADS, TILE_SIZE, GemmTile, ScaledActivations
from precast.targets.gpu.gemv import GEMV_MAX_TOKENS, GemvBlock
from precast.targets.gpu.rowwise import LOWEST, block_reduce, epilogue_value, write_epilogue
from precast.targets.gpu.rowwise import THREADS as ROW_THREADS
from precast.targets.layout.arrays import PANEL, count_panels
from precast.targets.layout.tiling import ceil_div

TOKEN, EXPERT = range(2)  # the fields of a slot
FIRST, END = range(2)  # the fields of a tile: its first slot, and one past its last


def route(op: ops.Route, args: Arguments, vendor: Vendor) -> None:
    """Write the router's kernel, with a block for each token and a thread for each expert."""
    scores = args[op.scores]
    weights = args[op.outputs[0]]
    num_experts = op.scores.width
    with launch(vendor, [args.tokens], ROW_THREADS if num_experts > WARP_SIZE else WARP_SIZE) as thread:
        token = thread.block[0]
        keys = _sort_keys(op, args, thread, token)
        highest = Variable(splat(LOWEST, 1))
        total = Variable(splat(0.0, 1))
        with thread.strided(num_experts) as expert:
            highest.set(tirx.max(highest.get(), load(scores, token, expert)))
        max_score = block_reduce(thread, tirx.max, highest.get())
        with thread.strided(num_experts) as expert:
            score = load(scores, token, expert)
            unnormalized = let(score if op.sigmoid else tirx.exp(score - max_score))
            weight = let(routing_weight(_rank(keys, expert) < op.top_k, unnormalized))
            store(weights, token, expert, value=weight)
            total.set(total.get() + (weight if op.normalized else unnormalized))
        divisor = let(denominator(op, block_reduce(thread, tirx.Add, total.get())))
        with thread.strided(num_experts) as expert:
            weight = routing_weight(is_routed(weights, token, expert), load(weights, token, expert) / divisor)
            store(weights, token, expert, value=weight)


def _sort_keys(op: ops.Route, args: Arguments, thread: Thread, token: Expr) -> Buffer:
    """Return each expert's sort key in shared memory. It is `LOWEST_KEY` outside the groups that the token keeps."""
    keys = allocate((op.scores.width,), "int64", "shared")
    with thread.strided(op.scores.width) as expert:
        store(keys, expert, value=sort_key(selection_score(op, args, token, expert), expert))
    if op.sigmoid and (groups := op.sigmoid.groups) > 1:
        size = op.scores.width // groups
        group_keys = allocate((groups,), "int64", "shared")
        with thread.strided(groups) as group:
            store(group_keys, group, value=group_key(op, args, token, group, size))
        thread.vendor.barrier()
        with thread.strided(op.scores.width) as expert:
            rank = _rank(group_keys, expert // size)
            with when(rank >= op.sigmoid.top_groups):
                store(keys, expert, value=index(LOWEST_KEY))
    thread.vendor.barrier()
    return keys


def _rank(keys: Buffer, number: Expr) -> Expr:
    """Return how many of the keys are larger than key `number`."""
    own = let(load(keys, number))
    rank = Variable(splat(0, 1, "int32"))
    with loop(keys.shape[0]) as other:
        rank.set(rank.get() + cast("int32", load(keys, other) > own))
    return let(rank.get())


def scratch(op: ops.MoE, max_tokens: int) -> list[TensorType]:
    """Return the types of the MoE kernel's working memory, in the order that `_Launches` unpacks them."""
    slots = max_tokens * op.top_k
    num_experts = op.routing.width
    return [
        TensorType((slots, 2), "int32"),  # slots: [slot, TOKEN or EXPERT]
        TensorType((max_tokens, num_experts), "int32"),  # slot_of: [token, expert]
        TensorType((num_experts + slots // TILE_SIZE, 2), "int32"),  # tiles: [tile, FIRST or END]
        TensorType((slots, op.down.inputs), "float32"),  # hidden: [slot, intermediate_size]
        TensorType((slots, op.outputs[0].width), "float32"),  # results: [slot, hidden_size]
        *ScaledActivations.types(slots, max(op.input.width, op.down.inputs)),
    ]


def moe(op: ops.MoE, args: Arguments, vendor: Vendor) -> None:
    """Write the MoE kernel: sort the slots, run the two matmuls, and sum each token's weighted results."""
    launches = _Launches(op, args, vendor)
    launches.sort()
    with when(args.tokens <= GEMV_MAX_TOKENS):
        launches.gemv()
    with when(args.tokens > GEMV_MAX_TOKENS):
        launches.gemm()
    launches.combine()


class _Launches:
    """The launches of one MoE kernel, and the scratch that they share."""

    def __init__(self, op: ops.MoE, args: Arguments, vendor: Vendor) -> None:
        self.op = op
        self.args = args
        self.vendor = vendor
        self.routing = args[op.routing]
        self.slots, self.slot_of, self.tiles, self.hidden, self.results, *scaled = args.scratch
        self.scaled = ScaledActivations(*scaled)
        self.slot_count = args.tokens * op.top_k
        self.tile_count = tirx.min(self.slot_count, op.routing.width + self.slot_count // TILE_SIZE)  # an upper bound

    def sort(self) -> None:
        """Fill `slots`, `slot_of` and `tiles` in one block, with a thread for each expert. Spare tiles are empty."""
        tokens = self.args.tokens
        num_experts = self.op.routing.width
        with launch(self.vendor, [1], ROW_THREADS) as thread:
            counts = allocate((num_experts,), "int32", "shared")
            with thread.strided(self.tile_count) as tile:
                _store_pair(self.tiles, tile, 0, 0)
            with thread.strided(num_experts) as expert:
                count = Variable(splat(0, 1, "int32"))
                with loop(tokens) as token:
                    count.set(count.get() + cast("int32", is_routed(self.routing, token, expert)))
                store(counts, expert, value=count.get())
            self.vendor.barrier()
            with thread.strided(num_experts) as expert:
                slot = Variable(index(0))
                tile = Variable(index(0))
                with loop(expert) as earlier:
                    slot.set(slot.get() + index(load(counts, earlier)))
                    tile.set(tile.get() + ceil_div(index(load(counts, earlier)), TILE_SIZE))
                end = let(slot.get() + index(load(counts, expert)))
                with loop(ceil_div(index(load(counts, expert)), TILE_SIZE)) as i:
                    _store_pair(self.tiles, tile.get() + i, slot.get() + i * TILE_SIZE, end)
                with loop(tokens) as token, when(is_routed(self.routing, token, expert)):
                    _store_pair(self.slots, slot.get(), token, expert)
                    store(self.slot_of, token, expert, value=cast("int32", slot.get()))
                    slot.set(slot.get() + 1)

    def gemv(self) -> None:
        """Write the gate and up matmul, and then the down matmul, with a block for each slot and panel."""
        op = self.op
        for is_down, width in ((False, op.down.inputs), (True, op.outputs[0].width)):
            with launch(self.vendor, [count_panels(width), self.slot_count], self.vendor.max_threads) as thread:
                panel, slot = thread.block
                rows, row = (self.hidden, slot) if is_down else (self.args[op.input], self._field(slot, TOKEN))
                used = [op.down] if is_down else ops.matrices(op.hidden)
                block = GemvBlock(self.args, thread, rows, used[0].inputs, None, 1, row, row + 1)
                first_panel = self._field(slot, EXPERT) * count_panels(width)
                for products, _, column in block.multiply(used, first_panel + panel):
                    self._finish(products, slot, panel * PANEL + column, is_down=is_down)

    def gemm(self) -> None:
        """Write the gate and up matmul, and then the down matmul, with a block for each tile of slots and outputs."""
        op = self.op
        args = self.args
        for is_down, width in ((False, op.down.inputs), (True, op.outputs[0].width)):
            used = [op.down] if is_down else ops.matrices(op.hidden)
            with launch(self.vendor, [self.slot_count], ROW_THREADS) as thread:
                slot = thread.block[0]
                rows, row = (self.hidden, slot) if is_down else (args[op.input], self._field(slot, TOKEN))
                self.scaled.write(args, thread, rows, row, used[0].inputs, None)
            with launch(self.vendor, [self.tile_count, ceil_div(width, TILE_SIZE)], THREADS) as thread:
                first, end = (let(index(load(self.tiles, thread.block[0], part))) for part in (FIRST, END))
                tile = GemmTile(args, thread, self.scaled, first, end)
                start = thread.block[1] * TILE_SIZE
                with when(first < end):
                    panel = let(self._field(first, EXPERT) * count_panels(width) + start // PANEL)
                    for products, slot, column in tile.multiply(used, panel):
                        self._finish(products, slot, start + column, is_down=is_down)

    def combine(self) -> None:
        """Sum each token's results, weighted by the router, and apply the epilogue."""
        op = self.op
        (output,) = self.op.outputs
        with launch(self.vendor, [self.args.tokens, ceil_div(output.width, ROW_THREADS)], ROW_THREADS) as thread:
            token = thread.block[0]
            column = let(thread.block[1] * ROW_THREADS + thread.number)
            with when(column < output.width):
                total = Variable(splat(0.0, 1))
                with loop(op.routing.width) as expert, when(is_routed(self.routing, token, expert)):
                    result = load(self.results, load(self.slot_of, token, expert), column)
                    total.set(total.get() + result * load(self.routing, token, expert))
                write_epilogue(output, op.epilogue, {op.down: total.get()}, self.args, token, column)

    def _finish(self, products: Mapping[ops.MatrixOperand, Expr], slot: Expr, column: Expr, *, is_down: bool) -> None:
        """Store a slot's result or hidden activation at `column`, which is counted within the expert."""
        op = self.op
        with when(column < (op.outputs[0].width if is_down else op.down.inputs)):
            if is_down:
                store(self.results, slot, column, value=products[op.down])
            else:
                feature = self._field(slot, EXPERT) * op.down.inputs + column
                value = epilogue_value(op.hidden, products, self.args, self._field(slot, TOKEN), feature)
                store(self.hidden, slot, column, value=value)

    def _field(self, slot: Expr, part: int) -> Expr:
        return let(index(load(self.slots, slot, part)))


def _store_pair(table: Buffer, row: Expr, *pair: Expr) -> None:
    for part, value in enumerate(pair):
        store(table, row, part, value=cast("int32", index(value)))
