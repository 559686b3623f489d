"""The MoE kernels on a GPU. A slot is one pair of a token and one of its top-k experts.

Slots are sorted by expert, so that a tile of consecutive slots reads one expert's weights; `scratch` has the shapes.
Both matmuls are those of `matmul.py`, with the smallest tile that holds twice an expert's average share of the slots.
The grids depend only on the number of tokens, so a step can be replayed as a graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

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
    opaque,
    splat,
    store,
    when,
)
from precast.targets.gpu import matmul
from precast.targets.gpu.device import WARP_SIZE, Thread, Vendor, launch, unrolled
from precast.targets.gpu.matmul import Matmul, Output
from precast.targets.gpu.matmul_tiles import tile_tokens
from precast.targets.gpu.rowwise import LOWEST, block_reduce, epilogue_value, sum_before, write_epilogue
from precast.targets.gpu.rowwise import THREADS as ROW_THREADS
from precast.targets.gpu.tiles import Tiles
from precast.targets.layout.tiling import ceil_div

TOKEN, EXPERT = range(2)  # the fields of a slot
FIRST, END = range(2)  # the fields of a tile: its first slot, and one past its expert's last
COUNTED_AT_ONCE = 8  # tokens whose weights a thread loads together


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


def scratch(op: ops.MoE, vendor: Vendor, tiles: Tiles, max_tokens: int) -> list[TensorType]:
    """Return the types of the MoE kernel's working memory, in the order that `moe` unpacks them."""
    slots = max_tokens * op.top_k
    num_experts = op.routing.width
    return [
        TensorType((slots, 2), "int32"),  # slots: [slot, TOKEN or EXPERT]
        TensorType((max_tokens, num_experts), "int32"),  # slot_of: [token, expert]
        TensorType((num_experts + slots // tile_tokens(tiles)[0], 2), "int32"),  # tiles: [tile, FIRST or END]
        TensorType((slots, op.down.inputs), "float32"),  # hidden: [slot, intermediate_size]
        TensorType((slots, op.outputs[0].width), "float32"),  # results: [slot, hidden_size]
        *matmul.scratch([ops.matrices(op.hidden)], vendor, tiles, max_tokens),
        *matmul.scratch([[op.down]], vendor, tiles, slots),
    ]


def moe(op: ops.MoE, args: Arguments, vendor: Vendor, tiles: Tiles) -> None:
    """Write the MoE kernel: sort the slots, run the two matmuls, and sum each token's weighted results."""
    slots, slot_of, table, hidden, results, *rest = args.scratch
    buffers = iter(rest)
    count = args.tokens * op.top_k
    by_slot = _SlotTiles(slots, table, count, op.routing.width)
    size = let(ceil_div(2 * count, op.routing.width))
    *smaller, tokens = map(index, tile_tokens(tiles))
    for holding in reversed(smaller):
        tokens = tirx.Select(size <= holding, holding, tokens)
    _sort(op, args, vendor, by_slot, slot_of, opaque(tokens))

    def activation(products: Mapping[ops.MatrixOperand, Expr], slot: Expr, expert: Expr, column: Expr) -> Expr:
        return epilogue_value(op.hidden, products, args, by_slot.field(slot, TOKEN), expert * op.down.inputs + column)

    up = Matmul(args, vendor, tiles, [Output(hidden, op.down.inputs, ops.matrices(op.hidden), activation)], buffers)
    up.prepare(args[op.input], args.tokens)
    up.multiply(replace(by_slot, reads_tokens=True), size)
    result = Output(results, op.outputs[0].width, [op.down], lambda products, *_: products[op.down])
    down = Matmul(args, vendor, tiles, [result], buffers)
    down.prepare(hidden, count, expert=lambda slot: by_slot.field(slot, EXPERT) if op.down.experts > 1 else 0)
    down.multiply(by_slot, size)
    _combine(op, args, vendor, slot_of, results)


@dataclass(frozen=True)
class _SlotTiles:
    """The `RowTiles` of the sorted slots."""

    slots: Buffer
    tiles: Buffer
    slot_count: Expr
    num_experts: int
    reads_tokens: bool = False  # whether the activations have a row for each token, rather than for each slot

    def count(self, tokens: Expr) -> Expr:
        return tirx.min(self.slot_count, self.num_experts + self.slot_count // tokens)

    def locate(self, number: Expr, tokens: int) -> tuple[Expr, Expr, Expr]:
        first, end = (let(index(load(self.tiles, number, part))) for part in (FIRST, END))
        return first, end, self.field(first, EXPERT)

    def source(self, row: Expr, group: Expr) -> Expr:
        return self.field(row, TOKEN) if self.reads_tokens else row

    def field(self, slot: Expr, part: int) -> Expr:
        return let(index(load(self.slots, slot, part)))


def _sort(op: ops.MoE, args: Arguments, vendor: Vendor, tables: _SlotTiles, slot_of: Buffer, tile_size: Expr) -> None:
    """Fill the tables of slots and tiles, and `slot_of`, with a block for each expert. Spare tiles are empty."""
    routing = args[op.routing]
    with launch(vendor, [op.routing.width], ROW_THREADS) as thread:
        (expert,) = thread.block
        counts = _count_tokens(op, args, thread)
        earlier_slots = Variable(index(0))
        earlier_tiles = Variable(index(0))
        with thread.strided(expert) as earlier:
            earlier_slots.set(earlier_slots.get() + index(load(counts, earlier)))
            earlier_tiles.set(earlier_tiles.get() + ceil_div(index(load(counts, earlier)), tile_size))
        first_slot, first_tile = (
            index(block_reduce(thread, tirx.Add, cast("int32", x.get()))) for x in (earlier_slots, earlier_tiles)
        )
        count = let(index(load(counts, expert)))
        own_tiles = opaque(ceil_div(count, tile_size))
        with thread.strided(own_tiles) as i:
            _store_pair(tables.tiles, first_tile + i, first_slot + i * tile_size, first_slot + count)
        spare = opaque(tables.count(tile_size) - first_tile - own_tiles)
        with when(expert == op.routing.width - 1), thread.strided(spare) as i:
            _store_pair(tables.tiles, first_tile + own_tiles + i, 0, 0)

        routed = Variable(splat(0, 1, "int32"))
        with thread.consecutive(args.tokens) as token:
            routed.set(routed.get() + cast("int32", is_routed(routing, token, expert)))
        slot = Variable(first_slot + index(sum_before(thread, routed.get())))
        with thread.consecutive(args.tokens) as token, when(is_routed(routing, token, expert)):
            _store_pair(tables.slots, slot.get(), token, expert)
            store(slot_of, token, expert, value=cast("int32", slot.get()))
            slot.set(slot.get() + 1)


def _count_tokens(op: ops.MoE, args: Arguments, thread: Thread) -> Buffer:
    """Return, in shared memory, how many tokens each expert up to the block's own has."""
    num_experts = op.routing.width
    parts = max(thread.count // num_experts, 1)
    counts = allocate((parts * num_experts,), "int32", "shared")
    with thread.strided(parts * num_experts) as i, when(i % num_experts <= thread.block[0]):
        count = Variable(splat(0, 1, "int32"))
        with loop(ceil_div(args.tokens, parts * COUNTED_AT_ONCE)) as turn, unrolled(COUNTED_AT_ONCE) as j:
            token = let((turn * COUNTED_AT_ONCE + j) * parts + i // num_experts)
            routed = let(is_routed(args[op.routing], tirx.min(token, args.tokens - 1), i % num_experts))
            count.set(count.get() + cast("int32", tirx.all(token < args.tokens, routed)))
        store(counts, i, value=count.get())
    thread.vendor.barrier()
    with thread.strided(thread.block[0] + 1) as expert, loop(parts - 1) as part:
        store(counts, expert, value=load(counts, expert) + load(counts, (part + 1) * num_experts + expert))
    thread.vendor.barrier()
    return counts


def _combine(op: ops.MoE, args: Arguments, vendor: Vendor, slot_of: Buffer, results: Buffer) -> None:
    """Sum each token's results, weighted by the router, and apply the epilogue."""
    (output,) = op.outputs
    routing = args[op.routing]
    with launch(vendor, [args.tokens, ceil_div(output.width, ROW_THREADS)], ROW_THREADS) as thread:
        token = thread.block[0]
        column = let(thread.block[1] * ROW_THREADS + thread.number)
        with when(column < output.width):
            total = Variable(splat(0.0, 1))
            with loop(op.routing.width) as expert, when(is_routed(routing, token, expert)):
                result = load(results, load(slot_of, token, expert), column)
                total.set(total.get() + result * load(routing, token, expert))
            write_epilogue(output, op.epilogue, {op.down: total.get()}, args, token, column)


def _store_pair(table: Buffer, row: Expr, *pair: Expr) -> None:
    for part, value in enumerate(pair):
        store(table, row, part, value=cast("int32", index(value)))
