"""Cut a step's attention into items of about equal work, on the device, so that no grid depends on a sequence's length.

A span is a run of one sequence's consecutive tokens, which share their keys. An item is one span and some of the pages
that it sees: a long sequence gets many items and a short one gets one, whatever else is in the step.

    items    [1 + item, field]   row 0 has only the number of items
    places   [token, field]      where a token's partial results are, one for each item of its span
"""

from dataclasses import dataclass

from tvm import tirx

from precast.runtime.plan.manifest import PAGE_SIZE, TensorType
from precast.targets import ops
from precast.targets.codegen.tir import (
    Arguments,
    Buffer,
    Expr,
    Variable,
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
from precast.targets.gpu.device import Thread
from precast.targets.gpu.rowwise import block_reduce, sum_before

MAX_SPLITS = 64
FIRST_PARTIAL, SPLITS, SPAN_TOKENS = range(3)  # the fields of a place. The last is 0 except at a span's first token


@dataclass(frozen=True)
class Item:
    """The fields of an item, as int32."""

    token: Expr  # the span's first, as a row of the step
    count: Expr
    first_page: Expr  # along the sequence
    end_page: Expr
    partial: Expr  # the first token's row of partial results. Each next token's is `splits` further on
    splits: Expr


ITEM_FIELDS = 6


@dataclass(frozen=True)
class Work:
    """A step's items. Beyond one for each span, there are at most `extra`."""

    span: int
    extra: int
    least_pages: int  # in an item that is one of several
    items: Buffer
    places: Buffer

    @staticmethod
    def types(max_tokens: int, extra: int) -> list[TensorType]:
        """Return the types of the scratch that holds `items` and `places`."""
        return [TensorType((1 + max_tokens + extra, ITEM_FIELDS), "int32"), TensorType((max_tokens, 3), "int32")]

    def count(self) -> Expr:
        """Return how many items there are."""
        return let(load(self.items, 0, 0))

    def item(self, number: Expr) -> Item:
        """Load an item."""
        return Item(*(let(load(self.items, 1 + number, field)) for field in range(ITEM_FIELDS)))

    def plan(self, window: int | None, args: Arguments, thread: Thread) -> None:
        """Fill both tables, in one block."""
        own_pages = Variable(_int(0))
        with thread.consecutive(args.tokens) as token:
            store(self.places, token, SPAN_TOKENS, value=self._count_span(args, token))
            first, end = self._seen_pages(window, args, token)
            own_pages.set(own_pages.get() + end - first)
        total = block_reduce(thread, tirx.Add, own_pages.get())
        share = opaque(tirx.max(_ceil_div(total, _int(self.extra)), _int(self.least_pages)))

        def count_splits(first: Expr, end: Expr) -> Expr:
            return opaque(tirx.min(_ceil_div(end - first, share), _int(MAX_SPLITS)))

        item = Variable(_int(0))
        partial = Variable(_int(0))
        with thread.consecutive(args.tokens) as token:
            splits = count_splits(*self._seen_pages(window, args, token))
            item.set(item.get() + splits)
            partial.set(partial.get() + splits * load(self.places, token, SPAN_TOKENS))
        for counter in (item, partial):
            counter.set(sum_before(thread, counter.get()))
        with thread.consecutive(args.tokens) as token:
            first, end = self._seen_pages(window, args, token)
            splits = count_splits(first, end)
            count = let(load(self.places, token, SPAN_TOKENS))
            with loop(splits) as i:
                split = cast("int32", i)
                bounds = (first + tirx.truncdiv((end - first) * (split + j), splits) for j in range(2))
                fields = cast("int32", token), count, *bounds, partial.get() + split, splits
                for field, value in enumerate(fields):
                    store(self.items, 1 + item.get() + split, field, value=value)
            with loop(count) as i:
                store(self.places, token + i, FIRST_PARTIAL, value=partial.get() + cast("int32", i) * splits)
                store(self.places, token + i, SPLITS, value=splits)
            item.set(item.get() + splits)
            partial.set(partial.get() + splits * count)
        with when(thread.number == thread.count - 1):
            store(self.items, 0, 0, value=item.get())

    def _count_span(self, args: Arguments, token: Expr) -> Expr:
        """Return how many tokens are in the span that starts at a token, or 0 if none does."""
        starts, positions = args[ops.TABLE_STARTS], args[ops.POSITIONS]

        def follows(row: Expr) -> Expr:
            before = tirx.max(row - 1, index(0))
            is_same = let(load(starts, before) == load(starts, row))
            return tirx.all(is_same, let(load(positions, before) + 1 == load(positions, row)))

        within = let(index(load(positions, token) % self.span))
        count = Variable(_int(0))
        with when(tirx.any(within == 0, tirx.Not(follows(token)))):
            count.set(_int(1))
            with loop(tirx.min(self.span - within, args.tokens - token) - 1) as i:
                count.set(count.get() + cast("int32", tirx.all(index(count.get()) == i + 1, follows(token + i + 1))))
        return count.get()

    def _seen_pages(self, window: int | None, args: Arguments, token: Expr) -> tuple[Expr, Expr]:
        """Return the first page that a span sees and the end of them, which are equal if no span starts here."""
        count = let(load(self.places, token, SPAN_TOKENS))
        position = let(load(args[ops.POSITIONS], token))
        first = opaque(_int(0) if window is None else tirx.max(position - window, 0) // PAGE_SIZE)
        return first, opaque(tirx.Select(count > 0, (position + count + PAGE_SIZE - 1) // PAGE_SIZE, first))


def _int(value: int) -> Expr:
    return splat(value, 1, "int32")


def _ceil_div(value: Expr, divisor: Expr) -> Expr:
    return tirx.truncdiv(value + divisor - 1, divisor)
