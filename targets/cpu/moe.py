"""The MoE kernels on a CPU. A slot is one pair of a token and one of its top-k experts.

    gate, up   [experts * intermediate_size, hidden_size]
    down       [experts * hidden_size, intermediate_size], with each expert's outputs padded to whole panels
    hidden     [slot, intermediate_size]
    results    [slot, hidden_size]

Slots are sorted by expert, so an expert's weights are read once for a block of its tokens, and not at all if it has
none. A matmul gives a row the same bits wherever it lies, and a token's results are added in the experts' order, so
they do not depend on the rest of the batch.
"""

from collections.abc import Iterator, Sequence

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.routing import (
    LOWEST_KEY,
    denominator,
    group_key,
    is_routed,
    kth_largest,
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
    index,
    let,
    load,
    loop,
    splat,
    store,
    when,
)
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.linear import PreparedInput
from precast.targets.cpu.rowwise import epilogue_value, write_epilogue
from precast.targets.cpu.split import BLOCK_TOKENS, MAX_STRIPS, STRIP, Part
from precast.targets.cpu.vector import exp, fma, parallel
from precast.targets.layout.arrays import PANEL, count_panels
from precast.targets.layout.tiling import ceil_div, round_up

TOKEN, EXPERT = range(2)  # the fields of a slot
FIRST, COUNT = range(2)  # the fields of a block: its first slot, and how many it has
GEMV_SLOTS = 2  # a block with more is part of a prefill, which arithmetic bounds rather than memory


def route(op: ops.Route, args: Arguments) -> None:
    """Write the router's kernel, with one task for each token."""
    scores = args[op.scores]
    weights = args[op.outputs[0]]
    num_experts = op.scores.width
    with parallel(args.tokens) as token:
        keys = _sort_keys(op, args, token)
        threshold = kth_largest(keys, op.top_k)
        max_score = Variable(load(scores, token, 0))
        total = Variable(splat(0.0, 1))
        if op.sigmoid is None:
            with loop(num_experts) as expert:
                max_score.set(tirx.max(max_score.get(), load(scores, token, expert)))
        with loop(num_experts) as expert:
            score = load(scores, token, expert)
            unnormalized = let(score if op.sigmoid else exp(score - max_score.get()))
            weight = let(routing_weight(load(keys, expert) >= threshold, unnormalized))
            store(weights, token, expert, value=weight)
            total.set(total.get() + (weight if op.normalized else unnormalized))
        divisor = let(denominator(op, total.get()))
        with loop(num_experts) as expert:
            weight = routing_weight(is_routed(weights, token, expert), load(weights, token, expert) / divisor)
            store(weights, token, expert, value=weight)


def _sort_keys(op: ops.Route, args: Arguments, token: Expr) -> Buffer:
    """Return each expert's sort key, which is `LOWEST_KEY` outside the groups that the token keeps."""
    keys = allocate((op.scores.width,), "int64")
    with loop(op.scores.width) as expert:
        store(keys, expert, value=sort_key(selection_score(op, args, token, expert), expert))
    if op.sigmoid and (groups := op.sigmoid.groups) > 1:
        size = op.scores.width // groups
        group_keys = allocate((groups,), "int64")
        with loop(groups) as group:
            store(group_keys, group, value=group_key(op, args, token, group, size))
        threshold = kth_largest(group_keys, op.sigmoid.top_groups)
        with loop(groups) as group, when(load(group_keys, group) < threshold), loop(size) as member:
            store(keys, group * size + member, value=index(LOWEST_KEY))
    return keys


def moe(op: ops.MoE, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
    """Write the MoE kernel: sort the slots, run the two matmuls, and sum each token's weighted results."""
    (output,) = op.outputs
    lanes = isa.lanes
    num_experts = op.routing.width
    intermediate_size = op.down.inputs
    with when(args.tokens > 0):
        slots = _Slots(op, args, isa, max_tokens)
        hidden = allocate((slots.capacity, intermediate_size), "float32", "global")
        results = allocate((slots.capacity, round_up(output.width, PANEL)), "float32", "global")
        for products, slot, column in slots.multiply(ops.matrices(op.hidden), args[op.input], by_token=True):
            token = slots.field(slot, TOKEN)
            feature = slots.field(slot, EXPERT) * intermediate_size + column
            value = epilogue_value(op.hidden, products, args, token, feature, lanes, num_experts * intermediate_size)
            store(hidden, slot, column, value=value)
        for products, slot, column in slots.multiply([op.down], hidden, by_token=False):
            store(results, slot, column, value=products[op.down])
        with parallel(args.tokens) as token:
            own = [let(load(slots.by_token, token, k)) for k in range(op.top_k)]
            weights = [let(splat(load(args[op.routing], token, slots.field(slot, EXPERT)), lanes)) for slot in own]
            with loop(ceil_div(output.width, lanes)) as v:
                total = splat(0.0, lanes)
                for slot, weight in zip(own, weights, strict=True):
                    total = fma(load(results, slot, v * lanes, lanes=lanes), weight, total)
                write_epilogue(output, op.epilogue, {op.down: let(total)}, args, token, v * lanes, lanes)


class _Slots:
    """The step's slots, sorted by expert and cut into blocks that each have one expert."""

    def __init__(self, op: ops.MoE, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
        self._op = op
        self._args = args
        self._isa = isa
        self.capacity = max_tokens * op.top_k
        self._slots = allocate((self.capacity, 2), "int64", "global")  # [slot, TOKEN or EXPERT]
        max_blocks = op.routing.width + self.capacity // BLOCK_TOKENS
        self._blocks = allocate((max_blocks, 2), "int64", "global")  # [block, FIRST or COUNT]
        self.by_token = allocate((max_tokens, op.top_k), "int64", "global")  # each token's slots, by expert
        filled = allocate((max_tokens,), "int64")  # how many slots each token has so far
        slot = Variable(index(0))
        block = Variable(index(0))
        with loop(args.tokens) as token:
            store(filled, token, value=index(0))
        with loop(op.routing.width) as expert:
            first = let(slot.get())
            with loop(args.tokens) as token, when(is_routed(args[op.routing], token, expert)):
                store(self._slots, slot.get(), TOKEN, value=token)
                store(self._slots, slot.get(), EXPERT, value=expert)
                store(self.by_token, token, load(filled, token), value=slot.get())
                store(filled, token, value=load(filled, token) + 1)
                slot.set(slot.get() + 1)
            with loop(ceil_div(slot.get() - first, BLOCK_TOKENS)) as i:
                start = first + i * BLOCK_TOKENS
                store(self._blocks, block.get(), FIRST, value=start)
                store(self._blocks, block.get(), COUNT, value=tirx.min(slot.get() - start, index(BLOCK_TOKENS)))
                block.set(block.get() + 1)
        self._block_count = let(block.get())

    def field(self, slot: Expr, part: int) -> Expr:
        """Return a slot's `TOKEN` or `EXPERT`."""
        return let(load(self._slots, slot, part))

    def multiply(
        self, used: Sequence[ops.MatrixOperand], rows: Buffer, *, by_token: bool
    ) -> Iterator[tuple[dict[ops.MatrixOperand, Expr], Expr, Expr]]:
        """Write a parallel matmul, and yield a vector of its products, their slot and their column in the expert.

        `rows` is indexed by token if `by_token`, and else by slot. A task is a block of slots and one panel from each
        half of the expert, for the reason given in `split.py`.
        """
        args = self._args
        lanes = self._isa.lanes
        top_k = self._op.top_k
        panels = count_panels(used[0].outputs) // self._op.routing.width
        prepared = PreparedInput(
            used,
            rows,
            args.tokens * top_k,
            self.capacity,
            args,
            self._isa,
            copies=top_k if by_token else 1,
            places=lambda row: [load(self.by_token, row, k) for k in range(top_k)] if by_token else [row],
            expert=lambda row: 0 if by_token else self.field(row, EXPERT),
        )
        half = ceil_div(panels, 2)
        with parallel(self._block_count * half) as task:
            first, count = (let(load(self._blocks, task // half, part)) for part in (FIRST, COUNT))
            panel = let(task % half)
            origin = let(self.field(first, EXPERT) * panels)
            strips = let(tirx.Select(panel + half < panels, index(MAX_STRIPS), index(2)))
            part = Part(first, count, let(2 * (origin + panel)), strips, index(half))
            products = {x: prepared.multiply(x, args.packed(x), part, gemv_tokens=GEMV_SLOTS) for x in used}
            with loop(count) as row, loop(strips) as strip, loop(STRIP // lanes) as v:
                known = {x: load(own, row, strip * STRIP + v * lanes, lanes=lanes) for x, own in products.items()}
                yield known, first + row, let((part.panel(strip) - origin) * PANEL + part.column(strip) + v * lanes)
