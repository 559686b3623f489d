"""A matmul's input for rotated weights: smoothed, rotated, and quantized to int8 with one scale a token.

    records   [group, token, record] int32: a group's codes as its `Method` takes them, and then the start of each sum
    scales    [token] float32
    totals    [token, span] int32: the sum of a span's codes

Groups come first because they are the matmul's outer loop. Each format and method has records of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from precast.quantize.formats import GROUP, Format
from precast.quantize.rotation import BLOCK, count_blocks
from precast.targets.codegen.tir import (
    ABSMAX_EPSILON,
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
    magnitude_bits,
    splat,
    store,
    when,
)
from precast.targets.cpu.isa import InstructionSet
from precast.targets.cpu.rotated_dots import Method, choose_methods
from precast.targets.cpu.vector import allocate_lines, fma, nearest_integer, reduce_lanes, shuffle, take_lanes
from precast.targets.layout.rotated import code_offset
from precast.targets.layout.tiling import ceil_div

SPAN_BLOCKS = 2**17 // BLOCK  # the most that share an int32 sum: 2**17 * 128 * 127 is below 2**31
STACK_BLOCKS = 2**16 // BLOCK  # a longer row is not rotated on a thread's stack
HADAMARD_SCALE = BLOCK**-0.5

Reader = Callable[[Expr, int], Expr]
"""Loads a vector of one row, given its first feature and its lanes."""


def hadamard(block: Expr) -> Expr:
    """Return the rotation of one block of floats, but for its factor of `HADAMARD_SCALE`."""
    stride = 1
    while stride < BLOCK:
        block = let(block)
        signs = shuffle([splat(1.0, BLOCK), splat(-1.0, BLOCK)], [BLOCK if i & stride else 0 for i in range(BLOCK)])
        block = fma(block, signs, shuffle([block], [i ^ stride for i in range(BLOCK)]))
        stride *= 2
    return let(block)


@contextmanager
def spans(inputs: int) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loop over the spans of a row, yielding each one's number, its first block and how many blocks it has."""
    blocks = count_blocks(inputs)
    with loop(ceil_div(blocks, SPAN_BLOCKS)) as span:
        first = span * SPAN_BLOCKS
        yield span, first, blocks if blocks <= SPAN_BLOCKS else tirx.min(index(SPAN_BLOCKS), blocks - first)


class Records:
    """The codes of `count` rows, in the form that one format's methods take."""

    def __init__(self, format: Format, method: Method, count: Expr, max_count: int, inputs: int) -> None:
        self._offset = code_offset(format)
        self._method = method
        self._count = count
        self._size = method.words + method.extra + method.sums
        self.words = allocate((count_blocks(inputs) * BLOCK // GROUP * max_count * self._size,), "int32", "global")

    def start(self, token: Expr, group: Expr) -> Expr:
        """Return where a record starts in `words`."""
        return (group * self._count + token) * self._size

    def byte(self, word: Expr, number: int) -> Expr:
        """Load byte `number`, counted from a word of `words`, as an index."""
        flat = T.decl_buffer([4 * self.words.shape[0]], "uint8", data=self.words.data)
        return index(load(flat, 4 * word + number))

    def write(self, tokens: Sequence[Expr], block: Expr, codes: Expr, lanes: int) -> None:
        """Store one block's codes for each of `tokens`."""
        method = self._method
        order = [first + i for first in (0, GROUP) for i in method.order]
        words = let(bitcast("int32", shuffle([let(cast("int8", codes))], order)))
        parts = method.encode(words) + ([self._starts(words, lanes)] if method.sums else [])
        for token in tokens:
            for half in range(2):
                start = let(self.start(token, 2 * block + half))
                for part in parts:
                    count = lanes_of(part) // 2
                    store(self.words, start, value=take_lanes(part, half * count, count))
                    start += count

    def _starts(self, words: Expr, lanes: int) -> Expr:
        """Return minus what the codes' offset adds to each of a block's sums."""
        dot = self._method.dot
        dtype = self._method.sum_type
        offsets = splat(self._offset * 0x01010101, lanes, "int32")
        firsts = range(0, lanes_of(words), lanes)
        shares = [dot.start(lanes) - dot.add(dot.start(lanes), offsets, take_lanes(words, i, lanes)) for i in firsts]
        starts = let(shuffle([bitcast("int32", share) for share in shares], range(lanes_of(words))))
        while lanes_of(starts) > 2 * self._method.sums:
            even, odd = (bitcast(dtype, shuffle([starts], range(i, lanes_of(starts), 2))) for i in range(2))
            starts = let(bitcast("int32", even + odd))
        return starts


class RotatedActivations:
    """The buffers of rotated activations for `count` rows. A GEMV's records are written only `for_gemv`."""

    def __init__(
        self, formats: Sequence[Format], count: Expr, max_count: int, inputs: int, isa: InstructionSet, for_gemv: Expr
    ) -> None:
        self.for_gemv = for_gemv
        self._inputs = inputs
        self._lanes = isa.lanes
        methods = {format: choose_methods(format, isa) for format in formats}
        self._needed: dict[tuple[Format, Method], Expr] = {}  # whether any task of the step may take that method
        for format, (gemv, gemm) in methods.items():
            self._needed[format, gemv] = for_gemv
            self._needed[format, gemm] = gemm == gemv or count > gemv.gemv_tokens
        self.records = {key: Records(*key, count, max_count, inputs) for key in self._needed}
        self.scales = allocate((max_count,), "float32", "global")
        self.totals = None  # only a method with an offset needs them
        if any(gemm.offset for _, gemm in methods.values()):
            self.totals = allocate((max_count, ceil_div(count_blocks(inputs), SPAN_BLOCKS)), "int32", "global")

    def write(self, tokens: Sequence[Expr], read: Reader, smoothing: Buffer, expert: Expr) -> None:
        """Smooth, rotate and quantize one row, and store it for each of `tokens`."""
        rotated, absmax = self._rotate(read, smoothing, expert)
        inverse_scale = let(splat(127.0, 1) / absmax)
        for token in tokens:
            store(self.scales, token, value=absmax * splat(HADAMARD_SCALE / 127, 1))
        with spans(self._inputs) as (span, first, blocks):
            total = Variable(splat(0, self._lanes, "int32"))
            with loop(blocks) as i:
                values = load(rotated, (first + i) * BLOCK, lanes=BLOCK)
                codes = let(nearest_integer(values * splat(inverse_scale, BLOCK)))
                for key, records in self.records.items():
                    with when(self._needed[key]):
                        records.write(tokens, first + i, codes, self._lanes)
                if self.totals is not None:
                    total.set(total.get() + reduce_lanes(tirx.Add, codes, self._lanes))
            for token in tokens if self.totals is not None else ():
                store(self.totals, token, span, value=reduce_lanes(tirx.Add, total.get()))

    def _rotate(self, read: Reader, smoothing: Buffer, expert: Expr) -> tuple[Buffer, Expr]:
        """Return the rotated row and its absolute maximum, which is not finite if any input is not."""
        blocks = count_blocks(self._inputs)
        shape = (blocks * BLOCK,)
        rotated = allocate_lines(shape) if blocks <= STACK_BLOCKS else allocate(shape, "float32", "global")
        largest = Variable(splat(0, self._lanes, "int32"))
        with loop(blocks) as block:
            scales = cast("float32", load(smoothing, expert, block * BLOCK, lanes=BLOCK))
            values = hadamard(read(block * BLOCK, BLOCK) * scales)
            store(rotated, block * BLOCK, value=values)
            largest.set(tirx.max(largest.get(), reduce_lanes(tirx.max, magnitude_bits(values), self._lanes)))
        return rotated, let(bitcast("float32", reduce_lanes(tirx.max, largest.get())) + splat(ABSMAX_EPSILON, 1))
