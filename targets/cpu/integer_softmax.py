"""The softmax of some queries' scores over one block, with weights that fit a byte.

    scores    [row, slot]           float32, without the query's scale; later the weights times their values' scales
    codes     [row, page, quad]     the weights as unsigned bytes, four to an int32, in the order of a page's values
    steps     [row, group, quad]    two int16, one for each half of a quad

A group is four pages. Slots `i` and `i + 8` of each make up a set, and a weight is `code * step * unit`, with a step
for each set and a unit for the row. A set's codes add up to so little that its products with int8 values fit an int16,
and the steps to so little that the block's fit an int32. A set lies in one lane, so its step needs no sum across lanes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from precast.runtime.plan.manifest import PAGE_SIZE
from precast.targets import ops
from precast.targets.codegen.kv_codes import scale_and_share
from precast.targets.codegen.tir import (
    Buffer,
    Expr,
    Variable,
    allocate,
    bitcast,
    cast,
    index,
    lanes_of,
    let,
    load,
    loop,
    opaque,
    splat,
    store,
    when,
)
from precast.targets.cpu.attention_block import BLOCK_SIZE
from precast.targets.cpu.kv_cache import QUADS, SETS
from precast.targets.cpu.vector import (
    ROUNDING_BIAS,
    allocate_lines,
    fma,
    nearest_integer,
    reduce_lanes,
    shuffle,
    tanh,
)
from precast.targets.layout.kv_pages import padded_dim
from precast.targets.layout.tiling import ceil_div

GROUP_PAGES = 4
GROUP_SIZE = GROUP_PAGES * PAGE_SIZE
GROUPS = BLOCK_SIZE // GROUP_SIZE
SPAN = 2 * PAGE_SIZE  # slots that are exponentiated at once, since that is a chain of dependent steps
SET_TOTAL = 254  # rounding adds at most 4, and 258 * 127 fits an int16
STEPS_TOTAL = 32_700  # rounding adds at most one for each set, and then even a lone step fits an int16
LEAST_EXPONENT = -40.0  # a weight that small changes no sum, and is far from the denormals, which are slow
LEAST_UNIT = 1e-36
EXP2_TERMS = (1.00044314, 0.70344801, 0.23842894)  # within 0.18% from -1/2 to 1/2, which is finer than the codes


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of one sequence, each with `heads` rows, and the slots of a block that they see."""

    tokens: Expr
    heads: int
    first_row: Expr  # among the task's queries
    stop: Expr  # the end of the first token's slots, counted from the block's start. It may be past `size`
    size: Expr  # of the block
    window: int | None

    @property
    def rows(self) -> Expr:
        return self.tokens * self.heads

    def seen(self, token: Expr) -> tuple[Expr, Expr]:
        """Return the first slot of the block that one of the tokens sees, and one past the last."""
        stop = self.stop + token
        start = index(0) if self.window is None else opaque(tirx.max(stop - 1 - self.window, index(0)))
        return start, opaque(tirx.min(stop, self.size))


class IntegerSoftmax:
    """Turns `scores` into `codes`, `steps` and `units`. With anchors, `shares` gets each weight times its share."""

    def __init__(self, op: ops.Attend, run: Run, max_rows: int) -> None:
        self._op = op
        self._run = run
        self.scores = allocate_lines((max_rows, BLOCK_SIZE))
        self.codes = allocate_lines((max_rows, BLOCK_SIZE // PAGE_SIZE, QUADS), "int32")
        self.steps = allocate_lines((max_rows, GROUPS, QUADS), "int32")
        self.units = allocate((max_rows,), "float32")
        self.shares = allocate_lines((max_rows, BLOCK_SIZE)) if op.cache.has_nibbles else None
        self._tops = allocate((max_rows,), "float32")
        self._totals = allocate_lines((max_rows, SETS))
        self._set_totals = allocate_lines((max_rows, GROUPS, SETS))

    def run(self, query_scales: Buffer, value_scales: Buffer, result: Buffer) -> None:
        """Take the softmax, and store each row's maximum score and the sum of its weights in `result`.

        Each step is taken for all rows before the next, so that one's sum across lanes overlaps another's work.
        """
        softcap = self._op.softcap
        max_at = padded_dim(self._op.cache)
        with self.each_row() as (row, start, stop):
            if softcap:
                self._cap(row, start, stop, load(query_scales, self._run.first_row + row) / splat(softcap, 1))
            self._hide(self.scores, row, start, stop, -math.inf)
            store(self._tops, row, value=self._maximum(row, start, stop))
        with self.each_row() as (row, start, stop):
            scale = splat(softcap, 1) if softcap else let(load(query_scales, self._run.first_row + row))
            store(result, row, max_at, value=load(self._tops, row) * scale)
            self._exponentiate(row, start, stop, let(scale * splat(1 / math.log(2), 1)), value_scales)
        with self.each_row() as (row, start, stop):
            for weights in (self.scores, self.shares) if self._op.cache.has_nibbles else (self.scores,):
                self._hide(weights, row, start, stop, 0.0)
            self._find_unit(row, start, stop)
            store(result, row, max_at + 1, value=reduce_lanes(tirx.Add, load(self._totals, row, 0, lanes=SETS)))
        with self.each_row() as (row, start, stop):
            self._quantize(row, start, stop)

    @contextmanager
    def each_row(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over the rows, and give each with the range of slots that it sees."""
        with loop(self._run.tokens) as token:
            start, stop = self._run.seen(token)
            with loop(self._run.heads) as head:
                yield opaque(token * self._run.heads + head), start, stop

    def _cap(self, row: Expr, start: Expr, stop: Expr, factor: Expr) -> None:
        factor = let(splat(factor, PAGE_SIZE))
        with pieces(start, stop, PAGE_SIZE) as page:
            place = (self.scores, row, page * PAGE_SIZE)
            store(*place, value=tanh(load(*place, lanes=PAGE_SIZE) * factor))

    def _hide(self, buffer: Buffer, row: Expr, start: Expr, stop: Expr, filler: float) -> None:
        """Overwrite the unseen slots of a row's first and last group, which stand for whatever the pages held."""

        def fill(first: Expr, end: Expr) -> None:
            with when(first < end), pieces(first, end, PAGE_SIZE) as page:
                slots = let(tirx.Ramp(cast("int32", page * PAGE_SIZE), splat(1, 1, "int32"), PAGE_SIZE))
                low, high = (splat(cast("int32", x), PAGE_SIZE) for x in (first, end))
                place = (buffer, row, page * PAGE_SIZE)
                kept = tirx.Select(slots < high, splat(filler, PAGE_SIZE), load(*place, lanes=PAGE_SIZE))
                store(*place, value=tirx.Select(slots < low, load(*place, lanes=PAGE_SIZE), kept))

        fill(stop, opaque(ceil_div(stop, GROUP_SIZE) * GROUP_SIZE))
        if self._op.window is not None:
            fill(opaque(start // GROUP_SIZE * GROUP_SIZE), start)

    def _maximum(self, row: Expr, start: Expr, stop: Expr) -> Expr:
        maxima = Variable(splat(-math.inf, SPAN))
        with pieces(start, stop, SPAN) as span:
            maxima.set(tirx.max(maxima.get(), load(self.scores, row, span * SPAN, lanes=SPAN)))
        return reduce_lanes(tirx.max, maxima.get())

    def _exponentiate(self, row: Expr, start: Expr, stop: Expr, to_exponent: Expr, value_scales: Buffer) -> None:
        top = let(splat(load(self._tops, row), SPAN))
        least = let(splat(splat(LEAST_EXPONENT, 1) / to_exponent, SPAN))
        totals = Variable(splat(0.0, SETS))
        with pieces(start, stop, SPAN) as span:
            place = (row, span * SPAN)
            below = let(tirx.max(least, let(load(self.scores, *place, lanes=SPAN) - top)))
            weights = _exp2(below, splat(to_exponent, SPAN))
            totals.set(totals.get() + reduce_lanes(tirx.Add, weights, SETS))
            word = let(load(value_scales, span * SPAN, lanes=SPAN))
            scale = bitcast("float32", word)
            if self._op.cache.has_nibbles:
                scale, share = scale_and_share(word)
                store(self.shares, *place, value=weights * share)
            store(self.scores, *place, value=weights * scale)
        store(self._totals, row, 0, value=totals.get())

    def _find_unit(self, row: Expr, start: Expr, stop: Expr) -> None:
        totals = Variable(splat(0.0, SETS))
        with pieces(start, stop, GROUP_SIZE) as group:
            own = reduce_lanes(tirx.Add, load(self.scores, row, group * GROUP_SIZE, lanes=GROUP_SIZE), SETS)
            store(self._set_totals, row, group, 0, value=own)
            totals.set(totals.get() + own)
        total = reduce_lanes(tirx.Add, totals.get())
        store(self.units, row, value=fma(total, splat(1 / (SET_TOTAL * STEPS_TOTAL), 1), splat(LEAST_UNIT, 1)))

    def _quantize(self, row: Expr, start: Expr, stop: Expr) -> None:
        """Fill a row of `codes` and `steps`. A group that only other rows see gets steps of zero."""
        store(self.steps, row, 0, 0, value=splat(0, GROUPS * QUADS, "int32"))
        inverse = let(splat(splat(1.0, 1) / load(self.units, row), SETS))
        with pieces(start, stop, GROUP_SIZE) as group:
            totals = load(self._set_totals, row, group, 0, lanes=SETS)
            steps = let(nearest_integer(fma(totals * inverse, splat(1 / SET_TOTAL, SETS), splat(0.501, SETS))))
            store(self.steps, row, group, 0, value=bitcast("int32", cast("int16", steps)))
            factors = let(inverse / cast("float32", steps))
            pairs = []
            for page in range(GROUP_PAGES):
                low, high = (
                    bitcast(
                        "int32", fma(load(self.scores, row, first, lanes=SETS), factors, splat(ROUNDING_BIAS, SETS))
                    )
                    for first in (group * GROUP_SIZE + page * PAGE_SIZE + half for half in (0, SETS))
                )
                pairs.append(let(low | high << splat(8, SETS, "int32")))
            codes = cast("int16", shuffle(pairs, range(GROUP_PAGES * SETS)))
            store(self.codes, row, group * GROUP_PAGES, 0, value=bitcast("int32", codes))


@contextmanager
def pieces(start: Expr, stop: Expr, size: int) -> Iterator[Expr]:
    """Loop over the numbers of the pieces of `size` slots that a range of slots reaches into."""
    first = opaque(start // size)
    with loop(opaque(ceil_div(stop, size) - first)) as counter:
        yield first + counter


def _exp2(x: Expr, factor: Expr) -> Expr:
    """Return 2 ** (x * factor), for exponents from -126 to 0."""
    lanes = lanes_of(x)
    bias = splat(ROUNDING_BIAS + 127, lanes)
    biased = let(fma(x, factor, bias))
    rest = let(fma(x, factor, bias - biased))
    series = splat(EXP2_TERMS[-1], lanes)
    for term in reversed(EXP2_TERMS[:-1]):
        series = fma(series, rest, splat(term, lanes))
    return let(series * bitcast("float32", bitcast("int32", biased) << splat(23, lanes, "int32")))
