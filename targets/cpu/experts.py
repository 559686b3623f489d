"""A mixture of experts. A slot is one token's turn at one expert.

Slots are sorted by expert, so an expert's weights are read once for a block of its tokens, and not at all if it has
none. A matmul gives a row the same bits wherever it lies, and a token's results are added in the experts' order, so
they do not depend on the rest of the batch.
"""

from collections.abc import Iterator, Sequence

from tvm import tirx

from precast.targets import ops
from precast.targets.codegen.epilogue import matrices
from precast.targets.codegen.routing import is_among_best, is_marked, marked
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
from precast.targets.cpu.rowwise import formula_value, write_formula
from precast.targets.cpu.split import BLOCK_TOKENS, MAX_STRIPS, STRIP, Part
from precast.targets.cpu.vector import exp, fma, parallel
from precast.targets.layout.panels import PANEL, count_panels, round_up

TOKEN, EXPERT = range(2)  # of a slot
FIRST, COUNT = range(2)  # of a block's slots


def route(op: ops.Route, args: Arguments) -> None:
    """A token to a task."""
    scores, weights, experts = args[op.scores], args[op.outputs[0]], op.scores.width
    with parallel(args.tokens) as token:
        peak, total = Variable(load(scores, token, 0)), Variable(splat(0.0, 1))
        with loop(experts) as expert:
            peak.set(tirx.max(peak.get(), load(scores, token, expert)))
        with loop(experts) as expert:
            share = let(exp(load(scores, token, expert) - peak.get()))
            weight = let(marked(is_among_best(op, scores, token, expert), share))
            store(weights, token, expert, value=weight)
            total.set(total.get() + (weight if op.normalized else share))
        with loop(experts) as expert:
            weight = marked(is_marked(weights, token, expert), load(weights, token, expert) / total.get())
            store(weights, token, expert, value=weight)


def mix(op: ops.Experts, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
    """Write the kernel's body."""
    (output,), lanes, width = op.outputs, isa.lanes, op.down.inputs
    with when(args.tokens > 0):
        slots = _Slots(op, args, isa, max_tokens)
        hidden = allocate((slots.most, width), "float32", "global")
        results = allocate((slots.most, round_up(output.width, PANEL)), "float32", "global")
        for products, slot, column in slots.multiply(matrices(op.hidden), args[op.input], by_token=True):
            token, feature = slots.of(slot, TOKEN), slots.of(slot, EXPERT) * width + column
            value = formula_value(op.hidden, products, args, token, feature, lanes, op.routing.width * width)
            store(hidden, slot, column, value=value)
        for products, slot, column in slots.multiply([op.down], hidden, by_token=False):
            store(results, slot, column, value=products[op.down])
        with parallel(args.tokens) as token:
            own = [let(load(slots.by_token, token, turn)) for turn in range(op.chosen)]
            weights = [let(splat(load(args[op.routing], token, slots.of(slot, EXPERT)), lanes)) for slot in own]
            with loop(-(-output.width // lanes)) as v:
                total = splat(0.0, lanes)
                for slot, weight in zip(own, weights, strict=True):
                    total = fma(load(results, slot, v * lanes, lanes=lanes), weight, total)
                write_formula(output, op.formula, {op.down: let(total)}, args, token, v * lanes, lanes)


class _Slots:
    """The step's slots, in blocks that each have one expert."""

    def __init__(self, op: ops.Experts, args: Arguments, isa: InstructionSet, max_tokens: int) -> None:
        self._op, self._args, self._isa, self.most = op, args, isa, max_tokens * op.chosen
        self._slots = allocate((self.most, 2), "int64", "global")
        self._blocks = allocate((op.routing.width + self.most // BLOCK_TOKENS, 2), "int64", "global")
        self.by_token = allocate((max_tokens, op.chosen), "int64", "global")
        turns, slot, block = allocate((max_tokens,), "int64"), Variable(index(0)), Variable(index(0))
        with loop(args.tokens) as token:
            store(turns, token, value=index(0))
        with loop(op.routing.width) as expert:
            first = let(slot.get())
            with loop(args.tokens) as token, when(is_marked(args[op.routing], token, expert)):
                store(self._slots, slot.get(), TOKEN, value=token)
                store(self._slots, slot.get(), EXPERT, value=expert)
                store(self.by_token, token, load(turns, token), value=slot.get())
                store(turns, token, value=load(turns, token) + 1)
                slot.set(slot.get() + 1)
            with loop(tirx.ceildiv(slot.get() - first, BLOCK_TOKENS)) as i:
                start = first + i * BLOCK_TOKENS
                store(self._blocks, block.get(), FIRST, value=start)
                store(self._blocks, block.get(), COUNT, value=tirx.min(slot.get() - start, index(BLOCK_TOKENS)))
                block.set(block.get() + 1)
        self._block_count = let(block.get())

    def of(self, slot: Expr, part: int) -> Expr:
        """A slot's `TOKEN` or `EXPERT`."""
        return let(load(self._slots, slot, part))

    def multiply(
        self, used: Sequence[ops.MatrixOperand], rows: Buffer, *, by_token: bool
    ) -> Iterator[tuple[dict[ops.MatrixOperand, Expr], Expr, Expr]]:
        """A parallel loop over vectors of products. Its body is also given the slot, and the column in its expert.

        A task is a block and a panel from each half of its expert, for the reason in `split.py`.
        """
        args, lanes, panels = self._args, self._isa.lanes, count_panels(used[0].outputs) // self._op.routing.width
        prepared = PreparedInput(used, args.tokens * self._op.chosen, self.most, self._isa)
        prepared.fill(rows, None, args, lambda slot: self.of(slot, TOKEN) if by_token else slot)
        half = -(-panels // 2)
        with parallel(self._block_count * half) as task:
            first, count = (let(load(self._blocks, task // half, part)) for part in (FIRST, COUNT))
            panel, origin = let(task % half), let(self.of(first, EXPERT) * panels)
            strips = let(tirx.Select(panel + half < panels, index(MAX_STRIPS), index(2)))
            part = Part(first, count, let(2 * (origin + panel)), strips, index(half))
            products = {matrix: prepared.multiply(matrix, args.packed(matrix), part) for matrix in used}
            with loop(count) as row, loop(strips) as strip, loop(STRIP // lanes) as v:
                known = {x: load(own, row, strip * STRIP + v * lanes, lanes=lanes) for x, own in products.items()}
                yield known, first + row, let((part.panel(strip) - origin) * PANEL + part.column(strip) + v * lanes)
